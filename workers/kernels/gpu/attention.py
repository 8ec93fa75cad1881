"""Attention for prefill and decode, which reads the KV cache in place, and for whole inputs that have no cache.

The kernel is built for grouped-query attention (GQA). The rows of a program's matrix products are (token, query head)
pairs that read one KV head, so each key and value is loaded once for all the query heads of its group.
"""

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import Chip, block_size
from workers.kernels.gpu.device_batch import DeviceBatch
from workers.kernels.gpu.kv_entries import cache_arguments, cache_pointer, load_elements, scale_pointers
from workers.kernels.gpu.pages import entry_pointers
from workers.kernels.gpu.softmax import (
    LOG2_E,
    AttentionLaunch,
    find_work,
    init_softmax,
    launch_attention,
    split_range,
    store_softmax,
    update_softmax,
)
from workers.kernels.interface import AttentionHeads, AttentionLayer

_UNCACHED_STAGES = 2
"""With no address to load first, two stages run one tile ahead. A third would not fit the shared memory of sm_89."""


@triton.jit(do_not_specialize=["blocks", "max_splits", "state_rows"])
def _attention_kernel(
    target: tl.tensor,
    states: tl.tensor,
    queries: tl.tensor,
    tiles: tl.tensor,
    live_tiles: tl.tensor,
    blocks: tl.tensor,
    max_splits: tl.tensor,
    span_rows: tl.tensor,
    state_rows: tl.tensor,
    positions: tl.tensor,
    requests: tl.tensor,
    starts: tl.tensor,
    table_starts: tl.tensor,
    pages: tl.tensor,  # None without a KV cache: a row of `queries` then goes on with its keys and values
    region: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    sinks: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,  # the sliding window, or None
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # query heads per KV head
    SKIPPED_HEADS: tl.constexpr,  # query heads of the first group that an earlier rank holds
    PAGE_SIZE: tl.constexpr,
    FP8: tl.constexpr,  # whether the KV cache is in FP8
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
) -> None:
    """Attend for one block of (token, query head) pairs, over one split of one KV head's entries.

    `AttentionLaunch` describes the arguments from `states` to `state_rows`.
    """
    tile, split, splits = find_work(live_tiles, blocks, max_splits, span_rows, state_rows)
    if tile >= tl.load(live_tiles):
        return
    block = tl.program_id(0) % blocks
    kv_head = block % KV_HEADS
    first_head = tl.maximum(kv_head * GROUP_SIZE - SKIPPED_HEADS, 0)
    group_size = tl.minimum((kv_head + 1) * GROUP_SIZE - SKIPPED_HEADS, HEADS) - first_head
    first_pair = block // KV_HEADS * BLOCK_QUERIES
    pairs = tl.load(tiles + 2 * tile + 1) * group_size
    if first_pair >= pairs:
        return
    row = tl.load(tiles + 2 * tile)
    pair = first_pair + tl.arange(0, BLOCK_QUERIES)
    columns = tl.arange(0, BLOCK)[None, :]
    head = first_head + pair % group_size
    present = pair < pairs
    query_row = (row + pair // group_size).to(tl.int64)
    query_heads = queries + query_row * QUERY_STRIDE + head * HEAD_DIM
    query_block = tl.load(query_heads[:, None] + columns, present[:, None] & (columns < HEAD_DIM), 0.0)

    # Find the keys that any of these queries can see, and take this program's split of them.
    start = tl.load(positions + row)
    position = (start + pair // group_size)[:, None]
    first_position = start + first_pair // group_size
    last_position = start + (tl.minimum(first_pair + BLOCK_QUERIES, pairs) - 1) // group_size
    first = tl.full([], 0, tl.int32)
    if WINDOW is not None:
        first = tl.maximum(first_position - WINDOW + 1, 0)
    stop = last_position + 1
    if not CAUSAL:
        stop = start + tl.load(starts + tl.load(requests + row) + 1) - row
    first, stop = split_range(first, stop, split, splits)
    if pages is not None:
        pages += tl.load(table_starts + row)
    max_score, total, weighted = init_softmax(sinks, head, present, split, BLOCK_QUERIES, BLOCK)
    cache = cache_pointer(queries, FP8)
    for offset in range(first, stop, BLOCK_ENTRIES):
        key_position = offset + tl.arange(0, BLOCK_ENTRIES)
        if pages is None:
            in_layer = queries + (row - start + key_position).to(tl.int64) * QUERY_STRIDE + HEADS * HEAD_DIM
        else:
            entry = entry_pointers(pages, key_position, key_position < stop, cache, PAGE_SIZE, 2 * KV_HEADS * HEAD_DIM)
            in_layer = entry + region
        entry = in_layer + kv_head * HEAD_DIM
        inside = (key_position < stop)[:, None] & (columns < HEAD_DIM)
        keys = load_elements(entry[:, None] + columns, inside, query_block.dtype, FP8)
        values = load_elements(entry[:, None] + KV_HEADS * HEAD_DIM + columns, inside, query_block.dtype, FP8)
        scores = tl.dot(query_block, tl.trans(keys), input_precision="ieee")
        if FP8:
            scales = scale_pointers(in_layer, key_position, kv_head, KV_HEADS, HEAD_DIM, PAGE_SIZE)
            scores *= tl.load(scales, key_position < stop, 0.0)[None, :]
            values = (values.to(tl.float32) * tl.load(scales + 1, key_position < stop, 0.0)[:, None]).to(values.dtype)
        if soft_cap is None:
            scores *= scale * LOG2_E
        else:  # tanh(x) is 1 - 2 / (exp(2 x) + 1)
            scores = (1 - 2 / (tl.exp2(scores * (2 * LOG2_E * scale / soft_cap)) + 1)) * (soft_cap * LOG2_E)
        # Every query sees all of a tile that lies between the diagonal and the window's edge, so it needs no mask.
        if CAUSAL:
            if offset + BLOCK_ENTRIES - 1 > first_position:
                scores = tl.where(key_position[None, :] <= position, scores, float("-inf"))
        elif offset + BLOCK_ENTRIES > stop:
            scores = tl.where(key_position[None, :] < stop, scores, float("-inf"))
        if WINDOW is not None:
            if offset <= last_position - WINDOW:
                scores = tl.where(key_position[None, :] > position - WINDOW, scores, float("-inf"))
        max_score, total, weighted = update_softmax(max_score, total, weighted, scores, values)
    state = ((tile if span_rows is None else query_row) * splits + split) * HEADS + head
    store_softmax(max_score, total, weighted, present, target, query_row * HEADS + head, states, state, HEAD_DIM, BLOCK)


def attend(
    queries: torch.Tensor, layer: AttentionHeads, device_batch: DeviceBatch, page_size: int, chip: Chip
) -> torch.Tensor:
    """Attend over what `heads.prepare_heads` has returned, and return [rows, heads, head_dim].

    An `AttentionLayer` reads its keys and values from the KV cache. For any other, they follow the query heads.
    """
    heads = len(layer.heads.heads)
    head_dim = layer.head_dim
    target = queries.new_empty(len(queries), heads, head_dim)
    kv_heads = len(layer.heads.kv_heads)
    group_size = layer.heads.heads_per_kv_head
    is_paged = isinstance(layer, AttentionLayer)

    def run_kernel(launch: AttentionLaunch) -> None:
        _attention_kernel[launch.grid](
            target=target,
            queries=queries,
            **launch.arguments,
            blocks=launch.blocks,
            positions=device_batch.positions,
            requests=device_batch.requests,
            starts=device_batch.starts,
            **cache_arguments(layer, device_batch, page_size),
            scale=float(layer.scale),
            soft_cap=float(layer.soft_cap) if layer.soft_cap else None,
            sinks=layer.sinks,
            QUERY_STRIDE=queries.shape[1] * head_dim,
            CAUSAL=layer.is_causal,
            WINDOW=layer.window,
            HEADS=heads,
            KV_HEADS=kv_heads,
            GROUP_SIZE=group_size,
            SKIPPED_HEADS=layer.heads.heads.start % group_size,
            HEAD_DIM=head_dim,
            BLOCK=block_size(head_dim),
            BLOCK_QUERIES=launch.tiling.queries,
            BLOCK_ENTRIES=launch.tiling.entries,
            num_warps=launch.tiling.warps,
            num_stages=launch.tiling.stages if is_paged else min(launch.tiling.stages, _UNCACHED_STAGES),
        )

    launch_attention(
        target,
        run_kernel,
        device_batch,
        chip,
        groups=kv_heads,
        group_size=min(group_size, heads),
        max_entries=min(layer.window or device_batch.max_length, device_batch.max_length),
        mixes_rows=True,
    )
    return target
