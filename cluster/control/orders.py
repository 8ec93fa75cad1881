"""The orders that the controller gives a node. The ledger counts each from the moment when it is given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cluster.adapter_state import AdapterLoad, OrderNumber
from cluster.control.placement import Resident
from cluster.state import Group, GroupSpec, GroupState, Leave, NodeReport


@dataclass(frozen=True, eq=False)
class StartOrder:
    spec: GroupSpec
    victims: tuple[Resident, ...]
    why: str  # that block was chosen


@dataclass(frozen=True, eq=False)
class StopOrder:
    spec: GroupSpec
    leave: Leave


@dataclass(frozen=True, eq=False)
class AdapterOrder:
    spec: GroupSpec
    load: AdapterLoad
    number: OrderNumber


NodeOrder = StartOrder | StopOrder | AdapterOrder


def as_ordered(report: NodeReport, orders: Sequence[NodeOrder]) -> NodeReport:
    """Return the report as it will be once the node has taken the orders.

    A start's victims are left as they are, since they stay if the node cannot claim the devices.
    """
    if not orders:
        return report
    groups = {group.spec.id: group for group in report.groups}
    for order in orders:
        if isinstance(order, StartOrder):
            groups.setdefault(order.spec.id, Group.starting(order.spec))
        elif group := groups.get(order.spec.id):
            if isinstance(order, StopOrder):
                groups[order.spec.id] = replace(group, state=GroupState.DRAINING)
            else:
                groups[order.spec.id] = replace(group, adapters=group.adapters.given(order.load))
    return replace(report, groups=tuple(groups.values()))
