"""Paged attention that reads the KV cache in place, with GQA, sliding windows, sinks and soft caps.

A task is one KV head of one item, which `attention_plan` describes. With grouped-query attention (GQA), all query heads
of that KV head go through a tile together, so a page is read once for all of them. Prefill and decode use the same
kernel. This module sets a task up and stores its results, and `attention_loop` does the arithmetic.
"""

from kvcache.layout import FULL_POOL
from workers.kernels.cpu.attention_loop import (
    CHUNK,
    LISTED_BLOCKS,
    LOG2_E,
    STATE_RESULT,
    STATE_SUMS,
    Blocks,
    Task,
    attend_over,
)
from workers.kernels.cpu.attention_plan import (
    BLOCK,
    FIRST_MEMBER,
    ITEM_SIZE,
    MAX_GROUP_ROWS,
    MEMBER_COUNT,
    MIN_PART_BLOCKS,
    PART,
    PARTS,
    SHARED_PAGES,
    SLOT,
)
from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.kv_write import norm_and_rope
from workers.kernels.cpu.simd import (
    LANES,
    Pointer,
    address_of,
    addresses,
    elements,
    exp2,
    floats,
    integers,
    load,
    maximum,
    operands,
    reduce_sum,
    splat,
    store,
)
from workers.kernels.cpu.sync import atomic_add
from workers.kernels.cpu.tape import Instruction, StepRecord
from workers.kernels.cpu.tile import ROWS

_LISTS_FLOATS = 8 * LANES
"""Room for a task's lists of rows and of blocks."""

_EVERYONE = -1


def partial_floats(head_dim: int, heads_per_kv_head: int) -> int:
    """Return the room that one part of a split group needs: a count of the finished parts, and its queries' states."""
    return LANES + MAX_GROUP_ROWS * heads_per_kv_head * (STATE_RESULT + head_dim)


def scratch_bytes(head_dim: int, heads_per_kv_head: int) -> int:
    """Return the scratch space that one thread needs for `attend`."""
    queries = MAX_GROUP_ROWS * heads_per_kv_head
    chunk_floats = CHUNK * (2 * ROWS + 2 * head_dim + 2)  # scores and weights, and an FP8 cache's entries and scales
    return 4 * (chunk_floats + ROWS * head_dim + _LISTS_FLOATS + queries * (2 * head_dim + STATE_RESULT))


@kernel
def _parts(op: Instruction, item: Pointer) -> int:
    """Return into how many parts this layer splits a group. A short sliding window uses only the first few."""
    blocks_per_part = -(-MIN_PART_BLOCKS // item[MEMBER_COUNT])  # of each member's window
    return min(item[PARTS], max(1, op.window // BLOCK // blocks_per_part))


@kernel
def _partial(op: Instruction, step: StepRecord, item: Pointer, part: int, kv_head: int) -> Pointer:
    """Return where one part of a split group keeps its states. The first part's are preceded by the finished count."""
    return floats(step.partials) + (((item[SLOT] + part) * op.kv_heads + kv_head) * step.partial_floats + LANES)


@kernel
def _start_task(op: Instruction, step: StepRecord, item: Pointer, kv_head: int, scratch: Pointer) -> Task:
    """Find a KV head's query heads, and divide up the scratch space, whose size `scratch_bytes` gives."""
    group_size = op.heads_per_kv_head
    skipped = op.first % group_size  # This rank's first KV head may serve other ranks' query heads too.
    first_head = max(0, kv_head * group_size - skipped)
    heads = min(op.count, (kv_head + 1) * group_size - skipped) - first_head
    scores = floats(address_of(scratch)) + _LISTS_FLOATS
    sums = scores + 2 * ROWS * CHUNK
    widened = sums + ROWS * op.head_dim
    scales = widened + 2 * CHUNK * op.head_dim
    queries = scales + 2 * CHUNK
    states = queries + MAX_GROUP_ROWS * heads * op.head_dim
    return Task(
        kv_head=kv_head,
        first_head=first_head,
        heads=heads,
        rows=addresses(address_of(scratch)),
        blocks=addresses(address_of(scratch)) + MAX_GROUP_ROWS,
        next_blocks=addresses(address_of(scratch)) + (MAX_GROUP_ROWS + LISTED_BLOCKS),
        widened=elements(address_of(widened), scratch),
        scales=scales,
        scores=scores,
        weights=operands(address_of(scores + ROWS * CHUNK), scratch),
        sums=sums,
        queries=operands(address_of(queries), scratch),
        states=states if _parts(op, item) == 1 else _partial(op, step, item, item[PART], kv_head),
    )


@kernel
def _start_query(op: Instruction, step: StepRecord, task: Task, q: int, counts_sink: bool) -> None:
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
def _finish(op: Instruction, step: StepRecord, task: Task, item: Pointer, query_count: int, example: Pointer) -> None:
    """Store the results. For a split group, the part that ends last merges all parts in order, and then does so."""
    states = task.states
    if _parts(op, item) > 1:
        states = _partial(op, step, item, part=0, kv_head=task.kv_head)
        finished = addresses(address_of(states) - 4 * LANES)
        if atomic_add(finished, 1) + 1 < _parts(op, item):
            return
        store(finished, 0)
    for q in range(query_count):
        offset = q * (STATE_RESULT + op.head_dim)
        for part in range(1, _parts(op, item)):
            _merge_state(states + offset, _partial(op, step, item, part, task.kv_head) + offset, op.head_dim)
        row_start = task.rows[q // task.heads] * op.target_stride
        target = operands(op.target, example) + (row_start + (task.first_head + q % task.heads) * op.head_dim)
        scale = 1 / reduce_sum(load(states + (offset + STATE_SUMS)))
        for i in range(0, op.head_dim, LANES):
            store(target + i, load(states + (offset + STATE_RESULT + i)) * scale)


@kernel
def _item(step: StepRecord, index: int) -> Pointer:
    """Return the item of task `index`. The tasks of one KV head are adjacent, since a prompt's spans share blocks."""
    return addresses(step.items) + index % step.item_count * ITEM_SIZE


@kernel
def _shared_blocks(op: Instruction, item: Pointer) -> int:
    """Count the blocks that an item's members read together. In a window pool, each has let go of different pages."""
    return item[SHARED_PAGES] * (op.page_size // BLOCK) if op.pool == FULL_POOL else 0


@kernel
def _first_reader(op: Instruction, item: Pointer) -> int:
    return _EVERYONE if _shared_blocks(op, item) else 0


@kernel
def _blocks_of(op: Instruction, step: StepRecord, index: int, reader: int) -> Blocks:
    """Return what task `index` reads for one member of its item, or for `_EVERYONE` together.

    Parts and chunks are laid over the sliding window of the block's first position, so that they are the same wherever
    a span begins. What lies before the span's own window may have been freed, and is left out.
    """
    item = _item(step, index)
    row = addresses(step.spans)[addresses(step.members)[item[FIRST_MEMBER] + max(0, reader)]]
    position = integers(step.positions)[row]
    if reader == _EVERYONE:
        first = first_visible = 0
        count = _shared_blocks(op, item)
    else:
        first = max(_shared_blocks(op, item), position // BLOCK + (1 - op.window) // BLOCK)
        first_visible = (position + 1 - op.window) // BLOCK
        count = position // BLOCK + 1 - first
    origin = first + count * item[PART] // _parts(op, item)
    return Blocks(
        row=row,
        kv_head=index // step.item_count,
        origin=origin,
        start=max(origin, first_visible),
        stop=first + min(count, count * (item[PART] + 1) // _parts(op, item)),
    )


@kernel
def attend(op: Instruction, step: StepRecord, index: int, scratch: Pointer) -> None:
    """Run one task: one item's attention, for all query heads that share one KV head."""
    item = _item(step, index)
    if item[PART] >= _parts(op, item):
        return
    task = _start_task(op, step, item, kv_head=index // step.item_count, scratch=scratch)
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

    # First all members read the prefix that they share, and then each reads its own blocks.
    queries_per_member = query_count // item[MEMBER_COUNT]
    next_index = (index + 1) % (step.item_count * op.kv_heads)
    for reader in range(_first_reader(op, item), item[MEMBER_COUNT]):
        if reader + 1 < item[MEMBER_COUNT]:
            following = _blocks_of(op, step, index, reader + 1)
        else:
            following = _blocks_of(op, step, next_index, _first_reader(op, _item(step, next_index)))
        first_query = max(0, reader) * queries_per_member
        stop_query = query_count if reader == _EVERYONE else first_query + queries_per_member
        attend_over(op, step, task, first_query, stop_query, _blocks_of(op, step, index, reader), following, scratch)
    _finish(op, step, task, item, query_count, scratch)
