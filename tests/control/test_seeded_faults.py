"""The real controller under random calls and faults. The simulated machines keep their own account of memory."""

import asyncio
from asyncio import sleep

import pytest

from cluster.config import parse_adapter
from cluster.errors import ApiError
from cluster.rebuild_request import RebuildRequest
from tests.support.fleet import GIB
from tests.support.simulated_cluster import AdapterFiles, World
from workers.spec import DeviceKind

SMALL = {"num_tokens": 8192, "max_running_requests": 4}
MODELS = {
    "pin": SMALL | {"pinned": True, "replicas": 2},
    "wide pin": SMALL | {"pinned": True, "tensor_parallel_size": 2},
    "twice": SMALL | {"replicas": 2},
    "broken": SMALL | {"tensor_parallel_size": 2},
    **{f"wide {index}": SMALL | {"tensor_parallel_size": 2} for index in range(3)},
    **{f"narrow {index}": SMALL | {"num_tokens": 8192 * (1 + index)} for index in range(5)},
}
UNPINNED = [name for name, keys in MODELS.items() if not keys.get("pinned")]
SEEDS = [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 200))]
ADAPTED = {  # Their default KV caches fill a GPU, or their share of one.
    "pin": {"pinned": True, "replicas": 2, "adapters": "filed=/0"},
    "wide": {"tensor_parallel_size": 2, "max_running_requests": 1024},
    "sized": SMALL | {"replicas": 2},
    "guest": {},
}


async def use(world):
    """Make one call as a user would. It may be refused, but must end."""
    random = world.random
    name = random.choice(UNPINNED)
    try:
        match random.choice(["acquire", "acquire", "load", "unload", "rebuild", "overview"]):
            case "acquire":
                await world.acquire(name)
                for replica in world.replicas(name):
                    replica.use(in_flight=0)
            case "load":
                assert (await world.call("load", name))["state"] == "ready"
            case "unload":
                assert (await world.call("unload", name))["replicas"] == []
            case "rebuild":
                tokens = 4096 * random.randint(1, 12)
                request = RebuildRequest(random.choice(list(MODELS)), str(random.random()), tokens, timeout=20)
                await world.call("rebuild", request)
            case "overview":
                await world.call("overview")
    except ApiError as refusal:
        assert refusal.status in (409, 503)


async def harm(world):
    random = world.random
    machine = random.choice(list(world.machines.values()))
    agent = machine.agent
    seconds = random.uniform(1, 30)
    match random.choice(["stop", "kill", "slow", "lossy", "claims", "join", "leave", "controller", "pause", "crash"]):
        case "stop" if agent and agent.running.is_set():
            agent.freeze()
            await sleep(seconds)
            agent.running.set()
        case "kill" if agent:
            agent.die()
        case "slow":
            machine.latency = 1.0
            await sleep(seconds)
            machine.latency = 0.001
        case "lossy":
            machine.loss = 0.2
            await sleep(seconds)
            machine.loss = 0
        case "claims":
            machine.claims_fail = True
            await sleep(seconds)
            machine.claims_fail = False
        case "join":
            world.add_node(2).start_seconds = seconds
        case "leave" if len(world.machines) > 3:
            world.remove_node(machine.name)
        case "controller":
            world.crash_controller()
        case "pause":
            world.loop.clock += seconds
        case "crash" if world.replicas():
            random.choice(world.replicas()).crash()


async def use_adapters(world):
    """Make one call or one edit as a user of adapters would."""
    random = world.random
    model, name, location = random.choice(list(ADAPTED)), random.choice("abcdefgh"), random.choice(list(world.adapters))
    token = str(random.random())
    try:
        match random.choice(["add", "add", "add", "remove", "overwrite", "stream", "stream", "unload", "rebuild"]):
            case "add":
                await world.call("add_adapter", parse_adapter({"name": name, "model": location}), model, True, token)
            case "remove":
                await world.call("remove_adapter", name, token)
            case "overwrite":
                fault = random.choice([None, None, None, "it holds NaN"])
                world.adapters[location] = AdapterFiles(token, GIB >> random.randint(0, 4), fault=fault)
            case "stream":
                await world.acquire(model)
                for replica in world.replicas(model)[:1]:
                    replica.adapters_in_use = set(replica.adapters)
                    await sleep(random.uniform(1, 20))
                    replica.adapters_in_use = set()
            case "unload":
                await world.call("unload", model)
            case "rebuild":
                tokens = 16_384 * random.randint(1, 8) if model == "sized" else None
                await world.call("rebuild", RebuildRequest(model, token, tokens, timeout=20))
    except ApiError as refusal:
        assert refusal.status in (404, 409, 422, 503)


async def checked_report(world):
    """Return the cluster report, once it is seen to agree with the machines."""
    assert not world.violations
    assert not [agent for agent in world.killed if agent.has_started and not agent.was_stopped]
    report = await world.call("cluster")
    assert {node["id"]: node["state"] for node in report["nodes"]} == dict.fromkeys(world.machines, "ready")
    for device in report["devices"]:
        holders = world.machines[device["node"]].holders.values()
        here = [each for each in holders if device["id"].endswith(tuple(d.name for d in each.spec.devices))]
        assert device["used_bytes"] == sum(each.bytes + each.bytes_of_failed_adapters for each in here)
    return report


def layout(report):
    return report["nodes"], report["devices"], report["models"]


@pytest.mark.parametrize("seed", SEEDS)
async def test_no_memory_is_given_twice_every_call_ends_and_the_cluster_comes_right(seed):
    world = World(MODELS, nodes=(2, 2, 4), memory=2 * GIB, seed=seed, load_timeout=60, drain_timeout=20)
    world.unloadable.add("broken")
    tasks = []
    for _ in range(150):
        tasks.append(asyncio.create_task(harm(world) if world.random.random() < 0.2 else use(world)))
        await sleep(world.random.expovariate(0.7))
    await asyncio.wait_for(asyncio.gather(*tasks), 300)
    await sleep(150)

    report = await checked_report(world)
    for model in report["models"]:
        replicas = world.replicas(model["name"])
        assert sorted(each.spec.id for each in replicas) == [each["id"] for each in model["replicas"]]
        assert model["state"] in ("ready", "unloaded", "failed")
        configured = MODELS[model["name"]].get("replicas", 1)
        assert len(replicas) == configured if model["pinned"] else len(replicas) <= configured
        cache = await world.call("cache", model["name"])
        for replica in replicas:
            assert (replica.revision, replica.geometry.full_pages) == (
                cache["revision"],
                cache["geometry"]["num_pages"],
            )
    assert not {"pin", "wide pin"} & {name for _, spec in world.starts for name in spec.displaced}

    starts = len(world.starts)
    world.crash_controller()
    await sleep(30)
    assert (layout(await world.call("cluster")), len(world.starts)) == (layout(report), starts)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 60))])
async def test_adapters_overfill_no_device_and_each_ends_on_every_replica_or_with_its_cause(seed):
    options = {"load_timeout": 60, "drain_timeout": 20}
    world = World(ADAPTED, nodes=(2, 1, 2), memory=8 * GIB, kind=DeviceKind.GPU, seed=seed, **options)
    world.adapters = {f"/{index}": AdapterFiles(str(index), GIB >> index) for index in range(6)}
    world.adapter_seconds = 0.5
    tasks = []
    for _ in range(120):
        tasks.append(asyncio.create_task(harm(world) if world.random.random() < 0.15 else use_adapters(world)))
        await sleep(world.random.expovariate(0.7))
    await asyncio.wait_for(asyncio.gather(*tasks), 300)
    await sleep(150)

    report = await checked_report(world)
    for model in report["models"]:
        routes = await world.call("watch", model["name"], world.fingerprints[model["name"]], None)
        sound = {adapter["name"] for adapter in model["adapters"] if not adapter["error"]}
        for route in routes.ready:
            assert sound <= route.adapters.keys()
            assert set(route.adapters.values()) == world.replica(*route.leader).adapters.keys()
    assert await world.events("rebuilt") and world.replicas("pin")
