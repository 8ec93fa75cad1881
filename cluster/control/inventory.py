"""The nodes' reports, indexed so that the controller's work follows what has changed and not the cluster's size."""

from collections.abc import Callable, Hashable, Iterator, MutableMapping, ValuesView
from typing import Any

from cluster.state import Group, NodeReport


class Inventory(MutableMapping[str, NodeReport]):
    """Each node's report, by the node's id.

    A node *changes* when its devices, its groups, their states, sizes or adapters do. New usage is no change.
    """

    def __init__(self, on_change: Callable[[NodeReport | None, NodeReport | None], None]) -> None:
        """`on_change` is called with a changed node's former report and its new one."""
        self._on_change = on_change
        self._reports: dict[str, NodeReport] = {}
        self._homes: dict[str, dict[str, None]] = {}  # the nodes that have a group of each model, as an ordered set
        self._changed_at: dict[str, int] = {}
        self._memos: dict[str, dict[Hashable, Any]] = {}
        self.version = 0  # rises with each change

    def __getitem__(self, node: str) -> NodeReport:
        return self._reports[node]

    def __setitem__(self, node: str, report: NodeReport) -> None:
        former = self._reports.get(node)
        self._reports[node] = report
        self._memos[node] = {}
        if former is None or _layout(former) != _layout(report):
            self._reindex(node, former, report)

    def __delitem__(self, node: str) -> None:
        self._reindex(node, self._reports.pop(node), None)
        del self._memos[node]
        del self._changed_at[node]

    def __iter__(self) -> Iterator[str]:
        return iter(self._reports)

    def __len__(self) -> int:
        return len(self._reports)

    def values(self) -> ValuesView[NodeReport]:
        return self._reports.values()

    def groups_of(self, model: str) -> list[Group]:
        """List the groups that bear a model's name, whichever configuration they were started with."""
        homes = self._homes.get(model, ())
        return [group for node in homes for group in self._reports[node].groups if group.spec.model == model]

    def changed_since(self, version: int) -> list[NodeReport]:
        return [self._reports[node] for node, changed_at in self._changed_at.items() if changed_at > version]

    def memo(self, node: str) -> dict[Hashable, Any]:
        """Return a place for what has been worked out from a node's report. Its next report empties it."""
        return self._memos[node]

    def forget_memos(self) -> None:
        self._memos = {node: {} for node in self._reports}

    def _reindex(self, node: str, former: NodeReport | None, report: NodeReport | None) -> None:
        before = {group.spec.model for group in former.groups} if former else set()
        after = {group.spec.model for group in report.groups} if report else set()
        for model in before - after:
            del self._homes[model][node]
        for model in after - before:
            self._homes.setdefault(model, {})[node] = None
        self.version += 1
        self._changed_at[node] = self.version
        self._on_change(former, report)


def outline(group: Group) -> tuple[object, ...]:
    """Return all of a group that can change and that a decision depends on, apart from its usage."""
    return group.spec.model, group.spec.id, group.state, group.geometry.pages, group.adapters


def _layout(report: NodeReport) -> tuple[object, ...]:
    return report.devices, report.taken, report.memory, [outline(group) for group in report.groups]
