"""What compressed attention writes: window entries, compressed entries, and the compressors' state.

`workers.kernels.compressed` explains the state. Here every entry and every state is made by a program of its own, from
the step's tokens and from the state with which its request began the step. That state is copied first, since the step
may overwrite it.
"""

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import block_for, cdiv, row_blocks
from workers.kernels.gpu.device_batch import DeviceBatch
from workers.kernels.gpu.pages import entry_at
from workers.kernels.gpu.rope import turned
from workers.kernels.gpu.rowwise import norm_arguments, normed
from workers.kernels.gpu.softmax import NO_SCORE
from workers.kernels.interface import CompressedLayer, CompressorLayer


@triton.jit
def _write_window(
    sources: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    pages: tl.tensor,
    region: tl.tensor,
    cos_sin: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    TURNING: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    present = row < tl.load(live)
    position, inside = tl.load(positions + row, present, 0), present[:, None] & (columns < WIDTH)
    entries = tl.load(sources + row[:, None] * stride + columns, inside, 0.0).to(tl.float32)
    entries = normed(entries, columns, weight, bias, epsilon, WIDTH)
    entries = turned(entries, position[:, None], cos_sin, 1, TURNING, WIDTH, BLOCK, ROWS)
    target = entry_at(pages + tl.load(tables + row, present, 0), position, present, sources, PAGE_SIZE, WIDTH) + region
    tl.store(target[:, None] + columns, entries, inside)


def write_window(sources: torch.Tensor, layer: CompressedLayer, step: DeviceBatch, page_size: int) -> None:
    blocks = row_blocks(layer.head_dim)
    _write_window[(cdiv(len(sources), blocks["ROWS"]),)](
        *(sources, sources.stride(0), step.live, step.positions, step.tables),
        *(step.pages[layer.region.pool], layer.region.start, layer.cos_sin, *norm_arguments(layer.entry_norm)),
        *(layer.cos_sin.shape[1], page_size),
        **blocks,
    )


@triton.jit
def _copy_states(
    target: tl.tensor,
    live: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    pages: tl.tensor,
    region: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.load(starts + tl.program_id(0))
    if row >= tl.load(live):
        return
    position, index = tl.load(positions + row), tl.arange(0, BLOCK)
    state = entry_at(pages + tl.load(tables + row), position - 1, position > 0, target, PAGE_SIZE, 0) + region
    nothing = tl.where(index < SIZE // 2, 0.0, NO_SCORE)
    former = tl.load(state + index, index < tl.where(position > 0, SIZE, 0), nothing)
    tl.store(target + tl.program_id(0) * SIZE + index, former, index < SIZE)


@triton.jit
def _received(
    entry: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    former: tl.tensor,
    sources: tl.tensor,
    stride: tl.tensor,
    position_gates: tl.tensor,
    RATE: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The one token that stands for all that `entry` receives before `stop`: its value and its gate, each [1, BLOCK].

    `sources` is the row of position `start`, and `former` the state before it.
    """
    columns = tl.arange(0, BLOCK)[None, :]
    inside, slot = columns < WIDTH, entry - start // RATE
    begun = columns < tl.where(slot < PARTS, WIDTH, 0)
    weighted = tl.load(former + slot * WIDTH + columns, begun, 0.0)
    top = tl.load(former + (PARTS + slot) * WIDTH + columns, begun, NO_SCORE)
    total, first = tl.full([1, BLOCK], 1, tl.float32), (entry + 1 - PARTS) * RATE
    for position in range(tl.maximum(first, start), stop):
        part = (position - first) // RATE * WIDTH + columns
        token = sources + (position - start).to(tl.int64) * stride + part
        gate = tl.load(token + PARTS * WIDTH, inside, 0.0).to(tl.float32)
        gate += tl.load(position_gates + position % RATE * PARTS * WIDTH + part, inside, 0.0)
        new_top = tl.maximum(top, gate)
        fade, weight = tl.exp(top - new_top), tl.exp(gate - new_top)
        weighted = weighted * fade + tl.load(token, inside, 0.0).to(tl.float32) * weight
        top, total = new_top, total * fade + weight
    return weighted / total, top + tl.log(total)


@triton.jit
def _compress(
    sources: tl.tensor,
    stride: tl.tensor,
    former: tl.tensor,
    live: tl.tensor,
    requests: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    entry_pages: tl.tensor,
    entry_region: tl.tensor,
    state_pages: tl.tensor,
    state_region: tl.tensor,
    position_gates: tl.tensor,
    cos_sin: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    TURNING: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    RATE: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row writes the entry that it completes, and the state if it is its request's last in its page."""
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    if row >= tl.load(live):
        return
    request, position, table = tl.load(requests + row), tl.load(positions + row), tl.load(tables + row)
    first_row, stop = tl.load(starts + request), position + 1
    start = position - (row - first_row)
    sources += first_row.to(tl.int64) * stride
    former += request * 2 * PARTS * WIDTH
    if stop % RATE == 0:
        number = position // RATE
        entry, _ = _received(number, start, stop, former, sources, stride, position_gates, RATE, PARTS, WIDTH, BLOCK)
        entry = normed(entry, columns, weight, bias, epsilon, WIDTH)
        entry = turned(entry, number * RATE, cos_sin, 1, TURNING, WIDTH, BLOCK, 1)
        target = entry_at(entry_pages + table, number, True, sources, PAGE_SIZE // RATE, WIDTH) + entry_region
        tl.store(target + columns, entry, columns < WIDTH)
    if (stop % PAGE_SIZE == 0) | (row + 1 == tl.load(starts + request + 1)):
        state = entry_at(state_pages + table, position, True, former, PAGE_SIZE, 0) + state_region
        for slot in tl.static_range(PARTS):
            value, gate = _received(
                stop // RATE + slot, start, stop, former, sources, stride, position_gates, RATE, PARTS, WIDTH, BLOCK
            )
            tl.store(state + slot * WIDTH + columns, value, columns < WIDTH)
            tl.store(state + (PARTS + slot) * WIDTH + columns, gate, columns < WIDTH)


def compress(
    sources: torch.Tensor, layer: CompressorLayer, cos_sin: torch.Tensor, step: DeviceBatch, page_size: int
) -> None:
    """`sources` begins with the values and the gates."""
    rate, parts, width = layer.position_gates.shape
    former = sources.new_empty(len(step.starts) - 1, 2 * parts * width, dtype=torch.float32)
    state = step.pages[layer.state.pool], layer.state.start * sources.dtype.itemsize // former.dtype.itemsize
    _copy_states[(len(former),)](
        *(former, step.live, step.starts, step.positions, step.tables, *state),
        *(page_size, former.shape[1], block_for(former.shape[1])),
    )
    _compress[(len(sources),)](
        *(sources, sources.stride(0), former, step.live, step.requests, step.starts, step.positions, step.tables),
        *(step.pages[layer.entries.pool], layer.entries.start, *state),
        *(layer.position_gates, cos_sin, *norm_arguments(layer.norm)),
        *(cos_sin.shape[1], page_size, rate, parts, width, block_for(width)),
    )
