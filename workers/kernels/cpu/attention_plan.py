"""Cuts a step's attention into work items, once for all layers.

- A span is the rows of one request that fall into one block of 16 positions.
- A group is one span, or several decoding requests whose pages begin alike. The prefix that they share is read once for
  all of them, as in cascade attention.
- An item is a group, or one part of a group's KV entries. A group is split, as in FlashDecoding, when it would
  otherwise be too large a share of the step to keep every thread busy.

An attention task is one KV head of one item.

Grouping and splitting change the order of a row's sums, and so its last bits. When a step is one request's token and
its draft, each span is therefore planned as if it were the whole step. Its rows get the bits of plain decoding.
"""

from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.simd import LANES, Pointer, addresses, integers, store
from workers.kernels.cpu.tape import StepRecord

BLOCK = LANES
MAX_GROUP_ROWS = BLOCK
TASKS_PER_THREAD = 3
MAX_PARTS = 32
MIN_PART_BLOCKS = 4
MAX_DRAFT_SPANS = 5
"""The most blocks that 64 rows reach into: the longest draft, after as many that a recurrent model computes again."""

# The fields of an item.
FIRST_MEMBER = 0  # where its group's spans begin in `step.members`
MEMBER_COUNT = 1
SHARED_PAGES = 2  # how many first pages the members have in common; 0 for a single span
PART = 3
PARTS = 4
SLOT = 5  # for a split group, the number of its first part among those of all split groups
ITEM_SIZE = 6


def max_split_items(threads: int, kv_heads: int) -> int:
    """Bound the items of all split groups. Each span of a lone draft may have as many as a whole step aims for.

    In any other step, rounding up at most doubles that number.
    """
    wanted_items = -(-TASKS_PER_THREAD * threads // kv_heads)
    return max(MAX_DRAFT_SPANS * min(wanted_items, MAX_PARTS), 2 * wanted_items)


@kernel
def _find_spans(step: StepRecord) -> None:
    spans = addresses(step.spans)
    table_starts = integers(step.table_starts)
    count = 0
    for row in range(step.rows):
        if row == 0 or table_starts[row] != table_starts[row - 1] or integers(step.positions)[row] % BLOCK == 0:
            store(spans + count, row)
            count += 1
    store(spans + count, step.rows)
    step.span_count = count


@kernel
def _position(step: StepRecord, span: int) -> int:
    return integers(step.positions)[addresses(step.spans)[span]]


@kernel
def _rows(step: StepRecord, span: int) -> int:
    return addresses(step.spans)[span + 1] - addresses(step.spans)[span]


@kernel
def _table_start(step: StepRecord, span: int) -> int:
    """Return where a span's page table begins, which also tells its request from others."""
    return integers(step.table_starts)[addresses(step.spans)[span]]


@kernel
def _whole_pages(step: StepRecord, span: int) -> int:
    """Count the pages that lie wholly before a span."""
    return _position(step, span) // step.page_size


@kernel
def _common_pages(step: StepRecord, span: int, other: int, most: int) -> int:
    """Count the first pages, up to `most`, that two spans share."""
    pages = integers(step.pages) + _table_start(step, span)
    other_pages = integers(step.pages) + _table_start(step, other)
    count = 0
    while count < most and pages[count] == other_pages[count]:
        count += 1
    return count


@kernel
def _form_group(step: StepRecord, first_member: int, item: Pointer) -> None:
    """Gather behind `members[first_member]` the later decoding spans that may join it, and describe the group.

    Another request's span joins if the group would still share at least half of each member's pages.
    """
    members = addresses(step.members)
    leader = members[first_member]
    shared = _whole_pages(step, leader)
    longest = shared
    stop = first_member + 1
    for place in range(stop, step.span_count):
        if _rows(step, leader) > 1 or stop - first_member == MAX_GROUP_ROWS:
            break
        span = members[place]
        if _rows(step, span) > 1 or _table_start(step, span) == _table_start(step, leader):
            continue
        pages = _whole_pages(step, span)
        common = _common_pages(step, leader, span, min(shared, pages))
        if common and 2 * common >= max(longest, pages):
            shared = common
            longest = max(longest, pages)
            store(members + place, members[stop])
            store(members + stop, span)
            stop += 1
    store(item + FIRST_MEMBER, first_member)
    store(item + MEMBER_COUNT, stop - first_member)
    store(item + SHARED_PAGES, shared if stop - first_member > 1 else 0)


@kernel
def _cost(step: StepRecord, span: int) -> int:
    return _rows(step, span) * (_position(step, span) // BLOCK + 1)


@kernel
def plan(step: StepRecord) -> None:
    """Fill in the step's spans, members and items. A prompt's later spans, which take longest, come first."""
    _find_spans(step)
    members = addresses(step.members)
    total_cost = 0
    for span in range(step.span_count):
        store(members + span, step.span_count - 1 - span)
        total_cost += _cost(step, span)

    wanted_items = -(-TASKS_PER_THREAD * step.threads // step.kv_heads) if step.threads > 1 else 1
    last_span = step.span_count - 1
    is_lone_draft = 0 <= last_span < MAX_DRAFT_SPANS and _table_start(step, 0) == _table_start(step, last_span)
    step.item_count = 0
    first_member = 0
    split_items = 0
    while first_member < step.span_count:
        group = addresses(step.items) + step.item_count * ITEM_SIZE
        _form_group(step, first_member, group)
        cost = 0
        for place in range(first_member, first_member + group[MEMBER_COUNT]):
            cost += _cost(step, members[place])
        blocks = _position(step, members[first_member]) // BLOCK + 1
        share = wanted_items if is_lone_draft else -(-cost * wanted_items // total_cost)
        parts = max(1, min(share, blocks // MIN_PART_BLOCKS, MAX_PARTS))
        store(group + PARTS, parts)
        store(group + SLOT, split_items)
        for part in range(parts):
            for field in range(ITEM_SIZE):
                store(group + (part * ITEM_SIZE + field), part if field == PART else group[field])
        step.item_count += parts
        first_member += group[MEMBER_COUNT]
        if parts > 1:
            split_items += parts
