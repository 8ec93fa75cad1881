"""The back end's memory: packed weights, buffers for rows, and what ranks share."""

import mmap
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch.nn import functional

from kvcache.slabs import allocate
from workers.distributed.channel import PlanChannel
from workers.kernels.cpu.linear import STRANDS
from workers.kernels.cpu.simd import LANES
from workers.kernels.cpu.tape import MOST_ROWS
from workers.kernels.cpu.team import torch_threads
from workers.kernels.cpu.tile import COLUMNS
from workers.kernels.interface import PackedWeights, Weights
from workers.model.tensors import Packing

ARENA_BYTES = 64 << 20
ROWS_AT_ONCE = 4096  # of a matrix that is being packed, which bounds its temporary copies
WORTH_THREADS = 1 << 22  # elements
_CPU = torch.device("cpu")


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


@dataclass(frozen=True)
class PackedMatrix:
    """One matrix, or that of several experts. See `workers.kernels.cpu.linear` for the order of the elements."""

    panels: torch.Tensor  # [matrix, panel, word, column] of 32-bit words
    bias: torch.Tensor | None  # [matrix, panel, column]
    scales: torch.Tensor | None  # [matrix, panel, block, column], for small floats
    packing: Packing | None
    outputs: int
    depth: int  # the inputs, padded to whole words in every strand
    gated: bool


class Packer:
    """Lays matrices one after another in large mappings, so that they get huge pages."""

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        self._dtype, self._threads = dtype, threads
        self._room = torch.empty(0, dtype=torch.uint8)

    def pack(self, matrices: Sequence[Sequence[Weights | PackedWeights]]) -> PackedMatrix:
        """Each of `matrices` is one set of weights, or a gate's and then the other's."""
        first, gated = matrices[0][0], len(matrices[0]) == 2

        def lay(field: str, convert: Callable[[torch.Tensor], torch.Tensor] = lambda rows: rows) -> torch.Tensor:
            return self._lay([[getattr(part, field) for part in parts] for parts in matrices], convert)

        bias = None if first.bias is None else lay("bias")
        if isinstance(first, Weights):
            panels = lay("matrix", self._strands).flatten(2, 3)
            depth = panels.shape[2] * 4 // self._dtype.itemsize
            return PackedMatrix(panels, bias, None, None, len(first.matrix), depth, gated)
        panels = lay("matrix", lambda rows: _words(rows, 1))
        depth = panels.shape[2] * 32 // first.packing.bits
        return PackedMatrix(panels, bias, lay("scales"), first.packing, len(first.matrix), depth, gated)

    def _strands(self, rows: torch.Tensor) -> torch.Tensor:
        return _words(rows.to(self._dtype), STRANDS).unflatten(1, (-1, STRANDS)).mT

    def _lay(self, matrices: list[list[torch.Tensor]], convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """From a tensor of [outputs, ...] for each part of each matrix, to [matrix, panel, ..., column]."""
        columns, outputs, example = COLUMNS // len(matrices[0]), len(matrices[0][0]), convert(matrices[0][0][:1])
        laid = self._take((len(matrices), -(-outputs // columns), *example.shape[1:], COLUMNS), example.dtype)
        for matrix, parts in zip(laid, matrices, strict=True):
            for side, part in zip(matrix.split(columns, dim=-1), parts, strict=True):
                for place, rows in zip(side.split(ROWS_AT_ONCE // columns), part.split(ROWS_AT_ONCE), strict=True):
                    with torch_threads(self._threads if rows.numel() >= WORTH_THREADS else 1):
                        rows = convert(rows)
                        if padding := -len(rows) % columns:
                            rows = torch.cat([rows, rows.new_zeros(padding, *rows.shape[1:])])
                        place.copy_(rows.unflatten(0, (-1, columns)).movedim(1, -1))
        return laid

    def _take(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = prod(shape) * dtype.itemsize
        if size > len(self._room):
            self._room = allocate(max(size, ARENA_BYTES), torch.uint8, _CPU)
        taken, self._room = self._room[:size], self._room[round_up(size, 128) :]
        return taken.view(dtype).view(shape)


def _words(matrix: torch.Tensor, unit: int) -> torch.Tensor:
    """Each row in 32-bit words, padded to a multiple of `unit`."""
    matrix, per_word = matrix.contiguous(), 4 // matrix.element_size()
    if padding := -matrix.shape[1] % (unit * per_word):
        matrix = functional.pad(matrix, (0, padding))
    elif matrix.storage_offset() % per_word:
        matrix = matrix.clone()
    return matrix.flatten().view(torch.int32).view(len(matrix), -1)  # a single row may have any stride


@dataclass(eq=False)
class Buffer:
    """The back end's `Rows`."""

    memory: torch.Tensor  # [rows, stride]
    width: int
    sampled: bool
    whole: "Buffer | None" = None  # that this one is a view of, and keeps from being reused

    @property
    def rows(self) -> torch.Tensor:
        return self.memory[:, : self.width]


class Buffers:
    """While the tape is recorded, memory is free for later instructions once nothing refers to its `Buffer`."""

    def __init__(self) -> None:
        self._free: defaultdict[tuple[int, int, torch.dtype], list[torch.Tensor]] = defaultdict(list)

    def take(self, width: int, dtype: torch.dtype, sampled: bool, rows: int = MOST_ROWS) -> Buffer:
        free = self._free[rows, width, dtype]
        # Beyond whole panels, the padding keeps the rows of a tile out of each other's cache sets.
        stride = round_up(width, COLUMNS) + 2 * LANES
        buffer = Buffer(free.pop() if free else allocate(rows * stride, dtype, _CPU).view(-1, stride), width, sampled)
        weakref.finalize(buffer, free.append, buffer.memory)
        return buffer


def shared(channel: PlanChannel, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    """Called by every rank: the same zeroed memory on each. It has no name, so it cannot be left behind."""
    descriptor, size = channel.share_file(), rows * columns * dtype.itemsize
    try:
        os.ftruncate(descriptor, size)
        return torch.frombuffer(mmap.mmap(descriptor, size), dtype=dtype).view(rows, columns)
    finally:
        os.close(descriptor)
