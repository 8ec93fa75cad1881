"""The Triton back end as an engine uses it: with CUDA graphs, and with all kernels compiled before any request."""

import logging
import os
from collections.abc import Callable
from functools import partial

import torch

from kvcache.slabs import KVStorage
from workers.batch import Batch
from workers.distributed.collectives import ProcessGroup
from workers.kernels.gpu import triton_cache
from workers.kernels.gpu.backend import TritonKernels
from workers.kernels.gpu.chip import Chip
from workers.kernels.gpu.graphs import DecodeGraphs, dummy_batch
from workers.kernels.gpu.needs import MAX_GRAPH_ROWS
from workers.messages import Sampling
from workers.spec import EngineSpec

logger = logging.getLogger("muntin")


class ServingKernels(TritonKernels):
    """Adds CUDA graphs for decode and a warm-up to `TritonKernels`."""

    _graphs: DecodeGraphs

    def __init__(self, storage: KVStorage, group: ProcessGroup, spec: EngineSpec) -> None:
        super().__init__(storage, group, getattr(torch, spec.dtype), Chip.of(storage.device))
        self._spec = spec
        triton_cache.install()
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns that its default will change

    def compile(self, forward: Callable[[], torch.Tensor]) -> Callable[[Batch], torch.Tensor]:
        """Capture the CUDA graphs and warm up. Both write to the KV cache, so it must be empty."""
        model = self._spec.model
        running = self._spec.geometry.max_running_requests
        logits = torch.empty(min(running, MAX_GRAPH_ROWS), model.vocabulary, device=self._device)
        self._graphs = DecodeGraphs(partial(self.run, forward), self._storage, logits, model.max_length)
        run_eagerly = super().compile(forward)

        def run(batch: Batch) -> torch.Tensor:
            self.progress += 1
            return self._graphs.replay(batch) if self._graphs.can_replay(batch) else run_eagerly(batch)

        if self._device.type == "cuda":
            self.warm_up(run)
            free, _ = torch.cuda.mem_get_info()
            held = torch.cuda.memory_reserved()
            logger.info("%s: this rank holds %d MiB, and %d MiB are free.", self._device, held >> 20, free >> 20)
        return run

    def warm_up(self, run: Callable[[Batch], torch.Tensor]) -> None:
        """Run the largest and the smallest batch, the sampler and a page move.

        A lack of memory then fails the model's load, and no request has to wait for the compiler.
        """
        geometry = self._spec.geometry
        max_length = self._spec.model.max_length
        running = geometry.max_running_requests
        for rows, sampled in ((running + geometry.effective_prefill, running), (1, 1)):
            logits = run(dummy_batch(self._storage, rows=rows, sampled=sampled, max_length=max_length))
        self.sample(logits, [Sampling()], [0])
        self._storage.move([{0: 0} for _ in self._storage.layout.pools])

    def close(self) -> None:
        self._graphs.close()
        super().close()
