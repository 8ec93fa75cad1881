import pickle
from dataclasses import fields
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.simulation import Simulation, cost_of, geometry
from workers.engine.rebuild_participant import RebuildParticipant
from workers.messages import FinishReason, Request, RequestOutput
from workers.rebuild import RebuildOrder, RebuildPhase, RebuildStep
from workers.server.outbox import Outbox


def locked(simulation):
    return [usage.locked for usage in simulation.cache.usage()]


def test_a_long_prompt_is_chunked_beside_running_decodes():
    simulation = Simulation(geometry(200, prefill=100))
    simulation.add([1, 2, 3], reply=10)
    simulation.step()
    simulation.add(range(10, 260), reply=2)
    simulation.run()
    assert simulation.chunks[:6] == [3, 101, 101, 51, 2, 1]


def test_no_more_than_the_limit_run_at_once():
    simulation = Simulation(geometry(200, running=3))
    for first in range(8):
        simulation.add([first], reply=3)
    simulation.run()
    assert simulation.chunks == [3] * 6 + [2] * 3


def test_the_newest_request_is_preempted_when_pages_run_out_and_still_finishes():
    simulation = Simulation(geometry(full_pages=10))
    older, newer = simulation.add([1] * 16, reply=120), simulation.add([2] * 16, reply=120)
    while not simulation.scheduler.waiting or not simulation.chunks:
        simulation.step()
    assert (list(simulation.scheduler.running), simulation.scheduler.waiting.first().request.id) == ([older], newer)
    simulation.run()
    assert [len(simulation.outputs[each].tokens) for each in (older, newer)] == [120, 120]
    assert simulation.outputs[newer].cached_tokens == 0


def test_cancelling_frees_a_running_request_and_forgets_a_waiting_one():
    simulation = Simulation(geometry(200, 100, window=32, running=1))
    running, waiting = simulation.add(range(100), reply=50), simulation.add([5], reply=50)
    simulation.step()
    for request in (waiting, running, "never seen"):
        simulation.scheduler.cancel(request)
    assert not simulation.busy
    assert locked(simulation) == [0, 0]


def test_a_stop_token_ends_a_request_and_a_resumed_one_counts_its_earlier_tokens():
    simulation = Simulation(geometry(200))
    simulation.scheduler.add(Request("stops", [1], 10, stop_tokens=frozenset({7})))
    simulation.scheduler.add(Request("resumed", [1], 10, generated=[3] * 8))
    simulation.run()
    assert (simulation.outputs["stops"].tokens, simulation.outputs["stops"].finish) == ([7], FinishReason.STOP)
    assert (simulation.outputs["resumed"].tokens, simulation.outputs["resumed"].finish) == ([7, 7], FinishReason.LENGTH)


@settings(max_examples=150)
@given(
    page_size=st.sampled_from([1, 4, 16]),
    window=st.integers(1, 40),
    running=st.integers(1, 5),
    spare_full_pages=st.sampled_from([0, 3, 1000]),
    arrivals=st.lists(
        st.tuples(st.integers(0, 3), st.integers(0, 300), st.integers(1, 319), st.integers(1, 60)),
        min_size=1,
        max_size=9,
    ),
)
def test_every_mix_of_requests_finishes_with_the_window_pool_at_its_floor(
    page_size, window, running, spare_full_pages, arrivals
):
    full = 320 // page_size + spare_full_pages
    floor = min(full, cost_of(page_size, window, 1, 1).reserve(running) + 2)
    simulation = Simulation(geometry(full, floor, window, page_size, running))
    replies = {}
    for index, (pause, shared, length, reply) in enumerate(arrivals):
        prompt = ([0] * shared + [index + 10] * length)[:length]
        replies[simulation.add(prompt, min(reply, 320 - length))] = min(reply, 320 - length)
        for _ in range(pause):
            if simulation.busy:
                simulation.step()
    while simulation.busy:
        simulation.step()
        assert len(simulation.chunks) < 9 * 2 * 320
    assert {request: len(output.tokens) for request, output in simulation.outputs.items()} == replies
    assert locked(simulation) == [0, 0]


def test_first_and_last_tokens_leave_at_once_and_others_are_gathered_longer_under_load():
    def departures(streams, step_seconds=1 / 64, pace=40):
        outbox, left = Outbox(chunks_per_second=pace), []
        for step in range(41):
            outputs = [
                RequestOutput(str(i), [step], [], 0, FinishReason.LENGTH if step == 40 else None)
                for i in range(streams)
            ]
            leaving = outbox.pass_on(outputs, now=step * step_seconds)
            left += [output.tokens for output in leaving if output.request_id == "0"]
        return left

    alone, crowded = departures(1), departures(10)
    assert alone[:2] == [[0], [1, 2]]  # A third step could end more than 40 ms after the last chunk.
    assert crowded == [[0], list(range(1, 16)), list(range(16, 31)), list(range(31, 41))]
    assert departures(10, step_seconds=0.2) == [[step] for step in range(41)]  # not two steps, for 0.25 s


@pytest.mark.parametrize(("streams", "most"), [(256, 32), (2000, 32), (4000, 63)])
def test_short_steps_spread_the_streams_chunks_and_keep_every_token_in_order(streams, most):
    outbox, received, sent_at = Outbox(chunks_per_second=4000), {}, {}
    for step in range(200):
        finish = FinishReason.LENGTH if step == 199 else None
        leaving = outbox.pass_on([RequestOutput(str(i), [step], [], 0, finish) for i in range(streams)], step * 0.005)
        assert step in (0, 199) or len(leaving) <= most
        for output in leaving:
            output.merge_into(received)
            sent_at.setdefault(output.request_id, []).append(step * 0.005)
    assert [output.tokens for output in received.values()] == [list(range(200))] * streams
    for moments in sent_at.values():  # A stream's second chunk waits for its place in the round as well.
        assert max(later - earlier for earlier, later in pairwise(moments[1:])) <= min(streams / 4000, 0.4) + 1e-9


def test_an_output_keeps_every_field_on_its_way_to_another_process():
    output = RequestOutput(*(field.name for field in fields(RequestOutput)))
    assert pickle.loads(pickle.dumps(output)) == output


def test_a_blocked_request_is_not_matched_again_until_there_could_be_room():
    simulation, matches = Simulation(geometry(full_pages=20)), []
    simulation.add([1] * 160, reply=100)
    simulation.add([2] * 160, reply=1)
    match = simulation.cache.match
    simulation.cache.match = lambda job: matches.append(job) or match(job)
    simulation.run()
    assert len(matches) == 3


def test_a_rebuild_defers_to_running_requests_admits_none_meanwhile_and_then_sets_the_prefill_limit():
    simulation, target = Simulation(geometry(100, 100, window=16)), geometry(40, 27, window=16)
    replica = RebuildParticipant(simulation.scheduler, lambda resize: None, revision=0)
    long, short = simulation.add([1] * 500, reply=100), simulation.add([2] * 300, reply=30)
    while short not in simulation.outputs:
        simulation.step()
    late = simulation.add([3] * 200, reply=1)
    while replica.obey(RebuildOrder(1, RebuildStep.PREPARE, target)).phase is RebuildPhase.DEFERRED:
        assert list(simulation.scheduler.running) == [long, short]
        simulation.step()
    assert simulation.outputs[short].finish and late not in simulation.outputs
    assert [replica.obey(RebuildOrder(1, step, target)).phase for step in (RebuildStep.APPLY, RebuildStep.COMMIT)] == [
        RebuildPhase.APPLIED,
        RebuildPhase.COMMITTED,
    ]
    simulation.run()
    assert simulation.chunks[-7:] == [32] * 6 + [8]
