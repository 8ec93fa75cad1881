"""Mixture-of-experts (MoE) layers. Rows are sorted by expert, so each expert's weights are read once for all its rows.

A layer runs `sort`, `dispatch`, `multiply` twice (gate and up, then down) and `combine`. `op.count` is the number of
experts that each row chooses.

`op.table` points to the sort order, which has three parts:

1. Where each expert's rows begin, and where the last one's end.
2. How many experts have any rows, and then which they are.
3. For each choice of each row, its place among the sorted rows, or -1 if its expert is on another rank.

Quantised weights (FP8 or FP4) lie in panels too, with 4 or 8 codes in each word and in one strand. A panel is
dequantised just before it is used, into scratch space that stays in the processor's cache.
"""

from workers.kernels.cpu import linear
from workers.kernels.cpu.dequantise import bfloat16_pairs, decode_fp4, decode_fp8, powers_of_two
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
from workers.kernels.cpu.tape import Instruction
from workers.kernels.cpu.tile import COLUMNS

_PREFETCH_BYTES = 2048  # how far ahead a quantised panel's codes are prefetched


def scratch_bytes(depth: int) -> int:
    """Return the scratch space that one thread needs: a block's sums, and a dequantised panel of `depth` inputs."""
    return linear.SUMS_BYTES + 4 * COLUMNS * depth


def order_size(experts: int, choices: int) -> int:
    """Return the length of the sort order."""
    return 2 * (experts + 1) + choices


@kernel
def _active(op: Instruction) -> Pointer:
    """Return the second part of the sort order: the experts that have rows, after their count."""
    return addresses(op.table) + (op.experts + 1)


@kernel
def _places(op: Instruction) -> Pointer:
    """Return the third part of the sort order: the place of each choice of each row."""
    return addresses(op.table) + 2 * (op.experts + 1)


@kernel
def sort(op: Instruction, rows: int) -> None:
    """Fill in the sort order, by a counting sort of the routes at `op.source`."""
    starts = addresses(op.table)
    places = _places(op)
    for expert in range(op.experts + 1):
        store(starts + expert, 0)
    for i in range(rows * op.count):
        expert = floats(op.source)[i // op.count * op.source_stride + i % op.count]
        store(places + i, int(expert) if 0 <= expert < op.experts else -1)
        if places[i] >= 0:
            store(starts + places[i], starts[places[i]] + 1)
    active = 0
    for expert in range(op.experts):
        if starts[expert]:
            active += 1
            store(_active(op) + active, expert)
    store(_active(op), active)
    for expert in range(op.experts):  # Turn the counts into ends. The next loop counts each down to its start.
        store(starts + (expert + 1), starts[expert] + starts[expert + 1])
    for i in range(rows * op.count):
        if places[i] >= 0:
            start = starts + places[i]
            store(start, start[0] - 1)
            store(places + i, start[0])


@kernel
def dispatch(op: Instruction, row: int, example: Pointer) -> None:
    """Copy a row to its place among the sorted rows, once for each of its experts on this rank."""
    source = operands(op.source, example) + row * op.source_stride
    for i in range(row * op.count, (row + 1) * op.count):
        if _places(op)[i] >= 0:
            copy_elements(source, operands(op.target, example) + _places(op)[i] * op.target_stride, op.width)


@kernel
def combine(op: Instruction, row: int) -> None:
    """Sum the outputs of a row's experts under its routing weights. `op.update` points to the routes."""
    target = floats(op.target) + row * op.target_stride
    weights = floats(op.update) + (row * op.update_stride + op.count)
    for i in range(0, op.width, LANES):
        store(target + i, splat(0.0))
    for choice in range(op.count):
        place = _places(op)[row * op.count + choice]
        for i in range(0, op.width if place >= 0 else 0, LANES):
            result = load(floats(op.source) + (place * op.source_stride + i))
            store(target + i, load(target + i) + result * weights[choice])


@kernel
def _dequantise_panel(op: Instruction, panel: int, target: Pointer) -> None:
    """Write one quantised panel to `target` in the model's dtype, laid out as `linear` reads it."""
    blocks = -(-op.depth // op.block)
    codes_per_word = 32 // op.bits
    pack = per_word(target)
    words = floats(op.weights) + panel * (op.depth // codes_per_word) * COLUMNS
    for block in range(blocks):
        for half in range(0, COLUMNS, LANES):
            column = (panel * blocks + block) * COLUMNS + half
            scale = powers_of_two(op.scales + column) if op.bits == 4 else load(floats(op.scales) + column)
            word = words + (block * op.block // codes_per_word * COLUMNS + half)
            for first in range(block * op.block, min(op.depth, (block + 1) * op.block), codes_per_word):
                codes = load(word)
                prefetch(address_of(word) + _PREFETCH_BYTES)
                word = word + COLUMNS
                for i in range(0, codes_per_word, 2):
                    even = (decode_fp4(codes, i) if op.bits == 4 else decode_fp8(codes, i)) * scale
                    odd = (decode_fp4(codes, i + 1) if op.bits == 4 else decode_fp8(codes, i + 1)) * scale
                    place = linear.element_pointer(op, target, half, first + i)
                    if pack == 2:  # bfloat16
                        store(floats(address_of(place)), bfloat16_pairs(even, odd))
                    else:
                        store(place, even)
                        store(linear.element_pointer(op, target, half, first + i + 1), odd)


@kernel
def count_tasks(op: Instruction) -> int:
    return _active(op)[0] * op.panels


@kernel
def multiply(op: Instruction, task: int, scratch: Pointer) -> None:
    """Run one task: one expert's rows times one of its panels."""
    expert = _active(op)[1 + task // op.panels]
    panel_index = expert * op.panels + task % op.panels
    if op.bits:
        panel = elements(address_of(scratch) + linear.SUMS_BYTES, scratch)
        next_panel = address_of(panel)  # Nothing is to be fetched, since dequantising does its own prefetching.
        _dequantise_panel(op, panel_index, panel)
    else:
        panel = elements(linear.panel_address(op, panel_index, scratch), scratch)
        next_panel = linear.panel_address(op, panel_index + 1, scratch)
    stop_row = addresses(op.table)[expert + 1]
    for first_row in range(addresses(op.table)[expert], stop_row, linear.BLOCK_ROWS):
        linear.multiply_panel(
            op, panel, panel_index, next_panel, first_row, min(linear.BLOCK_ROWS, stop_row - first_row), scratch
        )
