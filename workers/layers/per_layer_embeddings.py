"""Per-layer embeddings, and the block that takes one in. Every rank computes the whole of that block."""

from math import sqrt

import torch

from workers.kernels.formulas import normed
from workers.kernels.interface import Rows
from workers.layers.loader import Loader
from workers.model.description import LayerEmbeddings, LayerInput


class LayerEmbedder:
    def __init__(self, embeddings: LayerEmbeddings, load: Loader) -> None:
        self._kernels, self._described, self._norm = load.kernels, embeddings, load.norm(embeddings.norm)
        self._table, self._projection = load.matrix(embeddings.table), load.matrix(embeddings.projection)

    def __call__(self, embedded: Rows) -> list[Rows]:
        """One for each layer."""
        k, table, width = self._kernels, self._described.table, self._described.norm.width
        looked_up = k.all_reduce(k.embed(self._table, table.rows, width**0.5, None))
        both = k.apply(self._combine, [k.linear(embedded, self._projection), looked_up], table.inputs)
        return [k.columns(both, range(start, start + width)) for start in range(0, table.inputs, width)]

    def _combine(self, projected: torch.Tensor, looked_up: torch.Tensor) -> torch.Tensor:
        by_layer = projected.unflatten(1, (-1, self._described.norm.width)) * self._described.projection.inputs**-0.5
        return (normed(by_layer, self._norm).flatten(1) + looked_up) / sqrt(2)


class LayerInputBlock:
    def __init__(self, block: LayerInput, load: Loader) -> None:
        self._kernels, self._activation, self._width = load.kernels, block.activation, block.gate.outputs
        self._gate, self._output = load.matrix(block.gate), load.matrix(block.output)

    def __call__(self, hidden_states: Rows, embedding: Rows) -> Rows:
        k = self._kernels
        gated = k.apply(torch.mul, [k.linear(hidden_states, self._gate, self._activation), embedding], self._width)
        return k.linear(gated, self._output)
