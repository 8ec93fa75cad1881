"""Finding and moving pages.

Each step turns its page ids into addresses before anything else. The other kernels know only those addresses, and
nothing of slabs, so a rebuild changes nothing that a graph holds.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from kvcache.pools import Moves
from kvcache.slabs import MOST_SLABS, KVStorage, Slabs
from workers.batch import Batch
from workers.kernels.gpu.chip import cdiv
from workers.kernels.transfer import upload

_BLOCK = 1024
_MOVE_BLOCK = 8192


@triton.jit
def entry_at(
    pages: tl.tensor, number: tl.tensor, present: tl.tensor, like: tl.tensor, PER_PAGE: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Where a request's entries of these numbers would lie in a region at the start of the page. At most 1-D."""
    page = tl.load(pages + number // PER_PAGE, present, 0).to(like.dtype)
    return tl.multiple_of(page, 16) + number % PER_PAGE * SIZE  # without the hint, no vector loads


@triton.jit(do_not_specialize=["first", "count"])
def _locate(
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
    named = (page >= 0) & (page // SLAB_PAGES < SLABS)  # behind a request's window, an id may be anything
    slab = tl.load(slabs + page // SLAB_PAGES, named, 0)
    tl.store(target + columns, slab + page % SLAB_PAGES * PAGE_BYTES, columns < count)


def _addresses(target: torch.Tensor, ids: torch.Tensor, first: int, count: int, slabs: Slabs) -> None:
    page_bytes = slabs.page_elements * slabs.dtype.itemsize
    _locate[(cdiv(count, _BLOCK),)](
        target, ids, first, count, slabs.addresses, MOST_SLABS, slabs.slab_pages, page_bytes, _BLOCK
    )


def tables(storage: KVStorage, columns: int) -> dict[int, torch.Tensor]:
    return {pool: slabs.addresses.new_empty(columns) for pool, slabs in storage.pools.items()}


def locate(batch: Batch, storage: KVStorage, into: dict[int, torch.Tensor]) -> None:
    ids, columns = upload(batch.pages.ravel(), storage.device), batch.pages.shape[1]
    for pool, slabs in storage.pools.items():
        _addresses(into[pool], ids, pool * columns, columns, slabs)


@triton.jit
def _move(pairs: tl.tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    source = tl.multiple_of(tl.load(pairs + 2 * tl.program_id(0)).to(tl.pointer_type(tl.int32)), 16)
    target = tl.multiple_of(tl.load(pairs + 2 * tl.program_id(0) + 1).to(tl.pointer_type(tl.int32)), 16)
    words = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + words, tl.load(source + words, words < WORDS), words < WORDS)


def move(slabs: Slabs, moves: Moves) -> None:
    """All at once: no move's target is another's source."""
    if moves:
        ids = upload(np.array(list(moves.items()), np.int32).ravel(), slabs.addresses.device)
        pairs, words = slabs.addresses.new_empty(len(ids)), slabs.page_elements * slabs.dtype.itemsize // 4
        _addresses(pairs, ids, 0, len(ids), slabs)
        _move[len(moves), cdiv(words, _MOVE_BLOCK)](pairs, words, _MOVE_BLOCK, num_warps=8)
