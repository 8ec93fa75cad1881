"""Records matrix products on the tape, for dense layers and experts, whatever the formats of their weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import torch

from kvcache.dtype import DType
from workers.kernels.cpu import format_kernels
from workers.kernels.cpu.integer_tile import ROW_UNIT_BYTES, raised_by
from workers.kernels.cpu.memory import RowBuffer, RowBufferPool
from workers.kernels.cpu.packer import Panels, WeightPacker
from workers.kernels.cpu.program import Fields, TapeProgram
from workers.kernels.cpu.quant_layout import scales_per_unit
from workers.kernels.cpu.tape import ActivationCode, Opcode
from workers.kernels.packing import AnyWeights, Weights, concatenate
from workers.model.description import Activation
from workers.model.quantisation import UNIT, Levels, QuantFormat


@dataclass(frozen=True)
class PackedMatrix:
    """This back end's `Matrix`. Unquantised neighbours are fused, and each quantised part is multiplied by itself."""

    parts: tuple[Panels, ...]
    gate: Panels | None = None  # unless it is fused with the one part

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)

    @property
    def in_order(self) -> tuple[Panels, ...]:
        """All its panels, in the order of the outputs that LoRA counts: a gate's come first."""
        return (self.gate, *self.parts) if self.gate else self.parts


def pack_side_by_side(packer: WeightPacker, parts: Sequence[AnyWeights]) -> PackedMatrix:
    """Pack a matrix that has the outputs of all `parts`."""
    runs: list[AnyWeights] = []
    for is_plain, group in groupby(parts, key=lambda part: isinstance(part, Weights)):
        run = list(group)
        runs += [concatenate([part for part in run if isinstance(part, Weights)])] if is_plain else run
    return PackedMatrix(tuple(packer.pack(each) for each in runs))


def pack_gated(packer: WeightPacker, gate: AnyWeights, up: AnyWeights) -> PackedMatrix:
    """Pack the gate and the up projection of an MLP."""
    if isinstance(gate, Weights) and isinstance(up, Weights):
        return PackedMatrix((packer.pack_together([gate, up]),))
    return PackedMatrix((packer.pack(up),), gate=packer.pack(gate))


class Products:
    """Appends the instructions of a product, and those that first bring its input to the form that the weights need."""

    def __init__(self, program: TapeProgram, buffers: RowBufferPool, dtype: DType, operand_dtype: torch.dtype) -> None:
        self._record = program.record
        self._buffers = buffers
        self._dtype = dtype
        self._operand_dtype = operand_dtype

    def record(
        self,
        rows: RowBuffer,
        matrix: PackedMatrix,
        activation: Activation | None,
        routing: Fields | None = None,
        lora: Fields | None = None,
    ) -> RowBuffer:
        """Record the product of `rows`, which are operands. With `routing` they are a MoE layer's, sorted by expert."""
        opcode = Opcode.MOE_LINEAR if routing else Opcode.LINEAR
        prepared: dict[object, RowBuffer] = {}
        first_strips = accumulate((2 * panels.count for panels in matrix.in_order), initial=0)

        def multiply(panels: Panels, target: RowBuffer, fields: Fields) -> None:
            source = self._prepare(rows, panels, routing or {}, prepared)
            fields = fields | self._matrix_fields(panels) | {"remainders": len(source.memory) > len(rows.memory)}
            if lora:
                fields |= lora | {"first_strip": next(first_strips)}
            self._record(opcode, source=source, target=target, **fields, **routing or {})

        fields = _activation_fields(activation)
        if matrix.gate:
            gate = self._take_like(rows, matrix.outputs, torch.float32)
            multiply(matrix.gate, gate, {})
            fields |= {"update": gate.memory, "update_stride": gate.memory.stride(0)}
        target = self._take_like(rows, matrix.outputs, self._operand_dtype if activation else torch.float32)
        column = 0
        for part in matrix.parts:  # A part's last panel may reach into the next part's columns, which come later.
            outputs = RowBuffer(target.memory[:, column:], width=part.outputs, sampled=rows.sampled)
            multiply(part, outputs, fields)
            column += part.outputs
        return target

    def embedding_fields(self, panels: Panels) -> Fields:
        fields: Fields = {"weights": panels.words, "terms": panels.terms, "depth": panels.depth, "panels": panels.count}
        if panels.packing:
            fields["kernel"] = format_kernels.address_for(format_kernels.read_row, panels.packing, DType.FLOAT32)
        return fields

    def _uses_integers(self, packing: QuantFormat) -> bool:
        """In float32 the activations are never rounded, so the results are those of the dequantised model."""
        return self._dtype is not DType.FLOAT32 and packing.levels is not Levels.FP8

    def _prepare(self, rows: RowBuffer, panels: Panels, routing: Fields, made: dict[object, RowBuffer]) -> RowBuffer:
        """Return the rows as `panels` takes them. `made` has the forms that other parts of the matrix have needed."""
        order = panels.input_order
        if order is not None:
            reordered = self._take_like(rows, rows.width, self._operand_dtype)
            rows = self._record(Opcode.REORDER, source=rows, target=reordered, weights=order, **routing)
        if not (panels.packing and self._uses_integers(panels.packing)):
            return rows
        # The LM head's rounding would go straight into the logits, and be a quarter of the squared error.
        # It has few rows, so each is multiplied twice: rounded, and then what that left over.
        remainders = rows.sampled and not routing
        form = {
            "raised": raised_by(panels.packing),
            "groups": scales_per_unit(panels.packing),
            "remainders": remainders,
        }
        key = (*form.values(), id(order))
        if key not in made:
            width = panels.depth // UNIT * ROW_UNIT_BYTES
            target = self._buffers.take(width, torch.uint8, rows.sampled, rows=(1 + remainders) * len(rows.memory))
            made[key] = self._record(Opcode.QUANTISE, source=rows, target=target, depth=panels.depth, **form, **routing)
        return made[key]

    def _matrix_fields(self, panels: Panels) -> Fields:
        fields: Fields = {
            "weights": panels.words,
            "terms": panels.terms,
            "bias": panels.bias,
            "gated": panels.gated,
            "depth": panels.depth,
            "panels": panels.count,
        }
        if packing := panels.packing:
            kernel = (
                format_kernels.multiply_integers if self._uses_integers(packing) else format_kernels.multiply_floats
            )
            fields["kernel"] = format_kernels.address_for(kernel, packing, self._dtype)
        return fields

    def _take_like(self, rows: RowBuffer, width: int, dtype: torch.dtype) -> RowBuffer:
        return self._buffers.take(width, dtype, rows.sampled, rows=len(rows.memory))


def _activation_fields(activation: Activation | None) -> Fields:
    if activation is None:
        return {}
    return {
        "activation": ActivationCode[activation.kind.name],
        "sharpness": activation.sharpness,
        "limit": activation.limit,
        "offset": activation.offset,
    }
