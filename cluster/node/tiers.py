"""A node's host tiers. Each serves one group at a time, and waits here for that model's next one.

They are files in memory without a name, so they end with the node agent however it ends.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from cluster.state import GroupSpec, Tier
from kvcache.host_tier import HEADER, TierUsage


@dataclass
class _File:
    descriptor: int
    fingerprint: str
    group: str | None


class Tiers:
    def __init__(self) -> None:
        self._files: list[_File] = []
        self._wanted: Mapping[str, int] = {}

    def keep(self, wanted: Mapping[str, int]) -> None:
        """Keep at most that many tiers for each model fingerprint. One in use is closed after its group ends."""
        self._wanted = wanted
        for file in [file for file in reversed(self._files) if file.group is None]:
            if len(self._of(file.fingerprint)) > wanted.get(file.fingerprint, 0):
                self._close(file)

    def take(self, spec: GroupSpec) -> Path | None:
        """Give a group a tier and return its path, or None while all that the model may have are in use."""
        own = self._of(spec.fingerprint)
        if file := next((file for file in own if file.group is None), None):
            file.group = spec.id
        elif len(own) < self._wanted.get(spec.fingerprint, 1):
            if not hasattr(os, "memfd_create"):
                raise ValueError("host_cache needs Linux; remove it")
            file = _File(os.memfd_create("muntin-host-tier"), spec.fingerprint, spec.id)
            os.ftruncate(file.descriptor, spec.host_cache)
            self._files.append(file)
        return Path(f"/proc/{os.getpid()}/fd/{file.descriptor}") if file else None

    def give_back(self, group: str, reusable: bool) -> None:
        for file in [file for file in self._files if file.group == group]:
            file.group = None
            if not reusable:
                self._close(file)
        self.keep(self._wanted)

    def report(self) -> tuple[Tier, ...]:
        return tuple(
            Tier(file.fingerprint, file.group, TierUsage.read(os.pread(file.descriptor, HEADER.itemsize, 0)))
            for file in self._files
        )

    def _of(self, fingerprint: str) -> list[_File]:
        return [file for file in self._files if file.fingerprint == fingerprint]

    def _close(self, file: _File) -> None:
        self._files.remove(file)
        os.close(file.descriptor)
