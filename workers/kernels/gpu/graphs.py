"""CUDA graphs for the steps that only decode, whose time would otherwise go to launching kernels.

A graph holds the addresses of the weights, of its padded `DeviceBatch` and of the tables of page addresses.
A rebuild moves none of these, so the graphs outlive it. Without CUDA, the same padded steps are run as they are.
"""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch

from kvcache.slabs import KVStorage
from workers.batch import Batch
from workers.kernels.gpu import pages
from workers.kernels.gpu.device_batch import DeviceBatch, only_decodes
from workers.kernels.gpu.needs import GRAPH_PAGES


class DecodeGraphs:
    """Every rank has the same sizes, and picks among them by the batch alone: NCCL needs that."""

    def __init__(
        self, run: Callable[[DeviceBatch], torch.Tensor], storage: KVStorage, logits: torch.Tensor, longest: int
    ) -> None:
        """`logits` has room for the largest step. The first page of each pool is overwritten."""
        self._run, self._storage, self._logits = run, storage, logits
        self._sizes, example = _sizes(len(logits)), dummy_batch(storage, rows=1, sampled=1, longest=1)
        self._pages = pages.tables(storage, GRAPH_PAGES)
        self._steps = {size: DeviceBatch(example, self._pages, longest, size) for size in self._sizes}
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        pages.locate(example, storage, self._pages)
        if storage.device.type == "cuda":
            self._capture()

    def takes(self, batch: Batch) -> bool:
        return len(batch) <= self._sizes[-1] and batch.pages.shape[1] <= GRAPH_PAGES and only_decodes(batch)

    def replay(self, batch: Batch) -> torch.Tensor:
        size = self._sizes[bisect_left(self._sizes, len(batch))]
        self._steps[size].refill(batch)
        pages.locate(batch, self._storage, self._pages)
        if self._graphs:
            self._graphs[size].replay()
        else:
            self._work(size)
        return self._logits[: len(batch)]

    def close(self) -> None:
        """NCCL cannot be shut down while a graph holds its collectives."""
        self._graphs.clear()

    def _work(self, size: int) -> None:
        self._logits[:size].copy_(self._run(self._steps[size]))

    def _capture(self) -> None:
        """The graphs share their memory: no two run at once, and none leaves a result in it."""
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        for size in reversed(self._sizes):
            with torch.cuda.stream(stream):
                self._work(size)  # Triton compiles, and cuBLAS and NCCL set themselves up, outside the capture
            graph = self._graphs[size] = torch.cuda.CUDAGraph()
            # NCCL's watchdog and the host tier have threads of their own, whose calls must not end the capture.
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                self._work(size)
        torch.cuda.current_stream().wait_stream(stream)


def dummy_batch(storage: KVStorage, rows: int, sampled: int, longest: int) -> Batch:
    """A batch for a cache that holds nothing yet. Its requests have `longest` rows, and all use page 0."""
    requests, positions = np.divmod(np.arange(rows, dtype=np.int32), longest)
    page_ids = np.zeros((len(storage.layout.pools), rows + longest), np.int32)
    return Batch(np.zeros(rows, np.int32), positions, requests, page_ids, np.arange(sampled, dtype=np.int32))


def _sizes(most: int) -> list[int]:
    """1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on."""
    sizes = {2**power for power in range(most.bit_length())} | {24 * 2**power for power in range(most.bit_length())}
    return [*sorted(size for size in sizes if size < most), most]
