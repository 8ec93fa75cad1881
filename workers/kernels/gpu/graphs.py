"""CUDA graphs for decode-only steps, whose time would otherwise go to launching kernels.

A graph holds the addresses of the weights, of its padded `DeviceBatch` and of the tables of page addresses.
A rebuild moves none of these, so the graphs outlive it. Without CUDA, the same padded batches are run eagerly.
"""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch

from kvcache.slabs import KVStorage
from workers.batch import Batch
from workers.kernels.gpu import pages
from workers.kernels.gpu.device_batch import DeviceBatch, is_decode_only
from workers.kernels.gpu.needs import MAX_GRAPH_PAGES


class DecodeGraphs:
    """One CUDA graph for each of a range of batch sizes. A batch is padded to the next size.

    Every rank has the same sizes and picks among them by the batch alone, because NCCL needs the ranks to agree.
    """

    def __init__(
        self, run: Callable[[DeviceBatch], torch.Tensor], storage: KVStorage, logits: torch.Tensor, max_length: int
    ) -> None:
        """Capture the graphs, which overwrites the first page of each pool. `logits` has room for the largest batch."""
        self._run = run
        self._storage = storage
        self._logits = logits
        self._sizes = _capture_sizes(len(logits))
        example = dummy_batch(storage, rows=1, sampled=1, max_length=1)
        self._page_tables = pages.empty_tables(storage, MAX_GRAPH_PAGES)
        self._device_batches = {
            size: DeviceBatch(example, self._page_tables, max_length, rows=size) for size in self._sizes
        }
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        pages.fill_tables(example, storage, self._page_tables)
        if storage.device.type == "cuda":
            self._capture()

    def can_replay(self, batch: Batch) -> bool:
        return len(batch) <= self._sizes[-1] and batch.pages.shape[1] <= MAX_GRAPH_PAGES and is_decode_only(batch)

    def replay(self, batch: Batch) -> torch.Tensor:
        """Run a decode-only batch and return its logits, which are valid until the next replay."""
        size = self._sizes[bisect_left(self._sizes, len(batch))]
        self._device_batches[size].refill(batch)
        pages.fill_tables(batch, self._storage, self._page_tables)
        if self._graphs:
            self._graphs[size].replay()
        else:
            self._forward(size)
        return self._logits[: len(batch)]

    def close(self) -> None:
        """Release the graphs. NCCL cannot be shut down while a graph holds its collectives."""
        self._graphs.clear()

    def _forward(self, size: int) -> None:
        self._logits[:size].copy_(self._run(self._device_batches[size]))

    def _capture(self) -> None:
        """Capture every size. The graphs share one memory pool: no two run at once, and none leaves a result in it."""
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        for size in reversed(self._sizes):
            with torch.cuda.stream(stream):
                self._forward(size)  # Triton compiles, and cuBLAS and NCCL set themselves up, outside the capture
            graph = self._graphs[size] = torch.cuda.CUDAGraph()
            # NCCL's watchdog and the host tier have threads of their own, whose calls must not end the capture.
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                self._forward(size)
        torch.cuda.current_stream().wait_stream(stream)


def dummy_batch(storage: KVStorage, rows: int, sampled: int, max_length: int) -> Batch:
    """Return a batch for a KV cache that holds nothing yet. Its requests have `max_length` rows, and all use page 0."""
    requests, positions = np.divmod(np.arange(rows, dtype=np.int32), max_length)
    page_ids = np.zeros((len(storage.layout.pools), rows + max_length), np.int32)
    return Batch(
        tokens=np.zeros(rows, np.int32),
        positions=positions,
        table_starts=requests,
        pages=page_ids,
        sampled=np.arange(sampled, dtype=np.int32),
    )


def _capture_sizes(max_rows: int) -> list[int]:
    """Return the batch sizes that get a graph: 1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on, up to `max_rows`."""
    powers_of_two = {2**power for power in range(max_rows.bit_length())}
    sizes = powers_of_two | {24 * size for size in powers_of_two}
    return [*sorted(size for size in sizes if size < max_rows), max_rows]
