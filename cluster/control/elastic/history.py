"""One model's demand over the last minutes, gathered from the totals that its engines report."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile

import numpy as np
from numpy.typing import NDArray

from cluster.control.elastic.shifts import latest_shift
from cluster.state import Group
from kvcache.reuse import POOL_SIZES
from workers.status import CacheDemand

HISTORY_SECONDS = 300.0

CHANGE_SECONDS = 200.0
"""A change of load is looked for within this span."""

_OCTAVE = 12
"""So many of the `POOL_SIZES` make a doubling."""

RUNNING_SECONDS = 20.0
RUNNING_MARGIN = 2
"""A model keeps room for its running requests' peak of the whole history, but at most for twice their recent peak."""


@dataclass(frozen=True)
class CacheTraffic:
    """What requests have asked of a model's KV cache, over all its replicas."""

    requests: int
    prompt_tokens: int
    new_pages: NDArray[np.int64]  # by pool
    reusable_tokens: NDArray[np.int64]  # [pool, size]: those that a pool of each of the `POOL_SIZES` would have kept

    @classmethod
    def of(cls, demand: CacheDemand) -> "CacheTraffic":
        reusable = np.zeros((len(demand.pools), len(POOL_SIZES)), np.int64)
        for row, pool in zip(reusable, demand.pools, strict=True):
            row[POOL_SIZES.searchsorted(list(pool.reusable_tokens))] = list(pool.reusable_tokens.values())
        return cls(
            requests=demand.requests,
            prompt_tokens=demand.prompt_tokens,
            new_pages=np.array([pool.new_pages for pool in demand.pools]),
            reusable_tokens=reusable.cumsum(axis=1),
        )

    def __add__(self, other: "CacheTraffic") -> "CacheTraffic":
        return CacheTraffic(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def __sub__(self, other: "CacheTraffic") -> "CacheTraffic":
        return CacheTraffic(**{name: value - getattr(other, name) for name, value in vars(self).items()})


@dataclass(frozen=True)
class Sample:
    """A model's ready replicas at one moment."""

    time: float
    replicas: int
    running: int
    waiting: int
    is_queueing: bool  # requests wait, and no replica could take another
    running_pages: int = 0  # of the replica that needs the most
    queued_pages: int = 0
    totals: CacheTraffic | None = None  # since the history began; None without a KV cache


class DemandHistory:
    """The samples of one model, oldest first. It does not outlive the controller's process."""

    def __init__(self) -> None:
        self.running_pages = 0  # the full pages to keep for running requests
        self.moved_at = 0.0  # when the policy last chose to resize it
        self.gave_at = 0.0  # and when that was for another model
        self._samples: deque[Sample] = deque()
        self._reported: dict[str, CacheDemand] = {}  # by group, as last seen

    @property
    def totals(self) -> CacheTraffic | None:
        return self._samples[-1].totals if self._samples else None

    def sample(self, groups: Sequence[Group], now: float) -> None:
        """Add the present state of the model's ready groups."""
        engines = [group.engine for group in groups if group.engine]
        demands = {group.spec.id: group.engine.demand for group in groups if group.engine and group.engine.demand}
        waiting = sum(engine.waiting for engine in engines)
        are_full = all(each.waiting or each.running >= each.geometry.max_running_requests for each in engines)
        sample = Sample(
            time=now,
            replicas=len(engines),
            running=sum(engine.running for engine in engines),
            waiting=waiting,
            is_queueing=bool(waiting) and are_full,
            totals=self._totals_with(demands),
        )
        if neediest := max(demands.values(), key=lambda each: each.running_pages + each.queued_pages, default=None):
            running_pages = max(demand.running_pages for demand in demands.values())
            sample = replace(sample, running_pages=running_pages, queued_pages=neediest.queued_pages)
        self._reported = demands
        self._samples.append(sample)
        while self._samples[0].time < now - HISTORY_SECONDS:
            self._samples.popleft()
        recent_peak = max(each.running_pages for each in self.last(RUNNING_SECONDS))
        peak = max(each.running_pages for each in self._samples) if recent_peak else 0
        self.running_pages = min(peak, RUNNING_MARGIN * recent_peak)

    def newest(self, count: int) -> list[Sample]:
        """List that many samples, newest first, or none if there are fewer. A busy controller takes them less often."""
        return list(islice(reversed(self._samples), count)) if len(self._samples) >= count else []

    def last(self, seconds: float) -> list[Sample]:
        """List the samples of the last `seconds`, newest first."""
        start = self._samples[-1].time - seconds if self._samples else 0.0
        return list(takewhile(lambda sample: sample.time >= start, reversed(self._samples)))

    def reaches_back(self, seconds: float) -> bool:
        return bool(self._samples) and self._samples[-1].time - self._samples[0].time >= seconds

    def traffic_since(self, start: float) -> tuple[CacheTraffic, float] | None:
        """Return the traffic since the last sample up to `start`, with the seconds that it spans, if any are known."""
        if not self._samples:
            return None
        index = max(0, bisect_right(self._samples, start, key=lambda sample: sample.time) - 1)
        first, last = self._samples[index], self._samples[-1]
        if first is last or not (first.totals and last.totals):
            return None
        return last.totals - first.totals, last.time - first.time

    def changed_at(self) -> float:
        """Return when the load last rose or fell beyond its own noise, or else since when it is known not to have.

        It is measured as the tokens that caches of many sizes would compute. So a new working set counts as a change
        even at the same rate of requests, while a resize does not.
        """
        totals = {sample.time: sample.totals for sample in reversed(self.last(CHANGE_SECONDS)) if sample.totals}
        if not totals:
            return 0.0
        computed = [each.prompt_tokens - each.reusable_tokens[:, ::_OCTAVE].ravel() for each in totals.values()]
        shift = latest_shift(np.diff(computed, axis=0).clip(min=0))
        return list(totals)[shift or 0]

    def _totals_with(self, demands: dict[str, CacheDemand]) -> CacheTraffic | None:
        """Add what the groups have counted since they were last seen. A group's first report is its baseline."""
        totals = self.totals
        for group, demand in demands.items():
            former = self._reported.get(group, demand)
            if totals is None:
                totals = CacheTraffic.of(demand) - CacheTraffic.of(demand)
            elif (demand.requests, demand.prompt_tokens) != (former.requests, former.prompt_tokens):
                totals += CacheTraffic.of(demand) - CacheTraffic.of(former)
        return totals
