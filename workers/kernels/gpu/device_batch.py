"""A batch and its attention metadata, on the device."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from workers.batch import Batch
from workers.kernels.transfer import upload

TILE_ROWS = 128
"""The most rows in one prefill tile."""

_ALIGNMENT = 4
"""Arrays start at multiples of this many words. Triton recompiles a kernel for a pointer not aligned to 16 bytes."""


class DeviceBatch:
    """A batch's arrays as views of one int32 tensor, which goes to the device in one copy.

    For a CUDA graph, a decode-only batch may be padded to more `rows`, and can then be refilled with any other that
    fits. The padding belongs to no request: it touches no page, and its results may be anything.
    """

    def __init__(self, batch: Batch, pages: dict[int, torch.Tensor], max_length: int, rows: int | None = None) -> None:
        self.pages = pages  # by pool: the address of each page of `batch.pages`
        self.max_length = max_length  # greater than every position
        self._rows = rows
        self._device = next(iter(pages.values())).device
        arrays = _host_arrays(batch, rows)
        words, offsets = _pack(arrays)
        self._words = upload(words, self._device)
        views = {
            name: self._words[offset : offset + array.size].view(array.shape)
            for name, offset, array in zip(arrays._fields, offsets, arrays, strict=True)
        }
        self.live_rows = views["live_rows"]
        self.tokens = views["tokens"]
        self.positions = views["positions"]
        self.table_starts = views["table_starts"]
        self.sampled = views["sampled"]
        self.requests = views["requests"]
        self.starts = views["starts"]
        self.decode_tiles = views["decode_tiles"]
        self.prefill_tiles = views["prefill_tiles"]

    def refill(self, batch: Batch) -> None:
        """Overwrite a padded batch in place, so that the addresses that a CUDA graph holds stay valid."""
        words, _ = _pack(_host_arrays(batch, self._rows))
        self._words.copy_(upload(words, self._device))


def is_decode_only(batch: Batch) -> bool:
    """Return whether every request has exactly one row, and every row needs logits."""
    return len(batch.sampled) == len(batch) and bool(np.diff(batch.table_starts).all())


class _HostArrays(NamedTuple):
    """The arrays of a `DeviceBatch`, before they are packed and uploaded."""

    live_rows: NDArray[np.integer]  # [1]: the number of rows before the padding
    tokens: NDArray[np.integer]  # this and the next three are as in `Batch`, plus the padding
    positions: NDArray[np.integer]
    table_starts: NDArray[np.integer]
    sampled: NDArray[np.integer]
    requests: NDArray[np.integer]  # [rows]: the index of each row's request
    starts: NDArray[np.integer]  # [requests + 1]: each request's first row, then `live_rows`
    decode_tiles: NDArray[np.integer]  # [tiles, 2]: the first row and the row count of each request that has one row
    prefill_tiles: NDArray[np.integer]  # the same for the other requests, in pieces of at most TILE_ROWS


def _host_arrays(batch: Batch, rows: int | None) -> _HostArrays:
    live_rows = len(batch)
    padding = np.zeros((rows or live_rows) - live_rows, np.int32)
    begins_request = np.diff(batch.table_starts, prepend=-1) != 0
    starts = np.concatenate([np.flatnonzero(begins_request), np.full(1 + len(padding), live_rows)])
    spans = np.stack([starts[:-1], np.diff(starts)], axis=1)  # first row and row count; the padding's are empty
    is_prefill = spans[:, 1] > 1
    prefill_tiles = []
    for first, count in spans[is_prefill].tolist():
        for row in reversed(range(first, first + count, TILE_ROWS)):  # the longest work starts first
            prefill_tiles.append((row, min(TILE_ROWS, first + count - row)))
    return _HostArrays(
        live_rows=np.array([live_rows]),
        tokens=np.concatenate([batch.tokens, padding]),
        positions=np.concatenate([batch.positions, padding]),
        table_starts=np.concatenate([batch.table_starts, padding]),
        sampled=np.concatenate([batch.sampled, padding]),
        requests=np.concatenate([begins_request.cumsum() - 1, padding]),
        starts=starts,
        decode_tiles=spans[~is_prefill],
        prefill_tiles=np.array(prefill_tiles, np.int32).reshape(-1, 2),
    )


def _pack(arrays: _HostArrays) -> tuple[NDArray[np.int32], list[int]]:
    """Pack the arrays into one. Return it, and the aligned offset of each."""
    aligned_sizes = (array.size + -array.size % _ALIGNMENT for array in arrays)
    *offsets, size = accumulate(aligned_sizes, initial=0)
    words = np.zeros(size, np.int32)
    for offset, array in zip(offsets, arrays, strict=True):
        words[offset : offset + array.size] = array.ravel()
    return words, offsets
