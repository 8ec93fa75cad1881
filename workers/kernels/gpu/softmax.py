"""The online softmax and the split-KV decode (as in FlashDecoding) that paged and compressed attention share.

A query's softmax state is its greatest score so far (`max_score`) and, relative to that score, the sum of its weights
(`total`) and the sum of its weighted values (`weighted`). Scores are scaled by log2(e), so that `exp2` can be used.

A decoding request has too few rows to fill a GPU, so its KV entries are split among several programs. Each program
stores its state, and `_merge_splits_kernel` combines them. The kernels work out the number of splits from the number of
requests, since a CUDA graph serves a few long requests as well as many short ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import e, log2

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import MIN_DOT_SIZE, Chip, block_size, cdiv, row_tiling
from workers.kernels.gpu.device_batch import TILE_ROWS, DeviceBatch
from workers.kernels.gpu.needs import MAX_SPLITS

LOG2_E = tl.constexpr(log2(e))
NO_SCORE = tl.constexpr(-1e30)
"""Stands for minus infinity. It is finite, so that a query which has seen nothing yet has weights of 0 and not NaN."""

MIN_SPLIT_ENTRIES = tl.constexpr(128)
"""The fewest KV entries in a split. It is a multiple of every `AttentionTiling.entries`."""


@dataclass(frozen=True)
class AttentionTiling:
    """An attention program's tile sizes. They fit the 99 KiB of shared memory of sm_89, or the 64 KiB of sm_75."""

    queries: int
    entries: int
    warps: int
    stages: int  # the loads depend on loaded addresses, so running one tile ahead takes three

    @classmethod
    def of(cls, chip: Chip, dtype: torch.dtype, head_dim: int, queries: int) -> "AttentionTiling":
        if not chip.uses_tensor_cores(dtype):
            entries = min(64, block_size(4096 // block_size(head_dim)))
            return cls(queries=MIN_DOT_SIZE, entries=entries, warps=8, stages=1)
        block = max(128, block_size(head_dim))
        queries = min(block_size(queries), 16384 // block)
        warps = 4 if queries * block <= 4096 else 8
        return cls(queries=queries, entries=8192 // block, warps=warps, stages=3)


@dataclass(frozen=True)
class AttentionLaunch:
    """The arguments of an attention kernel that differ between decode and prefill."""

    tiles: torch.Tensor  # `DeviceBatch.decode_tiles` or `DeviceBatch.prefill_tiles`
    live_tiles: torch.Tensor  # how many of them are not padding
    parts: int  # room for this many (tile, split) pairs
    blocks: int  # programs for one such pair: one for each block of its queries
    max_splits: int
    states: torch.Tensor | None  # [parts, heads, head_dim + 4]: weighted, max_score, total, and padding
    tiling: AttentionTiling

    @property
    def grid(self) -> tuple[int]:
        return (self.parts * self.blocks,)


def launch_attention(
    target: torch.Tensor,
    run_kernel: Callable[[AttentionLaunch], None],
    device_batch: DeviceBatch,
    chip: Chip,
    *,
    groups: int,
    group_size: int,
    max_entries: int,
    mixes_rows: bool,
) -> None:
    """Fill `target`, which is [rows, heads, head_dim], by calling `run_kernel` once for decode and once for prefill.

    The heads form `groups` of at most `group_size`. A group's heads read the same KV entries, at most `max_entries` for
    each row. Unless the kernel `mixes_rows`, a program's queries are the heads of a single row.
    """
    _, heads, head_dim = target.shape
    if count := len(device_batch.decode_tiles):
        tiling = AttentionTiling.of(chip, target.dtype, head_dim, queries=group_size)
        blocks = groups * cdiv(group_size, tiling.queries)
        max_splits = min(MAX_SPLITS, cdiv(max_entries, MIN_SPLIT_ENTRIES.value))
        parts = count * chip.splits(count * blocks, limit=max_splits)
        launch = AttentionLaunch(
            tiles=device_batch.decode_tiles,
            live_tiles=device_batch.live_decode_tiles,
            parts=parts,
            blocks=blocks,
            max_splits=max_splits,
            states=target.new_empty(parts, heads, head_dim + 4, dtype=torch.float32),
            tiling=tiling,
        )
        run_kernel(launch)
        _merge_splits(target, launch)
    if count := len(device_batch.prefill_tiles):
        rows = min(TILE_ROWS, len(target))
        if mixes_rows:
            tiling = AttentionTiling.of(chip, target.dtype, head_dim, queries=TILE_ROWS * group_size)
            blocks = groups * cdiv(rows * group_size, tiling.queries)
        else:
            tiling = AttentionTiling.of(chip, target.dtype, head_dim, queries=group_size)
            blocks = groups * rows * cdiv(group_size, tiling.queries)
        launch = AttentionLaunch(
            tiles=device_batch.prefill_tiles,
            live_tiles=device_batch.live_prefill_tiles,
            parts=count,
            blocks=blocks,
            max_splits=1,
            states=None,
            tiling=tiling,
        )
        run_kernel(launch)


@triton.jit
def _count_splits(parts: tl.tensor, live_tiles: tl.tensor, max_splits: tl.tensor) -> tl.tensor:
    """Share out the parts of a launch evenly among the tiles that are not padding."""
    return tl.minimum(parts // tl.maximum(tl.load(live_tiles), 1), max_splits)


@triton.jit
def find_work(live_tiles: tl.tensor, blocks: tl.tensor, max_splits: tl.tensor) -> tl.tensor:
    """Return this program's tile, its split, and the number of splits. A tile from `live_tiles` on does not exist."""
    part = tl.program_id(0) // blocks
    splits = _count_splits(tl.num_programs(0) // blocks, live_tiles, max_splits)
    return part // splits, part % splits, splits


@triton.jit
def split_range(first: tl.tensor, stop: tl.tensor, split: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """Return one split's part of the KV entries from `first` to `stop`. It may be empty."""
    granule = splits * MIN_SPLIT_ENTRIES
    size = (stop - first + granule - 1) // granule * MIN_SPLIT_ENTRIES
    first += split * size
    return first, tl.minimum(first + size, stop)


@triton.jit
def init_softmax(
    sinks: tl.tensor,
    head: tl.tensor,
    present: tl.tensor,
    split: tl.tensor,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the state before any entry. An attention sink is a score without a value, which the first split counts."""
    max_score = tl.full([BLOCK_QUERIES], NO_SCORE, tl.float32)
    total = tl.full([BLOCK_QUERIES], 0, tl.float32)
    if sinks is not None:
        if split == 0:
            max_score = tl.load(sinks + head, present, 0.0) * LOG2_E
            total = total + 1
    return max_score, total, tl.full([BLOCK_QUERIES, BLOCK], 0, tl.float32)


@triton.jit
def update_softmax(
    max_score: tl.tensor, total: tl.tensor, weighted: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tl.tensor:
    """Return the state after one more block of scores and values."""
    new_max = tl.maximum(max_score, tl.max(scores, 1))
    weights = tl.exp2(scores - new_max[:, None])
    rescale = tl.exp2(max_score - new_max)
    weighted = tl.dot(weights.to(values.dtype), values, weighted * rescale[:, None], input_precision="ieee")
    return new_max, total * rescale + tl.sum(weights, 1), weighted


@triton.jit
def store_softmax(
    max_score: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    present: tl.tensor,
    target: tl.tensor,
    query: tl.tensor,  # each query's index: row * heads + head
    states: tl.tensor,
    state: tl.tensor,  # each state's index: (tile * splits + split) * heads + head
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store the results at the indices `query` of `target`, or for split-KV the state in `states`."""
    columns = tl.arange(0, BLOCK)[None, :]
    if states is None:
        inside = present[:, None] & (columns < HEAD_DIM)
        tl.store(target + query[:, None] * HEAD_DIM + columns, weighted / total[:, None], inside)
    else:
        states += state * (HEAD_DIM + 4)
        tl.store(states[:, None] + columns, weighted, (present & (total != 0))[:, None] & (columns < HEAD_DIM))
        tl.store(states + HEAD_DIM, max_score, present)
        tl.store(states + HEAD_DIM + 1, total, present)


@triton.jit(do_not_specialize=["parts", "max_splits"])
def _merge_splits_kernel(
    target: tl.tensor,
    states: tl.tensor,
    tiles: tl.tensor,
    live_tiles: tl.tensor,
    parts: tl.tensor,
    max_splits: tl.tensor,
    HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Combine the softmax states of all splits into the result, for ROWS (decoding request, head) pairs."""
    state = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    split = tl.arange(0, SPLITS)[None, :]
    columns = tl.arange(0, BLOCK)[None, :]
    tile = state // HEADS
    present = tile < tl.load(live_tiles)
    splits = _count_splits(parts, live_tiles, max_splits)
    states += ((tile[:, None] * splits + split) * HEADS + state[:, None] % HEADS) * (HEAD_DIM + 4)  # [ROWS, SPLITS]
    max_score = tl.load(states + HEAD_DIM, present[:, None] & (split < splits), NO_SCORE)
    total = tl.load(states + HEAD_DIM + 1, present[:, None] & (split < splits), 0.0)
    weighted = tl.load(
        states[:, :, None] + columns[:, None], (total != 0)[:, :, None] & (columns < HEAD_DIM)[:, None], 0.0
    )
    rescale = tl.exp2(max_score - tl.max(max_score, 1)[:, None])
    result = tl.sum(weighted * rescale[:, :, None], 1) / tl.sum(total * rescale, 1)[:, None]
    query = tl.load(tiles + 2 * tile, present, 0).to(tl.int64) * HEADS + state % HEADS
    tl.store(target + query[:, None] * HEAD_DIM + columns, result, present[:, None] & (columns < HEAD_DIM))


def _merge_splits(target: torch.Tensor, launch: AttentionLaunch) -> None:
    _, heads, head_dim = target.shape
    tiling = row_tiling(head_dim, elements=4096 // MAX_SPLITS)
    grid = (cdiv(len(launch.tiles) * heads, tiling.rows),)
    _merge_splits_kernel[grid](
        target=target,
        states=launch.states,
        tiles=launch.tiles,
        live_tiles=launch.live_tiles,
        parts=launch.parts,
        max_splits=launch.max_splits,
        HEADS=heads,
        SPLITS=MAX_SPLITS,
        HEAD_DIM=head_dim,
        BLOCK=tiling.block,
        ROWS=tiling.rows,
        num_warps=8,
    )
