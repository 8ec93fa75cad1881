"""Kernels that treat each row by itself."""

import math

from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.linear import weight
from workers.kernels.cpu.simd import (
    LANES,
    Pointer,
    floats,
    integers,
    load,
    operands,
    splat,
    store,
    total,
)
from workers.kernels.cpu.tape import Instruction, StepRecord


@kernel
def normalise(weights: int, bias: int, epsilon: float, source: Pointer, target: Pointer, width: int) -> None:
    """Centred if there is a bias."""
    mean = splat(0.0)
    if bias:
        for i in range(0, width, LANES):
            mean = mean + load(source + i)
        mean = splat(total(mean) / width)
    squares = splat(0.0)
    for i in range(0, width, LANES):
        centred = load(source + i) - mean
        squares = squares + centred * centred
    scale = 1 / math.sqrt(total(squares) / width + epsilon)
    for i in range(0, width, LANES):
        result = (load(source + i) - mean) * scale * load(floats(weights) + i)
        store(target + i, result + load(floats(bias) + i) if bias else result)


@kernel
def _add(target: Pointer, update: Pointer, width: int) -> None:
    for i in range(0, width, LANES):
        store(target + i, load(target + i) + load(update + i))


@kernel
def copy_elements(source: Pointer, target: Pointer, width: int) -> None:
    whole = width - width % LANES
    for i in range(0, whole, LANES):
        store(target + i, load(source + i))
    for i in range(whole, width):
        store(target + i, source[i])


@kernel
def embed(op: Instruction, step: StepRecord, row: int, example: Pointer) -> None:
    """Reads a token's row out of the packed matrix, so that a tied head needs no second copy."""
    target, token = floats(op.target) + row * op.target_stride, integers(step.tokens)[row] - op.first
    for i in range(op.width):
        store(target + i, weight(op, token, i, example) * op.scale if 0 <= token < op.count else 0.0)
    if op.table:
        _add(target, floats(op.table) + integers(step.positions)[row] * op.width, op.width)


@kernel
def norm(op: Instruction, row: int, example: Pointer) -> None:
    source = floats(op.source) + row * op.source_stride
    if op.update:
        _add(source, floats(op.update) + row * op.source_stride, op.width)
    normalise(op.weights, op.bias, op.epsilon, source, operands(op.target, example) + row * op.target_stride, op.width)


@kernel
def add(op: Instruction, row: int) -> None:
    update = floats(op.source) + row * op.source_stride
    if op.weights:
        normalise(op.weights, op.bias, op.epsilon, update, update, op.width)
    target = floats(op.target) + row * op.target_stride
    for i in range(0, op.width, LANES):
        store(target + i, load(target + i) * op.scale + load(update + i) * op.update_scale)


@kernel
def copy(op: Instruction, source_row: int, target: Pointer, row: int) -> None:
    copy_elements(floats(op.source) + source_row * op.source_stride, target + row * op.target_stride, op.width)


@kernel
def all_reduce(op: Instruction, row: int) -> None:
    """A source row holds every rank's part side by side. All ranks add them in the same order."""
    source, target = floats(op.source) + row * op.source_stride, floats(op.target) + row * op.target_stride
    copy_elements(source, target, op.width)
    for rank in range(1, op.count):
        _add(target, source + rank * op.width, op.width)
