"""The indexer of compressed attention, which selects the top-k compressed entries that each row attends to."""

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import Chip, block_size, cdiv
from workers.kernels.gpu.device_batch import DeviceBatch
from workers.kernels.gpu.needs import MAX_INDEXER_FLOATS
from workers.kernels.gpu.pages import entry_pointers
from workers.kernels.gpu.ranking import write_top_k
from workers.kernels.interface import IndexerLayer

_BLOCK = 2048


@triton.jit(do_not_specialize=["first_row"])
def _indexer_scores_kernel(
    scores: tl.tensor,
    stride: tl.tensor,
    first_row: tl.tensor,
    live_rows: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    pages: tl.tensor,
    region: tl.tensor,
    queries: tl.tensor,
    head_weights: tl.tensor,
    weights_stride: tl.tensor,
    TOP_K: tl.constexpr,
    RATE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
) -> None:
    """Score one row's compressed entries, unless it has so few that all are kept.

    The heads are the columns of the matrix product. A row's programs take its blocks of entries in turn.
    """
    row = (first_row + tl.program_id(0)).to(tl.int64)
    count = (tl.load(positions + row) + 1) // RATE
    if (row >= tl.load(live_rows)) | (count <= TOP_K):
        return
    head = tl.arange(0, HEADS_BLOCK)
    columns = tl.arange(0, BLOCK)[None, :]
    queries += (row * HEADS + head[:, None]) * HEAD_DIM + columns
    query_block = tl.trans(tl.load(queries, (head[:, None] < HEADS) & (columns < HEAD_DIM), 0.0))
    weights = tl.load(head_weights + row * weights_stride + head, head < HEADS, 0.0).to(tl.float32)[None, :]
    pages += tl.load(table_starts + row)
    scores += tl.program_id(0) * stride
    for start in range(tl.program_id(1) * BLOCK_ENTRIES, count, tl.num_programs(1) * BLOCK_ENTRIES):
        number = start + tl.arange(0, BLOCK_ENTRIES)
        entry = entry_pointers(pages, number, number < count, queries, PAGE_SIZE // RATE, HEAD_DIM) + region
        keys = tl.load(entry[:, None] + columns, (number < count)[:, None] & (columns < HEAD_DIM), 0.0)
        matches = tl.maximum(tl.dot(keys, query_block, input_precision="ieee"), 0.0)
        tl.store(scores + number, tl.sum(matches * weights, 1), number < count)


@triton.jit(do_not_specialize=["first_row"])
def _indexer_top_k_kernel(
    scores: tl.tensor,
    stride: tl.tensor,
    first_row: tl.tensor,
    live_rows: tl.tensor,
    positions: tl.tensor,
    chosen: tl.tensor,
    TOP_K: tl.constexpr,
    RATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the numbers of one row's TOP_K best entries to `chosen`, in ascending order. Ties go to the newer."""
    row = (first_row + tl.program_id(0)).to(tl.int64)
    count = (tl.load(positions + row) + 1) // RATE
    if row >= tl.load(live_rows):
        return
    write_top_k(scores + tl.program_id(0) * stride, count, TOP_K, chosen + row * TOP_K, BLOCK)


def select_entries(
    queries: torch.Tensor,
    head_weights: torch.Tensor,
    layer: IndexerLayer,
    device_batch: DeviceBatch,
    page_size: int,
    chip: Chip,
) -> torch.Tensor:
    """Return [rows, keep]: the numbers of each row's best entries. A row with no more than `top_k` gets them all."""
    rows, heads, head_dim = queries.shape
    rate = len(layer.keys.position_gates)
    region = layer.keys.entries
    stride = cdiv(device_batch.max_length, rate * _BLOCK) * _BLOCK
    rows_at_once = min(rows, max(1, MAX_INDEXER_FLOATS // stride))
    scores = queries.new_empty(rows_at_once, stride, dtype=torch.float32)
    chosen = queries.new_empty(rows, layer.top_k, dtype=torch.int32)
    block_entries = 64 if chip.uses_tensor_cores(queries.dtype) else min(64, block_size(2048 // block_size(head_dim)))
    for first_row in range(0, rows, rows_at_once):
        count = min(rows_at_once, rows - first_row)
        splits = chip.splits(count, limit=cdiv(device_batch.max_length, rate * block_entries))
        _indexer_scores_kernel[count, splits](
            scores=scores,
            stride=stride,
            first_row=first_row,
            live_rows=device_batch.live_rows,
            positions=device_batch.positions,
            table_starts=device_batch.table_starts,
            pages=device_batch.pages_of(region),
            region=region.start,
            queries=queries,
            head_weights=head_weights,
            weights_stride=head_weights.stride(0),
            TOP_K=layer.top_k,
            RATE=rate,
            PAGE_SIZE=page_size,
            HEADS=heads,
            HEADS_BLOCK=block_size(heads),
            HEAD_DIM=head_dim,
            BLOCK=block_size(head_dim),
            BLOCK_ENTRIES=block_entries,
        )
        _indexer_top_k_kernel[(count,)](
            scores=scores,
            stride=stride,
            first_row=first_row,
            live_rows=device_batch.live_rows,
            positions=device_batch.positions,
            chosen=chosen,
            TOP_K=layer.top_k,
            RATE=rate,
            BLOCK=_BLOCK,
            num_warps=8,
        )
    return chosen
