"""How much of a prefix is reused on a hybrid model whose window pool is smaller than the prefix."""

import random

import pytest

from kvcache.cache import PoolUsage
from kvcache.sequence import PagedSequence
from kvcache.sizing import Defaults, Sizing, solve
from tests.support.simulation import Simulation, cost_of, geometry
from workers.model.sharding import WINDOW_POOL

LENGTH = 12_000


def simulation(window=128, num_tokens=32_768, max_model_len=16_384):
    sizing = Sizing(max_model_len, max_running_requests=4, max_prefill_length=512, num_tokens=num_tokens)
    return Simulation(solve(sizing, cost_of(16, window, 1, 5), 1 << 40, Defaults(4, 512)))


@pytest.fixture
def fresh():
    generator = random.Random(0)
    return lambda count: [generator.randrange(8, 40_000) for _ in range(count)]


@pytest.fixture(params=[0, 40], ids=["new", "after-short-chats"])
def server(request, fresh):
    server = simulation()
    for _ in range(request.param):
        server.cached(fresh(200))
    return server


def test_a_resend_and_the_next_turn_reuse_all(server, fresh):
    prompt = fresh(LENGTH)
    server.cached(prompt, reply=400)
    assert server.cached(prompt) == LENGTH - 16
    assert server.cached(prompt + [7] * 400 + fresh(50)) >= LENGTH + 400 - 16


@pytest.mark.parametrize(("kept", "share"), [(LENGTH - 40, 0.99), (10_200, 0.96), (6000, 0.96)])
def test_an_edit_reuses_most_of_what_precedes_it(server, fresh, kept, share):
    prompt = fresh(LENGTH)
    server.cached(prompt)
    assert share * kept <= server.cached(prompt[:kept] + fresh(LENGTH - kept)) <= kept


def test_edits_anywhere_in_the_second_half_of_a_prompt_recompute_little_in_a_cache_that_stays_full(server, fresh):
    for kept in range(6143, LENGTH, 512):  # each just before a resume point, which is the worst case
        prompt = fresh(LENGTH)
        server.cached(prompt)
        assert kept - server.cached(prompt[:kept] + fresh(LENGTH - kept)) < 256


def test_a_shared_system_prompt_serves_the_second_user_mostly_and_the_third_wholly(server, fresh):
    system = fresh(6000)
    first, second, third = (server.cached(system + fresh(6000)) for _ in range(3))
    assert (first, third) == (0, 6000)
    assert second >= 0.96 * 6000


def test_six_chats_in_turn_all_stay_resumable(server, fresh):
    chats = [fresh(4000) for _ in range(6)]
    for chat in chats:
        server.cached(chat)
    assert [server.cached(chat + fresh(50)) for chat in chats] == [4000] * 6


def test_pressure_thins_the_checkpoints_of_one_prompt_evenly(fresh):
    prompt, hits = fresh(16_000), []
    for kept in range(2000, 16_000, 1000):
        server = Simulation(geometry(4096, 180, window=128))
        server.cached(prompt)
        hits.append(kept - server.cached(prompt[:kept] + fresh(20)))
    assert 512 < max(hits) < 2048


def test_recomputing_brings_evicted_window_pages_back_without_new_full_pages(fresh):
    server, prompt = simulation(), fresh(1000)
    server.cached(prompt, reply=1)
    full, window = server.cache.usage()
    server.cache.evict(WINDOW_POOL, window.cached)
    assert server.cached(prompt, reply=1) == 0
    assert server.cache.usage() == (full, window)
    assert server.cached(prompt) == 992


def test_window_pages_behind_a_running_request_are_reclaimable_while_its_full_pages_are_locked(fresh):
    server = simulation()
    server.add(fresh(3200), reply=100)
    for _ in range(10):
        server.step()
    full, window = server.cache.usage()
    assert (full.locked, full.cached, window.locked, window.cached) == (201, 0, 9, 192)
    server.cache.evict(WINDOW_POOL, 192)
    server.run()


@pytest.mark.parametrize("shared", [320, 5008, 11_984])
def test_requests_that_arrive_together_compute_their_common_prefix_once(server, fresh, shared):
    prefix = fresh(shared)
    server.chunks.clear()
    for length in (4000, 48, 48, 48, 48, 48):
        server.add(prefix + fresh(length), reply=1)
    server.run()
    assert sum(server.chunks) == shared + 4000 + 5 * 48


def test_a_salt_keeps_prefixes_apart(fresh):
    server, prompt = simulation(), fresh(100)
    assert [server.cached(prompt, salt=salt) for salt in ("a", "b", "", "a")] == [0, 0, 0, 96]


def test_the_coldest_prefix_is_evicted_first_and_from_its_end(fresh):
    server = Simulation(geometry(full_pages=25))
    old, recent = fresh(161), fresh(161)
    for prompt in (recent, old, recent, fresh(161)):
        server.cached(prompt, reply=1)
    assert server.cached(recent, reply=1) == 160
    assert server.cached(old, reply=1) == 64


def test_a_window_shrink_evicts_only_the_shortfall_and_whole_checkpoints_last(fresh):
    server, prompt = Simulation(geometry(512, 512, window=128)), fresh(8185)
    server.add(prompt, reply=7)
    while not server.outputs:
        server.step()
    full, window = server.cache.usage()
    assert (full.locked, full.cached, window.free) == (512, 0, 0)
    resume_points = 15 * 8 + 4  # of 8 pages every 512 tokens, and the margin before the prompt's end
    for size in (300, window.locked + resume_points, window.locked + resume_points - 20):
        server.cache.resize(geometry(512, size, window=128), server.scheduler.running.values())
        assert server.cache.usage() == (full, PoolUsage(free=0, cached=size - window.locked, locked=window.locked))
        resumable = [
            server.cache.match(PagedSequence(prompt[: end + 1])).resumable * 16 == end for end in range(512, 8000, 512)
        ]
        assert resumable.count(False) == (3 if size < window.locked + resume_points else 0)
