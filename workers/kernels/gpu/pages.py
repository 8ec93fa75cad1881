"""Page tables and page moves for the paged KV cache.

The page tables stay on the device, and hold addresses. The other kernels know only those addresses, and nothing of
slabs, so a rebuild changes nothing that a CUDA graph holds.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from kvcache.geometry import pages_for
from kvcache.pools import Moves
from kvcache.slabs import MAX_SLABS, KVStorage, Slabs
from workers.batch import PageChanges
from workers.kernels.gpu.chip import cdiv
from workers.kernels.transfer import upload

_BLOCK = 1024
_MOVE_BLOCK = 8192


@triton.jit
def entry_pointers(
    pages: tl.tensor, number: tl.tensor, present: tl.tensor, like: tl.tensor, PER_PAGE: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Return pointers to a request's KV entries with the given `number`, which is a scalar or 1-D.

    `pages` points to the request's page addresses. The result has the pointer type of `like`, and is for a region at
    the start of the page, so the caller adds its layer's offset. A page holds PER_PAGE entries of SIZE elements.
    """
    page = tl.load(pages + number // PER_PAGE, present, 0).to(like.dtype)
    return tl.multiple_of(page, 16) + number % PER_PAGE * SIZE  # without the hint, no vector loads


@triton.jit(do_not_specialize=["first", "count"])
def _page_addresses_kernel(
    target: tl.tensor,
    words: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    slabs: tl.tensor,
    SLABS: tl.constexpr,
    SLAB_PAGES: tl.constexpr,
    PAGE_BYTES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    page = tl.load(words + first + index, index < count, 0).to(tl.int64)
    valid = (page >= 0) & (page // SLAB_PAGES < SLABS)  # behind a request's window, an id may be anything
    slab = tl.load(slabs + page // SLAB_PAGES, valid, 0)
    tl.store(target + tl.load(words + index, index < count, 0), slab + page % SLAB_PAGES * PAGE_BYTES, index < count)


def _write_addresses(target: torch.Tensor, words: torch.Tensor, slabs: Slabs, *, row: int) -> None:
    """Write the addresses of the pages `words[row]` to the places `words[0]` of `target`."""
    count = words.shape[1]
    _page_addresses_kernel[(cdiv(count, _BLOCK),)](
        target=target,
        words=words,
        first=row * count,
        count=count,
        slabs=slabs.addresses,
        SLABS=MAX_SLABS,
        SLAB_PAGES=slabs.slab_pages,
        PAGE_BYTES=slabs.page_elements * slabs.dtype.itemsize,
        BLOCK=_BLOCK,
    )


class DevicePageTables:
    """The page addresses of `slots` requests of up to `max_length` tokens, in each pool."""

    def __init__(self, storage: KVStorage, slots: int, max_length: int) -> None:
        self.slots = slots
        self.max_length = max_length
        self.device = storage.device
        self.page_size = storage.layout.page_size
        self.pool_count = len(storage.layout.pools)
        self.width = pages_for(max_length, self.page_size)
        self.addresses = {pool: slabs.addresses.new_zeros(slots * self.width) for pool, slabs in storage.pools.items()}
        self._storage = storage
        storage.move_pages = _move

    def update(self, changes: PageChanges) -> None:
        """Queue the changes behind the steps that still need the old entries."""
        if changes:
            places = changes.slots * self.width + changes.indices
            words = upload(np.vstack([places, changes.ids], dtype=np.int32), self.device)
            for pool, slabs in self._storage.pools.items():
                _write_addresses(self.addresses[pool], words, slabs, row=1 + pool)


@triton.jit
def _move_pages_kernel(pairs: tl.tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Copy one block of one page, in 32-bit words. `pairs` holds a source and a target address for each move."""
    source = tl.multiple_of(tl.load(pairs + 2 * tl.program_id(0)).to(tl.pointer_type(tl.int32)), 16)
    target = tl.multiple_of(tl.load(pairs + 2 * tl.program_id(0) + 1).to(tl.pointer_type(tl.int32)), 16)
    words = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + words, tl.load(source + words, words < WORDS), words < WORDS)


def _move(slabs: Slabs, moves: Moves) -> None:
    """Copy pages within a pool. All are copied at once, so no move's target may be another's source."""
    if not moves:
        return
    ids = np.array(list(moves.items())).ravel()
    pairs = slabs.addresses.new_empty(len(ids))
    _write_addresses(pairs, upload(np.vstack([np.arange(len(ids)), ids], dtype=np.int32), pairs.device), slabs, row=1)
    words = slabs.page_elements * slabs.dtype.itemsize // 4
    grid = (len(moves), cdiv(words, _MOVE_BLOCK))
    _move_pages_kernel[grid](pairs=pairs, WORDS=words, BLOCK=_MOVE_BLOCK, num_warps=8)
