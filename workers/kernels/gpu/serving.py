"""The Triton back end as an engine uses it: with CUDA graphs, and with all kernels compiled before any request."""

import logging
import os
from collections.abc import Callable
from functools import partial

import torch

from kvcache.slabs import KVStorage
from workers.batch import MAX_PROMPT_LOGPROB_ROWS, Batch
from workers.distributed.collectives import ProcessGroup
from workers.kernels.gpu import triton_cache
from workers.kernels.gpu.backend import TritonKernels
from workers.kernels.gpu.chip import Chip
from workers.kernels.gpu.device_batch import BatchShape
from workers.kernels.gpu.graphs import (
    StepGraphs,
    dummy_batch,
    graph_shapes,
    pooling_graph_shapes,
    verification_graph_shapes,
)
from workers.kernels.gpu.matmul import TILING_ROWS
from workers.kernels.gpu.needs import max_decode_span
from workers.kernels.gpu.pages import DevicePageTables
from workers.kernels.interface import PenalisedRow
from workers.kernels.working_memory import most_rows
from workers.messages import Sampling
from workers.model.description import find
from workers.model.tensors import Linear
from workers.spec import EngineSpec

logger = logging.getLogger("muntin")


class ServingKernels(TritonKernels):
    """Captures CUDA graphs for `TritonKernels`, and warms it up."""

    def __init__(self, storage: KVStorage, group: ProcessGroup, spec: EngineSpec) -> None:
        page_tables = DevicePageTables(
            storage, slots=spec.geometry.max_running_requests, max_length=spec.model.max_length
        )
        super().__init__(page_tables, group, getattr(torch, spec.dtype), Chip.of(storage.device))
        self._storage = storage
        self._spec = spec
        self._most_rows = most_rows(spec.model, spec.geometry.max_running_requests, spec.geometry.requested_prefill)
        if spec.geometry.offloads_experts:
            self._experts_device = torch.device("cpu")
        triton_cache.install()
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns that its default will change

    def compile(self, forward: Callable[[], torch.Tensor]) -> Callable[[Batch], torch.Tensor]:
        """Capture the CUDA graphs and warm up. Both write to the KV cache, so it must be empty."""
        model = self._spec.model
        running = self._spec.geometry.max_running_requests
        if model.pooler:
            shapes = pooling_graph_shapes(running, self._most_rows, model.pooler.reads_one_token)
        else:
            shapes = self._step_shapes()
        width = model.hidden if model.pooler else model.vocabulary
        self.graphs = StepGraphs(partial(self.run, forward), shapes, self.page_tables, width)
        run = super().compile(forward)
        torch.set_num_threads(1)  # The weights are loaded. To wake more threads would only slow a step's small copies.
        if self._device.type == "cuda":
            self.warm_up(run)
            free, _ = torch.cuda.mem_get_info()
            held = torch.cuda.memory_reserved()
            logger.info("%s: this rank holds %d MiB, and %d MiB are free.", self._device, held >> 20, free >> 20)
        for counters in self._counters:
            counters.clear()
        return run

    def compile_drafter(self, forward: Callable[[], torch.Tensor]) -> Callable[[Batch], torch.Tensor]:
        """Do the same for an MTP drafter. An MTP layer follows every kind of step, and an assistant only decodes."""
        model = self._spec.model
        shapes = self._step_shapes()
        if not model.mtp:
            shapes = [shape for shape in shapes if not shape.prefill_tiles and shape.decode_span == 1]
        self.drafter_graphs = StepGraphs(
            partial(self.run, forward), shapes, self.page_tables, model.vocabulary, beside=self.graphs
        )
        if self._device.type == "cuda" and model.mtp:  # Only that can have a pass that is too long for a graph.
            for rows in (*TILING_ROWS, self._most_rows):
                self._launch(forward, graphs=None, batch=self._dummy_batch(rows))
        return super().compile_drafter(forward)

    def warm_up(self, run: Callable[[Batch], torch.Tensor]) -> None:
        """Run the largest batch and, for a model that generates, the penalties, the sampler and a page move.

        A lack of memory then fails the model's load, and no request has to wait for the compiler.
        """
        if any(linear.packing for linear in find(self._spec.model, Linear)):
            self._compile_every_tiling(run)
        if self._spec.model.pooler:
            run(self._dummy_batch(self._most_rows))
            return
        geometry = self._spec.geometry
        running = geometry.max_running_requests
        for rows, sampled in ((running + geometry.effective_prefill, running), (1, 1)):
            logits = run(dummy_batch(self.page_tables, rows=rows, sampled=sampled))
        counts = torch.zeros_like(logits, dtype=torch.int32)
        self.penalise(logits, counts, [PenalisedRow(row=0, slot=0, sampling=Sampling())])
        self.sample(logits, [Sampling()], [0])
        self._storage.move([{0: 0} for _ in self._storage.layout.pools])

    def _step_shapes(self) -> list[BatchShape]:
        """Return the shapes that get a graph in a model that generates."""
        running = self._spec.geometry.max_running_requests
        shapes = graph_shapes(running, prefill=self._spec.geometry.requested_prefill)
        if draft_tokens := self._spec.speculation.max_tokens:
            shapes += verification_graph_shapes(running, max_decode_span(self._spec.model, draft_tokens))
        return shapes

    def _compile_every_tiling(self, run: Callable[[Batch], torch.Tensor]) -> None:
        """Launch each variant of the packed layers' kernel, whatever the prefill limit, which a rebuild may raise."""
        graphs, self.graphs = self.graphs, None  # A graph would pad the step.
        for rows in TILING_ROWS:
            run(self._dummy_batch(rows))
        self.graphs = graphs

    def _dummy_batch(self, rows: int) -> Batch:
        """Return a batch of up to `rows` rows, of which as many are sampled or pooled as in any real step."""
        geometry = self._spec.geometry
        pooler = self._spec.model.pooler
        most_sampled = geometry.max_running_requests
        if not pooler:
            most_sampled += min(geometry.requested_prefill, MAX_PROMPT_LOGPROB_ROWS)
        elif not pooler.reads_one_token:
            most_sampled = rows
        return dummy_batch(self.page_tables, rows=rows, sampled=min(rows, most_sampled))
