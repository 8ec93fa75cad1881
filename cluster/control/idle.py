"""Unloads the models that have gone without a request for their `idle_timeout`, and sizes the unloaded ones."""

import asyncio
from collections.abc import Callable

from cluster.control import reports
from cluster.control.fleet import Fleet
from cluster.control.ledger import Openings
from cluster.control.model_record import ModelRecord
from cluster.control.nodes import Nodes
from cluster.state import GroupState

USAGE_SECONDS = 1.0


def has_idled(fleet: Fleet, model: ModelRecord, now: float) -> bool:
    """Say whether a model's time is up, by the usage that its nodes last reported."""
    timeout = model.config.idle_timeout
    if timeout is None or model.config.pinned or not model.wanted:
        return False
    if model.waiting or model.is_rebuilding or not fleet.knows(model) or not fleet.groups(model, GroupState.READY):
        return False
    return now >= (fleet.last_used(model, now) or now) + timeout


async def unload_idle_models(fleet: Fleet, nodes: Nodes, clock: Callable[[], float]) -> bool:
    """Shelve each model whose time is up, and return whether there was one.

    Known usage is up to a heartbeat old, so the nodes are asked first. A request that slips in after that is served.
    """
    candidates = [model for model in fleet.models.values() if has_idled(fleet, model, clock())]
    await nodes.refresh({node for model in candidates for node in model.hosts}, USAGE_SECONDS)
    now = clock()
    idle = [model for model in candidates if fleet.models.get(model.name) is model and has_idled(fleet, model, now)]
    for model in idle:
        why = f"it had no request for {model.config.idle_timeout:g} s"
        fleet.record(now, "idle", model.name, why)
        fleet.shelve(model, why)
    return bool(idle)


async def size_idle_models(fleet: Fleet) -> None:
    """Work out what the overview shows of unloaded models. Each takes milliseconds, so calls run in between."""
    capacity = fleet.capacity
    openings: Openings = {}
    for model in list(fleet.models.values()):
        if reports.needs_sizing(fleet, model):
            reports.shown_plan(fleet, model, openings)
            await asyncio.sleep(0)
            if fleet.capacity != capacity:
                capacity = fleet.capacity
                openings.clear()
