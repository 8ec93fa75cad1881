"""The hybrid paged KV cache as the scheduler sees it: match, admit, extend, advance and release.

This is bookkeeping only; `kvcache.slabs` holds the tensors. A running request locks its whole prefix in the full pool,
but only its current window in a sliding-window pool, and one slot in a state pool. A cached prefix can be resumed
wherever all its full pages are present, together with the window and the snapshot that end there.
"""

from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from operator import add, gt

import numpy as np
from numpy.typing import NDArray

from kvcache.geometry import Geometry, pages_for
from kvcache.layout import FULL_POOL
from kvcache.pools import Moves, PageAllocator
from kvcache.resume_points import MIN_INTERVAL, Place, before_an_edit, places_in_prompt
from kvcache.retention import Retention
from kvcache.sequence import PagedSequence
from kvcache.states import StatePool, StateSegment
from kvcache.tree import PrefixTree, TreeNode


@dataclass(frozen=True)
class PoolUsage:
    """The pages of one pool by state. They add up to the pool's size."""

    free: int
    cached: int
    locked: int


@dataclass(frozen=True)
class PrefixMatch:
    """The cached prefix of a sequence. It is valid until the cache next changes."""

    sequence: PagedSequence  # what was looked for, which may be only the start of the sequence that is then admitted
    path: list[TreeNode]  # every full page of the prefix that the tree holds
    resumable: int  # how many of those pages need no recomputing


@dataclass(frozen=True)
class Relocation:
    """The pages that a resize has renumbered, which the storage of every rank must now move."""

    moves: tuple[Moves, ...]  # by pool
    locked_pages: int  # how many of the moved pages belong to running requests


class HybridKVCache:
    """Manages the pages of every pool, with prefix caching. It plays the part of vLLM's `KVCacheManager`."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.limits = geometry  # what running requests may lock; it is narrower than `geometry` only during a rebuild
        self.page_size = geometry.page_size
        self.pools = PageAllocator(geometry.pages, has_state_pool=bool(geometry.state_slots))
        self.transfers_ended = 0  # Each ended copy of the host tier may let in a request that was turned away.
        self.short_pool: int | None = None  # the last pool that lacked room for a request
        self.shortages = 0  # how often any did
        self._tree = PrefixTree()
        self.states = StatePool(geometry.cost, self.pools) if geometry.state_slots else None
        self._windows = [
            Retention(spec, pool, self.page_size)
            for spec, pool in zip(geometry.cost.pools[1:], self.pools.paired, strict=True)
            if not spec.is_recurrent
        ]
        self._retentions = [*self._windows, self.states.retention] if self.states else self._windows  # by paired pool
        self._resume_interval = pages_for(max(MIN_INTERVAL, 2 * (geometry.cost.window or 0)), self.page_size)

    @property
    def lockable_slots(self) -> int:
        """How many more state slots may be locked. It is 0 without a state pool."""
        return self.limits.state_slots - self.states.retention.locked if self.states else 0

    @property
    def can_draft(self) -> bool:
        """Whether a state pool, if there is one, has a slot for a draft."""
        return not self.states or self.states.has_spare(self.limits)

    def plan_states(self, sequence: PagedSequence, count: int, drafts: int = 0) -> list[StateSegment]:
        """Say which state slots a sequence's next step reads and writes. Call it once, when its tokens are settled."""
        assert self.states
        return self.states.plan(sequence, count, limit=self.limits.state_slots, drafts=drafts)

    def usage(self) -> tuple[PoolUsage, ...]:
        """Return the usage of each pool."""
        return tuple(
            PoolUsage(free=pool.free, cached=pool.used - locked, locked=locked)
            for pool, locked in zip(self.pools.all, self.locked_pages(), strict=True)
        )

    def locked_pages(self) -> list[int]:
        """Count the locked pages of each pool."""
        return [self.pools.full.used - self._tree.evictable, *(retention.locked for retention in self._retentions)]

    def evicted_pages(self) -> list[int]:
        """Count the cached pages that each pool has ever given up for lack of room of its own."""
        return [self._tree.evicted, *(retention.evicted for retention in self._retentions)]

    def excess(self) -> str | None:
        """Say what running requests lock beyond `limits` in any pool, or return None if they are within them."""
        return self._excess("running requests")

    def finish_transfers(self) -> None:
        """Wait for the copies to and from the host tier. This class has no tier, so there are none."""

    def page_table(self, full_pages: Sequence[int]) -> NDArray[np.int32]:
        """Return the ids of these full pages and of their partners, as [pool, page]."""
        table = np.empty((len(self.pools.all), len(full_pages)), np.int32)
        table[FULL_POOL] = full_pages
        for index, pool in enumerate(self.pools.paired, start=1):
            pool.partner_of.take(table[FULL_POOL], out=table[index], mode="clip")
        return table

    def match(self, sequence: PagedSequence) -> PrefixMatch:
        """Find the longest cached prefix of a sequence. This changes nothing."""
        path: list[TreeNode] = []
        most_pages = (len(sequence.tokens) - 1) // self.page_size  # The last token must run, to yield logits.
        while len(path) < most_pages and (node := self._tree.find(sequence.key(path, self.page_size))):
            path.append(node)
        resumable = self._resumable(len(path), lambda retention, index: retention.pool.is_paired(path[index].page))
        return PrefixMatch(sequence=sequence, path=path, resumable=resumable)

    def admit(self, sequence: PagedSequence, match: PrefixMatch, chunk: int, headroom: int = 0) -> int:
        """Start an empty sequence at its match, give it pages for up to `chunk` more tokens, and return that count.

        It returns 0 and changes nothing unless all the sequence's tokens would fit with `headroom` full pages to spare.
        """
        path = match.path[: match.resumable]
        start = len(path) * self.page_size
        remaining = len(sequence.tokens) - start
        count = min(chunk, remaining)
        # A cached page that nobody locks yet needs room just as a new page does.
        needed = [pages_for(remaining, self.page_size) + sum(not node.locks for node in path) + headroom]
        for retention in self._retentions:
            new_pages = pages_for(count, self.page_size) if retention in self._windows else 1
            needed.append(new_pages + retention.count_unlocked(retention.window_of(path)))
        if not self._has_room(needed, newcomer=True):
            return 0

        self._tree.lock(path)
        self._tree.touch(match.path)
        for retention in self._retentions:
            retention.lock(retention.window_of(path))
            retention.resume_points.count_request(new_tokens=remaining)
        sequence.nodes = path
        sequence.computed = start
        sequence.pages.extend(node.page for node in path)
        if self.states:
            self.states.admit(sequence)
        if len(path) == len(match.path):
            self._keep_resume_point(sequence, is_resumed=True)
        else:  # Prompts part where the match ends, so that place gets a resume point once it has been recomputed.
            sequence.branches.add(len(match.path))
            for retention in self._retentions if path else ():
                retention.resume_points.touch(path[-1])
        for retention in self._retentions:
            retention.resume_points.demote_former_ends(sequence, self.page_size)
        self.extend(sequence, count)
        return count

    def extend(self, sequence: PagedSequence, count: int) -> bool:
        """Provide pages for `count` more tokens, evicting cached pages as needed. False means too much is locked."""
        missing = pages_for(sequence.computed + count, self.page_size) - len(sequence.pages)
        if missing <= 0:
            return True
        needed = self.geometry.cost.pages_by_pool(full_pages=missing, window_pages=missing)
        if not self._has_room(needed, newcomer=False):
            return False
        self._make_free(needed)
        sequence.pages.extend(self.pools.allocate(missing))
        return True

    def reserve_draft(self, sequence: PagedSequence, count: int) -> bool:
        """Do what `extend` does, for tokens of which the last are a draft. `settle_draft` or `release` must follow."""
        if self.states and not self.states.reserve_spare(sequence, self.limits):
            return False
        if self.extend(sequence, count):
            return True
        if self.states:
            self.states.free_spare(sequence)
        return False

    def settle_draft(self, sequence: PagedSequence, count: int) -> None:
        """Advance by the `count` tokens that have proved right, and give back all that the rejected ones took.

        Their KV entries lie in the sequence's own pages, beyond what any token sees, until they are overwritten. A
        recurrent state cannot be taken back, so such a sequence may advance by less, and compute the rest again.
        """
        if kept := self.states.settle_draft(sequence, count) if self.states else count:
            self.advance(sequence, kept)
        self.trim(sequence, 0)

    def trim(self, sequence: PagedSequence, count: int) -> None:
        """Free a sequence's pages beyond those that `count` more tokens need."""
        needed = pages_for(sequence.computed + count, self.page_size)
        if needed < len(sequence.pages):
            self.pools.free(sequence.pages[needed:])
            del sequence.pages[needed:]
            sequence.sent_pages = min(sequence.sent_pages, needed)

    def committing(self) -> AbstractContextManager[None]:
        """Wrap one batch's calls of `advance` and `release`, so that the pages they free are flushed once."""
        return self.pools.grouped_frees()

    def advance(self, sequence: PagedSequence, count: int) -> None:
        """Record that `count` more tokens were computed: share the pages that they completed, and slide the window."""
        sequence.computed += count
        before = len(sequence.nodes)
        after = sequence.computed // self.page_size
        if after > before:
            self._share_pages(sequence, stop=after)
            if self._windows:
                self._keep_passed_windows(sequence, passed=range(before + 1, after + 1))
            for retention in self._windows:
                retention.unlock(sequence.nodes[retention.window_start(before) : retention.window_start(after)])
        if self.states:
            self._note_for_tier(self.states.retention, self.states.advance(sequence))

    def release(self, sequence: PagedSequence) -> None:
        """Unlock the pages of a finished, cancelled or preempted sequence. It can resume from its last whole page."""
        self._keep_resume_point(sequence, is_resumed=False)
        for retention in self._windows:
            retention.unlock(retention.window_of(sequence.nodes))
        if self.states:
            self.states.release(sequence)
        self._tree.unlock(sequence.nodes)
        self.pools.free(sequence.pages[len(sequence.nodes) :])
        sequence.nodes = []
        sequence.computed = 0
        sequence.sent_pages = 0
        del sequence.pages[:]

    def evict(self, pool: int, count: int) -> None:
        """Free that many cached pages of one pool. A full page takes its partners with it, but not the reverse."""
        if count <= 0:
            return
        if pool != FULL_POOL:
            retention = self._retentions[pool - 1]
            self.pools.free_partners(retention.pool, [node.page for node in retention.reclaim(count)])
            return
        leaves = self._tree.evict(count)
        for retention in self._retentions:
            for leaf in leaves:
                if retention.pool.is_paired(leaf.page):
                    retention.forget(leaf)
        self.pools.free([leaf.page for leaf in leaves])

    def resize(self, geometry: Geometry, sequences: Collection[PagedSequence]) -> Relocation:
        """Evict from each pool only what exceeds its new size, and renumber the pages that lie beyond that size.

        `sequences` must be all those that hold pages.
        """
        for index, pool in enumerate(self.pools.all):
            self.evict(index, pool.used - geometry.pages[index])
        moves = self.pools.resize(geometry.pages)
        self.geometry = geometry
        if self.states:
            self.states.renumber(moves[-1])
        for sequence in sequences:  # Even a page that keeps its id may get a new address, with the last slab.
            sequence.sent_pages = 0
        if full_moves := moves[FULL_POOL]:
            for node in self._tree:
                node.page = full_moves.get(node.page, node.page)
            for sequence in sequences:
                sequence.pages = array("i", (full_moves.get(page, page) for page in sequence.pages))
        locked_pages = sum(
            len(self._pages_held(sequences, pool).intersection(moved.values())) for pool, moved in enumerate(moves)
        )
        return Relocation(moves=moves, locked_pages=locked_pages)

    def _pages_held(self, sequences: Collection[PagedSequence], pool: int) -> set[int]:
        spec = self.geometry.cost.pools[pool]
        if self.states and spec.is_recurrent:
            return {slot for sequence in sequences for slot in self.states.slots_of(sequence)}
        held: set[int] = set()
        for sequence in sequences:
            first = spec.first_needed_page(len(sequence.nodes), self.page_size)
            held.update(self.page_table(sequence.pages[first:])[pool].tolist())
        return held

    def _excess(self, holders: str) -> str | None:
        for spec, locked, limit in zip(self.limits.cost.pools, self.locked_pages(), self.limits.pages, strict=True):
            if locked > limit:
                unit = "slots" if spec.is_recurrent else "pages"
                return f"{holders} lock {locked} {spec.name} {unit}, and the target is {limit}"
        return None

    def _resumable(self, pages: int, has_page: Callable[[Retention, int], bool]) -> int:
        """Return the most of a prefix's `pages` that end in a whole window in every paired pool."""
        while True:
            ends = [retention.resumable(pages, partial(has_page, retention)) for retention in self._retentions]
            if len(set(ends)) <= 1:
                return min(ends, default=pages)
            pages = min(ends)

    def _has_room(self, needed: Sequence[int], newcomer: bool) -> bool:
        """Say whether that many more pages of each pool may be locked. If not, note the pool that is short.

        Requests that were already beyond the limits when a rebuild narrowed them may go on to fill the pools.
        """
        locked = self.locked_pages()
        limits = self.limits.pages
        if not newcomer and any(map(gt, locked, limits)):
            limits = self.geometry.pages
        lacks_room = list(map(gt, map(add, locked, needed), limits))
        if any(lacks_room):
            self.short_pool = lacks_room.index(True)
            self.shortages += 1
        return not any(lacks_room)

    def _make_free(self, needed: Sequence[int]) -> None:
        """Evict until each pool has that many free pages. The full pool goes first, since that frees partners too."""
        for index, pool in enumerate(self.pools.all):
            self.evict(index, needed[index] - pool.free)

    def _share_pages(self, sequence: PagedSequence, stop: int) -> None:
        """Enter a sequence's whole pages into the prefix tree, up to `stop`."""
        while node := self._tree.find(key := sequence.key(sequence.nodes, self.page_size)):
            self._take_cached_copy(sequence, node)
            if len(sequence.nodes) == stop:
                return
        first = len(sequence.nodes)
        added = [self._tree.insert(key, sequence.pages[first])]
        if later_pages := sequence.pages[first + 1 : stop]:  # Below a new page, nothing can be cached.
            tokens = sequence.tokens[(first + 1) * self.page_size : stop * self.page_size]
            added += self._tree.insert_below(added[0], tokens.tobytes(), later_pages)
        for retention in self._windows:
            retention.adopt(added)
        sequence.nodes += added

    def _take_cached_copy(self, sequence: PagedSequence, node: TreeNode) -> None:
        """Give up a sequence's recomputed next page for the tree's copy, which gets back any partner that it lost."""
        index = len(sequence.nodes)
        own_page = sequence.pages[index]
        self._tree.lock([node])
        for retention in self._windows:
            partner = retention.pool.unpair(own_page)
            if not retention.lock_or_pair(node, partner):
                self.pools.free_unpaired(retention.pool, [partner])
        self.pools.free([own_page])
        sequence.pages[index] = node.page
        sequence.sent_pages = min(sequence.sent_pages, index)
        sequence.nodes.append(node)

    def _keep_passed_windows(self, sequence: PagedSequence, passed: range) -> None:
        """Keep the windows of the resume points among the page counts that a step has passed."""
        interval = self._resume_interval
        places = places_in_prompt(
            sequence, passed, interval=interval, page_size=self.page_size, saved_spacing=2 * interval
        )
        for place in places:
            self._keep_windows(sequence, place, resumable_from=place.end)
        if (end := sequence.prompt_length // self.page_size) in passed:
            self._keep_windows(sequence, Place(end, worth=end), resumable_from=before_an_edit(sequence, self.page_size))

    def _keep_resume_point(self, sequence: PagedSequence, is_resumed: bool) -> None:
        """Make or renew the resume point after a sequence's last whole page, as it starts or stops running."""
        end = len(sequence.nodes)
        self._keep_windows(sequence, Place(end, worth=end), resumable_from=end)
        if self.states and end and self.states.retention.pool.is_paired(sequence.nodes[-1].page):
            self.states.retention.keep(sequence.nodes[-1:], worth=end if is_resumed else 0)  # The higher worth stands.
            self._note_for_tier(self.states.retention, [end - 1])

    def _keep_windows(self, sequence: PagedSequence, place: Place, resumable_from: int) -> None:
        """Keep what each window pool still has of the pages that resume a sequence from there up to `place`."""
        for retention in self._windows:
            earliest = retention.window_start(resumable_from)
            start = place.end
            while start > earliest and retention.pool.is_paired(sequence.nodes[start - 1].page):
                start -= 1
            if start < place.end:
                retention.keep(sequence.nodes[start : place.end], place.worth)
            if place.is_saved:
                self._note_for_tier(retention, range(start, place.end))

    def _note_for_tier(self, retention: Retention, positions: Iterable[int]) -> None:
        """Have a host tier save these pages of the present sequence. This class has no tier."""
