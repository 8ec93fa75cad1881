"""Vector primitives that dequantise the FP8 and FP4 weights that `workers.kernels.packing` describes.

Words of packed codes travel as the bits of a float32 vector.
"""

from llvmlite import ir
from numba import types

from workers.kernels.cpu.jit import Compiled
from workers.kernels.cpu.simd import (
    FLOATS,
    I32,
    LANES,
    VECTOR,
    WORDS,
    Lowering,
    VectorType,
    broadcast,
    primitive,
    read,
    rounded_bits,
)


def _decoder(exponent_bits: int, fraction_bits: int) -> Compiled:
    """Make the primitive `decode(words, index)`, which returns the value of code number `index` in each word."""
    size = 1 + exponent_bits + fraction_bits
    bias = 2 ** (exponent_bits - 1) - 1

    def emit(builder: ir.IRBuilder, words: ir.Value, index: ir.Value) -> ir.Value:
        shift = broadcast(builder, builder.mul(builder.trunc(index, I32), I32(size)))
        code = builder.lshr(builder.bitcast(words, WORDS), shift)
        magnitude = builder.and_(code, WORDS(2 ** (size - 1) - 1))
        normal = builder.add(builder.shl(magnitude, WORDS(23 - fraction_bits)), WORDS(127 - bias << 23))
        # Subnormal codes go through an integer, since multiplying a subnormal float32 by a constant is slow.
        subnormal = builder.fmul(builder.sitofp(magnitude, FLOATS), FLOATS(2.0 ** (1 - bias - fraction_bits)))
        is_subnormal = builder.icmp_signed("<", magnitude, WORDS(2**fraction_bits))
        sign = builder.shl(builder.lshr(code, WORDS(size - 1)), WORDS(31))
        unsigned = builder.select(is_subnormal, builder.bitcast(subnormal, WORDS), normal)
        return builder.bitcast(builder.or_(unsigned, sign), FLOATS)

    return primitive(lambda words, index: (VECTOR, emit))


decode_fp4 = _decoder(exponent_bits=2, fraction_bits=1)
decode_fp8 = _decoder(exponent_bits=4, fraction_bits=3)


@primitive
def powers_of_two(address: types.Type) -> Lowering:
    """Read a vector of scales that are stored as one exponent byte each (E8M0)."""

    def emit(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        exponents = builder.zext(read(builder, address, ir.VectorType(ir.IntType(8), LANES)), WORDS)
        return builder.bitcast(builder.shl(exponents, WORDS(23)), FLOATS)

    return VECTOR, emit


@primitive
def bfloat16_pairs(first: VectorType, second: VectorType) -> Lowering:
    """Round two vectors to bfloat16, and pack them lane by lane into words."""

    def emit(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
        high = builder.shl(rounded_bits(builder, second), WORDS(16))
        return builder.bitcast(builder.or_(rounded_bits(builder, first), high), FLOATS)

    return VECTOR, emit
