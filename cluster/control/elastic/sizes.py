"""The sizes that the policy may give a KV cache. It keeps the batch limits, and every size that an operator set."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cluster.config import ModelConfig
from cluster.memory_plan import MemoryPlan
from kvcache.geometry import pages_for

Pages = NDArray[np.int64]
"""Sizes as [size, pool]. They are worked out together, since the policy compares hundreds."""


@dataclass(frozen=True, eq=False)
class ElasticSizes:
    """The range of one cache whose `num_tokens` nobody has set."""

    plan: MemoryPlan  # the present one
    keys: ModelConfig  # those in force, after any rebuilds
    max_model_len: int
    running_pages: int = 0  # the full pages that running requests need
    most_full_pages: int | None = None

    @cached_property
    def present(self) -> Pages:
        return np.array([self.plan.geometry.pages])

    @cached_property
    def least(self) -> MemoryPlan:
        """The smallest plan: for one request of `max_model_len`, and for the running ones as far as they fit now."""
        return self.plan_of(self.allowed(np.zeros_like(self.present))[0])

    def allowed(self, wanted: Pages) -> Pages:
        """Return, for each of the `wanted` sizes, the smallest valid one that has as much in every elastic pool."""
        geometry = self.plan.geometry
        cost = geometry.cost
        running = geometry.max_running_requests
        is_window = np.array([bool(pool.window) for pool in cost.pools])
        is_state = np.array([pool.is_recurrent for pool in cost.pools])
        one_request = pages_for(self.max_model_len, cost.page_size)
        least_full = max(one_request, min(self.running_pages, geometry.full_pages))
        full = wanted.max(axis=1, where=~is_window & ~is_state, initial=least_full)
        window = wanted.max(axis=1, where=is_window, initial=0)
        least_window = cost.minimum(running, geometry.effective_prefill)
        if self.keys.swa_num_tokens:
            window[:] = geometry.window_pages
            full = np.maximum(full, window)
        elif ratio := self.keys.swa_full_tokens_ratio:
            beyond_the_minimum = np.where(window > least_window, window - 0.5, 0)  # The ratio's product is rounded.
            full = np.maximum(full, np.ceil(beyond_the_minimum / ratio).astype(np.int64))
            window = np.maximum(np.round(full * ratio).astype(np.int64), least_window)
        else:
            window = np.maximum(window, least_window)
        # Even a full batch leaves a third of the slots to snapshots, if it did before.
        least_state = max(running + 1, min(running * 3 // 2, geometry.state_slots))
        state = wanted.max(axis=1, where=is_state, initial=least_state)
        if self.keys.num_state_slots:
            state[:] = geometry.state_slots
        full = full.clip(max=self.most_full_pages or np.iinfo(np.int64).max)
        columns: list[Any] = [full, np.minimum(window, full), state]
        return np.stack(cost.pages_by_pool(*columns), axis=1)

    def bytes_of(self, pages: Pages) -> NDArray[np.int64]:
        """Return what a replica takes at each size. With a draft model that has a window, this is only close."""
        cost = self.plan.geometry.cost
        page_bytes = np.array(cost.page_bytes)
        if drafter := self.plan.speculation.cache_cost:
            page_bytes[0] += drafter.full_bytes * cost.page_size // drafter.page_size
        return np.asarray(self.plan.bytes + (pages - self.present) @ page_bytes)

    def plan_of(self, pages: Pages) -> MemoryPlan:
        return replace(self.plan, geometry=replace(self.plan.geometry, pages=tuple(pages.tolist())))

    def within(self, budget: int, path: Pages | None = None) -> MemoryPlan:
        """Return the largest plan of at most `budget` bytes along a rising `path` of sizes, or else the path's first.

        By default the path leads from the least size to the present one, so that all pools shrink together.
        """
        if path is None:
            path = self.allowed(np.concatenate([np.zeros_like(self.present), self.present]))
        path_bytes = self.bytes_of(path)
        aim = budget
        while True:
            wanted = np.array([[np.interp(aim, path_bytes, column) for column in path.T]]).astype(np.int64)
            plan = self.plan_of(self.allowed(wanted)[0])
            if plan.bytes <= budget or aim <= path_bytes[0]:
                return plan
            aim = min(aim, int(path_bytes[-1])) - max(plan.bytes - budget, plan.geometry.cost.full_bytes)
