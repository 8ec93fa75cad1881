"""The ledger of a node's own memory, for what models offload to it: a GPU's experts, and HiSparse's entries."""

from collections.abc import Iterable, Sequence

from cluster.control.fleet import Fleet
from cluster.control.placement import Placement
from cluster.memory_plan import MemoryPlan
from cluster.state import Group, GroupState, NodeReport, offloadable
from workers.spec import DeviceKind


def offloaded_bytes(fleet: Fleet, groups: Iterable[Group]) -> int:
    return sum(len(group.spec.devices) * _offloaded_by_a_rank(fleet, group) for group in groups)


def holders(fleet: Fleet, node: str) -> set[str]:
    """Return the groups that take some of a node's memory."""
    return {group.spec.id for group in fleet.nodes[node].groups if _taken(fleet, group)}


def is_contested(fleet: Fleet, placement: Placement, plan: MemoryPlan) -> bool:
    """Say whether a replica competes for its node's memory. A CPU's does so even if only other models offload."""
    is_on_a_cpu = placement.slots[0].device.kind is DeviceKind.CPU
    return bool(
        plan.geometry.host_bytes or (is_on_a_cpu and offloaded_bytes(fleet, fleet.nodes[placement.node].groups))
    )


def shortage(fleet: Fleet, placement: Placement, plan: MemoryPlan, with_draining: bool) -> str | None:
    """Say why a block's node could not hold a replica with this plan once the victims have gone, if it could not."""
    device = placement.slots[0].device
    ranks = len(placement.slots)
    if device.host_memory is None or not is_contested(fleet, placement, plan):
        return None
    node = fleet.nodes[placement.node]
    victims = {victim.group for victim in placement.victims}
    staying = [
        group
        for group in node.groups
        if group.spec.id not in victims and (with_draining or group.state is not GroupState.DRAINING)
    ]
    room = _unheld(fleet, node, staying)
    needed = ranks * (plan.geometry.host_bytes + (plan.bytes if device.kind is DeviceKind.CPU else 0))
    if needed <= room or not (plan.geometry.host_bytes or offloaded_bytes(fleet, staying)):
        return None
    models = sorted({group.spec.model for group in staying if _taken(fleet, group)})
    remedies = [f"unload {' or '.join(map(repr, models))}"] * bool(models)
    remedies += ["lower host_cache"] * bool(fleet.host_bytes(node))
    remedies += ["lower cpu_device_memory"] * (device.kind is DeviceKind.CPU)
    remedies += ["lower its num_tokens"] * bool(plan.hisparse)
    return f"it would take {needed:,} bytes of host memory, where its node has {max(0, room):,} left; " + ", or ".join(
        [*remedies, "use a node with more memory"]
    )


def room_of_replicas(fleet: Fleet, replicas: Sequence[Group]) -> int | None:
    """Return what each of a model's replicas may offload in all, or None if its nodes' memory is not known."""
    rooms = []
    for group in replicas:
        if group.spec.devices[0].host_memory is not None:
            node = fleet.nodes[group.spec.node]
            sharers = sum(each.spec.node == node.node for each in replicas)
            rooms.append(offloaded_bytes(fleet, [group]) + max(0, _unheld(fleet, node, node.groups)) // sharers)
    return min(rooms, default=None)


def _unheld(fleet: Fleet, node: NodeReport, groups: Iterable[Group]) -> int:
    return offloadable(node.memory) - fleet.host_bytes(node) - sum(_taken(fleet, group) for group in groups)


def _taken(fleet: Fleet, group: Group) -> int:
    """Count what a group takes of its node's memory. A CPU device is a part of that."""
    devices = group.spec.devices
    on_devices = fleet.bytes_of(group) if devices[0].kind is DeviceKind.CPU else 0
    return len(devices) * (on_devices + _offloaded_by_a_rank(fleet, group))


def _offloaded_by_a_rank(fleet: Fleet, group: Group) -> int:
    """Count the most that a rank may come to hold: by a rebuild under way, or by an elastic cache that grows back."""
    plans = []
    if model := fleet.model_of(group):
        plans = [fleet.plan_of(model), model.rebuilt.memory_plan if model.rebuilt else model.first_plan]
        if transaction := model.open_transaction:
            plans += [transaction.former, transaction.target.memory_plan]
    return max([group.geometry.host_bytes, *(plan.geometry.host_bytes for plan in plans if plan)])
