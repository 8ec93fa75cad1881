"""The state pool of a recurrent model: how it is sized, and how much of a prefix its snapshots serve."""

import random
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcache.cache import HybridKVCache, PoolUsage
from kvcache.host_tier import TierLayout
from kvcache.sequence import PagedSequence
from kvcache.sizing import Defaults, Sizing, SizingError, least_bytes, solve
from tests.support.simulation import Simulation, cost_of, geometry_of_pools, recurrent_cost
from tests.support.tiers import Host, TieredSimulation

LENGTH = 12_000
PLENTY = 1 << 40
CPU = Defaults(max_running_requests=32, max_prefill_length=128, cache_bytes=1 << 30)
# Qwen3.5-0.8B in bfloat16. A state takes as much as the keys and values of 1,644 tokens.
SMALLEST_QWEN = recurrent_cost(full_bytes=16 * 6 * 2 * 2 * 256 * 2, state_bytes=18 * 4 * (16 * 128 * 128 + 3 * 6144))


@pytest.fixture
def fresh():
    generator = random.Random(0)
    return lambda count: generator.choices(range(8, 40_000), k=count)


@pytest.fixture(params=[0, 40], ids=["new", "after-short-chats"])
def server(request, fresh):
    """With so few running requests, hardly any of their slots are left idle for snapshots."""
    server = Simulation(solve(Sizing(16_384, max_running_requests=2), SMALLEST_QWEN, PLENTY, CPU))
    server.cached(fresh(LENGTH))
    for _ in range(request.param):
        server.cached(fresh(200))
    return server


def with_slots(slots, running=4):
    return geometry_of_pools((), 2048, 0, 16, running=running, state_slots=slots)


def test_a_resend_and_the_next_turn_reuse_all(server, fresh):
    prompt = fresh(LENGTH)
    server.cached(prompt, reply=400)
    assert server.cached(prompt) == LENGTH - 16
    assert server.cached(prompt + [7] * 400 + fresh(50)) == LENGTH + 400 - 16


@pytest.mark.parametrize(("kept", "share"), [(LENGTH - 40, 0.99), (10_200, 0.9), (6000, 0.9)])
def test_an_edit_reuses_most_of_what_precedes_it(server, fresh, kept, share):
    prompt = fresh(LENGTH)
    server.cached(prompt)
    assert share * kept <= server.cached(prompt[:kept] + fresh(LENGTH - kept)) <= kept


def test_a_shared_system_prompt_serves_the_second_user_mostly_and_the_third_wholly(server, fresh):
    system = fresh(6000)
    first, second, third = (server.cached(system + fresh(6000)) for _ in range(3))
    assert (first, third) == (0, 6000)
    assert second >= 0.9 * 6000


def test_six_chats_in_turn_all_stay_resumable(server, fresh):
    chats = [fresh(4000) for _ in range(6)]
    for chat in chats:
        server.cached(chat)
    assert min(server.cached(chat + fresh(50)) for chat in chats) >= 4000 - 64


@pytest.mark.parametrize("shared", [320, 5008])
def test_requests_that_arrive_together_compute_their_common_prefix_once(fresh, shared):
    server, prefix = Simulation(with_slots(8)), fresh(shared)
    for length in (4000, 48, 48, 48, 48, 48):
        server.add(prefix + fresh(length), reply=1)
    server.run()
    assert sum(server.chunks) == shared + 4000 + 5 * 48


def test_snapshots_cost_no_extra_step(fresh):
    server = Simulation(with_slots(40))
    server.cached(fresh(1100), reply=1)
    assert server.chunks == [512, 512, 76]
    assert server.cache.usage()[-1].cached == 5  # every 256 tokens, of which the last precedes an edit, and at the end


@pytest.mark.parametrize(("copies", "lag"), [(1, 0), (3, 0), (3, 2)])
def test_a_long_reply_keeps_one_snapshot_however_many_requests_write_the_same(fresh, copies, lag):
    server, prompt = Simulation(with_slots(40)), fresh(10)
    for _ in range(copies):
        server.add(prompt, reply=1000)
        for _ in range(lag):
            server.step()
    for _ in range(900 - copies * lag):
        server.step()
    assert server.cache.usage()[-1] == PoolUsage(free=39 - copies, cached=1, locked=copies)


def test_the_snapshot_of_a_reply_stays_while_another_request_has_yet_to_read_it(fresh):
    cache, writer = HybridKVCache(with_slots(8)), PagedSequence(fresh(10))
    writer.tokens.extend(fresh(90))
    cache.admit(writer, cache.match(writer), chunk=1)

    def compute(count):
        cache.extend(writer, count)
        cache.plan_states(writer, count)
        cache.advance(writer, count)

    compute(40)
    cache.limits = with_slots(1)  # so that the third page ends in no snapshot
    compute(16)
    cache.limits = cache.geometry
    reader = PagedSequence(writer.tokens[:60])
    cache.admit(reader, cache.match(reader), chunk=1)
    held = cache.states.slots_of(reader)
    compute(16)
    assert reader.computed == 32 and cache.plan_states(reader, 1)[0].source == held[-1] >= 0


def test_the_smallest_pool_runs_a_full_batch_of_requests_that_each_resume(fresh):
    server, prompts = Simulation(with_slots(5)), [fresh(100) for _ in range(4)]
    for prompt in prompts:
        server.cached(prompt, reply=1)
    requests = [server.add(prompt + fresh(5), reply=50) for prompt in prompts]
    for _ in range(4):
        server.step()
    assert len(server.scheduler.running) == 4
    server.run()
    assert any(server.outputs[request].cached_tokens for request in requests)


@pytest.mark.parametrize("length", [500, 512, 530])
def test_the_only_snapshot_that_there_is_room_for_serves_an_edit_at_the_end(fresh, length):
    server, prompt = Simulation(replace(with_slots(2, running=1), requested_prefill=1024)), fresh(length)
    server.cached(prompt)
    assert server.cached(prompt[:-40] + fresh(40)) == (length - 64) // 16 * 16


def test_the_turns_of_a_long_conversation_do_not_crowd_out_a_system_prompt_or_another_chat(fresh):
    server, system, other = Simulation(with_slots(12, running=1)), fresh(1000), fresh(3000)
    server.cached(system + fresh(300))
    server.cached(chat := system + fresh(300))
    server.cached(other)
    for _ in range(30):
        server.cached(chat := chat + [7] * 3 + fresh(100))
    assert server.cached(system + fresh(300)) == 992
    assert server.cached(other + fresh(10)) >= 3000 - 80


def test_a_tier_gets_the_ends_of_a_prompt_and_of_its_reply_but_not_every_page_of_it(fresh):
    geometry, prompt = with_slots(8), fresh(200)
    host = Host(geometry.cost, full_slots=100, state_slots=50)
    TieredSimulation(geometry, host).cached(prompt, reply=300)
    assert host.usage.snapshots == 3
    hits = [TieredSimulation(geometry, host).cached(each) for each in (prompt[:150], prompt, prompt + [7] * 300)]
    assert hits == [128, 192, 496]


@pytest.mark.parametrize("length", [511, 512, 513])
def test_a_tier_gets_sound_snapshots_of_a_prompt_that_is_recomputed_together_with_its_reply(fresh, length):
    geometry, prompt = replace(with_slots(8), requested_prefill=2048), fresh(length)
    host = Host(geometry.cost, full_slots=100, state_slots=50)
    server = TieredSimulation(geometry, host)
    server.add(prompt, reply=50, generated=[7] * 40)
    server.run()
    assert TieredSimulation(geometry, host).cached(prompt + [7] * 5) >= 496


def test_a_request_waits_for_a_slot_to_load_a_snapshot_into_and_does_not_recompute_its_prefix(fresh):
    geometry, prompt = with_slots(3, running=2), fresh(1000)
    host = Host(geometry.cost, full_slots=100, state_slots=50)
    TieredSimulation(with_slots(8), host).cached(prompt)
    server = TieredSimulation(geometry, host)
    server.add(fresh(10), reply=20)
    for _ in range(7):  # The last ends a page, so that request locks the snapshot there for one step.
        server.step()
    assert server.cache.lockable_slots == 1
    assert server.cached(prompt) == 992


def test_a_tier_divides_its_bytes_evenly_between_pages_and_snapshots():
    pages, snapshots = TierLayout.within(4 << 30, SMALLEST_QWEN, tp_size=1).slots
    assert snapshots * SMALLEST_QWEN.state_bytes == pytest.approx(2 << 30, rel=0.02)
    assert pages * SMALLEST_QWEN.full_bytes == pytest.approx(2 << 30, rel=0.02)


def test_a_defaulted_state_pool_matches_the_full_pool_in_bytes_and_gives_way_where_memory_is_short():
    sizing = Sizing(16_384, max_running_requests=4, num_tokens=32_768)
    assert solve(sizing, SMALLEST_QWEN, PLENTY, CPU).state_slots == 32_768 // 1644
    assert solve(replace(sizing, max_running_requests=32), SMALLEST_QWEN, PLENTY, CPU).state_slots == 48
    assert solve(Sizing(262_144), SMALLEST_QWEN, PLENTY, CPU).state_slots == 32 + (1 << 30) // SMALLEST_QWEN.state_bytes
    least = least_bytes(sizing, SMALLEST_QWEN, CPU)
    assert solve(sizing, SMALLEST_QWEN, least + 2 * SMALLEST_QWEN.state_bytes, CPU).state_slots == 4 + 1 + 2


def test_few_slots_lower_a_defaulted_number_of_running_requests_but_not_a_given_one():
    geometry = solve(Sizing(4096, num_state_slots=12), SMALLEST_QWEN, PLENTY, CPU)
    assert (geometry.state_slots, geometry.max_running_requests, geometry.requested_prefill) == (12, 8, 128)
    with pytest.raises(SizingError, match=r"num_state_slots is 12; it must be from 13 \(one more than max_running"):
        solve(Sizing(4096, max_running_requests=12, num_state_slots=12), SMALLEST_QWEN, PLENTY, CPU)


def test_a_model_without_recurrent_layers_refuses_the_key():
    with pytest.raises(SizingError, match="num_state_slots is set, but this model has no recurrent layers"):
        solve(Sizing(4096, num_state_slots=40), cost_of(16, 128, 1, 1), PLENTY, CPU)


@settings(max_examples=400)
@given(
    cost=st.builds(recurrent_cost, st.integers(0, 3), st.integers(1, 200)),
    sizing=st.builds(
        Sizing,
        max_model_len=st.integers(2, 3000),
        max_running_requests=st.none() | st.integers(1, 8),
        num_tokens=st.none() | st.integers(1, 600).map(lambda pages: 16 * pages),
        num_state_slots=st.none() | st.integers(1, 60),
    ),
    budget=st.integers(1, 8000),
)
def test_any_keys_give_a_sound_geometry_or_a_range_whose_ends_are_accepted(cost, sizing, budget):
    defaults = Defaults(max_running_requests=8, max_prefill_length=64, cache_bytes=2000)
    try:
        geometry = solve(sizing, cost, budget, defaults)
    except SizingError as error:
        if found := re.fullmatch(r"(\w+) is .* from (\d+) .* to (\d+) .*", str(error)):
            assert int(found[2]) <= int(found[3])
            for end in found.groups()[1:]:
                try:
                    solve(replace(sizing, **{found[1]: int(end)}), cost, budget, defaults)
                except SizingError as next_error:
                    assert not str(next_error).startswith(found[1])
        return
    assert least_bytes(sizing, cost, defaults) <= geometry.bytes <= budget
    assert geometry.full_pages * 16 >= sizing.max_model_len
    assert sizing.num_state_slots in (None, geometry.state_slots)
    assert sizing.num_tokens in (None, 16 * geometry.full_pages)
    assert sizing.max_running_requests in (None, geometry.max_running_requests)
    snapshots = geometry.state_slots - geometry.max_running_requests
    assert snapshots >= 1
    if cost.full_bytes and not sizing.num_state_slots and snapshots > max(1, geometry.max_running_requests // 2):
        assert geometry.state_slots * cost.state_bytes <= geometry.full_pages * cost.full_bytes
