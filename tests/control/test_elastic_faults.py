"""Elastic caches and replicas under random traffic, calls and faults, with the real schedulers. Times are virtual."""

import asyncio
import logging
from asyncio import sleep
from collections import defaultdict
from contextlib import suppress
from copy import deepcopy

import pytest

from cluster.config import parse_adapter
from cluster.errors import ApiError
from cluster.rebuild_request import RebuildRequest
from tests.control.test_elastic_caches import RECURRENT
from tests.control.test_seeded_faults import checked_report, harm
from tests.support.fleet import EMBEDDER, GIB, SOURCE
from tests.support.loads import document
from tests.support.serving_world import SMOLLM_1_7B, ServingWorld
from tests.support.simulated_cluster import AdapterFiles
from workers.spec import DeviceKind

SHAPES = [(SMOLLM_1_7B, 16 * GIB), (SOURCE, 4 * GIB), (RECURRENT, 8 * GIB)]
"""Models with full attention, window layers and recurrent layers, each with a device that holds about three."""

LIMITS = {"max_model_len": 2048, "max_running_requests": 8, "max_prefill_length": 1024}
GIVEN_TOKENS = 8192
MODELS = {
    "pin": LIMITS | {"pinned": True, "max_replicas": 2},
    "twice": LIMITS | {"replicas": 2},
    "scaled": LIMITS | {"max_running_requests": 2, "max_replicas": 3},
    "wide": LIMITS | {"tensor_parallel_size": 2},
    "given": LIMITS | {"num_tokens": GIVEN_TOKENS},
    "a": LIMITS,
    "b": LIMITS,
    "embedder": {"model": EMBEDDER.location},
}
GENERATORS = [name for name in MODELS if name != "embedder"]
REBUILT = [name for name in GENERATORS if name != "given"]
SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 48))]


class FaultyWorld(ServingWorld):
    def __init__(self, seed):
        source, memory = SHAPES[seed % len(SHAPES)]
        kind = DeviceKind.CPU if seed % 4 == 3 else DeviceKind.GPU
        timeouts = {"load_timeout": 60, "drain_timeout": 20}
        super().__init__(MODELS, source=source, memory=memory, kind=kind, nodes=(2, 1), seed=seed, **timeouts)
        self.step_seconds = 0.25
        self.adapters = {f"/{index}": AdapterFiles(str(index), memory >> (3 + index)) for index in range(4)}
        self.operators = defaultdict(asyncio.Lock)  # by model: with one rebuild at a time, none may get `busy`


async def send_traffic(world):
    """Have some users go over a working set of one model for a while."""
    random = world.random
    name = random.choice(GENERATORS)
    documents, reply = random.choice([4, 16, 48]), random.choice([1, 1, 20])
    end = world.now() + random.uniform(20, 60)

    async def user():
        while world.now() < end and world.replicas(name):
            await asyncio.wait([world.send(name, document(random.randrange(documents), 1024), reply)], timeout=30)
            await sleep(0.5)

    await world.acquire(name)
    await asyncio.gather(*(user() for _ in range(random.choice([2, 4, 12]))))


async def rebuild(world):
    random = world.random
    name = random.choice(REBUILT)
    # None changes the prefill limit, since a simulated replica's working memory stays as it was at its start.
    choices = [{"num_tokens": 4096 * random.randint(1, 10)}, {}, {"elastic": False}]
    fields = random.choice([*choices, *[{"elastic": True}] * 2])
    async with world.operators[name]:
        report = await world.call("rebuild", RebuildRequest(name, str(random.random()), timeout=20, **fields))
    assert report["status"] != "busy" or world.calls["check_adapter"]  # Adapters begin rebuilds of their own.


async def apply(world):
    """Apply the file with one model removed or edited."""
    random = world.random
    models = deepcopy(MODELS)
    name = random.choice(GENERATORS)
    edits = [{"replicas": 2, "max_replicas": 2}, {"max_replicas": 4}, {"max_prefill_length": 512}, {"pinned": False}]
    models[name] = models[name] | random.choice(edits)
    if random.random() < 0.2:
        del models[name]
    fingerprints = world.fingerprints
    config = world.configuration(models).config
    world.fingerprints = fingerprints | world.fingerprints
    await world.call("apply", config, True)


async def use(world):
    """Make one call as a user would. It may be refused, but must end."""
    random = world.random
    name, adapter, token = random.choice(list(MODELS)), random.choice("wxyz"), str(random.random())
    with suppress(ApiError):
        match random.choice([*["traffic"] * 5, "load", "unload", "rebuild", "rebuild", "add", "remove", "apply"]):
            case "traffic":
                await send_traffic(world)
            case "load" | "unload" as call:
                await world.call(call, name)
            case "rebuild":
                await rebuild(world)
            case "add":
                entry = parse_adapter({"name": adapter, "model": random.choice(list(world.adapters))})
                await world.call("add_adapter", entry, random.choice(GENERATORS), True, token)
            case "remove":
                await world.call("remove_adapter", adapter, token)
            case "apply":
                await apply(world)
        await world.call("overview")


async def harm_a_replica(world):
    """Have a replica ignore rebuild orders, or fail to grow, for a while."""
    if replicas := world.replicas():
        replica, fault = world.random.choice(replicas), world.random.choice(["is_deaf", "lacks_memory"])
        setattr(replica, fault, True)
        await sleep(world.random.uniform(1, 30))
        setattr(replica, fault, False)


async def watch_the_given_size(world):
    while True:
        for replica in world.replicas("given"):
            if (tokens := replica.geometry.full_pages * replica.geometry.page_size) != GIVEN_TOKENS:
                world.violations.append(f"the size that an operator set has become {tokens} tokens")
        await sleep(1)


@pytest.mark.parametrize("seed", SEEDS)
async def test_no_byte_is_given_twice_or_lost_every_call_ends_and_the_cluster_comes_to_rest(seed, caplog):
    world = FaultyWorld(seed)
    watch = asyncio.create_task(watch_the_given_size(world))
    tasks = []
    for _ in range(100):
        (action,) = world.random.choices([use, harm, harm_a_replica], weights=[17, 2, 1])
        tasks.append(asyncio.create_task(action(world)))
        await sleep(world.random.expovariate(0.3))
    await asyncio.wait_for(asyncio.gather(*tasks), 300)
    await sleep(150)
    watch.cancel()

    assert not [message for name, level, message in caplog.record_tuples if (name, level) == ("muntin", logging.ERROR)]
    report = await checked_report(world)
    assert not any(device["in_transit_bytes"] for device in report["devices"])
    for model in report["models"]:
        replicas = world.replicas(model["name"])
        assert model["state"] in ("ready", "unloaded", "failed")
        assert len(replicas) <= model["wanted_replicas"] == model["configured_replicas"]
        assert len({replica.geometry for replica in replicas}) <= 1
        if model["name"] in GENERATORS:
            cache = await world.call("cache", model["name"])
            for replica in replicas:
                assert replica.revision == cache["revision"]
                assert replica.geometry.full_pages == cache["geometry"]["num_pages"]

    activity = len(world.starts), world.calls["rebuild"]
    world.crash_controller()
    await sleep(30)
    assert (await world.call("cluster"))["devices"] == report["devices"]
    assert (len(world.starts), world.calls["rebuild"]) == activity
