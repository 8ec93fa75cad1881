"""Plain PyTorch on any device: the oracle for the other back ends, and the fallback where none applies."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from kvcache.slabs import KVStorage
from workers.batch import Batch
from workers.distributed.collectives import ProcessGroup
from workers.kernels import compressed
from workers.kernels.formulas import normed, softmax_with_sinks
from workers.kernels.interface import AttentionLayer, CompressedLayer, Expert, NormWeights, PackedWeights, Weights
from workers.kernels.noise import WORD, sample_key, token_bits
from workers.kernels.packing import widened
from workers.messages import Sampling
from workers.model.description import Activation, ActivationKind

QUERY_TILE = 256
"""Queries attended at once, which bounds the memory for scores."""


@dataclass(frozen=True)
class _ReferenceMatrix:
    weights: Weights | PackedWeights
    gate: Weights | PackedWeights | None


class ReferenceKernels:
    """Rows are float32 tensors; they are rounded to the model's type on their way into a matrix or a page."""

    _batch: Batch

    def __init__(self, storage: KVStorage, ranks: ProcessGroup, dtype: torch.dtype, device: torch.device) -> None:
        self.progress = 0
        self._storage, self._ranks, self._dtype, self._device = storage, ranks, dtype, device

    def matrix(self, weights: Weights, gate: Weights | None = None) -> _ReferenceMatrix:
        return _ReferenceMatrix(self._kept(weights), self._kept(gate) if gate else None)

    def experts(self, experts: Sequence[Expert]) -> list[tuple[_ReferenceMatrix, _ReferenceMatrix]]:
        return [
            (_ReferenceMatrix(self._kept(e.up), self._kept(e.gate)), _ReferenceMatrix(self._kept(e.down), None))
            for e in experts
        ]

    def _kept(self, weights: Weights | PackedWeights) -> Weights | PackedWeights:
        def copy(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
            return tensor.to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)

        bias = None if weights.bias is None else self.table(weights.bias)
        if isinstance(weights, PackedWeights):
            return PackedWeights(copy(weights.matrix), bias, copy(weights.scales), weights.packing)
        return Weights(copy(weights.matrix, self._dtype), bias)

    def table(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self._device, torch.float32, copy=True)

    def compile(self, forward: Callable[[], torch.Tensor]) -> Callable[[Batch], torch.Tensor]:
        def run(batch: Batch) -> torch.Tensor:
            self._batch = batch
            return forward()

        return run

    def embed(
        self, embedding: _ReferenceMatrix, tokens: range, scale: float, positions: torch.Tensor | None
    ) -> torch.Tensor:
        index = torch.tensor(self._batch.tokens, device=self._device) - tokens.start
        inside = index.clamp(0, len(tokens) - 1)
        rows = embedding.weights.matrix[inside].float() * scale * (inside == index)[:, None]
        return rows if positions is None else rows + positions[self._batch.positions]

    def look_up(self, table: torch.Tensor) -> torch.Tensor:
        return table[self._batch.tokens]

    def norm(self, hidden_states: torch.Tensor, norm: NormWeights) -> torch.Tensor:
        return normed(hidden_states, norm)

    def add(
        self,
        hidden_states: torch.Tensor,
        update: torch.Tensor,
        update_norm: NormWeights | None = None,
        scales: tuple[float, float] = (1, 1),
    ) -> torch.Tensor:
        return scales[0] * hidden_states + scales[1] * normed(update, update_norm)

    def linear(
        self, rows: torch.Tensor, matrix: _ReferenceMatrix, activation: Activation | None = None
    ) -> torch.Tensor:
        def product(weights: Weights | PackedWeights) -> torch.Tensor:
            plain = widened(weights).to(self._dtype) if isinstance(weights, PackedWeights) else weights.matrix
            result = functional.linear(rows.to(self._dtype), plain).float()
            return result if weights.bias is None else result + weights.bias

        self._progressed()
        result = product(matrix.weights)
        if activation is None:
            return result
        if matrix.gate is None:
            return _curve(result, activation)
        limit = activation.limit
        return _curve(product(matrix.gate).clamp(max=limit), activation) * (
            result.clamp(-limit, limit) + activation.offset
        )

    def moe(
        self,
        rows: torch.Tensor,
        routes: torch.Tensor,
        experts: list[tuple[_ReferenceMatrix, _ReferenceMatrix]],
        activation: Activation,
    ) -> torch.Tensor:
        chosen, weights = routes.chunk(2, dim=1)
        total = torch.zeros_like(rows)
        for index in chosen.unique().long().tolist():
            if 0 <= index < len(experts):
                (up, down), (row, choice) = experts[index], torch.where(chosen == index)
                result = self.linear(self.linear(rows[row], up, activation), down)
                total.index_add_(0, row, result * weights[row, choice, None])
        return total

    def attend(self, qkv: torch.Tensor, layer: AttentionLayer) -> torch.Tensor:
        batch, page_size = self._batch, self._storage.layout.page_size
        heads, count = qkv.unflatten(1, (-1, layer.head_dim)), len(layer.heads.heads)
        queries = self._rotated(normed(heads[:, :count], layer.query_norm), layer.query_cos_sin)
        if layer.writes:
            keys, values = heads[:, count:].chunk(2, dim=1)
            keys = self._rotated(normed(keys, layer.key_norm), layer.key_cos_sin)
            entries = torch.stack([keys, normed(values, layer.value_norm)], dim=1)  # [rows, 2, kv heads, width]
            pages = batch.pages[layer.region.pool, batch.tables + batch.positions // page_size]
            slabs = self._storage.pools[layer.region.pool]
            slabs.write(pages, layer.region, batch.positions % page_size, entries.to(self._dtype))
        tiles = (
            slice(start, min(start + QUERY_TILE, rows.stop))
            for rows in batch.requests()
            for start in range(rows.start, rows.stop, QUERY_TILE)
        )
        return torch.cat([self._attend_tile(queries[tile], tile.start, layer) for tile in tiles]).flatten(1)

    def _rotated(self, heads: torch.Tensor, cos_sin: torch.Tensor | None) -> torch.Tensor:
        if cos_sin is None:
            return heads
        cos, sin = cos_sin[self._batch.positions][:, None].chunk(2, dim=-1)
        first, second = heads.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    def _attend_tile(self, queries: torch.Tensor, row: int, layer: AttentionLayer) -> torch.Tensor:
        self._progressed()
        batch, page_size = self._batch, self._storage.layout.page_size
        start, table = int(batch.positions[row]), int(batch.tables[row])
        stop = start + len(queries)
        window = layer.window or stop
        first = max(0, start - window + 1)
        pages = batch.pages[layer.region.pool, table + first // page_size : table + (stop - 1) // page_size + 1]
        stored = self._storage.pools[layer.region.pool].read(pages, layer.region)
        entries = stored.view(-1, 2, len(layer.heads.kv_heads), layer.head_dim)[first % page_size :][: stop - first]
        seen = torch.arange(first, stop, device=self._device)
        own = seen[start - first :, None]
        visible = (seen <= own) & (seen > own - window)
        # A weight of 0 does not hide a NaN, which would reach the earlier rows, and so pages that others share.
        overflowed = ~entries.isfinite().flatten(1).all(dim=1)
        entries = entries.nan_to_num(0, 0, 0)
        attended = torch.empty_like(queries)
        kv_head_of = layer.heads.kv_head_of()
        for kv_head in range(entries.shape[2]):
            heads = slice(bisect_left(kv_head_of, kv_head), bisect_right(kv_head_of, kv_head))
            keys, values = entries[:, :, kv_head].float().unbind(1)
            scores = queries[:, heads] @ keys.T * layer.scale  # [queries, heads, entries]
            if layer.soft_cap:
                scores = (scores / layer.soft_cap).tanh() * layer.soft_cap
            sinks = None if layer.sinks is None else layer.sinks[heads]
            attended[:, heads] = softmax_with_sinks(scores, visible, sinks) @ values
        return attended.masked_fill((visible & overflowed).any(dim=1)[:, None, None], torch.nan)

    def attend_compressed(self, queries: torch.Tensor, sources: torch.Tensor, layer: CompressedLayer) -> torch.Tensor:
        return compressed.attend(queries, sources, layer, self._batch, self._storage, self._progressed)

    def _progressed(self) -> None:
        self.progress += 1

    def apply(self, function: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor], width: int) -> torch.Tensor:
        return function(*inputs)

    def columns(self, rows: torch.Tensor, columns: range) -> torch.Tensor:
        return rows[:, columns.start : columns.stop]

    def sampled(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states[self._batch.sampled]

    def all_reduce(self, rows: torch.Tensor) -> torch.Tensor:
        return self._ranks.all_reduce(rows)

    def gather(self, rows: torch.Tensor, width: int) -> torch.Tensor:
        return self._ranks.gather(rows, width)

    def sample(self, logits: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> list[int | None]:
        best, tokens = logits.max(dim=-1)
        for row, (sampling, position) in enumerate(zip(samplings, positions, strict=True)):
            if sampling.temperature:
                tokens[row] = _race(logits[row] - best[row], sampling, position)
        return [token if token >= 0 else None for token in torch.where(best.isfinite(), tokens, -1).tolist()]

    def close(self) -> None:
        self._ranks.close()


def _curve(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    if activation.curve is ActivationKind.GELU_TANH:
        return functional.gelu(x, approximate="tanh")
    return x * torch.sigmoid(activation.sharpness * x)


def _race(logits: torch.Tensor, sampling: Sampling, position: int) -> torch.Tensor:
    """`logits` has its maximum at 0."""
    weights = (logits / sampling.temperature).exp().double()
    if sampling.top_k and sampling.top_k < len(weights):
        weights[weights < weights.topk(sampling.top_k).values[-1]] = 0
    if sampling.top_p < 1:
        ranked = weights.sort(descending=True).values
        last = (ranked.cumsum(0) < sampling.top_p * ranked.sum()).sum().clamp(max=len(ranked) - 1)
        weights[weights < ranked[last]] = 0
    weights[weights < sampling.min_p] = 0
    bits = token_bits(sample_key(sampling.seed, position), torch.arange(len(weights), device=weights.device))
    return (weights / -torch.log1p(-(bits.double() + 0.5) / (WORD + 1))).argmax()
