"""Describes who is on each device, in the form that `placement` reads. A node is described once for each report."""

from collections.abc import Collection, Iterator, Sequence
from enum import Enum, auto
from itertools import groupby
from math import inf

from cluster.control.elastic import rooms
from cluster.control.fleet import Fleet
from cluster.control.placement import Resident, Row, Slot
from cluster.state import Device, Group, GroupState, NodeReport
from workers.spec import DeviceKind


class Displace(Enum):
    """Whose room a new group may take. Each includes those before it, and none evicts a pinned group."""

    NOBODY = auto()
    LEAVING = auto()  # draining groups count as gone
    SHRINKING = auto()  # elastic caches count at their least size
    READY = auto()
    ANY = auto()  # even a group that is still loading, which can only be waited for

    @property
    def shrinks(self) -> bool:
        return self.value >= Displace.SHRINKING.value


def rows_of(
    fleet: Fleet, node: NodeReport, kind: DeviceKind, displace: Displace, unusable: Collection[Device]
) -> list[Row]:
    """Return a node's rows of devices of one kind, without the `unusable` devices."""
    memo = fleet.nodes.memo(node.node)
    key = kind, displace
    if key not in memo:
        memo[key] = _describe(fleet, node, kind, displace)
    rows: list[Row] = memo[key]
    if not unusable:
        return rows
    return [
        Row(row.node, list(slots))
        for row in rows
        for is_unusable, slots in groupby(row.slots, lambda slot: slot.device in unusable)
        if not is_unusable
    ]


def _describe(fleet: Fleet, node: NodeReport, kind: DeviceKind, displace: Displace) -> list[Row]:
    residents: dict[int, tuple[Resident, ...]] = {}  # by the device's index
    for group in node.groups:
        if group.spec.devices[0].kind is kind and (
            displace is Displace.NOBODY or group.state is not GroupState.DRAINING
        ):
            resident = _resident(fleet, group, displace)
            for device in group.spec.devices:
                residents[device.index] = (*residents.get(device.index, ()), resident)
    rows = []
    for devices in _identical_runs(node.devices, kind):
        set_aside = fleet.set_aside(node, devices[0])
        rows.append(Row(node.node, [Slot(device, residents.get(device.index, ()), set_aside) for device in devices]))
    return rows


def _resident(fleet: Fleet, group: Group, displace: Displace) -> Resident:
    spec = group.spec
    owner = fleet.models.get(spec.model)
    pinned = owner is not None and owner.config.pinned and group.state is not GroupState.DRAINING
    if owner and pinned and owner.scaling.extra:  # Only as many replicas as are configured are pinned: the oldest.
        replicas = fleet.groups(owner, GroupState.LOADING, GroupState.READY)
        oldest = sorted(replicas, key=lambda each: (each.loaded_at or inf, each.spec.id))[: owner.config.replicas]
        pinned = any(each.spec.id == spec.id for each in oldest)
    may_go = displace is Displace.ANY or (displace is Displace.READY and group.state is GroupState.READY)
    return Resident(
        group=spec.id,
        model=spec.model,
        tp_size=len(spec.devices),
        bytes=rooms.least_bytes(fleet, group) if displace.shrinks else fleet.bytes_of(group),
        pinned=pinned,
        evictable=may_go and not pinned,
        last_used=inf if group.in_flight or group.state is GroupState.LOADING else group.last_used,
        loaded_at=group.loaded_at,
    )


def _identical_runs(devices: Sequence[Device], kind: DeviceKind) -> Iterator[list[Device]]:
    """Yield the runs of consecutive, identical devices of one kind, without those that have a fault."""
    runs = groupby(devices, lambda device: (device.kind, device.fault, device.product, device.memory))
    for (run_kind, fault, _, _), run in runs:
        if run_kind is kind and not fault:
            yield list(run)
