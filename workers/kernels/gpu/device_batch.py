"""A batch and its attention metadata, on the device."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from workers.batch import Batch
from workers.kernels.gpu.pages import DevicePageTables
from workers.kernels.transfer import upload_into

TILE_ROWS = 128
"""The most rows in one prefill tile."""

_ALIGNMENT = 4
"""Arrays start at multiples of this many words. Triton recompiles a kernel for a pointer not aligned to 16 bytes."""


class BatchShape(NamedTuple):
    """The sizes on which a step's launches depend. Batches that are padded to one shape can share a CUDA graph."""

    rows: int
    sampled: int
    requests: int
    decode_tiles: int
    prefill_tiles: int

    def holds(self, other: "BatchShape") -> bool:
        return all(ours >= theirs for ours, theirs in zip(self, other, strict=True))


class BatchArrays(NamedTuple):
    """The contents of a `DeviceBatch`, without padding and still on the host."""

    tokens: NDArray[np.integer]  # this and the next two are as in `Batch`
    positions: NDArray[np.integer]
    sampled: NDArray[np.integer]
    table_starts: NDArray[np.integer]  # [rows]: where the row's request begins in the page tables
    requests: NDArray[np.integer]  # [rows]: the index of each row's request
    starts: NDArray[np.integer]  # [requests]: each request's first row
    decode_tiles: NDArray[np.integer]  # [tiles, 2]: the first row and the row count of each request that has one row
    prefill_tiles: NDArray[np.integer]  # the same for the other requests, in pieces of at most TILE_ROWS

    @classmethod
    def of(cls, batch: Batch, table_width: int) -> "BatchArrays":
        is_edge = np.ones(len(batch) + 1, bool)
        is_edge[1:-1] = batch.slots[1:] != batch.slots[:-1]
        edges = np.flatnonzero(is_edge)
        spans = np.stack([edges[:-1], edges[1:] - edges[:-1]], axis=1)  # first row and row count
        is_prefill = spans[:, 1] > 1
        prefill_tiles = []
        for first, count in spans[is_prefill].tolist():
            for row in reversed(range(first, first + count, TILE_ROWS)):  # the longest work starts first
                prefill_tiles.append((row, min(TILE_ROWS, first + count - row)))
        return cls(
            tokens=batch.tokens,
            positions=batch.positions,
            sampled=batch.sampled,
            table_starts=batch.slots * table_width,
            requests=is_edge[:-1].cumsum() - 1,
            starts=edges[:-1],
            decode_tiles=spans[~is_prefill],
            prefill_tiles=np.array(prefill_tiles, np.int32).reshape(-1, 2),
        )

    @property
    def shape(self) -> BatchShape:
        return BatchShape(
            rows=len(self.tokens),
            sampled=len(self.sampled),
            requests=len(self.starts),
            decode_tiles=len(self.decode_tiles),
            prefill_tiles=len(self.prefill_tiles),
        )


class DeviceBatch:
    """Room for any batch that `shape` holds, as views of one int32 tensor, which is filled by one copy.

    What a batch leaves over is padding. It belongs to no request and touches no page, and its results may be anything.
    """

    def __init__(self, shape: BatchShape, page_tables: DevicePageTables, max_length: int) -> None:
        self.pages = page_tables.addresses
        self.max_length = max_length  # greater than every position
        sizes = {
            "live_rows": 1,  # This and the next two are the counts without the padding.
            "live_decode_tiles": 1,
            "live_prefill_tiles": 1,
            "tokens": shape.rows,
            "positions": shape.rows,
            "sampled": shape.sampled,
            "table_starts": shape.rows,
            "requests": shape.rows,
            "starts": shape.requests + 1,  # After the last request's, they all equal `live_rows`.
            "decode_tiles": 2 * shape.decode_tiles,
            "prefill_tiles": 2 * shape.prefill_tiles,
        }
        *offsets, total = accumulate((size + -size % _ALIGNMENT for size in sizes.values()), initial=0)
        self._places = {name: slice(at, at + size) for at, (name, size) in zip(offsets, sizes.items(), strict=True)}
        self._words = torch.empty(total, dtype=torch.int32, device=page_tables.device)
        views = {name: self._words[place] for name, place in self._places.items()}
        self.live_rows = views["live_rows"]
        self.live_decode_tiles = views["live_decode_tiles"]
        self.live_prefill_tiles = views["live_prefill_tiles"]
        self.tokens = views["tokens"]
        self.positions = views["positions"]
        self.sampled = views["sampled"]
        self.table_starts = views["table_starts"]
        self.requests = views["requests"]
        self.starts = views["starts"]
        self.decode_tiles = views["decode_tiles"].view(-1, 2)
        self.prefill_tiles = views["prefill_tiles"].view(-1, 2)

    def fill(self, arrays: BatchArrays) -> None:
        """Overwrite the batch in place, so that the addresses that a CUDA graph holds stay valid."""
        words = np.zeros(len(self._words), np.int32)
        places = self._places
        words[places["live_rows"]] = words[places["starts"]] = len(arrays.tokens)
        words[places["live_decode_tiles"]] = len(arrays.decode_tiles)
        words[places["live_prefill_tiles"]] = len(arrays.prefill_tiles)
        for name, array in zip(arrays._fields, arrays, strict=True):
            words[places[name]][: array.size] = array.ravel()
        upload_into(self._words, words)
