"""Atomic counters and waiting, for threads and for ranks that share memory."""

from llvmlite import ir
from numba import types

from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.simd import I32, I64, Lowering, Pointer, PointerType, call, primitive

COUNTER_STRIDE = 16
"""The int64 words from one counter to the next, so that no two share a cache line."""

SPINS = 200

# The futex system call on x86-64, and its operations within one process.
_FUTEX = 202
_WAIT = 128
_WAKE = 129


def _word(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, I64.as_pointer())


@primitive
def atomic_load(word: PointerType) -> Lowering:
    return types.int64, lambda builder, address: builder.load_atomic(_word(builder, address), "acquire", 8, typ=I64)


@primitive
def still_holds(word: PointerType, value: types.Type) -> Lowering:
    """Say whether the word holds `value` after all earlier reads, as the reader of a seqlock must."""

    def emit(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> ir.Value:
        builder.fence("acquire")
        return builder.icmp_signed("==", builder.load_atomic(_word(builder, address), "acquire", 8, typ=I64), value)

    return types.boolean, emit


@primitive
def atomic_add(word: PointerType, amount: types.Type) -> Lowering:
    """Add `amount` to the word, and return its former value."""
    return types.int64, lambda builder, address, amount: builder.atomic_rmw(
        "add", _word(builder, address), amount, "seq_cst"
    )


@primitive
def compare_and_swap(word: PointerType, expected: types.Type, value: types.Type) -> Lowering:
    """Write `value` if the word holds `expected`. Return False if another thread has changed it first."""

    def emit(builder: ir.IRBuilder, address: ir.Value, expected: ir.Value, value: ir.Value) -> ir.Value:
        return builder.extract_value(builder.cmpxchg(_word(builder, address), expected, value, "seq_cst"), 1)

    return types.boolean, emit


@primitive
def ticks() -> Lowering:
    """Read the processor's time-stamp counter."""
    return types.int64, lambda builder: call(builder, "llvm.readcyclecounter", I64)


@primitive
def _futex(word: PointerType, operation: types.Type, value: types.Type) -> Lowering:
    return types.int64, lambda builder, *arguments: call(builder, "syscall", I64, I64(_FUTEX), *arguments, I64(0))


@primitive
def _pause() -> Lowering:
    def emit(builder: ir.IRBuilder) -> None:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void, emit


@primitive
def _yield() -> Lowering:
    return types.int32, lambda builder: call(builder, "sched_yield", I32)


@primitive
def _nap() -> Lowering:
    return types.int32, lambda builder: call(builder, "usleep", I32, I32(20))


@kernel
def sleep_while(word: Pointer, value: int) -> None:
    """Sleep while the word holds `value`, until `wake_all` is called on it. It may return early."""
    _futex(word, _WAIT, value & 0xFFFFFFFF)


@kernel
def wake_all(word: Pointer) -> None:
    _futex(word, _WAKE, 0x7FFFFFFF)


@kernel
def spin_until(word: Pointer, value: int) -> bool:
    """Wait for a few microseconds at most, and say whether the word has reached `value`."""
    for _ in range(SPINS):
        if atomic_load(word) >= value:
            return True
        _pause()
    return False


@kernel
def wait_until(word: Pointer, value: int, yields: int) -> None:
    """Wait until the word reaches `value`.

    It spins, then yields the core, then naps: the awaited thread may have lost its own core and need this one.
    """
    if spin_until(word, value):
        return
    while atomic_load(word) < value:
        yields -= 1
        if yields >= 0:
            _yield()
        else:
            _nap()
