"""Attention over pages in place, for prefill and for decode.

The rows of a program's products are (token, query head) pairs that read one KV head, so an entry is loaded once for all
the heads of its group.
"""

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import Chip, block_for
from workers.kernels.gpu.device_batch import DeviceBatch
from workers.kernels.gpu.pages import entry_at
from workers.kernels.gpu.softmax import LOG2_E, Launch, absorb, begin, fill, finish, own_split
from workers.kernels.interface import AttentionLayer


@triton.jit(do_not_specialize=["blocks"])
def _attend(
    target: tl.tensor,
    states: tl.tensor,
    queries: tl.tensor,
    tiles: tl.tensor,
    blocks: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    pages: tl.tensor,
    region: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    sinks: tl.tensor,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ELSEWHERE: tl.constexpr,  # heads of the first group that an earlier rank has
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    tile, kv_head = tl.program_id(0) // blocks, tl.program_id(1)
    first_head = tl.maximum(kv_head * GROUP - ELSEWHERE, 0)
    group = tl.minimum((kv_head + 1) * GROUP - ELSEWHERE, HEADS) - first_head
    first_pair, pairs = tl.program_id(0) % blocks * QUERIES, tl.load(tiles + 2 * tile + 1) * group
    if first_pair >= pairs:
        return
    row = tl.load(tiles + 2 * tile)
    pair, columns = first_pair + tl.arange(0, QUERIES), tl.arange(0, BLOCK)[None, :]
    head, present = first_head + pair % group, pair < pairs
    query = (row + pair // group).to(tl.int64) * HEADS + head
    own = tl.load(queries + query[:, None] * WIDTH + columns, present[:, None] & (columns < WIDTH), 0.0)

    start = tl.load(positions + row)
    position = (start + pair // group)[:, None]
    first = tl.full([], 0, tl.int32)
    if WINDOW is not None:
        first = tl.maximum(start + first_pair // group - WINDOW + 1, 0)
    first, stop = own_split(first, start + (tl.minimum(first_pair + QUERIES, pairs) - 1) // group + 1)
    pages += tl.load(tables + row)
    top, total, weighted = begin(sinks, head, present, QUERIES, BLOCK)
    for offset in range(first, stop, ENTRIES):
        seen = offset + tl.arange(0, ENTRIES)
        entry = entry_at(pages, seen, seen < stop, queries, PAGE_SIZE, 2 * KV_HEADS * WIDTH) + region + kv_head * WIDTH
        inside = (seen < stop)[:, None] & (columns < WIDTH)
        keys = tl.load(entry[:, None] + columns, inside, 0.0)
        values = tl.load(entry[:, None] + KV_HEADS * WIDTH + columns, inside, 0.0)
        scores = tl.dot(own, tl.trans(keys), input_precision="ieee")
        if soft_cap is None:
            scores *= scale * LOG2_E
        else:  # tanh(x) is 1 - 2 / (exp(2 x) + 1)
            scores = (1 - 2 / (tl.exp2(scores * (2 * LOG2_E * scale / soft_cap)) + 1)) * (soft_cap * LOG2_E)
        visible = seen[None, :] <= position
        if WINDOW is not None:
            visible &= seen[None, :] > position - WINDOW
        top, total, weighted = absorb(top, total, weighted, tl.where(visible, scores, float("-inf")), values)
    finish(top, total, weighted, present, target, query, states, tile * HEADS + head, WIDTH, BLOCK)


def attend(queries: torch.Tensor, layer: AttentionLayer, step: DeviceBatch, page_size: int, chip: Chip) -> torch.Tensor:
    """From and to [rows, heads, width]. The step's own entries are in their pages already."""
    target, (_, heads, width) = torch.empty_like(queries), queries.shape
    kv_heads, group = len(layer.heads.kv_heads), layer.heads.heads_per_kv_head

    def start(launch: Launch) -> None:
        _attend[len(launch.tiles) * launch.blocks, kv_heads, launch.splits](
            *(target, launch.states, queries, launch.tiles, launch.blocks),
            *(step.positions, step.tables, step.pages[layer.region.pool], layer.region.start),
            *(float(layer.scale), float(layer.soft_cap) if layer.soft_cap else None, layer.sinks, layer.window),
            *(heads, kv_heads, group, layer.heads.heads.start % group, page_size, width, block_for(width)),
            *(launch.tiling.queries, launch.tiling.entries),
            num_warps=launch.tiling.warps,
            num_stages=launch.tiling.stages,
        )

    reach = min(layer.window or step.longest, step.longest)
    fill(target, start, step, chip, groups=kv_heads, group=min(group, heads), reach=reach, mixes_rows=True)
    return target
