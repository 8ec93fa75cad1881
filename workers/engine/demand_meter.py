"""Keeps the figures from which the controller learns how much KV cache a replica could use."""

from collections.abc import Collection
from itertools import islice

from kvcache.cache import HybridKVCache, PrefixMatch
from kvcache.geometry import pages_for
from kvcache.layout import FULL_POOL
from kvcache.reuse import ReuseProfile
from workers.engine.request_state import RequestState
from workers.engine.waiting_queue import WaitingQueue
from workers.status import CacheDemand, PoolDemand

REPLY_TOKENS = 1024
"""A request is expected to go on for this many more tokens, unless its `max_tokens` ends it sooner."""

RECOUNT_PAGES = 64
"""While the same requests run, their pages are counted again once the locked ones have grown by this many."""


class DemandMeter:
    """The scheduler tells it of each admission, preemption and release."""

    def __init__(self, cache: HybridKVCache) -> None:
        self._cache = cache
        pools = len(cache.geometry.pages)
        self._profile = ReuseProfile(cache.geometry.cost)
        self._prompt_tokens = 0
        self._hit_tokens = [0] * pools
        self._preemptions = [0] * pools
        self._reading: tuple[object, CacheDemand] | None = None  # the last, with what it depended on

    def note_admitted(self, state: RequestState, match: PrefixMatch) -> None:
        """Count a request's hit, at its first admission. The full pool may have more than the others can resume."""
        hits = [state.computed] * len(self._hit_tokens)
        hits[FULL_POOL] = max(state.computed, len(match.path) * self._cache.page_size)
        self._prompt_tokens += state.prompt_length
        for pool, tokens in enumerate(hits):
            self._hit_tokens[pool] += min(tokens, state.prompt_length)

    def note_preempted(self) -> None:
        """Count a preemption against the pool that has just run out."""
        assert self._cache.short_pool is not None
        self._preemptions[self._cache.short_pool] += 1

    def note_released(self, state: RequestState, running: int) -> None:
        self._profile.record(state, running, self._cache.locked_pages())
        self._reading = None

    def read(self, running: Collection[RequestState], waiting: WaitingQueue) -> CacheDemand:
        """Return the present figures. This is called after every step, so most calls return the last ones."""
        cache = self._cache
        locked = cache.locked_pages()[FULL_POOL]
        basis = len(running), len(waiting), locked // RECOUNT_PAGES, cache.shortages, cache.geometry.pages
        if self._reading is None or self._reading[0] != basis:
            self._reading = basis, self._measure(running, waiting, locked)
        return self._reading[1]

    def _measure(self, running: Collection[RequestState], waiting: WaitingQueue, locked: int) -> CacheDemand:
        cache = self._cache
        # A queue may be waiting only for the prefill budget. It lacks pages if some request here has been refused them.
        was_refused = any(state and state.refused_at for state in (*running, waiting.first()))
        is_short = was_refused and cache.short_pool == FULL_POOL
        places = cache.geometry.max_running_requests - len(running) if is_short else 0
        still_to_take = sum(max(0, self._expected_pages(state) - len(state.pages)) for state in running)
        at_most_to_take = sum(pages_for(state.max_length, cache.page_size) - len(state.pages) for state in running)
        pools = tuple(
            PoolDemand(
                hit_tokens=self._hit_tokens[pool],
                evicted_pages=evicted,
                preemptions=self._preemptions[pool],
                new_pages=self._profile.new_pages[pool],
                reusable_tokens=dict(self._profile.tokens_by_size[pool]),
            )
            for pool, evicted in enumerate(cache.evicted_pages())
        )
        return CacheDemand(
            requests=self._profile.requests,
            prompt_tokens=self._prompt_tokens,
            running_pages=locked + still_to_take,
            queued_pages=sum(map(self._expected_pages, islice(waiting, places))),
            longest_pages=locked + at_most_to_take,
            pools=pools,
        )

    def _expected_pages(self, state: RequestState) -> int:
        return pages_for(min(state.max_length, len(state.tokens) + REPLY_TOKENS), self._cache.page_size)
