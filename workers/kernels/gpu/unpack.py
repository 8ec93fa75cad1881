"""Loads a tile of a `Segment`'s weights, in any format. `workers.model.quantisation` gives the formula.

Codes become floats through their bits alone. That needs no FP8 or FP4 instruction, and so runs on every GPU.
"""

import struct
from math import gcd
from typing import Any

import triton
import triton.language as tl

from workers.kernels.gpu.weights import Segment
from workers.model.quantisation import LEVEL_TABLES, UNIT, Levels

_UNIT = tl.constexpr(UNIT)

# The 16 nonlinear levels, each plus 128 in a byte, as four words.
_LEVELS_0, _LEVELS_4, _LEVELS_8, _LEVELS_12 = map(
    tl.constexpr, struct.unpack("<4i", bytes(int(level) + 128 for level in LEVEL_TABLES[Levels.NONLINEAR]))
)


def tile_arguments(segment: Segment, block_k: int) -> dict[str, Any]:
    """Return the arguments that a kernel passes on to `weight_tile`, for tiles of `block_k` inputs."""
    packing = segment.packing
    return {
        "codes": segment.codes,
        "high_bits": segment.high_bits,
        "scales": segment.scales,
        "zero_points": segment.zero_points,
        "offsets": segment.offsets,
        "group_scales": segment.group_scales,
        "group_offsets": segment.group_offsets,
        "INPUTS": segment.inputs,
        "BITS": packing.bits if packing else 0,
        "LEVELS": packing.levels.value if packing else None,
        "ZERO": packing.zero if packing else 0,
        "SCALE_BLOCK": min(packing.block, segment.inputs) if packing else 0,
        "SCALE_RUN": (packing.group or gcd(packing.block, block_k)) if packing else 0,
        "BLOCK_K": block_k,
    }


@triton.jit
def _code_tile(
    codes: tl.tensor,
    high_bits: tl.tensor,
    row: tl.tensor,
    tile: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return [BLOCK_N, BLOCK_K] of int32, with a code in each. `workers.kernels.packing` gives the bits' order."""
    PER_BYTE: tl.constexpr = 1 if BITS == 8 else 2
    byte = tile * (BLOCK_K // PER_BYTE) + tl.arange(0, BLOCK_K // PER_BYTE)[None, :]
    result = tl.load(codes + row * (INPUTS // PER_BYTE) + byte, byte < INPUTS // PER_BYTE, 0).to(tl.int32)
    if BITS < 8:
        units = tl.reshape(result, [BLOCK_N, BLOCK_K // _UNIT, _UNIT // 2])
        result = tl.reshape(tl.permute(tl.join(units & 15, units >> 4), 0, 1, 3, 2), [BLOCK_N, BLOCK_K])
    if high_bits is not None:
        EXTRA: tl.constexpr = BITS - 4
        PER_WORD: tl.constexpr = 32 // EXTRA
        word = tile * (BLOCK_K // PER_WORD) + tl.arange(0, BLOCK_K // PER_WORD)[None, :]
        words = tl.load(high_bits + row * (INPUTS // PER_WORD) + word, word < INPUTS // PER_WORD, 0)
        place = tl.arange(0, PER_WORD)[None, None, :]
        high = words[:, :, None] >> (place % 4 * 8 + place // 4 * EXTRA) & (1 << EXTRA) - 1
        result |= tl.reshape(high, [BLOCK_N, BLOCK_K]) << 4
    return result


@triton.jit
def _levels(code: tl.tensor, LEVELS: tl.constexpr, ZERO: tl.constexpr) -> tl.tensor:
    """Return what each code stands for, in float32.

    The bits of an FP8 or FP4 code, put in a float16's places, give its value but for a power of two, subnormals
    included. An integer, put below the bits of 2 ** 23, gives that number plus itself.
    """
    if LEVELS == "fp8":
        bits = ((code & 0x7F) << 7 | (code & 0x80) << 8).to(tl.uint16)
        result = bits.to(tl.float16, bitcast=True).to(tl.float32) * 2**8
    elif LEVELS == "fp4":
        bits = ((code & 7) << 9 | (code & 8) << 12).to(tl.uint16)
        result = bits.to(tl.float16, bitcast=True).to(tl.float32) * 2**14
    elif LEVELS == "nonlinear":
        is_upper = (code & 4) != 0
        word = tl.where(code >= 8, tl.where(is_upper, _LEVELS_12, _LEVELS_8), tl.where(is_upper, _LEVELS_4, _LEVELS_0))
        level = word >> (code & 3) * 8 & 255
        result = (level | 0x4B000000).to(tl.float32, bitcast=True) - (2**23 + 128)
    else:
        result = (code | 0x4B000000).to(tl.float32, bitcast=True) - (2**23 + ZERO)
    return result


@triton.jit
def weight_tile(
    row: tl.tensor,  # [BLOCK_N, 1] of int64: each is expert * outputs + output
    tile: tl.tensor,  # which BLOCK_K inputs
    codes: tl.tensor,
    high_bits: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    offsets: tl.tensor,
    group_scales: tl.tensor,
    group_offsets: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    LEVELS: tl.constexpr,
    ZERO: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    SCALE_RUN: tl.constexpr,  # inputs that are sure to share every term: the format's group, if it has groups
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return [BLOCK_N, BLOCK_K] weights, in float32 if they are packed. Those beyond INPUTS are 0."""
    if scales is None:
        column = tile * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        result = tl.load(codes + row * INPUTS + column, column < INPUTS, 0.0)
    else:
        RUNS: tl.constexpr = BLOCK_K // SCALE_RUN
        run = tile * RUNS + tl.arange(0, RUNS)[None, :]
        inside = run * SCALE_RUN < INPUTS
        block = row * ((INPUTS + SCALE_BLOCK - 1) // SCALE_BLOCK) + run * SCALE_RUN // SCALE_BLOCK
        group = row * (INPUTS // SCALE_RUN) + run

        scale = tl.load(scales + block, inside, 0)
        if scale.dtype == tl.uint8:
            scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        scale = scale.to(tl.float32)
        if group_scales is not None:
            scale *= tl.load(group_scales + group, inside, 0).to(tl.float32)

        code = _code_tile(codes, high_bits, row, tile, INPUTS, BITS, BLOCK_N, BLOCK_K)
        values = _levels(tl.reshape(code, [BLOCK_N, RUNS, SCALE_RUN]), LEVELS, ZERO)
        if zero_points is not None:
            values -= tl.load(zero_points + block, inside, 0).to(tl.float32)[:, :, None]
        values *= scale[:, :, None]
        if offsets is not None:
            offset = tl.load(offsets + block, inside, 0).to(tl.float32)
            if group_offsets is not None:
                offset *= tl.load(group_offsets + group, inside, 0).to(tl.float32)
            values += offset[:, :, None]
        result = tl.reshape(values, [BLOCK_N, BLOCK_K])
    return result
