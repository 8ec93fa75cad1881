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
def atomic_add(word: PointerType, amount: types.Type) -> Lowering:
    """Add `amount` to the word, and return its former value."""
    return types.int64, lambda builder, address, amount: builder.atomic_rmw(
        "add", _word(builder, address), amount, "seq_cst"
    )


@primitive
def claim(word: PointerType, ticket: types.Type) -> Lowering:
    """Move the word from `ticket` to the next number. Return False if another thread did so first."""

    def emit(builder: ir.IRBuilder, address: ir.Value, ticket: ir.Value) -> ir.Value:
        outcome = builder.cmpxchg(_word(builder, address), ticket, builder.add(ticket, I64(1)), "seq_cst")
        return builder.extract_value(outcome, 1)

    return types.boolean, emit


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
def wait_until(word: Pointer, value: int, yields: int) -> None:
    """Wait until the word reaches `value`.

    It spins, then yields the core, then naps: the awaited thread may have lost its own core and need this one.
    """
    tries = 0
    while atomic_load(word) < value:
        tries += 1
        if tries < SPINS:
            _pause()
        elif tries < SPINS + yields:
            _yield()
        else:
            _nap()
