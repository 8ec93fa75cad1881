"""Linear layers over packed weights, with bias, activation and gate applied while the result is still in cache.

A packed matrix is a row of panels. A panel holds 32 outputs, word by word along the inputs. The words are dealt out to
four strands, which lie one after another: a core draws more from memory when it reads in several places at once. In a
gated matrix, a panel holds 16 outputs of the gate and the same 16 of the other matrix.
"""

import math

from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    address_of,
    elements,
    exp,
    floats,
    larger,
    load,
    operands,
    per_word,
    prefetch,
    smaller,
    splat,
    store,
)  # fmt: skip
from workers.kernels.cpu.tape import ActivationCode, Instruction
from workers.kernels.cpu.tile import COLUMNS, ROWS, Tile, accumulate, by_rows, store_tile

BLOCK_ROWS = 160
"""Rows that pass a panel before the next panel is taken; they stay in the second-level cache."""

TASKS_PER_THREAD = 3
STRANDS = 4
AHEAD = 2048
"""How many bytes ahead a single tile of rows prefetches its weights."""

_GELU = -2 * math.sqrt(2 / math.pi)


@kernel
def panel_runs(op: Instruction, threads: int) -> int:
    return min(op.panels, threads * TASKS_PER_THREAD)


@kernel
def count_tasks(op: Instruction, rows: int, threads: int) -> int:
    return -(-rows // BLOCK_ROWS) * panel_runs(op, threads)


@kernel
def element(op: Instruction, panel: Pointer, column: int, i: int) -> Pointer:
    """Where a panel holds input `i` of one of its outputs."""
    pair = per_word(panel)
    word = i // pair % STRANDS * (op.depth // pair // STRANDS) + i // pair // STRANDS
    return panel + ((word * COLUMNS + column) * pair + i % pair)


@kernel
def weight(op: Instruction, output: int, i: int, example: Pointer) -> float:
    """One element of a matrix that is not gated."""
    panel = elements(op.weights, example) + output // COLUMNS * op.depth * COLUMNS
    return element(op, panel, output % COLUMNS, i)[0]


@by_rows
def _multiply(
    tile: Tile, source: Pointer, stride: int, panel: Pointer, depth: int, ahead: int, pace: int, sums: Pointer
) -> None:
    """At the end of each strand, prefetching goes on in the same strand of the next panel."""
    pair, length = per_word(panel), depth // STRANDS
    strand_bytes = length * (COLUMNS * 4 // pair)
    for i in range(0, length, pair):
        for strand in range(STRANDS):
            prefetch(ahead + strand * strand_bytes)
            prefetch(ahead + strand * strand_bytes + pace // 2)
            words = panel + (strand * length + i) * COLUMNS
            tile = accumulate(tile, source + (i * STRANDS + strand * pair), stride, words, words + LANES * pair)
        ahead += pace
        if ahead == address_of(panel) + strand_bytes:
            ahead += (STRANDS - 1) * strand_bytes
    store_tile(tile, sums, COLUMNS)


@kernel
def _activate(op: Instruction, x: Vector) -> Vector:
    """Both activations are x times a logistic function."""
    exponent = x * -op.sharpness if op.curve == ActivationCode.SILU else (x * x * (_GELU * 0.044715) + _GELU) * x
    return x / (exp(exponent) + 1.0)


@kernel
def _finish(op: Instruction, sums: Pointer, first: int, rows: int, panel: int, example: Pointer) -> None:
    """An activated result goes on into another matrix, so it is stored as `operands`; any other is float32."""
    bias, column = floats(op.bias) + panel * COLUMNS, panel % op.panels * (LANES if op.gated else COLUMNS)
    left_bias, right_bias = (load(bias), load(bias + LANES)) if op.bias else (splat(0.0), splat(0.0))
    for row in range(rows):
        left, right = load(sums + row * COLUMNS) + left_bias, load(sums + (row * COLUMNS + LANES)) + right_bias
        at = (first + row) * op.target_stride + column
        if op.gated:
            clamped = smaller(op.limit, larger(-op.limit, right)) + op.offset
            store(operands(op.target, example) + at, _activate(op, smaller(op.limit, left)) * clamped)
        elif op.curve:
            store(operands(op.target, example) + at, _activate(op, left))
            store(operands(op.target, example) + (at + LANES), _activate(op, right))
        else:
            store(floats(op.target) + at, left)
            store(floats(op.target) + (at + LANES), right)


@kernel
def multiply_panel(op: Instruction, panel: Pointer, number: int, first: int, rows: int, scratch: Pointer) -> None:
    """`number` counts on through the panels of all experts."""
    tiles, words = -(-rows // ROWS), op.depth // per_word(scratch)
    source, sums = operands(op.source, scratch), floats(address_of(scratch))
    # Several tiles fetch the next panel between them, so that memory works while they compute.
    ahead, pace = address_of(panel) + (AHEAD if tiles == 1 else words * COLUMNS * 4), COLUMNS * 4 // tiles
    for tile in range(tiles):
        row, count = first + tile * ROWS, min(ROWS, rows - tile * ROWS)
        inputs = source + row * op.source_stride
        _multiply(count, inputs, op.source_stride, panel, op.depth, ahead + tile * words // STRANDS * pace, pace, sums)
        _finish(op, sums, row, count, number, scratch)


@kernel
def run(op: Instruction, rows: int, threads: int, task: int, scratch: Pointer) -> None:
    runs = panel_runs(op, threads)
    first, run = task // runs * BLOCK_ROWS, task % runs
    for index in range(op.panels * run // runs, op.panels * (run + 1) // runs):
        panel = elements(op.weights, scratch) + index * op.depth * COLUMNS
        multiply_panel(op, panel, index, first, min(rows - first, BLOCK_ROWS), scratch)
