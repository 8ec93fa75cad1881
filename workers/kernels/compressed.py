"""Compressed attention over pages, in plain PyTorch.

A compressor's state is what its unfinished entries have received so far. Any number of tokens under a softmax act as
one token whose gate is their log-sum-exp and whose value is their weighted mean, so the state is one such token for
each unfinished entry. It lies in the window page of the latest token. While that page is incomplete it is the running
request's own, and the state in it is rewritten at each step. Once the page is complete the state stays as it is, and
so is kept, shared, moved and freed with the page. The next page starts from it.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from kvcache.layout import Region
from kvcache.slabs import KVStorage
from workers.batch import Batch
from workers.kernels.formulas import normed, softmax_with_sinks
from workers.kernels.interface import CompressedLayer, CompressorLayer, IndexerLayer
from workers.model.description import TILE_FLOATS

NO_GATE = -1e30
"""Finite, so that an entry which has received nothing has the value 0 and not NaN."""

Indices = NDArray[Any]


def attend(
    queries: torch.Tensor,
    sources: torch.Tensor,
    layer: CompressedLayer,
    batch: Batch,
    storage: KVStorage,
    progressed: Callable[[], None] = lambda: None,
) -> torch.Tensor:
    """See `Kernels.attend_compressed`. `progressed` is called after each tile of queries."""
    step, width, cos_sin = _Step(batch, storage, progressed), layer.head_dim, layer.cos_sin[batch.positions]
    entry, sources = sources[:, :width], sources[:, width:]
    step.write(layer.region, 1, batch.tables, batch.positions, _turned(normed(entry, layer.entry_norm), cos_sin))
    for compressor in (layer.compressor, layer.indexer and layer.indexer.keys):
        if compressor:
            used = 2 * compressor.position_gates[0].numel()
            _compress(sources[:, :used], compressor, layer.cos_sin, step)
            sources = sources[:, used:]

    queries, index_queries = queries.tensor_split([len(layer.sinks) * width], dim=1)
    queries = functional.rms_norm(queries.unflatten(1, (-1, width)), [width], eps=layer.entry_norm.epsilon)
    queries = _turned(queries, cos_sin[:, None]) * width**-0.5
    rate = len(layer.compressor.position_gates) if layer.compressor else 1
    counts = (batch.positions + 1) // rate * bool(layer.compressor)  # of the compressed entries that each row may see
    most, chosen = int(counts.max()), None
    if layer.indexer and most > layer.indexer.keep:
        index_queries = _turned(index_queries.unflatten(1, (layer.indexer.heads, -1)), cos_sin[:, None])
        most, chosen = layer.indexer.keep, _choose(index_queries, sources, counts, layer.indexer, step)

    attended = torch.empty_like(queries)
    for rows in step.tiles(slice(0, len(batch)), (layer.window + most) * max(width, len(layer.sinks))):
        tables, recent = batch.tables[rows], batch.positions[rows, None] - np.arange(layer.window, dtype=np.int32)
        entries, visible = step.gather(layer.region, 1, tables, recent, recent >= 0)
        if layer.compressor and most:
            older = np.arange(most, dtype=np.int32)[None] if chosen is None else chosen[rows]
            more, seen = step.gather(layer.compressor.entries, rate, tables, older, older < counts[rows, None])
            entries, visible = torch.cat([entries, more], dim=1), torch.cat([visible, seen], dim=1)
        attended[rows] = softmax_with_sinks(queries[rows] @ entries.mT, visible, layer.sinks) @ entries
    return _turned(attended, cos_sin[:, None], back=True).flatten(1)


def _compress(sources: torch.Tensor, compressor: CompressorLayer, cos_sin: torch.Tensor, step: "_Step") -> None:
    """Write the entries that this step completes, and the state in each window page that it touches."""
    batch, (rate, parts, width) = step.batch, compressor.position_gates.shape
    values, gates = sources.unflatten(1, (2, parts, width)).unbind(1)
    tokens = torch.stack([values, gates + compressor.position_gates[batch.positions % rate]])  # [2, rows, parts, width]
    nothing = torch.stack([sources.new_zeros(1, 1, 1), sources.new_full((1, 1, 1), NO_GATE)])
    for rows in step.runs():
        table, start = batch.tables[rows.start], int(batch.positions[rows.start])
        offsets = start % rate + np.arange(rows.stop - rows.start)
        finished = (int(offsets[-1]) + 1) // rate
        # For each entry from the first unfinished one on: a place for each of its tokens, and one for the state.
        received = nothing.repeat(1, finished + parts, parts * rate + 1, width)
        if start:
            received[:, :parts, -1] = step.state(compressor.state, table, start - 1).view(2, parts, width)
        for part in range(parts):
            received[:, offsets // rate + parts - 1 - part, part * rate + offsets % rate] = tokens[:, rows, part]
        means, totals = (received[0] * received[1].softmax(1)).sum(1), received[1].logsumexp(1)
        step.state(compressor.state, table, start).copy_(torch.cat([means[finished:], totals[finished:]]).flatten())
        if finished:
            numbers = start // rate + np.arange(finished, dtype=np.int32)
            entries = _turned(normed(means[:finished], compressor.norm), cos_sin[numbers * rate])
            step.write(compressor.entries, rate, table, numbers, entries)


def _choose(
    queries: torch.Tensor, head_weights: torch.Tensor, counts: Indices, indexer: IndexerLayer, step: "_Step"
) -> Indices:
    """[rows, keep]: the numbers of each row's best entries. A row that has fewer gets all, and some that it lacks."""
    chosen = np.tile(np.arange(indexer.keep, dtype=np.int32), (len(queries), 1))
    rate, _, width = indexer.keys.position_gates.shape
    for request in step.batch.requests():
        if (most := int(counts[request.stop - 1])) <= indexer.keep:
            continue
        keys = step.read(indexer.keys.entries, step.batch.tables[request.start], most * rate).view(-1, width)[:most]
        for rows in step.tiles(request, indexer.heads * most):
            scores = (head_weights[rows, None] @ (queries[rows] @ keys.T).relu_())[:, 0]  # [rows, entries]
            unseen = torch.from_numpy(np.arange(most) >= counts[rows, None]).to(scores.device)
            chosen[rows] = (
                scores.masked_fill_(unseen, -torch.inf).topk(indexer.keep, sorted=False).indices.cpu().numpy()
            )
    return chosen


def _turned(heads: torch.Tensor, cos_sin: torch.Tensor, back: bool = False) -> torch.Tensor:
    cos, sin = cos_sin.chunk(2, dim=-1)
    sin = -sin if back else sin
    still, turning = heads.tensor_split([heads.shape[-1] - cos_sin.shape[-1]], dim=-1)
    even, odd = turning[..., 0::2], turning[..., 1::2]
    return torch.cat([still, torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)], dim=-1)


class _Step:
    """A step's rows, and its requests' entries by each request's column in the page table and the entry's number."""

    def __init__(self, batch: Batch, storage: KVStorage, progressed: Callable[[], None]) -> None:
        self.batch, self._pools, self._size = batch, storage.pools, storage.layout.page_size
        self._progressed = progressed

    def tiles(self, rows: slice, floats_per_row: int) -> Iterator[slice]:
        size = max(1, TILE_FLOATS // floats_per_row)
        for start in range(rows.start, rows.stop, size):
            yield slice(start, min(start + size, rows.stop))
            self._progressed()

    def runs(self) -> Iterator[slice]:
        """The rows that share a request and a page."""
        columns = self.batch.tables + self.batch.positions // self._size
        edges = [0, *(np.flatnonzero(np.diff(columns)) + 1).tolist(), len(columns)]
        return (slice(start, stop) for start, stop in pairwise(edges))

    def state(self, region: Region, table: int, position: int) -> torch.Tensor:
        """A float32 view."""
        page = self.batch.pages[region.pool, table + position // self._size]
        return self._pools[region.pool].page(int(page))[region.start : region.stop].view(torch.float32)

    def write(self, region: Region, rate: int, tables: Indices | int, numbers: Indices, entries: torch.Tensor) -> None:
        slabs, (pages, slots) = self._pools[region.pool], np.divmod(numbers, self._size // rate)
        slabs.write(self.batch.pages[region.pool, tables + pages], region, slots, entries.to(slabs.dtype))

    def read(self, region: Region, table: int, tokens: int) -> torch.Tensor:
        """The pages of a request's first `tokens`."""
        pages = self.batch.pages[region.pool, table : table - (-tokens // self._size)]
        return self._pools[region.pool].read(pages, region).float()

    def gather(
        self, region: Region, rate: int, tables: Indices, numbers: Indices, present: NDArray[np.bool_]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """[rows, numbers, width], with zeros where `present` is false; and `present` on the device."""
        pages, slots = np.divmod(np.where(present, numbers, 0), self._size // rate)
        width = (region.stop - region.start) * rate // self._size
        ids = self.batch.pages[region.pool, tables[:, None] + pages]
        entries = self._pools[region.pool].gather(ids.ravel(), region, slots.ravel(), width).view(*present.shape, width)
        visible = torch.from_numpy(present).to(entries.device)
        return entries.float().masked_fill_(~visible[..., None], 0), visible
