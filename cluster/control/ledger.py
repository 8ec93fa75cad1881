"""The ledger of device memory, as one model sees it: which devices could serve it, who is there, and what it takes."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from math import ceil, inf

from cluster.control.fleet import Fleet, ModelRecord
from cluster.control.memory_planner import MemoryPlanner
from cluster.control.placement import Demand, Placement, Resident, Row, Slot, choose_block, pinned_bytes
from cluster.memory_plan import MemoryPlan
from cluster.state import Device, Group, GroupState, NodeReport
from kvcache.host_tier import TierLayout

NodeDevice = tuple[str, Device]
"""A node and one of its devices."""


@dataclass(frozen=True)
class Room:
    """The bytes that a model may have on each of its devices."""

    device: Device
    free: int  # what others do not hold
    share: int  # of that, what a defaulted pool takes


class Ledger:
    """Answers where one described model could go, and at what size. It is valid until the fleet changes."""

    def __init__(self, fleet: Fleet, model: ModelRecord) -> None:
        self._fleet = fleet
        self._model = model
        self._kind = fleet.kind_for(model)
        self._replicas = fleet.groups(model, GroupState.LOADING, GroupState.READY)
        # Replicas are all of one size, and a rebuilt size outlives them.
        self._settled = next((group.spec.memory_plan for group in self._replicas), None)
        if model.rebuilt:
            self._settled = model.rebuilt.memory_plan
        self._plan_on = cache(self._try_plan)

    def place(
        self, evictable: Callable[[Group], bool], count_leaving: bool = False, barred: Collection[NodeDevice] = ()
    ) -> Placement | None:
        """Choose a block for one more replica, evicting only unpinned groups for which `evictable` holds.

        Draining groups count as gone already, unless `count_leaving` is set. The devices in `barred` are not used.
        """
        nodes = Counter(group.spec.node for group in self._replicas)
        demand = Demand(
            model=self._model.name, tp_size=self._model.config.tensor_parallel_size, bytes_on=self._bytes_on
        )
        return choose_block(list(self._rows(evictable, count_leaving, barred)), demand, nodes.__getitem__)

    def plan_at(self, placement: Placement) -> MemoryPlan:
        slot = placement.slots[0]
        memory_plan = self._plan_on(_sort_of(slot.device), pinned_bytes(slot))
        assert isinstance(memory_plan, MemoryPlan)
        return memory_plan

    def expected_plan(self) -> MemoryPlan | None:
        """Return the memory plan that the model has, or would have if it were loaded now."""
        if self._settled:
            return self._settled
        placement = self.place(lambda _: True)
        return self.plan_at(placement) if placement else None

    def room(self) -> Room | None:
        """Return the room on the fullest of the model's devices or, if it is not loaded, where it would be placed."""
        if self._replicas:
            rooms = [
                (device, self._left_by_others(group, device))
                for group in self._replicas
                for device in group.spec.devices
            ]
        elif placement := self.place(lambda _: True):
            rooms = [(slot.device, slot.device.memory - pinned_bytes(slot)) for slot in placement.slots]
        else:
            return None
        device, free = min(rooms, key=lambda room: min(room[1], room[0].memory * self._model.config.memory_ratio))
        share = min(free, self._pinned_room(_memory_planner(self._model, device), device))
        return Room(device=device, free=free, share=share)

    def obstacle(self) -> str:
        """Explain why `place` finds nothing, even if every unpinned group may be evicted."""
        kind = self._kind.upper()
        tp_size = self._model.config.tensor_parallel_size
        rows = list(self._rows(lambda _: True, count_leaving=False, barred=(), with_taken=True))
        if not rows:
            crowded = next((node for node in self._fleet.nodes.values() if not self._holds_tiers(node)), None)
            return self._too_many_tiers(crowded) if crowded else f"the cluster has no {kind} device"
        if (widest := max(len(row.slots) for row in rows)) < tp_size:
            return f"tensor_parallel_size is {tp_size}, but no node has more than {widest} like {kind} devices in a row"
        if error := self.misfit():
            return str(error)
        largest = self._largest_slot()
        assert largest
        residents = [resident for row in rows for slot in row.slots for resident in slot.residents]
        holders = sorted({r.model for r in residents if r.pinned and r.model != self._model.name})
        causes = [f"the pinned models {', '.join(map(repr, holders))}"] if holders else []
        causes += ["its own other replicas"] if self._replicas else []
        causes += [f"the {largest.set_aside:,} bytes set aside for host_cache"] if largest.set_aside else []
        causes += ["other Ray jobs"] if any(node.taken for node in self._fleet.nodes.values()) else []
        return f"no block of {tp_size} {kind} device{'s' * (tp_size > 1)} has room for it beside {' and '.join(causes)}"

    def misfit(self) -> ValueError | None:
        """Return the error that the model would meet even alone on the largest suitable block, if there is one."""
        largest = self._largest_slot()
        memory_plan = self._plan_on(_sort_of(largest.device), 0) if largest else None
        return memory_plan if isinstance(memory_plan, ValueError) else None

    def _largest_slot(self) -> Slot | None:
        rows = self._rows(lambda _: True, count_leaving=False, barred=(), with_taken=True)
        slots = (row.slots[0] for row in rows if len(row.slots) >= self._model.config.tensor_parallel_size)
        return max(slots, key=lambda slot: slot.device.memory, default=None)

    def _left_by_others(self, own: Group, device: Device) -> int:
        node = self._fleet.nodes[own.spec.node]
        others = (group for group in node.groups if group is not own and device in group.spec.devices)
        return device.memory - self._fleet.set_aside(node, device) - sum(map(self._fleet.bytes_of, others))

    def _holds_tiers(self, node: NodeReport) -> bool:
        return not self._model.config.host_cache or self._fleet.host_bytes(node) <= node.memory

    def _too_many_tiers(self, node: NodeReport) -> str:
        wanted = self._fleet.host_bytes(node)
        return f"the models' host_cache adds up to {wanted:,} bytes on a node that has {node.memory:,}; lower it"

    def _rows(
        self,
        evictable: Callable[[Group], bool],
        count_leaving: bool,
        barred: Collection[NodeDevice],
        with_taken: bool = False,
    ) -> Iterator[Row]:
        """Describe the devices that the model could use, and their residents, for `choose_block`."""
        for node in filter(self._holds_tiers, self._fleet.nodes.values()):
            residents: dict[Device, tuple[Resident, ...]] = {}
            for group in node.groups:
                if count_leaving or group.state is not GroupState.DRAINING:
                    resident = self._resident(group, evictable)
                    for device in group.spec.devices:
                        residents[device] = (*residents.get(device, ()), resident)

            unusable = {
                device for device in node.devices if device.kind is not self._kind or (node.node, device) in barred
            }
            if not with_taken:
                unusable |= node.taken
            for devices in _identical_runs(node.devices, unusable):
                set_aside = self._fleet.set_aside(node, devices[0])
                yield Row(node.node, [Slot(device, residents.get(device, ()), set_aside) for device in devices])

    def _resident(self, group: Group, evictable: Callable[[Group], bool]) -> Resident:
        spec = group.spec
        owner = self._fleet.models.get(group.spec.model)
        pinned = owner is not None and owner.config.pinned and group.state is not GroupState.DRAINING
        last_used = inf if group.in_flight or group.state is GroupState.LOADING else group.last_used
        return Resident(
            group=spec.id,
            model=spec.model,
            tp_size=len(spec.devices),
            bytes=self._fleet.bytes_of(group),
            pinned=pinned,
            evictable=not pinned and evictable(group),
            last_used=last_used,
            loaded_at=group.loaded_at,
        )

    def _bytes_on(self, device: Device, pinned: int) -> int | None:
        memory_plan = self._plan_on(_sort_of(device), pinned)
        return memory_plan.bytes if isinstance(memory_plan, MemoryPlan) else None

    def _try_plan(self, device: Device, pinned: int) -> MemoryPlan | ValueError:
        """Plan the model on a device of which `pinned` bytes cannot be had, or return why it does not fit."""
        try:
            planner = _memory_planner(self._model, device)
            if not self._settled:
                memory_plan = planner.plan(min(device.memory - pinned, self._pinned_room(planner, device)))
                if size := self._model.config.host_cache:  # raises if that is too small
                    TierLayout.within(size, memory_plan.geometry.cost, self._model.config.tensor_parallel_size)
                return memory_plan
        except ValueError as error:
            return error
        if self._settled.bytes > min(planner.allowance, device.memory - pinned):
            return ValueError(f"its geometry takes {self._settled.bytes:,} bytes of a device, more than any allows it")
        return self._settled

    def _pinned_room(self, planner: MemoryPlanner, device: Device) -> int:
        """Return how much of a device a model's default KV cache may fill.

        That is all of it, unless the model is pinned and others would then find every device pinned and full.
        """
        config = self._model.config
        if not config.pinned or config.tensor_parallel_size > 1 or config.num_tokens:
            return device.memory
        rivals = [model for model in self._fleet.models.values() if self._fleet.kind_for(model) is self._kind]
        pins = [model.config for model in rivals if model.config.pinned]
        devices = sum(device.kind is self._kind for node in self._fleet.nodes.values() for device in node.devices)
        devices -= sum(pin.replicas * pin.tensor_parallel_size for pin in pins if pin.tensor_parallel_size > 1)
        narrow_pins = sum(pin.replicas for pin in pins if pin.tensor_parallel_size == 1)
        if narrow_pins < devices:
            return device.memory
        others = [
            model for model in rivals if model.name != self._model.name and model.config.tensor_parallel_size == 1
        ]
        pinned = sorted(
            _memory_planners([m for m in others if m.config.pinned], device), key=lambda other: -other.least_bytes
        )
        beside = pinned[: ceil(narrow_pins / max(devices, 1)) - 1]
        return planner.fair_share(
            beside, _memory_planners([model for model in others if not model.config.pinned], device)
        )


def _identical_runs(devices: Sequence[Device], unusable: Collection[Device]) -> Iterator[list[Device]]:
    """Yield the runs of consecutive, identical and usable devices."""
    for sort, run in groupby(devices, lambda device: None if device in unusable else (device.product, device.memory)):
        if sort:
            yield list(run)


@cache
def _sort_of(device: Device) -> Device:
    """Return one value for all identical devices, so that they share their plans."""
    return replace(device, index=0)


def _memory_planner(model: ModelRecord, device: Device) -> MemoryPlanner:
    assert model.source
    return MemoryPlanner(model.config, model.source.description, device)


def _memory_planners(models: list[ModelRecord], device: Device) -> list[MemoryPlanner]:
    """Return the planners of those models that are described and validly configured."""
    planners = []
    for model in models:
        try:
            planners += [_memory_planner(model, device)] if model.source else []
        except ValueError:
            continue
    return planners
