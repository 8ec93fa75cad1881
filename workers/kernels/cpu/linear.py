"""Linear layers over packed weights, with bias, activation and gate applied while the result is still in cache.

A packed matrix is a row of panels. A panel holds 32 outputs, word by word along the inputs. The words are dealt out to
four strands, which lie one after another: a core gets more bandwidth when it reads in several places at once. In a
gated MLP, a panel holds 16 outputs of the gate and the same 16 of the up projection.

Each output is one running sum over the words in their order, however the rows and the panel are cut up. So a row's
result does not depend on how many others there are.
"""

import math
from typing import NamedTuple

from workers.kernels.cpu import lora
from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    address_of,
    elements,
    exp,
    exp2,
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
from workers.kernels.cpu.tile import (
    COLUMNS,
    HAS_AVX512,
    ROWS,
    WIDE_ROWS,
    Tile,
    accumulate,
    add_stored,
    by_rows,
    next_tile_rows,
    store_tile,
    tile_columns,
)

BLOCK_ROWS = 160
"""The most rows that pass a panel before the next panel is taken."""

SUMS_BYTES = 4 * (BLOCK_ROWS + ROWS) * COLUMNS
"""The scratch space that `multiply_panel` needs. A block ends with a whole tile, and so may have a few rows more."""

SLICE_BYTES = 64 << 10
"""The most of a panel that all tiles pass before the next part. Two slices fit well in any second-level cache."""

TASKS_PER_THREAD = 4
"""Rows are cut into smaller blocks until each thread has this many tasks."""

STRANDS = 4
PREFETCH_BYTES = 2048 if HAS_AVX512 else 512
"""How far ahead a single pass over a panel prefetches in each strand. These suit a Zen 4 and a Zen 2."""

_WORD_BYTES = 4 * COLUMNS  # a word of each column
_GELU = -2 * math.sqrt(2 / math.pi)


@kernel
def _count_blocks(op: Instruction, rows: int, threads: int) -> int:
    """Return how many blocks the rows are cut into. A block has two tiles or more, since each reads the weights."""
    wanted = min(-(-TASKS_PER_THREAD * threads // op.panels), rows // (2 * ROWS))
    return max(wanted, -(-rows // BLOCK_ROWS))


@kernel
def count_tasks(op: Instruction, rows: int, threads: int) -> int:
    return _count_blocks(op, rows, threads) * op.panels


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


class _Slice(NamedTuple):
    """The same range of words in each strand of a panel."""

    panel: Pointer
    strand_words: int
    start: int
    stop: int
    next_panel: int  # an address


@by_rows
def _multiply(
    zeros: Tile, source: Pointer, stride: int, weights: _Slice, prefetch_address: int, prefetch_step: int, sums: Pointer
) -> None:
    """Multiply one tile of rows by a slice, going on from the `sums` of the slices before it.

    Each word moves the prefetching on by `prefetch_step`. At the end of a strand, it goes on in the next panel's.
    """
    pack = per_word(weights.panel)
    strand_bytes = weights.strand_words * _WORD_BYTES
    for column in range(0, COLUMNS, tile_columns(zeros)):
        tile = add_stored(zeros, sums + column, COLUMNS) if weights.start else zeros
        for word in range(weights.start, weights.stop):
            for strand in range(STRANDS):
                prefetch(prefetch_address + strand * strand_bytes)
                if tile_columns(zeros) == COLUMNS:
                    prefetch(prefetch_address + strand * strand_bytes + prefetch_step // 2)
                left = weights.panel + ((strand * weights.strand_words + word) * COLUMNS + column) * pack
                tile = accumulate(tile, source + (word * STRANDS + strand) * pack, stride, left, left + LANES * pack)
            prefetch_address += prefetch_step
            if prefetch_address == address_of(weights.panel) + strand_bytes:
                prefetch_address = weights.next_panel
        store_tile(tile, sums + column, COLUMNS)


@kernel
def _gelu(x: Vector) -> Vector:
    """Return x * cdf(x), to within 5e-7, as max(x, 0) - |x| * cdf(-|x|). `log_tail` is a minimax fit of its log2."""
    a = minimum(5.5, maximum(x, 0.0 - x))
    log_tail = (a * -4.76965855e-4 + 7.11324278e-3) * a - 5.19093195e-2
    log_tail = ((log_tail * a - 0.459887694) * a - 1.15084638) * a - 1.00002658
    return maximum(0.0, x) - a * exp2(log_tail)


@kernel
def _activate(op: Instruction, x: Vector) -> Vector:
    """Apply GELU, or else SiLU or the tanh form of GELU, which are both x times a logistic function."""
    if op.activation == ActivationCode.GELU:
        return _gelu(x)
    is_silu = op.activation == ActivationCode.SILU
    exponent = x * -op.sharpness if is_silu else (x * x * (_GELU * 0.044715) + _GELU) * x
    return x / (exp(exponent) + 1.0)


@kernel
def _gated(op: Instruction, gate: Vector, up: Vector) -> Vector:
    return _activate(op, minimum(op.limit, gate)) * (minimum(op.limit, maximum(-op.limit, up)) + op.offset)


@kernel
def epilogue(
    op: Instruction, sums: Pointer, stride: int, first_row: int, rows: int, panel_index: int, example: Pointer
) -> None:
    """Apply the bias, LoRA's updates, the activation and the gate to a tile's sums, and store them in the target.

    An activated result goes on into another matrix, so it is stored as `operands`. Any other is float32.
    """
    column = panel_index % op.panels * (LANES if op.gated else COLUMNS)
    if op.bias:
        bias = floats(op.bias + panel_index // op.panels * op.expert_bytes) + panel_index % op.panels * COLUMNS
        left_bias = load(bias)
        right_bias = load(bias + LANES)
    else:
        left_bias = splat(0.0)
        right_bias = splat(0.0)
    if op.lora and not lora.is_idle(op):
        lora.expand(op, sums, stride, first_row=first_row, rows=rows, panel=panel_index, example=example)
    for row in range(rows):
        left = load(sums + row * stride) + left_bias
        right = load(sums + (row * stride + LANES)) + right_bias
        offset = (first_row + row) * op.target_stride + column
        if op.gated:  # `left` is the gate, and `right` the up projection.
            store(operands(op.target, example) + offset, _gated(op, gate=left, up=right))
        elif op.update:  # An earlier instruction has computed the gate.
            gate = floats(op.update) + ((first_row + row) * op.update_stride + column)
            store(operands(op.target, example) + offset, _gated(op, gate=load(gate), up=left))
            store(operands(op.target, example) + (offset + LANES), _gated(op, gate=load(gate + LANES), up=right))
        elif op.activation:
            store(operands(op.target, example) + offset, _activate(op, left))
            store(operands(op.target, example) + (offset + LANES), _activate(op, right))
        else:
            store(floats(op.target) + offset, left)
            store(floats(op.target) + (offset + LANES), right)


@kernel
def multiply_panel(
    op: Instruction, panel: Pointer, panel_index: int, next_panel: int, first_row: int, rows: int, scratch: Pointer
) -> None:
    """Multiply one block of rows by one panel, and meanwhile fetch the one at the address `next_panel`.

    In a MoE layer, `panel_index` counts on through the panels of all experts.
    """
    passes_per_tile = 1 if rows <= WIDE_ROWS or ROWS == WIDE_ROWS else 2
    passes = -(-rows // ROWS) * passes_per_tile
    strand_words = op.depth // per_word(scratch) // STRANDS
    slices = -(-STRANDS * strand_words * _WORD_BYTES // SLICE_BYTES) if passes > 1 else 1
    prefetch_step = -(-_WORD_BYTES // passes)
    for index in range(slices):
        start = strand_words * index // slices
        stop = strand_words * (index + 1) // slices
        weights = _Slice(panel=panel, strand_words=strand_words, start=start, stop=stop, next_panel=next_panel)
        if passes == 1:
            prefetch_address = address_of(panel) + PREFETCH_BYTES
        else:  # The passes fetch the next slice between them, so that memory works while they compute.
            prefetch_address = address_of(panel) + stop * _WORD_BYTES if stop < strand_words else next_panel
        row = 0
        while row < rows:
            count = next_tile_rows(rows - row)
            inputs = operands(op.source, scratch) + (first_row + row) * op.source_stride
            sums = floats(address_of(scratch)) + (row * COLUMNS if slices > 1 else 0)
            _multiply(count, inputs, op.source_stride, weights, prefetch_address, prefetch_step, sums)
            if stop == strand_words:
                epilogue(
                    op, sums, COLUMNS, first_row=first_row + row, rows=count, panel_index=panel_index, example=scratch
                )
            prefetch_address += passes_per_tile * (stop - start) * prefetch_step
            row += count


@kernel
def panel_address(op: Instruction, index: int, example: Pointer) -> int:
    return address_of(elements(op.weights, example) + index * op.depth * COLUMNS)


@kernel
def run(op: Instruction, rows: int, threads: int, task: int, next_panel: int, scratch: Pointer) -> None:
    """Run one task of a linear layer: one block of rows times one panel.

    `next_panel` is the address of the weights that this thread is likely to need next, or 0 for the next task's.
    """
    blocks = _count_blocks(op, rows, threads)
    block = task // op.panels
    index = task % op.panels
    tiles = -(-rows // ROWS)
    first_row = tiles * block // blocks * ROWS
    stop_row = min(rows, tiles * (block + 1) // blocks * ROWS)
    multiply_panel(
        op,
        panel=elements(panel_address(op, index, scratch), scratch),
        panel_index=index,
        next_panel=next_panel or panel_address(op, (index + 1) % op.panels, scratch),
        first_row=first_row,
        rows=stop_row - first_row,
        scratch=scratch,
    )
