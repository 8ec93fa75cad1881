"""CUDA graphs for short steps, with or without prompt tokens, whose time would otherwise go to launching kernels.

A graph holds the addresses of the weights, of its padded `DeviceBatch` and of the page tables. A rebuild moves none of
these, so the graphs outlive it. Without CUDA, the same padded batches are run eagerly.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from workers.batch import NO_STATE, Batch, PageChanges, RowStates
from workers.kernels.gpu.device_batch import TILE_ROWS, BatchArrays, BatchShape, DeviceBatch
from workers.kernels.gpu.needs import (
    STATE_CHUNK_ROWS,
    decode_graph_rows,
    mixed_graph_rows,
    pooling_graph_rows,
    verification_graph_rows,
)
from workers.kernels.gpu.pages import DevicePageTables

PROMPTS_PER_GRAPH = 8
"""A graph is sure to have room for this many prompts. Room for more would mean more programs that find no work."""

SEGMENTS_PER_PROMPT = 4
"""With recurrent layers, those prompts may have this many segments on average. Each snapshot ends one."""

MAX_GRAPH_ATTENTION = 1 << 23
"""The most pairs of a prompt's token and an earlier one in a graph, where the watchdog sees no progress until the end.

A step with more takes longer than its launches even on the fastest cards, and can take many seconds on the slowest.
Drafts are not counted. Their attention is split among programs, and their step has about as many rows as a full decode.
"""


def graph_shapes(running: int, prefill: int) -> list[BatchShape]:
    """Return the shapes that get a graph, given the most running requests and the most prompt tokens of a step."""
    shapes = [
        BatchShape(rows=rows, sampled=rows, requests=rows, decode_tiles=rows, prefill_tiles=0)
        for rows in decode_graph_rows(running)
    ]
    for rows in mixed_graph_rows(running, prefill):
        requests = min(rows, running)
        prompts = min(requests, PROMPTS_PER_GRAPH)
        shapes.append(
            BatchShape(
                rows=rows,
                sampled=requests,
                requests=requests,
                decode_tiles=requests,
                prefill_tiles=rows // TILE_ROWS + prompts,
                state_chunks=rows // STATE_CHUNK_ROWS + SEGMENTS_PER_PROMPT * prompts,
            )
        )
    return shapes


def verification_graph_shapes(running: int, max_span: int) -> list[BatchShape]:
    """Return the further shapes of a model that speculates. Any request may have up to `max_span` sampled rows."""
    return [
        BatchShape(
            rows=rows,
            sampled=rows,
            requests=min(rows, running),
            decode_tiles=min(rows, running),
            prefill_tiles=0,
            decode_span=min(rows, max_span),
        )
        for rows in verification_graph_rows(running)
    ]


def pooling_graph_shapes(running: int, most_rows: int, reads_one_token: bool) -> list[BatchShape]:
    """Return the shapes that get a graph in a pooling model. Each has room for as many inputs as a step can have."""
    shapes = []
    for rows in pooling_graph_rows(most_rows):
        inputs = min(rows, running)
        sampled = inputs if reads_one_token else rows
        tiles = rows // TILE_ROWS + inputs
        shapes.append(BatchShape(rows=rows, sampled=sampled, requests=inputs, decode_tiles=0, prefill_tiles=tiles))
    return shapes


class StepGraphs:
    """One CUDA graph for each of a range of shapes. A batch is padded to the smallest that holds it.

    Steps with LoRA adapters have a second graph for each shape, which the first such step captures. Every rank has the
    same shapes, and picks and captures by the batch alone, because NCCL needs the ranks to agree.
    """

    def __init__(
        self,
        run: Callable[[DeviceBatch], torch.Tensor],
        shapes: Iterable[BatchShape],
        page_tables: DevicePageTables,
        width: int,
        beside: "StepGraphs | None" = None,
    ) -> None:
        """Capture the graphs of `run`, whose result has `width` columns. That overwrites each pool's first page.

        They use the memory pool of the graphs that they are `beside`, as a drafter's do that of their target's.
        """
        self._beside = beside
        self._run = run
        self._page_tables = page_tables
        self._shapes = sorted(set(shapes))
        self._widest = max(self._shapes, key=lambda shape: (shape.decode_span, shape.rows))
        self._batches = {shape: DeviceBatch(shape, page_tables, page_tables.max_length) for shape in self._shapes}
        self._results = torch.empty(max(shape.sampled for shape in self._shapes), width, device=page_tables.device)
        self._graphs: dict[BatchShape, torch.cuda.CUDAGraph] = {}
        example = dummy_batch(page_tables, rows=1, sampled=1)
        page_tables.update(example.page_changes)
        for device_batch in self._batches.values():
            device_batch.fill(BatchArrays.of(example, page_tables))
        if page_tables.device.type == "cuda":
            self._capture()

    def max_span(self, rows: int) -> int:
        """Return how many rows of one request can be decoded in a step of `rows`. Only a graph decodes several."""
        return self._widest.decode_span if rows <= self._widest.rows else 1

    def replay(self, arrays: BatchArrays) -> torch.Tensor | None:
        """Run a batch and return its result, which is valid until the next replay. None means that no graph fits."""
        needed = arrays.shape._replace(adapter_tiles=0)
        shape = next((shape for shape in self._shapes if shape.rows >= needed.rows and shape.holds(needed)), None)
        if shape is None or _prefill_attention(arrays) > MAX_GRAPH_ATTENTION:
            return None
        if len(arrays.adapter_tiles):
            shape = self._with_adapters(shape)
        self._batches[shape].fill(arrays)
        if self._graphs:
            self._graphs[shape].replay()
        else:
            self._forward(shape)
        return self._results[: needed.sampled]

    def forget_adapters(self) -> None:
        """Release the graphs of steps with adapters, which hold the addresses and sizes of the adapters' tables."""
        for shape in self._batches.keys() - self._shapes:
            self._graphs.pop(shape, None)
            del self._batches[shape]

    def close(self) -> None:
        """Release the graphs. NCCL cannot be shut down while a graph holds its collectives."""
        self._graphs.clear()

    def _with_adapters(self, shape: BatchShape) -> BatchShape:
        """Return the twin of a shape that has room for adapters. Capture it if need be, without touching any page."""
        shape = shape._replace(adapter_tiles=shape.rows)
        if shape not in self._batches:
            self._batches[shape] = DeviceBatch(shape, self._page_tables, self._page_tables.max_length)
            self._batches[shape].clear()
            if self._graphs:
                self._capture_shape(shape)
        return shape

    def _forward(self, shape: BatchShape) -> None:
        self._results[: shape.sampled].copy_(self._run(self._batches[shape]))

    def _capture(self) -> None:
        """Capture every shape. The graphs share one memory pool: no two run at once, and none leaves a result in it."""
        self._pool: Any = self._beside._pool if self._beside else torch.cuda.graph_pool_handle()
        self._stream: torch.cuda.Stream = self._beside._stream if self._beside else torch.cuda.Stream()
        for shape in reversed(self._shapes):
            self._capture_shape(shape)

    def _capture_shape(self, shape: BatchShape) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._forward(shape)  # Triton compiles, and cuBLAS and NCCL set themselves up, outside the capture
        graph = self._graphs[shape] = torch.cuda.CUDAGraph()
        # NCCL's watchdog and the host tier have threads of their own, whose calls must not end the capture.
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            self._forward(shape)
        torch.cuda.current_stream().wait_stream(self._stream)


def _prefill_attention(arrays: BatchArrays) -> int:
    first_rows, row_counts = arrays.prefill_tiles.T
    return int(arrays.positions[first_rows] @ row_counts.astype(np.int64))


def dummy_batch(page_tables: DevicePageTables, rows: int, sampled: int) -> Batch:
    """Return a batch for a KV cache that holds nothing yet.

    Its requests are as long as any. All use page 0, and each the state slot that has the number of its own slot.
    """
    rows = min(rows, page_tables.slots * page_tables.max_length)
    slots, positions = np.divmod(np.arange(rows, dtype=np.int32), page_tables.max_length)
    begins_page = positions % page_tables.page_size == 0
    return Batch(
        tokens=np.zeros(rows, np.int32),
        positions=positions,
        slots=slots,
        sampled=np.arange(min(sampled, rows), dtype=np.int32),
        page_changes=PageChanges(
            slots=slots[begins_page],
            indices=positions[begins_page] // page_tables.page_size,
            ids=np.zeros((page_tables.pool_count, begins_page.sum()), np.int32),
        ),
        states=RowStates(sources=np.where(positions, slots, NO_STATE), targets=slots)
        if page_tables.has_states
        else None,
    )
