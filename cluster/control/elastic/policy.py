"""Decides how bytes move between the KV caches on a device, as a pure function of their demand and the time.

Requests that wait for pages come first, up to an even share of the device. Other bytes go where they would have saved
the most prompt tokens. The policy follows a change of load quickly, and under a steady one it asks for strong evidence.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import sqrt

import numpy as np

from cluster.control.elastic import expert_slots
from cluster.control.elastic.curve import HEADROOM
from cluster.control.elastic.history import HISTORY_SECONDS
from cluster.control.elastic.market import Market
from cluster.control.elastic.moves import ElasticCache, Move, Resize, Urgency
from cluster.control.elastic.sizes import ElasticSizes
from cluster.state import NodeDevice
from kvcache.layout import FULL_POOL

WINDOW_SECONDS = (20.0, 40.0, 80.0, HISTORY_SECONDS)
"""The spans over which a move is judged. A short one shows a sudden change, and a long one a slight difference."""

HYSTERESIS = 1.5
LEAST_GAIN = 0.01
"""A move must gain this many times the tokens that it loses, and also this share of the model's prompt tokens."""

WEAK_EVIDENCE = 0.5
STRONG_EVIDENCE = 3.0
"""In standard deviations of that benefit, if requests come at random."""

CHANGING_SECONDS = 60.0
SETTLING_SECONDS = 140.0
"""After a change of load, a move needs weak evidence for the first span, and ever more until the second has passed."""

STEADY_MOVE_SECONDS = 300.0
"""After that the device's load is steady, and its moves are at least this far apart."""

CLEAR_GAIN = 3
"""A model that has just given bytes gets them back on weak evidence only if it gains this many times the loss."""

PAGE_WAIT_SECONDS = 3.0
PAGE_WAIT_SAMPLES = 2
QUEUE_MARGIN = 1.25
"""Once requests have waited for pages in so many samples, and this long since the last resize, their model asks for
this many times the pages that it needs."""

CUT_SECONDS = 60.0
"""The span of traffic that decides who gives up bytes, when somebody has to."""

FreeBytes = Mapping[NodeDevice, int]


def propose(cache: ElasticCache, neighbours: Sequence[ElasticCache], free: FreeBytes, now: float) -> Move | None:
    """Return a move that gives `cache` more bytes, or a better split between its pools, if one is due.

    `neighbours` are the other elastic caches on its devices, and `free` is what nobody holds of each. Only traffic
    since their last resize counts, so that the demand which a move has answered cannot undo it.
    """
    settled_for = now - max(each.resized_at for each in (cache, *neighbours))
    if any(each.longest_pages > each.sizes.running_pages for each in neighbours):
        share = _even_share(cache, neighbours, free)
        neighbours = [_with_room_to_finish(each, share) for each in neighbours]
    if settled_for >= PAGE_WAIT_SECONDS and (move := _for_queue(cache, neighbours, free, now)):
        return move
    for seconds in WINDOW_SECONDS:
        if seconds <= settled_for and (move := _for_reuse(cache, neighbours, free, seconds, now)):
            return move
    return expert_slots.take_back(cache, free, CUT_SECONDS, now) if settled_for >= CUT_SECONDS else None


def make_room(donors: Sequence[ElasticCache], shortage: Mapping[NodeDevice, int], why: str, now: float) -> list[Resize]:
    """Free the `shortage` of each device where that loses the fewest tokens, or as much of it as can be freed."""
    market = Market(donors, {device: -lacking for device, lacking in shortage.items()}, CUT_SECONDS, now)
    return market.shrinks(growth=0, why=why)


def _for_reuse(
    cache: ElasticCache, neighbours: Sequence[ElasticCache], free: FreeBytes, seconds: float, now: float
) -> Move | None:
    """Find the size that would have done best over the last `seconds`, and move there if the evidence suffices."""
    curve = cache.curve(now - seconds)
    least_gain = max(LEAST_GAIN * curve.prompt_tokens, WEAK_EVIDENCE**2 * curve.request_tokens)
    if not (curve.requests and curve.prompt_tokens) or curve.most_gain <= least_gain:
        return None
    unchanged_for = now - max(each.changed_at for each in (cache, *neighbours))
    is_steady = unchanged_for >= SETTLING_SECONDS
    if is_steady and now < max(each.history.moved_at for each in (cache, *neighbours)) + STEADY_MOVE_SECONDS:
        return None

    market = Market(neighbours, free, seconds, now)
    most = min(market.most, max(0, cache.most_bytes - cache.sizes.plan.bytes))
    losses = market.loss(curve.growth)
    benefits = np.where(curve.growth <= most, curve.gains - HYSTERESIS * losses, -np.inf)
    best = int(benefits.argmax())
    if benefits[best] <= least_gain:
        return None
    growth, gain = int(curve.growth[best]), float(curve.gains[best])
    if is_steady:  # Weak evidence does only for bytes that have long lain unused.
        is_unused = growth <= Market(neighbours, free, HISTORY_SECONDS, now).costless
        evidence = WEAK_EVIDENCE if is_unused else STRONG_EVIDENCE
    elif now < cache.history.gave_at + SETTLING_SECONDS and gain < CLEAR_GAIN * losses[best]:
        evidence = STRONG_EVIDENCE
    else:
        evidence = np.interp(unchanged_for, (CHANGING_SECONDS, SETTLING_SECONDS), (WEAK_EVIDENCE, STRONG_EVIDENCE))
    if benefits[best] < evidence * sqrt(curve.request_tokens * gain + market.variance(growth)):
        return None

    # Demand that has grown may grow on, so the cache also gets up to half of whatever else nobody would miss.
    headroom = int((HEADROOM - 1) * (cache.sizes.plan.resizable_bytes + growth))
    growth = min(most, growth + min(headroom, max(0, market.costless - growth) // 2))
    saving = f"about {min(gain, curve.prompt_tokens):,.0f} more of its {curve.prompt_tokens:,} prompt tokens"
    return _move(Resize(cache, curve.plan(growth), f"in the last {seconds:g} s that would have saved {saving}"), market)


def _for_queue(cache: ElasticCache, neighbours: Sequence[ElasticCache], free: FreeBytes, now: float) -> Move | None:
    """Give a model the pages that its requests wait for.

    Beyond an even share, it gets only what nobody would miss, and then some of its own expert slots.
    """
    samples = cache.history.newest(PAGE_WAIT_SAMPLES)
    if not samples or not all(sample.queued_pages for sample in samples):
        return None
    sizes = cache.sizes
    needed = min(sample.running_pages + sample.queued_pages for sample in samples)
    wanted = sizes.present.copy()
    wanted[:, FULL_POOL] = max(sizes.plan.geometry.full_pages, QUEUE_MARGIN * needed)
    path = sizes.allowed(np.concatenate([sizes.present, wanted]))
    share = _even_share(cache, neighbours, free)
    below_share = _without_requests(sizes).least.bytes + share - sizes.plan.bytes
    donors = [_capped_if_flooded(each, share) for each in neighbours] if below_share > 0 else neighbours
    market = Market(donors, free, CUT_SECONDS, now)
    costless = Market(neighbours, free, CUT_SECONDS, now).costless
    growth = max(min(below_share, market.most), costless)
    budget = min(sizes.plan.bytes + growth, cache.most_bytes)
    plan = sizes.within(budget + expert_slots.lendable_bytes(cache), path)
    plan = expert_slots.after_lending(plan, lent=min(plan.bytes - budget, expert_slots.lendable_bytes(cache)))
    if plan.geometry.full_pages < sizes.plan.geometry.full_pages * (1 + (QUEUE_MARGIN - 1) / 2):
        return None
    tokens = needed * plan.geometry.page_size
    reason = f"{samples[0].waiting:,} requests wait for pages, and with the running ones need {tokens:,} tokens"
    return replace(_move(Resize(cache, plan, reason), market), urgency=Urgency.QUEUE)


def _even_share(cache: ElasticCache, neighbours: Sequence[ElasticCache], free: FreeBytes) -> int:
    """Return what each cache would have beyond its least size, if all shared the tightest device evenly."""
    shares = []
    for device, free_bytes in free.items():
        here = [each.sizes for each in (cache, *neighbours) if device in each.devices]
        spare = free_bytes + sum(sizes.plan.bytes - _without_requests(sizes).least.bytes for sizes in here)
        shares.append(spare // len(here))
    return min(shares)


def _without_requests(sizes: ElasticSizes) -> ElasticSizes:
    return replace(sizes, running_pages=0)


def _pages_at(cache: ElasticCache, share: int) -> int:
    """Return the full pages that a cache would keep at an even share."""
    sizes = _without_requests(cache.sizes)
    return sizes.within(sizes.least.bytes + share).geometry.full_pages


def _with_room_to_finish(donor: ElasticCache, share: int) -> ElasticCache:
    """Within an even share, keep the room that a donor's running requests would need for their longest replies."""
    pages = max(donor.sizes.running_pages, min(donor.longest_pages, _pages_at(donor, share)))
    return replace(donor, sizes=replace(donor.sizes, running_pages=pages))


def _capped_if_flooded(donor: ElasticCache, share: int) -> ElasticCache:
    """Let a donor that is flooded itself go down to an even share. Otherwise the first flood would keep all it took."""
    samples = donor.history.newest(PAGE_WAIT_SAMPLES)
    if not samples or not all(sample.waiting > sample.running for sample in samples):
        return donor
    pages = min(donor.sizes.running_pages, _pages_at(donor, share))
    return replace(donor, sizes=replace(donor.sizes, running_pages=pages))


def _move(growing: Resize, market: Market) -> Move:
    growth = growing.plan.bytes - growing.cache.sizes.plan.bytes
    shrinks = market.shrinks(growth, why=f"for {growing.cache.model!r}")
    return Move(resizes=[*shrinks, growing], reserved=dict.fromkeys(growing.cache.devices, max(0, growth)))
