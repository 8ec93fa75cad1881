"""CUDA graphs for short steps, with or without prompt tokens, whose time would otherwise go to launching kernels.

A graph holds the addresses of the weights, of its padded `DeviceBatch` and of the page tables. A rebuild moves none of
these, so the graphs outlive it. Without CUDA, the same padded batches are run eagerly.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch

from workers.batch import Batch, PageChanges
from workers.kernels.gpu.device_batch import TILE_ROWS, BatchArrays, BatchShape, DeviceBatch
from workers.kernels.gpu.needs import decode_graph_rows, mixed_graph_rows
from workers.kernels.gpu.pages import DevicePageTables

PROMPTS_PER_GRAPH = 8
"""A graph is sure to have room for this many prompts. Room for more would mean more programs that find no work."""

MAX_GRAPH_ATTENTION = 1 << 23
"""The most pairs of a prompt's token and an earlier one in a graph, where the watchdog sees no progress until the end.

A step with more takes longer than its launches even on the fastest cards, and can take many seconds on the slowest.
"""


def graph_shapes(running: int, prefill: int) -> list[BatchShape]:
    """Return the shapes that get a graph, given the most running requests and the most prompt tokens of a step."""
    shapes = [
        BatchShape(rows=rows, sampled=rows, requests=rows, decode_tiles=rows, prefill_tiles=0)
        for rows in decode_graph_rows(running)
    ]
    for rows in mixed_graph_rows(running, prefill):
        requests = min(rows, running)
        tiles = rows // TILE_ROWS + min(requests, PROMPTS_PER_GRAPH)
        shapes.append(
            BatchShape(rows=rows, sampled=requests, requests=requests, decode_tiles=requests, prefill_tiles=tiles)
        )
    return shapes


class StepGraphs:
    """One CUDA graph for each of a range of shapes. A batch is padded to the smallest that holds it.

    Every rank has the same shapes and picks among them by the batch alone, because NCCL needs the ranks to agree.
    """

    def __init__(
        self,
        run: Callable[[DeviceBatch], torch.Tensor],
        shapes: Iterable[BatchShape],
        page_tables: DevicePageTables,
        vocabulary: int,
    ) -> None:
        """Capture the graphs, which overwrites the first page of each pool."""
        self._run = run
        self._batches = {shape: DeviceBatch(shape, page_tables, page_tables.max_length) for shape in sorted(shapes)}
        most_sampled = max(shape.sampled for shape in self._batches)
        self._logits = torch.empty(most_sampled, vocabulary, device=page_tables.device)
        self._graphs: dict[BatchShape, torch.cuda.CUDAGraph] = {}
        example = dummy_batch(page_tables, rows=1, sampled=1)
        page_tables.update(example.page_changes)
        for device_batch in self._batches.values():
            device_batch.fill(BatchArrays.of(example, page_tables.width))
        if page_tables.device.type == "cuda":
            self._capture()

    def replay(self, arrays: BatchArrays) -> torch.Tensor | None:
        """Run a batch and return its logits, which are valid until the next replay. None means that no graph fits."""
        needed = arrays.shape
        shape = next((shape for shape in self._batches if shape.rows >= needed.rows and shape.holds(needed)), None)
        if shape is None or _prefill_attention(arrays) > MAX_GRAPH_ATTENTION:
            return None
        self._batches[shape].fill(arrays)
        if self._graphs:
            self._graphs[shape].replay()
        else:
            self._forward(shape)
        return self._logits[: needed.sampled]

    def close(self) -> None:
        """Release the graphs. NCCL cannot be shut down while a graph holds its collectives."""
        self._graphs.clear()

    def _forward(self, shape: BatchShape) -> None:
        self._logits[: shape.sampled].copy_(self._run(self._batches[shape]))

    def _capture(self) -> None:
        """Capture every shape. The graphs share one memory pool: no two run at once, and none leaves a result in it."""
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        for shape in reversed(self._batches):
            with torch.cuda.stream(stream):
                self._forward(shape)  # Triton compiles, and cuBLAS and NCCL set themselves up, outside the capture
            graph = self._graphs[shape] = torch.cuda.CUDAGraph()
            # NCCL's watchdog and the host tier have threads of their own, whose calls must not end the capture.
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                self._forward(shape)
        torch.cuda.current_stream().wait_stream(stream)


def _prefill_attention(arrays: BatchArrays) -> int:
    first_rows, row_counts = arrays.prefill_tiles.T
    return int(arrays.positions[first_rows] @ row_counts.astype(np.int64))


def dummy_batch(page_tables: DevicePageTables, rows: int, sampled: int) -> Batch:
    """Return a batch for a KV cache that holds nothing yet. Its requests are as long as any, and all use page 0."""
    rows = min(rows, page_tables.slots * page_tables.max_length)
    slots, positions = np.divmod(np.arange(rows, dtype=np.int32), page_tables.max_length)
    begins_page = positions % page_tables.page_size == 0
    return Batch(
        tokens=np.zeros(rows, np.int32),
        positions=positions,
        slots=slots,
        sampled=np.arange(sampled, dtype=np.int32),
        page_changes=PageChanges(
            slots=slots[begins_page],
            indices=positions[begins_page] // page_tables.page_size,
            ids=np.zeros((page_tables.pool_count, begins_page.sum()), np.int32),
        ),
    )
