"""How adapters get their memory, on simulated devices that keep their own account. All times here are virtual."""

from asyncio import gather, sleep

import pytest

from cluster.config import parse_model
from cluster.rebuild_request import RebuildRequest
from tests.support.adapter_world import PIN, SMALL, add, apply, entries, groups, held, refusal, states, world_with
from tests.support.fleet import GIB
from tests.support.simulated_cluster import AdapterFiles
from workers.spec import DeviceKind

ALLOWANCE = int(0.9 * 16 * GIB)


async def gpu_world(models, **options):
    """Each adapter takes a sixteenth of a GPU."""
    world = world_with(models, adapter_bytes=GIB, kind=DeviceKind.GPU, memory=16 * GIB, **options)
    await sleep(20)
    return world


async def used(world):
    """Return the first device's bytes, once the ledger is seen to agree with the machines."""
    assert not world.violations
    ledger = (await world.call("cluster"))["devices"][0]["used_bytes"]
    holders = world.machines["node0"].holders.values()
    assert ledger == sum(each.bytes for each in holders if each.spec.devices[0].index == 0)
    return ledger


async def cache(world, model="m"):
    return await world.call("cache", model)


def rebuild(world, **sizes):
    return world.call("rebuild", RebuildRequest("m", f"at {world.now()}", **sizes))


async def test_configured_adapters_are_planned_for_and_two_names_share_one_copy():
    world = await gpu_world({"m": {"pinned": True, "adapters": "a=/a,b=/b,again=/b"}})
    report = await cache(world)
    assert 2 * GIB < report["adapter_bytes"] < 2.2 * GIB and report["revision"] == 0
    assert 0.99 * ALLOWANCE < await used(world) <= ALLOWANCE


@pytest.mark.parametrize("keys", [{}, {"replicas": 2}, {"tensor_parallel_size": 2, "max_running_requests": 1024}])
async def test_a_default_kv_cache_that_fills_its_gpu_is_rebuilt_to_make_room(keys):
    world = await gpu_world({"m": {"pinned": True} | keys}, nodes=(2,))
    before, full = groups(world), (await cache(world))["geometry"]["bytes"]
    assert await used(world) > 0.99 * ALLOWANCE
    await add(world, "a")
    await gather(add(world, "b"), add(world, "c"))
    report = await cache(world)
    assert held(world) == [{"key a", "key b", "key c"}] * len(before) and groups(world) == before
    assert full - report["geometry"]["bytes"] == pytest.approx(report["adapter_bytes"], rel=0.01)
    assert await used(world) <= ALLOWANCE
    assert report["config_drift"] == {}
    assert "to make room for adapters" in (await world.events("rebuilt"))[0]["message"]


async def test_the_kv_cache_gets_its_memory_back_from_an_empty_rebuild_or_at_the_next_load():
    world = await gpu_world({"m": {}})
    await world.call("load", "m")
    full = (await cache(world))["geometry"]
    await add(world, "a")
    await world.call("remove_adapter", "a", "token")
    await world.call("unload", "m")
    await world.call("load", "m")
    assert (await cache(world))["geometry"] == full
    await add(world, "b")
    await world.call("remove_adapter", "b", "another")
    await sleep(1)
    assert (await rebuild(world))["geometry"]["bytes"] > 0.98 * full["bytes"]
    assert await used(world) <= ALLOWANCE


async def test_an_operators_size_is_left_alone_and_the_refusal_says_what_to_do():
    world = await gpu_world({"m": {"pinned": True}})
    tokens = (await cache(world))["geometry"]["num_tokens"]
    await rebuild(world, num_tokens=tokens)
    error = await refusal(add(world, "a"))
    assert error.status == 422 and "shrink its KV cache with a rebuild" in error.message
    assert "would take 1,1" in error.message and await states(world) == {}
    assert (await refusal(apply(world, {"m": {"pinned": True, "adapters": "a=/a"}}))).message == error.message
    await rebuild(world, num_tokens=tokens // 32 * 16)
    assert (await add(world, "a"))["state"] == "ready"
    assert (await rebuild(world, num_tokens=tokens))["status"] == "rejected"


@pytest.mark.parametrize("is_loaded", [True, False])
async def test_an_adapter_that_no_kv_cache_leaves_room_for_is_refused(is_loaded):
    world = await gpu_world({"m": {"pinned": is_loaded}})
    world.adapters["/a"] = AdapterFiles("huge", 14 * GIB)
    error = await refusal(add(world, "a"))
    assert error.status == 422 and "bytes of each device" in error.message
    assert (await cache(world))["revision"] == 0
    model = parse_model({"model": "hub/model", "adapters": "a=/a"})
    assert "weights, adapters and working" in (await refusal(world.call("add_model", model, "token", False))).message


async def test_an_adapter_takes_no_memory_of_a_neighbour_and_evicts_none():
    world = world_with({"m": PIN, "n": SMALL}, adapter_bytes=GIB, memory=2 * GIB)
    await world.call("load", "n")
    await sleep(20)
    world.adapters["/a"] = AdapterFiles("key a", 2 * GIB + (50 << 20) - await used(world))
    assert "unload or shrink 'n'" in (await refusal(add(world, "a", base="m"))).message
    await world.call("unload", "n")
    assert "model 'n': it could no longer be loaded" in (await refusal(add(world, "a", base="m"))).message
    await add(world, "b", base="m")
    await world.call("load", "n")
    assert await used(world) <= 2 * GIB


async def test_a_pinned_models_default_kv_cache_keeps_leaving_room_for_its_guests():
    world = await gpu_world({"m": {"pinned": True}, "n": {}})
    for name in "abcde":
        await add(world, name, base="m")
    assert (await world.call("load", "n"))["state"] == "ready"
    assert await used(world) <= 16 * GIB


@pytest.mark.parametrize("has_shrunk", [False, True])
async def test_an_adapter_that_would_leave_a_guest_no_room_is_refused(has_shrunk):
    world = await gpu_world({"m": {"pinned": True}, "n": {"num_tokens": 65_536}}, elastic_cache=False)
    if has_shrunk:
        await add(world, "a", base="m")
    world.adapters["/b"] = AdapterFiles("huge", 11 * GIB)
    assert "model 'n': it could no longer be loaded" in (await refusal(add(world, "b", base="m"))).message
    assert (await world.call("load", "n"))["state"] == "ready"


async def test_it_is_accepted_if_the_guest_would_fit_once_the_elastic_cache_has_shrunk():
    world = await gpu_world({"m": {"pinned": True}, "n": {"num_tokens": 65_536}})
    world.adapters["/b"] = AdapterFiles("huge", 11 * GIB)
    assert (await add(world, "b", base="m"))["state"] == (await world.call("load", "n"))["state"] == "ready"
    assert await used(world) <= 16 * GIB


@pytest.mark.parametrize("is_running", [True, False])
async def test_a_deployed_adapter_without_room_fails_alone(is_running):
    models = {"m": {"pinned": True, "adapters": "a=/a,huge=/huge"}}
    world = world_with({"m": {"pinned": True}} if is_running else models, kind=DeviceKind.GPU, memory=16 * GIB)
    world.adapters["/huge"] = AdapterFiles("huge", 14 * GIB)
    await sleep(20)
    await world.call("configure", world.configuration(models))
    await sleep(300)
    assert await states(world) == {"a": "ready", "huge": "failed"}
    assert "bytes of each device" in (await entries(world))["huge"]["error"]
    assert len(world.starts) == 1 and len(await world.events("adapter_failed")) <= 2
    assert await used(world) <= ALLOWANCE


async def test_a_model_that_is_short_of_a_replica_still_takes_adapters():
    world = await gpu_world({"m": {"pinned": True, "replicas": 2}})
    assert (await add(world, "a"))["state"] == "ready"
    await sleep(100)
    assert (await cache(world))["revision"] == 1


async def test_a_replacement_waits_for_the_memory_that_running_requests_hold():
    world = await gpu_world({"m": {"pinned": True, "adapters": "a=/a"}})
    (replica,) = world.replicas()
    replica.adapters_in_use.add("key a")
    replacing = add(world, "a", model="/b", replace=True)
    await sleep(30)
    assert (held(world), await states(world)) == ([{"key a"}], {"a": "loading"})
    assert await used(world) <= ALLOWANCE
    replica.adapters_in_use.clear()
    assert (await replacing)["state"] == "ready"


@pytest.mark.parametrize(("old", "new"), [(GIB, GIB + (100 << 20)), (7 * GIB, 8 * GIB)])
async def test_larger_weights_for_a_name_take_only_the_difference_from_the_kv_cache(old, new):
    world = await gpu_world({"m": {"pinned": True}})
    world.adapters |= {"/a": AdapterFiles("old", old), "/b": AdapterFiles("new", new)}
    await add(world, "a")
    assert (await add(world, "a", model="/b", replace=True))["state"] == "ready"
    assert 0.99 * ALLOWANCE < await used(world) <= ALLOWANCE


async def test_an_adapter_that_comes_while_a_guest_drains_leaves_the_next_guest_its_room():
    world = await gpu_world({"m": {"pinned": True}, "n": {}})
    await world.call("load", "n")
    share = next(replica.bytes for replica in world.replicas("m"))
    world.drain_seconds = 10
    await gather(world.begin("unload", "n"), add(world, "a", base="m"))
    assert world.replicas("m")[0].bytes < share + GIB * 0.75


async def test_a_rebuild_leaves_a_removed_adapter_its_memory_while_it_has_requests():
    world = await gpu_world({"m": {"pinned": True, "adapters": "a=/a"}})
    world.replicas()[0].adapters_in_use.add("key a")
    await world.call("remove_adapter", "a", "token")
    before = (await cache(world))["geometry"]
    assert (await rebuild(world))["geometry"] == before
    assert await used(world) <= ALLOWANCE


async def test_an_unloaded_model_with_a_rebuilt_prefill_limit_still_makes_room():
    world = await gpu_world({"m": {}})
    await rebuild(world, max_prefill_length=512)
    await add(world, "a")
    assert (await world.acquire("m")).ready[0].adapters == {"a": "key a"}
    assert (await cache(world))["config_drift"]["max_prefill_length"] == 512
    assert await used(world) <= ALLOWANCE


async def test_a_shrink_that_is_rolled_back_withdraws_the_adapter():
    world = await gpu_world({"m": {"pinned": True}})
    world.machines["node0"].latency = 0.5
    adding = add(world, "a")
    await sleep(0.3)
    await world.call("cancel_rebuild", "m")
    error = await refusal(adding)
    assert error.status == 503 and "could not be shrunk to make room for it: it was cancelled" in error.message
    assert await states(world) == {} and await used(world) <= ALLOWANCE
