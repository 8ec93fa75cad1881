"""Works out whether a model's LoRA adapters have room, and whether its KV cache must shrink for them."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from cluster.adapter_state import CheckedAdapter
from cluster.control.device_shares import planner_for
from cluster.control.fleet import Fleet
from cluster.control.ledger import Ledger, Room
from cluster.control.model_record import ModelRecord
from cluster.control.occupancy import Displace
from cluster.control.rebuild.target import plan_rebuild, shrink_planner
from cluster.memory_plan import MemoryPlan
from cluster.rebuild_request import RebuildRequest
from cluster.state import Group, GroupState, NodeDevice


def pending_adapters(model: ModelRecord, groups: Sequence[Group]) -> dict[str, CheckedAdapter]:
    """Return, by name, the planned adapters that one of the groups has no memory for yet."""
    planned = {name: adapter for name, record in model.adapters.items() if (adapter := record.planned)}
    return {name: each for name, each in planned.items() if any(each.key not in g.adapters.wanted for g in groups)}


def refused_adapters(fleet: Fleet, model: ModelRecord) -> dict[str, str]:
    """Name the adapters that would have no room even if the KV cache shrank, with the causes. Earlier ones go first."""
    if not model.planned_adapters:
        return {}
    if groups := fleet.groups(model, GroupState.LOADING, GroupState.READY):
        return _LoadedModel(fleet, model, groups).refused()
    names = [name for name, record in model.adapters.items() if record.planned]
    if _could_load(fleet, model) or not _could_load(fleet, _with_only(model, ())):
        return {}
    counts = range(1, len(names) + 1)
    fitting = bisect_left(counts, True, key=lambda count: not _could_load(fleet, _with_only(model, names[:count])))
    obstacle = Ledger(fleet, _with_only(model, names[: fitting + 1])).obstacle()
    return dict.fromkeys(names[fitting:], f"with it, model {model.name!r} could not be loaded: {obstacle}")


def must_shrink(fleet: Fleet, model: ModelRecord) -> bool:
    """Say whether the model's KV cache must be rebuilt to make room for its planned adapters."""
    if not (model.planned_adapters and model.has_default_cache):
        return False
    if groups := fleet.groups(model, GroupState.LOADING, GroupState.READY):
        return bool(pending_adapters(model, groups)) and _LoadedModel(fleet, model, groups).must_shrink()
    return not Ledger(fleet, model).place(Displace.ANY) and _could_load(fleet, model)


def awaits_leavers(fleet: Fleet, model: ModelRecord) -> bool:
    """Say whether a rebuild would shrink too far now, since it would count adapters or neighbours that are leaving."""
    groups = fleet.groups(model, GroupState.LOADING, GroupState.READY)
    planned = {adapter.key for adapter in model.planned_adapters}
    if any(group.adapters.reserved.keys() - planned for group in groups):
        return True
    ledger = Ledger(fleet, model)
    return bool(groups) and ledger.room() != ledger.room(ignore_draining=True)


def shortage_for_adapters(fleet: Fleet, model: ModelRecord) -> dict[NodeDevice, int]:
    """Return what a loaded model's elastic neighbours must give up for its adapters, if it keeps its own size."""
    ledger = Ledger(fleet, model)
    plan = ledger.expected_plan()
    return ledger.shortage(plan.bytes) if plan and not awaits_leavers(fleet, model) else {}


def shrunk_plan(fleet: Fleet, model: ModelRecord) -> MemoryPlan | None:
    """Return the plan that a loaded model would have once it has made room for its adapters, if it must."""
    if not must_shrink(fleet, model):
        return None
    return _LoadedModel(fleet, model, fleet.groups(model, GroupState.LOADING, GroupState.READY)).shrunk_plan()


def _with_only(model: ModelRecord, names: Collection[str]) -> ModelRecord:
    return replace(model, adapters={name: model.adapters[name] for name in names})


def _could_load(fleet: Fleet, model: ModelRecord) -> bool:
    """Say whether an unloaded model has a place, if need be once the size that a rebuild gave it is worked out anew."""
    if Ledger(fleet, model).place(Displace.ANY):
        return True
    if model.rebuilt and model.has_default_cache:
        with suppress(ValueError):
            return bool(plan_rebuild(fleet, model, RebuildRequest(model=model.name, token="")))
    return False


class _LoadedModel:
    """The room on the fullest of a loaded model's devices, once all that is leaving has left."""

    def __init__(self, fleet: Fleet, model: ModelRecord, groups: Sequence[Group]) -> None:
        self._fleet = fleet
        self._model = model
        self._groups = groups
        ledger = Ledger(fleet, model)
        room = ledger.room(ignore_draining=True)
        plan = ledger.expected_plan()
        assert room and plan
        self._room: Room = room
        self._plan = plan
        self._planner = planner_for(model, room.device)
        self._ceiling = min(room.free + room.reclaimable, self._planner.allowance)
        self._share = min(room.share, self._planner.allowance)  # the most that a KV cache of default size may fill

    def refused(self) -> dict[str, str]:
        most = self._ceiling - self._plan.bytes_with(adapter_bytes=0)
        if self._need(self._model.planned_adapters) <= most:
            return {}
        most = max(most, self._most_after_shrinking())
        pending = pending_adapters(self._model, self._groups)
        admitted = [adapter for adapter in self._model.planned_adapters if adapter not in pending.values()]
        causes = {}
        for name, adapter in pending.items():
            if (need := self._need([*admitted, adapter])) <= most:
                admitted.append(adapter)
            else:
                causes[name] = self._explain(need, most)
        return causes

    def must_shrink(self) -> bool:
        need = self._need(self._model.planned_adapters)
        most = min(self._room.free, self._planner.allowance) if self._model.elastic_plan else self._share
        return self._plan.bytes_with(need) > most and need <= self._most_after_shrinking()

    def shrunk_plan(self) -> MemoryPlan:
        model = self._model
        return shrink_planner(model, self._plan, self._room.device, model.planned_adapters).plan(self._share)

    def _need(self, adapters: Sequence[CheckedAdapter]) -> int:
        load = self._planner.adapter_load(self._plan, adapters)
        working = max(load.working_bytes, *(group.adapters.working_bytes for group in self._groups))
        return sum(load.sizes.values()) + working

    def _most_after_shrinking(self) -> int:
        if not self._model.has_default_cache:
            return 0
        return self._share - shrink_planner(self._model, self._plan, self._room.device).least_bytes

    def _explain(self, need: int, most: int) -> str:
        model = self._model
        remedies = ["remove other adapters"] if any(group.adapters.wanted for group in self._groups) else []
        if self._plan.geometry.offloads_experts:  # A smaller KV cache could just give its bytes to the slots.
            remedies.insert(0, "lower its moe_cache_size with a rebuild")
        elif self._plan.geometry.pages and not model.has_default_cache:
            remedies.insert(0, "shrink its KV cache with a rebuild")
        if self._ceiling < self._planner.allowance and (neighbours := self._neighbours()):
            remedies.append(f"unload or shrink {', '.join(map(repr, neighbours))}")
        elif model.config.memory_ratio < 1:
            remedies.append("raise memory_ratio")
        remedies.append("lower max_model_len, max_prefill_length or max_running_requests")
        even_so = ", even with the smallest KV cache" if model.has_default_cache else ""
        return (
            f"with it, the adapters of model {model.name!r} would take {need:,} bytes of each device, where they may "
            f"have {max(most, 0):,}{even_so}; {', or '.join(remedies)}"
        )

    def _neighbours(self) -> list[str]:
        names = {
            other.spec.model
            for group in self._groups
            for other in self._fleet.nodes[group.spec.node].groups
            if set(other.spec.devices) & set(group.spec.devices)
        }
        return sorted(names - {self._model.name})
