"""The controller's record across upgrades of the code. All times here are virtual."""

import json
import random
from asyncio import sleep
from pathlib import Path

import pytest

from cluster.config import parse_model
from cluster.rebuild_request import RebuildRequest
from tests.support.adapter_world import held, world_with
from tests.support.fleet import GIB
from tests.support.recurrent import recurrent_world
from tests.support.simulated_cluster import World
from workers.spec import DeviceKind

SMALL = {"num_tokens": 4096, "max_running_requests": 4}
FILE = {"pinned": SMALL | {"pinned": True}, "unloaded": SMALL}
ADDED = {"name": "added | 名", "model": "hub/model", "host_cache": "64MiB", "idle_timeout": 3600}
SIZES = ("geometry", "revision", "config_drift", "swa_capacity_source", "max_running_requests", "prefill_may_grow")
SIZES += ("requested_prefill_tokens", "effective_prefill_tokens")


async def rebuild(world, model, **sizes):
    return await world.call("rebuild", RebuildRequest(model, f"at {world.now()}", **sizes))


async def sizes_of(world, model):
    report = await world.call("cache", model)
    return {field: report[field] for field in SIZES}


async def used_world():
    world = World(FILE, nodes=(3,))
    await world.call("add_model", parse_model(ADDED), "token", False)
    await world.call("load", ADDED["name"])
    await rebuild(world, "pinned", num_tokens=8192, swa_num_tokens=2720)
    await rebuild(world, "unloaded", num_tokens=6400)
    return world


def record_of(world):
    return {key: json.loads(data) for key, data in world.records.items() if key.startswith("app|record|")}


def sample(name):
    entries = json.loads(Path(__file__).with_name(name).read_bytes())
    return {key: json.dumps(entry).encode() for key, entry in entries.items()}


async def check_inherited(world):
    await sleep(30)
    assert {replica.spec.model for replica in world.replicas()} == {"pinned", ADDED["name"]}
    assert (await world.call("live_config"))["models"][2] == ADDED
    pinned = await world.call("cache", "pinned")
    (replica,) = pinned["replicas"]
    assert [replica["geometry"][key] for key in ("num_tokens", "swa_num_tokens")] == [8192, 2720]
    assert (pinned["revision"], replica["revision"]) == (1, 1)
    assert (await world.call("cache", "unloaded"))["geometry"]["num_tokens"] == 6400
    assert [len(await world.events(kind)) for kind in ("rebuilt", "upgraded", "warning")] == [2, 1, 0]


async def test_added_models_rebuilt_sizes_and_events_outlive_an_upgrade():
    world = await used_world()
    assert {entry["format"] for entry in record_of(world).values()} == {"muntin-record-1"}
    world.upgrade("next", FILE)
    await check_inherited(world)


@pytest.mark.parametrize(
    "keys",
    [
        {"speculative_config": "off"},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        {"host_cache": "64MiB", "idle_timeout": 3600, "max_replicas": 2, "kv_cache_dtype": "fp8", "dtype": "float"},
    ],
)
async def test_a_rebuilt_model_outlives_the_controller_whatever_its_keys(keys):
    world = World({"m": SMALL | keys})
    await world.call("load", "m")
    await rebuild(world, "m", num_tokens=8192)
    before = await sizes_of(world, "m"), world.replicas()
    world.crash_controller()
    await sleep(10)
    assert (await sizes_of(world, "m"), world.replicas()) == before and not await world.events("warning")


async def test_the_record_of_format_1_opens_whole():
    """The sample is what a released version wrote, so it must never be edited."""
    world = World(FILE, nodes=(3,))
    await sleep(1000)
    world.records = sample("record-1.json")
    world.upgrade("next", FILE)
    await check_inherited(world)


async def test_the_record_of_format_1_with_adapters_and_a_task_opens_whole():
    """This sample must never be edited either. When it was written, an adapter had shrunk a KV cache."""
    file = {"shrunk": {"pinned": True, "adapters": "filed=/a"}, "sized": SMALL}
    world = world_with(file, adapter_bytes=GIB, nodes=(3,), kind=DeviceKind.GPU, memory=16 * GIB)
    await sleep(1000)
    world.records = sample("record-1-adapters.json")
    world.upgrade("next", file)
    await sleep(30)
    shrunk, sized, embedder = (await world.call("live_config"))["models"]
    assert shrunk == {"model": "hub/model", "name": "shrunk", "pinned": True, "adapters": shrunk["adapters"]}
    assert shrunk["adapters"][1] == {"model": "/c", "name": "added | 名", "model_revision": "v2"}
    assert (sized["num_tokens"], sized["adapters"], embedder["task"]) == (6400, [{"model": "/d"}], "embed")
    assert (held(world, "shrunk"), held(world, "embedder")) == ([{"key a", "key c"}], [{"key b"}])
    models = (await world.call("cluster"))["models"]
    assert [adapter["added"] for model in models for adapter in model["adapters"]] == [False, True, True, True]
    assert [len(await world.events(kind)) for kind in ("adapter_added", "upgraded", "warning")] == [3, 1, 0]


async def test_the_record_of_format_1_with_state_pools_opens_whole():
    """This sample must never be edited either. One rebuild had set the slots, and the other had left them derived."""
    keys = {"max_model_len": 8192, "max_running_requests": 4}
    file = {"set": keys | {"pinned": True, "num_state_slots": 6}, "derived": keys}
    world = recurrent_world(file)
    await sleep(1000)
    world.records = sample("record-1-states.json")
    world.upgrade("next", file)
    await sleep(30)
    reports = [await world.call("cache", name) for name in file]
    assert [report["geometry"]["num_state_slots"] for report in reports] == [9, 13]
    assert [report["config_drift"] for report in reports] == [{"num_state_slots": 9}, {"num_tokens": 16_384}]
    assert world.replicas("set") and not await world.events("warning")


@pytest.mark.parametrize("seed", range(12))
async def test_any_rebuilt_size_is_the_same_after_an_upgrade_and_the_next_rebuild_keeps_the_same_rules(seed):
    def any_sizes():
        choices = {
            "num_pages": dice.randrange(200, 3000),
            "num_swa_pages": dice.randrange(160, 400),
            "swa_full_tokens_ratio": dice.uniform(0.05, 1),
            "max_prefill_length": dice.randrange(1, 4000),
        }
        return dict(dice.sample(list(choices.items()), dice.randint(1, 2)))

    dice = random.Random(seed)
    models = {"m": dice.choice([{}, {"max_running_requests": 4}, SMALL]) | {"pinned": dice.random() < 0.5}}
    world = World(models)
    while (await sizes_of(world, "m"))["revision"] < 3:
        await rebuild(world, "m", **any_sizes())
        await sleep(1)
    before = await sizes_of(world, "m")
    next_plan = (await rebuild(world, "m", num_pages=2500, dry_run=True)).get("plan", {}).get("geometry")
    world.upgrade("next", models)
    await sleep(30)
    assert await sizes_of(world, "m") == before
    assert (await rebuild(world, "m", num_pages=2500, dry_run=True)).get("plan", {}).get("geometry") == next_plan


async def test_a_size_waits_for_a_device_through_further_restarts_and_upgrades():
    world = World({"m": SMALL})
    await rebuild(world, "m", num_tokens=8192)
    world.remove_node("node0")
    world.upgrade("next", {"m": SMALL})
    await sleep(30)
    world.crash_controller()
    await sleep(30)
    world.upgrade("last", {"m": SMALL})
    assert (await world.call("live_config"))["models"][0]["num_tokens"] == 8192
    world.add_node(1)
    await sleep(10)
    await world.call("load", "m")
    assert (await sizes_of(world, "m"))["geometry"]["num_tokens"] == 8192


async def test_a_size_that_no_longer_fits_gives_way_to_the_configured_one_with_a_warning():
    world = World({"m": SMALL | {"pinned": True}}, memory=8 * GIB)
    assert (await rebuild(world, "m", num_tokens=256_000))["status"] == "ok"
    world.remove_node("node0")
    world.upgrade("next", {"m": SMALL | {"pinned": True}})
    world.add_node(1, memory=2 * GIB)
    await sleep(30)
    (warning,) = await world.events("warning")
    assert "256,000 full" in warning["message"] and world.replicas("m")
    assert (await sizes_of(world, "m"))["geometry"]["num_tokens"] == 4096


async def test_of_two_sizes_that_no_longer_fit_together_one_gives_way():
    pins = dict.fromkeys("ab", SMALL | {"pinned": True})
    world = World(pins, memory=2 * GIB)
    for name, size in (("a", 40_000), ("b", 32_000)):
        assert (await rebuild(world, name, num_tokens=size))["status"] == "ok"
    world.remove_node("node0")
    world.upgrade("next", pins)
    world.add_node(1, memory=1900 << 20)
    await sleep(30)
    assert [(await sizes_of(world, name))["geometry"]["num_tokens"] for name in pins] == [40_000, 4096]
    assert len(world.replicas()) == 2 and [event["model"] for event in await world.events("warning")] == ["b"]


async def test_an_upgrade_that_changes_a_models_keys_drops_its_rebuilt_size():
    world = await used_world()
    world.upgrade("next", FILE | {"unloaded": SMALL | {"num_tokens": 5120}})
    await sleep(30)
    assert (await sizes_of(world, "unloaded"))["geometry"]["num_tokens"] == 5120


async def test_an_entry_of_a_later_format_is_named_and_logged_and_the_file_is_served(caplog):
    world = await used_world()
    key = "app|record|catalogue"
    world.records[key] = world.records[key].replace(b"muntin-record-1", b"muntin-record-99")
    world.upgrade("older", FILE)
    await sleep(30)
    (warning,) = await world.events("warning")
    assert "'catalogue'" in warning["message"] and ADDED["name"] in caplog.text
    assert world.replicas("pinned")


async def test_nothing_is_left_of_a_removed_model_or_a_deleted_application():
    world = await used_world()
    await world.call("remove_model", ADDED["name"], "another token")
    assert not [key for key in world.records if ADDED["name"] in key]
    world.is_deployed = False
    await sleep(30)
    assert world.has_exited and not world.records
