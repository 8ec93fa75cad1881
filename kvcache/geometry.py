"""The size of every pool of a KV cache, and the limit on chunked prefill that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

from kvcache.expert_slots import ExpertSlots
from kvcache.layout import FULL_POOL, PoolSpec


class CapacitySource(StrEnum):
    """Where the window pool's size came from."""

    EXPLICIT = "explicit"
    DERIVED = "derived"
    NONE = "none"


class LimitingReason(StrEnum):
    """What sets the most prompt tokens of one step."""

    WINDOW_POOL = "swa_pool"
    BOTH = "requested_and_swa_pool"
    REQUESTED = "requested_limit"


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


@dataclass(frozen=True)
class PageCost:
    """All that sizing needs to know of a model: its pools, and what a page of each takes on the most loaded rank.

    Operators give three sizes. `num_tokens` sizes every pool that keeps whole prefixes, `swa_num_tokens` every pool
    that keeps a sliding window, and `num_state_slots` the state pool. The names with `full`, `window` and `state` in
    them refer to those.
    """

    page_size: int
    pools: tuple[PoolSpec, ...]
    page_bytes: tuple[int, ...]  # by pool
    host_bytes: int = 0  # with HiSparse, what a full page has in host memory besides

    @cached_property
    def window(self) -> int | None:
        """The widest sliding window, if any pool has one."""
        return max((pool.window for pool in self.pools if pool.window), default=None)

    @cached_property
    def full_bytes(self) -> int:
        return self.bytes(self.pages_by_pool(full_pages=1, window_pages=0))

    @cached_property
    def window_bytes(self) -> int:
        return self.bytes(self.pages_by_pool(full_pages=0, window_pages=1))

    @cached_property
    def state_bytes(self) -> int:
        """The size of a state slot, or 0 for a model without recurrent layers."""
        return self.state_count(self.page_bytes)

    @cached_property
    def pages_per_state(self) -> int:
        """How many full pages take as much memory as one state slot, and at least 1."""
        return pages_for(self.state_bytes, self.full_bytes) if self.state_bytes and self.full_bytes else 1

    def pages_by_pool(self, full_pages: int, window_pages: int, state_slots: int = 0) -> tuple[int, ...]:
        """Spread the sizes that an operator can give over the list of pools."""
        return tuple(
            state_slots if pool.is_recurrent else window_pages if pool.window else full_pages for pool in self.pools
        )

    def state_count(self, by_pool: Sequence[int]) -> int:
        """Pick the count of the state pool, or 0 if there is none."""
        return by_pool[-1] if self.pools and self.pools[-1].is_recurrent else 0

    def window_count(self, by_pool: Sequence[int]) -> int:
        """Pick the count of the sliding-window pools: the least if there are several, and 0 if there is none."""
        return min((count for pool, count in zip(self.pools, by_pool, strict=True) if pool.window), default=0)

    def bytes(self, pages: Sequence[int]) -> int:
        """Return what that many pages of each pool take."""
        return sum(count * size for count, size in zip(pages, self.page_bytes, strict=True))

    def reserve(self, running: int) -> int:
        """Return the window pages that are set aside for running windows, retained windows and one spare."""
        pages = pages_for(self.window or 0, self.page_size)
        running_windows = (pages + 1) * (running + 1)
        retained_windows = (pages + 2) * running
        return running_windows + retained_windows + 1

    def minimum(self, running: int, prefill: int) -> int:
        """Return the fewest window pages that do not lower the prefill limit. With a `prefill` of 1 it is the floor."""
        return self.reserve(running) + 2 * pages_for(prefill, self.page_size)


@dataclass(frozen=True)
class Geometry:
    """What a rebuild can change: the size of a KV cache, the batch limits that it was sized for, and expert slots."""

    cost: PageCost
    pages: tuple[int, ...]  # by pool
    source: CapacitySource
    max_running_requests: int
    requested_prefill: int
    prefill_may_grow: bool = False  # if so, `requested_prefill` is a default that the scheduler may exceed
    experts: ExpertSlots | None = None  # without it, any experts are held as other weights are

    @property
    def page_size(self) -> int:
        return self.cost.page_size

    @property
    def bytes(self) -> int:
        """What the KV cache takes of the device."""
        return self.cost.bytes(self.pages)

    @property
    def host_bytes(self) -> int:
        """What a rank keeps in host memory: HiSparse's entries, and a GPU's experts."""
        return self.full_pages * self.cost.host_bytes + (self.experts.host_bytes if self.experts else 0)

    @property
    def expert_slots(self) -> int:
        return self.experts.count if self.experts else 0

    @property
    def offloads_experts(self) -> bool:
        return self.experts is not None and self.experts.is_partial

    @property
    def full_pages(self) -> int:
        return self.pages[FULL_POOL] if self.pages else 0

    @cached_property
    def window_pages(self) -> int:
        return self.cost.window_count(self.pages)

    @property
    def state_slots(self) -> int:
        return self.cost.state_count(self.pages)

    def narrowed_to(self, other: "Geometry") -> "Geometry":
        """Return the largest geometry that lies within both this one and `other`."""
        return replace(
            self,
            pages=tuple(map(min, self.pages, other.pages)),
            requested_prefill=min(self.requested_prefill, other.requested_prefill),
            prefill_may_grow=self.prefill_may_grow and other.prefill_may_grow,
        )

    @property
    def prefill_cap(self) -> int:
        """The most prompt tokens that the window pool allows in one step, or 0 without such a pool."""
        if self.window_pages in (0, self.full_pages):  # With a window page for every full page, it cannot bind.
            return self.window_pages * self.page_size
        spare_pages = self.window_pages - self.cost.reserve(self.max_running_requests)
        return spare_pages // 2 * self.page_size

    @cached_property
    def effective_prefill(self) -> int:
        """The most prompt tokens that one step computes, unless it grows. This is the chunk size of chunked prefill."""
        return min(self.requested_prefill, self.prefill_cap or self.requested_prefill)

    def grown_prefill(self, wanted: int) -> int:
        """Return the allowed chunk size nearest to `wanted`. A given limit binds, and so does the window pool."""
        allowed = min(wanted, self.prefill_cap or wanted) if self.prefill_may_grow else 0
        return max(self.effective_prefill, allowed)

    @property
    def limiting_reason(self) -> LimitingReason:
        if self.effective_prefill < self.requested_prefill:
            return LimitingReason.WINDOW_POOL
        return LimitingReason.BOTH if self.prefill_cap == self.requested_prefill else LimitingReason.REQUESTED
