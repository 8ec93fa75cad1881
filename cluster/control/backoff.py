"""Says when a model or an adapter that has failed may be tried again."""

import math
from dataclasses import dataclass

FIRST_BACKOFF = 2.0
LONGEST_BACKOFF = 60.0

STEADY_SECONDS = 30.0
"""A group that was ready for this long before it crashed is not part of a crash loop."""


def backoff_after(failures: int) -> float:
    """Return the seconds to wait after that many failures in a row."""
    return min(FIRST_BACKOFF * 2.0 ** min(failures - 1, 10), LONGEST_BACKOFF) if failures else 0.0


@dataclass(frozen=True)
class LoadFailure:
    """Why a model could not be loaded, and when that may be tried again."""

    cause: str
    retry_at: float
    streak: int  # failures in a row; 0 where there was merely no room, which costs nothing to check again
    permanent: bool = False  # it lasts until someone mends the files or the configuration

    def retry_after(self, now: float) -> int | None:
        """Return the seconds that a client should wait before it asks again, or None if that would be in vain."""
        return None if self.permanent else max(2, math.ceil(self.retry_at - now))


@dataclass(frozen=True)
class CrashStreak:
    """How often in a row a model's groups have crashed soon after they became ready."""

    count: int = 0
    last_at: float = 0.0
    groups: frozenset[str] = frozenset()  # the other replicas at that time, whose crashes belong to the same round

    @property
    def restart_at(self) -> float:
        """When the next group may start. A first crash is made good at once."""
        return self.last_at + backoff_after(self.count - 1) if self.count > 1 else 0.0

    def after_crash(self, group: str, lifetime: float, others: frozenset[str], now: float) -> "CrashStreak":
        """Return the streak once `group` has crashed, having been ready for `lifetime` seconds."""
        if lifetime >= STEADY_SECONDS:
            return CrashStreak(count=1, last_at=now, groups=others)
        if group in self.groups:
            return self
        return CrashStreak(count=self.count + 1, last_at=now, groups=others)
