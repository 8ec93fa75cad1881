"""A model's miss-ratio curve, in bytes: the prompt tokens that each size of its cache would have saved lately."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cluster.control.elastic.history import CacheTraffic, DemandHistory
from cluster.control.elastic.sizes import ElasticSizes, Pages
from cluster.memory_plan import MemoryPlan
from kvcache.layout import FULL_POOL
from kvcache.reuse import POOL_SIZES

EXPECTED_REUSE_SECONDS = 120.0
EXPECTED_REUSE_SHARE = 0.5
"""New pages have had no time to be reused. Up to this share of them is expected to be, within that many seconds.

So a cache grows before it evicts what a burst has just written. A model whose prompts never come back gets nothing.
"""

HEADROOM = 1.5
"""The path of sizes ends at this many times the largest one that is known to be useful."""


class Curve:
    """Values one cache's sizes by its traffic since `start`. At each total it takes the best split between pools."""

    def __init__(self, sizes: ElasticSizes, history: DemandHistory, start: float, is_untried: bool) -> None:
        """A cache that `is_untried` is expected to be reused, although it has yet to be."""
        self._sizes = sizes
        pools = sizes.present.shape[1]
        self._saved = np.zeros((pools, len(POOL_SIZES)))  # by each pool at each size, if the others were no limit
        self.prompt_tokens = 0
        self.requests = 0
        if (known := history.traffic_since(start)) and history.totals:
            traffic, seconds = known
            self.prompt_tokens = traffic.prompt_tokens
            self.requests = traffic.requests
            replica_seconds = seconds * max(1, history.newest(1)[0].replicas)
            reused = history.totals.reusable_tokens[FULL_POOL, -1] / max(1, history.totals.prompt_tokens)
            share = EXPECTED_REUSE_SHARE if is_untried else min(EXPECTED_REUSE_SHARE, reused)
            expected = _expected_reuse(traffic, share, replica_seconds, sizes.plan.geometry.page_size)
            self._saved = traffic.reusable_tokens + expected
        self.present_tokens = float(self._tokens_saved(sizes.present)[0])

    @property
    def request_tokens(self) -> float:
        """The mean length of a prompt."""
        return self.prompt_tokens / max(1, self.requests)

    @property
    def most_gain(self) -> float:
        """The tokens that a cache without any limit would have saved beyond the present one."""
        return float(self._saved[:, -1].min()) - self.present_tokens

    @cached_property
    def path(self) -> Pages:
        """Rising sizes: the least, each that saves more than the one before, and then larger ones that do not."""
        levels = np.unique(self._saved)
        levels = levels[(levels > 0) & (levels <= self._saved[:, -1].min())]
        useful = np.stack([POOL_SIZES[row.searchsorted(levels)] for row in self._saved], axis=1)
        path = self._sizes.allowed(np.concatenate([np.zeros_like(self._sizes.present), useful]))
        ample = np.maximum(path[-1:], self._sizes.present)
        path = np.concatenate([path, self._sizes.allowed(np.concatenate([ample, (HEADROOM * ample).astype(np.int64)]))])
        is_last_of_its_bytes = np.diff(self._sizes.bytes_of(path), append=np.iinfo(np.int64).max) > 0
        return path[is_last_of_its_bytes]

    @cached_property
    def growth(self) -> NDArray[np.int64]:
        """The bytes by which each size of the path differs from the present one."""
        return self._sizes.bytes_of(self.path) - self._sizes.plan.bytes

    @cached_property
    def gains(self) -> NDArray[np.float64]:
        """The tokens that each size of the path would have saved beyond the present one. Smaller ones lose some."""
        return self._tokens_saved(self.path) - self.present_tokens

    def loss(self, cut: ArrayLike) -> NDArray[np.float64]:
        """Return the tokens that would have been lost with `cut` bytes fewer, for one cut or for many."""
        cuts: NDArray[Any] = np.asarray(cut)
        index = (self.growth.searchsorted(-cuts, side="right") - 1).clip(min=0)
        return np.where(cuts > 0, (-self.gains[index]).clip(min=0), 0.0)

    def plan(self, growth: float) -> MemoryPlan:
        """Return the best plan with that many more bytes, or fewer if it is negative."""
        return self._sizes.within(self._sizes.plan.bytes + int(growth), self.path)

    def _tokens_saved(self, pages: Pages) -> NDArray[np.float64]:
        """A hit needs every pool, so the pool that saves the fewest tokens decides."""
        index = POOL_SIZES.searchsorted(pages, side="right") - 1
        return np.asarray(self._saved[np.arange(len(self._saved)), index].min(axis=1))


def _expected_reuse(traffic: CacheTraffic, share: float, seconds: float, page_size: int) -> NDArray[np.float64]:
    """Return the tokens that each pool is expected to save of its new pages, as [pool, size]."""
    tokens = share * traffic.new_pages[FULL_POOL] * page_size
    pages_to_keep = np.maximum(1, traffic.new_pages * EXPECTED_REUSE_SECONDS / seconds)
    unkept = (1 - POOL_SIZES / pages_to_keep[:, None]).clip(min=0)
    return np.asarray(tokens * (1 - unkept**2))  # Most of the reuse comes early.
