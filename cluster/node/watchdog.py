"""Tells a hung group from a slow one."""

from collections.abc import Sequence

from workers.status import RankStatus


class Watchdog:
    """Counts checks rather than seconds, so that a pause of the whole machine is held against nobody."""

    def __init__(self) -> None:
        self._progress = 0
        self._strikes = 0

    def verdict(self, statuses: Sequence[RankStatus | None], patience: int) -> str | None:
        """Say why the group must go, or return None. A status is None where the rank did not answer in time."""
        for rank, status in enumerate(statuses):
            if status and status.error:
                return f"rank {rank} failed: {status.error}"
        if None in statuses:
            suspicion = f"rank {statuses.index(None)} stopped answering"
        else:
            progress = sum(status.progress for status in statuses if status)
            stuck = statuses[0] and statuses[0].busy and progress == self._progress
            suspicion = "it had requests but made no progress" if stuck else ""
            self._progress = progress
        self._strikes = self._strikes + 1 if suspicion else 0
        return suspicion if self._strikes >= patience else None
