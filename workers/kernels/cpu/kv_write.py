"""The KV cache's layout on a CPU, and the work before attention: QK norm, RoPE and the KV cache write.

A layer's region of a page is a row of blocks: for each 16 positions and each KV head, their keys and then their
values. Both lie as the operands of a register tile. Keys are [word along the head, position]; values are
[word along the positions, element of the head]. An FP8 cache has its elements in the same order, with a byte for each,
and then the scales of the 16 keys and those of the 16 values.
"""

import math

from workers.kernels.cpu import fp8
from workers.kernels.cpu.attention_plan import BLOCK
from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.rowwise import normalise
from workers.kernels.cpu.simd import (
    LANES,
    Pointer,
    address_of,
    addresses,
    elements,
    floats,
    integers,
    load,
    maximum,
    move,
    move_several,
    octets,
    per_word,
    prefetch,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from workers.kernels.cpu.tape import Instruction, StepRecord
from workers.model.sharding import FP8_SCALE_BYTES, FP8_TOP_LEVELS


@kernel
def _entry_bytes(op: Instruction) -> int:
    return 2 * op.head_dim * op.element_bytes + (FP8_SCALE_BYTES if op.element_bytes == 1 else 0)


@kernel
def kv_block(op: Instruction, step: StepRecord, row: int, block: int, kv_head: int) -> int:
    """Find one block of `row`'s request in the KV cache. Return the address of its keys, which its values follow."""
    per_page = op.page_size // BLOCK
    page = integers(step.pages)[op.pool * step.page_columns + integers(step.table_starts)[row] + block // per_page]
    region = addresses(op.slabs)[page // op.slab_pages] + page % op.slab_pages * op.page_bytes + op.region
    return region + (block % per_page * op.kv_heads + kv_head) * BLOCK * _entry_bytes(op)


@kernel
def norm_and_rope(op: Instruction, step: StepRecord, row: int, head: int, target: Pointer) -> None:
    """Apply the layer's norm and RoPE, if any, to one head. A source row holds query, then key, then value heads."""
    source = floats(op.source) + (row * op.source_stride + head * op.head_dim)
    if op.weights:
        normalise(op.weights, op.bias, op.epsilon, source=source, target=target, width=op.head_dim)
        source = target
    elif op.rotary_dim < op.head_dim:
        for i in range(0, op.head_dim, LANES):
            store(target + i, load(source + i))
    half = op.rotary_dim // 2
    whole = half - half % LANES
    cos = floats(op.table) + integers(step.positions)[row] * op.rotary_dim
    sin = cos + half
    for i in range(0, whole, LANES):
        first = load(source + i)
        second = load(source + (half + i))
        store(target + i, first * load(cos + i) - second * load(sin + i))
        store(target + (half + i), second * load(cos + i) + first * load(sin + i))
    for i in range(whole, half):
        x = source[i]
        y = source[half + i]
        store(target + i, x * cos[i] - y * sin[i])
        store(target + (half + i), y * cos[i] + x * sin[i])


@kernel
def _place_entry(block: Pointer, slot: int, entry: Pointer, head_dim: int, example: Pointer) -> None:
    """Copy `entry`, which is a key and then a value, to one position of a block."""
    pack = per_word(example)
    for i in range(0, head_dim, pack):
        move_several(block + (i * BLOCK + slot * pack), entry + i, example)
    values = block + ((BLOCK + slot - slot % pack) * head_dim + slot % pack)
    for i in range(head_dim):
        move(values + i * pack, entry + (head_dim + i))


@kernel
def _round_to_fp8(head: Pointer, head_dim: int, target: int, scale: Pointer) -> None:
    """Write a head's codes to the address `target`, and its scale, chosen as `FP8_TOP_LEVELS` says."""
    largest = splat(2.0**-100)
    for i in range(0, head_dim, LANES):
        largest = maximum(maximum(load(head + i), 0.0 - load(head + i)), largest)
    least = math.inf
    store(scale, reduce_max(largest) / fp8.LARGEST)
    for level in FP8_TOP_LEVELS:
        candidate = reduce_max(largest) / level
        squares = splat(0.0)
        for i in range(0, head_dim, LANES):
            error = fp8.nearest_level(load(head + i) * (1 / candidate)) * candidate - load(head + i)
            squares = squares + error * error
        if reduce_sum(squares) < least:
            least = reduce_sum(squares)
            store(scale, candidate)
    for i in range(0, head_dim, LANES):
        fp8.store_fp8(target + i, load(head + i) / scale[0])


@kernel
def _quarantine(key: Pointer, value: Pointer, head_dim: int) -> bool:
    """Give an entry that has overflowed a key of NaN and a value of 0, and say whether it had.

    The causal mask hides a key, but a weight of 0 does not hide a value that is not finite. So a draft token that is
    then rejected would spoil the rows before it.
    """
    poison = splat(0.0)
    for i in range(0, head_dim, LANES):
        poison = poison + load(key + i) * 0.0 + load(value + i) * 0.0
    if math.isfinite(reduce_sum(poison)):
        return False
    for i in range(0, head_dim, LANES):
        store(key + i, splat(math.nan))
        store(value + i, splat(0.0))
    return True


@kernel
def write_kv_cache(op: Instruction, step: StepRecord, task: int, scratch: Pointer) -> None:
    """Store the keys and values of one KV head of one span in their block."""
    span = task % step.span_count
    kv_head = task // step.span_count
    first_row = addresses(step.spans)[span]
    head_dim = op.head_dim
    position = integers(step.positions)[first_row]
    block = kv_block(op, step, row=first_row, block=position // BLOCK, kv_head=kv_head)
    if position % BLOCK == 0:  # Unwritten values get weight 0, which would not hide a NaN left by an earlier request.
        size = BLOCK * head_dim * op.element_bytes
        for i in range(size, BLOCK * _entry_bytes(op), 4 * LANES):
            store(floats(block + i), splat(0.0))

    for line in range(0, BLOCK * head_dim * op.element_bytes, 4 * LANES):  # A key has a word in each of these lines.
        prefetch(block + line)
    key = floats(address_of(scratch))
    rounded = address_of(key + head_dim)  # the key and then the value, in the cache's dtype
    for row in range(first_row, addresses(step.spans)[span + 1]):
        norm_and_rope(op, step, row=row, head=op.count + kv_head, target=key)
        value = floats(op.source) + (row * op.source_stride + (op.count + op.kv_heads + kv_head) * head_dim)
        if op.value_weights:
            normalise(op.value_weights, bias=0, epsilon=op.value_epsilon, source=value, target=value, width=head_dim)
        has_overflowed = _quarantine(key, value, head_dim)
        slot = (position + row - first_row) % BLOCK
        if op.element_bytes == 1:
            scales = floats(block + 2 * BLOCK * head_dim) + slot
            _round_to_fp8(key, head_dim, target=rounded, scale=scales)
            _round_to_fp8(value, head_dim, target=rounded + head_dim, scale=scales + BLOCK)
            if has_overflowed:
                store(scales, math.nan)
            _place_entry(octets(block), slot, octets(rounded), head_dim, scratch)
        else:
            for i in range(0, head_dim, LANES):
                store(elements(rounded, scratch) + i, load(key + i))
                store(elements(rounded, scratch) + (head_dim + i), load(value + i))
            _place_entry(elements(block, scratch), slot, elements(rounded, scratch), head_dim, scratch)
