"""Bytes follow demand between real schedulers and caches, under the real controller. All times here are virtual."""

import asyncio
from asyncio import sleep
from dataclasses import replace
from itertools import pairwise

import pytest

from benchmarks.bursts.run import Scenario, simulate
from tests.support.fleet import GIB, SMALL, SOURCE
from tests.support.loads import DOCUMENT, at_random, cached_after, crowd, document, go_round
from tests.support.serving_world import ServingWorld, loaded_world
from workers.model.families import describe
from workers.spec import DeviceKind


async def test_two_models_that_take_turns_each_have_their_working_set_cached_within_a_minute():
    world, total = await loaded_world({"a": {}, "b": {}})
    for model in "abab":
        assert cached_after(await go_round(world, model, 0.7 * total, seconds=80), seconds=60) == 1
    event = (await world.events("rebalanced"))[-1]
    assert event["model"] == "b" and f"to {world.tokens('b'):,} full tokens" in event["message"]
    assert "would have saved about" in event["message"]
    for model in "ab":
        report = await world.call("cache", model)
        assert (report["elastic"], report["revision"], report["replicas"][0]["revision"]) == (True, 0, 0)
        assert (report["config_drift"], report["last_rebuild"]) == ({}, None)
    assert not world.violations


async def test_a_turn_that_comes_just_after_the_controllers_restart_is_followed_too():
    world, total = await loaded_world({"a": {}, "b": {}})
    await go_round(world, "a", 0.7 * total, seconds=15)
    world.crash_controller()
    await go_round(world, "a", 0.7 * total, seconds=12)
    assert world.tokens("a") > 0.7 * total
    assert cached_after(await go_round(world, "b", 0.7 * total, seconds=80), seconds=60) == 1


async def test_fixed_halves_cache_none_of_it_and_are_left_alone():
    world, total = await loaded_world({"a": {"num_tokens": 65_536}, "b": {"num_tokens": 65_536}})
    assert cached_after(await go_round(world, "a", 0.7 * total, seconds=80), seconds=0) == 0
    assert not await world.events("rebalanced") and not (await world.call("cache", "a"))["elastic"]


async def test_a_new_working_set_is_followed_even_though_the_rates_stay_the_same():
    world, total = await loaded_world({"a": {}, "b": {}})
    for large, small in ("ab", "ba"):
        sizes = {large: int(0.7 * total) // DOCUMENT, small: 2}
        loads = [at_random(world, name, lambda _, number, n=size: number % n, 3, 60) for name, size in sizes.items()]
        await asyncio.gather(*loads)
        assert world.tokens(large) > 0.7 * total


LOADS = {
    "round and round": lambda documents: lambda luck, number: number % documents,
    "any of a set": lambda documents: lambda luck, number: luck.randrange(documents),
    "a long tail": lambda documents: lambda luck, number: int(luck.paretovariate(0.3)) % 100_000,
}


@pytest.mark.parametrize("noise", [0, 0.25])
@pytest.mark.parametrize("load", LOADS)
async def test_two_equal_loads_stop_being_resized(load, noise):
    world, total = await loaded_world({"a": {}, "b": {}})
    choose = LOADS[load](int(0.7 * total) // DOCUMENT)
    settled = world.now() + 150
    await asyncio.gather(*(at_random(world, model, choose, rate=1.5, seconds=800, noise=noise) for model in "ab"))
    for model in "ab":
        events = await world.events("rebalanced")
        times = [event["time"] for event in events if event["model"] == model and event["time"] > settled]
        assert all(later - earlier > 299 for earlier, later in pairwise(times))


async def test_prompts_that_never_come_back_earn_no_memory():
    world, _ = await loaded_world({"a": {}, "b": {}})
    before = world.tokens("b")
    await at_random(world, "b", lambda _, number: number, rate=3, seconds=120)
    assert world.tokens("b") == before


async def test_a_cache_that_was_shrunk_before_its_first_use_grows_during_its_first_round():
    world, total = await loaded_world({"a": {}, "b": {}})
    await go_round(world, "a", 0.7 * total, seconds=60)
    shares = await go_round(world, "b", 0.7 * total, seconds=70, pause=0.6)  # A round takes over half a minute.
    assert cached_after(shares, seconds=60) == 1


async def test_a_small_working_set_is_kept_against_a_neighbour_that_would_gain_less():
    world, total = await loaded_world({"a": {}, "b": {}})
    huge = at_random(world, "a", lambda luck, _: luck.randrange(5 * total // DOCUMENT), rate=3, seconds=200)
    _, shares = await asyncio.gather(huge, go_round(world, "b", 0.25 * total, seconds=200))
    assert world.tokens("a") > 0.6 * total and cached_after(shares, seconds=60) == 1


QWEN = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "num_attention_heads": 8}
QWEN |= {"model_type": "qwen3_5_text", "num_key_value_heads": 2, "head_dim": 256, "vocab_size": 50_000}
RECURRENT = replace(SOURCE, description=describe(QWEN))
SHORT = {"page_size": 16, "max_model_len": 2048, "max_running_requests": 16, "max_prefill_length": 256}


@pytest.mark.parametrize(
    ("source", "memory", "documents", "pool", "key"),
    [
        (SOURCE, 2900 << 20, 50, "swa_num_tokens", {"swa_num_tokens": 10_240}),
        (RECURRENT, 6 * GIB, 18, "num_state_slots", {"num_state_slots": 17}),
    ],
)
@pytest.mark.parametrize("is_given", [False, True])
async def test_bytes_move_between_one_models_pools_unless_that_pool_is_given(
    source, memory, documents, pool, key, is_given
):
    world, _ = await loaded_world({"m": SHORT | (key if is_given else {})}, source=source, memory=memory)
    before = (await world.call("cache", "m"))["geometry"]
    for number in range(8 * documents):
        reply = await world.send("m", document(number % documents, tokens=384), max_tokens=1)
        await sleep(0.2)
    after = (await world.call("cache", "m"))["geometry"]
    if is_given:
        assert (after[pool], reply.cached_tokens) == (before[pool], 0)
    else:
        assert after[pool] > before[pool] and after["num_tokens"] < before["num_tokens"]
        assert reply.cached_tokens >= 320 and not world.violations


async def test_a_model_with_only_window_layers_grows_too():
    source = replace(SOURCE, description=describe(SMALL | {"attention_types": [[["local"], 12]]}))
    world, _ = await loaded_world(dict.fromkeys("ab", SHORT), source=source, memory=5 * GIB)
    documents = int(1.3 * world.replicas("b")[0].geometry.window_pages) // 24
    for number in range(documents * 4 + 300):
        reply = await world.send("b", document(number % documents, tokens=384), max_tokens=1)
        await sleep(0.1)
    assert reply.cached_tokens == 384 and not world.violations


async def cpu_world(**keys):
    world = ServingWorld({"m": {}}, memory=24 * GIB, kind=DeviceKind.CPU, **keys)
    machine = world.machines["node0"]
    machine.memory = 24 * GIB
    world.other_programs = 2 * GIB

    def free_memory():
        pages = sum(replica.scheduler.cache.pools.full.used for replica in machine.holders.values())
        return machine.memory - world.other_programs - SMOLLM_1_7B_WEIGHTS - pages * 128 * SMOLLM_1_7B_TOKEN

    machine.free_memory = free_memory
    await world.call("load", "m")
    assert world.tokens("m") == 8192
    return world


SMOLLM_1_7B_WEIGHTS = 3_422_752_768
SMOLLM_1_7B_TOKEN = 2 * 24 * 2048 * 2


@pytest.mark.parametrize("is_elastic", [True, False])
async def test_a_default_cpu_cache_grows_into_free_memory(is_elastic):
    world = await cpu_world(elastic_cache=is_elastic)
    assert cached_after(await go_round(world, "m", 40_000, seconds=60), seconds=45) == is_elastic
    assert world.tokens("m") > 40_000 if is_elastic else world.tokens("m") == 8192


async def test_a_cpu_cache_takes_only_memory_that_is_really_free_and_gives_it_back():
    world = await cpu_world()
    free_memory = world.machines["node0"].free_memory
    world.other_programs = 8 * GIB
    load = asyncio.create_task(at_random(world, "m", lambda luck, _: luck.randrange(60), rate=3, seconds=999))
    await sleep(120)
    grown = world.tokens("m")
    assert grown > 40_000 and free_memory() > 2.4 * GIB
    world.other_programs = 11 * GIB
    await sleep(10)
    assert world.tokens("m") < grown and free_memory() > 2.4 * GIB
    assert "for other programs" in (await world.events("rebalanced"))[-1]["message"]
    load.cancel()


async def test_all_replicas_grow_together_and_each_device_finds_its_own_donor():
    world, _ = await loaded_world({"twice": {"replicas": 2}, "a": {}, "b": {}}, nodes=(2,))
    before = world.tokens("twice")
    assert {len(device["models"]) for device in (await world.call("cluster"))["devices"]} == {2}
    await go_round(world, "twice", 1.3 * before, seconds=60)
    assert world.tokens("twice") > 1.3 * before > max(world.tokens("a"), world.tokens("b")) and not world.violations


async def test_a_flood_gets_idle_memory_but_never_the_room_of_a_neighbours_running_requests():
    world, total = await loaded_world({"flood": {}, "m": {}})
    steady = asyncio.create_task(crowd(world, "m", users=8, seconds=120))
    await sleep(10)
    await crowd(world, "flood", users=60, seconds=100, prompt_tokens=7000)
    assert world.tokens("flood") > 0.7 * total and world.tokens("m") >= 8 * (DOCUMENT + 200)
    assert not any(reply.preemptions for reply in await steady)
    events = await world.events("rebalanced")
    assert any(event["model"] == "flood" and "wait for pages" in event["message"] for event in events)


@pytest.mark.parametrize(
    ("users", "prompt_tokens", "reply"),
    [
        pytest.param(10, 256, 6000, id="long replies"),
        pytest.param(17, 7000, 600, id="most of the device, and a short queue"),
    ],
)
async def test_a_flood_preempts_no_request_of_a_neighbour(users, prompt_tokens, reply):
    world, _ = await loaded_world({"flood": {}, "m": {"max_running_requests": 16}})
    world.step_seconds = 0.03
    steady = asyncio.create_task(crowd(world, "m", users, seconds=120, prompt_tokens=prompt_tokens, reply=reply))
    await sleep(60)
    (replica,) = world.replicas("m")
    before = replica.scheduler.demand().pools[0].preemptions
    await crowd(world, "flood", users=30, seconds=30, prompt_tokens=7000, reply=20)
    assert world.tokens("m") >= min(users, 16) * (prompt_tokens + reply)
    await steady
    assert replica.scheduler.demand().pools[0].preemptions == before


async def test_a_model_whose_requests_wait_gets_back_its_share_from_a_flood():
    world, total = await loaded_world({"flood": {}, "m": {}})
    flood = asyncio.create_task(crowd(world, "flood", users=60, seconds=150, prompt_tokens=7000))
    await sleep(40)
    assert world.tokens("m") < 0.1 * total
    await crowd(world, "m", users=60, seconds=100, prompt_tokens=7000)
    assert world.tokens("m") == pytest.approx(total / 2, rel=0.1)
    assert (await world.events("rebalanced"))[-1]["time"] < world.now() - 60
    await flood
    assert not world.violations


async def test_a_growth_that_fails_is_rolled_back_and_tried_again_later():
    world, total = await loaded_world({"a": {}, "b": {}})
    (replica,) = world.replicas("a")
    replica.lacks_memory = True
    before = world.tokens("a")
    await go_round(world, "a", 0.7 * total, seconds=45)
    assert world.tokens("a") == before and "out of memory" in (await world.events("not_rebalanced"))[0]["message"]
    replica.lacks_memory = False
    assert cached_after(await go_round(world, "a", 0.7 * total, seconds=100), seconds=90) == 1


async def test_bursts_recompute_and_wait_at_most_half_as_much_as_under_fixed_shares():
    scenario = Scenario(seed=2, models=12, devices=4, seconds=900)
    elastic, fixed = await simulate(scenario, "elastic"), await simulate(scenario, "fixed")
    assert elastic.recomputed_tokens < fixed.recomputed_tokens / 2
    assert elastic.waiting_seconds < fixed.waiting_seconds / 2
