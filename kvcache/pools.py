"""The page allocator: which page ids are taken in each pool, and which pages pair with which full page.

Callers name a page by its id in the full pool alone. Nothing here looks at a token or a tensor.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

UNPAIRED = -1

Moves = dict[int, int]
"""The new ids of the pages that a resize moves, by their old ids."""


class OutOfPages(Exception):
    """A pool has fewer free pages than were asked for."""


class PageError(RuntimeError):
    """A page was freed twice, or was used as if it were paired. This is always a bug in the caller."""


class PagePool:
    """Hands out the ids 0 to size - 1. Freed pages are reused first, so memory that is not needed is never touched."""

    def __init__(self, size: int) -> None:
        self._free = list(reversed(range(size)))
        self._taken = bytearray(size)
        self._retired: list[int] = []

    @property
    def size(self) -> int:
        return len(self._taken)

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def used(self) -> int:
        return len(self._taken) - len(self._free)

    def resize(self, size: int) -> Moves:
        """Change the pool's size. Pages in use beyond `size` take the ids of free pages within it."""
        assert not self._retired, "frees are still grouped"
        if self.used > size:
            raise OutOfPages(f"{self.used} pages are in use, which is more than {size}")
        stranded = [page for page in range(size, self.size) if self._taken[page]]
        added = reversed(range(self.size, size))
        self._free = [*added, *(page for page in self._free if page < size)]
        self._taken = self._taken[:size].ljust(size, b"\0")
        return dict(zip(stranded, self.take(len(stranded)), strict=True))

    def take(self, count: int) -> list[int]:
        if count > len(self._free):
            raise OutOfPages(f"{count} pages wanted, {len(self._free)} free")
        pages = self._free[: -count - 1 : -1]
        del self._free[len(self._free) - count :]
        for page in pages:
            self._taken[page] = True
        return pages

    def retire(self, pages: Sequence[int]) -> None:
        """Give pages back. They can be taken again after the next `flush`."""
        for page in pages:
            if not self._taken[page]:
                raise PageError(f"page {page} is already free")
            self._taken[page] = False
        self._retired += map(int, pages)

    def flush(self) -> None:
        if self._retired:
            self._free += reversed(self._retired)
            self._retired.clear()


class PairedPool(PagePool):
    """A pool other than the full one. Each of its cached pages is the partner of one full page."""

    def __init__(self, size: int, full_pages: int) -> None:
        super().__init__(size)
        self.partner_of = np.full(full_pages, UNPAIRED, np.int32)  # by full page

    def is_paired(self, full_page: int) -> bool:
        return self.partner_of.item(full_page) != UNPAIRED

    def pair(self, full_page: int, partner: int) -> None:
        if self.is_paired(full_page):
            raise PageError(f"page {full_page} already has a partner")
        self.partner_of[full_page] = partner

    def unpair(self, full_page: int) -> int:
        """Take a full page's partner from it, and return that partner."""
        partner: int = self.partner_of.item(full_page)
        if partner == UNPAIRED:
            raise PageError(f"page {full_page} has no partner")
        self.partner_of[full_page] = UNPAIRED
        return partner

    def resize_with(self, size: int, full_pages: int, full_moves: Moves) -> Moves:
        """Change the pool's size just after the full pool has changed its own. Partners stay partners."""
        moves = self.resize(size)
        for page in np.flatnonzero(self.partner_of >= size):
            self.partner_of[page] = moves[self.partner_of.item(page)]
        self.partner_of[list(full_moves.values())] = self.partner_of[list(full_moves)]
        added = np.full(max(0, full_pages - len(self.partner_of)), UNPAIRED, np.int32)
        self.partner_of = np.concatenate([self.partner_of[:full_pages], added])
        return moves


class PageAllocator:
    """All pools of one cache. A new page is taken in every pool at once, and its partners can be freed before it.

    The exception is a state pool, which comes last. Only the few pages that end in a snapshot have a partner there.
    """

    def __init__(self, sizes: Sequence[int], has_state_pool: bool = False) -> None:
        full_pages, *paired_sizes = sizes
        self.full = PagePool(full_pages)
        self.paired = [PairedPool(size, full_pages) for size in paired_sizes]
        self.all: list[PagePool] = [self.full, *self.paired]
        self._with_every_page = self.paired[:-1] if has_state_pool else self.paired
        self._grouping = False

    def allocate(self, count: int) -> Sequence[int]:
        """Take full pages, each with its partners. If any pool is short, nothing is taken."""
        for pool in self.full, *self._with_every_page:
            if pool.free < count:
                raise OutOfPages(f"{count} pages wanted, {pool.free} free")
        pages = self.full.take(count)
        for pool in self._with_every_page:
            for page, partner in zip(pages, pool.take(count), strict=True):
                pool.partner_of[page] = partner
        return pages

    def free(self, pages: Sequence[int]) -> None:
        """Free full pages, with any partners that they still have."""
        self.full.retire(pages)
        for pool in self.paired:
            pool.retire([pool.unpair(page) for page in pages if pool.is_paired(page)])
        self._flush()

    def free_partners(self, pool: PairedPool, full_pages: Iterable[int]) -> None:
        """Free the partners that these full pages have in `pool`. The full pages stay."""
        self.free_unpaired(pool, [pool.unpair(page) for page in full_pages])

    def free_unpaired(self, pool: PairedPool, pages: Sequence[int]) -> None:
        """Free pages of `pool` that are the partner of no full page."""
        pool.retire(pages)
        self._flush()

    def resize(self, sizes: Sequence[int]) -> tuple[Moves, ...]:
        """Change the size of every pool, and return the pages that moved in each."""
        full_pages, *paired_sizes = sizes
        full_moves = self.full.resize(full_pages)
        paired_moves = [
            pool.resize_with(size, full_pages=full_pages, full_moves=full_moves)
            for pool, size in zip(self.paired, paired_sizes, strict=True)
        ]
        return full_moves, *paired_moves

    @contextmanager
    def grouped_frees(self) -> Iterator[None]:
        """Hold back the pages that are freed inside, and return them to their pools together at the end."""
        was_grouping = self._grouping
        self._grouping = True
        try:
            yield
        finally:
            self._grouping = was_grouping
            self._flush()

    def _flush(self) -> None:
        if not self._grouping:
            for pool in self.all:
                pool.flush()
