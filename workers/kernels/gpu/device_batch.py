"""A batch, with its metadata for attention, recurrent layers and LoRA, on the device."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from workers.batch import NO_ADAPTER, Batch, RowStates
from workers.kernels.gpu.needs import STATE_CHUNK_ROWS
from workers.kernels.gpu.pages import DevicePageTables
from workers.kernels.transfer import upload_into

TILE_ROWS = 128
"""The most rows in one prefill tile."""

ADAPTER_TILE_ROWS = 32
"""The most rows in one tile of the LoRA kernels."""

_NO_WORDS = np.zeros(0, np.int32)

_ALIGNMENT = 4
"""Arrays start at multiples of this many words. Triton recompiles a kernel for a pointer not aligned to 16 bytes."""


class BatchShape(NamedTuple):
    """The sizes on which a step's launches depend. Batches that are padded to one shape can share a CUDA graph."""

    rows: int
    sampled: int
    requests: int
    decode_tiles: int
    prefill_tiles: int
    adapter_tiles: int = 0  # of all rows, or of the sampled ones if those are more
    state_chunks: int = 0
    decode_span: int = 1  # the most rows of a decode tile; if they are several, there is no prefill tile

    def holds(self, other: "BatchShape") -> bool:
        return all(ours >= theirs for ours, theirs in zip(self, other, strict=True))


class AdapterTiles(NamedTuple):
    """The rows that have an adapter, in pieces of at most `ADAPTER_TILE_ROWS` that share one."""

    tiles: torch.Tensor  # [tiles, 3]: the first row, the row count and the adapter's slot
    live: torch.Tensor  # how many of them are not padding


class BatchArrays(NamedTuple):
    """The contents of a `DeviceBatch`, without padding and still on the host."""

    tokens: NDArray[np.integer]  # this and the next three are as in `Batch`
    token_types: NDArray[np.integer]
    positions: NDArray[np.integer]
    sampled: NDArray[np.integer]
    table_starts: NDArray[np.integer]  # [rows]: where the row's request begins in the page tables
    requests: NDArray[np.integer]  # [rows]: the index of each row's request
    starts: NDArray[np.integer]  # [requests]: each request's first row
    decode_tiles: NDArray[np.integer]  # [tiles, 2]: the first row and the row count of each request that decodes
    prefill_tiles: NDArray[np.integer]  # the same for the other requests, in pieces of at most TILE_ROWS
    adapter_tiles: NDArray[np.integer]  # as in `AdapterTiles`
    sampled_adapter_tiles: NDArray[np.integer]  # the same, counting among the sampled rows
    state_slots: NDArray[np.integer] = _NO_WORDS  # [rows, 2]: each row's source and target, as in `RowStates`
    segment_stops: NDArray[np.integer] = _NO_WORDS  # [rows]: the row after the last that has the same target
    prompts: NDArray[np.integer] = _NO_WORDS  # [prompts, 2]: the first row and the row count of those that prefill
    state_chunks: NDArray[np.integer] = _NO_WORDS  # the same for their segments, in pieces of at most STATE_CHUNK_ROWS

    @classmethod
    def of(cls, batch: Batch, page_tables: DevicePageTables, max_span: int = 1) -> "BatchArrays":
        """If no request has more than `max_span` rows, they all decode. Otherwise only those with one row do."""
        is_edge = _run_edges(batch.slots)
        edges = np.flatnonzero(is_edge)
        spans = np.stack([edges[:-1], edges[1:] - edges[:-1]], axis=1)  # first row and row count
        if max_span > 1 and spans[:, 1].max() > max_span:
            max_span = 1
        is_prefill = spans[:, 1] > (max_span if page_tables.pool_count else 0)  # Without a KV cache, nothing decodes.
        prefill_tiles = []
        for first, count in spans[is_prefill].tolist():
            for row in reversed(range(first, first + count, TILE_ROWS)):  # the longest work starts first
                prefill_tiles.append((row, min(TILE_ROWS, first + count - row)))
        arrays = cls(
            tokens=batch.tokens,
            token_types=_NO_WORDS if batch.token_types is None else batch.token_types,
            positions=batch.positions,
            sampled=batch.sampled,
            table_starts=batch.slots * page_tables.width,
            requests=is_edge[:-1].cumsum() - 1,
            starts=edges[:-1],
            decode_tiles=spans[~is_prefill],
            prefill_tiles=np.array(prefill_tiles, np.int32).reshape(-1, 2),
            adapter_tiles=_NO_WORDS if batch.adapters is None else _tile_adapters(batch.adapters),
            sampled_adapter_tiles=_NO_WORDS
            if batch.adapters is None
            else _tile_adapters(batch.adapters[batch.sampled]),
        )
        return arrays._with_states(batch.states, spans, is_prefill) if batch.states else arrays

    def _with_states(
        self, states: RowStates, spans: NDArray[np.integer], is_prefill: NDArray[np.bool_]
    ) -> "BatchArrays":
        edges = np.flatnonzero(_run_edges(states.targets))
        segments = np.stack([edges[:-1], edges[1:]], axis=1)
        chunks = [
            (row, min(STATE_CHUNK_ROWS, stop - row))
            for first, stop in segments[is_prefill[self.requests[edges[:-1]]]].tolist()
            for row in range(first, stop, STATE_CHUNK_ROWS)
        ]
        return self._replace(
            state_slots=np.stack([states.sources, states.targets], axis=1),
            segment_stops=edges[1:].repeat(np.diff(edges)),
            prompts=spans[is_prefill],
            state_chunks=np.array(chunks, np.int32),
        )

    @property
    def shape(self) -> BatchShape:
        return BatchShape(
            rows=len(self.tokens),
            sampled=len(self.sampled),
            requests=len(self.starts),
            decode_tiles=len(self.decode_tiles),
            prefill_tiles=len(self.prefill_tiles),
            adapter_tiles=max(len(self.adapter_tiles), len(self.sampled_adapter_tiles)),
            state_chunks=len(self.state_chunks),
            decode_span=int(self.decode_tiles[:, 1].max(initial=1)),
        )


def _run_edges(values: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Mark where each run of equal values begins, and the end of the last."""
    is_edge = np.ones(len(values) + 1, bool)
    is_edge[1:-1] = values[1:] != values[:-1]
    return is_edge


def _tile_adapters(adapters: NDArray[np.int32]) -> NDArray[np.int32]:
    tiles = [
        (row, min(ADAPTER_TILE_ROWS, stop - row), adapters[first])
        for first, stop in pairwise(np.flatnonzero(_run_edges(adapters)).tolist())
        if adapters[first] != NO_ADAPTER
        for row in range(first, stop, ADAPTER_TILE_ROWS)
    ]
    return np.array(tiles, np.int32)


class DeviceBatch:
    """Room for any batch that `shape` holds, as views of one int32 tensor, which is filled by one copy.

    What a batch leaves over is padding. It belongs to no request and touches no page, and its results may be anything.
    A tile, a prompt or a chunk that is padding has a row count of 0.
    """

    def __init__(self, shape: BatchShape, page_tables: DevicePageTables, max_length: int) -> None:
        self.pages_of = page_tables.of
        self.decode_span = shape.decode_span
        self.table_width = page_tables.width
        self.max_length = max_length  # greater than every position
        sizes = {
            "live_rows": 1,  # This and the next four are the counts without the padding.
            "live_decode_tiles": 1,
            "live_prefill_tiles": 1,
            "live_adapter_tiles": 1,
            "live_sampled_adapter_tiles": 1,
            "tokens": shape.rows,
            "token_types": shape.rows,
            "positions": shape.rows,
            "sampled": shape.sampled,
            "table_starts": shape.rows,
            "requests": shape.rows,
            "starts": shape.requests + 1,  # After the last request's, they all equal `live_rows`.
            "decode_tiles": 2 * shape.decode_tiles,
            "prefill_tiles": 2 * shape.prefill_tiles,
            "adapter_tiles": 3 * shape.adapter_tiles,
            "sampled_adapter_tiles": 3 * shape.adapter_tiles,
            "state_slots": 2 * shape.rows * page_tables.has_states,
            "segment_stops": shape.rows * page_tables.has_states,
            "prompts": 2 * min(shape.requests, shape.prefill_tiles) * page_tables.has_states,
            "state_chunks": 2 * shape.state_chunks * page_tables.has_states,
        }
        *offsets, total = accumulate((size + -size % _ALIGNMENT for size in sizes.values()), initial=0)
        self._places = {name: slice(at, at + size) for at, (name, size) in zip(offsets, sizes.items(), strict=True)}
        self._words = torch.empty(total, dtype=torch.int32, device=page_tables.device)
        views = {name: self._words[place] for name, place in self._places.items()}
        self.live_rows = views["live_rows"]
        self.live_decode_tiles = views["live_decode_tiles"]
        self.live_prefill_tiles = views["live_prefill_tiles"]
        self.tokens = views["tokens"]
        self.token_types = views["token_types"]
        self.positions = views["positions"]
        self.sampled = views["sampled"]
        self.table_starts = views["table_starts"]
        self.requests = views["requests"]
        self.starts = views["starts"]
        self.decode_tiles = views["decode_tiles"].view(-1, 2)
        self.prefill_tiles = views["prefill_tiles"].view(-1, 2)
        self.state_slots = views["state_slots"].view(-1, 2)
        self.segment_stops = views["segment_stops"]
        self.prompts = views["prompts"].view(-1, 2)
        self.state_chunks = views["state_chunks"].view(-1, 2)
        self.adapter_tiles, self.sampled_adapter_tiles = (
            AdapterTiles(tiles=views[name].view(-1, 3), live=views[f"live_{name}"]) if shape.adapter_tiles else None
            for name in ("adapter_tiles", "sampled_adapter_tiles")
        )

    def clear(self) -> None:
        """Make the whole batch padding. A forward pass over it leaves the KV cache as it is."""
        self._words.zero_()

    def fill(self, arrays: BatchArrays) -> None:
        """Overwrite the batch in place, so that the addresses that a CUDA graph holds stay valid."""
        words = np.zeros(len(self._words), np.int32)
        places = self._places
        words[places["live_rows"]] = words[places["starts"]] = len(arrays.tokens)
        words[places["live_decode_tiles"]] = len(arrays.decode_tiles)
        words[places["live_prefill_tiles"]] = len(arrays.prefill_tiles)
        words[places["live_adapter_tiles"]] = len(arrays.adapter_tiles)
        words[places["live_sampled_adapter_tiles"]] = len(arrays.sampled_adapter_tiles)
        for name, array in zip(arrays._fields, arrays, strict=True):
            words[places[name]][: array.size] = array.ravel()
        upload_into(self._words, words)
