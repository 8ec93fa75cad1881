"""Page tables and page moves for the paged KV cache.

The page tables stay on the device, and hold addresses. The other kernels know only those addresses, and nothing of
slabs, so a rebuild changes nothing that a CUDA graph holds. The state pool has no page table: each step looks up the
addresses of its rows' slots.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from kvcache.geometry import pages_for
from kvcache.layout import FULL_POOL, Region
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


@triton.jit
def _state_pointer(address: tl.tensor, region: tl.tensor) -> tl.tensor:
    """Return a pointer to a region of a state slot. `address` points to the slot's address."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(tl.float32)), 16) + region


@triton.jit
def load_state(
    slots: tl.tensor, row: tl.tensor, region: tl.tensor, elements: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Load elements of a region of a row's source, or zeros if it has none. `slots` is from `state_addresses`."""
    source = slots + 2 * row
    return tl.load(_state_pointer(source, region) + elements, tl.where(tl.load(source) != 0, inside, False), 0.0)


@triton.jit
def store_state(
    slots: tl.tensor, row: tl.tensor, region: tl.tensor, elements: tl.tensor, inside: tl.tensor, values: tl.tensor
) -> None:
    """Store elements of a region of a row's target."""
    tl.store(_state_pointer(slots + 2 * row + 1, region) + elements, values, inside)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["ids"])
def _page_addresses_kernel(
    target: tl.tensor,
    places: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    slabs: tl.tensor,
    SLABS: tl.constexpr,
    SLAB_PAGES: tl.constexpr,
    PAGE_BYTES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    page = tl.load(ids + index, index < count, 0).to(tl.int64)
    valid = (page >= 0) & (page // SLAB_PAGES < SLABS)  # behind a request's window, an id may be anything
    address = tl.load(slabs + page // SLAB_PAGES, valid, 0) + page % SLAB_PAGES * PAGE_BYTES
    place = index if places is None else tl.load(places + index, index < count, 0)
    tl.store(target + place, tl.where(valid, address, 0), index < count)


def _addresses_of(ids: torch.Tensor, slabs: Slabs) -> torch.Tensor:
    target = slabs.addresses.new_empty(ids.shape)
    _write_addresses(target, ids, slabs, places=None)
    return target


def _write_addresses(target: torch.Tensor, ids: torch.Tensor, slabs: Slabs, *, places: torch.Tensor | None) -> None:
    """Write the addresses of the pages `ids` to `places` of `target`, or else in order. A negative id gives 0."""
    count = ids.numel()
    _page_addresses_kernel[(cdiv(count, _BLOCK),)](
        target=target,
        places=places,
        ids=ids,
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
        self.addresses = {
            pool: slabs.addresses.new_zeros(slots * self.width)
            for pool, slabs in storage.pools.items()
            if not storage.layout.pools[pool].is_recurrent
        }
        self.host_addresses = torch.zeros(
            slots * self.width if storage.host_part else 0, dtype=torch.int64, device=self.device
        )
        self.has_states = any(pool.is_recurrent for pool in storage.layout.pools)
        self._storage = storage
        storage.move_pages = _move

    def update(self, changes: PageChanges) -> None:
        """Queue the changes behind the steps that still need the old entries."""
        if changes:
            places = changes.slots * self.width + changes.indices
            words = upload(np.vstack([places, changes.ids], dtype=np.int32), self.device)
            for pool, addresses in self.addresses.items():
                _write_addresses(addresses, words[1 + pool], self._storage.pools[pool], places=words[0])
            if self._storage.host_part:
                _write_addresses(self.host_addresses, words[1 + FULL_POOL], self._storage.host_part, places=words[0])

    def of(self, region: Region) -> torch.Tensor:
        """Return the addresses of the pages, or of their parts in host memory, in which a region lies."""
        return self.host_addresses if region.is_on_host else self.addresses[region.pool]

    def state_addresses(self, state_slots: torch.Tensor) -> torch.Tensor:
        """Return where each row's source and target lie when the device comes to this launch. `NO_STATE` gives 0."""
        return _addresses_of(state_slots, self._storage.pools[self.pool_count - 1])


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
    pairs = _addresses_of(upload(np.array(list(moves.items()), np.int32), slabs.addresses.device), slabs)
    words = slabs.page_elements * slabs.dtype.itemsize // 4
    grid = (len(moves), cdiv(words, _MOVE_BLOCK))
    _move_pages_kernel[grid](pairs=pairs, WORDS=words, BLOCK=_MOVE_BLOCK, num_warps=8)
