"""The scheduler's events, which tell a deployment when a request stopped queueing and how often it was preempted."""

from collections import Counter
from types import SimpleNamespace

import pytest

from tests.support.simulation import Simulation, geometry
from workers.messages import FinishReason, Logprobs, PastEvent, RequestOutput, SchedulerEvent
from workers.server import event_log

SCHEDULED, PREEMPTED = SchedulerEvent


def test_a_request_is_scheduled_once_however_often_it_is_preempted():
    simulation, events, left_the_batch = Simulation(geometry(full_pages=12)), [], Counter()
    simulation.scheduler.on_event = lambda *event: events.append(event)
    requests = [simulation.add([token] * 16, reply=120) for token in range(4)]
    while simulation.busy:
        before = set(simulation.scheduler.running)
        simulation.step()
        left_the_batch.update(request for request in before if simulation.scheduler.waiting.get(request))
    assert [request for request, event in events if event is SCHEDULED] == requests
    assert Counter(request for request, event in events if event is PREEMPTED) == left_the_batch != Counter()


def test_events_leave_with_their_age_on_a_requests_output_or_on_an_empty_one(monkeypatch):
    monkeypatch.setattr(event_log, "time", SimpleNamespace(monotonic=iter([10, 11, 12, 15]).__next__))
    log = event_log.SchedulerEventLog()
    log.record("short", SCHEDULED)
    log.record("long", SCHEDULED)
    log.record("long", PREEMPTED)
    other, short, long = log.attach([RequestOutput(request, [7], [], 0, None) for request in ("other", "short")])
    assert (other.events, short.tokens, short.events) == ((), [7], (PastEvent(SCHEDULED, 5),))
    assert long.is_empty and long.events == (PastEvent(SCHEDULED, 4), PastEvent(PREEMPTED, 3))
    assert log.attach([]) == []  # This reads no clock, or the one above would run out.


@pytest.mark.parametrize("scheduled", ["twice", "another"])
@pytest.mark.parametrize("begins_with", [{"prompt_logprobs": (Logprobs(-1.0, ()),), "tokens": []}, {"tokens": [7]}])
def test_a_request_keeps_all_its_outputs_of_one_step_and_its_events_go_on_the_first(begins_with, scheduled):
    first = RequestOutput("twice", logprobs=[], cached_tokens=0, finish=None, **begins_with)
    last = RequestOutput("twice", tokens=[8], logprobs=[], cached_tokens=0, finish=FinishReason.LENGTH)
    log = event_log.SchedulerEventLog()
    log.record(scheduled, SCHEDULED)
    leaving = log.attach([first, last])
    assert [output for output in leaving if output.request_id == "twice"] == [first, last]
    assert (len(first.events), last.events) == (scheduled == "twice", ())
