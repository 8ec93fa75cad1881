"""Loads, operators and adapters take room from elastic caches, and no byte is lost on the way. Times are virtual."""

import asyncio
from asyncio import sleep
from dataclasses import replace

import pytest

from cluster.config import parse_model
from cluster.control.elastic import rooms
from cluster.rebuild_request import RebuildRequest
from cluster.state import Tier
from kvcache.host_tier import TierUsage
from tests.support import adapter_world
from tests.support.fleet import GIB, SMALL, SOURCE, Stage
from tests.support.loads import cached_after, crowd, go_round
from tests.support.serving_world import KEYS, ServingWorld, loaded_world
from tests.support.simulated_cluster import AdapterFiles
from workers.model.families import describe


def names(world):
    return sorted(replica.spec.model for replica in world.replicas())


def rebuild(world, model, **fields):
    return world.begin("rebuild", RebuildRequest(model, token=f"{fields} at {world.now()}", **fields))


async def assert_ledger_is_true(world):
    (device,) = (await world.call("cluster"))["devices"]
    assert (device["used_bytes"], device["in_transit_bytes"]) == (sum(each.bytes for each in world.replicas()), 0)
    assert not world.violations


@pytest.mark.parametrize(("is_elastic", "staying"), [(True, ["a", "b"]), (False, ["b"])])
async def test_a_load_shrinks_its_neighbour_to_an_even_share_instead_of_evicting_it(is_elastic, staying):
    world = ServingWorld({"a": {}, "b": {}}, elastic_cache=is_elastic)
    for name in "ab":
        await world.call("load", name)
    assert names(world) == staying
    if is_elastic:
        assert world.tokens("a") == pytest.approx(world.tokens("b"), abs=256)
        assert "to make room for a replica of 'b'" in (await world.events("rebalanced"))[0]["message"]
    await assert_ledger_is_true(world)


async def test_models_that_are_asked_for_at_once_all_get_room():
    world = ServingWorld({name: {} for name in "abcd"})
    await asyncio.gather(*map(world.acquire, "abcd"))
    assert names(world) == list("abcd") and not await world.events("evicted")
    await assert_ledger_is_true(world)


async def test_only_when_shrinking_is_not_enough_is_the_least_recently_used_model_evicted():
    world, _ = await loaded_world({name: {} for name in "abc"}, memory=20 * GIB)
    await world.call("add_model", parse_model({"name": "d", "model": "hub/model"} | KEYS), "token", False)
    for name in "ac":
        await world.send(name, [1, 2, 3])
    await sleep(10)
    await world.call("load", "d")
    assert names(world) == list("acd")
    await assert_ledger_is_true(world)


async def test_the_device_that_was_used_longest_ago_is_the_one_that_is_shared():
    world = ServingWorld({name: {} for name in "abc"}, nodes=(2,))
    for name in "ab":
        await world.call("load", name)
    await world.send("a", [1, 2, 3])
    await sleep(10)
    await world.call("load", "c")
    assert [device["models"] for device in (await world.call("cluster"))["devices"]] == [["a"], ["b", "c"]]


async def test_a_neighbour_that_an_operator_has_sized_is_evicted_and_never_shrunk():
    world = ServingWorld({"a": {"num_tokens": 163_840}, "b": {}})
    for name in "ab":
        await world.call("load", name)
    assert names(world) == ["b"] and not await world.events("rebalanced")


async def test_a_neighbour_that_cannot_be_resized_is_evicted_after_all():
    world, _ = await loaded_world({"a": {}}, drain_timeout=5)
    await world.call("add_model", parse_model({"name": "b", "model": "hub/model"} | KEYS), "token", False)
    world.replicas("a")[0].is_deaf = True
    await world.call("load", "b")
    assert "b" in names(world) and await world.events("not_rebalanced") and not world.violations


async def test_a_flooded_pin_gives_back_what_it_has_grown_by_when_a_guest_comes():
    world = ServingWorld({"pin": {"pinned": True}, "guest": {}})
    await world.call("load", "pin")
    at_first = world.tokens("pin")
    flood = asyncio.create_task(crowd(world, "pin", users=40, seconds=90, prompt_tokens=7000))
    await sleep(30)
    assert world.tokens("pin") > 1.5 * at_first
    await asyncio.wait_for(world.call("load", "guest"), 40)
    await flood
    assert names(world) == ["guest", "pin"] and not world.violations


async def test_it_does_so_at_once_even_under_long_requests():
    world = ServingWorld({"pin": {"pinned": True}, "guest": {"num_tokens": 65_536}})
    await world.call("load", "pin")
    world.step_seconds = 0.1
    flood = asyncio.create_task(crowd(world, "pin", users=30, seconds=1, prompt_tokens=4500, reply=3000))
    await sleep(60)
    assert world.tokens("pin") > 150_000
    await asyncio.wait_for(world.call("load", "guest"), 10)
    flood.cancel()


async def test_a_guest_waits_for_a_pin_whose_last_resize_has_failed():
    world = ServingWorld({"pin": {"pinned": True}, "guest": {"num_tokens": 65_536}})
    await world.call("load", "pin")
    await go_round(world, "pin", 120_000, seconds=40)
    world.replicas("pin")[0].resizes_to_fail = 1
    assert (await world.call("load", "guest"))["state"] == "ready" and await world.events("not_rebalanced")


@pytest.mark.parametrize(
    "keys", [{}, {"swa_full_tokens_ratio": 0.5}, {"swa_full_tokens_ratio": 0.13}, {"swa_num_tokens": 2048}]
)
@pytest.mark.parametrize("layers", [["global", "local"], ["local", "local"]])
def test_a_cache_can_reach_the_least_size_that_the_ledger_counts_on_and_every_size_above(layers, keys):
    stage = Stage({"m": {"max_running_requests": 2, "max_prefill_length": 256} | keys})
    stage["m"].source = replace(SOURCE, description=describe(SMALL | {"attention_types": [[layers, 6]]}))
    stage.load("m")
    sizes = rooms.cache_of(stage.fleet, stage["m"]).sizes
    assert sizes.within(sizes.least.bytes).bytes == sizes.least.bytes
    for budget in range(sizes.least.bytes, sizes.plan.bytes, 3 << 20):
        assert 0.9 * budget < sizes.within(budget).bytes <= budget


@pytest.mark.parametrize("change", ["adapter", "prefill"])
async def test_a_pin_keeps_what_it_has_grown_by_through_a_small_change(change):
    world = ServingWorld({"pin": {"pinned": True}, "guest": {}})
    await world.call("load", "pin")
    await go_round(world, "pin", 100_000, seconds=40)
    world.adapters["/small"] = AdapterFiles("key")
    await (
        adapter_world.add(world, "small", base="pin")
        if change == "adapter"
        else rebuild(world, "pin", max_prefill_length=1024)
    )
    assert world.tokens("pin") > 100_000


async def test_a_pin_that_is_added_beside_a_full_one_is_accepted_and_loads():
    world, _ = await loaded_world({"pin": {"pinned": True}})
    await world.call("add_model", parse_model({"name": "new", "model": "hub/model", "pinned": True} | KEYS), "t", False)
    await sleep(20)
    assert names(world) == ["new", "pin"]
    await assert_ledger_is_true(world)


async def test_an_adapter_gets_room_from_a_neighbour_when_its_bases_size_is_given():
    world, _ = await loaded_world({"base": {"num_tokens": 8192}, "other": {}})
    world.adapters["/large"] = AdapterFiles("key", 8 * GIB)
    assert (await adapter_world.add(world, "large", base="base"))["state"] == "ready"
    assert "for the adapters of 'base'" in (await world.events("rebalanced"))[-1]["message"]
    await assert_ledger_is_true(world)


async def test_a_rebuild_takes_bytes_from_a_neighbour_and_is_left_alone_until_it_is_handed_back():
    world, total = await loaded_world({"a": {}, "b": {}})
    size = int(0.8 * total) // 128 * 128
    assert (await rebuild(world, "a", num_tokens=size, dry_run=True))["status"] == "dry_run"
    assert len(await world.events("rebalanced")) == 1
    report = await rebuild(world, "a", num_tokens=size)
    assert (report["status"], report["elastic"], report["config_drift"]["num_tokens"]) == ("ok", False, size)
    assert cached_after(await go_round(world, "b", 0.7 * total, seconds=60), seconds=0) == 0
    assert world.tokens("a") == size

    report = await rebuild(world, "a", elastic=True)
    assert (report["elastic"], report["revision"], report["config_drift"], world.tokens("a")) == (True, 2, {}, size)
    assert cached_after(await go_round(world, "b", 0.7 * total, seconds=60), seconds=50) == 1
    await assert_ledger_is_true(world)


async def test_handing_back_a_configured_size_shows_as_drift_and_survives_a_restart_and_an_upgrade():
    models = {"a": {"num_tokens": 16_384}}
    world, _ = await loaded_world(models)
    assert (await rebuild(world, "a", elastic=True))["config_drift"] == {"num_tokens": None}
    world.crash_controller()
    await go_round(world, "a", 40_000, seconds=60)
    assert world.tokens("a") > 40_000
    world.upgrade("next", models)
    await world.call("load", "a")
    assert (await world.call("cache", "a"))["elastic"]


async def test_an_elastic_size_outlasts_a_rebuild_of_the_prefill_limit_but_not_an_unload():
    world, total = await loaded_world({"a": {}, "b": {}})
    await go_round(world, "b", 0.7 * total, seconds=40)
    await world.call("unload", "b")
    small = world.tokens("a")
    assert (await rebuild(world, "a", max_prefill_length=1024))["elastic"] and world.tokens("a") == small
    await world.call("load", "b")
    await world.call("unload", "a")
    await world.call("unload", "b")
    await world.call("load", "b")
    assert world.tokens("b") > total


@pytest.mark.parametrize(
    ("keys", "fields", "error"),
    [
        ({}, {"elastic": True, "num_tokens": 8192}, "give it or num_tokens, not both"),
        ({"elastic_cache": False}, {"elastic": True}, "elastic_cache is false"),
        ({}, {"num_tokens": 1 << 20}, "what fits in"),
    ],
)
async def test_a_refused_rebuild_shrinks_nobody(keys, fields, error):
    world, _ = await loaded_world({"a": {}}, **keys)
    report = await rebuild(world, "a", **fields)
    assert report["status"] == "rejected" and error in report["error"] and not await world.events("rebalanced")


async def stuck_in_a_move(stuck):
    """Return a world in which `b` shrinks for `a`, once the `stuck` one of them has stopped answering."""
    world, total = await loaded_world({"a": {}, "b": {}})
    (replica,) = world.replicas(stuck)
    replica.is_deaf = True
    load = asyncio.create_task(go_round(world, "a", 0.7 * total, seconds=150))
    while not replica.has_unanswered_order:
        await sleep(0.5)
    return world, replica, load


@pytest.mark.parametrize("stuck", "ab")
@pytest.mark.parametrize("rebuilt", "ab")
async def test_a_move_gives_way_to_an_operator(stuck, rebuilt):
    world, replica, load = await stuck_in_a_move(stuck)
    assert (await world.call("cache", stuck))["state"] == "serving"
    assert (await rebuild(world, rebuilt, num_tokens=16_384, dry_run=True))["status"] == "dry_run"
    reply = rebuild(world, rebuilt, num_tokens=16_384, if_revision=0)
    await sleep(1)
    replica.is_deaf = False
    assert ((await reply)["status"], (await reply)["revision"]) == ("ok", 1)
    await load
    assert world.tokens(rebuilt) == 16_384 and not await world.events("not_rebalanced")
    await assert_ledger_is_true(world)


async def test_a_stuck_move_holds_up_only_a_rebuild_that_needs_it_and_only_for_its_timeout():
    world, replica, load = await stuck_in_a_move("b")
    assert (await asyncio.wait_for(rebuild(world, "a", num_tokens=16_384), 1))["status"] == "ok"
    assert (await asyncio.wait_for(rebuild(world, "b", num_tokens=16_384, timeout=5), 6))["status"] == "timeout"
    replica.is_deaf = False
    await load
    await assert_ledger_is_true(world)


async def test_room_that_is_made_for_a_rebuild_is_taken_by_no_load_and_undone_by_no_other_rebuild():
    small = {"num_tokens": 16_384}
    world, total = await loaded_world({"a": small | {"pinned": True}, "other": small, "b": {}})
    await world.call("add_model", parse_model({"name": "c", "model": "hub/model"} | small | KEYS), "token", False)
    world.replicas("b")[0].is_deaf = True
    first = rebuild(world, "a", num_tokens=(total - 32_768) // 128 * 128)
    await sleep(0.3)
    load, second = world.begin("load", "c"), rebuild(world, "other", num_tokens=8192)
    await sleep(1)
    world.replicas("b")[0].is_deaf = False
    assert [(await reply)["status"] for reply in (first, second)] == ["ok", "ok"]
    assert (await load)["state"] == "ready" and not world.violations


async def test_bytes_that_have_been_freed_are_reserved_until_they_are_taken():
    world, total = await loaded_world({"a": {}, "b": {}, "c": {}})
    (before,) = (await world.call("cluster"))["devices"]
    world.replicas("c")[0].is_deaf = True
    load = asyncio.create_task(go_round(world, "a", 0.7 * total, seconds=60))
    while not world.replicas("c")[0].has_unanswered_order:
        await sleep(0.5)
    (device,) = (await world.call("cluster"))["devices"]
    freed = before["used_bytes"] - sum(each.bytes for each in world.replicas())
    assert device["in_transit_bytes"] >= freed > 0 and device["used_bytes"] <= device["memory_bytes"]
    world.replicas("c")[0].is_deaf = False
    await load
    await assert_ledger_is_true(world)


@pytest.mark.parametrize("stuck", "ab")
async def test_a_controller_that_dies_in_a_move_loses_no_bytes(stuck):
    world, replica, load = await stuck_in_a_move(stuck)
    world.crash_controller()
    replica.is_deaf = False
    assert cached_after(await load, seconds=120) == 1
    assert "the controller restarted" in (await world.events("not_rebalanced"))[0]["message"]
    await assert_ledger_is_true(world)


@pytest.mark.parametrize("calls", range(1, 7))
async def test_nor_does_one_that_dies_after_any_order_of_a_move(calls):
    world, total = await loaded_world({"a": {}, "b": {}})
    load = asyncio.create_task(go_round(world, "a", 0.7 * total, seconds=100))
    last_call = world.calls["rebuild"] + calls
    await sleep(15)
    while world.calls["rebuild"] < last_call:
        await sleep(0.001)
    world.crash_controller()
    assert cached_after(await load, seconds=90) == 1
    await assert_ledger_is_true(world)


@pytest.mark.parametrize("warm", ["node0", "node1"])
def test_of_equal_free_blocks_the_one_beside_the_models_host_tier_is_taken(warm):
    stage = Stage({"m": {"host_cache": "64MiB"}}, nodes=(1, 1))
    for name, node in list(stage.fleet.nodes.items()):
        tier = Tier(stage["m"].fingerprint, group=None, usage=TierUsage(used_bytes=4096 * (name == warm)))
        stage.fleet.update_node(replace(node, tiers=(tier,), memory=64 * GIB), stage.now)
    stage.load("m")
    assert stage.groups("m")[0].spec.node == warm
