"""The online softmax and the split-KV decode (as in FlashDecoding) that paged and compressed attention share.

A query's softmax state is its greatest score so far (`max_score`) and, relative to that score, the sum of its weights
(`total`) and the sum of its weighted values (`weighted`). Scores are scaled by log2(e), so that `exp2` can be used.

A decoding request has too few rows to fill a GPU, so its KV entries are split among several programs. Each program
stores its state, and `_merge_splits_kernel` combines them. The kernels work out the number of splits from the number of
requests, since a CUDA graph serves a few long requests as well as many short ones.

A request with a draft has a span of several rows. It is split in the same way, and each split stores a state for each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import e, log2

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import MIN_DOT_SIZE, Chip, block_size, cdiv, row_tiling
from workers.kernels.gpu.device_batch import TILE_ROWS, DeviceBatch
from workers.kernels.gpu.needs import MAX_SPLIT_STATE_FLOATS, MAX_SPLITS

LOG2_E = tl.constexpr(log2(e))
NO_SCORE = tl.constexpr(-1e30)
"""Stands for minus infinity. It is finite, so that a query which has seen nothing yet has weights of 0 and not NaN."""

MIN_SPLIT_ENTRIES = tl.constexpr(128)
"""The fewest KV entries in a split. It is a multiple of every `AttentionTiling.entries`."""

_MAX_SPAN_QUERIES = 64
"""The most queries of a program that decodes spans. A request without a draft is padded to as many."""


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
    tiling: AttentionTiling
    states: torch.Tensor | None = None  # [state_rows, heads, head_dim + 4]: weighted, max_score, total, and padding
    span_rows: torch.Tensor | None = None  # if decode tiles may have several rows, how many they have in all

    @property
    def arguments(self) -> dict[str, torch.Tensor | int | None]:
        """What both an attention kernel and the merging of its splits take."""
        return {
            "states": self.states,
            "tiles": self.tiles,
            "live_tiles": self.live_tiles,
            "max_splits": self.max_splits,
            "span_rows": self.span_rows,
            "state_rows": 0 if self.states is None else len(self.states),
        }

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
    rows, heads, head_dim = target.shape

    def tile_up(tile_rows: int, queries: int) -> tuple[AttentionTiling, int]:
        """Return the tiling and the blocks of a tile. A program that mixes rows takes up to `queries`."""
        tiling = AttentionTiling.of(chip, target.dtype, head_dim, queries=queries if mixes_rows else group_size)
        if mixes_rows:
            return tiling, groups * cdiv(tile_rows * group_size, tiling.queries)
        return tiling, groups * tile_rows * cdiv(group_size, tiling.queries)

    if count := len(device_batch.decode_tiles):
        span = device_batch.decode_span
        tiling, blocks = tile_up(span, queries=max(group_size, min(span * group_size, _MAX_SPAN_QUERIES)))
        max_splits = min(MAX_SPLITS, cdiv(max_entries, MIN_SPLIT_ENTRIES.value))
        parts = count * chip.splits(count * blocks, limit=max_splits)
        state_rows = parts
        if span > 1:
            room = MAX_SPLIT_STATE_FLOATS // (heads * (head_dim + 4))
            state_rows = max(rows, min(rows * max_splits, parts * span, room))
        launch = AttentionLaunch(
            tiles=device_batch.decode_tiles,
            live_tiles=device_batch.live_decode_tiles,
            parts=parts,
            blocks=blocks,
            max_splits=max_splits,
            tiling=tiling,
            states=target.new_empty(state_rows, heads, head_dim + 4, dtype=torch.float32),
            span_rows=device_batch.live_rows if span > 1 else None,
        )
        run_kernel(launch)
        _merge_splits(target, launch)
    if count := len(device_batch.prefill_tiles):
        tiling, blocks = tile_up(min(TILE_ROWS, rows), queries=TILE_ROWS * group_size)
        launch = AttentionLaunch(
            tiles=device_batch.prefill_tiles,
            live_tiles=device_batch.live_prefill_tiles,
            parts=count,
            blocks=blocks,
            max_splits=1,
            tiling=tiling,
        )
        run_kernel(launch)


@triton.jit
def _count_splits(
    parts: tl.tensor, live_tiles: tl.tensor, max_splits: tl.tensor, span_rows: tl.tensor, state_rows: tl.tensor
) -> tl.tensor:
    """Share out the parts of a launch evenly among the tiles that are not padding, as far as their states have room."""
    if span_rows is not None:
        max_splits = tl.minimum(max_splits, state_rows // tl.maximum(tl.load(span_rows), 1))
    return tl.minimum(parts // tl.maximum(tl.load(live_tiles), 1), max_splits)


@triton.jit
def find_work(
    live_tiles: tl.tensor, blocks: tl.tensor, max_splits: tl.tensor, span_rows: tl.tensor, state_rows: tl.tensor
) -> tl.tensor:
    """Return this program's tile, its split, and the number of splits. A tile from `live_tiles` on does not exist."""
    part = tl.program_id(0) // blocks
    splits = _count_splits(tl.num_programs(0) // blocks, live_tiles, max_splits, span_rows, state_rows)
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
    state: tl.tensor,  # each state's index: (tile * splits + split) * heads + head; with spans, the row for the tile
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


@triton.jit(do_not_specialize=["parts", "max_splits", "state_rows"])
def _merge_splits_kernel(
    target: tl.tensor,
    states: tl.tensor,
    tiles: tl.tensor,
    live_tiles: tl.tensor,
    parts: tl.tensor,
    max_splits: tl.tensor,
    span_rows: tl.tensor,
    state_rows: tl.tensor,
    HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Combine the softmax states of all splits into the result, for ROWS (decoded row, head) pairs."""
    state = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    split = tl.arange(0, SPLITS)[None, :]
    columns = tl.arange(0, BLOCK)[None, :]
    decoded = state // HEADS  # among the decoded rows, which are all of the batch's if there are spans
    present = decoded < tl.load(live_tiles if span_rows is None else span_rows)
    splits = _count_splits(parts, live_tiles, max_splits, span_rows, state_rows)
    states += ((decoded[:, None] * splits + split) * HEADS + state[:, None] % HEADS) * (HEAD_DIM + 4)  # [ROWS, SPLITS]
    max_score = tl.load(states + HEAD_DIM, present[:, None] & (split < splits), NO_SCORE)
    total = tl.load(states + HEAD_DIM + 1, present[:, None] & (split < splits), 0.0)
    weighted = tl.load(
        states[:, :, None] + columns[:, None], (total != 0)[:, :, None] & (columns < HEAD_DIM)[:, None], 0.0
    )
    rescale = tl.exp2(max_score - tl.max(max_score, 1)[:, None])
    result = tl.sum(weighted * rescale[:, :, None], 1) / tl.sum(total * rescale, 1)[:, None]
    row = tl.load(tiles + 2 * decoded, present, 0) if span_rows is None else decoded
    query = row.to(tl.int64) * HEADS + state % HEADS
    tl.store(target + query[:, None] * HEAD_DIM + columns, result, present[:, None] & (columns < HEAD_DIM))


def _merge_splits(target: torch.Tensor, launch: AttentionLaunch) -> None:
    _, heads, head_dim = target.shape
    tiling = row_tiling(head_dim, elements=4096 // MAX_SPLITS)
    decoded = len(launch.tiles if launch.span_rows is None else target)
    grid = (cdiv(decoded * heads, tiling.rows),)
    _merge_splits_kernel[grid](
        target=target,
        **launch.arguments,
        parts=launch.parts,
        HEADS=heads,
        SPLITS=MAX_SPLITS,
        HEAD_DIM=head_dim,
        BLOCK=tiling.block,
        ROWS=tiling.rows,
        num_warps=8,
    )
