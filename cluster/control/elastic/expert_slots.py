"""Trades between a model's own expert slots and its KV cache, if nobody has set `moe_cache_size`.

Every decoded token gains from slots, so they are lent only to requests that wait for pages, and come back afterwards.
"""

from collections.abc import Mapping
from dataclasses import replace

from cluster.control.elastic.market import Market
from cluster.control.elastic.moves import ElasticCache, Move, Resize
from cluster.memory_plan import MemoryPlan
from cluster.state import NodeDevice
from kvcache.expert_slots import ExpertSlots

KEPT_SHARE = 0.5
"""A model keeps at least this share of the slots that it was loaded with."""

LEAST_RETURN = 0.02
"""Slots come back once they would grow by this share, or to their first number."""


def lendable_bytes(cache: ElasticCache) -> int:
    if not (slots := _elastic_slots(cache)):
        return 0
    kept = max(slots.least, int(KEPT_SHARE * cache.first_geometry.expert_slots))
    return max(0, slots.bytes - replace(slots, count=kept).bytes)


def after_lending(plan: MemoryPlan, lent: int) -> MemoryPlan:
    """Return the plan with as many slots fewer as free `lent` bytes."""
    slots = plan.geometry.experts
    return _with_slots(plan, slots.within(slots.bytes - lent)) if slots and lent > 0 else plan


def take_back(cache: ElasticCache, free: Mapping[NodeDevice, int], seconds: float, now: float) -> Move | None:
    """Return slots from free memory, and from what the KV cache has grown by and has not needed for `seconds`."""
    slots, first = _elastic_slots(cache), cache.first_geometry
    if not slots or slots.count >= first.expert_slots or any(each.queued_pages for each in cache.history.last(seconds)):
        return None
    present = cache.sizes.plan
    lacking = replace(slots, count=first.expert_slots).bytes - slots.bytes
    unheld = min(*free.values(), max(0, cache.most_bytes - present.bytes))
    unneeded = Market([cache], dict.fromkeys(free, 0), seconds, now).costless
    cut = min(lacking - unheld, unneeded, present.geometry.bytes - first.bytes)
    plan = cache.curve(now - seconds).plan(-cut) if cut > 0 else present
    grown = slots.within(slots.bytes + min(lacking, unheld + present.bytes - plan.bytes))
    if grown.count < min(first.expert_slots, slots.count + max(1, LEAST_RETURN * slots.count)):
        return None
    plan = _with_slots(plan, grown)
    reason = f"no request has waited for pages in the last {seconds:g} s"
    return Move([Resize(cache, plan, reason)], reserved=dict.fromkeys(free, max(0, plan.bytes - present.bytes)))


def _elastic_slots(cache: ElasticCache) -> ExpertSlots | None:
    """Return the slots if the policy may change them. A model that has all its experts keeps them."""
    geometry = cache.sizes.plan.geometry
    return geometry.experts if geometry.offloads_experts and cache.sizes.keys.moe_cache_size is None else None


def _with_slots(plan: MemoryPlan, slots: ExpertSlots) -> MemoryPlan:
    return replace(plan, geometry=replace(plan.geometry, experts=slots))
