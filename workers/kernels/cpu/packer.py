"""Packs a rank's weights into the order in which the kernels read them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from math import prod

import torch
from torch.nn import functional

from kvcache.slabs import allocate
from workers.kernels.cpu.linear import STRANDS
from workers.kernels.cpu.memory import round_up
from workers.kernels.cpu.quant_layout import CHUNK_UNITS, HALF_COLUMNS, TermPlaces
from workers.kernels.cpu.team import torch_threads
from workers.kernels.cpu.tile import COLUMNS
from workers.kernels.packing import AnyWeights, PackedWeights, Weights
from workers.model.quantisation import Levels, QuantFormat

ARENA_BYTES = 64 << 20
ROWS_AT_ONCE = 2 * CHUNK_UNITS * COLUMNS
"""Rows of a matrix that are packed at a time, which bounds the temporary copies. Their units fill whole chunks."""

MIN_ELEMENTS_FOR_TORCH_THREADS = 1 << 22
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Panels:
    """A matrix of one format. `linear` and `quant_layout` describe the order."""

    words: torch.Tensor  # 32-bit words: the weights, or their codes
    bias: torch.Tensor | None  # [panel, column]
    count: int  # of its panels
    outputs: int
    depth: int  # the inputs, padded to whole words in every strand
    gated: bool = False  # whether each panel holds the gate beside the up projection
    packing: QuantFormat | None = None
    terms: torch.Tensor | None = None  # [panel, block, half, bytes]
    input_order: torch.Tensor | None = None  # [input]


class WeightPacker:
    """Packs weights into panels. It lays them one after another in large mappings, so that they get huge pages."""

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        self._dtype = dtype
        self._threads = threads
        self._arena = torch.empty(0, dtype=torch.uint8)  # what is left of the latest mapping

    def pack(self, weights: AnyWeights) -> Panels:
        return self._pack_quantised(weights) if isinstance(weights, PackedWeights) else self.pack_together([weights])

    def pack_together(self, parts: Sequence[Weights]) -> Panels:
        """Pack an unquantised matrix that has one part, or two: the gate and then the up projection."""
        words = self._lay_out([part.matrix for part in parts], self._into_strands).flatten(1, 2)
        return Panels(
            words=words,
            bias=self._lay_out_biases(parts),
            count=len(words),
            outputs=parts[0].outputs,
            depth=words.shape[1] * 4 // self._dtype.itemsize,
            gated=len(parts) == 2,
        )

    def _pack_quantised(self, matrix: PackedWeights) -> Panels:
        packing = matrix.packing
        count = -(-matrix.outputs // COLUMNS)
        units = matrix.codes.shape[1]
        chunks = -(-count * units // CHUNK_UNITS)
        words = self._allocate((chunks, packing.bits, 2, CHUNK_UNITS, HALF_COLUMNS), torch.int32)
        terms = self._allocate((count, packing.blocks(matrix.inputs), 2, TermPlaces.of(packing).end), torch.uint8)
        for start in range(0, matrix.outputs, ROWS_AT_ONCE):
            rows = matrix.with_terms(lambda term: _in_panels(term[start : start + ROWS_AT_ONCE]))  # noqa: B023
            with self._threads_for(rows.codes):
                lines = _code_lines(rows)
                words[start // COLUMNS * units // CHUNK_UNITS :][: len(lines)] = lines
                terms[start // COLUMNS :][: len(rows.codes)] = _term_bytes(rows)
        return Panels(
            words=words,
            bias=self._lay_out_biases([matrix]),
            count=count,
            outputs=matrix.outputs,
            depth=matrix.inputs,
            packing=packing,
            terms=terms,
            input_order=None if matrix.input_order is None else matrix.input_order.to(torch.int32, copy=True),
        )

    def _threads_for(self, tensor: torch.Tensor) -> AbstractContextManager[None]:
        return torch_threads(self._threads if tensor.numel() >= MIN_ELEMENTS_FOR_TORCH_THREADS else 1)

    def _into_strands(self, rows: torch.Tensor) -> torch.Tensor:
        """Deal each row's words out to the strands: [outputs, inputs] becomes [outputs, strand, word]."""
        return _as_words(rows.to(self._dtype), multiple=STRANDS).unflatten(1, (-1, STRANDS)).mT

    def _lay_out_biases(self, parts: Sequence[AnyWeights]) -> torch.Tensor | None:
        biases = [part.bias for part in parts if part.bias is not None]
        return self._lay_out(biases, convert=lambda rows: rows) if biases else None

    def _lay_out(self, parts: list[torch.Tensor], convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """Copy a tensor of [outputs, ...] for each part into one of [panel, ..., column]."""
        columns = COLUMNS // len(parts)  # that each part has in a panel
        panel_count = -(-len(parts[0]) // columns)
        example = convert(parts[0][:1])
        packed = self._allocate((panel_count, *example.shape[1:], COLUMNS), example.dtype)
        for side, part in zip(packed.split(columns, dim=-1), parts, strict=True):
            for target, rows in zip(side.split(ROWS_AT_ONCE // columns), part.split(ROWS_AT_ONCE), strict=True):
                with self._threads_for(rows):
                    target.copy_(_padded(convert(rows), columns).unflatten(0, (-1, columns)).movedim(1, -1))
        return packed

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = prod(shape) * dtype.itemsize
        if size > len(self._arena):
            self._arena = allocate(max(size, ARENA_BYTES), torch.uint8, _CPU)
        taken = self._arena[:size]
        self._arena = self._arena[round_up(size, 128) :]
        return taken.view(dtype).view(shape)


def _padded(tensor: torch.Tensor, multiple: int) -> torch.Tensor:
    """Append zeros along the first dimension, up to a multiple of `multiple`."""
    padding = -len(tensor) % multiple
    return torch.cat([tensor, tensor.new_zeros(padding, *tensor.shape[1:])]) if padding else tensor


def _in_panels(term: torch.Tensor) -> torch.Tensor:
    """Turn [outputs, ...] into [panel, half, output, ...]."""
    return _padded(term, COLUMNS).unflatten(0, (-1, 2, HALF_COLUMNS))


def _code_lines(rows: PackedWeights) -> torch.Tensor:
    """Return the codes of whole panels as [chunk, word, half, unit, output] of words."""
    if rows.packing.levels is Levels.FP8:
        lines = rows.codes.unflatten(4, (-1, 4)).permute(0, 3, 4, 1, 5, 2).flatten(4).contiguous().view(torch.int32)
    else:
        lines = (
            _as_words(rows.codes.flatten(0, 3), multiple=1).unflatten(0, rows.codes.shape[:4]).permute(0, 3, 4, 1, 2)
        )
    return _padded(lines.flatten(0, 1), CHUNK_UNITS).unflatten(0, (-1, CHUNK_UNITS)).movedim(1, 3)


def _term_bytes(rows: PackedWeights) -> torch.Tensor:
    """Return the other terms of whole panels as [panel, block, half, bytes]."""
    packing = rows.packing
    by_term = []
    for name in TermPlaces._fields[:-1]:
        if (term := getattr(rows, name)) is not None:
            per_block = packing.block // packing.group if packing.group and name.startswith("group") else 1
            term = functional.pad(term, (0, -term.shape[3] % per_block)).unflatten(3, (-1, per_block))
            by_term.append(term.permute(0, 3, 1, 4, 2).flatten(3).contiguous().view(torch.uint8))
    return torch.cat(by_term, dim=3)


def _as_words(matrix: torch.Tensor, multiple: int) -> torch.Tensor:
    """Return each row as 32-bit words, padded so that their number is divisible by `multiple`."""
    matrix = matrix.contiguous()
    per_word = 4 // matrix.element_size()
    if padding := -matrix.shape[1] % (multiple * per_word):
        matrix = functional.pad(matrix, (0, padding))
    elif matrix.storage_offset() % per_word:
        matrix = matrix.clone()
    return matrix.flatten().view(torch.int32).view(len(matrix), -1)  # a single row may have any stride
