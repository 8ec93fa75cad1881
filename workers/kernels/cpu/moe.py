"""Mixture-of-experts (MoE) layers. Rows are sorted by expert, so each expert's weights are read once for all its rows.

A layer runs `choose`, `sort`, `dispatch`, `multiply` twice (gate and up, then down) and `combine`. `op.count` is the
number of experts that each row chooses.

`op.table` points to the sort order, which has three parts:

1. Where each expert's rows begin, and where the last one's end.
2. How many experts have any rows, and then which they are.
3. For each choice of each row, its place among the sorted rows, or -1 if its expert is on another rank.
"""

import math
from typing import Any

from numpy.typing import NDArray

from workers.kernels.cpu import linear, quantised
from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.rowwise import copy_elements
from workers.kernels.cpu.simd import (
    LANES,
    Pointer,
    addresses,
    elements,
    exp,
    floats,
    keep_lanes,
    load,
    operands,
    reduce_sum,
    splat,
    store,
)
from workers.kernels.cpu.tape import Instruction, Opcode


def order_size(experts: int, choices: int) -> int:
    """Return the length of the sort order."""
    return 2 * (experts + 1) + choices


def route_to_nobody(order: NDArray[Any], experts: int) -> None:
    """Change a sort order so that no expert is read."""
    order[: order_size(experts, choices=0)] = 0
    order[order_size(experts, choices=0) :] = -1


@kernel
def _find_best(logits: Pointer, experts: int, count: int, chosen: Pointer, best: Pointer) -> None:
    """List the `count` largest logits in `best`, in falling order, and their experts in `chosen`."""
    for expert in range(experts):
        place = min(expert, count)
        while place > 0 and logits[expert] > best[place - 1]:
            if place < count:
                store(best + place, best[place - 1])
                store(chosen + place, chosen[place - 1])
            place -= 1
        if place < count:
            store(best + place, logits[expert])
            store(chosen + place, float(expert))


@kernel
def choose(op: Instruction, row: int) -> None:
    """Turn a row of logits into routes, as `ChooseExperts` does with a softmax. One NaN makes every weight NaN."""
    logits = floats(op.source) + row * op.source_stride
    chosen = floats(op.target) + row * op.target_stride
    weights = chosen + op.count
    _find_best(logits, op.experts, op.count, chosen, best=weights)
    largest = weights[0]
    sums = splat(0.0)
    for i in range(0, op.experts, LANES):
        sums = sums + exp(keep_lanes(load(logits + i) - largest, 0, op.experts - i))
    chosen_share = 0.0
    for choice in range(op.count):
        store(weights + choice, math.exp(weights[choice] - largest) / reduce_sum(sums))
        chosen_share += weights[choice]
    scale = op.scale / chosen_share if op.renormalises else op.scale
    for choice in range(op.count):
        expert_scale = floats(op.weights)[int(chosen[choice])] if op.weights else 1.0
        store(weights + choice, weights[choice] * scale * expert_scale)
        store(chosen + choice, chosen[choice] - op.first)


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
    """Fill in the sort order, by a counting sort of the routes at `op.source`. Any `op.update` gets the counts."""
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
        if op.update:
            store(addresses(op.update) + expert, starts[expert])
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
def _expert_at(op: Instruction, place: int) -> int:
    """Return the expert to which one of the sorted rows belongs."""
    for expert in range(1, op.experts):
        if addresses(op.table)[expert] > place:
            return expert - 1
    return op.experts - 1


@kernel
def prepare(op: Instruction, row: int, example: Pointer) -> None:
    """Bring a row's sorted copies to the form that quantised experts take."""
    for i in range(row * op.count, (row + 1) * op.count):
        place = _places(op)[i]
        if place >= 0:
            quantised.prepare_row(op, place, _expert_at(op, place) if op.opcode == Opcode.REORDER else 0, example)


@kernel
def count_tasks(op: Instruction) -> int:
    return _active(op)[0] * op.panels


@kernel
def _panel_address(op: Instruction, task: int, example: Pointer) -> int:
    return linear.panel_address(op, task % op.panels, example) + _active(op)[1 + task // op.panels] * op.expert_bytes


@kernel
def multiply(op: Instruction, task: int, scratch: Pointer) -> None:
    """Run one task: one expert's rows times one of its panels."""
    expert = _active(op)[1 + task // op.panels]
    panel_index = expert * op.panels + task % op.panels
    stop_row = addresses(op.table)[expert + 1]
    for first_row in range(addresses(op.table)[expert], stop_row, linear.BLOCK_ROWS):
        rows = min(linear.BLOCK_ROWS, stop_row - first_row)
        if op.kernel:
            quantised.multiply_panel(op, panel_index, first_row, rows, scratch)
        else:
            panel = elements(_panel_address(op, task, scratch), scratch)
            next_panel = _panel_address(op, min(task + 1, count_tasks(op) - 1), scratch)
            linear.multiply_panel(op, panel, panel_index, next_panel, first_row, rows, scratch)
