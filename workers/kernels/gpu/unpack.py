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
def _byte_tile(
    plane: tl.tensor, row: tl.tensor, tile: tl.tensor, INPUTS: tl.constexpr, BITS: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Load the bytes that hold BITS bits of each weight of a tile, each as a uint32."""
    PER_ROW: tl.constexpr = INPUTS * BITS // 8
    PER_TILE: tl.constexpr = BLOCK_K * BITS // 8
    byte = tile * PER_TILE + tl.arange(0, PER_TILE)[None, :]
    return tl.load(plane + row * PER_ROW + byte, byte < PER_ROW, 0).to(tl.uint32)


@triton.jit
def _with_shifted(runs: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Follow each run of [rows, runs, length] by a copy that is shifted down.

    With a join, unlike a broadcast, the compiler unpacks straight into the registers that the matrix product reads.
    """
    both = tl.permute(tl.join(runs, runs >> SHIFT), 0, 1, 3, 2)
    return tl.reshape(both, [runs.shape[0], runs.shape[1], 2 * runs.shape[2]])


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
    """Return [BLOCK_N, BLOCK_K] of uint32, with a code in each. `workers.kernels.packing` gives the bits' order."""
    result = _byte_tile(codes, row, tile, INPUTS, 8 if BITS == 8 else 4, BLOCK_K)
    if BITS < 8:
        units = tl.reshape(result, [BLOCK_N, BLOCK_K // _UNIT, _UNIT // 2])
        result = tl.reshape(_with_shifted(units, 4), [BLOCK_N, BLOCK_K]) & 15
    if high_bits is not None:
        EXTRA: tl.constexpr = BITS - 4
        high = _byte_tile(high_bits, row, tile, INPUTS, EXTRA, BLOCK_K)
        high = tl.reshape(high, [BLOCK_N, BLOCK_K * EXTRA // 32, 4])
        if EXTRA == 1:
            high = _with_shifted(high, 1)
        high = _with_shifted(_with_shifted(high, 2), 4)
        result |= (tl.reshape(high, [BLOCK_N, BLOCK_K]) & (1 << EXTRA) - 1) << 4
    return result


@triton.jit
def _scaled_levels(code: tl.tensor, zero: tl.tensor, scale: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """Return (level(code) - zero) * scale, in float32.

    The bits of an FP8 or FP4 code, put in a wider float's places, give its value but for a power of two, subnormals
    included. An integer, put below the bits of 2 ** 23, gives that number plus itself.
    """
    if LEVELS == "fp8":
        bits = code.to(tl.int32) << 24 >> 4 & ~0x78000000  # The sign has spread over the upper bits of the exponent.
        result = bits.to(tl.float32, bitcast=True) * (scale * 2.0**120)  # good for weights up to 10 ** 5
    elif LEVELS == "fp4":
        bits = (code.to(tl.int32) << 28 >> 19 & 0x8E00).to(tl.uint16)
        result = bits.to(tl.float16, bitcast=True).to(tl.float32) * (scale * 2**14)
    else:
        if LEVELS == "nonlinear":
            is_upper = (code & 4) != 0
            below_8 = tl.where(is_upper, _LEVELS_4, _LEVELS_0)
            word = tl.where(code < 8, below_8, tl.where(is_upper, _LEVELS_12, _LEVELS_8))
            code = word >> (code.to(tl.int32) & 3) * 8 & 255
            zero += 128
        result = ((code | 0x4B000000).to(tl.float32, bitcast=True) - (zero + 2**23)) * scale
    return result


@triton.jit
def weight_tile(
    row: tl.tensor,  # [BLOCK_N, 1] of int64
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
        zero = ZERO
        if zero_points is not None:
            zero += tl.load(zero_points + block, inside, 0).to(tl.float32)[:, :, None]
        code = tl.reshape(code, [BLOCK_N, RUNS, SCALE_RUN])
        values = _scaled_levels(code, zero, scale[:, :, None], LEVELS)
        if offsets is not None:
            offset = tl.load(offsets + block, inside, 0).to(tl.float32)
            if group_offsets is not None:
                offset *= tl.load(group_offsets + group, inside, 0).to(tl.float32)
            values += offset[:, :, None]
        result = tl.reshape(values, [BLOCK_N, BLOCK_K])
    return result
