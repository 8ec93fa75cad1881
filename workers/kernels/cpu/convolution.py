"""The work before the gated delta rule, in place: the short causal convolution, SiLU and the L2 norms.

It is an instruction of its own because several value heads, on different threads, read one key head. In a state slot,
each head's history lies together, as [TAPS - 1, the head's channels] with the oldest input first.
"""

import math

from workers.kernels.cpu import state_slots
from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.needs import TAPS
from workers.kernels.cpu.simd import (
    LANES,
    Pointer,
    address_of,
    exp,
    floats,
    load,
    prefetch,
    reduce_sum,
    splat,
    store,
)
from workers.kernels.cpu.tape import Instruction, StepRecord

ROWS_AHEAD = 4
"""How far ahead a head's inputs are fetched. Its rows lie too far apart for the processor to foresee."""


@kernel
def _convolve_row(op: Instruction, head: Pointer, width: int, weights: Pointer, history: Pointer) -> float:
    """Convolve and activate one head of a row, and move its history on. Return the sum of the results' squares."""
    squares = splat(0.0)
    for i in range(0, width, LANES):
        prefetch(address_of(head + (ROWS_AHEAD * op.source_stride + i)))
        newer = load(head + i)
        total = newer * load(weights + ((TAPS - 1) * op.width + i))
        for tap in range(TAPS - 2, -1, -1):
            older = load(history + (tap * width + i))
            store(history + (tap * width + i), newer)
            total = total + older * load(weights + (tap * op.width + i))
            newer = older
        activated = total / (exp(0.0 - total) + 1.0)
        store(head + i, activated)
        squares = squares + activated * activated
    return reduce_sum(squares)


@kernel
def run(op: Instruction, step: StepRecord, head: int, start: int, stop: int) -> None:
    """Convolve one request's rows of one head, counting the query heads, then the key heads, then the value heads."""
    is_value = head >= 2 * op.key_heads
    width = op.value_dim if is_value else op.key_dim
    channel = head * op.key_dim + max(0, head - 2 * op.key_heads) * (op.value_dim - op.key_dim)
    for row in range(start, stop):
        history = state_slots.take_over(op, step, row, offset=(TAPS - 1) * channel, count=(TAPS - 1) * width)
        inputs = floats(op.source) + (row * op.source_stride + channel)
        squares = _convolve_row(op, inputs, width, weights=floats(op.weights) + channel, history=history)
        if not is_value:
            scale = (op.scale if head < op.key_heads else 1.0) / math.sqrt(squares + op.epsilon)
            for i in range(0, width, LANES):
                store(inputs + i, load(inputs + i) * scale)
