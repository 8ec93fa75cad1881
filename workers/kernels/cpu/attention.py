"""Paged attention that reads the KV cache in place, with GQA, sliding windows, sinks and soft caps.

A task is one KV head of one item, which `attention_plan` describes. With grouped-query attention (GQA), all query heads
of that KV head go through a tile together, so a page is read once for all of them. Prefill and decode use the same
kernel. As in FlashAttention, the softmax is computed online, one chunk of keys at a time. Scores are scaled by log2(e),
so that `exp2` can be used.
"""

from math import e, log2
from typing import NamedTuple

from workers.kernels.cpu.attention_plan import (
    BLOCK,
    FIRST_MEMBER,
    ITEM_SIZE,
    MAX_GROUP_ROWS,
    MEMBER_COUNT,
    PART,
    PARTS,
    SHARED_PAGES,
    SLOT,
)
from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.kv_write import kv_block, norm_and_rope
from workers.kernels.cpu.simd import (
    LANES,
    Pointer,
    address_of,
    addresses,
    elements,
    exp,
    exp2,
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
from workers.kernels.cpu.sync import atomic_add
from workers.kernels.cpu.tape import Instruction, StepRecord
from workers.kernels.cpu.tile import COLUMNS, ROWS, Tile, accumulate, by_rows, next_tile_rows, store_tile, tile_columns

CHUNK_BLOCKS = 16
"""Blocks scored at a time. The softmax is carried from chunk to chunk."""

CHUNK = CHUNK_BLOCKS * BLOCK
LOG2_E = log2(e)

# The online softmax state that a query carries from chunk to chunk. It begins with a vector of its largest score.
STATE_SUMS = LANES  # the offset of a vector of its sums of weights
STATE_RESCALE = 2 * LANES  # of a vector of the factor by which the last chunk shrank what came before
STATE_RESULT = 3 * LANES  # of its weighted sum of values, which has `head_dim` elements


def partial_floats(head_dim: int, heads_per_kv_head: int) -> int:
    """Return the room that one part of a split group needs: a count of the finished parts, and its queries' states."""
    return LANES + MAX_GROUP_ROWS * heads_per_kv_head * (STATE_RESULT + head_dim)


def scratch_bytes(head_dim: int, heads_per_kv_head: int) -> int:
    """Return the scratch space that one thread needs for `attend`."""
    queries = MAX_GROUP_ROWS * heads_per_kv_head
    return 4 * (2 * ROWS * CHUNK + (ROWS + 1) * head_dim + 6 * LANES + queries * (2 * head_dim + STATE_RESULT))


class _Task(NamedTuple):
    """One task's queries and scratch space. Query q is head `first_head + q % heads` of row `rows[q // heads]`."""

    kv_head: int
    first_head: int
    heads: int
    rows: Pointer  # [MAX_GROUP_ROWS]
    blocks: Pointer  # the address of each block of a chunk, and of the three after it
    scores: Pointer  # [ROWS, CHUNK]
    weights: Pointer  # [ROWS, CHUNK]
    sums: Pointer  # [ROWS, head_dim]
    queries: Pointer  # [queries, head_dim]
    states: Pointer  # [queries, STATE_RESULT + head_dim]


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
    """Multiply a tile of queries by a chunk's keys. A wide tile takes two blocks at a time, and so may score one more.

    If the chunk is `cold`, the blocks' values and the next keys are prefetched.
    """
    pack = per_word(example)
    blocks_per_tile = tile_columns(zeros) // BLOCK
    for block in range(0, block_count, blocks_per_tile):
        left = elements(blocks[block], example)
        right = elements(blocks[block + 1], example)
        next_left = elements(blocks[block + 2], example)
        next_right = elements(blocks[block + 3], example)
        tile = zeros
        for i in range(0, head_dim, pack):
            offset = i * BLOCK
            if cold:
                prefetch(address_of(next_left + offset))
                prefetch(address_of(left + (BLOCK * head_dim + offset)))
                if blocks_per_tile == 2:
                    prefetch(address_of(next_right + offset))
                    prefetch(address_of(right + (BLOCK * head_dim + offset)))
            tile = accumulate(tile, queries + i, head_dim, left + offset, right + offset)
        store_tile(tile, scores + block * BLOCK, CHUNK)


@by_rows
def _weigh_values(
    zeros: Tile, weights: Pointer, head_dim: int, blocks: Pointer, block_count: int, sums: Pointer, example: Pointer
) -> None:
    """Sum a chunk's values under the softmax weights of a tile of queries."""
    pack = per_word(example)
    for column in range(0, head_dim, tile_columns(zeros)):
        tile = zeros
        for block in range(block_count):
            values = elements(blocks[block], example) + (BLOCK * head_dim + column * pack)
            for slot in range(0, BLOCK, pack):
                left = values + slot * head_dim
                tile = accumulate(tile, weights + (block * BLOCK + slot), CHUNK, left, left + LANES * pack)
        store_tile(tile, sums + column, head_dim)


@kernel
def _soft_cap(scores: Pointer, block_count: int, cap: float) -> None:
    """Replace each score with cap * tanh(score / cap)."""
    for i in range(0, block_count * BLOCK, LANES):
        store(scores + i, cap - 2 * cap / (exp(load(scores + i) * (2 / cap)) + 1.0))


@kernel
def _online_softmax(scores: Pointer, weights: Pointer, block_count: int, start: int, stop: int, state: Pointer) -> None:
    """Turn one query's scores of a chunk into weights, and update its state. Only `start` up to `stop` are visible."""
    stop = min(stop, block_count * BLOCK)
    paired = -(-block_count // 2) * COLUMNS  # The maximum is taken over pairs of blocks.
    for i in range(0 if start > 0 else max(0, stop) // LANES * LANES, paired, LANES):
        store(scores + i, keep_lanes(load(scores + i), start - i, stop - i))
    old_max = load(state)
    even_max = old_max
    odd_max = old_max
    for i in range(0, paired, COLUMNS):
        even_max = maximum(load(scores + i), even_max)
        odd_max = maximum(load(scores + (i + LANES)), odd_max)
    new_max = splat(reduce_max(maximum(even_max, odd_max)))
    rescale = exp2(old_max - new_max)
    sums = load(state + STATE_SUMS) * rescale
    for i in range(0, block_count * BLOCK, LANES):
        weight = exp2(load(scores + i) - new_max)
        store(weights + i, weight)
        sums = sums + weight
    store(state, new_max)
    store(state + STATE_SUMS, sums)
    store(state + STATE_RESCALE, rescale)


@kernel
def _attend_over(
    op: Instruction,
    step: StepRecord,
    task: _Task,
    first_query: int,
    stop_query: int,
    first_block: int,
    stop_block: int,
    example: Pointer,
) -> None:
    """Update some queries' states with some blocks of the KV cache, which must be the same for all of them."""
    head_dim = op.head_dim
    state_size = STATE_RESULT + head_dim
    row = task.rows[first_query // task.heads]
    for chunk_start in range(first_block, stop_block, CHUNK_BLOCKS):
        block_count = min(CHUNK_BLOCKS, stop_block - chunk_start)
        for b in range(block_count + 3):  # `_score_keys` looks up to three blocks ahead.
            block = min(chunk_start + b, stop_block - 1)
            keys = kv_block(op, step, row=row, block=block, kv_head=task.kv_head, example=example)
            store(task.blocks + b, address_of(keys))
        base = first_query
        while base < stop_query:
            count = next_tile_rows(stop_query - base)
            cold = base == first_query
            queries = task.queries + base * head_dim
            _score_keys(count, queries, head_dim, task.blocks, block_count, cold, task.scores, example)
            for r in range(count):
                position = integers(step.positions)[task.rows[(base + r) // task.heads]]
                stop = position + 1 - chunk_start * BLOCK  # the causal mask
                scores = task.scores + r * CHUNK
                state = task.states + (base + r) * state_size
                if op.soft_cap:
                    _soft_cap(scores, block_count, op.soft_cap * LOG2_E)
                _online_softmax(
                    scores, task.weights + r * CHUNK, block_count, start=stop - op.window, stop=stop, state=state
                )
            _weigh_values(count, task.weights, head_dim, task.blocks, block_count, task.sums, example)
            for r in range(count):
                state = task.states + (base + r) * state_size
                rescale = load(state + STATE_RESCALE)
                for i in range(0, head_dim, LANES):
                    result = state + (STATE_RESULT + i)
                    store(result, load(result) * rescale + load(task.sums + (r * head_dim + i)))
            base += count


@kernel
def _partial(op: Instruction, step: StepRecord, item: Pointer, part: int, kv_head: int) -> Pointer:
    """Return where one part of a split group keeps its states. The first part's are preceded by the finished count."""
    return floats(step.partials) + (((item[SLOT] + part) * op.kv_heads + kv_head) * step.partial_floats + LANES)


@kernel
def _start_task(op: Instruction, step: StepRecord, item: Pointer, kv_head: int, scratch: Pointer) -> _Task:
    """Find a KV head's query heads, and divide up the scratch space, whose size `scratch_bytes` gives."""
    group_size = op.heads_per_kv_head
    skipped = op.first % group_size  # This rank's first KV head may serve other ranks' query heads too.
    first_head = max(0, kv_head * group_size - skipped)
    heads = min(op.count, (kv_head + 1) * group_size - skipped) - first_head
    scores = floats(address_of(scratch)) + 6 * LANES
    sums = scores + 2 * ROWS * CHUNK
    queries = sums + ROWS * op.head_dim
    states = queries + MAX_GROUP_ROWS * heads * op.head_dim
    return _Task(
        kv_head=kv_head,
        first_head=first_head,
        heads=heads,
        rows=addresses(address_of(scratch)),
        blocks=addresses(address_of(scratch)) + MAX_GROUP_ROWS,
        scores=scores,
        weights=operands(address_of(scores + ROWS * CHUNK), scratch),
        sums=sums,
        queries=operands(address_of(queries), scratch),
        states=states if item[PARTS] == 1 else _partial(op, step, item, item[PART], kv_head),
    )


@kernel
def _start_query(op: Instruction, step: StepRecord, task: _Task, q: int, counts_sink: bool) -> None:
    """Apply the norm and RoPE to a query, and give it the state of one that has seen nothing."""
    head = task.first_head + q % task.heads
    state = task.states + q * (STATE_RESULT + op.head_dim)
    norm_and_rope(op, step, row=task.rows[q // task.heads], head=head, target=task.sums)
    for i in range(0, op.head_dim, LANES):
        store(task.queries + (q * op.head_dim + i), load(task.sums + i) * (op.scale * LOG2_E))
        store(state + (STATE_RESULT + i), splat(0.0))
    # A sink is a score seen before all others. Else the start is finite, so that a chunk out of sight gives no NaN.
    store(state, splat(floats(op.sinks)[head] * LOG2_E if counts_sink else -3e38))
    store(state + STATE_SUMS, splat(1 / LANES if counts_sink else 0.0))


@kernel
def _merge_state(state: Pointer, other: Pointer, head_dim: int) -> None:
    """Add to a query's state what it has seen in another part of its KV entries."""
    new_max = maximum(load(state), load(other))
    rescale = exp2(load(state) - new_max)
    other_rescale = exp2(load(other) - new_max)
    store(state, new_max)
    store(state + STATE_SUMS, load(state + STATE_SUMS) * rescale + load(other + STATE_SUMS) * other_rescale)
    for i in range(STATE_RESULT, STATE_RESULT + head_dim, LANES):
        store(state + i, load(state + i) * rescale + load(other + i) * other_rescale)


@kernel
def _finish(op: Instruction, step: StepRecord, task: _Task, item: Pointer, query_count: int, example: Pointer) -> None:
    """Store the results. For a split group, the part that ends last merges all parts in order, and then does so."""
    states = task.states
    if item[PARTS] > 1:
        states = _partial(op, step, item, part=0, kv_head=task.kv_head)
        finished = addresses(address_of(states) - 4 * LANES)
        if atomic_add(finished, 1) + 1 < item[PARTS]:
            return
        store(finished, 0)
    for q in range(query_count):
        offset = q * (STATE_RESULT + op.head_dim)
        for part in range(1, item[PARTS]):
            _merge_state(states + offset, _partial(op, step, item, part, task.kv_head) + offset, op.head_dim)
        row_start = task.rows[q // task.heads] * op.target_stride
        target = operands(op.target, example) + (row_start + (task.first_head + q % task.heads) * op.head_dim)
        scale = 1 / reduce_sum(load(states + (offset + STATE_SUMS)))
        for i in range(0, op.head_dim, LANES):
            store(target + i, load(states + (offset + STATE_RESULT + i)) * scale)


@kernel
def attend(op: Instruction, step: StepRecord, number: int, scratch: Pointer) -> None:
    """Run one task: one item's attention, for all query heads that share one KV head."""
    item = addresses(step.items) + number % step.item_count * ITEM_SIZE
    task = _start_task(op, step, item, kv_head=number // step.item_count, scratch=scratch)
    spans = addresses(step.spans)
    members = addresses(step.members) + item[FIRST_MEMBER]
    row_count = 0
    for member in range(item[MEMBER_COUNT]):
        for row in range(spans[members[member]], spans[members[member] + 1]):
            store(task.rows + row_count, row)
            row_count += 1
    query_count = row_count * task.heads
    for q in range(query_count):
        _start_query(op, step, task, q, counts_sink=op.sinks != 0 and item[PART] == 0)

    # First all members read the prefix that they share, and then each reads its own blocks. In a sliding-window layer
    # they share nothing, since each has let go of other pages.
    shared_blocks = 0 if op.pool else item[SHARED_PAGES] * (op.page_size // BLOCK)
    queries_per_member = query_count // item[MEMBER_COUNT]
    for member in range(-1, item[MEMBER_COUNT]):
        if member < 0:
            first_query, stop_query, first_block, blocks = 0, query_count, 0, shared_blocks
        else:
            first_query = member * queries_per_member
            stop_query = first_query + queries_per_member
            position = integers(step.positions)[spans[members[member]]]
            first_block = max(shared_blocks, (position - op.window + 1) // BLOCK)
            blocks = position // BLOCK + 1 - first_block
        part_start = first_block + blocks * item[PART] // item[PARTS]
        part_stop = first_block + blocks * (item[PART] + 1) // item[PARTS]
        _attend_over(op, step, task, first_query, stop_query, part_start, part_stop, scratch)
    _finish(op, step, task, item, query_count, scratch)
