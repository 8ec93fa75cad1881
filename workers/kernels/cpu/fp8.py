"""Converts between float32 vectors and FP8 (E4M3), for quantised weights and for the KV cache."""

from llvmlite import ir
from numba import types

from workers.kernels.cpu.simd import (
    BYTES,
    FLOATS,
    HALF_FLOATS,
    I16,
    LANES,
    VECTOR,
    WORDS,
    Lowering,
    VectorType,
    primitive,
    read,
    write,
)

SHRINKAGE = 256.0
"""In a float16's places, a code's bits give its value divided by this, subnormals included."""

_SHORTS = ir.VectorType(I16, LANES)
LARGEST = 448.0
_SMALLEST_NORMAL = 2.0**-6
_NAN = 0x7F


def read_shrunk(builder: ir.IRBuilder, address: ir.Value, keeps_nan: bool = False) -> ir.Value:
    """Read 16 codes, as their values divided by `SHRINKAGE`."""
    bits = builder.shl(builder.sext(read(builder, address, BYTES), _SHORTS), _SHORTS(7))
    bits = builder.and_(bits, _SHORTS(~0x4000))
    if keeps_nan:  # Only that code carries into the exponent's top bit.
        bits = builder.or_(bits, builder.and_(builder.add(bits, _SHORTS(0x80)), _SHORTS(0x4000)))
    return builder.fpext(builder.bitcast(bits, HALF_FLOATS), FLOATS)


@primitive
def load_fp8(address: types.Type) -> Lowering:
    return VECTOR, lambda builder, address: builder.fmul(
        read_shrunk(builder, address, keeps_nan=True), FLOATS(SHRINKAGE)
    )


@primitive
def nearest_level(vector: VectorType) -> Lowering:
    """Round to FP8's three bits of mantissa, to estimate an error. It knows of no ties and no limits to the range."""

    def emit(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        bits = builder.add(builder.bitcast(vector, WORDS), WORDS(1 << 19))
        return builder.bitcast(builder.and_(bits, WORDS(-1 << 20)), FLOATS)

    return VECTOR, emit


@primitive
def store_fp8(address: types.Type, vector: VectorType) -> Lowering:
    """Write the nearest codes, with ties to even. FP8 has no infinity, so what is too large becomes its largest."""

    def emit(builder: ir.IRBuilder, address: ir.Value, vector: ir.Value) -> None:
        sign = builder.and_(builder.lshr(builder.bitcast(vector, WORDS), WORDS(24)), WORDS(0x80))
        size = builder.bitcast(builder.and_(builder.bitcast(vector, WORDS), WORDS(0x7FFFFFFF)), FLOATS)
        size = builder.select(builder.fcmp_ordered("<", size, FLOATS(LARGEST)), size, FLOATS(LARGEST))
        bits = builder.bitcast(size, WORDS)
        half = builder.add(builder.and_(builder.lshr(bits, WORDS(20)), WORDS(1)), WORDS(0x7FFFF))
        normal = builder.sub(builder.lshr(builder.add(bits, half), WORDS(20)), WORDS(127 - 7 << 3))
        # The last bit of a float32 near 2 ** 14 is worth as much as a subnormal code's, so the addition rounds.
        subnormal = builder.and_(builder.bitcast(builder.fadd(size, FLOATS(2.0**14)), WORDS), WORDS(15))
        codes = builder.select(builder.fcmp_ordered("<", size, FLOATS(_SMALLEST_NORMAL)), subnormal, normal)
        codes = builder.select(builder.fcmp_unordered("uno", vector, vector), WORDS(_NAN), codes)
        write(builder, address, builder.trunc(builder.or_(codes, sign), BYTES))

    return types.void, emit
