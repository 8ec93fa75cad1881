"""The batched LoRA kernels. Shrink multiplies each row by its adapter's A, and expand adds that times B to the result.

Two launches serve all the adapters of a step and all the fused parts of a matrix. A program takes tiles of rows that
share an adapter, and finds that adapter's factors and rank in the matrix's `DeviceUpdates`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import Chip, cdiv
from workers.kernels.gpu.device_batch import ADAPTER_TILE_ROWS, AdapterTiles
from workers.kernels.gpu.needs import LORA_RANK_BLOCK, MAX_LORA_SPLIT_ROWS

_BLOCK_OUTPUTS = 128
_MAX_SPLITS = 8
_MIN_SPLIT_INPUTS = 512
_PARALLEL_ADAPTERS = 8
"""A launch has programs for the tiles of so many adapters. With more, some programs take several tiles in turn."""


class UpdateEntry(NamedTuple):
    """One adapter's update to one part of a matrix, as the kernels read it. All zeros stand for no update."""

    rank: int
    a: int  # the address of [rank, inputs], a multiple of 16
    b: int  # that of [rank, outputs]. It is transposed, so that loads are wide whatever the rank.
    first_output: int
    outputs: int


_ENTRY_WORDS = tl.constexpr(len(UpdateEntry._fields))


@dataclass(frozen=True)
class DeviceUpdates:
    """All adapters' updates to one matrix."""

    entries: torch.Tensor  # [slots, parts, `UpdateEntry`] of int64. An adapter in a later slot has no update.
    max_rank: int
    max_outputs: int
    alignment: int  # divides every `first_output` and `outputs`


@triton.jit
def _find_update(
    tiles: tl.tensor,
    tile: tl.tensor,
    entries: tl.tensor,
    slots: tl.tensor,
    parts: tl.tensor,
    part: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
) -> tl.tensor:
    """Return a tile's rows as a column, which of them exist, and the `UpdateEntry` of its adapter with its rank."""
    index = tl.arange(0, BLOCK_ROWS)[:, None]
    rows = tl.load(tiles + 3 * tile).to(tl.int64) + index
    present = index < tl.load(tiles + 3 * tile + 1)
    slot = tl.load(tiles + 3 * tile + 2)
    entry = entries + (slot * parts + part) * _ENTRY_WORDS
    return rows, present, entry, tl.load(entry, slot < slots, 0).to(tl.int32)


@triton.jit(do_not_specialize=["count", "slots", "parts", "rank_blocks"])
def _lora_shrink_kernel(
    low_rank: tl.tensor,  # [splits, count, parts, rank_blocks, BLOCK_RANKS]
    source: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    live_tiles: tl.tensor,
    entries: tl.tensor,
    slots: tl.tensor,
    parts: tl.tensor,
    rank_blocks: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    """Multiply by one block of ranks, over one split of the inputs. The grid is (tiles, parts * blocks, splits)."""
    part = tl.program_id(1) // rank_blocks
    first_rank = tl.program_id(1) % rank_blocks * BLOCK_RANKS
    split = tl.program_id(2)
    ranks = tl.arange(0, BLOCK_RANKS)
    for tile in range(tl.program_id(0), tl.load(live_tiles), tl.num_programs(0)):
        rows, present, entry, rank = _find_update(tiles, tile, entries, slots, parts, part, BLOCK_ROWS)
        if first_rank < rank:
            a = tl.multiple_of(tl.load(entry + 1).to(source.dtype), 16) + (first_rank + ranks)[:, None] * INPUTS
            result = tl.full([BLOCK_ROWS, BLOCK_RANKS], 0, tl.float32)
            for block in range(split, (INPUTS + BLOCK_INPUTS - 1) // BLOCK_INPUTS, tl.num_programs(2)):
                columns = block * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)[None, :]
                values = tl.load(source + rows * INPUTS + columns, present & (columns < INPUTS), 0.0)
                weights = tl.load(a + columns, (first_rank + ranks < rank)[:, None] & (columns < INPUTS), 0.0)
                result = tl.dot(values, tl.trans(weights), result, input_precision="ieee")
            place = (split * count + rows) * parts * rank_blocks + tl.program_id(1)
            tl.store(low_rank + place * BLOCK_RANKS + ranks[None, :], result, present)


@triton.jit(do_not_specialize=["count", "splits", "slots", "parts", "rank_blocks"])
def _lora_expand_kernel(
    target: tl.tensor,
    low_rank: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    tiles: tl.tensor,
    live_tiles: tl.tensor,
    entries: tl.tensor,
    slots: tl.tensor,
    parts: tl.tensor,
    rank_blocks: tl.tensor,
    TARGET_STRIDE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    """Add the update to one block of a part's outputs. The grid is (tiles, parts, blocks)."""
    part = tl.program_id(1)
    columns = tl.program_id(2) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    ranks = tl.arange(0, BLOCK_RANKS)
    for tile in range(tl.program_id(0), tl.load(live_tiles), tl.num_programs(0)):
        rows, present, entry, rank = _find_update(tiles, tile, entries, slots, parts, part, BLOCK_ROWS)
        outputs = tl.multiple_of(tl.load(entry + 4, rank > 0, 0), ALIGNMENT)
        if tl.program_id(2) * BLOCK_OUTPUTS < outputs:
            b = tl.multiple_of(tl.load(entry + 2).to(target.dtype), 16)
            update = tl.full([BLOCK_ROWS, BLOCK_OUTPUTS], 0, tl.float32)
            for block in range((rank + BLOCK_RANKS - 1) // BLOCK_RANKS):
                values = tl.full([BLOCK_ROWS, BLOCK_RANKS], 0, tl.float32)
                for split in tl.static_range(MAX_SPLITS):  # in a fixed order, so the same step gives the same bits
                    split_rows = split * count + rows
                    sums = low_rank + ((split_rows * parts + part) * rank_blocks + block) * BLOCK_RANKS
                    values += tl.load(sums + ranks[None, :], present & (split_rows < splits * count), 0.0)
                b_rows = (block * BLOCK_RANKS + ranks)[:, None]
                weights = tl.load(b + b_rows * outputs + columns, (b_rows < rank) & (columns < outputs), 0.0)
                update = tl.dot(values.to(weights.dtype), weights, update, input_precision="ieee")
            results = target + rows * TARGET_STRIDE + tl.multiple_of(tl.load(entry + 3), ALIGNMENT) + columns
            inside = present & (columns < outputs)
            tl.store(results, tl.load(results, inside, 0.0).to(tl.float32) + update, inside)


def add_updates(
    result: torch.Tensor, rows: torch.Tensor, updates: DeviceUpdates, adapter_tiles: AdapterTiles, chip: Chip
) -> None:
    """Add each row's update to `result`, which is the contiguous product of `rows` and the base matrix.

    With few rows, the inputs are split among programs (split-K), since a low rank alone would leave the GPU idle.
    """
    count, inputs = rows.shape
    slots, parts, _ = updates.entries.shape
    rank_blocks = cdiv(updates.max_rank, LORA_RANK_BLOCK)
    splits = max(1, min(_MAX_SPLITS, inputs // _MIN_SPLIT_INPUTS, MAX_LORA_SPLIT_ROWS // count))
    programs = min(len(adapter_tiles.tiles), count // ADAPTER_TILE_ROWS + _PARALLEL_ADAPTERS)
    shared = {
        "low_rank": rows.new_empty(splits, count, parts, rank_blocks, LORA_RANK_BLOCK, dtype=torch.float32),
        "count": count,
        "tiles": adapter_tiles.tiles,
        "live_tiles": adapter_tiles.live,
        "entries": updates.entries,
        "slots": slots,
        "parts": parts,
        "rank_blocks": rank_blocks,
        "BLOCK_ROWS": ADAPTER_TILE_ROWS,
        "BLOCK_RANKS": LORA_RANK_BLOCK,
    }
    _lora_shrink_kernel[programs, parts * rank_blocks, splits](
        **shared,
        source=rows.contiguous(),
        INPUTS=inputs,
        BLOCK_INPUTS=128 if chip.uses_tensor_cores(rows.dtype) else 32,
    )
    _lora_expand_kernel[programs, parts, cdiv(updates.max_outputs, _BLOCK_OUTPUTS)](
        **shared,
        target=result,
        splits=splits,
        TARGET_STRIDE=result.shape[1],
        ALIGNMENT=updates.alignment,
        MAX_SPLITS=_MAX_SPLITS,
        BLOCK_OUTPUTS=_BLOCK_OUTPUTS,
        num_stages=1,
    )
