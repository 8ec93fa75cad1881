"""What a scheduler reports of its demand. The oracle for what a size would save is a real cache of that size."""

import random

import pytest

from kvcache import reuse
from tests.support.simulation import Simulation, geometry, geometry_of_pools

CHATS = 20


def chat(simulation, first_tokens, requests=4 * CHATS):
    """Continue chats in a seeded order, and return the tokens that were cached."""
    luck = random.Random(0)
    prompts = [luck.choices(range(1000), k=first_tokens) for _ in range(CHATS)]
    cached = 0
    for index in luck.choices(range(CHATS), k=requests):
        cached += simulation.cached(prompts[index], reply=8)
        prompts[index] = prompts[index] + [7] * 8 + luck.choices(range(1000), k=30)
    return cached


def would_save(demand, pool, pages):
    return sum(tokens for size, tokens in demand.pools[pool].reusable_tokens.items() if size <= pages)


POOLS = {
    "full": (0, geometry, (200, 400, 600, 1000)),
    "window": (1, lambda pages: geometry(9999, pages, window=128, running=1, prefill=128), (100, 150, 250, 600)),
    "state": (1, lambda slots: geometry_of_pools([], 9999, 0, 16, running=1, state_slots=slots), (15, 30, 45, 90)),
}


@pytest.mark.parametrize(("name", "tolerance"), [("full", 0.1), ("window", 0.3), ("state", 0.15)])
def test_a_small_cache_predicts_what_each_larger_one_hits(name, tolerance):
    pool, geometry_of, sizes = POOLS[name]
    small = Simulation(geometry_of(sizes[0]))
    chat(small, 600)
    hits = [chat(Simulation(geometry_of(size)), 600) for size in sizes]
    assert hits == sorted(set(hits))
    predicted = [would_save(small.scheduler.demand(), pool, size) for size in sizes]
    assert predicted == pytest.approx(hits, abs=tolerance * hits[-1])
    assert predicted[-1] == pytest.approx(hits[-1], rel=0.02)


def test_a_working_set_that_goes_round_is_saved_by_no_size_below_it():
    simulation = Simulation(geometry(100))
    for index in [*range(10)] * 3:
        assert simulation.cached([index] * 321, reply=1) == 0
    demand = simulation.scheduler.demand()
    assert (would_save(demand, 0, 200), would_save(demand, 0, 216)) == (0, 2 * 10 * 320)
    assert (demand.requests, demand.prompt_tokens, demand.pools[0].new_pages) == (30, 30 * 321, 200)


def test_prompts_under_another_salt_are_no_reuse():
    simulation = Simulation(geometry(100))
    for salt in "abc":
        simulation.cached([1] * 100, salt=salt)
    assert not simulation.scheduler.demand().pools[0].reusable_tokens


def test_the_profile_forgets_old_requests_and_goes_on_counting(monkeypatch):
    monkeypatch.setattr(reuse, "REMEMBERED_REQUESTS", 16)
    simulation = Simulation(geometry(100))
    for index in [0, *range(1, 50), 0, 49, 45]:
        simulation.cached([index] * 33, reply=1)
    demand = simulation.scheduler.demand()
    assert demand.pools[0].reusable_tokens == {5: 32, 13: 32}


def test_hits_and_evictions_are_counted_for_the_pool_that_had_them():
    simulation = Simulation(geometry(9999, 60, window=128, running=1, prefill=128))
    cached = chat(simulation, 600)
    full, window = simulation.scheduler.demand().pools
    assert window.hit_tokens == cached < full.hit_tokens == chat(Simulation(geometry(9999)), 600)
    assert full.evicted_pages == 0 < window.evicted_pages


def test_a_short_pool_reports_its_preemptions_and_the_pages_that_its_queue_needs():
    simulation = Simulation(geometry(30, running=4))
    events = []
    simulation.scheduler.on_event = lambda request, event: events.append(event.value)
    for index in range(4):
        simulation.add([index] * 160, reply=160)
    simulation.step()
    demand = simulation.scheduler.demand()
    assert (len(simulation.scheduler.running), demand.running_pages, demand.queued_pages) == (2, 40, 40)
    simulation.run()
    demand = simulation.scheduler.demand()
    assert demand.pools[0].preemptions == events.count("preempted") > 0
    assert (demand.running_pages, demand.queued_pages, demand.prompt_tokens) == (0, 0, 640)


def test_requests_that_wait_only_for_a_place_in_the_batch_ask_for_no_pages():
    simulation = Simulation(geometry(300, running=1))
    for index in range(4):
        simulation.add([index] * 160)
    simulation.step()
    assert simulation.scheduler.waiting and simulation.scheduler.demand().queued_pages == 0
