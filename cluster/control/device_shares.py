"""Finds a model's memory planner for a device, and the part of that device which its default KV cache may fill."""

from dataclasses import replace
from functools import cache
from math import ceil

from cluster.control.fleet import Fleet
from cluster.control.memory_planner import MemoryPlanner
from cluster.control.model_record import ModelRecord
from cluster.state import Device


def default_share(fleet: Fleet, own: ModelRecord, device: Device) -> int:
    """Return how much of a device a model's default KV cache may fill.

    That is all of it, unless the model is pinned and others would then find every device pinned and full.
    """
    config = own.config
    if not config.pinned or config.tensor_parallel_size > 1:
        return device.memory
    rivals = [model for model in fleet.models.values() if fleet.kind_for(model) is device.kind]
    pins = [model.config for model in rivals if model.config.pinned]
    devices = sum(node.count_usable(device.kind) for node in fleet.nodes.values())
    devices -= sum(pin.replicas * pin.tensor_parallel_size for pin in pins if pin.tensor_parallel_size > 1)
    narrow_pins = sum(pin.replicas for pin in pins if pin.tensor_parallel_size == 1)
    if narrow_pins < devices:
        return device.memory
    others = [model for model in rivals if model.name != own.name and model.config.tensor_parallel_size == 1]
    pinned = sorted(_planners_for([m for m in others if m.config.pinned], device), key=lambda other: -other.least_bytes)
    beside = pinned[: ceil(narrow_pins / max(devices, 1)) - 1]
    guests = _planners_for([model for model in others if not model.config.pinned], device)
    if config.num_tokens and not planner_for(own, device).needs_slots:
        return planner_for(own, device).share_without_drafts(beside, guests) or device.memory
    return planner_for(own, device).fair_share(beside, guests)


@cache
def sort_of(device: Device) -> Device:
    """Return one value for all identical devices, so that they share their plans."""
    return replace(device, index=0)


def planner_for(model: ModelRecord, device: Device) -> MemoryPlanner:
    assert model.source
    planners = model.memo.planners
    sort = sort_of(device)
    if sort not in planners:
        planners[sort] = MemoryPlanner(
            config=model.config,
            model=model.source.description,
            device=sort,
            drafter=model.source.drafter_description,
            adapters=model.planned_adapters,
        )
    return planners[sort]


def _planners_for(models: list[ModelRecord], device: Device) -> list[MemoryPlanner]:
    """Return the planners of those models that are described and validly configured."""
    planners = []
    for model in models:
        try:
            planners += [planner_for(model, device)] if model.source else []
        except ValueError:
            continue
    return planners
