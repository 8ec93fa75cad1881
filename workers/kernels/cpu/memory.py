"""The back end's memory: packed weights, buffers for activations, and the memory that ranks share."""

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
from workers.kernels.cpu.tape import MAX_ROWS
from workers.kernels.cpu.team import torch_threads
from workers.kernels.cpu.tile import COLUMNS
from workers.kernels.packing import PackedWeights, Weights
from workers.model.quantisation import QuantFormat

ARENA_BYTES = 64 << 20
ROWS_AT_ONCE = 4096
"""Rows of a matrix that are packed at a time, which bounds the temporary copies."""

MIN_ELEMENTS_FOR_TORCH_THREADS = 1 << 22
_CPU = torch.device("cpu")


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


@dataclass(frozen=True)
class PackedMatrix:
    """One matrix, or one for each of several experts, in the order that `workers.kernels.cpu.linear` describes."""

    panels: torch.Tensor  # [matrix, panel, word, column] of 32-bit words
    bias: torch.Tensor | None  # [matrix, panel, column]
    scales: torch.Tensor | None  # [matrix, panel, block, column], if quantised
    packing: QuantFormat | None
    outputs: int
    depth: int  # the inputs, padded to whole words in every strand
    gated: bool


class WeightPacker:
    """Packs weights into panels. It lays them one after another in large mappings, so that they get huge pages."""

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        self._dtype = dtype
        self._threads = threads
        self._arena = torch.empty(0, dtype=torch.uint8)  # what is left of the latest mapping

    def pack(self, matrices: Sequence[Sequence[Weights | PackedWeights]]) -> PackedMatrix:
        """Pack matrices of one shape. Each has one part, or two: the gate and then the up projection."""
        first = matrices[0][0]

        def lay_out(field: str, convert: Callable[[torch.Tensor], torch.Tensor] = lambda rows: rows) -> torch.Tensor:
            tensors = [[getattr(part, field) for part in parts] for parts in matrices]
            return self._lay_out(tensors, convert)

        bias = None if first.bias is None else lay_out("bias")
        if isinstance(first, Weights):
            panels = lay_out("matrix", self._into_strands).flatten(2, 3)
            depth = panels.shape[2] * 4 // self._dtype.itemsize
            scales = None
            packing = None
        else:
            panels = lay_out("matrix", lambda rows: _as_words(rows, multiple=1))
            depth = panels.shape[2] * 32 // first.packing.bits
            scales = lay_out("scales")
            packing = first.packing
        return PackedMatrix(
            panels=panels,
            bias=bias,
            scales=scales,
            packing=packing,
            outputs=len(first.matrix),
            depth=depth,
            gated=len(matrices[0]) == 2,
        )

    def _into_strands(self, rows: torch.Tensor) -> torch.Tensor:
        """Deal each row's words out to the strands: [outputs, inputs] becomes [outputs, strand, word]."""
        return _as_words(rows.to(self._dtype), multiple=STRANDS).unflatten(1, (-1, STRANDS)).mT

    def _lay_out(
        self, matrices: list[list[torch.Tensor]], convert: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        """Copy a tensor of [outputs, ...] for each part of each matrix into one of [matrix, panel, ..., column]."""
        first_part = matrices[0][0]
        columns = COLUMNS // len(matrices[0])  # that each part has in a panel
        panel_count = -(-len(first_part) // columns)
        example = convert(first_part[:1])
        packed = self._allocate((len(matrices), panel_count, *example.shape[1:], COLUMNS), example.dtype)
        for matrix, parts in zip(packed, matrices, strict=True):
            for side, part in zip(matrix.split(columns, dim=-1), parts, strict=True):
                for target, rows in zip(side.split(ROWS_AT_ONCE // columns), part.split(ROWS_AT_ONCE), strict=True):
                    with torch_threads(self._threads if rows.numel() >= MIN_ELEMENTS_FOR_TORCH_THREADS else 1):
                        rows = convert(rows)
                        if padding := -len(rows) % columns:
                            rows = torch.cat([rows, rows.new_zeros(padding, *rows.shape[1:])])
                        target.copy_(rows.unflatten(0, (-1, columns)).movedim(1, -1))
        return packed

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = prod(shape) * dtype.itemsize
        if size > len(self._arena):
            self._arena = allocate(max(size, ARENA_BYTES), torch.uint8, _CPU)
        taken = self._arena[:size]
        self._arena = self._arena[round_up(size, 128) :]
        return taken.view(dtype).view(shape)


def _as_words(matrix: torch.Tensor, multiple: int) -> torch.Tensor:
    """Return each row as 32-bit words, padded so that their number is divisible by `multiple`."""
    matrix = matrix.contiguous()
    per_word = 4 // matrix.element_size()
    if padding := -matrix.shape[1] % (multiple * per_word):
        matrix = functional.pad(matrix, (0, padding))
    elif matrix.storage_offset() % per_word:
        matrix = matrix.clone()
    return matrix.flatten().view(torch.int32).view(len(matrix), -1)  # a single row may have any stride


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

    def __init__(self) -> None:
        self._free: defaultdict[tuple[int, int, torch.dtype], list[torch.Tensor]] = defaultdict(list)

    def take(self, width: int, dtype: torch.dtype, sampled: bool, rows: int = MAX_ROWS) -> RowBuffer:
        free = self._free[rows, width, dtype]
        # Beyond whole panels, the padding keeps the rows of a tile out of each other's cache sets.
        stride = round_up(width, COLUMNS) + 2 * LANES
        memory = free.pop() if free else allocate(rows * stride, dtype, _CPU).view(-1, stride)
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
