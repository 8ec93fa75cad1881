"""Kernels that treat each row by itself: embedding, RMS and layer norms, residual additions, gates and copies."""

import math

from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.linear import read_weight
from workers.kernels.cpu.quantised import read_embedding
from workers.kernels.cpu.simd import (
    LANES,
    Pointer,
    exp,
    floats,
    integers,
    load,
    reduce_sum,
    splat,
    store,
)
from workers.kernels.cpu.tape import Instruction, StepRecord


@kernel
def normalise(weights: int, bias: int, epsilon: float, source: Pointer, target: Pointer, width: int) -> None:
    """Apply a layer norm if there is a bias, and else an RMS norm. `weights` and `bias` are addresses."""
    mean = splat(0.0)
    if bias:
        for i in range(0, width, LANES):
            mean = mean + load(source + i)
        mean = splat(reduce_sum(mean) / width)
    squares = splat(0.0)
    for i in range(0, width, LANES):
        centred = load(source + i) - mean
        squares = squares + centred * centred
    scale = 1 / math.sqrt(reduce_sum(squares) / width + epsilon)
    for i in range(0, width, LANES):
        result = (load(source + i) - mean) * scale * load(floats(weights) + i)
        store(target + i, result + load(floats(bias) + i) if bias else result)


@kernel
def add_elements(target: Pointer, update: Pointer, width: int) -> None:
    """Add `update` to `target` in place, in whole vectors."""
    for i in range(0, width, LANES):
        store(target + i, load(target + i) + load(update + i))


@kernel
def copy_elements(source: Pointer, target: Pointer, width: int) -> None:
    """Copy exactly `width` elements, converting them to the target's type."""
    whole = width - width % LANES
    for i in range(0, whole, LANES):
        store(target + i, load(source + i))
    for i in range(whole, width):
        store(target + i, source[i])


@kernel
def embed(op: Instruction, step: StepRecord, row: int, scratch: Pointer) -> None:
    """Read a token's embedding out of the packed matrix, so that a tied LM head needs no second copy."""
    target = floats(op.target) + row * op.target_stride
    token = integers(step.tokens)[row] - op.first
    is_here = 0 <= token < op.count
    if is_here and op.kernel:
        read_embedding(op, token, target, scratch)
        for i in range(0, op.width, LANES):
            store(target + i, load(target + i) * op.scale)
    else:
        for i in range(op.width):
            store(target + i, read_weight(op, token, i, scratch) * op.scale if is_here else 0.0)
    if op.bias:
        add_elements(target, floats(op.bias) + integers(step.token_types)[row] * op.width, op.width)
    if op.table:
        add_elements(target, floats(op.table) + integers(step.positions)[row] * op.width, op.width)


@kernel
def norm(op: Instruction, row: int, target: Pointer) -> None:
    """Norm a row. If a residual addition is fused in, first add `op.update` to the source in place.

    The caller passes `op.target` as a pointer of the type to convert to.
    """
    source = floats(op.source) + row * op.source_stride
    if op.update:
        add_elements(source, floats(op.update) + row * op.source_stride, op.width)
    normalise(op.weights, op.bias, op.epsilon, source=source, target=target + row * op.target_stride, width=op.width)


@kernel
def add(op: Instruction, row: int) -> None:
    """Add a source row, normed if there are weights, to the residual in the target. Each has its own scale."""
    update = floats(op.source) + row * op.source_stride
    if op.weights:
        normalise(op.weights, op.bias, op.epsilon, source=update, target=update, width=op.width)
    target = floats(op.target) + row * op.target_stride
    for i in range(0, op.width, LANES):
        store(target + i, load(target + i) * op.scale + load(update + i) * op.update_scale)


@kernel
def sigmoid_gate(op: Instruction, row: int, target: Pointer) -> None:
    """Multiply a row by the sigmoid of its gates, in place. The caller passes `op.target` as a pointer of its type."""
    gates = floats(op.source) + row * op.source_stride
    target = target + row * op.target_stride
    for i in range(0, op.width, LANES):
        gate = load(gates + i) if op.count > 1 else splat(gates[0])
        store(target + i, load(target + i) / (exp(0.0 - gate) + 1.0))


@kernel
def copy(op: Instruction, source_row: int, target: Pointer, target_row: int) -> None:
    """Copy a float32 row. The caller passes `op.target` as a pointer of the type to convert to."""
    source = floats(op.source) + source_row * op.source_stride
    copy_elements(source, target + target_row * op.target_stride, op.width)
