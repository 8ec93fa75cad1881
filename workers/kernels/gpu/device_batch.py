"""A batch on the device."""

from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from workers.batch import Batch
from workers.kernels.transfer import upload

TILE_ROWS = 128

_ALIGNMENT = 4
"""In words. Triton would compile a kernel again for a pointer that is not a multiple of 16 bytes."""


class DeviceBatch:
    """Views of one tensor of int32, which goes to the device in one copy.

    A step of decoding requests may be padded to more `rows`, and can then be refilled with any other that fits. The
    padding belongs to no request: it touches no page, and its results may be anything.
    """

    def __init__(self, batch: Batch, pages: dict[int, torch.Tensor], longest: int, rows: int | None = None) -> None:
        self.pages = pages  # the address of each page of `batch.pages`
        self.longest = longest  # every position is less
        self._rows, self._device = rows, next(iter(pages.values())).device
        arrays = _arrays(batch, rows)
        words, offsets = _packed(arrays)
        self._words = upload(words, self._device)
        (
            self.live,  # [1]: the number of rows before the padding
            self.tokens,  # [rows], as in `Batch`
            self.positions,
            self.tables,
            self.sampled,
            self.requests,  # [rows]: the number of the row's request
            self.starts,  # [requests + 1]: each request's first row, then `live`
            self.singles,  # [tiles, 2]: the first row and the number of rows, for requests that have one row
            self.tiles,  # the same for the others, in pieces of at most TILE_ROWS
        ) = (self._words[at : at + array.size].view(array.shape) for at, array in zip(offsets, arrays, strict=True))

    def refill(self, batch: Batch) -> None:
        self._words.copy_(upload(_packed(_arrays(batch, self._rows))[0], self._device))


def only_decodes(batch: Batch) -> bool:
    return len(batch.sampled) == len(batch) and bool(np.diff(batch.tables).all())


def _arrays(batch: Batch, rows: int | None) -> list[NDArray[np.integer]]:
    live = len(batch)
    begins = np.diff(batch.tables, prepend=-1) != 0
    starts = np.concatenate([np.flatnonzero(begins), np.full(1 + (rows or live) - live, live)])
    spans = np.stack([starts[:-1], np.diff(starts)], axis=1)  # those of the padding are empty
    tiles = [
        (row, min(TILE_ROWS, first + count - row))
        for first, count in spans[spans[:, 1] > 1].tolist()
        for row in reversed(range(first, first + count, TILE_ROWS))  # the longest work starts first
    ]
    padding = np.zeros((rows or live) - live, np.int32)
    by_row = batch.tokens, batch.positions, batch.tables, batch.sampled, begins.cumsum() - 1
    padded = (np.concatenate([array, padding]) for array in by_row)
    return [np.array([live]), *padded, starts, spans[spans[:, 1] <= 1], np.array(tiles, np.int32).reshape(-1, 2)]


def _packed(arrays: list[NDArray[np.integer]]) -> tuple[NDArray[np.int32], list[int]]:
    *offsets, size = accumulate((array.size + -array.size % _ALIGNMENT for array in arrays), initial=0)
    words = np.zeros(size, np.int32)
    for offset, array in zip(offsets, arrays, strict=True):
        words[offset : offset + array.size] = array.ravel()
    return words, offsets
