"""The `Kernels` interface, implemented with Triton. Dense matrix products go through PyTorch to cuBLAS."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from workers.batch import Batch
from workers.distributed.collectives import ProcessGroup
from workers.kernels.gpu import attention, compressed, heads, hyper_connections, penalties, router, rowwise, sampling
from workers.kernels.gpu.assembler import prefer_newer_ptxas
from workers.kernels.gpu.chip import Chip
from workers.kernels.gpu.device_batch import BatchArrays, DeviceBatch
from workers.kernels.gpu.graphs import StepGraphs
from workers.kernels.gpu.moe import StackedExperts, fused_moe
from workers.kernels.gpu.pages import DevicePageTables
from workers.kernels.hyper_connections import ReadStreams, WeighStreams, WriteStreams
from workers.kernels.interface import AttentionLayer, CompressedLayer, Expert, NormWeights, PenalisedRow
from workers.kernels.packing import Weights, concatenate
from workers.kernels.router import ChooseExperts
from workers.kernels.timeline import Timeline
from workers.messages import Sampling
from workers.model.description import Activation


@dataclass(frozen=True)
class _TritonMatrix:
    """A linear layer's weights on the device. A gated layer's gate and up projections are fused into one matrix."""

    matrix: torch.Tensor  # the gate's outputs come first
    bias: torch.Tensor | None
    gated: bool


class TritonKernels:
    """Queues a forward pass on the GPU, as a CUDA graph or kernel by kernel. `Kernels` documents each operation.

    Rows are tensors whose columns are contiguous. The hidden states are float32, and the rest has the model's dtype.
    """

    is_asynchronous = True
    _device_batch: DeviceBatch

    def __init__(self, page_tables: DevicePageTables, group: ProcessGroup, dtype: torch.dtype, chip: Chip) -> None:
        prefer_newer_ptxas(chip)
        self.page_tables = page_tables
        self.graphs: StepGraphs | None = None
        self._group = group
        self._dtype = dtype
        self._chip = chip
        self._device = page_tables.device
        self._page_size = page_tables.page_size
        self._timeline = Timeline(self._device)
        self._last_sampled = torch.zeros(page_tables.slots, dtype=torch.int32, device=self._device)

    @property
    def progress(self) -> int:
        return self._timeline.finished

    def matrix(self, parts: Sequence[Weights], gate: Weights | None = None) -> _TritonMatrix:
        weights = concatenate(list(parts))

        def stacked(parts: list[torch.Tensor]) -> torch.Tensor:
            whole = torch.empty(len(parts), *parts[0].shape, dtype=self._dtype, device=self._device)
            for place, part in zip(whole, parts, strict=True):
                place.copy_(part)
            return whole.flatten(0, 1)

        parts = [gate, weights] if gate else [weights]
        biases = [part.bias for part in parts if part.bias is not None]
        return _TritonMatrix(
            matrix=stacked([part.matrix for part in parts]),
            bias=stacked(biases) if biases else None,
            gated=bool(gate),
        )

    def experts(self, experts: Sequence[Expert]) -> StackedExperts:
        return StackedExperts.of(experts, self._dtype, self._device)

    def table(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self._device, torch.float32, copy=True, memory_format=torch.contiguous_format)

    def compile(self, forward: Callable[[], torch.Tensor]) -> Callable[[Batch], torch.Tensor]:
        def run(batch: Batch) -> torch.Tensor:
            self.page_tables.update(batch.page_changes)
            arrays = BatchArrays.of(batch, self.page_tables.width)
            logits = self.graphs.replay(arrays) if self.graphs else None
            if logits is None:
                device_batch = DeviceBatch(arrays.shape, self.page_tables, max_length=int(batch.positions.max()) + 1)
                device_batch.fill(arrays)
                logits = self.run(forward, device_batch).float()
            self._timeline.note_work()
            return logits

        return run

    def run(self, forward: Callable[[], torch.Tensor], device_batch: DeviceBatch) -> torch.Tensor:
        """Run the forward pass on a batch that is on the device already. This is what a CUDA graph captures."""
        self._device_batch = device_batch
        self._group.broadcast(self._last_sampled)  # Only rank 0 samples.
        sampling.fill_placeholders(device_batch.tokens, self._last_sampled)
        return forward()

    def embed(
        self, embedding: _TritonMatrix, tokens: range, scale: float, positions: torch.Tensor | None
    ) -> torch.Tensor:
        index = self._device_batch.tokens - tokens.start
        clamped = index.clamp(0, len(tokens) - 1)
        row_scales = (clamped == index) * scale  # 0 for a token in another rank's part of the vocabulary
        rows = embedding.matrix.index_select(0, clamped).float() * row_scales[:, None]
        return rows if positions is None else rows + positions.index_select(0, self._device_batch.positions)

    def look_up(self, table: torch.Tensor) -> torch.Tensor:
        return table.index_select(0, self._device_batch.tokens)

    def norm(self, hidden_states: torch.Tensor, norm: NormWeights) -> torch.Tensor:
        return rowwise.add_normed(hidden_states=None, update=hidden_states, norm=norm, scales=(0, 1), dtype=self._dtype)

    def add(
        self,
        hidden_states: torch.Tensor,
        update: torch.Tensor,
        update_norm: NormWeights | None = None,
        scales: tuple[float, float] = (1, 1),
    ) -> torch.Tensor:
        return rowwise.add_normed(hidden_states, update, norm=update_norm, scales=scales, dtype=torch.float32)

    def linear(self, rows: torch.Tensor, matrix: _TritonMatrix, activation: Activation | None = None) -> torch.Tensor:
        self._timeline.note_work()
        result = functional.linear(rows.to(self._dtype), matrix.matrix, matrix.bias)
        return rowwise.activate(result, activation, matrix.gated) if activation else result

    def moe(
        self, rows: torch.Tensor, routes: torch.Tensor, experts: StackedExperts, activation: Activation
    ) -> torch.Tensor:
        return fused_moe(rows.to(self._dtype), routes, experts, activation, self._chip)

    def attend(self, qkv: torch.Tensor, layer: AttentionLayer) -> torch.Tensor:
        queries = heads.norm_rope_and_cache(qkv.to(self._dtype), layer, self._device_batch, self._page_size)
        return attention.attend(queries, layer, self._device_batch, self._page_size, self._chip).flatten(1)

    def attend_compressed(self, queries: torch.Tensor, sources: torch.Tensor, layer: CompressedLayer) -> torch.Tensor:
        queries = queries.to(self._dtype)
        sources = sources.to(self._dtype)
        return compressed.attend(queries, sources, layer, self._device_batch, self._page_size, self._chip)

    def apply(self, function: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor], width: int) -> torch.Tensor:
        match function:
            case ChooseExperts():
                return router.choose_experts(function, self._device_batch, *inputs)
            case WeighStreams():
                return hyper_connections.weigh_streams(function, *inputs)
            case ReadStreams() | WriteStreams():
                return hyper_connections.combine_streams(function.streams, *inputs)
        return function(*(rows.float() for rows in inputs)).contiguous()

    def columns(self, rows: torch.Tensor, columns: range) -> torch.Tensor:
        return rows[:, columns.start : columns.stop]

    def select_sampled(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states.index_select(0, self._device_batch.sampled)

    def all_reduce(self, rows: torch.Tensor) -> torch.Tensor:
        return self._group.all_reduce(rows)

    def gather(self, rows: torch.Tensor, width: int) -> torch.Tensor:
        return self._group.gather(rows, width)

    def penalise(self, logits: torch.Tensor, counts: torch.Tensor, rows: Sequence[PenalisedRow]) -> None:
        penalties.penalise(logits, counts, rows)

    def sample(self, logits: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> torch.Tensor:
        if len(logits):
            sampling.sample(logits, samplings, positions, target=self._last_sampled)
        return self._last_sampled[: len(logits)]

    def close(self) -> None:
        if self.graphs:
            self.graphs.close()
        self._group.close()
