"""Paged attention that reads the KV cache in place, with RoPE, GQA, sliding windows, sinks and soft caps.

A layer's region of a page is a row of blocks: for each 16 positions and each KV head, their keys and then their
values. Both lie as the operands of a register tile. Keys are [word along the head, position]; values are
[word along the positions, element of the head].

A task is one KV head of one span: the rows of a request that fall into one block. With grouped-query attention (GQA),
all query heads of that KV head go through a tile together, so a page is read once for all of them. Prefill and decode
use the same kernel. As in FlashAttention, the softmax is computed online, one chunk of keys at a time.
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
    load,
    maximum,
    operands,
    per_word,
    prefetch,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from workers.kernels.cpu.tape import Instruction, StepRecord
from workers.kernels.cpu.tile import COLUMNS, ROWS, Tile, accumulate, by_rows, store_tile

BLOCK = LANES
CHUNK_BLOCKS = 16
"""Blocks scored at a time. The softmax is carried from chunk to chunk."""

CHUNK = CHUNK_BLOCKS * BLOCK

# The online softmax state that a query carries from chunk to chunk is three vectors. The first is its largest score.
STATE_SUMS = LANES  # the offset of its sums of weights
STATE_RESCALE = 2 * LANES  # the offset of the factor by which the last chunk shrank what came before
STATE_SIZE = 3 * LANES


def scratch_bytes(head_dim: int, heads_per_kv_head: int) -> int:
    """Return the scratch space that one thread needs for `attend`."""
    queries = BLOCK * heads_per_kv_head + ROWS
    return 4 * (ROWS * (2 * CHUNK + COLUMNS) + 4 * LANES + head_dim + queries * (2 * head_dim + STATE_SIZE))


@kernel
def _kv_block(op: Instruction, step: StepRecord, row: int, block: int, kv_head: int, example: Pointer) -> Pointer:
    """Find one block of `row`'s request in the KV cache. Return a pointer to its keys, which its values follow."""
    per_page = op.page_size // BLOCK
    page = integers(step.pages)[op.pool * step.page_columns + integers(step.table_starts)[row] + block // per_page]
    region = addresses(op.slabs)[page // op.slab_pages] + page % op.slab_pages * op.page_bytes + op.region
    return elements(region, example) + (block % per_page * op.kv_heads + kv_head) * 2 * BLOCK * op.head_dim


@kernel
def _norm_and_rope(op: Instruction, step: StepRecord, row: int, head: int, target: Pointer) -> None:
    """Apply the layer's norm and RoPE, if any, to one head. A source row holds query, then key, then value heads."""
    source = floats(op.source) + (row * op.source_stride + head * op.head_dim)
    half = op.head_dim // 2
    if op.weights:
        normalise(op.weights, op.bias, op.epsilon, source=source, target=target, width=op.head_dim)
        source = target
    cos_sin = floats(op.table) + integers(step.positions)[row] * op.head_dim
    for i in range(0, half, LANES):
        first = load(source + i)
        second = load(source + (half + i))
        if op.table:
            cos = load(cos_sin + i)
            sin = load(cos_sin + (half + i))
            first, second = first * cos - second * sin, second * cos + first * sin
        store(target + i, first)
        store(target + (half + i), second)


@kernel
def write_kv_cache(op: Instruction, step: StepRecord, task: int, scratch: Pointer) -> None:
    """Store the keys and values of one KV head of one span in their block."""
    span = task // op.kv_heads
    kv_head = task % op.kv_heads
    first_row = addresses(step.spans)[span]
    head_dim = op.head_dim
    pack = per_word(scratch)
    position = integers(step.positions)[first_row]
    keys = _kv_block(op, step, row=first_row, block=position // BLOCK, kv_head=kv_head, example=scratch)
    values = keys + BLOCK * head_dim
    key = floats(address_of(scratch))
    if position % BLOCK == 0:  # Unwritten values get weight 0, which would not hide a NaN left by an earlier request.
        for i in range(0, BLOCK * head_dim, LANES):
            store(values + i, splat(0.0))
    for row in range(first_row, addresses(step.spans)[span + 1]):
        slot = (position + row - first_row) % BLOCK
        _norm_and_rope(op, step, row=row, head=op.count + kv_head, target=key)
        value = floats(op.source) + (row * op.source_stride + (op.count + op.kv_heads + kv_head) * head_dim)
        if op.value_weights:
            normalise(op.value_weights, bias=0, epsilon=op.value_epsilon, source=value, target=value, width=head_dim)
        for i in range(head_dim):
            store(keys + ((i - i % pack) * BLOCK + slot * pack + i % pack), key[i])
        for i in range(head_dim):
            store(values + ((slot - slot % pack) * head_dim + i * pack + slot % pack), value[i])


@by_rows
def _score_keys(
    zeros: Tile,
    queries: Pointer,
    head_dim: int,
    blocks: Pointer,
    block_count: int,
    cold: bool,
    scores: Pointer,
    example: Pointer,
) -> None:
    """Multiply a tile of queries by a chunk's keys, two blocks at a time. An odd last block is scored twice.

    If the chunk is `cold`, the blocks' values and the next keys are prefetched.
    """
    pack = per_word(example)
    for block in range(0, block_count, 2):
        left = elements(blocks[block], example)
        right = elements(blocks[block + 1], example)
        next_left = elements(blocks[block + 2], example)
        next_right = elements(blocks[block + 3], example)
        tile = zeros
        for i in range(0, head_dim, pack):
            offset = i * BLOCK
            if cold:
                prefetch(address_of(next_left + offset))
                prefetch(address_of(next_right + offset))
                prefetch(address_of(left + (BLOCK * head_dim + offset)))
                prefetch(address_of(right + (BLOCK * head_dim + offset)))
            tile = accumulate(tile, queries + i, head_dim, left + offset, right + offset)
        store_tile(tile, scores + block * BLOCK, CHUNK)


@by_rows
def _weigh_values(
    tile: Tile,
    weights: Pointer,
    head_dim: int,
    blocks: Pointer,
    block_count: int,
    column: int,
    sums: Pointer,
    example: Pointer,
) -> None:
    """Sum a chunk's values under the softmax weights, for the 32 elements of the head from `column` on."""
    pack = per_word(example)
    for block in range(block_count):
        values = elements(blocks[block], example) + (BLOCK * head_dim + column * pack)
        for slot in range(0, BLOCK, pack):
            left = values + slot * head_dim
            tile = accumulate(tile, weights + (block * BLOCK + slot), CHUNK, left, left + LANES * pack)
    store_tile(tile, sums, COLUMNS)


@kernel
def _soft_cap(scores: Pointer, block_count: int, cap: float) -> None:
    """Replace each score with cap * tanh(score / cap)."""
    for i in range(0, block_count * BLOCK, LANES):
        store(scores + i, cap - 2 * cap / (exp(load(scores + i) * (2 / cap)) + 1.0))


@kernel
def _online_softmax(scores: Pointer, weights: Pointer, block_count: int, start: int, stop: int, state: Pointer) -> None:
    """Turn one query's scores of a chunk into weights, and update its state. Only `start` up to `stop` are visible."""
    scored = -(-block_count // 2) * COLUMNS  # Blocks are scored in pairs.
    if start > 0 or stop < scored:
        for i in range(0, scored, LANES):
            store(scores + i, keep_lanes(load(scores + i), start - i, stop - i))
    old_max = load(state)
    even_max = old_max
    odd_max = old_max
    for i in range(0, scored, COLUMNS):
        even_max = maximum(load(scores + i), even_max)
        odd_max = maximum(load(scores + (i + LANES)), odd_max)
    new_max = splat(reduce_max(maximum(even_max, odd_max)))
    rescale = exp(old_max - new_max)
    sums = load(state + STATE_SUMS) * rescale
    for i in range(0, block_count * BLOCK, LANES):
        weight = exp(load(scores + i) - new_max)
        store(weights + i, weight)
        sums = sums + weight
    store(state, new_max)
    store(state + STATE_SUMS, sums)
    store(state + STATE_RESCALE, rescale)


@kernel
def attend(op: Instruction, step: StepRecord, task: int, scratch: Pointer) -> None:
    """Compute attention for one span, and for all query heads that share one KV head."""
    span = task // op.kv_heads
    kv_head = task % op.kv_heads
    head_dim = op.head_dim
    first_row = addresses(step.spans)[span]
    position = integers(step.positions)[first_row]
    tokens = addresses(step.spans)[span + 1] - first_row
    # Find the GQA group's query heads. This rank's first KV head may serve other ranks' query heads too.
    group_size = op.heads_per_kv_head
    first_head = max(0, kv_head * group_size - op.first % group_size)
    heads = min(op.count, (kv_head + 1) * group_size - op.first % group_size) - first_head
    query_count = tokens * heads  # Query q is head q % heads of token q // heads.

    # Divide up the scratch space, whose size `scratch_bytes` gives.
    scores = floats(address_of(scratch))  # [ROWS, CHUNK]
    sums = scores + ROWS * CHUNK  # [ROWS, COLUMNS]
    blocks = addresses(address_of(sums + ROWS * COLUMNS))  # the address of each block of the chunk
    query = sums + (ROWS * COLUMNS + 4 * LANES)  # [head_dim]
    states = query + head_dim  # [query_count, STATE_SIZE]
    results = states + query_count * STATE_SIZE  # [query_count, head_dim]
    weights = operands(address_of(results + query_count * head_dim), scratch)  # [ROWS, CHUNK]
    queries = weights + ROWS * CHUNK  # [query_count, head_dim]

    # Prepare the queries and their softmax states.
    for q in range(query_count):
        _norm_and_rope(op, step, row=first_row + q // heads, head=first_head + q % heads, target=query)
        for i in range(0, head_dim, LANES):
            store(queries + (q * head_dim + i), load(query + i) * op.scale)
            store(results + (q * head_dim + i), splat(0.0))
        # A sink is a score seen before all others. Else the start is finite, so that a chunk out of sight gives no NaN.
        store(states + q * STATE_SIZE, splat(floats(op.sinks)[first_head + q % heads] if op.sinks else -3e38))
        store(states + (q * STATE_SIZE + STATE_SUMS), splat(1 / LANES if op.sinks else 0.0))

    # Walk over the KV cache in chunks, and over the queries in tiles.
    last_block = position // BLOCK
    first_block = max(0, position - op.window + 1) // BLOCK
    for chunk_start in range(first_block, last_block + 1, CHUNK_BLOCKS):
        block_count = min(CHUNK_BLOCKS, last_block + 1 - chunk_start)
        for b in range(block_count + 3):  # `_score_keys` looks up to three blocks ahead.
            block = min(chunk_start + b, last_block)
            keys = _kv_block(op, step, row=first_row, block=block, kv_head=kv_head, example=scratch)
            store(blocks + b, address_of(keys))
        for base in range(0, query_count, ROWS):
            rows = min(ROWS, query_count - base)
            cold = base == 0
            _score_keys(rows, queries + base * head_dim, head_dim, blocks, block_count, cold, scores, scratch)
            for r in range(rows):
                stop = position + (base + r) // heads + 1 - chunk_start * BLOCK  # the causal mask
                state = states + (base + r) * STATE_SIZE
                if op.soft_cap:
                    _soft_cap(scores + r * CHUNK, block_count, op.soft_cap)
                _online_softmax(
                    scores + r * CHUNK, weights + r * CHUNK, block_count, start=stop - op.window, stop=stop, state=state
                )
            for column in range(0, head_dim, COLUMNS):
                _weigh_values(rows, weights, head_dim, blocks, block_count, column, sums, scratch)
                for r in range(rows):
                    rescale = load(states + ((base + r) * STATE_SIZE + STATE_RESCALE))
                    for i in range(0, COLUMNS, LANES):
                        result = results + ((base + r) * head_dim + column + i)
                        store(result, load(result) * rescale + load(sums + (r * COLUMNS + i)))

    # Divide each result by its sum of weights.
    for q in range(query_count):
        offset = (first_row + q // heads) * op.target_stride + (first_head + q % heads) * head_dim
        target = operands(op.target, scratch) + offset
        scale = 1 / reduce_sum(load(states + (q * STATE_SIZE + STATE_SUMS)))
        for i in range(0, head_dim, LANES):
            store(target + i, load(results + (q * head_dim + i)) * scale)
