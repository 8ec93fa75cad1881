"""Lets a kernel flush denormal numbers to zero. Some processors take a hundred times as long to compute with them."""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from workers.kernels.cpu.simd import I32, I64, Lowering, call, primitive
from workers.kernels.cpu.tile import keep_order

_FLUSH = 0x8040  # MXCSR's bits for flush-to-zero and denormals-are-zero


def _access_mxcsr(builder: ir.IRBuilder, instruction: str, word: ir.Value) -> ir.Value:
    """Run `stmxcsr` or `ldmxcsr` on a word in memory, and return the word. No load or store is moved across it."""
    slot = cgutils.alloca_once_value(builder, word)
    keep_order(builder)
    call(builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), slot)
    keep_order(builder)
    return builder.load(slot)


@primitive
def start_flushing() -> Lowering:
    """Make this thread treat denormal inputs and results as zeros. Return the mode to give to `restore`."""

    def emit(builder: ir.IRBuilder) -> ir.Value:
        mode = _access_mxcsr(builder, "stmxcsr", I32(0))
        _access_mxcsr(builder, "ldmxcsr", builder.or_(mode, I32(_FLUSH)))
        return builder.zext(mode, I64)

    return types.int64, emit


@primitive
def restore(mode: types.Type) -> Lowering:
    def emit(builder: ir.IRBuilder, mode: ir.Value) -> None:
        _access_mxcsr(builder, "ldmxcsr", builder.trunc(mode, I32))

    return types.void, emit
