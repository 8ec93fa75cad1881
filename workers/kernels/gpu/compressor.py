"""The KV cache writes of compressed attention: window entries, compressed entries, and the compressors' state.

`workers.kernels.compressed` explains the state. Here every entry and every state is made by a program of its own, from
the batch's tokens and from the state with which its request began the step. That state is copied first, since the step
may overwrite it.
"""

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import block_size, cdiv, row_tiling
from workers.kernels.gpu.device_batch import DeviceBatch
from workers.kernels.gpu.pages import entry_pointers
from workers.kernels.gpu.rope import rope_rotated
from workers.kernels.gpu.rowwise import norm_arguments, normed
from workers.kernels.gpu.softmax import NO_SCORE
from workers.kernels.interface import CompressedLayer, CompressorLayer


@triton.jit
def _write_window_kernel(
    sources: tl.tensor,
    stride: tl.tensor,
    live_rows: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    pages: tl.tensor,
    region: tl.tensor,
    cos_sin: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    ROTARY_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Normalise ROWS window entries, apply RoPE, and write them to their pages."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    present = row < tl.load(live_rows)
    position = tl.load(positions + row, present, 0)
    inside = present[:, None] & (columns < HEAD_DIM)
    entries = tl.load(sources + row[:, None] * stride + columns, inside, 0.0).to(tl.float32)
    entries = normed(entries, columns, weight, bias, epsilon, HEAD_DIM)
    entries = rope_rotated(entries, position[:, None], cos_sin, 1, ROTARY_DIM, HEAD_DIM, BLOCK, ROWS)
    request_pages = pages + tl.load(table_starts + row, present, 0)
    target = entry_pointers(request_pages, position, present, sources, PAGE_SIZE, HEAD_DIM) + region
    tl.store(target[:, None] + columns, entries, inside)


def write_window(sources: torch.Tensor, layer: CompressedLayer, device_batch: DeviceBatch, page_size: int) -> None:
    """Write each row's sliding-window entry, which is the first `head_dim` columns of `sources`, to the KV cache."""
    norm = norm_arguments(layer.entry_norm)
    tiling = row_tiling(layer.head_dim)
    grid = (cdiv(len(sources), tiling.rows),)
    _write_window_kernel[grid](
        sources=sources,
        stride=sources.stride(0),
        live_rows=device_batch.live_rows,
        positions=device_batch.positions,
        table_starts=device_batch.table_starts,
        pages=device_batch.pages_of(layer.region),
        region=layer.region.start,
        cos_sin=layer.cos_sin,
        weight=norm.weight,
        bias=norm.bias,
        epsilon=norm.epsilon,
        ROTARY_DIM=layer.cos_sin.shape[1],
        PAGE_SIZE=page_size,
        HEAD_DIM=layer.head_dim,
        BLOCK=tiling.block,
        ROWS=tiling.rows,
        num_warps=tiling.warps,
    )


@triton.jit
def _state_after(
    position: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    region: tl.tensor,
    ring: tl.tensor,
    table_width: tl.tensor,
    RING: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Return a pointer to a request's state after `position`: in the page if that ends there, else in the ring."""
    ends_page = (position + 1) % PAGE_SIZE == 0
    in_page = entry_pointers(pages + table, position, ends_page, ring, PAGE_SIZE, 0) + region
    in_ring = ring + (table // table_width * RING + position % RING).to(tl.int64) * SIZE
    return tl.where(ends_page, in_page, in_ring)


@triton.jit
def _copy_states_kernel(
    target: tl.tensor,
    live_rows: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    pages: tl.tensor,
    region: tl.tensor,
    ring: tl.tensor,
    table_width: tl.tensor,
    RING: tl.constexpr,  # states for each request slot
    PAGE_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copy one request's compressor state out of its ring or its page. A request at position 0 gets an empty one."""
    row = tl.load(starts + tl.program_id(0))
    if row >= tl.load(live_rows):
        return
    position = tl.load(positions + row)
    index = tl.arange(0, BLOCK)
    table = tl.load(table_starts + row)
    state = _state_after(tl.maximum(position - 1, 0), table, pages, region, ring, table_width, RING, PAGE_SIZE, SIZE)
    empty_state = tl.where(index < SIZE // 2, 0.0, NO_SCORE)
    old_state = tl.load(state + index, index < tl.where(position > 0, SIZE, 0), empty_state)
    tl.store(target + tl.program_id(0) * SIZE + index, old_state, index < SIZE)


@triton.jit
def _pooled(
    entry: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    old_states: tl.tensor,
    sources: tl.tensor,
    stride: tl.tensor,
    position_gates: tl.tensor,
    RATE: tl.constexpr,
    PARTS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Pool all that `entry` receives before `stop` into one token. Return its value and gate, each [1, BLOCK].

    `sources` points to the row of position `start`, and `old_states` to the request's state before that position.
    """
    columns = tl.arange(0, BLOCK)[None, :]
    inside = columns < HEAD_DIM
    slot = entry - start // RATE
    begun = columns < tl.where(slot < PARTS, HEAD_DIM, 0)
    weighted = tl.load(old_states + slot * HEAD_DIM + columns, begun, 0.0)
    max_gate = tl.load(old_states + (PARTS + slot) * HEAD_DIM + columns, begun, NO_SCORE)
    total = tl.full([1, BLOCK], 1, tl.float32)
    first = (entry + 1 - PARTS) * RATE
    for position in range(tl.maximum(first, start), stop):
        part = (position - first) // RATE * HEAD_DIM + columns
        token = sources + (position - start).to(tl.int64) * stride + part
        gate = tl.load(token + PARTS * HEAD_DIM, inside, 0.0).to(tl.float32)
        gate += tl.load(position_gates + position % RATE * PARTS * HEAD_DIM + part, inside, 0.0)
        new_max = tl.maximum(max_gate, gate)
        rescale = tl.exp(max_gate - new_max)
        weight = tl.exp(gate - new_max)
        weighted = weighted * rescale + tl.load(token, inside, 0.0).to(tl.float32) * weight
        max_gate = new_max
        total = total * rescale + weight
    return weighted / total, max_gate + tl.log(total)


@triton.jit
def _compress_kernel(
    sources: tl.tensor,
    stride: tl.tensor,
    old_states: tl.tensor,  # [requests, 2, PARTS, HEAD_DIM]: values, then gates
    live_rows: tl.tensor,
    requests: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    entry_pages: tl.tensor,
    entry_region: tl.tensor,
    state_pages: tl.tensor,
    state_region: tl.tensor,
    ring: tl.tensor,
    table_width: tl.tensor,
    position_gates: tl.tensor,
    cos_sin: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    ROTARY_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    RING: tl.constexpr,  # states for each request slot
    RATE: tl.constexpr,  # tokens per compressed entry
    PARTS: tl.constexpr,  # entries that each token contributes to
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the entry that one row completes, and its state if it ends a page or is among its request's last RING."""
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)[None, :]
    if row >= tl.load(live_rows):
        return
    request = tl.load(requests + row)
    position = tl.load(positions + row)
    table = tl.load(table_starts + row)
    first_row = tl.load(starts + request)
    stop = position + 1
    start = position - (row - first_row)
    sources += first_row.to(tl.int64) * stride
    old_states += request * 2 * PARTS * HEAD_DIM
    if stop % RATE == 0:
        number = position // RATE
        entry, _ = _pooled(
            number, start, stop, old_states, sources, stride, position_gates, RATE, PARTS, HEAD_DIM, BLOCK
        )
        entry = normed(entry, columns, weight, bias, epsilon, HEAD_DIM)
        entry = rope_rotated(entry, number * RATE, cos_sin, 1, ROTARY_DIM, HEAD_DIM, BLOCK, 1)
        target = entry_pointers(entry_pages + table, number, True, sources, PAGE_SIZE // RATE, HEAD_DIM) + entry_region
        tl.store(target + columns, entry, columns < HEAD_DIM)
    if (stop % PAGE_SIZE == 0) | (row + RING >= tl.load(starts + request + 1)):
        state = _state_after(
            position, table, state_pages, state_region, ring, table_width, RING, PAGE_SIZE, 2 * PARTS * HEAD_DIM
        )
        for slot in tl.static_range(PARTS):
            value, gate = _pooled(
                stop // RATE + slot,
                start,
                stop,
                old_states,
                sources,
                stride,
                position_gates,
                RATE,
                PARTS,
                HEAD_DIM,
                BLOCK,
            )
            tl.store(state + slot * HEAD_DIM + columns, value, columns < HEAD_DIM)
            tl.store(state + (PARTS + slot) * HEAD_DIM + columns, gate, columns < HEAD_DIM)


def compress(
    sources: torch.Tensor, layer: CompressorLayer, cos_sin: torch.Tensor, device_batch: DeviceBatch, page_size: int
) -> None:
    """Write the compressed entries that the batch completes, and the compressor's new states.

    The columns of `sources` begin with the compressor's values and gates.
    """
    rate, parts, head_dim = layer.position_gates.shape
    requests = len(device_batch.starts) - 1
    state_size = 2 * parts * head_dim
    old_states = sources.new_empty(requests, state_size, dtype=torch.float32)
    state_pages = device_batch.pages_of(layer.state)
    state_region = layer.state.start * sources.dtype.itemsize // old_states.dtype.itemsize  # in float32 elements
    ring = layer.state_ring
    ring_arguments = {"ring": ring, "table_width": device_batch.table_width, "RING": ring.shape[1]}
    _copy_states_kernel[(requests,)](
        target=old_states,
        live_rows=device_batch.live_rows,
        starts=device_batch.starts,
        positions=device_batch.positions,
        table_starts=device_batch.table_starts,
        pages=state_pages,
        region=state_region,
        **ring_arguments,
        PAGE_SIZE=page_size,
        SIZE=state_size,
        BLOCK=block_size(state_size),
    )
    norm = norm_arguments(layer.norm)
    _compress_kernel[(len(sources),)](
        sources=sources,
        stride=sources.stride(0),
        old_states=old_states,
        live_rows=device_batch.live_rows,
        requests=device_batch.requests,
        starts=device_batch.starts,
        positions=device_batch.positions,
        table_starts=device_batch.table_starts,
        entry_pages=device_batch.pages_of(layer.entries),
        entry_region=layer.entries.start,
        state_pages=state_pages,
        state_region=state_region,
        **ring_arguments,
        position_gates=layer.position_gates,
        cos_sin=cos_sin,
        weight=norm.weight,
        bias=norm.bias,
        epsilon=norm.epsilon,
        ROTARY_DIM=cos_sin.shape[1],
        PAGE_SIZE=page_size,
        RATE=rate,
        PARTS=parts,
        HEAD_DIM=head_dim,
        BLOCK=block_size(head_dim),
    )
