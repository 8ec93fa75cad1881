"""Decides what a node agent tells the controller: a whole report after a change, and otherwise only a heartbeat."""

from collections.abc import Callable
from dataclasses import replace

from cluster.signals import ChangeSignal
from cluster.state import EndedGroup, GroupUsage, Heartbeat, NodeReport


class Reporter:
    """Numbers a node's reports, and repeats each ended group until the controller has seen it."""

    def __init__(self, snapshot: Callable[[], NodeReport]) -> None:
        """`snapshot` gives the node's present state, without a serial or endings."""
        self._snapshot = snapshot
        self._endings: list[tuple[int, EndedGroup]] = []  # with the serial of the last report that lacked each
        self._serial = 0  # of the latest report
        self._changed_at = 0  # the serial of the last report before the latest change
        self.changes = ChangeSignal()

    def changed(self) -> None:
        """Note a change of anything that a heartbeat does not carry."""
        self._changed_at = self._serial
        self.changes.announce()

    def ended(self, ending: EndedGroup) -> None:
        self._endings.append((self._serial, ending))
        self.changed()

    async def wait(self, seen: int, seconds: float) -> None:
        """Wait for a change since report number `seen`, or for `seconds`."""
        self._endings = [(serial, ending) for serial, ending in self._endings if serial >= seen]
        if self._changed_at < seen:
            await self.changes.next(seconds)

    def report(self) -> NodeReport:
        self._serial += 1
        return replace(self._snapshot(), serial=self._serial, endings=tuple(ending for _, ending in self._endings))

    def news(self, seen: int) -> NodeReport | Heartbeat:
        """Return the least that brings a holder of report number `seen` up to date."""
        report = self.report()
        if self._changed_at >= seen:
            return report
        usage = {group.spec.id: GroupUsage.of(group) for group in report.groups}
        return Heartbeat(
            node=report.node,
            serial=report.serial,
            usage=usage,
            tiers=report.tiers,
            downloads=report.downloads,
            free_memory=report.free_memory,
        )
