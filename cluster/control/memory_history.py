"""Remembers how each device's bytes were divided between models, for the dashboard."""

from collections import Counter, deque
from typing import Any

from cluster.control.fleet import Fleet
from cluster.control.reports import device_id

KEPT_SECONDS = 900.0
KEPT_CHANGES = 60
"""For each device."""


class MemoryHistory:
    """Holds only the changes. It starts afresh with each controller."""

    def __init__(self) -> None:
        self._changes: dict[str, deque[tuple[float, dict[str, int]]]] = {}  # by device
        self._noted_at: tuple[int, int] | None = None  # the fleet's `capacity` and `nodes.version`

    def note(self, fleet: Fleet, now: float) -> None:
        if self._noted_at == (state := (fleet.capacity, fleet.nodes.version)):
            return
        self._noted_at = state
        former, self._changes = self._changes, {}
        for node in fleet.nodes.values():
            shares = {device.name: Counter[str]() for device in node.devices}
            for group in node.groups:
                for device in group.spec.devices:
                    shares[device.name][group.spec.model] += fleet.bytes_of(group)
            for device in node.devices:
                name = device_id(node.node, device)
                changes = self._changes[name] = former.get(name) or deque(maxlen=KEPT_CHANGES)
                if not changes or changes[-1][1] != shares[device.name]:
                    changes.append((now, dict(shares[device.name])))

    def report(self, now: float) -> dict[str, list[dict[str, Any]]]:
        """List each device's changes, oldest first. The first may be older than `KEPT_SECONDS`, and held until then."""
        for changes in self._changes.values():
            while len(changes) > 1 and changes[1][0] < now - KEPT_SECONDS:
                changes.popleft()
        return {
            name: [{"time": time, "bytes": shares} for time, shares in changes]
            for name, changes in self._changes.items()
        }
