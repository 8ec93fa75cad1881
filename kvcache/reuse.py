"""Measures how large each pool would have to be for a prompt to find its prefix cached: its LRU stack distance.

A table remembers the hashes of far more pages than the cache holds, as a ghost list does, with the request that last
used each. It knows nothing of the cache's size. So it tells both what more memory would save and what less would lose,
and a resize does not disturb it.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from kvcache.geometry import PageCost, pages_for
from kvcache.layout import PoolSpec
from kvcache.resume_points import EDIT_MARGIN
from kvcache.sequence import PagedSequence

POOL_SIZES = np.unique(np.ceil(2 ** np.arange(0, 21, 1 / 12)).astype(np.int64))
"""The sizes, in pages, to which distances are rounded up. Each is about 6% above the last."""

TABLE_PAGES = 1 << 18
REMEMBERED_REQUESTS = 1 << 14
"""A page is forgotten when another takes its place in the table, or after half to all of this many requests."""

SNAPSHOTS_PER_REQUEST = 3


class ReuseProfile:
    """Counts, for each pool, the prompt tokens that had been computed before, by the size that would have kept them.

    That is exact for the full pool. The other pools do not evict in LRU order, so theirs is an estimate: the resume
    points of all the requests in between.
    """

    def __init__(self, cost: PageCost) -> None:
        self.tokens_by_size = [Counter[int]() for _ in cost.pools]  # by pool
        self.new_pages = [0] * len(cost.pools)  # by pool: what requests have added to it
        self.requests = 0
        self._cost = cost
        self._hashes = np.zeros(TABLE_PAGES, np.int64)
        self._last_user = np.zeros(TABLE_PAGES, np.int64)  # a request's number, from 1
        # For each remembered request, oldest first:
        self._oldest = 1
        self._owned = np.zeros(REMEMBERED_REQUESTS, np.int32)  # the full pages that no later request has used
        self._kept = np.zeros((len(cost.pools), REMEMBERED_REQUESTS), np.int32)  # the most that it leaves in each pool

    def record(self, sequence: PagedSequence, running: int, locked: Sequence[int]) -> None:
        """Take in a sequence that is about to release its pages. It is one of `running`, which lock that much."""
        page_size = self._cost.page_size
        if not sequence.nodes:
            return
        if self.requests + 1 - self._oldest == REMEMBERED_REQUESTS:
            self._forget_older_half()
        hashes = _page_hashes(sequence)
        slots = hashes % TABLE_PAGES
        # A page that has lost its place in the table was used at least as recently as the pages after it.
        users = np.where(self._hashes[slots] == hashes, self._last_user[slots], 0)
        users = np.maximum.accumulate(users[::-1])[::-1] - self._oldest
        users = users[users >= 0]
        reusable = users[: (sequence.prompt_length - 1) // page_size]
        # In the full pool, the requests that have ended meanwhile stand for the running ones, but for their last pages.
        in_use = np.array([running, *locked[1:]])
        for user, pages in zip(*np.unique(reusable, return_counts=True), strict=True):
            self._count_reuse(int(user), tokens=int(pages) * page_size, in_use=in_use)
        for user, pages in zip(*np.unique(users, return_counts=True), strict=True):
            self._owned[user] = max(0, self._owned[user] - pages)

        self.requests += 1
        self._hashes[slots] = hashes
        self._last_user[slots] = self.requests
        newest = self.requests - self._oldest
        self._owned[newest] = len(hashes)
        for pool, spec in enumerate(self._cost.pools):
            self._kept[pool, newest] = kept = _pages_kept(spec, sequence, page_size)
            self.new_pages[pool] += min(kept, len(hashes) - len(users))

    def _count_reuse(self, user: int, tokens: int, in_use: NDArray[np.int64]) -> None:
        since = slice(user, self.requests + 1 - self._oldest)
        distances = np.minimum(self._kept[:, since], self._owned[since]).sum(axis=1) + in_use
        sizes = POOL_SIZES[POOL_SIZES.searchsorted(distances).clip(max=len(POOL_SIZES) - 1)]
        for counts, size in zip(self.tokens_by_size, sizes.tolist(), strict=True):
            counts[size] += tokens

    def _forget_older_half(self) -> None:
        half = REMEMBERED_REQUESTS // 2
        self._owned[:half] = self._owned[half:]
        self._kept[:, :half] = self._kept[:, half:]
        self._oldest += half


def _page_hashes(sequence: PagedSequence) -> NDArray[np.int64]:
    """Hash each whole page with all before it. A collision only miscounts, so this is far cheaper than a tier's."""
    contents = (crc32(node.tokens) for node in sequence.nodes)
    salt = crc32(ascii(sequence.salt).encode())
    return np.fromiter(accumulate(contents, lambda before, page: hash((before, page)), initial=salt), np.int64)[1:]


def _pages_kept(pool: PoolSpec, sequence: PagedSequence, page_size: int) -> int:
    """Estimate the pages of one pool that a finished sequence needs to stay resumable."""
    pages = len(sequence.nodes)
    if pool.is_recurrent:
        return SNAPSHOTS_PER_REQUEST
    if pool.window is None:
        return pages
    # It has a window at the end of its prompt and one at the end of its reply. One inside the prompt lasts as long.
    window = pages_for(pool.window, page_size)
    reply = max(0, pages - sequence.prompt_length // page_size)
    return 2 * window + pages_for(EDIT_MARGIN, page_size) + min(reply, window)
