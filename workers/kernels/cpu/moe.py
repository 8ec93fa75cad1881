"""Mixtures of experts. The rows are sorted by expert, so that each expert's weights are read once for all its rows.

`op.table` points to the sorting: where each expert's rows begin, and where the last one's end; then, for each choice of
each row, its place among the sorted rows, or -1 if its expert is on another rank.

Small floats lie in panels too, with 4 or 8 codes in each word and in one strand. A panel is widened just before it is
used, into memory that stays in cache.
"""

from workers.kernels.cpu import linear
from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.rowwise import copy_elements
from workers.kernels.cpu.simd import (
    LANES,
    Pointer,
    address_of,
    addresses,
    elements,
    floats,
    load,
    operands,
    per_word,
    prefetch,
    splat,
    store,
)
from workers.kernels.cpu.small_floats import fp4, fp8, in_pairs, powers_of_two
from workers.kernels.cpu.tape import Instruction
from workers.kernels.cpu.tile import COLUMNS, ROWS


def scratch_bytes(depth: int) -> int:
    return 4 * COLUMNS * (ROWS + depth)


@kernel
def _places(op: Instruction) -> Pointer:
    return addresses(op.table) + (op.experts + 1)


@kernel
def sort(op: Instruction, rows: int) -> None:
    """A counting sort of the routes at `op.source`."""
    starts, places = addresses(op.table), _places(op)
    for expert in range(op.experts + 1):
        store(starts + expert, 0)
    for i in range(rows * op.count):
        expert = floats(op.source)[i // op.count * op.source_stride + i % op.count]
        store(places + i, int(expert) if 0 <= expert < op.experts else -1)
        if places[i] >= 0:
            store(starts + places[i], starts[places[i]] + 1)
    for expert in range(op.experts):  # each now holds its expert's end, and is counted down to its start
        store(starts + (expert + 1), starts[expert] + starts[expert + 1])
    for i in range(rows * op.count):
        if places[i] >= 0:
            start = starts + places[i]
            store(start, start[0] - 1)
            store(places + i, start[0])


@kernel
def spread(op: Instruction, row: int, example: Pointer) -> None:
    source = operands(op.source, example) + row * op.source_stride
    for i in range(row * op.count, (row + 1) * op.count):
        if _places(op)[i] >= 0:
            copy_elements(source, operands(op.target, example) + _places(op)[i] * op.target_stride, op.width)


@kernel
def combine(op: Instruction, row: int) -> None:
    """`op.update` points to the routes."""
    target, weights = (
        floats(op.target) + row * op.target_stride,
        floats(op.update) + (row * op.update_stride + op.count),
    )
    for i in range(0, op.width, LANES):
        store(target + i, splat(0.0))
    for choice in range(op.count):
        place = _places(op)[row * op.count + choice]
        for i in range(0, op.width if place >= 0 else 0, LANES):
            result = load(floats(op.source) + (place * op.source_stride + i))
            store(target + i, load(target + i) + result * weights[choice])


@kernel
def _widen(op: Instruction, panel: int, target: Pointer) -> None:
    blocks, codes_per_word, pair = -(-op.depth // op.block), 32 // op.bits, per_word(target)
    words = floats(op.weights) + panel * (op.depth // codes_per_word) * COLUMNS
    for block in range(blocks):
        for half in range(0, COLUMNS, LANES):
            column = (panel * blocks + block) * COLUMNS + half
            scale = powers_of_two(op.scales + column) if op.bits == 4 else load(floats(op.scales) + column)
            at = words + (block * op.block // codes_per_word * COLUMNS + half)
            for first in range(block * op.block, min(op.depth, (block + 1) * op.block), codes_per_word):
                codes = load(at)
                prefetch(address_of(at) + linear.AHEAD)
                at = at + COLUMNS
                for i in range(0, codes_per_word, 2):
                    even = (fp4(codes, i) if op.bits == 4 else fp8(codes, i)) * scale
                    odd = (fp4(codes, i + 1) if op.bits == 4 else fp8(codes, i + 1)) * scale
                    place = linear.element(op, target, half, first + i)
                    if pair == 2:
                        store(floats(address_of(place)), in_pairs(even, odd))
                    else:
                        store(place, even)
                        store(linear.element(op, target, half, first + i + 1), odd)


@kernel
def multiply(op: Instruction, threads: int, task: int, scratch: Pointer) -> None:
    """A task is a run of one expert's panels."""
    runs = linear.panel_runs(op, threads)
    expert, run = task // runs, task % runs
    first, stop = addresses(op.table)[expert], addresses(op.table)[expert + 1]
    widened = elements(address_of(scratch) + 4 * ROWS * COLUMNS, scratch)
    for index in range(op.panels * run // runs, op.panels * (run + 1) // runs if stop > first else 0):
        number = expert * op.panels + index
        if op.bits:
            _widen(op, number, widened)
        panel = widened if op.bits else elements(op.weights, scratch) + number * op.depth * COLUMNS
        linear.multiply_panel(op, panel, number, first, stop - first, scratch)
