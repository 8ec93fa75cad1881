"""Describes a model's weights: their names and shapes in the checkpoint, and which slice of each is wanted.

`Linear`, `Norm` and the rest are frozen data, not torch modules, and hold no values. Each lists the checkpoint's
tensors that it needs with `tensors`, and gives the memory that it takes once loaded with `bytes`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TypeVar

from workers.model.file_layouts import FileLayout, MatrixTensors, Scheme, quantised_tensors
from workers.model.file_layouts import StoredAs as StoredAs
from workers.model.file_layouts import TensorSpec as TensorSpec
from workers.model.quantisation import QuantFormat

_FLOAT32_BYTES = 4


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
class Interleaving:
    """Picks one projection out of a stored matrix that holds several, head by head."""

    period: int  # the stored rows of one head
    own: range  # those among them that belong to this projection


@dataclass(frozen=True)
class Linear:
    """Describes a linear layer or an embedding: the tensors `name.weight` and `name.bias`, or a slice of them."""

    name: str
    outputs: int  # of the stored matrix, whatever slice is wanted
    inputs: int
    bias: bool = False
    transposed: bool = False  # stored as [inputs, outputs], unless it is quantised
    part: tuple[range, range] | None = None  # the wanted rows and columns; None for all
    packing: QuantFormat | None = None  # in the checkpoint
    layout: FileLayout | None = None  # of a quantised matrix in safetensors
    interleaving: Interleaving | None = None  # if given, `part` and `rows` count only the rows that it picks

    @property
    def held_packing(self) -> QuantFormat | None:
        """The format of the wanted slice in memory, or None if that is the model's dtype."""
        return self.packing.for_columns(self.columns, self.inputs) if self.packing else None

    @property
    def rows(self) -> range:
        """The outputs that are wanted."""
        if self.part:
            return self.part[0]
        pattern = self.interleaving
        return range(self.outputs // pattern.period * len(pattern.own) if pattern else self.outputs)

    @property
    def stored_rows(self) -> Sequence[int]:
        """Where the wanted outputs lie in the stored matrix, in rising order."""
        if not (pattern := self.interleaving):
            return self.rows
        places = (divmod(row, len(pattern.own)) for row in self.rows)
        return [head * pattern.period + pattern.own[index] for head, index in places]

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

    def matrix_tensors(self) -> MatrixTensors:
        """Return the tensors that hold the whole matrix."""
        return _matrix_tensors(self, f"{self.name}.weight", stack=())

    def tensors(self) -> Iterator[TensorSpec]:
        yield from filter(None, self.matrix_tensors())
        if self.bias:
            yield TensorSpec(f"{self.name}.bias", (self.outputs,))

    def bytes(self, element_bytes: int) -> int:
        return _matrix_bytes(self.held_packing, len(self.rows), len(self.columns), element_bytes, has_bias=self.bias)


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
    layout: FileLayout | None = None  # of a quantised matrix in safetensors
    bias: bool = False
    transposed: bool = False  # each is stored as [inputs, outputs], unless it is quantised
    unstacked_name: str | None = None  # with a `{}`; quantisers store the wanted rows of each expert under it

    @property
    def held_packing(self) -> QuantFormat | None:
        """The format in memory, or None if that is the model's dtype."""
        return self.packing.for_columns(range(self.inputs), self.inputs) if self.packing else None

    @property
    def stacked(self) -> bool:
        """Whether one tensor holds all the experts."""
        return "{}" not in self.name

    def unstacked(self) -> "ExpertMatrices":
        """Return the same projection as it is stored under `unstacked_name`, if there is one."""
        if self.unstacked_name is None:
            return self
        outputs = len(self.rows)
        return replace(self, name=self.unstacked_name, outputs=outputs, rows=range(outputs), unstacked_name=None)

    def matrix_tensors(self, expert: int = 0) -> MatrixTensors:
        """Return the tensors that hold one expert's matrix. If the experts are stacked, these are the same for each."""
        return _matrix_tensors(self, self.name.format(expert), stack=self._stack)

    def bias_tensor(self, expert: int) -> TensorSpec | None:
        return TensorSpec(f"{self.name.format(expert)}_bias", (*self._stack, self.outputs)) if self.bias else None

    def tensors(self) -> Iterator[TensorSpec]:
        for expert in range(1 if self.stacked else self.count):
            yield from filter(None, (*self.matrix_tensors(expert), self.bias_tensor(expert)))

    @property
    def _stack(self) -> tuple[int, ...]:
        return (self.count,) if self.stacked else ()

    def bytes(self, element_bytes: int) -> int:
        each = _matrix_bytes(self.held_packing, len(self.rows), self.inputs, element_bytes, has_bias=self.bias)
        return len(self.experts) * each


AnyMatrix = TypeVar("AnyMatrix", Linear, ExpertMatrices)


def scheme_of(matrix: Linear | ExpertMatrices) -> Scheme | None:
    """Return how a matrix is quantised in safetensors, or None if it is not."""
    return Scheme(matrix.packing, matrix.layout) if matrix.packing and matrix.layout else None


def with_scheme(matrix: AnyMatrix, scheme: Scheme | None) -> AnyMatrix:
    """Return the same matrix, quantised by `scheme` or not at all."""
    packing, layout = scheme or (None, None)
    return replace(matrix, packing=packing, layout=layout)


def _matrix_tensors(matrix: Linear | ExpertMatrices, weight: str, stack: tuple[int, ...]) -> MatrixTensors:
    if scheme := scheme_of(matrix):
        return quantised_tensors(weight, outputs=matrix.outputs, inputs=matrix.inputs, scheme=scheme, stack=stack)
    shape = (matrix.inputs, matrix.outputs) if matrix.transposed else (matrix.outputs, matrix.inputs)
    return MatrixTensors(matrix=TensorSpec(weight, (*stack, *shape)))


def _matrix_bytes(packing: QuantFormat | None, outputs: int, inputs: int, element_bytes: int, has_bias: bool) -> int:
    row_bytes = packing.row_bytes(inputs) if packing else inputs * element_bytes
    order_bytes = 4 * inputs if packing and packing.is_reordered else 0
    return outputs * (row_bytes + _FLOAT32_BYTES * has_bias) + order_bytes


Parameter = Table | Norm | Linear | ExpertMatrices
"""A leaf of a model description: anything that has weights."""
