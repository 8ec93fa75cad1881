"""Page tables and page moves for the paged KV cache.

Each step turns its page ids into addresses before anything else. The other kernels know only those addresses, and
nothing of slabs, so a rebuild changes nothing that a CUDA graph holds.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from kvcache.pools import Moves
from kvcache.slabs import MAX_SLABS, KVStorage, Slabs
from workers.batch import Batch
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
    ids: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    slabs: tl.tensor,
    SLABS: tl.constexpr,
    SLAB_PAGES: tl.constexpr,
    PAGE_BYTES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    page = tl.load(ids + first + columns, columns < count, 0).to(tl.int64)
    valid = (page >= 0) & (page // SLAB_PAGES < SLABS)  # behind a request's window, an id may be anything
    slab = tl.load(slabs + page // SLAB_PAGES, valid, 0)
    tl.store(target + columns, slab + page % SLAB_PAGES * PAGE_BYTES, columns < count)


def _write_addresses(target: torch.Tensor, ids: torch.Tensor, slabs: Slabs, *, first: int, count: int) -> None:
    """Write the addresses of the pages `ids[first : first + count]` to the start of `target`."""
    _page_addresses_kernel[(cdiv(count, _BLOCK),)](
        target=target,
        ids=ids,
        first=first,
        count=count,
        slabs=slabs.addresses,
        SLABS=MAX_SLABS,
        SLAB_PAGES=slabs.slab_pages,
        PAGE_BYTES=slabs.page_elements * slabs.dtype.itemsize,
        BLOCK=_BLOCK,
    )


def empty_tables(storage: KVStorage, columns: int) -> dict[int, torch.Tensor]:
    """Allocate a table of `columns` page addresses for each pool."""
    return {pool: slabs.addresses.new_empty(columns) for pool, slabs in storage.pools.items()}


def fill_tables(batch: Batch, storage: KVStorage, address_tables: dict[int, torch.Tensor]) -> None:
    """Upload the batch's page ids, and write their addresses to `address_tables`."""
    ids = upload(batch.pages.ravel(), storage.device)
    columns = batch.pages.shape[1]
    for pool, slabs in storage.pools.items():
        _write_addresses(address_tables[pool], ids, slabs, first=pool * columns, count=columns)


@triton.jit
def _move_pages_kernel(pairs: tl.tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Copy one block of one page, in 32-bit words. `pairs` holds a source and a target address for each move."""
    source = tl.multiple_of(tl.load(pairs + 2 * tl.program_id(0)).to(tl.pointer_type(tl.int32)), 16)
    target = tl.multiple_of(tl.load(pairs + 2 * tl.program_id(0) + 1).to(tl.pointer_type(tl.int32)), 16)
    words = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + words, tl.load(source + words, words < WORDS), words < WORDS)


def move(slabs: Slabs, moves: Moves) -> None:
    """Copy pages within a pool. All are copied at once, so no move's target may be another's source."""
    if not moves:
        return
    ids = upload(np.array(list(moves.items()), np.int32).ravel(), slabs.addresses.device)
    pairs = slabs.addresses.new_empty(len(ids))
    _write_addresses(pairs, ids, slabs, first=0, count=len(ids))
    words = slabs.page_elements * slabs.dtype.itemsize // 4
    grid = (len(moves), cdiv(words, _MOVE_BLOCK))
    _move_pages_kernel[grid](pairs=pairs, WORDS=words, BLOCK=_MOVE_BLOCK, num_warps=8)
