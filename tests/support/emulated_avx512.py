"""A pytest plugin that runs the AVX-512 bfloat16 kernels on any x86-64 processor with AVX2.

The kernels are written over portable vectors, apart from two instructions, which are emulated here. Give the run a
kernel cache of its own, since the cache knows only the real processor.
"""

from llvmlite import ir

from workers import cpu_info

_features = cpu_info.cpu_features() | {"avx512f", "avx512bf16"}
cpu_info.cpu_features = lambda: _features

from workers.kernels.cpu import simd  # noqa: E402  It reads the features as it is imported.

_call = simd.call


def _emulating_call(builder, name, result, *arguments):
    if "cvtneps2bf16" in name:
        return builder.trunc(simd.rounded_bits(builder, arguments[0]), ir.VectorType(simd.I16, simd.LANES))
    if "dpbf16ps" not in name:
        return _call(builder, name, result, *arguments)
    sums, *pairs = arguments
    words = [builder.bitcast(pair, simd.WORDS) for pair in pairs]
    for half in (lambda each: builder.and_(each, simd.WORDS(-0x10000)), lambda each: builder.shl(each, simd.WORDS(16))):
        sums = builder.fadd(sums, builder.fmul(*(builder.bitcast(half(each), simd.FLOATS) for each in words)))
    return sums


simd.call = _emulating_call

from workers.kernels.cpu import tile  # noqa: E402  It takes `call` as it is imported.

tile._pinned_avx512 = lambda builder, sums: sums  # It asks for a register of 512 bits.
