"""Compressed attention. `workers.kernels.compressed` is its plain form.

Every row sees entries of its own choice, which all its heads share, so the heads are the rows of the products. Its
window and its compressed entries count as one list, in that order.
"""

import torch
import triton
import triton.language as tl

from workers.kernels.gpu import indexer
from workers.kernels.gpu.chip import Chip, block_for
from workers.kernels.gpu.compressor import compress, write_window
from workers.kernels.gpu.device_batch import DeviceBatch
from workers.kernels.gpu.pages import entry_at
from workers.kernels.gpu.rope import turn
from workers.kernels.gpu.softmax import LOG2_E, Launch, absorb, begin, fill, finish, own_split
from workers.kernels.interface import CompressedLayer


@triton.jit(do_not_specialize=["blocks"])
def _attend_compressed(
    target: tl.tensor,
    states: tl.tensor,
    queries: tl.tensor,
    tiles: tl.tensor,
    blocks: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    window_pages: tl.tensor,
    window_region: tl.tensor,
    pages: tl.tensor,
    region: tl.tensor,
    chosen: tl.tensor,
    sinks: tl.tensor,
    WINDOW: tl.constexpr,
    RATE: tl.constexpr,
    KEEP: tl.constexpr,
    HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    ROW_BLOCKS: tl.constexpr = (HEADS + QUERIES - 1) // QUERIES
    tile, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    if block // ROW_BLOCKS >= tl.load(tiles + 2 * tile + 1):
        return
    row = (tl.load(tiles + 2 * tile) + block // ROW_BLOCKS).to(tl.int64)
    head, columns = block % ROW_BLOCKS * QUERIES + tl.arange(0, QUERIES), tl.arange(0, BLOCK)[None, :]
    query, present = row * HEADS + head, head < HEADS
    own = tl.load(queries + query[:, None] * WIDTH + columns, present[:, None] & (columns < WIDTH), 0.0)

    position, table = tl.load(positions + row), tl.load(tables + row)
    recent = tl.minimum(position + 1, WINDOW)
    count = recent
    if chosen is not None:
        count += tl.minimum((position + 1) // RATE, KEEP)
    elif pages is not None:
        count += (position + 1) // RATE
    first, stop = own_split(0, count)
    top, total, weighted = begin(sinks, head, present, QUERIES, BLOCK)
    for offset in range(first, stop, ENTRIES):
        index = offset + tl.arange(0, ENTRIES)
        seen = position + 1 - recent + index
        entry = entry_at(window_pages + table, seen, index < recent, queries, PAGE_SIZE, WIDTH) + window_region
        if pages is not None:
            number, older = index - recent, (index >= recent) & (index < stop)
            if chosen is not None:
                number = tl.load(chosen + row * KEEP + number, older, 0)
            compressed = entry_at(pages + table, number, older, queries, PAGE_SIZE // RATE, WIDTH) + region
            entry = tl.multiple_of(tl.where(older, compressed, entry), 16)
        entries = tl.load(entry[:, None] + columns, (index < stop)[:, None] & (columns < WIDTH), 0.0)
        scores = tl.dot(own, tl.trans(entries), input_precision="ieee") * (WIDTH**-0.5 * LOG2_E)
        scores = tl.where((index < stop)[None, :], scores, float("-inf"))
        top, total, weighted = absorb(top, total, weighted, scores, entries)
    finish(top, total, weighted, present, target, query, states, tile * HEADS + head, WIDTH, BLOCK)


def attend(
    queries: torch.Tensor, sources: torch.Tensor, layer: CompressedLayer, step: DeviceBatch, page_size: int, chip: Chip
) -> torch.Tensor:
    """See `Kernels.attend_compressed`."""
    heads, width = len(layer.sinks), layer.head_dim
    write_window(sources, layer, step, page_size)
    sources = sources[:, width:]
    for compressor in (layer.compressor, layer.indexer and layer.indexer.keys):
        if compressor:
            compress(sources, compressor, layer.cos_sin, step, page_size)
            sources = sources[:, 2 * compressor.position_gates[0].numel() :]
    chosen = None
    if layer.indexer:
        index_queries = turn(queries[:, heads * width :], layer.indexer.heads, layer.cos_sin, step)
        chosen = indexer.choose(index_queries, sources, layer.indexer, step, page_size, chip)
    queries = turn(queries[:, : heads * width], heads, layer.cos_sin, step, float(layer.entry_norm.epsilon))
    attended = _attended(queries, chosen, layer, step, page_size, chip)
    return turn(attended, heads, layer.cos_sin, step, back=True).flatten(1)


def _attended(
    queries: torch.Tensor,
    chosen: torch.Tensor | None,
    layer: CompressedLayer,
    step: DeviceBatch,
    page_size: int,
    chip: Chip,
) -> torch.Tensor:
    target, (_, heads, width) = torch.empty_like(queries), queries.shape
    region, rate = (layer.compressor.entries, len(layer.compressor.position_gates)) if layer.compressor else (None, 0)
    keep = 0 if chosen is None else chosen.shape[1]

    def start(launch: Launch) -> None:
        _attend_compressed[len(launch.tiles) * launch.blocks, 1, launch.splits](
            *(target, launch.states, queries, launch.tiles, launch.blocks, step.positions, step.tables),
            *(step.pages[layer.region.pool], layer.region.start),
            *((step.pages[region.pool], region.start) if region else (None, 0)),
            *(chosen, layer.sinks, layer.window, rate, keep, heads, page_size, width, block_for(width)),
            *(launch.tiling.queries, launch.tiling.entries),
            num_warps=launch.tiling.warps,
            num_stages=launch.tiling.stages,
        )

    reach = layer.window + (keep or (rate and step.longest // rate))
    fill(target, start, step, chip, groups=1, group=heads, reach=reach, mixes_rows=False)
    return target.flatten(1)
