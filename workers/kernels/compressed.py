"""Compressed attention over the paged KV cache, in plain PyTorch.

Each query attends over a sliding window of recent entries, and over compressed entries that each stand for `rate`
tokens. If the layer has an indexer, that chooses the top-k compressed entries for each query.

A compressor's state is what its unfinished entries have received so far. Any number of tokens under a softmax act as
one token whose gate is their log-sum-exp and whose value is their weighted mean, so the state is one such token for
each unfinished entry.

The state after a page's last token lies in the window page, and so is kept, shared, moved and freed with it. A request
always starts at a page boundary, and needs no more. The states inside a page lie in a ring that belongs to the
request's slot, by position. The ring is one longer than a draft, so a request can go on from wherever its draft was
rejected, and nothing has to be rolled back.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from kvcache.layout import Region
from kvcache.slabs import KVStorage
from workers.kernels.formulas import normed, softmax_with_sinks
from workers.kernels.host_batch import HostBatch
from workers.kernels.hot_buffers import HostHotBuffers
from workers.kernels.interface import CompressedLayer, CompressorLayer, IndexerLayer
from workers.model.description import MAX_TILE_FLOATS

NO_GATE = -1e30
"""The gate of a missing token. It is finite, so that an entry which has received nothing has the value 0, not NaN."""

Indices = NDArray[Any]


def attend(
    queries: torch.Tensor,
    sources: torch.Tensor,
    layer: CompressedLayer,
    batch: HostBatch,
    storage: KVStorage,
    progressed: Callable[[], None] = lambda: None,
    hot_buffers: HostHotBuffers | None = None,
) -> torch.Tensor:
    """Compute `Kernels.attend_compressed`. `progressed` is called after each tile of queries."""
    cache = _BatchCacheView(batch, storage, progressed, hot_buffers)
    head_dim = layer.head_dim
    heads = len(layer.sinks)
    cos_sin = layer.cos_sin[batch.positions]

    # Write this step's entries to the KV cache. Each part takes its own columns off the front of `sources`.
    window_entries = _apply_rope(normed(sources[:, :head_dim], layer.entry_norm), cos_sin)
    cache.write(layer.region, rate=1, table_starts=batch.table_starts, numbers=batch.positions, entries=window_entries)
    sources = sources[:, head_dim:]
    index_compressor = layer.indexer.keys if layer.indexer else None
    for compressor in (layer.compressor, index_compressor):
        if compressor:
            used = 2 * compressor.position_gates[0].numel()
            _compress(sources[:, :used], compressor, layer.cos_sin, cache)
            sources = sources[:, used:]
            if hot_buffers and compressor.entries.is_on_host:
                hot_buffers.forget_rewritten(compressor.entries, batch)

    queries, index_queries = queries.tensor_split([heads * head_dim], dim=1)
    queries = functional.rms_norm(queries.unflatten(1, (-1, head_dim)), [head_dim], eps=layer.entry_norm.epsilon)
    queries = _apply_rope(queries, cos_sin[:, None]) * head_dim**-0.5

    # Count the compressed entries that each row may see, and let the indexer choose if they are too many.
    if layer.compressor:
        rate = len(layer.compressor.position_gates)
        counts = (batch.positions + 1) // rate
    else:
        rate = 1
        counts = np.zeros_like(batch.positions)
    max_count = int(counts.max())
    chosen = None
    if layer.indexer and max_count > layer.indexer.top_k:
        index_queries = _apply_rope(index_queries.unflatten(1, (layer.indexer.heads, -1)), cos_sin[:, None])
        chosen = _choose_top_k(index_queries, head_weights=sources, counts=counts, indexer=layer.indexer, cache=cache)
        max_count = layer.indexer.top_k

    attended = torch.empty_like(queries)
    floats_per_row = (layer.window + max_count) * max(head_dim, heads)
    for rows in cache.tiles(slice(0, len(batch)), floats_per_row):
        recent = batch.positions[rows, None] - np.arange(layer.window, dtype=np.int32)
        entries, visible = cache.gather(layer.region, rate=1, rows=rows, numbers=recent, present=recent >= 0)
        if layer.compressor and max_count:
            older = np.arange(max_count, dtype=np.int32)[None] if chosen is None else chosen[rows]
            older_entries, older_visible = cache.gather(
                layer.compressor.entries,
                rate=rate,
                rows=rows,
                numbers=older,
                present=older < counts[rows, None],
            )
            entries = torch.cat([entries, older_entries], dim=1)
            visible = torch.cat([visible, older_visible], dim=1)
        attended[rows] = softmax_with_sinks(queries[rows] @ entries.mT, visible, layer.sinks) @ entries
    return _apply_rope(attended, cos_sin[:, None], inverse=True).flatten(1)


def _compress(
    sources: torch.Tensor, compressor: CompressorLayer, cos_sin: torch.Tensor, cache: "_BatchCacheView"
) -> None:
    """Write the entries that this step completes, and the states from which a later step may go on."""
    batch = cache.batch
    rate, parts, width = compressor.position_gates.shape
    values, gates = sources.unflatten(1, (2, parts, width)).unbind(1)
    tokens = torch.stack([values, gates + compressor.position_gates[batch.positions % rate]])  # [2, rows, parts, width]
    no_token = torch.stack([sources.new_zeros(1, 1, 1), sources.new_full((1, 1, 1), NO_GATE)])
    for rows, later_rows in cache.page_runs():
        table = batch.table_starts[rows.start]
        start = int(batch.positions[rows.start])
        offsets = start % rate + np.arange(rows.stop - rows.start)
        finished = (int(offsets[-1]) + 1) // rate
        # For each entry from the first unfinished one on: a place for each of its tokens, and one for the state.
        received = no_token.repeat(1, finished + parts, parts * rate + 1, width)
        if start:
            received[:, :parts, -1] = cache.state(compressor, rows.start, position=start - 1)
        for part in range(parts):
            received[:, offsets // rate + parts - 1 - part, part * rate + offsets % rate] = tokens[:, rows, part]
        pooled = _pooled(received)
        last = start + len(offsets) - 1
        cache.state(compressor, rows.start, position=last).copy_(pooled[:, finished:])
        if (earlier := min(len(offsets), compressor.state_ring.shape[1] - later_rows) - 1) > 0:
            states = _states_after(offsets[-1 - earlier : -1], received, no_token, rate)
            for position, state in enumerate(states, last - earlier):
                cache.state(compressor, rows.start, position).copy_(state)
        if finished:
            numbers = start // rate + np.arange(finished, dtype=np.int32)
            entries = _apply_rope(normed(pooled[0, :finished], compressor.norm), cos_sin[numbers * rate])
            cache.write(compressor.entries, rate=rate, table_starts=table, numbers=numbers, entries=entries)


def _pooled(tokens: torch.Tensor) -> torch.Tensor:
    """Return the one token that acts as many do, from [2, ..., tokens, width] to [2, ..., width]."""
    values, gates = tokens.unbind()
    return torch.stack([(values * gates.softmax(-2)).sum(-2), gates.logsumexp(-2)])


def _states_after(offsets: Indices, received: torch.Tensor, no_token: torch.Tensor, rate: int) -> torch.Tensor:
    """Return the state after each of these tokens, as [tokens, 2, parts, width], by leaving out what came later."""
    places = np.arange(received.shape[2])
    parts = (len(places) - 1) // rate
    unfinished = (offsets[:, None] + 1) // rate + np.arange(parts)  # [tokens, parts]
    came_later = (unfinished[..., None] + 1 - parts) * rate + places > offsets[:, None, None]
    came_later[..., -1] = False  # the state with which the run began
    is_left_out = torch.from_numpy(came_later[..., None]).to(received.device)
    return _pooled(torch.where(is_left_out, no_token[:, None], received[:, unfinished])).transpose(0, 1)


def _choose_top_k(
    queries: torch.Tensor, head_weights: torch.Tensor, counts: Indices, indexer: IndexerLayer, cache: "_BatchCacheView"
) -> Indices:
    """Return the numbers of each row's best compressed entries, as [rows, keep].

    A row that may see fewer than `top_k` gets all of those, and some that the caller must mask.
    """
    chosen = np.tile(np.arange(indexer.top_k, dtype=np.int32), (len(queries), 1))
    rate, _, width = indexer.keys.position_gates.shape
    for request in cache.batch.requests():
        max_count = int(counts[request.stop - 1])
        if max_count <= indexer.top_k:
            continue
        pages = cache.read(indexer.keys.entries, table=cache.batch.table_starts[request.start], tokens=max_count * rate)
        keys = pages.view(-1, width)[:max_count]
        for rows in cache.tiles(request, floats_per_row=indexer.heads * max_count):
            scores = (head_weights[rows, None] @ (queries[rows] @ keys.T).relu_())[:, 0]  # [rows, entries]
            masked = torch.from_numpy(np.arange(max_count) >= counts[rows, None]).to(scores.device)
            scores.masked_fill_(masked, -torch.inf)
            chosen[rows] = scores.topk(indexer.top_k, sorted=False).indices.cpu().numpy()
    return chosen


def _apply_rope(heads: torch.Tensor, cos_sin: torch.Tensor, inverse: bool = False) -> torch.Tensor:
    """Apply interleaved RoPE to the last elements of each head, as many as `cos_sin` has."""
    cos, sin = cos_sin.chunk(2, dim=-1)
    if inverse:
        sin = -sin
    unrotated, rotary = heads.tensor_split([heads.shape[-1] - cos_sin.shape[-1]], dim=-1)
    even = rotary[..., 0::2]
    odd = rotary[..., 1::2]
    rotated = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)
    return torch.cat([unrotated, rotated], dim=-1)


class _BatchCacheView:
    """Reads and writes the KV cache entries of one batch's requests.

    A request is given by its `table`, which is its first column in the page table. An entry is given by its number
    within the request, and stands for `rate` tokens.
    """

    def __init__(
        self, batch: HostBatch, storage: KVStorage, progressed: Callable[[], None], hot_buffers: HostHotBuffers | None
    ) -> None:
        self.batch = batch
        self._slabs_of = storage.slabs_of
        self._hot_buffers = hot_buffers
        self._page_size = storage.layout.page_size
        self._progressed = progressed

    def tiles(self, rows: slice, floats_per_row: int) -> Iterator[slice]:
        """Cut `rows` into tiles whose temporary tensors stay small, and report progress after each."""
        size = max(1, MAX_TILE_FLOATS // floats_per_row)
        for start in range(rows.start, rows.stop, size):
            yield slice(start, min(start + size, rows.stop))
            self._progressed()

    def page_runs(self) -> Iterator[tuple[slice, int]]:
        """Yield each run of rows that share a request and a page, and how many rows of that request follow it."""
        for request in self.batch.requests():
            page_start = request.start - int(self.batch.positions[request.start]) % self._page_size
            for row in range(page_start, request.stop, self._page_size):
                stop = min(row + self._page_size, request.stop)
                yield slice(max(row, request.start), stop), request.stop - stop

    def state(self, compressor: CompressorLayer, row: int, position: int) -> torch.Tensor:
        """Return a view of the state after `position` in the request of `row`, as [2, parts, width]."""
        table = int(self.batch.table_starts[row])
        ring = compressor.state_ring
        if (position + 1) % self._page_size:
            return ring[self.batch.slot_of(row), position % ring.shape[1]]
        region = compressor.state
        page = self.batch.pages[region.pool, table + position // self._page_size]
        in_page = self._slabs_of(region).page(int(page))[region.start : region.stop]
        return in_page.view(torch.float32).view(ring.shape[2:])

    def write(
        self, region: Region, rate: int, table_starts: Indices | int, numbers: Indices, entries: torch.Tensor
    ) -> None:
        slabs = self._slabs_of(region)
        pages, slots = np.divmod(numbers, self._page_size // rate)
        page_ids = self.batch.pages[region.pool, table_starts + pages]
        slabs.write(page_ids, region, slots, entries.to(slabs.dtype))

    def read(self, region: Region, table: int, tokens: int) -> torch.Tensor:
        """Return, in float32, the region of each page that holds one of a request's first `tokens`."""
        page_count = -(-tokens // self._page_size)
        page_ids = self.batch.pages[region.pool, table : table + page_count]
        return self._slabs_of(region).read(page_ids, region).float()

    def gather(
        self, region: Region, rate: int, rows: slice, numbers: Indices, present: NDArray[np.bool_]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return entries as [rows, numbers, width], with zeros where `present` is false, and `present` as a tensor."""
        read = partial(self._read_entries, region, rate)
        if region.is_on_host:
            assert self._hot_buffers
            entries = self._hot_buffers.gather(region, self.batch, rows, numbers, present, read)
        else:
            entries = read(self.batch.table_starts[rows, None], np.where(present, numbers, 0))
        visible = torch.from_numpy(present).to(entries.device)
        return entries.float().masked_fill_(~visible[..., None], 0), visible

    def _read_entries(self, region: Region, rate: int, table_starts: Indices, numbers: Indices) -> torch.Tensor:
        """Return the entries that have these numbers, in the shape of `numbers` with their width added."""
        pages, slots = np.divmod(numbers, self._page_size // rate)
        width = (region.stop - region.start) * rate // self._page_size
        page_ids = self.batch.pages[region.pool, table_starts + pages]
        return self._slabs_of(region).gather(page_ids.ravel(), region, slots.ravel(), width).view(*numbers.shape, width)
