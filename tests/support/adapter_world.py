"""Calls and views for tests of adapters on the simulated cluster. Adapter x is at /x, and has the key "key x"."""

import pytest

from cluster.config import parse_adapter
from cluster.errors import ApiError
from tests.support.simulated_cluster import AdapterFiles, World

SMALL = {"num_tokens": 4096, "max_running_requests": 4}
PIN = SMALL | {"pinned": True}


def world_with(models, adapter_bytes=1 << 20, **options):
    world = World(models, **options)
    world.adapters |= {f"/{name}": AdapterFiles(f"key {name}", adapter_bytes) for name in "abcde"}
    return world


def add(world, name, base=None, replace=False, model=None):
    adapter = parse_adapter({"name": name, "model": model or f"/{name}"})
    return world.begin("add_adapter", adapter, base, replace, f"{name} at {world.now()}")


def apply(world, models):
    return world.begin("apply", world.configuration(models).config, False)


async def refusal(call):
    with pytest.raises(ApiError) as raised:
        await call
    return raised.value


async def entries(world, model="m"):
    return {entry["name"]: entry for entry in (await world.model(model))["adapters"]}


async def states(world, model="m"):
    return {name: entry["state"] for name, entry in (await entries(world, model)).items()}


def groups(world, model="m"):
    return {replica.spec.id for replica in world.replicas(model)}


def held(world, model="m"):
    """List the keys in each replica's engine."""
    return [set(replica.adapters) for replica in world.replicas(model)]
