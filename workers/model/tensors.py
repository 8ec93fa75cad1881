"""What a model's files hold: the names and shapes of its tensors, and which part of each is wanted. Needs no torch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from math import prod


class Stored(Enum):
    """What a tensor holds, with the safetensors types that may hold it."""

    FLOATS = ("BF16", "F16", "F32", "F64")
    MATRIX = ("BF16", "F16", "F32", "F64", "F8_E4M3")  # in FP8 it comes with scales, and is widened as it is read
    INTEGERS = ("I32", "I64")
    FP8 = ("F8_E4M3",)
    FP4 = ("I8", "U8")  # two E2M1 codes in each byte, the lower one first
    SCALES = ("BF16", "F16", "F32", "F8_E8M0", "U8")  # the last two are biased powers of two
    POWERS = ("F8_E8M0", "U8")


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    stored: Stored = Stored.FLOATS


@dataclass(frozen=True)
class Packing:
    """Small floats, with one scale for each block of outputs and inputs."""

    bits: int
    block: tuple[int, int]

    def scales_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        return -(-outputs // self.block[0]), -(-inputs // self.block[1])

    def row_bytes(self, inputs: int) -> int:
        """In memory each output has its own scales: a byte for FP4, and a float32 for FP8."""
        return inputs * self.bits // 8 + self.scales_shape(1, inputs)[1] * (1 if self.bits == 4 else 4)


FP4 = Packing(4, (1, 32))


def scales_of(weight: str) -> str:
    return f"{weight}_scale_inv"


@dataclass(frozen=True)
class Table:
    """A tensor that is held whole, in float32."""

    name: str
    shape: tuple[int, ...]
    stored: Stored = Stored.FLOATS

    def tensors(self) -> Iterator[Tensor]:
        yield Tensor(self.name, self.shape, self.stored)

    def bytes(self, element_bytes: int) -> int:
        return 4 * prod(self.shape)


@dataclass(frozen=True)
class Norm:
    """RMS norm; or, if `centred`, layer norm with a bias. Its weight is (stored + `weight_offset`) * `scale`."""

    name: str | None  # None if nothing is stored, which counts as ones
    width: int
    epsilon: float
    centred: bool = False
    weight_offset: float = 0.0
    scale: float = 1.0
    weight: str = "weight"

    def tensors(self) -> Iterator[Tensor]:
        if self.name:
            yield Tensor(f"{self.name}.{self.weight}", (self.width,))
        if self.centred:
            yield Tensor(f"{self.name}.bias", (self.width,))

    def bytes(self, element_bytes: int) -> int:
        return 4 * self.width * (1 + self.centred)


@dataclass(frozen=True)
class Linear:
    """The tensors `name.weight` and `name.bias`, or a part of them."""

    name: str
    outputs: int
    inputs: int
    bias: bool = False
    transposed: bool = False  # stored as [inputs, outputs]
    part: tuple[range, range] | None = None

    @property
    def rows(self) -> range:
        """The outputs that are wanted."""
        return self.part[0] if self.part else range(self.outputs)

    @property
    def columns(self) -> range:
        """The inputs that are wanted."""
        return self.part[1] if self.part else range(self.inputs)

    def with_rows(self, rows: range) -> "Linear":
        """Narrowed to some of its present rows."""
        return replace(self, part=(self.rows[rows.start : rows.stop], self.columns))

    def with_columns(self, columns: range) -> "Linear":
        return replace(self, part=(self.rows, self.columns[columns.start : columns.stop]))

    def tensors(self) -> Iterator[Tensor]:
        if self.transposed:
            yield Tensor(f"{self.name}.weight", (self.inputs, self.outputs))
        else:
            yield Tensor(f"{self.name}.weight", (self.outputs, self.inputs), Stored.MATRIX)
        if self.bias:
            yield Tensor(f"{self.name}.bias", (self.outputs,))

    def bytes(self, element_bytes: int) -> int:
        return len(self.rows) * (len(self.columns) * element_bytes + 4 * self.bias)


@dataclass(frozen=True)
class ExpertMatrices:
    """The same matrix of several experts. They stay in memory as they are packed.

    Either `name` has a `{}` for the expert's number, or one tensor holds them all along its first dimension.
    """

    name: str
    count: int
    outputs: int
    inputs: int
    rows: range  # the outputs that are wanted, since gate and up may share a tensor
    experts: range  # those that are wanted
    packing: Packing | None = None
    bias: bool = False
    transposed: bool = False  # each is stored as [inputs, outputs]

    @property
    def stacked(self) -> bool:
        return "{}" not in self.name

    def of(self, expert: int) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The tensors with one expert's matrix, scales and bias."""
        name, stack = self.name.format(expert), (self.count,) if self.stacked else ()
        bias = Tensor(f"{name}_bias", (*stack, self.outputs)) if self.bias else None
        if self.packing is None:
            shape = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
            return Tensor(name, (*stack, *shape)), None, bias
        blocks = (*stack, *self.packing.scales_shape(self.outputs, self.inputs))
        if self.packing != FP4:
            matrix = Tensor(name, (*stack, self.outputs, self.inputs), Stored.FP8)
            return matrix, Tensor(scales_of(name), blocks, Stored.SCALES), bias
        if self.stacked:
            codes = Tensor(f"{name}_blocks", (*blocks, FP4.block[1] // 2), Stored.FP4)
            return codes, Tensor(f"{name}_scales", blocks, Stored.POWERS), bias
        codes = Tensor(name, (self.outputs, self.inputs // 2), Stored.FP4)
        return codes, Tensor(scales_of(name), blocks, Stored.POWERS), bias

    def tensors(self) -> Iterator[Tensor]:
        return (tensor for expert in range(1 if self.stacked else self.count) for tensor in self.of(expert) if tensor)

    def bytes(self, element_bytes: int) -> int:
        row = self.packing.row_bytes(self.inputs) if self.packing else self.inputs * element_bytes
        return len(self.experts) * len(self.rows) * (row + 4 * self.bias)


Part = Table | Norm | Linear | ExpertMatrices
