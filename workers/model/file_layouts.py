"""How safetensors checkpoints store a matrix, quantised or not: the names, types and shapes of its tensors.

`workers.layers.packed_tensors` turns those tensors into `PackedWeights`.
"""

import re
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from workers.model.quantisation import QuantFormat, fp8_format

NAME_PREFIX = re.compile(r"^((model|language_model|transformer)\.)+")
"""The start of a tensor's name, which depends on whether the model was saved bare, with an LM head or as multimodal."""

WORD_BITS = 32
"""The integer formats fill int32 words with codes, from the lowest bits up."""


class StoredAs(Enum):
    """What a tensor holds, with the safetensors types that may hold it."""

    FLOATS = ("BF16", "F16", "F32", "F64")
    INTEGERS = ("I32", "I64")
    WORDS = ("I32",)
    FP8 = ("F8_E4M3",)
    FP4 = ("I8", "U8")  # two E2M1 codes in each byte, the lower one first
    SCALES = ("BF16", "F16", "F32", "F8_E8M0", "U8")  # the last two are biased powers of two
    FLOAT_SCALES = ("BF16", "F16", "F32")
    POWERS = ("F8_E8M0", "U8")


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that the checkpoint must hold."""

    name: str
    shape: tuple[int, ...]
    stored_as: StoredAs = StoredAs.FLOATS


class LayoutKind(Enum):
    """A convention for storing a quantised matrix."""

    FP8 = "fp8"
    FP4 = "fp4"  # as DeepSeek-V4 is published
    FP4_BLOCKS = "fp4_blocks"  # as gpt-oss is published
    AWQ = "awq"  # a word has the codes of eight outputs
    GPTQ = "gptq"  # a word has the codes of several inputs, and zero points are stored less one
    GPTQ_V2 = "gptq_v2"  # zero points are stored as they are
    PACK_QUANTIZED = "pack-quantized"  # the integers of compressed-tensors


@dataclass(frozen=True)
class FileLayout:
    """What a reader must know of a quantised matrix beyond its `QuantFormat`."""

    kind: LayoutKind
    scale_rows: int = 1  # the outputs that share a scale
    has_block_indices: bool = False  # a tensor, `g_idx`, gives each input's block


class Scheme(NamedTuple):
    """One way to quantise a matrix and store it."""

    packing: QuantFormat
    layout: FileLayout


def fp8_scheme(rows: int, columns: int) -> Scheme:
    """Return FP8 with a scale for each block of this size. Either side may be `WHOLE_ROW`, which means all."""
    return Scheme(fp8_format(columns), FileLayout(LayoutKind.FP8, scale_rows=rows))


class MatrixTensors(NamedTuple):
    """The tensors that hold one matrix, without its bias."""

    matrix: TensorSpec  # the weights, or their codes
    scales: TensorSpec | None = None
    zero_points: TensorSpec | None = None
    block_indices: TensorSpec | None = None


def quantised_tensors(weight: str, outputs: int, inputs: int, scheme: Scheme, stack: tuple[int, ...]) -> MatrixTensors:
    """Return the tensors that stand in for the unquantised tensor `weight`. Each shape begins with `stack`."""
    packing, layout = scheme
    blocks = packing.blocks(inputs)
    module = weight.removesuffix(".weight")

    def spec(name: str, stored_as: StoredAs, *shape: int) -> TensorSpec:
        return TensorSpec(name, (*stack, *shape), stored_as)

    def words(codes: int) -> int:
        return -(-codes * packing.bits // WORD_BITS)

    match layout.kind:
        case LayoutKind.FP8:
            return MatrixTensors(
                matrix=spec(weight, StoredAs.FP8, outputs, inputs),
                scales=spec(f"{weight}_scale_inv", StoredAs.SCALES, -(-outputs // layout.scale_rows), blocks),
            )
        case LayoutKind.FP4:
            return MatrixTensors(
                matrix=spec(weight, StoredAs.FP4, outputs, inputs // 2),
                scales=spec(f"{weight}_scale_inv", StoredAs.POWERS, outputs, blocks),
            )
        case LayoutKind.FP4_BLOCKS:
            return MatrixTensors(
                matrix=spec(f"{weight}_blocks", StoredAs.FP4, outputs, blocks, packing.block // 2),
                scales=spec(f"{weight}_scales", StoredAs.POWERS, outputs, blocks),
            )
        case LayoutKind.PACK_QUANTIZED:
            zero_points = spec(f"{weight}_zero_point", StoredAs.WORDS, words(outputs), blocks)
            return MatrixTensors(
                matrix=spec(f"{weight}_packed", StoredAs.WORDS, outputs, words(inputs)),
                scales=spec(f"{weight}_scale", StoredAs.FLOAT_SCALES, outputs, blocks),
                zero_points=zero_points if packing.has_zero_points else None,
                block_indices=spec(f"{weight}_g_idx", StoredAs.INTEGERS, inputs) if layout.has_block_indices else None,
            )
        case LayoutKind.AWQ | LayoutKind.GPTQ | LayoutKind.GPTQ_V2:
            shape = (inputs, words(outputs)) if layout.kind is LayoutKind.AWQ else (words(inputs), outputs)
            return MatrixTensors(
                matrix=spec(f"{module}.qweight", StoredAs.WORDS, *shape),
                scales=spec(f"{module}.scales", StoredAs.FLOAT_SCALES, blocks, outputs),
                zero_points=spec(f"{module}.qzeros", StoredAs.WORDS, blocks, words(outputs)),
                block_indices=spec(f"{module}.g_idx", StoredAs.INTEGERS, inputs) if layout.has_block_indices else None,
            )
