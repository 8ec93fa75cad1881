"""Decides how bytes move between the KV caches on a device, as a pure function of their demand and the time.

Requests that wait for pages come first, up to an even share of the device. Other bytes go where they would have saved
the most prompt tokens, but only on evidence that noise would rarely give.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import sqrt

import numpy as np
from numpy.typing import NDArray

from cluster.control.elastic.curve import HEADROOM, Curve
from cluster.control.elastic.history import HISTORY_SECONDS, DemandHistory
from cluster.control.elastic.sizes import ElasticSizes
from cluster.memory_plan import MemoryPlan
from cluster.state import NodeDevice
from kvcache.layout import FULL_POOL

WINDOW_SECONDS = (10.0, 20.0, 40.0, 80.0, 160.0, HISTORY_SECONDS)
"""The spans over which a move is judged. A short one shows a sudden change, and a long one a slight difference."""

HYSTERESIS = 1.25
"""A move must gain this many times the tokens that it loses."""

DEVIATIONS = 3.0
COSTLESS_DEVIATIONS = 1.0
"""It must do so by this many standard deviations of the requests' counts, or by fewer if the bytes lay unused."""

LEAST_GAIN = 0.02
"""The smallest gain worth a move, as a share of the model's prompt tokens."""

QUEUE_SECONDS = 3.0
QUEUE_MARGIN = 1.25
"""Once requests have waited this long for pages, their model asks for this many times the pages that it needs."""

CUT_SECONDS = 60.0
"""The span of traffic that decides who gives up bytes, when somebody has to."""

_PRICES = np.concatenate([[0], np.geomspace(1e-9, 1e3, 100)])
"""Tokens for a byte."""


@dataclass(frozen=True, eq=False)
class ElasticCache:
    """One model as the policy sees it. All its replicas have one size."""

    model: str
    devices: frozenset[NodeDevice]
    sizes: ElasticSizes
    most_bytes: int  # by its `memory_ratio`
    history: DemandHistory
    resized_at: float  # or loaded
    _curves: dict[float, Curve] = field(default_factory=dict, init=False)

    @property
    def spare_bytes(self) -> int:
        return max(0, self.sizes.plan.bytes - self.sizes.least.bytes)

    def curve(self, start: float) -> Curve:
        if start not in self._curves:
            self._curves[start] = Curve(self.sizes, self.history, start)
        return self._curves[start]


@dataclass(frozen=True)
class Resize:
    cache: ElasticCache
    plan: MemoryPlan
    reason: str  # with its figures, for the event


@dataclass(frozen=True)
class Move:
    """Resizes to carry out in order, of which all but the last shrink."""

    resizes: Sequence[Resize]
    gathered: Mapping[NodeDevice, int]  # the bytes that the ledger reserves meanwhile
    is_urgent: bool = False  # it may wait for a donor's running requests to end


def propose(
    cache: ElasticCache, neighbours: Sequence[ElasticCache], free: Mapping[NodeDevice, int], now: float
) -> Move | None:
    """Return a move that gives `cache` more bytes, or a better split between its pools, if one is due.

    `neighbours` are the other elastic caches on its devices, and `free` is what nobody holds of each. Only traffic
    since their last resize counts, so that the demand which a move has answered cannot undo it.
    """
    settled_for = now - max(each.resized_at for each in (cache, *neighbours))
    if settled_for >= QUEUE_SECONDS and (move := _for_queue(cache, neighbours, free, now)):
        return move
    for seconds in WINDOW_SECONDS:
        if seconds <= settled_for and (move := _for_reuse(cache, neighbours, free, seconds, now)):
            return move
    return None


def make_room(donors: Sequence[ElasticCache], shortage: Mapping[NodeDevice, int], why: str, now: float) -> list[Resize]:
    """Free the `shortage` of each device where that loses the fewest tokens, or as much of it as can be freed."""
    market = _Market(donors, {device: -lacking for device, lacking in shortage.items()}, start=now - CUT_SECONDS)
    return market.resizes(growth=0, why=why, seconds=CUT_SECONDS)


def _for_reuse(
    cache: ElasticCache, neighbours: Sequence[ElasticCache], free: Mapping[NodeDevice, int], seconds: float, now: float
) -> Move | None:
    curve = cache.curve(now - seconds)
    request_tokens = curve.prompt_tokens / max(1, curve.requests)
    least_gain = max(LEAST_GAIN * curve.prompt_tokens, COSTLESS_DEVIATIONS**2 * request_tokens)
    if not curve.requests or curve.most_gain <= least_gain:
        return None
    market = _Market(neighbours, free, start=now - seconds)
    most = min(market.most, max(0, cache.most_bytes - cache.sizes.plan.bytes))
    losses = market.loss(curve.growth)
    benefits = np.where(curve.growth <= most, curve.gains - HYSTERESIS * losses, -np.inf)
    best = int(benefits.argmax())
    if benefits[best] <= least_gain:
        return None
    growth, gain = int(curve.growth[best]), float(curve.gains[best])
    is_costless = growth <= _Market(neighbours, free, start=now - HISTORY_SECONDS).costless
    deviation = sqrt(request_tokens * gain + market.variance(growth))
    if benefits[best] < (COSTLESS_DEVIATIONS if is_costless else DEVIATIONS) * deviation:
        return None
    # Demand that has grown may grow on, so the cache also gets half of whatever else nobody would miss.
    headroom = (HEADROOM - 1) * (cache.sizes.plan.resizable_bytes + growth)
    growth = min(most, growth + min(headroom, max(0, market.costless - growth) // 2))
    reason = (
        f"in the last {seconds:g} s that would have saved about {gain:,.0f} more "
        f"of its {curve.prompt_tokens:,} prompt tokens"
    )
    return _move(Resize(cache, curve.plan(growth), reason), market, seconds)


def _for_queue(
    cache: ElasticCache, neighbours: Sequence[ElasticCache], free: Mapping[NodeDevice, int], now: float
) -> Move | None:
    """Give a model the pages that its requests wait for. Beyond an even share, it gets only what nobody would miss."""
    samples = cache.history.last(QUEUE_SECONDS)
    if len(samples) < 2 or not all(sample.queued_pages for sample in samples):
        return None
    sizes = cache.sizes
    needed = min(sample.running_pages + sample.queued_pages for sample in samples)
    wanted = sizes.present.copy()
    wanted[:, FULL_POOL] = max(sizes.plan.geometry.full_pages, QUEUE_MARGIN * needed)
    path = sizes.allowed(np.concatenate([sizes.present, wanted]))
    share = _even_share(cache, neighbours, free)
    below_share = _idlest(sizes).least.bytes + share - sizes.plan.bytes
    donors = [_yielding(each, share) for each in neighbours] if below_share > 0 else neighbours
    market = _Market(donors, free, start=now - CUT_SECONDS)
    costless = _Market(neighbours, free, start=now - CUT_SECONDS).costless
    growth = max(min(below_share, market.most), costless)
    plan = sizes.within(min(sizes.plan.bytes + growth, cache.most_bytes), path)
    if plan.geometry.full_pages < sizes.plan.geometry.full_pages * (1 + (QUEUE_MARGIN - 1) / 2):
        return None
    tokens = needed * plan.geometry.page_size
    reason = f"{samples[0].waiting:,} requests wait for pages, and with the running ones need {tokens:,} tokens"
    return replace(_move(Resize(cache, plan, reason), market, CUT_SECONDS), is_urgent=True)


def _even_share(cache: ElasticCache, neighbours: Sequence[ElasticCache], free: Mapping[NodeDevice, int]) -> int:
    """Return what each cache would have beyond its least size, if all shared the tightest device evenly."""
    shares = []
    for device, free_bytes in free.items():
        here = [each.sizes for each in (cache, *neighbours) if device in each.devices]
        spare = free_bytes + sum(sizes.plan.bytes - _idlest(sizes).least.bytes for sizes in here)
        shares.append(spare // len(here))
    return min(shares)


def _idlest(sizes: ElasticSizes) -> ElasticSizes:
    return replace(sizes, running_pages=0)


def _yielding(donor: ElasticCache, share: int) -> ElasticCache:
    """Let a donor with a backlog of its own go down to an even share. Otherwise a flood would keep what it took."""
    if not any(sample.waiting for sample in donor.history.last(0)):
        return donor
    idlest = _idlest(donor.sizes)
    even_pages = idlest.within(idlest.least.bytes + share).geometry.full_pages
    return replace(donor, sizes=replace(donor.sizes, running_pages=min(donor.sizes.running_pages, even_pages)))


def _move(growing: Resize, market: "_Market", seconds: float) -> Move:
    growth = growing.plan.bytes - growing.cache.sizes.plan.bytes
    shrinks = market.resizes(growth, why=f"for {growing.cache.model!r}", seconds=seconds)
    return Move(resizes=[*shrinks, growing], gathered=dict.fromkeys(growing.cache.devices, max(0, growth)))


class _Market:
    """Finds bytes on all of one model's devices: first the free ones, and then those that donors would miss least."""

    def __init__(self, donors: Sequence[ElasticCache], free: Mapping[NodeDevice, int], start: float) -> None:
        self._curves = {donor: donor.curve(start) for donor in donors}
        self._free = free

    @property
    def most(self) -> int:
        return self._on_every_device(row=-1)

    @property
    def costless(self) -> int:
        """The bytes that can be had without losing a token."""
        return self._on_every_device(row=1)

    def loss(self, growth: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the tokens that the donors would have lost, for each of many sizes of growth."""
        return sum((self._curves[donor].loss(cut) for donor, cut in self._cuts(growth).items()), np.zeros(len(growth)))

    def variance(self, growth: int) -> float:
        """Return the variance of that loss, if requests come at random."""
        curves = ((self._curves[donor], cut) for donor, cut in self._cuts(np.array([growth])).items())
        return sum(float(curve.loss(cut)[0]) * curve.prompt_tokens / max(1, curve.requests) for curve, cut in curves)

    def resizes(self, growth: int, why: str, seconds: float) -> list[Resize]:
        resizes = []
        for donor, (cut,) in self._cuts(np.array([growth])).items():
            curve = self._curves[donor]
            if cut > 0:
                cost = f"about {curve.loss(cut):,.0f} of its {curve.prompt_tokens:,} prompt tokens"
                reason = f"to make room {why}; in the last {seconds:g} s that would have cost it {cost}"
                resizes.append(Resize(donor, curve.plan(-cut), reason))
        return resizes

    @cached_property
    def _offers(self) -> dict[ElasticCache, NDArray[np.int64]]:
        """The bytes that each donor gives up: none, then those that are worth less than each price, and then all."""
        offers = {}
        for donor, curve in self._curves.items():
            cuts = (-curve.growth).clip(min=0)  # The largest comes first, and so wins a tie.
            chosen = (_PRICES[:, None] * cuts - curve.loss(cuts)).argmax(axis=1)
            offers[donor] = np.concatenate([[0], cuts[chosen], cuts[:1]])
        return offers

    def _on_every_device(self, row: int) -> int:
        return min(
            free + sum(int(offer[row]) for donor, offer in self._offers.items() if device in donor.devices)
            for device, free in self._free.items()
        )

    def _cuts(self, growth: NDArray[np.int64]) -> dict[ElasticCache, NDArray[np.float64]]:
        """Divide each device's shortage at the lowest price that covers it. A donor on several gives the most asked."""
        cuts = {donor: np.zeros(len(growth)) for donor in self._curves}
        for device, free in self._free.items():
            here = {donor: offer for donor, offer in self._offers.items() if device in donor.devices}
            for donor, offer in here.items():
                cut = np.ceil(np.interp(growth - free, np.sum(list(here.values()), axis=0), offer))
                cuts[donor] = np.maximum(cuts[donor], cut)
        return cuts
