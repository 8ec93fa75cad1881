"""The indexer of compressed attention: which entries each row sees."""

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import Chip, block_for, cdiv
from workers.kernels.gpu.device_batch import DeviceBatch
from workers.kernels.gpu.needs import INDEXER_FLOATS
from workers.kernels.gpu.pages import entry_at
from workers.kernels.gpu.ranking import bound_of_greatest, ordinals
from workers.kernels.interface import IndexerLayer

_BLOCK = 2048


@triton.jit(do_not_specialize=["first_row"])
def _score(
    scores: tl.tensor,
    stride: tl.tensor,
    first_row: tl.tensor,
    live: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    pages: tl.tensor,
    region: tl.tensor,
    queries: tl.tensor,
    head_weights: tl.tensor,
    weights_stride: tl.tensor,
    KEEP: tl.constexpr,
    RATE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    """The heads are the columns of the product. A row's programs take its tiles of entries in turn."""
    row = (first_row + tl.program_id(0)).to(tl.int64)
    count = (tl.load(positions + row) + 1) // RATE
    if (row >= tl.load(live)) | (count <= KEEP):
        return
    head, columns = tl.arange(0, HEADS_BLOCK), tl.arange(0, BLOCK)[None, :]
    queries += (row * HEADS + head[:, None]) * WIDTH + columns
    own = tl.trans(tl.load(queries, (head[:, None] < HEADS) & (columns < WIDTH), 0.0))
    weights = tl.load(head_weights + row * weights_stride + head, head < HEADS, 0.0).to(tl.float32)[None, :]
    pages += tl.load(tables + row)
    scores += tl.program_id(0) * stride
    for start in range(tl.program_id(1) * ENTRIES, count, tl.num_programs(1) * ENTRIES):
        number = start + tl.arange(0, ENTRIES)
        entry = entry_at(pages, number, number < count, queries, PAGE_SIZE // RATE, WIDTH) + region
        keys = tl.load(entry[:, None] + columns, (number < count)[:, None] & (columns < WIDTH), 0.0)
        matches = tl.maximum(tl.dot(keys, own, input_precision="ieee"), 0.0)
        tl.store(scores + number, tl.sum(matches * weights, 1), number < count)


@triton.jit(do_not_specialize=["first_row"])
def _select(
    scores: tl.tensor,
    stride: tl.tensor,
    first_row: tl.tensor,
    live: tl.tensor,
    positions: tl.tensor,
    chosen: tl.tensor,
    KEEP: tl.constexpr,
    RATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = (first_row + tl.program_id(0)).to(tl.int64)
    count = (tl.load(positions + row) + 1) // RATE
    if row >= tl.load(live):
        return
    scores += tl.program_id(0) * stride
    bound, reached = bound_of_greatest(scores, count, KEEP, BLOCK)
    surplus, taken = reached - KEEP, tl.full([], 0, tl.int32)  # of the entries that tie at the bound, the oldest go
    for start in range(0, count, BLOCK):
        number = start + tl.arange(0, BLOCK)
        ordinal = ordinals(tl.load(scores + number, number < count, 0.0))
        ties = (ordinal == bound).to(tl.int32)
        kept = (number < count) & ((ordinal > bound) | ((ties > 0) & (tl.cumsum(ties, 0) > surplus)))
        tl.store(chosen + row * KEEP + taken + tl.cumsum(kept.to(tl.int32), 0) - 1, number, kept)
        surplus -= tl.sum(ties, 0)
        taken += tl.sum(kept.to(tl.int32), 0)


def choose(
    queries: torch.Tensor,
    head_weights: torch.Tensor,
    layer: IndexerLayer,
    step: DeviceBatch,
    page_size: int,
    chip: Chip,
) -> torch.Tensor:
    """[rows, keep]: the numbers of the best entries, or of all that a row has, which then need no scores."""
    (rows, heads, width), rate, region = queries.shape, len(layer.keys.position_gates), layer.keys.entries
    stride = cdiv(step.longest, rate * _BLOCK) * _BLOCK
    scores = queries.new_empty(min(rows, max(1, INDEXER_FLOATS // stride)), stride, dtype=torch.float32)
    chosen = queries.new_empty(rows, layer.keep, dtype=torch.int32)
    entries = 64 if chip.multiplies(queries.dtype) else min(64, block_for(2048 // block_for(width)))
    for first in range(0, rows, len(scores)):
        count, common = min(len(scores), rows - first), (scores, stride, first, step.live, step.positions)
        _score[count, chip.splits(count, cdiv(step.longest, rate * entries))](
            *(*common, step.tables, step.pages[region.pool], region.start),
            *(queries, head_weights, head_weights.stride(0), layer.keep, rate, page_size),
            *(heads, block_for(heads), width, block_for(width), entries),
        )
        _select[(count,)](*common, chosen, layer.keep, rate, _BLOCK, num_warps=8)
    return chosen
