"""Describes a model's weights: their names and shapes in the checkpoint, and which slice of each is wanted.

`Linear`, `Norm` and the rest are frozen data, not torch modules, and hold no values. Each lists the checkpoint's
tensors that it needs with `tensors`, and gives the memory that it takes once loaded with `bytes`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from math import prod
from typing import NamedTuple

from workers.model.quantisation import MXFP4, QuantFormat

_FLOAT32_BYTES = 4


class StoredAs(Enum):
    """What a tensor holds, with the safetensors types that may hold it."""

    FLOATS = ("BF16", "F16", "F32", "F64")
    MATRIX = ("BF16", "F16", "F32", "F64", "F8_E4M3")  # in FP8 it comes with scales, and is dequantised as it is read
    INTEGERS = ("I32", "I64")
    FP8 = ("F8_E4M3",)
    FP4 = ("I8", "U8")  # two E2M1 codes in each byte, the lower one first
    SCALES = ("BF16", "F16", "F32", "F8_E8M0", "U8")  # the last two are biased powers of two
    POWERS = ("F8_E8M0", "U8")


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that the checkpoint must hold."""

    name: str
    shape: tuple[int, ...]
    stored_as: StoredAs = StoredAs.FLOATS


def scales_of(weight: str) -> str:
    """Return the name of the tensor with a quantised weight's scales."""
    return f"{weight}_scale_inv"


@dataclass(frozen=True)
class Table:
    """Describes a small tensor that is never split, and is held in float32."""

    name: str
    shape: tuple[int, ...]
    stored_as: StoredAs = StoredAs.FLOATS

    def tensors(self) -> Iterator[TensorSpec]:
        yield TensorSpec(self.name, self.shape, self.stored_as)

    def bytes(self, element_bytes: int) -> int:
        return _FLOAT32_BYTES * prod(self.shape)


@dataclass(frozen=True)
class Norm:
    """Describes an RMSNorm or, if `centred`, a LayerNorm with a bias.

    The weight that is applied is (the stored weight + `weight_offset`) * `scale`.
    """

    name: str | None  # None if no weight is stored, which counts as ones
    width: int
    epsilon: float
    centred: bool = False
    weight_offset: float = 0.0
    scale: float = 1.0
    weight: str = "weight"  # the last part of the weight's name

    def tensors(self) -> Iterator[TensorSpec]:
        if self.name:
            yield TensorSpec(f"{self.name}.{self.weight}", (self.width,))
        if self.centred:
            yield TensorSpec(f"{self.name}.bias", (self.width,))

    def bytes(self, element_bytes: int) -> int:
        vectors = 2 if self.centred else 1
        return _FLOAT32_BYTES * self.width * vectors


@dataclass(frozen=True)
class Linear:
    """Describes a linear layer or an embedding: the tensors `name.weight` and `name.bias`, or a slice of them."""

    name: str
    outputs: int  # of the stored matrix, whatever slice is wanted
    inputs: int
    bias: bool = False
    transposed: bool = False  # stored as [inputs, outputs]
    part: tuple[range, range] | None = None  # the wanted rows and columns; None for all
    packing: QuantFormat | None = None  # in the checkpoint

    @property
    def held_packing(self) -> QuantFormat | None:
        """The format of the wanted slice in memory, or None if that is the model's dtype."""
        return self.packing.for_columns(self.columns, self.inputs) if self.packing else None

    @property
    def rows(self) -> range:
        """The outputs that are wanted."""
        return self.part[0] if self.part else range(self.outputs)

    @property
    def columns(self) -> range:
        """The inputs that are wanted."""
        return self.part[1] if self.part else range(self.inputs)

    def with_rows(self, rows: range) -> "Linear":
        """Return a slice with fewer outputs. `rows` counts within the rows that are wanted now."""
        return replace(self, part=(self.rows[rows.start : rows.stop], self.columns))

    def with_columns(self, columns: range) -> "Linear":
        """Return a slice with fewer inputs. `columns` counts within the columns that are wanted now."""
        return replace(self, part=(self.rows, self.columns[columns.start : columns.stop]))

    def tensors(self) -> Iterator[TensorSpec]:
        if self.transposed:
            yield TensorSpec(f"{self.name}.weight", (self.inputs, self.outputs))
        else:
            yield TensorSpec(f"{self.name}.weight", (self.outputs, self.inputs), StoredAs.MATRIX)
        if self.bias:
            yield TensorSpec(f"{self.name}.bias", (self.outputs,))

    def bytes(self, element_bytes: int) -> int:
        return _matrix_bytes(self.held_packing, len(self.rows), len(self.columns), element_bytes, has_bias=self.bias)


class ExpertTensors(NamedTuple):
    """The tensors that hold one matrix of an expert."""

    matrix: TensorSpec
    scales: TensorSpec | None
    bias: TensorSpec | None


@dataclass(frozen=True)
class ExpertMatrices:
    """Describes the same projection (gate, up or down) of all of an MoE's experts. Quantised ones stay so in memory.

    Either `name` has a `{}` for the expert's number, or one tensor holds them all along its first dimension.
    """

    name: str
    count: int
    outputs: int
    inputs: int
    rows: range  # the outputs that are wanted, since gate and up may share a tensor
    experts: range  # those that are wanted
    packing: QuantFormat | None = None  # in the checkpoint
    bias: bool = False
    transposed: bool = False  # each is stored as [inputs, outputs]

    @property
    def held_packing(self) -> QuantFormat | None:
        """The format in memory, or None if that is the model's dtype."""
        return self.packing.for_columns(range(self.inputs), self.inputs) if self.packing else None

    @property
    def stacked(self) -> bool:
        """Whether one tensor holds all the experts."""
        return "{}" not in self.name

    def tensors_of(self, expert: int) -> ExpertTensors:
        """Return the tensors that hold one expert. If the experts are stacked, these are the same for each."""
        name = self.name.format(expert)
        stack = (self.count,) if self.stacked else ()
        bias = TensorSpec(f"{name}_bias", (*stack, self.outputs)) if self.bias else None
        if self.packing is None:
            shape = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
            return ExpertTensors(matrix=TensorSpec(name, (*stack, *shape)), scales=None, bias=bias)

        scales_shape = (*stack, self.outputs, self.packing.blocks(self.inputs))
        if self.packing != MXFP4:
            matrix = TensorSpec(name, (*stack, self.outputs, self.inputs), StoredAs.FP8)
            scales = TensorSpec(scales_of(name), scales_shape, StoredAs.SCALES)
        elif self.stacked:  # as gpt-oss is published
            matrix = TensorSpec(f"{name}_blocks", (*scales_shape, MXFP4.block // 2), StoredAs.FP4)
            scales = TensorSpec(f"{name}_scales", scales_shape, StoredAs.POWERS)
        else:  # as DeepSeek-V4 is published
            matrix = TensorSpec(name, (self.outputs, self.inputs // 2), StoredAs.FP4)
            scales = TensorSpec(scales_of(name), scales_shape, StoredAs.POWERS)
        return ExpertTensors(matrix=matrix, scales=scales, bias=bias)

    def tensors(self) -> Iterator[TensorSpec]:
        for expert in range(1 if self.stacked else self.count):
            yield from (tensor for tensor in self.tensors_of(expert) if tensor)

    def bytes(self, element_bytes: int) -> int:
        each = _matrix_bytes(self.held_packing, len(self.rows), self.inputs, element_bytes, has_bias=self.bias)
        return len(self.experts) * each


def _matrix_bytes(packing: QuantFormat | None, outputs: int, inputs: int, element_bytes: int, has_bias: bool) -> int:
    row_bytes = packing.row_bytes(inputs) if packing else inputs * element_bytes
    order_bytes = 4 * inputs if packing and packing.is_reordered else 0
    return outputs * (row_bytes + _FLOAT32_BYTES * has_bias) + order_bytes


Parameter = Table | Norm | Linear | ExpertMatrices
"""A leaf of a model description: anything that has weights."""
