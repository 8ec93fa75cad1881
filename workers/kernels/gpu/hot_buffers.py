"""HiSparse on a GPU: between the indexer and attention, kernels find an address for every entry that was selected.

`workers.kernels.hot_buffers` has the same rules in plain form. A prompt's rows select each entry many times over, so
here all of a prompt's entries of the layer are first copied to a staging area, while that has room.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from kvcache.layout import Region
from workers.kernels.gpu.chip import Chip, block_size, cdiv
from workers.kernels.gpu.device_batch import DeviceBatch
from workers.kernels.gpu.pages import DevicePageTables, entry_pointers
from workers.kernels.gpu.ranking import write_top_k
from workers.kernels.gpu.slot_counters import SlotCounters, count_traffic
from workers.kernels.interface import HotBufferShape
from workers.kernels.slot_table import EMPTY
from workers.kernels.transfer import upload
from workers.status import SlotTraffic

_BLOCK = 2048
_COPY_ELEMENTS = 8192
_STAGING_PROGRAMS = 32

_ON_HOST = tl.constexpr(-1)
"""The place of an entry, or of a prompt's entries, for which the device has no room."""


@triton.jit
def _staging_start(
    request: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    CAPACITY: tl.constexpr,
    SPAN: tl.constexpr,
    TOP_K: tl.constexpr,
    RATE: tl.constexpr,
    REQUESTS_BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return where a prompt's entries begin in the staging area, after those of the prompts before it.

    A short chunk of a long prompt is not staged, since it reads fewer entries than that would copy.
    """
    other = tl.arange(0, REQUESTS_BLOCK)
    stops = tl.load(starts + other + 1, other <= request, 0)
    rows = stops - tl.load(starts + other, other <= request, 0)
    counts = (tl.load(positions + stops - 1, rows > SPAN, -1) + 1) // RATE
    counts = tl.where(rows * TOP_K > counts, counts, 0)
    own = tl.sum(tl.where(other == request, counts, 0), 0)
    stop = tl.sum(counts, 0)
    return tl.where((own > 0) & (stop <= CAPACITY), stop - own, _ON_HOST)


@triton.jit
def _claim_entries_kernel(
    places: tl.tensor,  # [rows, TOP_K]: gets a slot, a slot plus SIZE if it must be fetched, or _ON_HOST
    staging_starts: tl.tensor,  # [requests]
    chosen: tl.tensor,
    live_rows: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    table_width: tl.tensor,
    counters: tl.tensor,
    owners: tl.tensor,  # [request slots, SIZE]
    last_use: tl.tensor,  # the same: a position
    slot_of: tl.tensor,  # [request slots, CAPACITY]; this and the next two are scratch space
    staleness: tl.tensor,  # [request slots, SIZE]
    victims: tl.tensor,  # the same
    ENTRY_BYTES: tl.constexpr,
    CAPACITY: tl.constexpr,  # the entries of the longest request
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    RATE: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_K_BLOCK: tl.constexpr,
    REQUESTS_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Give slots of one request's buffer to the entries that its rows have selected, one row after another."""
    request = tl.program_id(0)
    first_row = tl.load(starts + request)
    if first_row >= tl.load(live_rows):
        return
    stop_row = tl.load(starts + request + 1)
    now = tl.load(positions + first_row)
    request_slot = (tl.load(table_starts + first_row) // table_width).to(tl.int64)
    owners += request_slot * SIZE
    last_use += request_slot * SIZE
    staleness += request_slot * SIZE
    victims += request_slot * SIZE
    slot_of += request_slot * CAPACITY
    for start in range(0, SIZE, BLOCK):
        index = start + tl.arange(0, BLOCK)
        owner = tl.load(owners + index, index < SIZE, -1)
        is_rewritten = owner >= now // RATE  # It was made from a draft that was rejected.
        tl.store(slot_of + owner, index, (owner >= 0) & ~is_rewritten)
        tl.store(owners + index, -1, is_rewritten)
    if stop_row - first_row > SPAN:
        staging_start = _staging_start(request, starts, positions, CAPACITY, SPAN, TOP_K, RATE, REQUESTS_BLOCK)
        tl.store(staging_starts + request, staging_start)
        all_entries = (tl.load(positions + stop_row - 1) + 1) // RATE
        read = tl.where(staging_start >= 0, all_entries, (stop_row - first_row) * tl.minimum(all_entries, TOP_K))
        count_traffic(counters, 0 * read, 0 * read, read.to(tl.int64) * ENTRY_BYTES)
        return

    tl.store(staging_starts + request, _ON_HOST)
    choice = tl.arange(0, TOP_K_BLOCK)
    for row in range(first_row, stop_row):
        tl.debug_barrier()
        present = choice < tl.minimum((tl.load(positions + row) + 1) // RATE, TOP_K)
        number = tl.load(chosen + row * TOP_K + choice, present, 0)
        slot = tl.load(slot_of + number, present, 0)  # It may be left over from anything, so the owner must agree.
        is_hit = present & (tl.load(owners + slot, present, -1) == number)
        is_missing = present & ~is_hit
        tl.store(last_use + slot, now, is_hit)
        tl.debug_barrier()
        available = tl.full([], 0, tl.int32)
        for start in range(0, SIZE, BLOCK):
            index = start + tl.arange(0, BLOCK)
            used = tl.where(
                tl.load(owners + index, index < SIZE, 0) < 0, -1, tl.load(last_use + index, index < SIZE, now)
            )
            tl.store(staleness + index, tl.where(used == now, float("-inf"), -used.to(tl.float32)), index < SIZE)
            available += tl.sum((used != now).to(tl.int32), 0)
        missing = tl.sum(is_missing.to(tl.int32), 0)
        count_traffic(counters, tl.sum(is_hit.to(tl.int32), 0), missing, missing.to(tl.int64) * ENTRY_BYTES)
        claimed = tl.minimum(missing, available)
        tl.debug_barrier()
        if claimed > 0:
            write_top_k(staleness, SIZE, claimed, victims, BLOCK)
        tl.debug_barrier()
        order = tl.cumsum(is_missing.to(tl.int32), 0) - 1
        is_claimed = is_missing & (order < claimed)
        victim = tl.load(victims + order, is_claimed, 0)
        tl.store(owners + victim, number, is_claimed)
        tl.store(last_use + victim, now, is_claimed)
        tl.store(slot_of + number, victim, is_claimed)
        place = tl.where(is_hit, slot, tl.where(is_claimed, victim + SIZE, _ON_HOST))
        tl.store(places + row * TOP_K + choice, place, choice < TOP_K)


@triton.jit
def _fetch_entries_kernel(
    located: tl.tensor,  # [rows, TOP_K]: gets each entry's address
    places: tl.tensor,
    staging_starts: tl.tensor,
    chosen: tl.tensor,
    live_rows: tl.tensor,
    requests: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    table_width: tl.tensor,
    pages: tl.tensor,  # their parts in host memory
    region: tl.tensor,
    buffers: tl.tensor,  # [request slots, SIZE, WIDTH]
    staging: tl.tensor,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    RATE: tl.constexpr,
    TOP_K: tl.constexpr,
    PER_PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
) -> None:
    """Locate some of one row's entries, and copy those that have just got a slot."""
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(live_rows):
        return
    choice = tl.program_id(1) * BLOCK_ENTRIES + tl.arange(0, BLOCK_ENTRIES)
    present = choice < tl.minimum((tl.load(positions + row) + 1) // RATE, TOP_K)
    number = tl.load(chosen + row * TOP_K + choice, present, 0)
    table = tl.load(table_starts + row)
    request = tl.load(requests + row)
    on_host = entry_pointers(pages + table, number, present, buffers, PER_PAGE, WIDTH) + region
    if tl.load(starts + request + 1) - tl.load(starts + request) > SPAN:
        staging_start = tl.load(staging_starts + request)
        staged = staging + (staging_start + number).to(tl.int64) * WIDTH
        tl.store(located + row * TOP_K + choice, tl.where(staging_start >= 0, staged, on_host).to(tl.int64), present)
    else:
        place = tl.load(places + row * TOP_K + choice, present, _ON_HOST)
        in_slot = buffers + ((table // table_width).to(tl.int64) * SIZE + place % SIZE) * WIDTH
        columns = tl.arange(0, WIDTH_BLOCK)[None, :]
        is_copied = (place >= SIZE)[:, None] & (columns < WIDTH)
        tl.store(in_slot[:, None] + columns, tl.load(on_host[:, None] + columns, is_copied), is_copied)
        tl.store(located + row * TOP_K + choice, tl.where(place >= 0, in_slot, on_host).to(tl.int64), present)


@triton.jit
def _stage_entries_kernel(
    staging: tl.tensor,
    staging_starts: tl.tensor,
    live_rows: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    pages: tl.tensor,
    region: tl.tensor,
    RATE: tl.constexpr,
    PER_PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
) -> None:
    """Copy all entries of one prompt to the staging area. A request's programs take its blocks in turn."""
    request = tl.program_id(0)
    if tl.load(starts + request) >= tl.load(live_rows):
        return
    staging_start = tl.load(staging_starts + request)
    last_row = tl.load(starts + request + 1) - 1
    count = tl.where(staging_start >= 0, (tl.load(positions + last_row) + 1) // RATE, 0)
    pages += tl.load(table_starts + last_row)
    columns = tl.arange(0, WIDTH_BLOCK)[None, :]
    for start in range(tl.program_id(1) * BLOCK_ENTRIES, count, tl.num_programs(1) * BLOCK_ENTRIES):
        number = start + tl.arange(0, BLOCK_ENTRIES)
        on_host = entry_pointers(pages, number, number < count, staging, PER_PAGE, WIDTH) + region
        inside = (number < count)[:, None] & (columns < WIDTH)
        target = staging + (staging_start + number).to(tl.int64)[:, None] * WIDTH + columns
        tl.store(target, tl.load(on_host[:, None] + columns, inside), inside)


class DeviceHotBuffers:
    """The `HotBuffers` of the Triton back end."""

    def __init__(self, shape: HotBufferShape, page_tables: DevicePageTables, dtype: torch.dtype, chip: Chip) -> None:
        device = page_tables.device
        self.counters = SlotCounters(device)
        self._shape = shape
        self._chip = chip
        self._per_page = page_tables.page_size // shape.rate
        self._capacity = max(1, page_tables.max_length // shape.rate)
        self._owners = torch.full((shape.layers, shape.requests, shape.size), EMPTY, dtype=torch.int32, device=device)
        self._last_use = torch.zeros_like(self._owners)
        self._entries = torch.zeros(*self._owners.shape, shape.width, dtype=dtype, device=device)
        self._staging = self._entries.new_zeros(self._capacity, shape.width)
        self._slot_of = self._owners.new_zeros(shape.requests, self._capacity)
        self._staleness = torch.zeros_like(self._owners[0], dtype=torch.float32)
        self._victims = torch.zeros_like(self._owners[0])

    @property
    def traffic(self) -> SlotTraffic:
        return self.counters.traffic

    def forget(self, request_slots: NDArray[np.int32]) -> None:
        self._owners.index_fill_(1, upload(request_slots.astype(np.int64), self._owners.device), EMPTY)

    def locate(self, region: Region, chosen: torch.Tensor, device_batch: DeviceBatch) -> torch.Tensor:
        """Return an address for each of the `chosen` entries, [rows, top_k], that is valid until the next call."""
        shape = self._shape
        layer = shape.layer_of(region)
        rows, top_k = chosen.shape
        requests = len(device_batch.starts) - 1
        places = torch.empty_like(chosen)
        located = torch.empty_like(chosen, dtype=torch.int64)
        batch = {
            "staging_starts": chosen.new_empty(requests),
            "live_rows": device_batch.live_rows,
            "starts": device_batch.starts,
            "positions": device_batch.positions,
            "table_starts": device_batch.table_starts,
            "RATE": shape.rate,
        }
        selection = {
            "places": places,
            "chosen": chosen,
            "table_width": device_batch.table_width,
            "SIZE": shape.size,
            "SPAN": shape.decode_span,
            "TOP_K": top_k,
        }
        block_entries = max(1, _COPY_ELEMENTS // block_size(shape.width))
        copying = {
            "pages": device_batch.pages_of(region),
            "region": region.start,
            "staging": self._staging,
            "PER_PAGE": self._per_page,
            "WIDTH": shape.width,
            "WIDTH_BLOCK": block_size(shape.width),
            "BLOCK_ENTRIES": block_entries,
        }
        _claim_entries_kernel[(requests,)](
            **batch,
            **selection,
            counters=self.counters.on_device,
            owners=self._owners[layer],
            last_use=self._last_use[layer],
            slot_of=self._slot_of,
            staleness=self._staleness,
            victims=self._victims,
            ENTRY_BYTES=shape.width * self._entries.itemsize,
            CAPACITY=self._capacity,
            TOP_K_BLOCK=block_size(top_k),
            REQUESTS_BLOCK=block_size(shape.requests),
            BLOCK=min(_BLOCK, block_size(shape.size)),
            num_warps=8,
        )
        if len(device_batch.prefill_tiles):
            _stage_entries_kernel[requests, min(_STAGING_PROGRAMS, self._chip.sm_count)](**batch, **copying)
        _fetch_entries_kernel[rows, cdiv(top_k, block_entries)](
            **batch,
            **selection,
            **copying,
            located=located,
            requests=device_batch.requests,
            buffers=self._entries[layer],
        )
        return located
