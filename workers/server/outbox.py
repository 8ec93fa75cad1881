"""Batches tokens on their way out of an engine, so that streaming stays cheap.

Each streamed chunk costs the deployment, the gateway and the client some CPU, which on a small machine is taken from
the engine. So a request's first and last tokens leave at once, and the rest at a pace that slows as streams are added.
"""

from itertools import islice
from math import ceil

from workers.messages import RequestOutput

MIN_INTERVAL = 0.04
MAX_INTERVAL = 0.4

STEP_MARGIN = 1.25
"""The next step is expected to take at most this many times as long as the last."""

BURST = 32
"""Short steps let out this many held chunks each. To send hundreds at once would keep the GIL for a whole step."""


class Outbox:
    """Holds outputs back so that all streams together send about `chunks_per_second` chunks."""

    def __init__(self, chunks_per_second: float) -> None:
        self._chunks_per_second = chunks_per_second
        self._held: dict[str, RequestOutput] = {}
        self._begun: set[str] = set()
        self._due = 0  # how many of the oldest held outputs should leave
        self._emptied_at = self._stepped_at = 0.0

    def pass_on(self, outputs: list[RequestOutput], now: float) -> list[RequestOutput]:
        """Take a step's outputs, and return those that should leave now."""
        if not self._begun:
            self._emptied_at = self._stepped_at = now
        step_seconds = now - self._stepped_at
        self._stepped_at = now
        leaving = []
        for output in outputs:
            output.merge_into(self._held)
            if output.finish:
                self._begun.discard(output.request_id)
            elif output.request_id in self._begun:
                continue
            else:
                self._begun.add(output.request_id)
            leaving.append(self._held.pop(output.request_id))
        interval = min(max(len(self._begun) / self._chunks_per_second, MIN_INTERVAL), MAX_INTERVAL)
        if now + STEP_MARGIN * step_seconds > self._emptied_at + interval:  # The next step could end too late.
            self._due = len(self._held)
            self._emptied_at = now
        if self._due:
            burst = min(self._due, max(BURST, ceil(len(self._begun) * STEP_MARGIN * step_seconds / interval)))
            leaving += map(self._held.pop, list(islice(self._held, burst)))
            self._due -= burst
        return leaving

    def forget(self, request_id: str) -> None:
        self._held.pop(request_id, None)
        self._begun.discard(request_id)
