"""The running softmax of both kinds of attention.

A query's state is the greatest score so far (`top`), and relative to it the sum of the weights (`total`) and of the
weighted values. Scores are in units of log 2. A decoding request's entries are split among several programs, since it
has too few rows to fill a chip; each leaves its state, and `_merge` joins them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import e, log2

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import LEAST_SIDE, Chip, block_for, cdiv, row_blocks
from workers.kernels.gpu.device_batch import TILE_ROWS, DeviceBatch
from workers.kernels.gpu.needs import MOST_SPLITS

LOG2_E = tl.constexpr(log2(e))
NO_SCORE = tl.constexpr(-1e30)
"""Finite, so that a query which has seen nothing yet has weights of 0 and not NaN."""

LEAST_SPLIT = tl.constexpr(128)
"""Entries. A multiple of every `Tiling.entries`."""


@dataclass(frozen=True)
class Tiling:
    """The sides of a program's products. They fit the 99 KiB of shared memory of sm_89, or the 64 KiB of sm_75."""

    queries: int
    entries: int
    warps: int
    stages: int  # the loads depend on loaded addresses, so running one tile ahead takes three

    @classmethod
    def of(cls, chip: Chip, dtype: torch.dtype, width: int, queries: int) -> "Tiling":
        if not chip.multiplies(dtype):
            return cls(LEAST_SIDE, min(64, block_for(4096 // block_for(width))), 8, 1)
        block = max(128, block_for(width))
        queries = min(block_for(queries), 16384 // block)
        return cls(queries, 8192 // block, 4 if queries * block <= 4096 else 8, 3)


@dataclass(frozen=True)
class Launch:
    tiles: torch.Tensor  # see `DeviceBatch`
    blocks: int  # programs for the queries of one tile
    splits: int
    states: torch.Tensor | None  # [tiles, heads, splits, width + 4]: the weighted values, top, total, and padding
    tiling: Tiling


def fill(
    target: torch.Tensor,
    launch: Callable[[Launch], None],
    step: DeviceBatch,
    chip: Chip,
    *,
    groups: int,
    group: int,
    reach: int,
    mixes_rows: bool,
) -> None:
    """Have `launch` attend for the decoding requests and for the others. `target` is [rows, heads, width].

    The heads form `groups` of at most `group`. A group's heads read the same entries, at most `reach` for each row.
    Unless the kernel `mixes_rows`, a program's queries are the heads of a single row.
    """
    _, heads, width = target.shape
    if count := len(step.singles):
        tiling = Tiling.of(chip, target.dtype, width, group)
        blocks = cdiv(group, tiling.queries)
        splits = chip.splits(count * groups * blocks, min(MOST_SPLITS, cdiv(reach, LEAST_SPLIT.value)))
        states = target.new_empty(count, heads, splits, width + 4, dtype=torch.float32)
        launch(Launch(step.singles, blocks, splits, states, tiling))
        sizes = row_blocks(width, elements=4096 // MOST_SPLITS) | {"num_warps": 8}
        programs = cdiv(count * heads, sizes["ROWS"])
        _merge[(programs,)](target, states, step.singles, count, splits, heads, MOST_SPLITS, **sizes)
    if len(step.tiles):
        rows = min(TILE_ROWS, len(target))
        tiling = Tiling.of(chip, target.dtype, width, TILE_ROWS * group if mixes_rows else group)
        blocks = cdiv(rows * group, tiling.queries) if mixes_rows else rows * cdiv(group, tiling.queries)
        launch(Launch(step.tiles, blocks, 1, None, tiling))


@triton.jit
def own_split(first: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """This program's part of the entries from `first` to `stop`. It may be empty."""
    size = (stop - first + tl.num_programs(2) * LEAST_SPLIT - 1) // (tl.num_programs(2) * LEAST_SPLIT) * LEAST_SPLIT
    first += tl.program_id(2) * size
    return first, tl.minimum(first + size, stop)


@triton.jit
def begin(
    sinks: tl.tensor, head: tl.tensor, present: tl.tensor, QUERIES: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The state before any entry. A sink is a score without a value, which the first split counts."""
    top, total = tl.full([QUERIES], NO_SCORE, tl.float32), tl.full([QUERIES], 0, tl.float32)
    if sinks is not None:
        if tl.program_id(2) == 0:
            top, total = tl.load(sinks + head, present, 0.0) * LOG2_E, total + 1
    return top, total, tl.full([QUERIES, BLOCK], 0, tl.float32)


@triton.jit
def absorb(top: tl.tensor, total: tl.tensor, weighted: tl.tensor, scores: tl.tensor, values: tl.tensor) -> tl.tensor:
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    weighted = tl.dot(weights.to(values.dtype), values, weighted * fade[:, None], input_precision="ieee")
    return new_top, total * fade + tl.sum(weights, 1), weighted


@triton.jit
def finish(
    top: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    present: tl.tensor,
    target: tl.tensor,
    query: tl.tensor,
    states: tl.tensor,
    state: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store the results under their numbers in `target`; or, if there are `states`, the states."""
    columns = tl.arange(0, BLOCK)[None, :]
    if states is None:
        inside = present[:, None] & (columns < WIDTH)
        tl.store(target + query[:, None] * WIDTH + columns, weighted / total[:, None], inside)
    else:
        states += (state * tl.num_programs(2) + tl.program_id(2)) * (WIDTH + 4)
        tl.store(states[:, None] + columns, weighted, (present & (total != 0))[:, None] & (columns < WIDTH))
        tl.store(states + WIDTH, top, present)
        tl.store(states + WIDTH + 1, total, present)


@triton.jit(do_not_specialize=["count", "splits"])
def _merge(
    target: tl.tensor,
    states: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    state = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    split, columns = tl.arange(0, SPLITS)[None, :], tl.arange(0, BLOCK)[None, :]
    tile = state // HEADS
    present = tl.load(tiles + 2 * tile + 1, tile < count, 0) > 0
    states += (state[:, None] * splits + split) * (WIDTH + 4)  # [ROWS, SPLITS]
    top = tl.load(states + WIDTH, present[:, None] & (split < splits), NO_SCORE)
    total = tl.load(states + WIDTH + 1, present[:, None] & (split < splits), 0.0)
    weighted = tl.load(
        states[:, :, None] + columns[:, None], (total != 0)[:, :, None] & (columns < WIDTH)[:, None], 0.0
    )
    fade = tl.exp2(top - tl.max(top, 1)[:, None])
    result = tl.sum(weighted * fade[:, :, None], 1) / tl.sum(total * fade, 1)[:, None]
    query = tl.load(tiles + 2 * tile, present, 0).to(tl.int64) * HEADS + state % HEADS
    tl.store(target + query[:, None] * WIDTH + columns, result, present[:, None] & (columns < WIDTH))
