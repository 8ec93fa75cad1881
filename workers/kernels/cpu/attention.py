"""Attention over pages in place.

A layer's region of a page is a row of blocks: for each 16 positions and each KV head, their keys and then their
values. Both lie as the operands of a register tile. Keys are [word along the head, position]; values are
[word along the positions, element of the head].

A task is one KV head of one span: the rows of a request that fall into one block. All query heads of that KV head go
through a tile together, so a page is read once for all of them.
"""

from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.rowwise import normalise
from workers.kernels.cpu.simd import (
    LANES,
    Pointer,
    address_of,
    addresses,
    elements,
    exp,
    floats,
    integers,
    keep_lanes,
    larger,
    largest,
    load,
    operands,
    per_word,
    prefetch,
    splat,
    store,
    total,
)  # fmt: skip
from workers.kernels.cpu.tape import Instruction, StepRecord
from workers.kernels.cpu.tile import COLUMNS, ROWS, Tile, accumulate, by_rows, store_tile

BLOCK = LANES
CHUNK_BLOCKS = 16
"""Blocks scored at a time. The softmax is carried from chunk to chunk."""

CHUNK = CHUNK_BLOCKS * BLOCK

STATE = 3 * LANES
"""What a query carries from chunk to chunk, in three vectors: its largest score, its sums of weights, and the factor
by which the last chunk shrank what came before."""


def scratch_bytes(head_dim: int, heads_per_kv_head: int) -> int:
    queries = BLOCK * heads_per_kv_head + ROWS
    return 4 * (ROWS * (2 * CHUNK + COLUMNS) + 4 * LANES + head_dim + queries * (2 * head_dim + STATE))


@kernel
def _block(op: Instruction, step: StepRecord, row: int, block: int, kv_head: int, example: Pointer) -> Pointer:
    """The keys of one block of `row`'s request."""
    per_page = op.page_size // BLOCK
    page = integers(step.pages)[op.pool * step.columns + integers(step.tables)[row] + block // per_page]
    region = addresses(op.slabs)[page // op.slab_pages] + page % op.slab_pages * op.page_bytes + op.region
    return elements(region, example) + (block % per_page * op.kv_heads + kv_head) * 2 * BLOCK * op.head_dim


@kernel
def _place(op: Instruction, step: StepRecord, row: int, head: int, target: Pointer) -> None:
    """Norm and rotate one head of a source row, in which query, key and value heads follow each other."""
    source, half = floats(op.source) + (row * op.source_stride + head * op.head_dim), op.head_dim // 2
    if op.weights:
        normalise(op.weights, op.bias, op.epsilon, source, target, op.head_dim)
        source = target
    cos_sin = floats(op.table) + integers(step.positions)[row] * op.head_dim
    for i in range(0, half, LANES):
        first, second = load(source + i), load(source + (half + i))
        if op.table:
            cos, sin = load(cos_sin + i), load(cos_sin + (half + i))
            first, second = first * cos - second * sin, second * cos + first * sin
        store(target + i, first)
        store(target + (half + i), second)


@kernel
def write_pages(op: Instruction, step: StepRecord, task: int, scratch: Pointer) -> None:
    span, kv_head = task // op.kv_heads, task % op.kv_heads
    first, width, pair = addresses(step.spans)[span], op.head_dim, per_word(scratch)
    position = integers(step.positions)[first]
    keys = _block(op, step, first, position // BLOCK, kv_head, scratch)
    values, key = keys + BLOCK * width, floats(address_of(scratch))
    if position % BLOCK == 0:  # unwritten values get weight 0, which would not hide a NaN left by an earlier request
        for i in range(0, BLOCK * width, LANES):
            store(values + i, splat(0.0))
    for row in range(first, addresses(step.spans)[span + 1]):
        slot = (position + row - first) % BLOCK
        _place(op, step, row, op.count + kv_head, key)
        value = floats(op.source) + (row * op.source_stride + (op.count + op.kv_heads + kv_head) * width)
        if op.value_weights:
            normalise(op.value_weights, 0, op.value_epsilon, value, value, width)
        for i in range(width):
            store(keys + ((i - i % pair) * BLOCK + slot * pair + i % pair), key[i])
        for i in range(width):
            store(values + ((slot - slot % pair) * width + i * pair + slot % pair), value[i])


@by_rows
def _score(
    zeros: Tile,
    queries: Pointer,
    width: int,
    blocks: Pointer,
    count: int,
    cold: bool,
    scores: Pointer,
    example: Pointer,
) -> None:
    """Two blocks at a time; an odd last one is scored twice. If `cold`, their values and the next keys are fetched."""
    pair = per_word(example)
    for b in range(0, count, 2):
        left, right = elements(blocks[b], example), elements(blocks[b + 1], example)
        next_left, next_right = elements(blocks[b + 2], example), elements(blocks[b + 3], example)
        tile = zeros
        for i in range(0, width, pair):
            at = i * BLOCK
            if cold:
                prefetch(address_of(next_left + at))
                prefetch(address_of(next_right + at))
                prefetch(address_of(left + (BLOCK * width + at)))
                prefetch(address_of(right + (BLOCK * width + at)))
            tile = accumulate(tile, queries + i, width, left + at, right + at)
        store_tile(tile, scores + b * BLOCK, CHUNK)


@by_rows
def _weigh(
    tile: Tile, weights: Pointer, width: int, blocks: Pointer, count: int, column: int, sums: Pointer, example: Pointer
) -> None:
    """32 elements of the head, from `column` on, summed over a chunk."""
    pair = per_word(example)
    for b in range(count):
        values = elements(blocks[b], example) + (BLOCK * width + column * pair)
        for slot in range(0, BLOCK, pair):
            at = values + slot * width
            tile = accumulate(tile, weights + (b * BLOCK + slot), CHUNK, at, at + LANES * pair)
    store_tile(tile, sums, COLUMNS)


@kernel
def _cap(scores: Pointer, count: int, cap: float) -> None:
    """cap * tanh(score / cap)"""
    for i in range(0, count * BLOCK, LANES):
        store(scores + i, cap - 2 * cap / (exp(load(scores + i) * (2 / cap)) + 1.0))


@kernel
def _soften(scores: Pointer, weights: Pointer, count: int, start: int, stop: int, state: Pointer) -> None:
    """Exponentiate one query's scores of a chunk, of which only `start` up to `stop` are visible."""
    pairs = -(-count // 2) * COLUMNS
    if start > 0 or stop < pairs:
        for i in range(0, pairs, LANES):
            store(scores + i, keep_lanes(load(scores + i), start - i, stop - i))
    former = even = odd = load(state)
    for i in range(0, pairs, COLUMNS):
        even, odd = larger(load(scores + i), even), larger(load(scores + (i + LANES)), odd)
    peak = splat(largest(larger(even, odd)))
    shrink = exp(former - peak)
    sums = load(state + LANES) * shrink
    for i in range(0, count * BLOCK, LANES):
        weight = exp(load(scores + i) - peak)
        store(weights + i, weight)
        sums = sums + weight
    store(state, peak)
    store(state + LANES, sums)
    store(state + 2 * LANES, shrink)


@kernel
def attend(op: Instruction, step: StepRecord, task: int, scratch: Pointer) -> None:
    span, kv_head, width = task // op.kv_heads, task % op.kv_heads, op.head_dim
    first = addresses(step.spans)[span]
    position, tokens = integers(step.positions)[first], addresses(step.spans)[span + 1] - first
    # This rank's first KV head may serve other ranks' query heads too.
    first_head = max(0, kv_head * op.group - op.first % op.group)
    heads = min(op.count, (kv_head + 1) * op.group - op.first % op.group) - first_head
    count = tokens * heads  # queries, token by token

    scores = floats(address_of(scratch))
    sums = scores + ROWS * CHUNK
    blocks = addresses(address_of(sums + ROWS * COLUMNS))
    query = sums + (ROWS * COLUMNS + 4 * LANES)
    states = query + width
    results = states + count * STATE
    weights = operands(address_of(results + count * width), scratch)
    queries = weights + ROWS * CHUNK

    for q in range(count):
        _place(op, step, first + q // heads, first_head + q % heads, query)
        for i in range(0, width, LANES):
            store(queries + (q * width + i), load(query + i) * op.scale)
            store(results + (q * width + i), splat(0.0))
        # A sink is a score seen before all others. Else the start is finite, so that a chunk out of sight gives no NaN.
        store(states + q * STATE, splat(floats(op.sinks)[first_head + q % heads] if op.sinks else -3e38))
        store(states + (q * STATE + LANES), splat(1 / LANES if op.sinks else 0.0))

    last_block = position // BLOCK
    for start in range(max(0, position - op.window + 1) // BLOCK, last_block + 1, CHUNK_BLOCKS):
        length = min(CHUNK_BLOCKS, last_block + 1 - start)
        for b in range(length + 3):
            store(blocks + b, address_of(_block(op, step, first, min(start + b, last_block), kv_head, scratch)))
        for base in range(0, count, ROWS):
            rows = min(ROWS, count - base)
            _score(rows, queries + base * width, width, blocks, length, base == 0, scores, scratch)
            for r in range(rows):
                stop = position + (base + r) // heads + 1 - start * BLOCK
                state = states + (base + r) * STATE
                if op.cap:
                    _cap(scores + r * CHUNK, length, op.cap)
                _soften(scores + r * CHUNK, weights + r * CHUNK, length, stop - op.window, stop, state)
            for column in range(0, width, COLUMNS):
                _weigh(rows, weights, width, blocks, length, column, sums, scratch)
                for r in range(rows):
                    shrink = load(states + ((base + r) * STATE + 2 * LANES))
                    for i in range(0, COLUMNS, LANES):
                        result = results + ((base + r) * width + column + i)
                        store(result, load(result) * shrink + load(sums + (r * COLUMNS + i)))

    for q in range(count):
        target = operands(op.target, scratch) + (
            (first + q // heads) * op.target_stride + (first_head + q % heads) * width
        )
        scale = 1 / total(load(states + (q * STATE + LANES)))
        for i in range(0, width, LANES):
            store(target + i, load(results + (q * width + i)) * scale)
