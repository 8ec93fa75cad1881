"""The inner loop of attention: score a chunk of keys, take the softmax, and sum the chunk's values.

As in FlashAttention, the softmax is computed online, from chunk to chunk. Scores are scaled by log2(e), so that `exp2`
can be used. Memory works while the tiles compute: scoring prefetches the values, and summing them the next keys.
"""

from math import e, log2
from typing import NamedTuple

from workers.kernels.cpu.attention_plan import BLOCK
from workers.kernels.cpu.fp8 import load_fp8
from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.kv_write import kv_block
from workers.kernels.cpu.simd import (
    LANES,
    Pointer,
    address_of,
    elements,
    exp,
    exp2,
    floats,
    integers,
    keep_lanes,
    load,
    maximum,
    per_word,
    prefetch,
    reduce_max,
    splat,
    store,
    store_exactly,
)
from workers.kernels.cpu.tape import Instruction, StepRecord
from workers.kernels.cpu.tile import COLUMNS, Tile, accumulate, by_rows, next_tile_rows, store_tile, tile_columns

CHUNK_BLOCKS = 16
"""Blocks scored at a time. The softmax is carried from chunk to chunk."""

CHUNK = CHUNK_BLOCKS * BLOCK
LISTED_BLOCKS = CHUNK_BLOCKS + 4
"""`_score_keys` looks a few blocks beyond its chunk."""

LOG2_E = log2(e)

# The online softmax state that a query carries from chunk to chunk. It begins with a vector of its largest score.
STATE_SUMS = LANES  # the offset of a vector of its sums of weights
STATE_RESCALE = 2 * LANES  # of a vector of the factor by which the last chunk shrank what came before
STATE_RESULT = 3 * LANES  # of its weighted sum of values, which has `head_dim` elements


class Task(NamedTuple):
    """One task's queries and scratch space. Query q is head `first_head + q % heads` of row `rows[q // heads]`."""

    kv_head: int
    first_head: int
    heads: int
    rows: Pointer  # [MAX_GROUP_ROWS]
    blocks: Pointer  # [LISTED_BLOCKS]: the address of each block of the present chunk
    next_blocks: Pointer  # the same for the chunk that this thread is likely to read next
    widened: Pointer  # [CHUNK_BLOCKS] blocks: an FP8 cache's present chunk, in the model's dtype
    scales: Pointer  # [2, CHUNK]: those of that chunk's keys, and of its values
    scores: Pointer  # [ROWS, CHUNK]
    weights: Pointer  # [ROWS, CHUNK]
    sums: Pointer  # [ROWS, head_dim]
    queries: Pointer  # [queries, head_dim]
    states: Pointer  # [queries, STATE_RESULT + head_dim]


class Blocks(NamedTuple):
    """A range of one KV head's blocks, in the pages of the request that `row` belongs to."""

    row: int
    kv_head: int
    origin: int  # from where the chunks are counted; at most one block before `start`
    start: int
    stop: int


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
def _weigh_values(zeros: Tile, task: Task, head_dim: int, block_count: int, cold: bool, example: Pointer) -> None:
    """Sum a chunk's values under the softmax weights of a tile of queries. If `cold`, prefetch the next keys."""
    pack = per_word(example)
    next_block = 0  # The next keys are fetched in order, which memory serves faster than the order of this loop.
    fetched = 0
    for column in range(0, head_dim, tile_columns(zeros)):
        tile = zeros
        for block in range(block_count):
            values = elements(task.blocks[block], example) + BLOCK * head_dim
            next_keys = elements(task.next_blocks[next_block], example) + fetched
            fetched += BLOCK * tile_columns(zeros)
            if fetched == BLOCK * head_dim:
                next_block += 1
                fetched = 0
            for slot in range(0, BLOCK, pack):
                offset = slot * head_dim + column * pack
                if cold:
                    for half in range(0, tile_columns(zeros), LANES):
                        prefetch(address_of(next_keys + (slot * tile_columns(zeros) + half * pack)))
                left = values + offset
                tile = accumulate(tile, task.weights + (block * BLOCK + slot), CHUNK, left, left + LANES * pack)
        store_tile(tile, task.sums + column, head_dim)


@kernel
def _scale(numbers: Pointer, scales: Pointer, block_count: int) -> None:
    for i in range(0, block_count * BLOCK, LANES):
        store(numbers + i, load(numbers + i) * load(scales + i))


@kernel
def soft_cap(scores: Pointer, count: int, cap: float) -> None:
    """Replace each score with cap * tanh(score / cap)."""
    for i in range(0, count, LANES):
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
def _list_chunk(op: Instruction, step: StepRecord, blocks: Blocks, start: int, target: Pointer) -> None:
    """Write the addresses of the blocks from `start` on. Beyond the end of `blocks`, the last address is repeated."""
    address = address_of(target)  # If there are no blocks, any address will do for prefetching.
    for place in range(LISTED_BLOCKS):
        if start + place < blocks.stop:
            address = kv_block(op, step, blocks.row, start + place, blocks.kv_head)
        store(target + place, address)


@kernel
def _widen_chunk(task: Task, block_count: int, head_dim: int) -> None:
    """Convert a chunk of an FP8 cache, once for all of a task's queries, and list the copies in its place."""
    size = 2 * BLOCK * head_dim
    for block in range(block_count):
        source = task.blocks[block]
        ahead = task.blocks[block + 2] if block + 2 < block_count else task.next_blocks[block + 2 - block_count]
        target = task.widened + block * size
        for side in range(2):
            store(task.scales + (side * CHUNK + block * BLOCK), load(floats(source + size) + side * BLOCK))
            prefetch(ahead + size + 4 * side * BLOCK)
        for line in range(0, size, 4 * LANES):
            prefetch(ahead + line)
            for i in range(line, line + 4 * LANES, LANES):
                store_exactly(target + i, load_fp8(source + i))
    for block in range(LISTED_BLOCKS):
        store(task.blocks + block, address_of(task.widened + min(block, block_count - 1) * size))


@kernel
def attend_over(
    op: Instruction,
    step: StepRecord,
    task: Task,
    first_query: int,
    stop_query: int,
    blocks: Blocks,
    following: Blocks,
    example: Pointer,
) -> None:
    """Update some queries' states with `blocks`, which they all share. The start of `following` is prefetched."""
    head_dim = op.head_dim
    state_size = STATE_RESULT + head_dim
    chunk_start = blocks.start
    chunk_stop = blocks.origin
    while chunk_start < blocks.stop:
        chunk_stop = min(chunk_stop + CHUNK_BLOCKS, blocks.stop)
        block_count = chunk_stop - chunk_start
        _list_chunk(op, step, blocks, chunk_start, task.blocks)
        if chunk_stop < blocks.stop:
            _list_chunk(op, step, blocks, chunk_stop, task.next_blocks)
        else:
            _list_chunk(op, step, following, following.start, task.next_blocks)
        if op.element_bytes == 1:
            _widen_chunk(task, block_count, head_dim)
        base = first_query
        while base < stop_query:
            count = next_tile_rows(stop_query - base)
            cold = base == first_query and op.element_bytes > 1
            queries = task.queries + base * head_dim
            _score_keys(count, queries, head_dim, task.blocks, block_count, cold, task.scores, example)
            for r in range(count):
                position = integers(step.positions)[task.rows[(base + r) // task.heads]]
                stop = position + 1 - chunk_start * BLOCK  # the causal mask
                scores = task.scores + r * CHUNK
                state = task.states + (base + r) * state_size
                weights = task.weights + r * CHUNK
                if op.element_bytes == 1:
                    _scale(scores, task.scales, block_count)
                if op.soft_cap:
                    soft_cap(scores, block_count * BLOCK, op.soft_cap * LOG2_E)
                _online_softmax(scores, weights, block_count, start=stop - op.window, stop=stop, state=state)
                if op.element_bytes == 1:
                    _scale(weights, task.scales + CHUNK, block_count)
            _weigh_values(count, task, head_dim, block_count, cold, example)
            for r in range(count):
                state = task.states + (base + r) * state_size
                rescale = load(state + STATE_RESCALE)
                for i in range(0, head_dim, LANES):
                    result = state + (STATE_RESULT + i)
                    store(result, load(result) * rescale + load(task.sums + (r * head_dim + i)))
            base += count
        chunk_start = chunk_stop
