"""The size of a draft model's KV cache. Nobody sets it: it follows the target's, at the start and in every rebuild."""

from kvcache.geometry import CapacitySource, Geometry, PageCost, pages_for

MAX_DRAFTER_REQUESTS = 64
"""A larger batch is bound by arithmetic, and gains nothing from drafts."""

MIN_DRAFTER_PREFILL = 512


def drafter_limits(running: int, prefill: int) -> tuple[int, int]:
    """Return the draft model's most running requests and prefill tokens, given the target's."""
    return min(running, MAX_DRAFTER_REQUESTS), max(prefill, MIN_DRAFTER_PREFILL)


def size_drafter(cost: PageCost, *, tokens: int, running: int, prefill: int) -> Geometry:
    """Give the full pool as many `tokens` as the target's, and the other pools the least for the target's limits."""
    running, prefill = drafter_limits(running, prefill)
    full_pages = pages_for(tokens, cost.page_size)
    pages = cost.pages_by_pool(
        full_pages=full_pages,
        window_pages=min(full_pages, cost.minimum(running, prefill)),
        state_slots=2 * running + 2,  # Each request has a second slot while it drafts.
    )
    return Geometry(
        cost=cost,
        pages=pages,
        source=CapacitySource.DERIVED if cost.window else CapacitySource.NONE,
        max_running_requests=running,
        requested_prefill=prefill,
    )


def size_drafter_for(cost: PageCost, target: Geometry) -> Geometry:
    tokens = target.full_pages * target.page_size
    return size_drafter(cost, tokens=tokens, running=target.max_running_requests, prefill=target.requested_prefill)
