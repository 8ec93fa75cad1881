"""The formats of quantised weights. Each is one `QuantFormat`, by which every back end specialises its one kernel.

    weight = (level(code) - zero point) * scale * group scale + offset * group offset

A format leaves out the terms that it has no use for. `workers.kernels.packing` says how the terms lie in memory.
"""

from dataclasses import dataclass, replace
from enum import Enum
from math import gcd

UNIT = 32
"""The inputs whose codes are packed together. Packed rows begin and end on whole units."""

WHOLE_ROW = 1 << 30
"""The block of a format that has one scale for each output, or one for the whole matrix."""

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Levels(Enum):
    """What a code stands for."""

    INTEGERS = "integers"  # itself, less the format's `zero`
    NONLINEAR = "nonlinear"  # one of the 16 integers of IQ4_NL, which lie closer together near 0
    FP4 = "fp4"  # E2M1
    FP8 = "fp8"  # E4M3


LEVEL_TABLES = {
    Levels.NONLINEAR: (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    Levels.FP4: (*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES)),
}


class ScaleType(Enum):
    """The type of a format's scales and offsets. Each value is torch's name for the type."""

    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    POWER = "uint8"  # E8M0: the byte e stands for 2 ** (e - 127)

    @property
    def bytes(self) -> int:
        return {ScaleType.FLOAT32: 4, ScaleType.POWER: 1}.get(self, 2)


@dataclass(frozen=True)
class QuantFormat:
    """A format of quantised weights. Each `block` of inputs in a row has a scale of its own."""

    name: str  # as users know it
    bits: int  # of a code: 4, 5, 6 or 8
    block: int
    levels: Levels = Levels.INTEGERS
    zero: int = 0  # the code that stands for 0, where it is the same in every block
    scale_type: ScaleType = ScaleType.FLOAT16
    has_zero_points: bool = False  # each block has a byte that is subtracted from its codes
    has_offsets: bool = False  # each block has a number that is added to its weights
    group: int | None = None  # K-quants: each 16 or 32 inputs have a signed byte for the scale, and one for the offset
    is_reordered: bool = False  # GPTQ's act-order: a block's inputs are scattered along the row

    def blocks(self, inputs: int) -> int:
        """Count the blocks of a row, the last of which may be partial."""
        return -(-inputs // self.block)

    def row_bytes(self, inputs: int) -> int:
        """Return the size of one packed row in memory."""
        terms = 2 if self.has_offsets else 1
        block_bytes = terms * self.scale_type.bytes + self.has_zero_points
        group_bytes = terms * inputs // self.group if self.group else 0
        return inputs * self.bits // 8 + self.blocks(inputs) * block_bytes + group_bytes

    def for_columns(self, columns: range, inputs: int) -> "QuantFormat | None":
        """Return the format in which some columns of a matrix stay packed, or None if they must be dequantised.

        A slice that begins inside a block gets smaller blocks, among which the scales are repeated.
        """
        block = self.block if self.block == WHOLE_ROW else gcd(self.block, columns.start)
        if columns.start % UNIT or len(columns) % UNIT or block % UNIT:
            return None
        if self.is_reordered and len(columns) < inputs:  # Any number of each block's inputs may lie in the slice.
            return None
        return replace(self, block=block)


MXFP4 = QuantFormat("MXFP4", bits=4, block=32, levels=Levels.FP4, scale_type=ScaleType.POWER)

GGUF_FORMATS = {
    each.name: each
    for each in (
        QuantFormat("Q8_0", bits=8, block=32, zero=128),
        QuantFormat("Q4_0", bits=4, block=32, zero=8),
        QuantFormat("Q4_1", bits=4, block=32, has_offsets=True),
        QuantFormat("Q5_0", bits=5, block=32, zero=16),
        QuantFormat("Q5_1", bits=5, block=32, has_offsets=True),
        QuantFormat("Q4_K", bits=4, block=256, group=32, has_offsets=True),
        QuantFormat("Q5_K", bits=5, block=256, group=32, has_offsets=True),
        QuantFormat("Q6_K", bits=6, block=256, group=16, zero=32),
        QuantFormat("IQ4_NL", bits=4, block=32, levels=Levels.NONLINEAR),
        QuantFormat("IQ4_XS", bits=4, block=256, group=32, levels=Levels.NONLINEAR),
        MXFP4,
    )
}


def fp8_format(block: int = WHOLE_ROW) -> QuantFormat:
    """Return FP8 with a scale for each `block` inputs. Rows that share a scale in a file each hold a copy of it."""
    return QuantFormat("FP8", bits=8, block=block, levels=Levels.FP8, scale_type=ScaleType.FLOAT32)
