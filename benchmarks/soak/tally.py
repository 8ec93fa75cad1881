"""What a soak has done and found."""

import threading
import time
from collections import Counter


class Tally:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.problems: list[str] = []
        self._started = time.monotonic()
        self._lock = threading.Lock()

    def count(self, what: str, amount: int = 1) -> None:
        with self._lock:
            self.counts[what] += amount

    def log(self, line: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        print(f"{minutes:2}:{seconds:02} {line}", flush=True)

    def problem(self, kind: str, detail: object) -> None:
        self.problems.append(f"{kind}: {detail}")
        self.log(f"PROBLEM {self.problems[-1]}")

    def summary(self) -> str:
        lines = [f"{count:12,} {what}" for what, count in sorted(self.counts.items())]
        return "\n".join([*lines, f"{len(self.problems):12,} problems", *self.problems])
