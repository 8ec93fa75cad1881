"""The pools of a KV cache, what each layer stores in them, and where that lies inside a page.

A model declares a list of pools. Everything that exists once per pool, such as sizes, page tables and usage, is a
sequence in the order of that list, and a pool is named by its index there.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

from kvcache.dtype import DType

FULL_POOL = 0
"""The first pool keeps whole prefixes, and the prefix tree indexes its pages. The others pair theirs with those."""


@dataclass(frozen=True)
class PoolSpec:
    """One pool of pages, with its element type and its retention rule."""

    name: str
    dtype: DType
    window: int | None = None
    """The retention rule: a request needs the pages of its last `window` tokens, or with None all of its pages."""
    is_recurrent: bool = False
    """If set, a page is a state slot, which sums up all tokens before some position. Such a pool comes last."""

    def first_needed_page(self, whole_pages: int, page_size: int) -> int:
        """Return the first page that the token after `whole_pages` pages needs."""
        if self.is_recurrent:
            return max(0, whole_pages - 1)
        if self.window is None:
            return 0
        return max(0, (whole_pages * page_size - self.window + 1) // page_size)


@dataclass(frozen=True)
class Entry:
    """One thing that a layer stores for every `tokens` tokens, such as a key and a value for each KV head."""

    pool: int
    shape: tuple[int, ...]
    tokens: int = 1
    is_on_host: bool = False  # with HiSparse, a full page has a second part in host memory

    def elements_per_page(self, page_size: int) -> int:
        return page_size // self.tokens * prod(self.shape)


@dataclass(frozen=True)
class LayerCache:
    """What one layer needs of the cache: its own entries, or else the index of the layer whose entries it reads."""

    entries: tuple[Entry, ...] = ()
    reads: int | None = None


@dataclass(frozen=True)
class Region:
    """The elements of every page of `pool` that hold one layer's entries."""

    pool: int
    start: int
    stop: int
    is_on_host: bool = False  # it lies in the page's part in host memory


@dataclass(frozen=True)
class CacheLayout:
    """One rank's KV cache. A page holds all layers of its pool side by side, so that it moves in one copy."""

    pools: tuple[PoolSpec, ...]
    layers: tuple[LayerCache, ...]
    page_size: int

    def page_elements(self, pool: int, on_host: bool = False) -> int:
        return self._elements(_entries_of(self.layers), pool, on_host)

    def page_bytes(self, pool: int, on_host: bool = False) -> int:
        return self.page_elements(pool, on_host) * self.pools[pool].dtype.bytes

    def region(self, layer: int, index: int = 0) -> Region:
        """Return where `layer` finds its entry number `index` within a page."""
        if (owner := self.layers[layer].reads) is not None:
            return self.region(owner, index)
        entries = self.layers[layer].entries
        entry = entries[index]
        earlier_entries = [*_entries_of(self.layers[:layer]), *entries[:index]]
        start = self._elements(earlier_entries, entry.pool, entry.is_on_host)
        stop = start + entry.elements_per_page(self.page_size)
        return Region(pool=entry.pool, start=start, stop=stop, is_on_host=entry.is_on_host)

    def _elements(self, entries: Iterable[Entry], pool: int, on_host: bool) -> int:
        in_part = (entry for entry in entries if entry.pool == pool and entry.is_on_host == on_host)
        return sum(entry.elements_per_page(self.page_size) for entry in in_part)


def _entries_of(layers: Iterable[LayerCache]) -> list[Entry]:
    return [entry for layer in layers for entry in layer.entries]
