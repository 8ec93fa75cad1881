"""The real controller with agents that are stopped, slow or still joining. All times here are virtual."""

import asyncio
from asyncio import sleep

import pytest

from cluster.errors import ApiError
from cluster.rebuild_request import RebuildRequest
from tests.support.simulated_cluster import World
from workers.spec import DeviceKind

WIDE = {"tensor_parallel_size": 2}


async def timed(world, work):
    started = world.now()
    await work
    return world.now() - started


def home(world, model):
    (replica,) = world.replicas(model)
    return replica.agent.machine


async def test_a_stopped_agent_holds_up_no_load_report_or_dry_run_elsewhere():
    world = World({"a": {}, "b": {}, "c": {}}, nodes=(2, 4), hang_timeout=60)
    await world.call("load", "a")
    stuck = home(world, "a")
    stuck.agent.freeze()
    unloading = world.begin("unload", "a")
    assert await timed(world, world.call("load", "b")) < 4  # The stuck node has the best block.
    assert await timed(world, world.call("load", "c")) < 1.1
    dry_run = RebuildRequest("b", "", num_tokens=4096, dry_run=True)
    for call in (("cluster",), ("overview",), ("rebuild", dry_run), ("cache", "a")):
        assert await timed(world, world.call(*call)) < 0.1
    assert (await world.node_states())[stuck.name] == "lagging"
    assert not unloading.done()
    stuck.agent.running.set()
    assert (await unloading)["state"] == "unloaded"
    assert set((await world.node_states()).values()) == {"ready"}
    assert not world.killed


@pytest.mark.parametrize("nodes", [(2,), (2, 2)], ids=["on its own node", "on another"])
async def test_a_silent_agent_is_named_and_fenced_and_its_group_is_placed_again(nodes):
    world = World({"m": WIDE | {"pinned": True}}, nodes=nodes, hang_timeout=10)
    await world.call("load", "m")
    machine = home(world, "m")
    agent = machine.agent
    agent.freeze()
    assert 10 <= await timed(world, agent.death) <= 16
    report = await world.call("cluster")
    assert {node["id"]: node["state"] for node in report["nodes"]}[machine.name] == "silent"
    assert machine.name not in {device["node"] for device in report["devices"]}
    (event,) = await world.events("silent")
    assert machine.name in event["message"]
    assert await timed(world, world.acquire("m")) < (1.1 if len(nodes) > 1 else 4)
    await sleep(5)
    assert set((await world.node_states()).values()) == {"ready"}
    assert len(await world.events("rejoined")) == len(world.replicas("m")) == 1
    assert not await world.events("failed") and not world.violations


async def test_a_controller_that_was_paused_blames_no_agent():
    world = World({"m": {}}, nodes=(1, 1), hang_timeout=5)
    await world.call("load", "m")
    for _ in range(10):
        await sleep(0.7)
        world.loop.clock += 100
    await sleep(30)
    assert not world.killed


@pytest.mark.parametrize(("latency", "loss"), [(1.4, 0), (0.001, 0.3)], ids=["slow", "lossy"])
async def test_an_agent_that_is_slow_or_loses_answers_serves_and_is_not_fenced(latency, loss):
    world = World({"a": WIDE, "b": WIDE}, nodes=(2,))
    machine = world.machines["node0"]
    machine.latency = latency
    machine.loss = loss
    for name in "ab" * 10:
        await world.call("load", name)
    assert [spec.model for _, spec in world.starts] == list("ab" * 10)
    assert not world.killed and not world.violations


async def test_a_joining_node_pauses_no_load_but_is_awaited_before_a_refusal():
    world = World({"narrow": {}, "wide": WIDE}, nodes=(1,))
    await world.call("cluster")
    world.add_node(2).start_seconds = 40
    await sleep(3)
    assert (await world.node_states())["node1"] == "joining"
    assert await timed(world, world.call("load", "narrow")) < 1.1
    assert (await world.call("load", "wide"))["state"] == "ready"


@pytest.mark.parametrize(
    ("fields", "start_seconds", "status"),
    [({}, 20, "ok"), ({"timeout": 1}, 20, "timeout"), ({"dry_run": True}, 20, "rejected"), ({}, 1e9, "rejected")],
)
async def test_a_rebuild_awaits_a_node_whose_agent_is_being_replaced(fields, start_seconds, status):
    world = World({"m": {}}, nodes=(1,))
    await world.call("load", "m")
    machine = home(world, "m")
    machine.start_seconds = start_seconds
    machine.agent.die()
    await sleep(8)
    reply = await world.call("rebuild", RebuildRequest("m", "", num_tokens=4096, **fields))
    assert (reply["status"], reply["revision"]) == (status, int(status == "ok"))


async def test_a_node_whose_agent_never_starts_is_named_once_and_not_awaited_for_ever():
    world = World({"wide": WIDE}, nodes=(1,))
    await world.call("cluster")
    world.add_node(2).start_seconds = 1e9
    await sleep(3)
    with pytest.raises(ApiError, match="no node has more than 1"):
        await asyncio.wait_for(world.call("load", "wide"), 65)
    await sleep(300)
    assert len(await world.events("silent")) == 1


async def test_a_restarted_controller_loads_elsewhere_but_starts_no_twin_of_a_group_that_it_cannot_see():
    world = World({"a": {}, "b": {}}, nodes=(1, 2), hang_timeout=30)
    await world.call("load", "a")
    agent = home(world, "a").agent
    agent.freeze()
    world.crash_controller()
    watching = world.begin("watch", "a", world.fingerprints["a"], None)
    assert await timed(world, world.call("load", "b")) < 7
    await sleep(10)
    agent.running.set()
    assert len((await watching).ready) == 1
    assert [spec.model for _, spec in world.starts] == ["a", "b"]


async def test_auto_stays_on_gpus_while_their_agent_is_replaced():
    world = World({"m": {"pinned": True}}, nodes=(1,), kind=DeviceKind.GPU)
    world.add_node(1, DeviceKind.CPU)
    await world.call("load", "m")
    home(world, "m").agent.die()
    await sleep(20)
    assert [spec.node for _, spec in world.starts] == ["node0", "node0"]


async def test_a_claim_that_fails_evicts_nothing():
    world = World({"a": WIDE, "b": WIDE}, nodes=(2,))
    await world.call("load", "a")
    world.machines["node0"].claims_fail = True
    with pytest.raises(ApiError, match="unavailable"):
        await world.call("load", "b")
    assert (await world.model("a"))["state"] == "ready"
    assert not await world.events("evicted")


@pytest.mark.parametrize(("is_elastic", "calls"), [(False, {"watch": 10}), (True, {"watch": 10, "refresh": 12})])
async def test_heartbeats_and_traffic_cause_no_plan_no_write_and_no_wake(monkeypatch, is_elastic, calls):
    world = World({"a": {}, "b": {}}, nodes=(1, 1), elastic_cache=is_elastic)
    await world.call("load", "a")
    routes = await world.call("watch", "a", world.fingerprints["a"], None)
    await sleep(1)
    looks = []
    monkeypatch.setattr("cluster.control.planner.plan", lambda *_: looks.append("plan") or ())
    watching = world.begin("watch", "a", world.fingerprints["a"], routes.summary)
    await sleep(0.1)
    monkeypatch.setattr("cluster.control.routing.routes", lambda *_: looks.append("routes") or routes)
    before = world.calls.copy()
    for in_flight in range(25):
        world.replicas("a")[0].use(in_flight)
        await sleep(1)
    assert world.calls - before == calls
    assert not looks and not watching.done()
    assert (await world.call("cache", "a"))["replicas"][0]["running"] == 24


async def test_deleting_the_application_leaves_no_agent_and_no_record():
    world = World({"a": {"pinned": True}, "b": {}}, nodes=(1, 1))
    await world.call("load", "a")
    await world.call("configure", world.configuration({"a": {"pinned": True}}))
    world.is_deployed = False
    await sleep(10)
    assert (world.has_exited, len(world.killed), world.records) == (True, 2, {})


@pytest.mark.parametrize("idle", range(4))
async def test_an_eviction_goes_by_the_usage_of_this_moment_on_every_node(idle):
    world = World({str(index): WIDE for index in range(5)}, nodes=(2,) * 4)
    for index in range(4):
        await world.call("load", str(index))
    await sleep(20)
    for index in [idle, *(other for other in range(4) if other != idle)]:
        world.replicas(str(index))[0].use(in_flight=0)
        await sleep(0.01)
    await world.call("load", "4")
    assert world.starts[-1][1].displaced == (str(idle),)


async def test_shifting_usage_does_not_send_a_long_download_from_node_to_node():
    world = World({str(index): WIDE for index in range(21)}, nodes=(2,) * 20)
    await asyncio.gather(*(world.call("load", str(index)) for index in range(20)))
    world.fetch_seconds = 8
    before = world.calls["fetch"]
    load = world.begin("load", "20")
    while not load.done():
        for replica in world.random.sample(world.replicas(), 10):
            replica.use(in_flight=0)
        await sleep(0.5)
    assert world.calls["fetch"] - before <= 2
