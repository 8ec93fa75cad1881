"""Says where a model's requests can go, and how each of its LoRA adapters stands."""

from typing import Any

from cluster.control.adapter_record import AdapterRecord
from cluster.control.fleet import Fleet
from cluster.control.model_record import ModelRecord
from cluster.errors import ApiError
from cluster.state import Group, GroupState, ModelState, Route, Routes


def routes(fleet: Fleet, model: ModelRecord) -> Routes:
    ready = tuple(_route(model, group) for group in fleet.groups(model, GroupState.READY))
    state = fleet.state(model)
    cause = model.failure.cause if model.failure and state is ModelState.FAILED else f"it is {state}"
    if state is ModelState.LOADING and model.crashes.count > 1:
        cause = f"its groups have crashed {model.crashes.count} times in a row"
    faults = {
        name: record.failure.cause
        for name, record in model.adapters.items()
        if record.failure and not record.is_on_trial and not any(name in route.adapters for route in ready)
    }
    return Routes(ready=ready, cause=cause, adapter_faults=faults)


def adapter_reports(fleet: Fleet, model: ModelRecord) -> list[dict[str, Any]]:
    """Describe a model's adapters. The field names are public. Sizes are null while no replica has a type."""
    if not model.adapters:
        return []
    groups = fleet.groups(model, GroupState.LOADING, GroupState.READY)
    dtype = groups[0].spec.memory_plan.dtype if groups else None
    is_coming = fleet.state(model) in (ModelState.LOADING, ModelState.READY)
    return [
        {
            "name": name,
            "model": record.config.model,
            "state": _state(record, groups, is_coming),
            "error": record.failure.cause if record.failure else None,
            "rank": record.checked.rank if record.checked else None,
            "bytes": record.checked.bytes[dtype] if record.checked and dtype else None,
            "added": name in fleet.added_adapters,
        }
        for name, record in model.adapters.items()
    ]


def added_adapter_report(fleet: Fleet, name: str) -> dict[str, Any]:
    """Describe an adapter that a call has just added, with the name of its base."""
    for model in fleet.models.values():
        if name in model.adapters:
            entry = next(entry for entry in adapter_reports(fleet, model) if entry["name"] == name)
            return entry | {"base_model": model.name}
    raise ApiError(409, "superseded", f"Adapter {name!r} was removed while it was being added.")


def _route(model: ModelRecord, group: Group) -> Route:
    keys = {name: key for name, record in model.adapters.items() if (key := record.key)}
    return Route(
        group=group.spec.id,
        leader=group.leader,
        capacity=group.spec.memory_plan.geometry.max_running_requests,
        adapters={name: key for name, key in keys.items() if key in group.adapters.ready},
    )


def _state(record: AdapterRecord, groups: list[Group], is_base_coming: bool) -> ModelState:
    if any(group.state is GroupState.READY and record.key in group.adapters.ready for group in groups):
        return ModelState.READY
    if record.failure:
        return ModelState.FAILED
    return ModelState.LOADING if is_base_coming else ModelState.UNLOADED
