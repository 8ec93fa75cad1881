"""HiSparse in plain PyTorch: each running request keeps the compressed entries that it selected lately on the device.

All entries lie in host memory, in a second part of their full pages. So they are shared, moved and freed with those
pages, and a hot buffer holds only copies. Its least recently selected entries give way.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from kvcache.layout import Region
from kvcache.slabs import allocate
from workers.kernels.host_batch import HostBatch
from workers.kernels.interface import HotBufferShape
from workers.kernels.slot_table import EMPTY, Indices, claim_slots
from workers.status import SlotTraffic

ReadHost = Callable[[Indices, Indices], torch.Tensor]
"""Returns entries from host memory, given the first column of each one's page table and its number."""


class HostHotBuffers:
    """The `HotBuffers` of the tuned CPU back end and of the reference one."""

    def __init__(self, shape: HotBufferShape, dtype: torch.dtype) -> None:
        self.traffic = SlotTraffic()
        self._shape = shape
        slots = (shape.layers, shape.requests, shape.size)
        self._owners = np.full(slots, EMPTY, np.int32)
        self._last_use = np.zeros(slots, np.float32)  # a position
        self._entries = allocate(self._owners.size * shape.width, dtype, torch.device("cpu")).view(*slots, shape.width)

    def forget(self, request_slots: Indices) -> None:
        self._owners[:, request_slots] = EMPTY

    def forget_rewritten(self, region: Region, batch: HostBatch) -> None:
        """Drop the entries that this step writes. Any that are here were made from a draft that was rejected."""
        for rows in batch.requests():
            owners = self._owners[self._shape.layer_of(region), batch.slot_of(rows.start)]
            owners[owners >= batch.positions[rows.start] // self._shape.rate] = EMPTY

    def gather(
        self,
        region: Region,
        batch: HostBatch,
        rows: slice,
        numbers: Indices,
        present: NDArray[np.bool_],
        read: ReadHost,
    ) -> torch.Tensor:
        """Return the entries that some rows have selected, as [rows, numbers, width], with zeros unless `present`.

        A prompt selects far more than a buffer holds, and reads host memory. So do drafts, for what does not fit.
        """
        layer = self._shape.layer_of(region)
        numbers = np.broadcast_to(numbers, present.shape)
        entries = self._entries.new_zeros(*present.shape, self._shape.width)
        is_on_host = present.copy()
        for request in batch.requests():
            own = slice(max(0, request.start - rows.start), max(0, request.stop - rows.start))
            if request.stop - request.start <= self._shape.decode_span and present[own].any():
                wanted = np.unique(numbers[own][present[own]])
                slots = self._swap_in(layer, batch, request.start, wanted, read)
                places = slots[wanted.searchsorted(numbers[own]).clip(max=len(wanted) - 1)]
                is_buffered = present[own] & (places != EMPTY)
                entries[own][is_buffered] = self._entries[layer, batch.slot_of(request.start), places[is_buffered]]
                is_on_host[own] &= ~is_buffered
        table_starts = np.broadcast_to(batch.table_starts[rows, None], present.shape)
        entries[torch.from_numpy(is_on_host)] = read(table_starts[is_on_host], numbers[is_on_host])
        self._count(fetched=int(is_on_host.sum()))
        return entries

    def _swap_in(self, layer: int, batch: HostBatch, row: int, wanted: Indices, read: ReadHost) -> Indices:
        """Fetch what the buffer of a row's request lacks of the `wanted` entries, and return their slots."""
        buffer = layer, batch.slot_of(row)
        slots, missed, _ = claim_slots(self._owners[buffer], self._last_use[buffer], wanted)
        held = slots[slots != EMPTY]
        self._last_use[buffer][held] = batch.positions[row]
        self._entries[buffer][slots[missed]] = read(batch.table_starts[row].repeat(len(missed)), wanted[missed])
        hits = len(held) - len(missed)
        self._count(hits=hits, misses=len(wanted) - hits, fetched=len(missed))
        return slots

    def _count(self, *, fetched: int, hits: int = 0, misses: int = 0) -> None:
        self.traffic = SlotTraffic(
            hits=self.traffic.hits + hits,
            misses=self.traffic.misses + misses,
            fetched_bytes=self.traffic.fetched_bytes + fetched * self._shape.width * self._entries.itemsize,
        )
