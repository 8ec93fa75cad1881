"""Attention without a KV cache, over whole inputs that are packed into one step: bidirectional or causal.

A task is one head of a span, which is up to 32 consecutive queries of one input. The queries lie across a tile's
columns, so keys and values are read where the QKV projection left them, and the softmax needs no sum across lanes.
As in FlashAttention it is computed online, from one chunk of keys to the next. All arithmetic is in float32.
"""

from typing import NamedTuple

from workers.kernels.cpu.attention_loop import LOG2_E, soft_cap
from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.kv_write import norm_and_rope
from workers.kernels.cpu.simd import (
    LANES,
    Pointer,
    address_of,
    addresses,
    exp2,
    floats,
    integers,
    keep_lanes,
    load,
    maximum,
    operands,
    prefetch,
    splat,
    store,
)
from workers.kernels.cpu.tape import Instruction, StepRecord
from workers.kernels.cpu.tile import (
    COLUMNS,
    ROWS,
    Tile,
    accumulate,
    add_stored,
    by_rows,
    next_tile_rows,
    store_tile,
    tile_columns,
    transpose,
)

CHUNK_KEYS = 96
"""Keys scored at a time. Their scores, keys and values fit in the first-level cache together."""


def scratch_bytes(head_dim: int) -> int:
    return 4 * COLUMNS * (CHUNK_KEYS + 2 * head_dim + 2)


class _SpanScratch(NamedTuple):
    """Each row of these has a column for each of a span's queries."""

    queries: Pointer  # [head_dim]
    results: Pointer  # [head_dim]: the weighted sums of values
    largest: Pointer  # [1]: the largest score so far
    sums: Pointer  # [1]: the sums of weights
    scores: Pointer  # [CHUNK_KEYS], which then become the weights


@kernel
def plan(step: StepRecord) -> None:
    """List the first row of each span in `step.spans`, and the end of its input in `step.members`."""
    count = 0
    stop = step.rows
    while stop:
        start = stop - 1 - integers(step.positions)[stop - 1]
        for row in range(start, stop, COLUMNS):
            store(addresses(step.spans) + count, row)
            store(addresses(step.members) + count, stop)
            count += 1
        stop = start
    step.span_count = count


@kernel
def prepare_heads(op: Instruction, step: StepRecord, row: int) -> None:
    """Apply a norm and RoPE, in place, to `op.count` of a row's heads."""
    for head in range(op.first, op.first + op.count):
        norm_and_rope(op, step, row, head, target=floats(op.source) + (row * op.source_stride + head * op.head_dim))


@by_rows
def _score_queries(zeros: Tile, keys: Pointer, stride: int, head_dim: int, queries: Pointer, scores: Pointer) -> None:
    for column in range(0, COLUMNS, tile_columns(zeros)):
        tile = zeros
        for i in range(head_dim):
            left = queries + (i * COLUMNS + column)
            tile = accumulate(tile, keys + i, stride, left, left + LANES)
        store_tile(tile, scores + column, COLUMNS)


@by_rows
def _add_values(zeros: Tile, values: Pointer, stride: int, key_count: int, weights: Pointer, results: Pointer) -> None:
    """Add a chunk's weighted values to the results, for as many elements of the head as the tile has rows."""
    for column in range(0, COLUMNS, tile_columns(zeros)):
        tile = add_stored(zeros, results + column, COLUMNS)
        for key in range(key_count):
            left = weights + (key * COLUMNS + column)
            tile = accumulate(tile, values + key * stride, 1, left, left + LANES)
        store_tile(tile, results + column, COLUMNS)


@kernel
def _hide_keys(scores: Pointer, key_count: int, ahead: int, window: int) -> None:
    """Apply the causal mask and the window. The chunk's first key is `ahead` positions after the first query."""
    for key in range(key_count):
        first_query = ahead + key
        if first_query > 0 or first_query + window < COLUMNS:
            for column in range(0, COLUMNS, LANES):
                row = scores + (key * COLUMNS + column)
                store(row, keep_lanes(load(row), first_query - column, first_query + window - column))


@kernel
def _weigh_chunk(span: _SpanScratch, key_count: int, head_dim: int) -> None:
    """Turn a chunk's scores into weights, and shrink what the earlier chunks have added up to match."""
    left_max = load(span.largest)
    right_max = load(span.largest + LANES)
    for i in range(0, key_count * COLUMNS, COLUMNS):
        left_max = maximum(load(span.scores + i), left_max)
        right_max = maximum(load(span.scores + (i + LANES)), right_max)
    for column in range(0, COLUMNS, LANES):
        new_max = right_max if column else left_max
        rescale = exp2(load(span.largest + column) - new_max)
        sums = load(span.sums + column) * rescale
        for i in range(column, key_count * COLUMNS, COLUMNS):
            weights = exp2(load(span.scores + i) - new_max)
            store(span.scores + i, weights)
            sums = sums + weights
        store(span.largest + column, new_max)
        store(span.sums + column, sums)
        for i in range(column, head_dim * COLUMNS, COLUMNS):
            store(span.results + i, load(span.results + i) * rescale)


@kernel
def _start_span(op: Instruction, first_row: int, head: int, scratch: Pointer) -> _SpanScratch:
    """Lay the queries across the columns. Those beyond the span are other rows', and their results are dropped."""
    queries = floats(address_of(scratch))
    results = queries + op.head_dim * COLUMNS
    largest = results + op.head_dim * COLUMNS
    span = _SpanScratch(
        queries=queries, results=results, largest=largest, sums=largest + COLUMNS, scores=largest + 2 * COLUMNS
    )
    for column in range(0, COLUMNS, LANES):
        source = floats(op.source) + ((first_row + column) * op.source_stride + head * op.head_dim)
        for i in range(0, op.head_dim, LANES):
            transpose(source + i, op.source_stride, queries + (i * COLUMNS + column), COLUMNS)
        # A sink is a score seen before all others. Else the start is finite, so that a hidden chunk gives no NaN.
        store(span.largest + column, splat(floats(op.sinks)[head] * LOG2_E if op.sinks else -3e38))
        store(span.sums + column, splat(1.0 if op.sinks else 0.0))
    for i in range(0, op.head_dim * COLUMNS, LANES):
        store(queries + i, load(queries + i) * (op.scale * LOG2_E))
        store(results + i, splat(0.0))
    return span


@kernel
def _store_span(op: Instruction, span: _SpanScratch, first_row: int, rows: int, head: int, example: Pointer) -> None:
    by_query = span.queries  # [query, head_dim]
    for column in range(0, rows, LANES):
        store(span.sums + column, 1.0 / load(span.sums + column))
        for i in range(0, op.head_dim, LANES):
            transpose(
                span.results + (i * COLUMNS + column), COLUMNS, by_query + (column * op.head_dim + i), op.head_dim
            )
    for row in range(rows):
        target = operands(op.target, example) + ((first_row + row) * op.target_stride + head * op.head_dim)
        for i in range(0, op.head_dim, LANES):
            store(target + i, load(by_query + (row * op.head_dim + i)) * span.sums[row])


@kernel
def _prefetch_heads(first: Pointer, stride: int, rows: int, head_dim: int) -> None:
    """Fetch one head of several rows. They lie too far apart for the processor to foresee."""
    for row in range(rows):
        for i in range(0, head_dim, LANES):
            prefetch(address_of(first + (row * stride + i)))


@kernel
def attend(op: Instruction, step: StepRecord, task: int, scratch: Pointer) -> None:
    """Run one task. A head's tasks are adjacent, since the spans of an input read the same keys and values."""
    head = task // step.span_count
    first_row = addresses(step.spans)[task % step.span_count]
    input_stop = addresses(step.members)[task % step.span_count]
    input_start = first_row - integers(step.positions)[first_row]
    rows = min(COLUMNS, input_stop - first_row)
    stride = op.source_stride
    kv_head = (op.first + head) // op.heads_per_kv_head - op.first // op.heads_per_kv_head
    keys = floats(op.source) + (op.count + kv_head) * op.head_dim
    values = keys + op.kv_heads * op.head_dim

    span = _start_span(op, first_row, head, scratch)
    _prefetch_heads(
        floats(op.source) + ((first_row + rows) * stride + head * op.head_dim), stride, COLUMNS, op.head_dim
    )
    stop_key = input_stop if op.bidirectional else first_row + rows
    for first_key in range(max(input_start, first_row - op.window + 1), stop_key, CHUNK_KEYS):
        key_count = min(CHUNK_KEYS, stop_key - first_key)
        done = 0
        while done < key_count:
            count = next_tile_rows(key_count - done)
            offset = (first_key + done) * stride
            _prefetch_heads(keys + (offset + ROWS * stride), stride, count, op.head_dim)
            _prefetch_heads(values + offset, stride, count, op.head_dim)
            _score_queries(count, keys + offset, stride, op.head_dim, span.queries, span.scores + done * COLUMNS)
            done += count
        if op.soft_cap:
            soft_cap(span.scores, key_count * COLUMNS, op.soft_cap * LOG2_E)
        if not op.bidirectional:
            _hide_keys(span.scores, key_count, ahead=first_key - first_row, window=op.window)
        _weigh_chunk(span, key_count, op.head_dim)
        done = 0
        while done < op.head_dim:
            count = next_tile_rows(op.head_dim - done)
            chunk = values + (first_key * stride + done)
            _add_values(count, chunk, stride, key_count, span.scores, span.results + done * COLUMNS)
            done += count
    _store_span(op, span, first_row, rows, head, scratch)
