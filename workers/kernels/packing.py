"""Quantised weights in the one form that every reader gives and every back end takes, and their values in PyTorch.

`workers.model.quantisation` gives the formula. The codes of a unit, which is 32 inputs, fill `4 * bits` bytes:

- With 8 bits, byte i is the code of input i.
- With fewer, the first 16 bytes hold the low 4 bits: byte i has those of input i below, and of input i + 16 above.
- With 5 bits, the fifth bit of input i is bit i // 4 of byte 16 + i % 4.
- With 6 bits, the top two bits of input i begin at bit 2 * (i // 4 % 4) of byte 16 + 4 * (i // 16) + i % 4.

So a shift and a mask take the bits of four neighbouring inputs out of a 32-bit word, which a dot product then takes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from workers.model.quantisation import LEVEL_TABLES, UNIT, WHOLE_ROW, Levels, QuantFormat

_BY_BLOCK = ("scales", "zero_points", "offsets")
_BY_GROUP = ("group_scales", "group_offsets")
TERMS = ("codes", *_BY_BLOCK, *_BY_GROUP)
"""The fields of `PackedWeights` that the formula reads. Each has one row for each output."""


@dataclass(frozen=True)
class Weights:
    """An unquantised linear layer."""

    matrix: torch.Tensor  # [outputs, inputs], in any float type
    bias: torch.Tensor | None = None

    @property
    def outputs(self) -> int:
        return len(self.matrix)


@dataclass(frozen=True)
class PackedWeights:
    """A quantised linear layer. A term that `packing` has no use for is None."""

    packing: QuantFormat
    codes: torch.Tensor  # [outputs, units, 4 * bits] of uint8
    scales: torch.Tensor  # [outputs, blocks] of the format's `scale_type`
    zero_points: torch.Tensor | None = None  # [outputs, blocks] of uint8
    offsets: torch.Tensor | None = None  # as `scales`
    group_scales: torch.Tensor | None = None  # [outputs, groups] of int8
    group_offsets: torch.Tensor | None = None  # as `group_scales`
    bias: torch.Tensor | None = None
    input_order: torch.Tensor | None = None  # [inputs] of int32: the input that each column of codes multiplies

    @property
    def outputs(self) -> int:
        return len(self.codes)

    @property
    def inputs(self) -> int:
        return self.codes.shape[1] * UNIT

    def with_terms(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> "PackedWeights":
        """Convert each of the `TERMS`, for instance to choose rows or to copy them. The other fields stay."""
        converted = {name: convert(term) for name in TERMS if (term := getattr(self, name)) is not None}
        return replace(self, **converted)  # type: ignore[arg-type]


AnyWeights = Weights | PackedWeights


def pack_codes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Pack [outputs, inputs] of uint8, with a code in each. A partial unit at the end is filled with code 0."""
    if padding := -codes.shape[1] % UNIT:
        codes = torch.nn.functional.pad(codes, (0, padding))
    units: torch.Tensor = codes.unflatten(1, (-1, UNIT))
    if bits == 8:
        return units
    low: torch.Tensor = units[..., :16] & 15 | units[..., 16:] << 4
    if bits == 4:
        return low
    extra = bits - 4
    high = (units >> 4).unflatten(2, (extra, -1, 4)) << _high_shifts(extra, codes.device)
    return torch.cat([low, high.sum(dim=3, dtype=torch.uint8).flatten(2)], dim=2)


def unpack_codes(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """Undo `pack_codes`."""
    if bits == 8:
        return packed.flatten(1)
    units = torch.cat([packed[..., :16] & 15, packed[..., :16] >> 4], dim=2)
    if extra := bits - 4:
        high = packed[..., 16:].unflatten(2, (extra, 1, 4)) >> _high_shifts(extra, packed.device)
        units |= (high.flatten(2) & 2**extra - 1) << 4
    return units.flatten(1)


def _high_shifts(extra_bits: int, device: torch.device) -> torch.Tensor:
    return torch.arange(0, 8, extra_bits, dtype=torch.uint8, device=device)[:, None]


def scale_values(scales: torch.Tensor) -> torch.Tensor:
    """Return scales in float32, whether they are stored as floats or as exponent bytes."""
    if scales.dtype.itemsize == 1:
        return torch.exp2(scales.view(torch.uint8).float() - 127)
    return scales.float()


def dequantise(weights: PackedWeights) -> torch.Tensor:
    """Return the weights as [outputs, inputs] in float32, with the inputs in their own order."""
    packing = weights.packing
    codes = unpack_codes(weights.codes, packing.bits)
    column = torch.arange(weights.inputs, device=codes.device)

    def spread(by_block: torch.Tensor, by_group: torch.Tensor | None = None) -> torch.Tensor:
        values = by_block[:, (column // packing.block).clamp(max=by_block.shape[1] - 1)]
        return values if by_group is None else values * by_group.repeat_interleave(packing.group or 1, dim=1)

    if packing.levels is Levels.FP8:
        values = codes.view(torch.float8_e4m3fn).float()
    elif packing.levels in LEVEL_TABLES:
        values = torch.tensor(LEVEL_TABLES[packing.levels], dtype=torch.float32, device=codes.device)[codes.int()]
    else:
        values = codes.float() - packing.zero
    if weights.zero_points is not None:
        values -= spread(weights.zero_points)
    values *= spread(scale_values(weights.scales), weights.group_scales)
    if weights.offsets is not None:
        values += spread(weights.offsets.float(), weights.group_offsets)
    return values if weights.input_order is None else values[:, weights.input_order.argsort()]


def take_rows(weights: AnyWeights, rows: torch.Tensor) -> AnyWeights:
    """Return a copy of the outputs that have these indices."""
    bias = None if weights.bias is None else weights.bias[rows]
    if isinstance(weights, Weights):
        return Weights(weights.matrix[rows], bias=bias)
    return replace(weights.with_terms(lambda term: term[rows]), bias=bias)


def take_columns(weights: PackedWeights, columns: range, inputs: int) -> AnyWeights:
    """Return some columns of a matrix of `inputs` columns, packed if `QuantFormat.for_columns` allows."""
    stored = weights.packing
    packing = stored.for_columns(columns, inputs)
    if packing is None:
        return Weights(dequantise(weights)[:, columns.start : columns.stop], bias=weights.bias)
    if len(columns) == weights.inputs:
        return weights
    terms = {"codes": weights.codes[:, columns.start // UNIT : columns.stop // UNIT]}
    blocks = [0] if stored.block == WHOLE_ROW else [start // stored.block for start in columns[:: packing.block]]
    terms |= {name: term[:, blocks] for name in _BY_BLOCK if (term := getattr(weights, name)) is not None}
    if stored.group:
        groups = slice(columns.start // stored.group, columns.stop // stored.group)
        terms |= {name: term[:, groups] for name in _BY_GROUP if (term := getattr(weights, name)) is not None}
    return replace(weights, packing=packing, **terms)


def concatenate(parts: list[Weights]) -> Weights:
    """Return one matrix with the outputs of all the parts."""
    if len(parts) == 1:
        return parts[0]
    biases = [part.bias for part in parts if part.bias is not None]
    return Weights(matrix=torch.cat([part.matrix for part in parts]), bias=torch.cat(biases) if biases else None)
