"""The real controller with models that have an `idle_timeout`. All times here are virtual."""

from asyncio import sleep

from tests.support.simulated_cluster import World

IDLE = {"idle_timeout": 60, "num_tokens": 4096, "max_running_requests": 4}


async def test_a_model_is_unloaded_that_long_after_its_last_request_and_comes_back_for_the_next():
    world = World({"m": IDLE, "pinned": IDLE | {"pinned": True}, "off": IDLE | {"idle_timeout": "off"}}, nodes=(3,))
    await world.call("load", "m")
    await world.call("load", "off")
    await sleep(40)
    world.replicas("m")[0].use(in_flight=0)
    await sleep(59)
    assert world.replicas("m")
    await sleep(5)
    assert {replica.spec.model for replica in world.replicas()} == {"pinned", "off"}
    report = await world.model("m")
    assert (report["state"], report["why_unloaded"]) == ("unloaded", "it had no request for 60 s")
    assert (await world.acquire("m")).ready
    await sleep(50)
    assert world.replicas("m") and len(await world.events("idle")) == 1


async def test_a_long_request_on_one_replica_keeps_them_all():
    world = World({"m": IDLE | {"replicas": 2}}, nodes=(1, 1))
    await world.call("load", "m")
    await sleep(10)
    world.replicas("m")[1].use(in_flight=1)
    await sleep(600)
    assert len(world.replicas("m")) == 2


async def test_a_request_that_no_heartbeat_has_shown_yet_counts():
    world = World({"m": IDLE}, hang_timeout=60)
    await world.call("load", "m")
    for _ in range(10):
        await sleep(59.9)
        world.replicas("m")[0].use(in_flight=0)
    assert not await world.events("idle")


async def test_neither_a_slow_load_nor_a_restart_of_the_controller_changes_the_time():
    world = World({"m": IDLE})
    world.load_seconds = 200
    await world.call("load", "m")
    await sleep(30)
    world.crash_controller()
    await sleep(25)
    assert world.replicas("m")
    await sleep(10)
    assert not world.replicas("m")
