"""The kernel interface on Triton. Dense products are PyTorch's, and so cuBLAS's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from kvcache.slabs import KVStorage
from workers.batch import Batch
from workers.distributed.collectives import ProcessGroup
from workers.kernels.gpu import attention, compressed, heads, pages, rowwise, sampling
from workers.kernels.gpu.chip import Chip
from workers.kernels.gpu.device_batch import DeviceBatch
from workers.kernels.gpu.moe import Experts, fused_moe
from workers.kernels.interface import AttentionLayer, CompressedLayer, Expert, NormWeights, Weights
from workers.messages import Sampling
from workers.model.description import Activation


@dataclass(frozen=True)
class _TritonMatrix:
    matrix: torch.Tensor  # the gate's outputs come first
    bias: torch.Tensor | None
    gated: bool


class TritonKernels:
    """Rows are tensors whose columns are adjacent. The stream is float32, and the rest has the model's type."""

    _step: DeviceBatch

    def __init__(self, storage: KVStorage, ranks: ProcessGroup, dtype: torch.dtype, chip: Chip) -> None:
        self.progress = 0
        self._storage, self._ranks, self._dtype, self._chip = storage, ranks, dtype, chip
        self._device, self._page_size = storage.device, storage.layout.page_size
        storage.move_pages = pages.move

    def matrix(self, weights: Weights, gate: Weights | None = None) -> _TritonMatrix:
        def stacked(parts: list[torch.Tensor]) -> torch.Tensor:
            whole = torch.empty(len(parts), *parts[0].shape, dtype=self._dtype, device=self._device)
            for place, part in zip(whole, parts, strict=True):
                place.copy_(part)
            return whole.flatten(0, 1)

        parts = [gate, weights] if gate else [weights]
        biases = [part.bias for part in parts if part.bias is not None]
        return _TritonMatrix(stacked([part.matrix for part in parts]), stacked(biases) if biases else None, bool(gate))

    def experts(self, experts: Sequence[Expert]) -> Experts:
        return Experts.of(experts, self._dtype, self._device)

    def table(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self._device, torch.float32, copy=True, memory_format=torch.contiguous_format)

    def compile(self, forward: Callable[[], torch.Tensor]) -> Callable[[Batch], torch.Tensor]:
        def run(batch: Batch) -> torch.Tensor:
            tables = pages.tables(self._storage, batch.pages.shape[1])
            pages.locate(batch, self._storage, tables)
            return self.run(forward, DeviceBatch(batch, tables, int(batch.positions.max()) + 1)).float()

        return run

    def run(self, forward: Callable[[], torch.Tensor], step: DeviceBatch) -> torch.Tensor:
        self._step = step
        return forward()

    def embed(
        self, embedding: _TritonMatrix, tokens: range, scale: float, positions: torch.Tensor | None
    ) -> torch.Tensor:
        index = self._step.tokens - tokens.start
        inside = index.clamp(0, len(tokens) - 1)
        rows = embedding.matrix.index_select(0, inside).float() * ((inside == index) * scale)[:, None]
        return rows if positions is None else rows + positions.index_select(0, self._step.positions)

    def look_up(self, table: torch.Tensor) -> torch.Tensor:
        return table.index_select(0, self._step.tokens)

    def norm(self, hidden_states: torch.Tensor, norm: NormWeights) -> torch.Tensor:
        return rowwise.add_normed(None, hidden_states, norm, (0, 1), self._dtype)

    def add(
        self,
        hidden_states: torch.Tensor,
        update: torch.Tensor,
        update_norm: NormWeights | None = None,
        scales: tuple[float, float] = (1, 1),
    ) -> torch.Tensor:
        return rowwise.add_normed(hidden_states, update, update_norm, scales, torch.float32)

    def linear(self, rows: torch.Tensor, matrix: _TritonMatrix, activation: Activation | None = None) -> torch.Tensor:
        self.progress += 1
        result = functional.linear(rows.to(self._dtype), matrix.matrix, matrix.bias)
        return rowwise.activate(result, activation, matrix.gated) if activation else result

    def moe(self, rows: torch.Tensor, routes: torch.Tensor, experts: Experts, activation: Activation) -> torch.Tensor:
        return fused_moe(rows.to(self._dtype), routes, experts, activation, self._chip)

    def attend(self, qkv: torch.Tensor, layer: AttentionLayer) -> torch.Tensor:
        queries = heads.prepare(qkv.to(self._dtype), layer, self._step, self._page_size)
        return attention.attend(queries, layer, self._step, self._page_size, self._chip).flatten(1)

    def attend_compressed(self, queries: torch.Tensor, sources: torch.Tensor, layer: CompressedLayer) -> torch.Tensor:
        queries, sources = queries.to(self._dtype), sources.to(self._dtype)
        return compressed.attend(queries, sources, layer, self._step, self._page_size, self._chip)

    def apply(self, function: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor], width: int) -> torch.Tensor:
        return function(*(rows.float() for rows in inputs)).contiguous()

    def columns(self, rows: torch.Tensor, columns: range) -> torch.Tensor:
        return rows[:, columns.start : columns.stop]

    def sampled(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states.index_select(0, self._step.sampled)

    def all_reduce(self, rows: torch.Tensor) -> torch.Tensor:
        return self._ranks.all_reduce(rows)

    def gather(self, rows: torch.Tensor, width: int) -> torch.Tensor:
        return self._ranks.gather(rows, width)

    def sample(self, logits: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> list[int | None]:
        return sampling.fetch(sampling.sample(logits, samplings, positions)) if len(logits) else []

    def close(self) -> None:
        self._ranks.close()
