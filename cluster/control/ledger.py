"""The ledger of device memory, as one model sees it: which devices could serve it, who is there, and what it takes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import inf

from cluster.adapter_state import AdapterLoad
from cluster.control import host_memory
from cluster.control.device_shares import default_share, planner_for, sort_of
from cluster.control.elastic import rooms
from cluster.control.fleet import Fleet
from cluster.control.model_record import ModelRecord
from cluster.control.occupancy import Displace, rows_of
from cluster.control.placement import Demand, Placement, Row, Slot, choose_block, pinned_bytes, rank_nodes
from cluster.memory_plan import MemoryPlan
from cluster.state import Device, Group, GroupState, NodeDevice, NodeReport
from kvcache.host_tier import TierLayout
from workers.spec import DeviceKind

FAULTS_NAMED = 3
"""The most faults of devices that one refusal names. The cluster report has them all."""

Openings = dict[tuple[DeviceKind, int, bool], list[tuple[Device, int]]]
"""Lets like models share the search in `roomiest_plan`. It lasts until the fleet's capacity changes."""


@dataclass(frozen=True)
class Room:
    """The bytes that a model may have on each of its devices."""

    device: Device
    free: int  # what others do not hold
    reclaimable: int  # what the elastic caches of others could give up
    default_share: int  # the most that a defaulted pool takes

    @property
    def share(self) -> int:
        return min(self.free, self.default_share)

    @property
    def reclaimed_share(self) -> int:
        return min(self.free + self.reclaimable, self.default_share)


@dataclass(frozen=True)
class Fit:
    """The size at which a replica can start on a block, and what elastic caches must give up there first."""

    plan: MemoryPlan
    shortage: dict[NodeDevice, int]


class Ledger:
    """Answers where one described model could go, and at what size. It is valid until the fleet changes."""

    def __init__(self, fleet: Fleet, model: ModelRecord) -> None:
        self._fleet = fleet
        self._model = model
        self._kind = fleet.kind_for(model)
        self._replicas = fleet.groups(model, GroupState.LOADING, GroupState.READY)
        self._settled = fleet.plan_of(model)
        self._is_elastic = rooms.is_elastic(fleet, model)
        self._replicas_on = Counter(group.spec.node for group in self._replicas).__getitem__
        self._plans: dict[tuple[Device, int], MemoryPlan | ValueError] = {}
        self._needs: dict[tuple[str, int, int | None, int, bool], int | None] = {}
        self._shares: dict[Device, int] = {}
        if self._settled and (model.adapters or self._settled.adapter_bytes):
            self._settled = replace(self._settled, adapter_bytes=self.adapter_load().bytes)

    def place(
        self, displace: Displace, barred: Collection[NodeDevice] = (), among: Iterable[NodeReport] | None = None
    ) -> Placement | None:
        """Choose a block for one more replica, on any node or `among` some. The devices in `barred` are not used."""
        rows = self._rows(displace, barred, among)
        while block := choose_block(rows, self._demand(displace), self._replicas_on):
            if placement := self._with_host_room(block, displace):
                return placement
            rows = [row for row in rows if row.node != block.node]
        return None

    def rank(self, barred: Collection[NodeDevice], among: Iterable[NodeReport] | None = None) -> list[Placement]:
        """List the best block of each node where evicting ready groups would make room, with the best node first."""
        blocks = rank_nodes(self._rows(Displace.READY, barred, among), self._demand(Displace.READY), self._replicas_on)
        placements = filter(None, (self._with_host_room(block, Displace.READY) for block in blocks))
        return sorted(placements, key=lambda placement: len(placement.victims))

    def host_room(self) -> int | None:
        """Return what each of the model's replicas may keep in host memory, on the node that has the least."""
        return host_memory.room_of_replicas(self._fleet, self._replicas)

    def fit(self, placement: Placement, has_made_room: bool = False) -> Fit:
        """Size a replica for its block. An elastic cache that lacks room for its default size gets an even share.

        If it `has_made_room` already, it takes what is free, as long as it can run in that.
        """
        fleet = self._fleet
        slot = placement.slots[0]
        plan = self._plan_on(slot.device, pinned_bytes(slot))
        assert isinstance(plan, MemoryPlan)
        device = placement.node, slot.device  # Any others of the block are as empty as this one.
        victims = {victim.group for victim in placement.victims}
        groups = fleet.groups_on(device)
        staying = [group for group in groups if group.spec.id not in victims and group.state is not GroupState.DRAINING]
        leaving = {group.spec.id for group in groups} - {group.spec.id for group in staying}
        allowance = planner_for(self._model, slot.device).allowance
        most = min(rooms.unheld_bytes(fleet, device, leaving), allowance)
        if plan.bytes <= most:
            return Fit(plan, shortage={})
        owners = [self._model, *filter(None, map(fleet.model_of, staying))]
        free = rooms.unheld_bytes(fleet, device, leaving, share=rooms.filled_share(owners))
        spares = [spare for group in staying if (spare := fleet.bytes_of(group) - rooms.least_bytes(fleet, group))]
        if self._is_elastic:
            least = self._least_bytes(plan)
            even_share = least + (free + sum(spares) - least) // (len(spares) + 1)
            size = max(least, free, 0 if has_made_room and least <= most else even_share)
            plan = rooms.sizes_of(self._model, plan).within(min(size, allowance))
        must_shrink = plan.bytes > most or (not has_made_room and plan.bytes > free and any(spares))
        return Fit(plan, shortage={device: plan.bytes - free} if must_shrink else {})

    def expected_plan(self) -> MemoryPlan | None:
        """Return the memory plan that the model has, or would have if it were loaded now."""
        if self._settled:
            return self._settled
        placement = self.place(Displace.LEAVING) or self.place(Displace.ANY)
        return self.fit(placement).plan if placement else None

    def shortage(self, size: int) -> dict[NodeDevice, int]:
        """Return what each of the model's devices lacks for its replicas to grow to `size` bytes."""
        lacking = {
            (group.spec.node, device): size - max(self._left_by_others(group, device), self._fleet.bytes_of(group))
            for group in self._replicas
            for device in group.spec.devices
        }
        return {device: count for device, count in lacking.items() if count > 0}

    def roomiest_plan(self, openings: Openings) -> MemoryPlan | None:
        """Return the memory plan that the model has, or would have on the roomiest block. It searches no node."""
        if self._settled:
            return self._settled
        config = self._model.config
        key = self._kind, config.tensor_parallel_size, bool(config.host_cache)
        if key not in openings:  # A load shrinks pinned caches only if it would not fit beside them.
            openings[key] = self._openings(as_held=True) + self._openings()
        plans = (self._plan_on(device, pinned) for device, pinned in openings[key])
        return next((plan for plan in plans if isinstance(plan, MemoryPlan)), None)

    def adapter_load(self) -> AdapterLoad:
        """Return the planned adapters of a model that has a replica or a rebuilt size, with what they take."""
        assert self._settled
        adapters = self._model.planned_adapters
        device = self._replicas[0].spec.devices[0] if self._replicas else self.largest_device()
        if not (adapters and device):
            return AdapterLoad()
        return planner_for(self._model, device).adapter_load(self._settled, adapters)

    def has_room_for(self, group: Group, grown: Group) -> bool:
        """Say whether one of the model's replicas could become `grown` now."""
        devices = group.spec.devices
        free = min(self._left_by_others(group, device) for device in devices)
        ceiling = min(free, planner_for(self._model, devices[0]).allowance)
        return self._fleet.bytes_of(grown) <= max(ceiling, self._fleet.bytes_of(group))

    def room(self, ignore_draining: bool = False) -> Room | None:
        """Return the room on the fullest of the model's devices or, if it is not loaded, where it would be placed."""
        if self._replicas:
            spaces = [
                (device, self._left_by_others(group, device, ignore_draining), self._reclaimable(group, device))
                for group in self._replicas
                for device in group.spec.devices
            ]
        elif placement := self.place(Displace.ANY):
            spaces = [(slot.device, slot.device.memory - pinned_bytes(slot), 0) for slot in placement.slots]
        else:
            return None
        ratio = self._model.config.memory_ratio
        device, free, _ = min(spaces, key=lambda space: min(space[1], space[0].memory * ratio))
        reclaimable = min(free_there + more for _, free_there, more in spaces) - free
        share = default_share(self._fleet, self._model, device)
        return Room(device=device, free=free, reclaimable=max(0, reclaimable), default_share=share)

    def obstacle(self) -> str:
        """Explain why `place` finds nothing, even if every unpinned group may be evicted."""
        kind = self._kind.upper()
        faults = "; ".join(self._faults()[:FAULTS_NAMED])
        if self._has_only_faulty_devices():
            return f"the cluster has no usable {kind}: {faults}"
        return f"{self._lack_of_room()}; other {kind}s are unusable: {faults}" if faults else self._lack_of_room()

    def is_hopeless(self) -> bool:
        """Say whether the model can find no block until someone mends its configuration or the devices."""
        return self._has_only_faulty_devices() or self.misfit() is not None

    def misfit(self) -> ValueError | None:
        """Return the error that the model would meet even alone on the largest suitable block, if there is one."""
        device = self.largest_device()
        memory_plan = self._plan_on(device, 0) if device else None
        return memory_plan if isinstance(memory_plan, ValueError) else None

    def largest_device(self) -> Device | None:
        """Return a device of the largest suitable block, whoever holds it."""
        largest = self._largest_slot()
        return largest.device if largest else None

    def _demand(self, displace: Displace) -> Demand:
        model = self._model
        tiers = ((node.node, tier) for node in self._fleet.nodes.values() for tier in node.tiers)
        return Demand(
            model=model.name,
            tp_size=model.config.tensor_parallel_size,
            bytes_on=partial(self._bytes_on, shrinks=displace.shrinks),
            cached_on={
                node
                for node, tier in (tiers if model.config.host_cache else ())
                if tier.fingerprint == model.fingerprint and tier.usage.used_bytes and tier.group is None
            },
        )

    def _with_host_room(self, block: Placement, displace: Displace) -> Placement | None:
        """Add any victims on other devices that the node's memory needs, the least recently used first."""
        if not self._host_shortage(block, displace):
            return block
        node = self._fleet.nodes[block.node]
        rows = [row for kind in DeviceKind for row in rows_of(self._fleet, node, kind, displace, node.taken)]
        residents = {
            each.group: each for row in rows for slot in row.slots for each in slot.residents if each.evictable
        }
        holders = host_memory.holders(self._fleet, block.node) - {victim.group for victim in block.victims}
        for resident in sorted(residents.values(), key=lambda each: each.last_used):
            if resident.group in holders and resident.model != self._model.name:
                block = replace(block, victims=(*block.victims, resident))
                if not self._host_shortage(block, displace):
                    return block
        return None

    def _host_shortage(self, placement: Placement, displace: Displace) -> str | None:
        """Say why the block's node could not hold what a replica there offloads, if it could not."""
        slot = placement.slots[0]
        plan = self._plan_on(slot.device, pinned_bytes(slot))
        assert isinstance(plan, MemoryPlan)
        return host_memory.shortage(self._fleet, placement, plan, with_draining=displace is Displace.NOBODY)

    def _least_bytes(self, plan: MemoryPlan) -> int:
        """Return the least that a new replica with this plan could start with. Any others must shrink to that too."""
        if not self._is_elastic:
            return plan.bytes
        if not self._replicas:
            return rooms.sizes_of(self._model, plan).least.bytes
        least = max(rooms.least_bytes(self._fleet, group) for group in self._replicas)
        if (count := len(self._replicas)) >= self._model.config.replicas:  # One more must not leave less cache in all.
            least = max(least, plan.bytes - plan.resizable_bytes // (count + 1))
        return min(plan.bytes, least + plan.adapter_bytes - max(group.adapters.bytes for group in self._replicas))

    def _reclaimable(self, own: Group, device: Device) -> int:
        others = (group for group in self._fleet.groups_on((own.spec.node, device)) if group.spec.id != own.spec.id)
        return sum(self._fleet.bytes_of(group) - rooms.least_bytes(self._fleet, group) for group in others)

    def _lack_of_room(self) -> str:
        kind = self._kind.upper()
        tp_size = self._model.config.tensor_parallel_size
        rows = self._rows(Displace.ANY, with_taken=True)
        if not rows:
            crowded = next((node for node in self._fleet.nodes.values() if not self._holds_tiers(node)), None)
            return self._too_many_tiers(crowded) if crowded else f"the cluster has no {kind} device"
        if (widest := max(len(row.slots) for row in rows)) < tp_size:
            return f"tensor_parallel_size is {tp_size}, but no node has more than {widest} like {kind} devices in a row"
        if error := self.misfit():
            return str(error)
        block = choose_block(self._rows(Displace.ANY), self._demand(Displace.ANY), self._replicas_on)
        if block and (shortage := self._host_shortage(block, Displace.ANY)):
            return shortage
        largest = self._largest_slot()
        assert largest
        residents = [resident for row in rows for slot in row.slots for resident in slot.residents]
        holders = sorted({r.model for r in residents if r.pinned and r.model != self._model.name})
        causes = [f"the pinned models {', '.join(map(repr, holders))}"] if holders else []
        causes += ["its own other replicas"] if self._replicas else []
        causes += [f"the {largest.set_aside:,} bytes set aside for host_cache"] if largest.set_aside else []
        causes += ["other Ray jobs"] if any(node.taken for node in self._fleet.nodes.values()) else []
        alone = self._plan_on(largest.device, 0)
        could_offload = isinstance(alone, MemoryPlan) and alone.geometry.experts and self._model.config.pinned
        return (
            f"no block of {tp_size} {kind} device{'s' * (tp_size > 1)} has room for it beside {' and '.join(causes)}"
            + ("; a lower moe_cache_size would keep fewer of its experts there" if could_offload else "")
        )

    def _faults(self) -> list[str]:
        """List the different faults of the devices of the model's kind."""
        devices = (device for node in self._fleet.nodes.values() for device in node.devices)
        return sorted({device.fault for device in devices if device.kind is self._kind and device.fault})

    def _has_only_faulty_devices(self) -> bool:
        return not any(node.count_usable(self._kind) for node in self._fleet.nodes.values()) and bool(self._faults())

    def _largest_slot(self) -> Slot | None:
        rows = self._rows(Displace.ANY, with_taken=True)
        slots = (row.slots[0] for row in rows if len(row.slots) >= self._model.config.tensor_parallel_size)
        return max(slots, key=lambda slot: slot.device.memory, default=None)

    def _left_by_others(self, own: Group, device: Device, ignore_draining: bool = False) -> int:
        place = own.spec.node, device
        groups = self._fleet.groups_on(place) if ignore_draining else []
        draining = [group.spec.id for group in groups if group.state is GroupState.DRAINING]
        return rooms.unheld_bytes(self._fleet, place, leaving={own.spec.id, *draining})

    def _holds_tiers(self, node: NodeReport) -> bool:
        return not self._model.config.host_cache or self._fleet.host_bytes(node) <= self._room_for_tiers(node)

    def _room_for_tiers(self, node: NodeReport) -> int:
        return node.memory - host_memory.offloaded_bytes(self._fleet, node.groups)

    def _too_many_tiers(self, node: NodeReport) -> str:
        wanted, room = self._fleet.host_bytes(node), self._room_for_tiers(node)
        return f"the models' host_cache adds up to {wanted:,} bytes on a node that has {room:,}; lower it"

    def _rows(
        self,
        displace: Displace,
        barred: Collection[NodeDevice] = (),
        among: Iterable[NodeReport] | None = None,
        with_taken: bool = False,
    ) -> list[Row]:
        """Describe the devices that the model could use, and their residents, for `choose_block`."""
        barred_on: defaultdict[str, set[Device]] = defaultdict(set)
        for name, device in barred:
            barred_on[name].add(device)
        rows = []
        for node in filter(self._holds_tiers, self._fleet.nodes.values() if among is None else among):
            unusable = barred_on[node.node] if with_taken else barred_on[node.node] | node.taken
            rows += rows_of(self._fleet, node, self._kind, displace, unusable)
        return rows

    def _openings(self, as_held: bool = False) -> list[tuple[Device, int]]:
        """List each sort of device with the fewest pinned bytes of any block of it, the roomiest first.

        Elastic caches count at their least size, or else `as_held`.
        """
        tp_size = self._model.config.tensor_parallel_size
        least: dict[Device, int] = {}
        for row in self._rows(Displace.LEAVING if as_held else Displace.ANY):
            sort = sort_of(row.slots[0].device)
            run = 0
            for slot in row.slots:
                pins = [resident for resident in slot.residents if resident.pinned]
                can_share = tp_size == 1 and all(pin.tp_size == 1 for pin in pins)
                run = run + 1 if can_share or not pins else 0
                if run >= tp_size:
                    least[sort] = min(least.get(sort, sort.memory), pinned_bytes(slot))
        return sorted(least.items(), key=lambda opening: opening[1] - opening[0].memory)

    def _bytes_on(self, device: Device, pinned: int, shrinks: bool) -> int | None:
        # This is asked often, and a `Device` is slow to hash.
        key = device.product, device.memory, device.host_memory, pinned, shrinks
        if key not in self._needs:
            memory_plan = self._plan_on(device, pinned)
            self._needs[key] = None
            if isinstance(memory_plan, MemoryPlan) and not self._is_cramped(device, pinned):
                needed = self._least_bytes(memory_plan) if shrinks else memory_plan.bytes
                if needed <= min(planner_for(self._model, device).allowance, device.memory - pinned):
                    self._needs[key] = needed
        return self._needs[key]

    def _is_cramped(self, device: Device, pinned: int) -> bool:
        """Say whether the model fits here only with lower batch limits than some other block would allow it."""
        if self._settled:
            return False
        halvings = self._forced_halvings(device, pinned)
        return halvings > 0 and halvings > self._fewest_halvings

    @cached_property
    def _fewest_halvings(self) -> float:
        fitting = (opening for opening in self._openings() if isinstance(self._plan_on(*opening), MemoryPlan))
        return min((self._forced_halvings(device, pinned) for device, pinned in fitting), default=inf)

    def _forced_halvings(self, device: Device, pinned: int) -> int:
        return planner_for(self._model, device).forced_halvings(self._default_room(device, pinned))

    def _default_room(self, device: Device, pinned: int) -> int:
        sort = sort_of(device)
        if sort not in self._shares:
            self._shares[sort] = default_share(self._fleet, self._model, sort)
        return min(device.memory - pinned, self._shares[sort])

    def _plan_on(self, device: Device, pinned: int) -> MemoryPlan | ValueError:
        key = sort_of(device), pinned
        if key not in self._plans:
            self._plans[key] = self._try_plan(*key)
        return self._plans[key]

    def _wants_all_experts(self, device: Device) -> bool:
        """A pinned model that fits a device alone takes no slots by itself. It asks for a node instead."""
        config = self._model.config
        return config.pinned and config.moe_cache_size is None and not planner_for(self._model, device).needs_slots

    def _try_plan(self, device: Device, pinned: int) -> MemoryPlan | ValueError:
        """Plan the model on a device of which `pinned` bytes cannot be had, or return why it does not fit."""
        try:
            planner = planner_for(self._model, device)
            if not self._settled:
                memory_plan = planner.plan(self._default_room(device, pinned))
                if memory_plan.geometry.offloads_experts and self._wants_all_experts(device):
                    raise ValueError("its experts do not all fit beside the pinned models")
                if size := self._model.config.host_cache:  # raises if that is too small
                    TierLayout.within(size, memory_plan.geometry.cost, self._model.config.tensor_parallel_size)
                return memory_plan
        except ValueError as error:
            return error
        if (least := self._least_bytes(self._settled)) > min(planner.allowance, device.memory - pinned):
            subject = "with its adapters, its geometry" if self._settled.adapter_bytes else "its geometry"
            return ValueError(f"{subject} takes {least:,} bytes of a device, more than any allows it")
        return self._settled
