"""The host tier: one file in memory, which holds copies of KV cache pages and the index that finds them by hash.

The file outlives the group that fills it, and any rank may be killed at any moment. So a slot loses its hash before
it is written, and gets the new one only once every rank has copied its part.
"""

import hashlib
import mmap
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvcache.geometry import PageCost, pages_for
from kvcache.layout import FULL_POOL
from kvcache.sizing import MIN_TOKENS_PER_SNAPSHOT, SizingError

PageHash = bytes
"""A page's SHA-256, over its own tokens, all tokens before it and the cache salt."""


@dataclass(frozen=True)
class TierUsage:
    """What a tier holds and has copied. The totals cover all groups that have used the tier."""

    used_bytes: int = 0
    full_tokens: int = 0
    window_tokens: int = 0
    saved_bytes: int = 0
    loaded_bytes: int = 0
    failed_transfers: int = 0
    snapshots: int = 0

    @classmethod
    def read(cls, header: bytes) -> Self:
        """Parse the file's first `HEADER.itemsize` bytes."""
        record = np.frombuffer(header, HEADER, count=1)[0]
        return cls(**{field.name: int(record[field.name]) for field in fields(cls)})


HEADER = np.dtype([("identity", "V32"), *((field.name, np.int64) for field in fields(TierUsage))])
_RECORD = np.dtype([("hash", "V32"), ("last_use", np.int64)])  # A last use of 0 marks an empty slot.


@dataclass(frozen=True)
class TierLayout:
    """The order of the file: the index, then a share for each rank, which holds its part of each pool's pages."""

    cost: PageCost
    slots: tuple[int, ...]  # by pool

    @classmethod
    def within(cls, size: int, cost: PageCost, tp_size: int) -> Self:
        """Divide `size` bytes among the pools. Raises a `SizingError` if they cannot hold one prefix."""
        if cost.host_bytes:  # A slot holds both parts of a full page.
            cost = replace(cost, page_bytes=(cost.page_bytes[FULL_POOL] + cost.host_bytes, *cost.page_bytes[1:]))
        # Resume points cover a quarter of a long prompt and all of a short one. In a model with only sliding-window
        # layers a full page is merely a hash, so the tier can afford many.
        proportions = cost.pages_by_pool(full_pages=2 if cost.full_bytes else 16, window_pages=1)
        if cost.window is None:
            proportions = cost.pages_by_pool(full_pages=1, window_pages=0)
        if cost.state_bytes:  # Snapshots get as many bytes as the full pages, as they do on the device.
            pages = max(MIN_TOKENS_PER_SNAPSHOT // cost.page_size, cost.pages_per_state)
            proportions = (*(pages * count for count in proportions[:-1]), 1)
        unit_bytes = tp_size * cost.bytes(proportions) + sum(proportions) * _RECORD.itemsize
        overhead = HEADER.itemsize + (1 + tp_size) * mmap.ALLOCATIONGRANULARITY
        least = overhead + unit_bytes * (pages_for(cost.window or 0, cost.page_size) + 1)
        if size < least:
            raise SizingError(f"host_cache is {size:,} bytes; it must be at least {least:,} to hold one prefix")
        units = (size - overhead) // unit_bytes
        return cls(cost=cost, slots=tuple(units * count for count in proportions))

    @property
    def index_bytes(self) -> int:
        return _mappable(HEADER.itemsize + sum(self.slots) * _RECORD.itemsize)

    def share(self, rank: int) -> range:
        """Return the bytes of the file that belong to one rank."""
        size = _mappable(self.cost.bytes(self.slots))
        return range(self.index_bytes + rank * size, self.index_bytes + (rank + 1) * size)

    def offset(self, pool: int, slot: int) -> int:
        """Return where a slot begins within a rank's share."""
        page_bytes = self.cost.page_bytes
        return sum(self.slots[earlier] * page_bytes[earlier] for earlier in range(pool)) + slot * page_bytes[pool]


class TierPool:
    """One pool's slots in the tier, evicted in LRU order.

    Hashes are always given in order of position, so that a prefix is evicted from its far end.
    """

    def __init__(self, records: NDArray[np.void]) -> None:
        self._hashes = records["hash"]
        self._last_use = records["last_use"]
        coldest_first = self._last_use.argsort(kind="stable").tolist()
        empty = int((self._last_use == 0).sum())
        self._free: list[int] = coldest_first[:empty][::-1]
        self._filling: dict[PageHash, int] = {}
        self.slots: OrderedDict[PageHash, int] = OrderedDict(
            (self._hashes.item(slot), slot) for slot in coldest_first[empty:]
        )
        self._clock = int(self._last_use.max(initial=0))

    def reserve(self, hashes: Sequence[PageHash]) -> dict[int, int]:
        """Reserve slots for those of `hashes` that have none, and return them by index into `hashes`.

        It reserves as many as it can without evicting any other of `hashes`.
        """
        room = len(self._free) + len(self.slots) - self._touch(hashes)
        missing = [index for index, each in enumerate(hashes) if each not in self.slots and each not in self._filling]
        for index in missing[:room]:
            if not self._free:
                self.forget([next(iter(self.slots))])
            self._filling[hashes[index]] = self._free.pop()
        return {index: self._filling[hashes[index]] for index in missing[:room]}

    def settle(self, hashes: Sequence[PageHash], reserved: Iterable[int], copied: bool) -> None:
        """End what `reserve` began: publish the slots if their pages were copied, and free them if not."""
        for index in reserved:
            page_hash = hashes[index]
            slot = self._filling.pop(page_hash)
            if copied:
                self._hashes[slot] = page_hash
                self.slots[page_hash] = slot
            else:
                self._free.append(slot)
        self._touch(hashes)

    def forget(self, hashes: Iterable[PageHash]) -> None:
        for page_hash in hashes:
            if (slot := self.slots.pop(page_hash, None)) is not None:
                self._last_use[slot] = 0
                self._free.append(slot)

    def _touch(self, hashes: Sequence[PageHash]) -> int:
        """Count those of `hashes` that the tier holds as just used, and return how many they are."""
        held = [page_hash for page_hash in reversed(hashes) if page_hash in self.slots]
        for page_hash in held:
            self.slots.move_to_end(page_hash)
        self._last_use[[self.slots[page_hash] for page_hash in held]] = self._clock + 1 + np.arange(len(held))
        self._clock += len(held)
        return len(held)


class HostTier:
    """The tier's index, as rank 0 keeps it in `memory`. Whatever was stored under another `identity` is dropped."""

    def __init__(self, memory: mmap.mmap | bytearray, layout: TierLayout, tp_size: int, identity: str) -> None:
        self._cost = layout.cost
        self._tp_size = tp_size
        self._header = np.frombuffer(memory, HEADER, count=1)
        records = np.frombuffer(memory, _RECORD, count=sum(layout.slots), offset=HEADER.itemsize)
        digest = hashlib.sha256(repr((identity, layout, tp_size)).encode()).digest()
        if self._header["identity"].item() != digest:
            # The identity goes first, so that a kill cannot leave a half-cleared index that looks valid.
            self._header["identity"] = bytes(len(digest))
            records["last_use"] = 0
            self._header["identity"] = digest
        edges = accumulate(layout.slots, initial=0)
        self.pools = [TierPool(records[start:stop]) for start, stop in pairwise(edges)]
        self.count()

    def count(self, saved: Sequence[int] = (), loaded: Sequence[int] = (), failed: int = 0) -> None:
        """Bring the header's `TierUsage` up to date. `saved` and `loaded` are pages, by pool."""
        header = self._header
        held = [len(pool.slots) for pool in self.pools]
        header["used_bytes"] = self._bytes(held)
        header["full_tokens"] = held[FULL_POOL] * self._cost.page_size
        header["window_tokens"] = self._cost.window_count(held) * self._cost.page_size
        header["snapshots"] = self._cost.state_count(held)
        header["saved_bytes"] += self._bytes(saved)
        header["loaded_bytes"] += self._bytes(loaded)
        header["failed_transfers"] += failed

    def _bytes(self, pages: Sequence[int]) -> int:
        return self._tp_size * self._cost.bytes(pages) if pages else 0


def _mappable(size: int) -> int:
    """Round up to a size at which a mapping may begin."""
    return pages_for(size, mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
