"""KV cache offloading: decides which pages are copied to the host tier, which come back from it, and when.

Pages are saved soon after they are computed, so that eviction, a shrink or a kill finds nothing left to do. A transfer
locks its pages just as a running request does.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum

from kvcache.cache import HybridKVCache, PrefixMatch, Relocation
from kvcache.geometry import Geometry, pages_for
from kvcache.host_tier import HostTier, PageHash, TierPool
from kvcache.layout import FULL_POOL
from kvcache.retention import Retention
from kvcache.sequence import PagedSequence
from kvcache.states import SLOTS_TO_RESUME
from kvcache.tree import TreeNode


class Direction(Enum):
    SAVE = "save"
    LOAD = "load"


@dataclass(frozen=True)
class Transfer:
    """The pages that every rank copies to or from the host tier."""

    direction: Direction
    slots: tuple[dict[int, int], ...]  # by pool: the tier's slot for each page


StartTransfer = Callable[[Transfer], Future[bool]]
"""Starts a transfer on every rank. The result says whether all of it was copied.

Each rank copies in the order of the calls, so a slot may be given away while a load has yet to read it.
"""


@dataclass(frozen=True)
class _PendingTransfer:
    transfer: Transfer
    copied: Future[bool]
    end: Callable[[bool], None]


@dataclass(frozen=True)
class _WindowSave:
    """One paired pool's part of a save."""

    retention: Retention
    hashes: list[PageHash]  # of all pages in the new resume points
    slots: dict[int, int]  # the tier's slots for those that it lacks, by index into `hashes`
    nodes: list[TreeNode]  # the nodes that are read, in the order of `slots`

    def slots_by_page(self) -> dict[int, int]:
        pages = [self.retention.pool.partner_of.item(node.page) for node in self.nodes]
        return dict(zip(pages, self.slots.values(), strict=True))


@dataclass(frozen=True)
class _WindowLoad:
    """One paired pool's part of a load."""

    retention: Retention
    present: list[TreeNode]  # the nodes of the window that still have their pages
    absent: list[int]  # the positions of the pages that must be loaded


class TieredKVCache(HybridKVCache):
    """A KV cache with a host tier behind it."""

    def __init__(self, geometry: Geometry, tier: HostTier, start_transfer: StartTransfer) -> None:
        super().__init__(geometry)
        self._tier = tier
        self._start_transfer = start_transfer
        self._tier_full = tier.pools[FULL_POOL]
        self._tier_paired: dict[Retention, TierPool] = dict(zip(self._retentions, tier.pools[1:], strict=True))
        self._pending: deque[_PendingTransfer] = deque()
        self._running: set[PagedSequence] = set()
        # For each paired pool, the positions in new resume points that the present step has yet to save.
        self._unsaved: dict[Retention, set[int]] = {retention: set() for retention in self._retentions}

    def admit(self, sequence: PagedSequence, match: PrefixMatch, chunk: int, headroom: int = 0) -> int:
        """Admit a sequence, or return 0 while a longer prefix is being loaded. An idle cache waits for that load."""
        while not (count := self._admit_or_load(sequence, match, chunk, headroom)):
            if self._running or not self._pending:
                return 0
            self.finish_transfers()
            match = self.match(match.sequence)
        self._running.add(sequence)
        return count

    def extend(self, sequence: PagedSequence, count: int) -> bool:
        """Provide pages, after waiting for transfers if their pages are in the way.

        So no request is preempted for a transfer's pages, or is let past a rebuild's limits because of them.
        """
        if not self.excess() and super().extend(sequence, count):
            return True
        self.finish_transfers()
        return super().extend(sequence, count)

    def excess(self) -> str | None:
        self._end_transfers(wait=False)
        return self._excess("running requests and transfers" if self._pending else "running requests")

    def committing(self) -> AbstractContextManager[None]:
        self._end_transfers(wait=False)
        return super().committing()

    def advance(self, sequence: PagedSequence, count: int) -> None:
        super().advance(sequence, count)
        was_prompt = count > 1 and sequence.computed - count < sequence.prompt_length
        if was_prompt or any(self._unsaved.values()):  # A prompt is saved chunk by chunk, and a reply at its end.
            self._save(sequence)

    def release(self, sequence: PagedSequence) -> None:
        super().release(sequence)
        self._running.discard(sequence)

    def resize(self, geometry: Geometry, sequences: Collection[PagedSequence]) -> Relocation:
        self.finish_transfers()
        return super().resize(geometry, sequences)

    def finish_transfers(self) -> None:
        self._end_transfers(wait=True)

    def _keep_resume_point(self, sequence: PagedSequence, is_resumed: bool) -> None:
        super()._keep_resume_point(sequence, is_resumed)
        self._save(sequence)

    def _note_for_tier(self, retention: Retention, positions: Iterable[int]) -> None:
        self._unsaved[retention].update(positions)

    def _save(self, sequence: PagedSequence) -> None:
        """Copy what the tier lacks of a sequence's pages and new resume points.

        This walks the whole path, so it is called only once a step.
        """
        path = sequence.nodes.copy()
        hashes = sequence.page_hashes(len(path), self.page_size)
        full_slots = self._tier_full.reserve(hashes)
        windows = []
        for retention, unsaved in self._unsaved.items():
            positions = sorted(unsaved)
            unsaved.clear()
            window_hashes = [hashes[position] for position in positions]
            slots = self._tier_paired[retention].reserve(window_hashes)
            nodes = [path[positions[index]] for index in slots]
            windows.append(_WindowSave(retention=retention, hashes=window_hashes, slots=slots, nodes=nodes))
        if not full_slots and not any(window.slots for window in windows):
            return
        self._tree.lock(path)
        for window in windows:
            window.retention.lock(window.nodes)

        def end_save(copied: bool) -> None:
            self._tier_full.settle(hashes, full_slots, copied)
            for window in windows:
                self._tier_paired[window.retention].settle(window.hashes, window.slots, copied)
                window.retention.unlock(window.nodes)
            self._tree.unlock(path)

        slots_by_pool = [{path[index].page: slot for index, slot in full_slots.items()}]
        slots_by_pool += [window.slots_by_page() for window in windows]
        self._start(Transfer(Direction.SAVE, tuple(slots_by_pool)), end_save)

    def _admit_or_load(self, sequence: PagedSequence, match: PrefixMatch, chunk: int, headroom: int) -> int:
        """Start a load and return 0 if the tier holds a longer prefix than `match`; otherwise admit the sequence."""
        most_pages = (len(match.sequence.tokens) - 1) // self.page_size
        hashes = match.sequence.page_hashes(most_pages, self.page_size)
        held = len(match.path)
        while held < len(hashes) and hashes[held] in self._tier_full.slots:
            held += 1

        def has_page(retention: Retention, index: int) -> bool:
            return _is_paired(retention, match.path, index) or hashes[index] in self._tier_paired[retention].slots

        end = self._resumable(held, has_page)
        if end > match.resumable:
            loading = any(pending.transfer.direction is Direction.LOAD for pending in self._pending)
            if loading or self._load(sequence, match.path[:end], end, headroom) or self._pending:
                return 0
            if self.states and self.lockable_slots < SLOTS_TO_RESUME:
                return 0  # Running requests soon unlock the snapshots that they read.
        if end < held:
            sequence.branches.add(held)
        return super().admit(sequence, match, chunk, headroom)

    def _load(self, sequence: PagedSequence, path: list[TreeNode], end: int, headroom: int) -> bool:
        """Start to load what `path` lacks for a resume point after `end` pages, if the sequence would then fit.

        The new pages join the tree only when they have arrived.
        """
        windows = [_plan_window_load(retention, path, end) for retention in self._retentions]
        needed = [pages_for(len(sequence.tokens), self.page_size) - sum(bool(node.locks) for node in path) + headroom]
        needed += [len(window.absent) + 1 + window.retention.count_unlocked(window.present) for window in windows]
        if not self._has_room(needed, newcomer=True):
            return False
        self._tree.lock(path)
        for window in windows:
            window.retention.lock(window.present)

        hashes = sequence.page_hashes(end, self.page_size)
        hashes_by_pool = [hashes[len(path) :]]
        hashes_by_pool += [[hashes[index] for index in window.absent] for window in windows]
        self._make_free([len(wanted) for wanted in hashes_by_pool])
        pages_by_pool = [pool.take(len(wanted)) for pool, wanted in zip(self.pools.all, hashes_by_pool, strict=True)]
        full_pages, *window_pages = pages_by_pool

        def end_load(copied: bool) -> None:
            if copied:
                self._graft(sequence, path, full_pages)
                for window, pages in zip(windows, window_pages, strict=True):
                    self._pair_loaded(window, path, pages)
            else:
                for tier_pool, wanted in zip(self._tier.pools, hashes_by_pool, strict=True):
                    tier_pool.forget(wanted)
                self.pools.free(full_pages)
                for window, pages in zip(windows, window_pages, strict=True):
                    self.pools.free_unpaired(window.retention.pool, pages)
                    window.retention.unlock(window.present)
            self._tree.unlock(path)

        slots_by_pool = tuple(
            {page: tier_pool.slots[page_hash] for page, page_hash in zip(pages, wanted, strict=True)}
            for tier_pool, pages, wanted in zip(self._tier.pools, pages_by_pool, hashes_by_pool, strict=True)
        )
        self._start(Transfer(Direction.LOAD, slots_by_pool), end_load)
        return True

    def _graft(self, sequence: PagedSequence, path: list[TreeNode], pages: Sequence[int]) -> None:
        """Lengthen a locked path by loaded full pages. Where a page was computed meanwhile, that one stays."""
        for page in pages:
            key = sequence.key(path, self.page_size)
            if node := self._tree.find(key):
                self._tree.lock([node])
                self.pools.free([page])
            path.append(node or self._tree.insert(key, page))

    def _pair_loaded(self, load: _WindowLoad, path: list[TreeNode], pages: Sequence[int]) -> None:
        """Pair loaded window pages with their full pages, and leave the window as an unlocked resume point."""
        retention = load.retention
        for position, page in zip(load.absent, pages, strict=True):
            if not retention.lock_or_pair(path[position], page):  # It was computed meanwhile.
                self.pools.free_unpaired(retention.pool, [page])
        if window := retention.window_of(path):
            retention.keep(window, worth=len(path))
        retention.unlock(window)

    def _start(self, transfer: Transfer, end: Callable[[bool], None]) -> None:
        self._pending.append(_PendingTransfer(transfer=transfer, copied=self._start_transfer(transfer), end=end))

    def _end_transfers(self, wait: bool) -> None:
        while self._pending and (wait or self._pending[0].copied.done()):
            pending = self._pending.popleft()
            copied = pending.copied.result()
            pending.end(copied)
            pages = [len(slots) for slots in pending.transfer.slots]
            if not copied:
                self._tier.count(failed=1)
            elif pending.transfer.direction is Direction.SAVE:
                self._tier.count(saved=pages)
            else:
                self._tier.count(loaded=pages)
            self.transfers_ended += 1


def _plan_window_load(retention: Retention, path: list[TreeNode], end: int) -> _WindowLoad:
    positions = range(retention.window_start(end), end)
    return _WindowLoad(
        retention=retention,
        present=[path[index] for index in positions if _is_paired(retention, path, index)],
        absent=[index for index in positions if not _is_paired(retention, path, index)],
    )


def _is_paired(retention: Retention, path: list[TreeNode], index: int) -> bool:
    return index < len(path) and retention.pool.is_paired(path[index].page)
