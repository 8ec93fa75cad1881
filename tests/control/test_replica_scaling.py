"""Replicas follow the queue, between real schedulers and under the real controller. All times here are virtual."""

import asyncio
from asyncio import sleep

import pytest

from tests.support.loads import crowd
from tests.support.serving_world import ServingWorld, loaded_world
from workers.spec import DeviceKind

SCALED = {"max_running_requests": 2, "max_replicas": 3}
FILLING = {"num_tokens": 163_840}


def burst(world, users, seconds, model="m"):
    return asyncio.create_task(crowd(world, model, users, seconds, prompt_tokens=64, reply=50))


async def changes(world):
    events = (await world.call("cluster"))["events"]
    return [event["message"].split(" replicas")[0] for event in events if event["kind"].startswith("scaled")]


async def test_a_burst_adds_replicas_up_to_the_most_and_quiet_removes_them():
    world, _ = await loaded_world({"m": SCALED}, nodes=(4,))
    await burst(world, users=12, seconds=60)
    report = await world.model("m")
    assert (len(world.replicas()), report["wanted_replicas"], report["configured_replicas"]) == (3, 3, 1)
    assert "10 wait and 2 run" in (await world.events("scaled_up"))[0]["message"]
    await sleep(30)
    assert len(world.replicas()) == 3
    await sleep(70)
    assert (len(world.replicas()), world.demand) == (1, [])
    assert (await changes(world))[:2] == ["from 1 to 2", "from 2 to 3"] and (await changes(world))[-1].endswith("to 1")


async def test_a_node_that_answers_slowly_still_gets_its_replica():
    world, _ = await loaded_world({"m": SCALED}, nodes=(4,))
    world.machines["node0"].latency = 0.45
    await burst(world, users=12, seconds=40)
    assert len(world.replicas()) > 1


async def test_a_load_that_two_replicas_carry_keeps_just_those():
    world, _ = await loaded_world({"m": SCALED}, nodes=(4,))
    await burst(world, users=3, seconds=300)
    assert await changes(world) == ["from 1 to 2"]


async def test_a_queue_that_passes_adds_nothing():
    world, _ = await loaded_world({"m": SCALED}, nodes=(4,))
    for _ in range(5):
        await burst(world, users=8, seconds=0.1)
        await sleep(6)
    assert not await changes(world)


async def test_further_replicas_outlive_the_controller_and_still_go_when_it_is_quiet():
    world, _ = await loaded_world({"m": SCALED}, nodes=(4,))
    load = burst(world, users=12, seconds=120)
    await sleep(50)
    starts = len(world.starts)
    world.crash_controller()
    await load
    assert (len(world.replicas()), len(world.starts)) == (3, starts)
    await sleep(100)
    assert len(world.replicas()) == 1


@pytest.mark.parametrize("pinned", [False, True])
async def test_a_further_replica_evicts_nobody_and_asks_the_autoscaler_for_room(pinned):
    world, _ = await loaded_world({"m": SCALED | {"pinned": pinned, "max_replicas": 2}, "other": FILLING}, nodes=(2,))
    load = burst(world, users=12, seconds=90)
    await sleep(30)
    assert (len(world.replicas()), world.demand, (await world.model("m"))["error"]) == (2, [{"GPU": 1}] * 3, None)
    assert len(await world.events("needs_nodes")) == 1
    world.add_node(1, DeviceKind.GPU)
    await load
    assert (len(world.replicas("m")), world.demand) == (2, []) and not await world.events("evicted")


async def test_the_request_for_nodes_is_withdrawn_when_the_queue_has_gone():
    world, _ = await loaded_world({"m": SCALED})
    await burst(world, users=12, seconds=30)
    assert world.demand == [{"GPU": 1}] * 2
    await sleep(60)
    assert (world.demand, (await world.model("m"))["wanted_replicas"]) == ([], 1)


async def test_a_further_replica_gets_room_by_shrinking_caches():
    world, _ = await loaded_world({"m": SCALED, "other": {}}, nodes=(2,))
    alone = world.tokens("m")
    await burst(world, users=4, seconds=40)
    assert (len(world.replicas("m")), len(world.replicas("other"))) == (2, 1)
    assert 2 * world.tokens("m") >= 0.99 * alone and not world.violations


async def test_only_the_configured_replicas_of_a_pinned_model_are_safe_from_eviction():
    world = ServingWorld({"m": SCALED | FILLING | {"pinned": True}, "guest": FILLING}, nodes=(2,))
    await world.call("load", "m")
    (first,) = world.replicas()
    await burst(world, users=4, seconds=30)
    assert len(world.replicas("m")) == 2
    await world.call("load", "guest")
    assert world.replicas("m") == [first] and not world.violations
