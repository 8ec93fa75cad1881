"""Linear layers over packed weights, with bias, activation and gate applied while the result is still in cache.

A packed matrix is a row of panels. A panel holds 32 outputs, word by word along the inputs. The words are dealt out to
four strands, which lie one after another: a core gets more bandwidth when it reads in several places at once. In a
gated MLP, a panel holds 16 outputs of the gate and the same 16 of the up projection.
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
    load,
    maximum,
    minimum,
    operands,
    per_word,
    prefetch,
    splat,
    store,
)
from workers.kernels.cpu.tape import ActivationCode, Instruction
from workers.kernels.cpu.tile import COLUMNS, ROWS, Tile, accumulate, by_rows, store_tile

BLOCK_ROWS = 160
"""Rows that pass a panel before the next panel is taken; they stay in the second-level cache."""

TASKS_PER_THREAD = 3
STRANDS = 4
PREFETCH_BYTES = 2048
"""How many bytes ahead a single tile of rows prefetches its weights."""

_GELU = -2 * math.sqrt(2 / math.pi)


@kernel
def panel_runs(op: Instruction, threads: int) -> int:
    """Return how many runs of neighbouring panels a matrix is cut into. Each task takes one run."""
    return min(op.panels, threads * TASKS_PER_THREAD)


@kernel
def count_tasks(op: Instruction, rows: int, threads: int) -> int:
    return -(-rows // BLOCK_ROWS) * panel_runs(op, threads)


@kernel
def element_pointer(op: Instruction, panel: Pointer, column: int, i: int) -> Pointer:
    """Return a pointer to the weight of input `i` for one column of a panel."""
    pack = per_word(panel)
    word = i // pack % STRANDS * (op.depth // pack // STRANDS) + i // pack // STRANDS
    return panel + ((word * COLUMNS + column) * pack + i % pack)


@kernel
def read_weight(op: Instruction, output: int, i: int, example: Pointer) -> float:
    """Return the weight of input `i` for one output of a matrix that is not gated."""
    panel = elements(op.weights, example) + output // COLUMNS * op.depth * COLUMNS
    return element_pointer(op, panel, output % COLUMNS, i)[0]


@by_rows
def _multiply(
    tile: Tile,
    source: Pointer,
    stride: int,
    panel: Pointer,
    depth: int,
    prefetch_address: int,
    prefetch_step: int,
    sums: Pointer,
) -> None:
    """Multiply one tile of rows by one panel, into `sums`.

    At the end of each strand, prefetching goes on in the same strand of the next panel.
    """
    pack = per_word(panel)
    strand_depth = depth // STRANDS
    strand_bytes = strand_depth * (COLUMNS * 4 // pack)
    for i in range(0, strand_depth, pack):
        for strand in range(STRANDS):
            prefetch(prefetch_address + strand * strand_bytes)
            prefetch(prefetch_address + strand * strand_bytes + prefetch_step // 2)
            words = panel + (strand * strand_depth + i) * COLUMNS
            tile = accumulate(tile, source + (i * STRANDS + strand * pack), stride, words, words + LANES * pack)
        prefetch_address += prefetch_step
        if prefetch_address == address_of(panel) + strand_bytes:
            prefetch_address += (STRANDS - 1) * strand_bytes
    store_tile(tile, sums, COLUMNS)


@kernel
def _activate(op: Instruction, x: Vector) -> Vector:
    """Apply SiLU or the tanh form of GELU. Both are x times a logistic function."""
    is_silu = op.activation == ActivationCode.SILU
    exponent = x * -op.sharpness if is_silu else (x * x * (_GELU * 0.044715) + _GELU) * x
    return x / (exp(exponent) + 1.0)


@kernel
def _epilogue(op: Instruction, sums: Pointer, first_row: int, rows: int, panel_index: int, example: Pointer) -> None:
    """Apply the bias, the activation and the gate to a tile's sums, and store them in the target.

    An activated result goes on into another matrix, so it is stored as `operands`. Any other is float32.
    """
    bias = floats(op.bias) + panel_index * COLUMNS
    column = panel_index % op.panels * (LANES if op.gated else COLUMNS)
    if op.bias:
        left_bias = load(bias)
        right_bias = load(bias + LANES)
    else:
        left_bias = splat(0.0)
        right_bias = splat(0.0)
    for row in range(rows):
        left = load(sums + row * COLUMNS) + left_bias
        right = load(sums + (row * COLUMNS + LANES)) + right_bias
        offset = (first_row + row) * op.target_stride + column
        if op.gated:  # `left` is the gate, and `right` the up projection.
            clamped = minimum(op.limit, maximum(-op.limit, right)) + op.offset
            store(operands(op.target, example) + offset, _activate(op, minimum(op.limit, left)) * clamped)
        elif op.activation:
            store(operands(op.target, example) + offset, _activate(op, left))
            store(operands(op.target, example) + (offset + LANES), _activate(op, right))
        else:
            store(floats(op.target) + offset, left)
            store(floats(op.target) + (offset + LANES), right)


@kernel
def multiply_panel(
    op: Instruction, panel: Pointer, panel_index: int, first_row: int, rows: int, scratch: Pointer
) -> None:
    """Multiply `rows` rows by one panel. In a MoE layer, `panel_index` counts on through the panels of all experts."""
    tiles = -(-rows // ROWS)
    words = op.depth // per_word(scratch)
    source = operands(op.source, scratch)
    sums = floats(address_of(scratch))
    # Several tiles fetch the next panel between them, so that memory works while they compute.
    prefetch_start = address_of(panel) + (PREFETCH_BYTES if tiles == 1 else words * COLUMNS * 4)
    prefetch_step = COLUMNS * 4 // tiles
    for tile in range(tiles):
        row = first_row + tile * ROWS
        count = min(ROWS, rows - tile * ROWS)
        inputs = source + row * op.source_stride
        prefetch_address = prefetch_start + tile * words // STRANDS * prefetch_step
        _multiply(count, inputs, op.source_stride, panel, op.depth, prefetch_address, prefetch_step, sums)
        _epilogue(op, sums, first_row=row, rows=count, panel_index=panel_index, example=scratch)


@kernel
def run(op: Instruction, rows: int, threads: int, task: int, scratch: Pointer) -> None:
    """Run one task of a linear layer: one block of rows times one run of panels."""
    run_count = panel_runs(op, threads)
    first_row = task // run_count * BLOCK_ROWS
    run = task % run_count
    for index in range(op.panels * run // run_count, op.panels * (run + 1) // run_count):
        panel = elements(op.weights, scratch) + index * op.depth * COLUMNS
        block_rows = min(rows - first_row, BLOCK_ROWS)
        multiply_panel(op, panel, panel_index=index, first_row=first_row, rows=block_rows, scratch=scratch)
