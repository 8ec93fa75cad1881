"""Who waits for whom: the shared prefill budget, and the turns that tenants take in the queue."""

import gc
import random
import sys
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engines import generate_and_check, running
from tests.support.models import tokens
from tests.support.simulation import Simulation, cost_of, geometry
from workers.batch import MAX_PROMPT_LOGPROB_ROWS

LONG = 30_000
BUDGET = 128


@pytest.fixture
def fresh():
    generator = random.Random(0)
    return lambda length: [generator.randrange(8, 40_000) for _ in range(length)]


def server_of(num_tokens=200_000, window=None, running=8, prefill=BUDGET):
    window_pages = cost_of(16, window, 1, 1).minimum(running, prefill) if window else 0
    return Simulation(geometry(num_tokens // 16, window_pages, window, running=running, prefill=prefill))


def steps_to_first_token(server, request):
    start = len(server.chunks)
    while request not in server.outputs:
        server.step()
    return len(server.chunks) - start


@pytest.mark.parametrize("window", [None, 128])
@pytest.mark.parametrize(
    ("num_tokens", "lengths"),
    [
        pytest.param(200_000, [LONG], id="one"),
        pytest.param(200_000, [LONG] * 20, id="more than may run"),
        pytest.param(32_768, [LONG] * 3, id="more than fit"),
        pytest.param(200_000, [LONG, 10_000, 3000, 1000], id="ever shorter"),
        pytest.param(32_768, [LONG, 10_000], id="a shorter one that does not fit"),
    ],
)
def test_a_short_request_is_answered_in_the_next_step_behind_long_prompts(fresh, window, num_tokens, lengths):
    server = server_of(num_tokens, window)
    for length in lengths:
        server.add(fresh(length))
        server.step()
    assert steps_to_first_token(server, server.add(fresh(40))) == 1


def test_a_short_request_passes_the_choices_of_one_long_prompt_which_still_compute_it_once(fresh):
    server, prompt = server_of(), fresh(LONG + 8)
    for _ in range(128):
        server.add(prompt, reply=1)
    assert steps_to_first_token(server, server.add(fresh(40), reply=1)) == 1
    server.run()
    assert sum(server.chunks) == LONG + 128 * 8 + 40


def test_the_next_turn_of_a_long_cached_chat_counts_as_short(fresh):
    server, chat = server_of(), fresh(20_000)
    server.cached(chat)
    server.add(fresh(LONG))
    server.step()
    assert steps_to_first_token(server, server.add(chat + fresh(40))) == 1


def test_a_chat_whose_prefix_is_evicted_while_it_waits_no_longer_counts_as_short(fresh):
    server, chat = server_of(), fresh(4000)
    server.cached(chat)
    long = server.add(fresh(5000))
    server.step()
    turn = server.add(chat + fresh(40))
    server.cache.evict(0, server.cache.usage()[0].cached)
    server.run()
    assert list(server.first_token_steps)[1:] == [long, turn]


def test_a_long_prompt_keeps_half_of_the_budget_under_an_endless_flood_of_short_ones(fresh):
    server = server_of()
    long = server.add(fresh(50 * BUDGET))
    while long not in server.outputs:
        while len(server.scheduler.waiting) < 10:
            server.add(fresh(50), reply=1)
        server.step()
    assert server.first_token_steps[long] <= 100
    assert set(server.chunks) == {BUDGET}


def test_a_long_prompt_that_needs_the_whole_cache_is_passed_but_not_for_ever(fresh):
    server = server_of(num_tokens=4096)
    server.add(fresh(50), reply=30)
    long = server.add(fresh(4080))
    assert steps_to_first_token(server, server.add(fresh(10), reply=30)) == 1
    while long not in server.outputs:
        server.add(fresh(10), reply=30)
        server.step()
        assert len(server.chunks) < 200


def test_a_tenants_long_prompt_is_not_starved_by_its_own_short_ones(fresh):
    server = server_of()
    for _ in range(10):
        server.add(fresh(2000), reply=1, tenant="other")
    server.step()
    long = server.add(fresh(2000), tenant="mixed")
    while long not in server.outputs:
        server.add(fresh(10), reply=3, tenant="mixed")
        server.step()
    assert sum(state.request.tenant == "other" for state in server.scheduler.waiting) >= 7


@pytest.mark.parametrize("length", [100, 1000, 5000])
@pytest.mark.parametrize("prefill", [BUDGET, 2048])
def test_equal_prompts_get_their_first_tokens_as_early_as_if_each_had_the_whole_budget_in_turn(fresh, length, prefill):
    server = server_of(running=16, prefill=prefill)
    requests = [server.add(fresh(length), reply=1) for _ in range(12)]
    server.run()
    for place, request in enumerate(requests, start=1):
        assert server.first_token_steps[request] <= -(-place * length // prefill)


def test_prompts_run_together_only_if_all_of_them_fit(fresh):
    server = server_of(num_tokens=8192)
    for length in (6000, 2500, 1000, 400):
        server.add(fresh(length), reply=1)
    server.run()
    assert sum(server.chunks) == 6000 + 2500 + 1000 + 400


@pytest.mark.parametrize("window", [None, 128])
@pytest.mark.parametrize("overtakers", [1, 3])
def test_a_prefix_is_computed_once_when_later_requests_overtake_one_that_shares_it(fresh, window, overtakers):
    server, system = Simulation(geometry(10_000, 2000, window, prefill=BUDGET)), fresh(800)
    server.add(fresh(LONG), reply=1)
    server.step()
    overtaken = server.add(system + fresh(20_000), reply=1)
    for _ in range(overtakers):
        server.add(system + fresh(200), reply=1)
    server.run()
    assert list(server.first_token_steps)[-1] == overtaken
    assert sum(server.chunks) == LONG + 800 + 20_000 + overtakers * 200


def test_replies_are_exact_when_prompts_share_steps(tiny):
    prompts = [tokens(length, seed) for seed, length in enumerate([900, 300, 90, 7, 250])]
    with running(tiny("gemma3")) as engine:
        generate_and_check(engine, tiny("gemma3"), prompts, 6)


def test_a_request_takes_the_first_free_place_though_another_tenant_queued_a_thousand(fresh):
    server = server_of(running=4)
    flood = [server.add(fresh(10), reply=5, tenant="flood") for _ in range(1000)]
    server.step()
    single = server.add(fresh(10), tenant="single")
    server.run()
    order = list(server.first_token_steps)
    assert order.index(single) == 4
    assert [request for request in order if request != single] == flood


def test_tenants_take_turns(fresh):
    server = server_of(running=1)
    tenants = {server.add(fresh(10), tenant=tenant): tenant for tenant in "aaaabbc"}
    server.run()
    assert "".join(tenants[request] for request in server.first_token_steps) == "abcabaa"


def test_a_tenant_with_long_replies_holds_no_more_places_than_one_with_short_replies(fresh):
    server = server_of(running=8)
    for _ in range(100):
        server.add(fresh(10), reply=200, tenant="long")
        server.add(fresh(10), reply=3, tenant="short")
    for _ in range(50):
        assert [state.request.tenant for state in server.step().token_counts].count("long") <= 4


def test_tenants_also_take_turns_to_overtake(fresh):
    server = server_of()
    server.add(fresh(LONG), tenant="long")
    for _ in range(1000):
        server.add(fresh(30), tenant="flood")
    server.step()
    assert steps_to_first_token(server, server.add(fresh(30), tenant="single")) == 1


@pytest.mark.parametrize("tenant_per_request", [False, True])
def test_a_step_an_arrival_and_a_cancellation_run_no_more_code_when_the_queue_is_longer(fresh, tenant_per_request):
    def lines_run(waiting):
        server, lines = server_of(), count()
        for index in range(waiting):
            server.add(fresh(600), tenant=str(index * tenant_per_request))

        def trace(frame, event, argument):
            next(lines)
            return trace

        late, former = fresh(600), sys.gettrace()
        gc.disable()  # A collection would add the lines of any finalisers, and of Hypothesis's callback.
        sys.settrace(trace)
        try:
            for _ in range(20):
                server.scheduler.cancel(server.add(late))
                server.step()
        finally:
            sys.settrace(former)
            gc.enable()
        return next(lines)

    assert lines_run(2048) == lines_run(100)


@settings(max_examples=100)
@given(
    window=st.sampled_from([None, 8, 40]),
    running=st.integers(1, 5),
    prefill=st.sampled_from([1, 2, 7, 32, 400]),
    full_pages=st.sampled_from([40, 50, 1000]),
    arrivals=st.lists(
        st.fixed_dictionaries(
            {
                "pause": st.integers(0, 3),
                "shared": st.integers(0, 300),
                "length": st.sampled_from([1, 2, 9, 30, 100, 280, 600]),
                "reply": st.integers(1, 40),
                "tenant": st.sampled_from("abc"),
                "scored": st.booleans(),
                "cancelled": st.booleans(),
            }
        ),
        max_size=10,
    ),
)
def test_every_mix_finishes_within_the_limits_of_a_step(window, running, prefill, full_pages, arrivals):
    window_pages = min(full_pages, cost_of(16, window, 1, 1).minimum(running, prefill)) if window else 0
    server = Simulation(geometry(full_pages, window_pages, window, running=running, prefill=prefill))
    preempt = server.scheduler.preempt_newest

    def preempt_only_for_full_pages():
        assert full_pages < 1000
        return preempt()

    def step():
        scheduled = server.step()
        assert sum(count for count in scheduled.token_counts.values() if count > 1) <= prefill
        assert len(server.scheduler.running) <= running
        assert sum(map(len, scheduled.scored.values())) <= MAX_PROMPT_LOGPROB_ROWS
        for state, rows in scheduled.scored.items():
            state.unscored = state.unscored[len(rows) :]

    server.scheduler.preempt_newest = preempt_only_for_full_pages
    replies = {}
    for index, arrival in enumerate(arrivals):
        prompt = ([0] * arrival["shared"] + [index + 10] * 600)[: arrival["length"]]
        score_from = 1 if arrival["scored"] else None
        request = server.add(prompt, arrival["reply"], tenant=arrival["tenant"], score_from=score_from)
        for _ in range(arrival["pause"]):
            if server.busy:
                step()
        if arrival["cancelled"]:
            server.scheduler.cancel(request)
        else:
            replies[request] = arrival["reply"]
    while server.busy:
        step()
        assert len(server.chunks) < 20_000
    assert {request: len(server.outputs[request].tokens) for request in replies} == replies
    assert not any(usage.locked for usage in server.cache.usage())
