"""The real controller when an unload meets a load, and when groups keep crashing. All times here are virtual."""

from asyncio import sleep

import pytest

from cluster.errors import ApiError
from tests.support.simulated_cluster import World

WIDE = {"tensor_parallel_size": 2}


async def refusal(call):
    with pytest.raises(ApiError) as raised:
        await call
    return raised.value.status, raised.value.code, raised.value.retry_after


@pytest.mark.parametrize("stage", ["joining", "describe_seconds", "fetch_seconds", "drain_seconds", "load_seconds"])
async def test_an_unload_at_any_stage_of_a_load_wins_and_those_who_waited_are_told(stage):
    world = World({"m": WIDE, "before": WIDE}, nodes=(2,))
    if stage == "joining":
        world.machines["node0"].start_seconds = 30
    elif stage == "describe_seconds":
        world.describe_seconds = 30
    else:
        await world.call("load", "before")
        setattr(world, stage, 30)
    load = world.begin("load", "m")
    request = world.acquire("m")
    source = world.begin("source", "m", world.fingerprints["m"])
    await sleep(10)
    assert not load.done()
    assert (await world.call("unload", "m"))["state"] == "unloaded"
    assert await refusal(load) == (409, "model_unloaded", None)
    assert await refusal(request) == (503, "model_unavailable", None)
    assert await source == world.source
    await sleep(200)
    assert ((await world.model("m"))["state"], world.replicas("m")) == ("unloaded", [])
    assert (await world.call("load", "m"))["state"] == "ready"


async def test_an_unload_that_a_later_request_overtakes_is_a_409():
    world = World({"m": {}})
    await world.call("load", "m")
    world.drain_seconds = 10
    unload = world.begin("unload", "m")
    await sleep(1)
    assert (await world.acquire("m")).ready
    assert await refusal(unload) == (409, "model_in_use", None)


async def test_a_model_that_was_evicted_and_then_unloaded_is_not_brought_back():
    world = World({"evicted": WIDE, "broken": WIDE}, nodes=(2,))
    await world.call("load", "evicted")
    world.unloadable.add("broken")
    world.load_seconds = 20
    load = world.begin("load", "broken")
    await sleep(10)
    await world.call("unload", "evicted")
    assert (await refusal(load))[0] == 503
    await sleep(100)
    assert (await world.model("evicted"))["state"] == "unloaded"


async def crash(world, after=1.0):
    """Crash every replica so long after it is ready, and return the seconds until the next is started."""
    while len(world.replicas("m")) < world.deployment.config.models[0].replicas:
        await sleep(0.1)
    await sleep(after)
    starts = len(world.starts)
    crashed_at = world.now()
    for replica in world.replicas("m"):
        replica.crash()
    while len(world.starts) == starts:
        await sleep(0.1)
    return round(world.starts[starts][0] - crashed_at)


@pytest.mark.parametrize("replicas", [1, 3])
async def test_groups_that_keep_crashing_wait_longer_each_time_until_one_lasts(replicas):
    world = World({"m": {"pinned": True, "replicas": replicas}}, nodes=(1, 1, 1))
    assert [await crash(world) for _ in range(8)] == [0, 2, 4, 8, 16, 32, 60, 60]
    assert len(await world.events("backoff")) == 7
    assert [await crash(world, after=40) for _ in range(2)] == [0, 0]


async def test_a_request_waits_out_the_back_off_which_outlives_the_controller_and_a_load_ends_it():
    world = World({"m": {"pinned": True}})
    for _ in range(5):
        await crash(world)
    for ask, wait in ((lambda: world.acquire("m"), 32), (lambda: world.call("load", "m"), 10)):
        await sleep(2)
        world.replicas("m")[0].crash()
        crashed_at = world.now()
        await sleep(1)
        world.crash_controller()
        await sleep(9)
        model = await world.model("m")
        assert model["state"] == "loading" and model["restart_at"] > world.now()
        await ask()
        assert round(world.starts[-1][0] - crashed_at) == wait


async def test_a_group_that_lasts_until_it_is_evicted_ends_the_streak_of_crashes():
    world = World({"m": WIDE, "other": WIDE}, nodes=(2,))
    await world.acquire("m")
    assert [await crash(world) for _ in range(3)] == [0, 2, 4]
    await sleep(40)
    await world.acquire("other")
    await world.acquire("m")
    assert await crash(world) == 0


async def test_an_unload_during_the_retry_of_a_failed_load_ends_unloaded():
    world = World({"m": {}})
    world.unloadable.add("m")
    assert (await refusal(world.call("load", "m")))[0] == 503
    world.load_seconds = 30
    await sleep(5)
    load = world.begin("load", "m")
    await sleep(5)
    assert (await world.call("unload", "m"))["state"] == "unloaded"
    assert (await refusal(load))[0] == 409
