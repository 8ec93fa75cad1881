"""The back end's memory: buffers for activations, and the memory that ranks share."""

import mmap
import os
import weakref
from collections import defaultdict
from dataclasses import dataclass

import torch

from kvcache.slabs import allocate
from workers.distributed.channel import PlanChannel
from workers.kernels.cpu.simd import LANES
from workers.kernels.cpu.tile import COLUMNS

_CPU = torch.device("cpu")

_SPARE_ROWS = COLUMNS
"""Kernels that read whole spans or tiles of rows may read up to this many beyond the last."""


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


@dataclass(eq=False)
class RowBuffer:
    """This back end's `Rows`: the memory where an activation will lie whenever the tape runs."""

    memory: torch.Tensor  # [rows, stride]
    width: int
    sampled: bool  # whether it holds only the rows that need logits
    base: "RowBuffer | None" = None  # the buffer that this one is a view of, and keeps from being reused

    @property
    def rows(self) -> torch.Tensor:
        return self.memory[:, : self.width]


class RowBufferPool:
    """Hands out buffers while the tape is recorded. Once nothing refers to one, later instructions reuse its memory."""

    def __init__(self, max_rows: int) -> None:
        self.max_rows = max_rows  # of one run of the tape
        self._free: defaultdict[tuple[int, int, torch.dtype], list[torch.Tensor]] = defaultdict(list)

    def take(self, width: int, dtype: torch.dtype, sampled: bool, rows: int | None = None) -> RowBuffer:
        rows = rows or self.max_rows
        free = self._free[rows, width, dtype]
        # Beyond whole panels, the padding keeps the rows of a tile out of each other's cache sets.
        stride = round_up(width, COLUMNS) + 2 * LANES
        memory = free.pop() if free else allocate((rows + _SPARE_ROWS) * stride, dtype, _CPU).view(-1, stride)[:rows]
        buffer = RowBuffer(memory, width=width, sampled=sampled)
        weakref.finalize(buffer, free.append, memory)
        return buffer


def shared_memory(channel: PlanChannel, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    """Return the same zeroed memory on every rank, all of which must call. It has no name, so it cannot leak."""
    descriptor = channel.share_file()
    size = rows * columns * dtype.itemsize
    try:
        os.ftruncate(descriptor, size)
        return torch.frombuffer(mmap.mmap(descriptor, size), dtype=dtype).view(rows, columns)
    finally:
        os.close(descriptor)
