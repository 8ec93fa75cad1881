"""Gemma 4's per-layer embeddings (PLE), and the block through which a layer takes its own in."""

from math import sqrt

import torch

from workers.kernels.formulas import normed
from workers.kernels.interface import Rows
from workers.layers.loader import WeightLoader
from workers.model.description import PerLayerEmbeddings, PerLayerInput


class PerLayerEmbedder:
    """Computes the embeddings of all layers at once, before the first layer. Its table is sharded by vocabulary."""

    def __init__(self, embeddings: PerLayerEmbeddings, loader: WeightLoader) -> None:
        self._kernels = loader.kernels
        self._vocabulary_shard = embeddings.table.rows
        self._hidden_size = embeddings.projection.inputs
        self._per_layer_size = embeddings.norm.width
        self._total_size = embeddings.table.inputs  # layers * per_layer_size
        self._norm = loader.norm(embeddings.norm)
        self._table = loader.matrix(embeddings.table)
        self._projection = loader.linear(embeddings.projection)

    def __call__(self, embedded: Rows) -> list[Rows]:
        """Return one [tokens, per_layer_size] view for each layer, given the tokens' main embeddings."""
        kernels = self._kernels
        size = self._per_layer_size
        looked_up = kernels.all_reduce(kernels.embed(self._table, self._vocabulary_shard, size**0.5, None))
        projected = self._projection(embedded)  # [tokens, layers * per_layer_size]
        combined = kernels.apply(self._combine, [projected, looked_up], self._total_size)
        return [kernels.columns(combined, range(start, start + size)) for start in range(0, self._total_size, size)]

    def _combine(self, projected: torch.Tensor, looked_up: torch.Tensor) -> torch.Tensor:
        by_layer = projected.unflatten(1, (-1, self._per_layer_size)) * self._hidden_size**-0.5
        return (normed(by_layer, self._norm).flatten(1) + looked_up) / sqrt(2)


class PerLayerInputBlock:
    """Gates a layer's embedding by the hidden states. Every rank computes all of it, so it needs no all-reduce."""

    def __init__(self, block: PerLayerInput, loader: WeightLoader) -> None:
        self._kernels = loader.kernels
        self._activation = block.activation
        self._per_layer_size = block.gate.outputs
        self._gate_proj = loader.linear(block.gate)
        self._output_proj = loader.linear(block.output)

    def __call__(self, hidden_states: Rows, embedding: Rows) -> Rows:
        gate = self._gate_proj(hidden_states, self._activation)  # [tokens, per_layer_size]
        gated = self._kernels.apply(torch.mul, [gate, embedding], self._per_layer_size)
        return self._output_proj(gated)  # [tokens, hidden]
