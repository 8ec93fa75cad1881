"""Compressed attention (DeepSeek-V4) over the paged KV cache. `workers.kernels.compressed` is its plain PyTorch form.

Every row sees entries of its own choice, which all its heads share, so the heads are the rows of the matrix products.
A row's sliding window and its compressed entries count as one list, in that order.
"""

import torch
import triton
import triton.language as tl

from workers.kernels.gpu import indexer
from workers.kernels.gpu.chip import Chip, block_size
from workers.kernels.gpu.compressor import compress, write_window
from workers.kernels.gpu.device_batch import DeviceBatch
from workers.kernels.gpu.hot_buffers import DeviceHotBuffers
from workers.kernels.gpu.pages import entry_pointers
from workers.kernels.gpu.rope import apply_rope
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
from workers.kernels.interface import CompressedLayer


@triton.jit(do_not_specialize=["blocks", "max_splits", "state_rows"])
def _compressed_attention_kernel(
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
    table_starts: tl.tensor,
    window_pages: tl.tensor,
    window_region: tl.tensor,
    pages: tl.tensor,  # of the compressed entries; None without a compressor
    region: tl.tensor,
    chosen: tl.tensor,  # [rows, TOP_K]: the indexer's choice, or with IS_LOCATED its addresses
    sinks: tl.tensor,
    IS_LOCATED: tl.constexpr,
    WINDOW: tl.constexpr,
    RATE: tl.constexpr,  # tokens per compressed entry
    TOP_K: tl.constexpr,
    HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
) -> None:
    """Attend for one block of one row's heads, over one split of its entries. An entry is both key and value.

    `AttentionLaunch` describes the arguments from `states` to `state_rows`.
    """
    ROW_BLOCKS: tl.constexpr = (HEADS + BLOCK_QUERIES - 1) // BLOCK_QUERIES
    tile, split, splits = find_work(live_tiles, blocks, max_splits, span_rows, state_rows)
    if tile >= tl.load(live_tiles):
        return
    block = tl.program_id(0) % blocks
    if block // ROW_BLOCKS >= tl.load(tiles + 2 * tile + 1):
        return
    row = (tl.load(tiles + 2 * tile) + block // ROW_BLOCKS).to(tl.int64)
    head = block % ROW_BLOCKS * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    columns = tl.arange(0, BLOCK)[None, :]
    query = row * HEADS + head
    present = head < HEADS
    query_block = tl.load(queries + query[:, None] * HEAD_DIM + columns, present[:, None] & (columns < HEAD_DIM), 0.0)

    position = tl.load(positions + row)
    table = tl.load(table_starts + row)
    window_count = tl.minimum(position + 1, WINDOW)
    count = window_count
    if chosen is not None:
        count += tl.minimum((position + 1) // RATE, TOP_K)
    elif pages is not None:
        count += (position + 1) // RATE
    first, stop = split_range(0, count, split, splits)
    max_score, total, weighted = init_softmax(sinks, head, present, split, BLOCK_QUERIES, BLOCK)
    for offset in range(first, stop, BLOCK_ENTRIES):
        index = offset + tl.arange(0, BLOCK_ENTRIES)
        window_position = position + 1 - window_count + index
        entry = entry_pointers(
            window_pages + table, window_position, index < window_count, queries, PAGE_SIZE, HEAD_DIM
        )
        entry += window_region
        if pages is not None:
            number = index - window_count
            is_compressed = (index >= window_count) & (index < stop)
            if IS_LOCATED:
                compressed = tl.load(chosen + row * TOP_K + number, is_compressed, 0).to(queries.dtype)
            else:
                if chosen is not None:
                    number = tl.load(chosen + row * TOP_K + number, is_compressed, 0)
                compressed = entry_pointers(pages + table, number, is_compressed, queries, PAGE_SIZE // RATE, HEAD_DIM)
                compressed += region
            entry = tl.multiple_of(tl.where(is_compressed, compressed, entry), 16)
        entries = tl.load(entry[:, None] + columns, (index < stop)[:, None] & (columns < HEAD_DIM), 0.0)
        scores = tl.dot(query_block, tl.trans(entries), input_precision="ieee") * (HEAD_DIM**-0.5 * LOG2_E)
        scores = tl.where((index < stop)[None, :], scores, float("-inf"))
        max_score, total, weighted = update_softmax(max_score, total, weighted, scores, entries)
    state = ((tile if span_rows is None else row) * splits + split) * HEADS + head
    store_softmax(max_score, total, weighted, present, target, query, states, state, HEAD_DIM, BLOCK)


def attend(
    queries: torch.Tensor,
    sources: torch.Tensor,
    layer: CompressedLayer,
    device_batch: DeviceBatch,
    page_size: int,
    chip: Chip,
    hot_buffers: DeviceHotBuffers | None,
) -> torch.Tensor:
    """Write the batch's entries to the KV cache and attend. `Kernels.attend_compressed` describes the inputs."""
    heads = len(layer.sinks)
    head_dim = layer.head_dim

    # Each consumer takes its columns from the front of `sources`. The indexer's head weights are what remains.
    write_window(sources, layer, device_batch, page_size)
    sources = sources[:, head_dim:]
    indexer_keys = layer.indexer.keys if layer.indexer else None
    for compressor in (layer.compressor, indexer_keys):
        if compressor:
            compress(sources, compressor, layer.cos_sin, device_batch, page_size)
            sources = sources[:, 2 * compressor.position_gates[0].numel() :]

    chosen = None
    if layer.indexer:
        index_queries = apply_rope(queries[:, heads * head_dim :], layer.indexer.heads, layer.cos_sin, device_batch)
        chosen = indexer.select_entries(
            queries=index_queries,
            head_weights=sources,
            layer=layer.indexer,
            device_batch=device_batch,
            page_size=page_size,
            chip=chip,
        )
        if layer.compressor and layer.compressor.entries.is_on_host:
            assert hot_buffers
            chosen = hot_buffers.locate(layer.compressor.entries, chosen, device_batch)

    epsilon = float(layer.entry_norm.epsilon)
    queries = apply_rope(queries[:, : heads * head_dim], heads, layer.cos_sin, device_batch, epsilon=epsilon)
    attended = _attend_over_entries(queries, chosen, layer, device_batch, page_size, chip)
    return apply_rope(attended, heads, layer.cos_sin, device_batch, inverse=True).flatten(1)


def _attend_over_entries(
    queries: torch.Tensor,
    chosen: torch.Tensor | None,
    layer: CompressedLayer,
    device_batch: DeviceBatch,
    page_size: int,
    chip: Chip,
) -> torch.Tensor:
    """Launch the attention kernel, from [rows, heads, head_dim] to [rows, heads * head_dim]."""
    target = torch.empty_like(queries)
    _, heads, head_dim = queries.shape
    region = layer.compressor.entries if layer.compressor else None
    rate = len(layer.compressor.position_gates) if layer.compressor else 0
    keep = 0 if chosen is None else chosen.shape[1]

    def run_kernel(launch: AttentionLaunch) -> None:
        _compressed_attention_kernel[launch.grid](
            target=target,
            queries=queries,
            **launch.arguments,
            blocks=launch.blocks,
            positions=device_batch.positions,
            table_starts=device_batch.table_starts,
            window_pages=device_batch.pages_of(layer.region),
            window_region=layer.region.start,
            pages=device_batch.pages_of(region) if region else None,
            region=region.start if region else 0,
            chosen=chosen,
            sinks=layer.sinks,
            IS_LOCATED=bool(region and region.is_on_host),
            WINDOW=layer.window,
            RATE=rate,
            TOP_K=keep,
            HEADS=heads,
            PAGE_SIZE=page_size,
            HEAD_DIM=head_dim,
            BLOCK=block_size(head_dim),
            BLOCK_QUERIES=launch.tiling.queries,
            BLOCK_ENTRIES=launch.tiling.entries,
            num_warps=launch.tiling.warps,
            num_stages=launch.tiling.stages,
        )

    max_entries = layer.window
    if keep:
        max_entries += keep
    elif rate:
        max_entries += device_batch.max_length // rate
    launch_attention(
        target, run_kernel, device_batch, chip, groups=1, group_size=heads, max_entries=max_entries, mixes_rows=False
    )
    return target.flatten(1)
