"""The state pool of a recurrent model, as the controller sizes, rebuilds and reports it. All times are virtual."""

import re
from asyncio import sleep

import pytest

from cluster.config import parse_model
from cluster.rebuild_request import RebuildRequest
from tests.support.adapter_world import add, groups, held
from tests.support.fleet import GIB
from tests.support.recurrent import recurrent_world
from tests.support.simulated_cluster import AdapterFiles, World
from workers.spec import DeviceKind

KEYS = {"pinned": True, "max_model_len": 8192, "max_running_requests": 4}
SLOT_BYTES = 18 * (16 * 128 * 128 + 3 * (3 * 16 * 128)) * 4  # 18 layers' matrices, and 3 inputs of each convolution


async def serving(keys=KEYS, **options):
    world = recurrent_world({"m": keys}, **options)
    await sleep(10)
    return world


async def rebuild(world, **sizes):
    await sleep(1)
    return await world.call("rebuild", RebuildRequest("m", f"at {world.now()}", **sizes))


async def test_the_report_accounts_for_every_slot_and_byte():
    world = await serving(KEYS | {"num_tokens": 8192, "num_state_slots": 12})
    report = await world.call("cache", "m")
    geometry, (replica,) = report["geometry"], report["replicas"]
    assert (geometry["num_state_slots"], geometry["state_slot_bytes"]) == (12, SLOT_BYTES)
    assert geometry["bytes"] == 12 * SLOT_BYTES + 8192 * 6 * 2 * 2 * 256 * 2
    assert [sum(replica[pool].values()) for pool in ("full", "swa", "state")] == [512, 0, 12]


async def test_a_model_without_recurrent_layers_reports_no_slots_and_refuses_them_by_name():
    world = World({"m": {"pinned": True}, "keyed": {"pinned": True, "num_state_slots": 64}}, nodes=(2,))
    await sleep(10)
    report = await rebuild(world, num_state_slots=64)
    assert (report["status"], report["geometry"]["num_state_slots"]) == ("rejected", 0)
    assert report["replicas"][0]["state"] == {"free": 0, "cached": 0, "locked": 0}
    for error in (report["error"], (await world.model("keyed"))["error"]):
        assert "num_state_slots is set, but this model has no recurrent layers" in error


async def test_a_defaulted_state_pool_follows_the_full_pool_until_a_rebuild_sets_it():
    world = await serving()
    for tokens in (16_384, 65_536):
        slots = (await rebuild(world, num_tokens=tokens))["geometry"]["num_state_slots"]
        assert slots == tokens * 12_288 // SLOT_BYTES
    await rebuild(world, num_state_slots=9)
    report = await rebuild(world, num_tokens=8192)
    assert report["replicas"][0]["geometry"]["num_state_slots"] == 9
    assert report["config_drift"] == {"num_tokens": 8192, "num_state_slots": 9}
    assert "8,192 full tokens and 9 state slots" in (await world.events("rebuilt"))[-1]["message"]
    (saved,) = (await world.call("live_config"))["models"]
    assert (await (await serving(saved)).call("cache", "m"))["geometry"] == report["geometry"]


@pytest.mark.parametrize("keys", [KEYS, KEYS | {"num_tokens": 65_536}], ids=["default", "given"])
async def test_a_refusal_gives_exactly_the_range_that_a_rebuild_accepts(keys):
    world = await serving(keys)
    least, most = map(
        int, re.search(r"from (\d+) .* to (\d+) ", (await rebuild(world, num_state_slots=0))["error"]).groups()
    )
    outcomes = [(await rebuild(world, num_state_slots=slots))["status"] for slots in (least - 1, least, most, most + 1)]
    assert (least, outcomes, world.violations) == (5, ["rejected", "ok", "ok", "rejected"], [])


@pytest.mark.parametrize("sizes", [{"num_state_slots": 7}, {"num_tokens": 65_536}], ids=str)
async def test_a_rebuilt_state_pool_outlives_a_restart_and_an_upgrade(sizes):
    world = await serving()
    rebuilt = await rebuild(world, **sizes)
    for disturb in (world.crash_controller, lambda: world.upgrade("next", {"m": KEYS})):
        disturb()
        await sleep(30)
        report = await world.call("cache", "m")
        assert (report["replicas"][0]["geometry"], report["config_drift"]) == (rebuilt["geometry"], sizes)


@pytest.mark.parametrize(("size", "gibibytes"), [("0.8B", 8), ("4B", 24), ("4B", 80), ("27B", 80), ("35B-A3B", 80)])
@pytest.mark.parametrize("keys", [{}, {"num_tokens": 32_768}], ids=str)
async def test_defaulted_running_requests_take_at_most_a_third_of_a_gpus_spare_memory(size, gibibytes, keys):
    keys = keys | {"pinned": True, "max_model_len": 32_768}
    world = await serving(keys, size=size, memory=gibibytes * GIB, kind=DeviceKind.GPU)
    report = await world.call("cache", "m")
    running, geometry = report["max_running_requests"], report["replicas"][0]["geometry"]
    assert 8 <= running < geometry["num_state_slots"]
    assert running * geometry["state_slot_bytes"] <= (0.9 * gibibytes * GIB - report["weight_bytes"]) / 3


async def test_given_slots_lower_only_a_defaulted_limit_on_running_requests():
    world = await serving({"pinned": True, "num_state_slots": 20}, memory=8 * GIB, kind=DeviceKind.GPU)
    (placed,) = await world.events("placed")
    assert re.findall(r"(\w+) is lowered to (\d+)", placed["message"]) == [("max_running_requests", "16")]


async def test_a_model_takes_the_card_on_which_its_state_pool_is_not_cramped():
    world = recurrent_world({"m": {"max_model_len": 32_768}}, size="4B", memory=16 * GIB, kind=DeviceKind.GPU)
    world.add_node(1, memory=80 * GIB)
    await sleep(10)
    await world.call("load", "m")
    assert [replica.spec.node for replica in world.replicas()] == ["node1"]


async def test_two_pinned_models_share_a_gpu_and_leave_room_for_a_third():
    keys = {"max_model_len": 32_768}
    pins = dict.fromkeys("ab", keys | {"pinned": True})
    world = recurrent_world(pins | {"guest": keys}, memory=24 * GIB, kind=DeviceKind.GPU)
    await sleep(10)
    await world.call("load", "guest")
    reports = [await world.call("cache", name) for name in ("a", "b", "guest")]
    assert len(world.replicas()) == 3 and not world.violations
    assert reports[0]["geometry"] == reports[1]["geometry"]
    assert all(16 <= each["max_running_requests"] < each["geometry"]["num_state_slots"] / 2 for each in reports)


@pytest.mark.parametrize("keys", [{}, {"num_state_slots": 200}], ids=str)
async def test_an_adapter_takes_its_room_from_the_pools_that_nobody_sized(keys):
    world = await serving(keys | {"pinned": True}, memory=24 * GIB, kind=DeviceKind.GPU)
    world.adapters["/a"] = AdapterFiles("key a", GIB)
    replicas, before = groups(world), await world.call("cache", "m")
    await add(world, "a")
    after = await world.call("cache", "m")
    shrunk = [size for size in ("num_tokens", "num_state_slots") if after["geometry"][size] < before["geometry"][size]]
    assert shrunk == (["num_tokens"] if keys else ["num_tokens", "num_state_slots"])
    assert (held(world), groups(world), world.violations) == ([{"key a"}], replicas, [])
    assert after["max_running_requests"] == before["max_running_requests"]


def test_a_model_without_the_key_keeps_its_released_fingerprint():
    assert parse_model({"model": "m"}).fingerprint == "3e4fd515ecaa6f4c"
    assert parse_model({"model": "m", "num_state_slots": 9}).fingerprint != "3e4fd515ecaa6f4c"
