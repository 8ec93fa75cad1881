"""Bringing weights from the files into a back end."""

from dataclasses import replace
from functools import cache
from math import tau

import torch

from kvcache.layout import CacheLayout
from workers.kernels.interface import Kernels, Matrix, NormWeights, Weights
from workers.layers.weight_reader import WeightReader
from workers.model.description import RoPE
from workers.model.sharding import Shard
from workers.model.tensors import Linear, Norm, Table


class Loader:
    """Blocks do not keep it, since it keeps the files mapped."""

    def __init__(self, shard: Shard, reader: WeightReader, layout: CacheLayout, kernels: Kernels, length: int) -> None:
        self.shard, self.reader, self.layout, self.kernels = shard, reader, layout, kernels
        self._cos_sin = cache(lambda rope: kernels.table(_cos_sin(rope, length)))

    def matrix(self, *stacked: Linear | None, gate: Linear | None = None) -> Matrix:
        """One matrix with the outputs of all those given, one after another."""
        parts = [self.reader.linear(linear) for linear in stacked if linear]
        if len(parts) > 1:
            biases = [part.bias for part in parts if part.bias is not None]
            parts = [Weights(torch.cat([part.matrix for part in parts]), torch.cat(biases) if biases else None)]
        return self.kernels.matrix(parts[0], self.reader.linear(gate) if gate else None)

    def table(self, table: Table) -> torch.Tensor:
        return self.kernels.table(self.reader.table(table))

    def optional_table(self, table: Table | None) -> torch.Tensor | None:
        return self.table(table) if table else None

    def norm(self, norm: Norm) -> NormWeights:
        stored, table = self.reader.norm(norm), self.kernels.table
        return NormWeights(table(stored.weight), None if stored.bias is None else table(stored.bias), stored.epsilon)

    def optional_norm(self, norm: Norm | None) -> NormWeights | None:
        return self.norm(norm) if norm else None

    def query_cos_sin(self, rope: RoPE) -> torch.Tensor:
        return self._cos_sin(rope)

    def key_cos_sin(self, rope: RoPE) -> torch.Tensor:
        return self._cos_sin(replace(rope, query_growth=0.0))


def _cos_sin(rope: RoPE, length: int) -> torch.Tensor:
    """[position, width]: the cosines, then the sines."""
    pairs, positions = torch.arange(rope.rotary_dim // 2), torch.arange(length).float()
    frequencies = 1 / rope.base ** (2 * pairs.float() / rope.rotary_dim)
    kept = torch.zeros(len(pairs))
    if rope.turns:
        few, many = rope.turns
        kept = ((frequencies * rope.trained_length / tau - few) / (many - few)).clamp(0, 1)
    if rope.ramp:
        first, last = rope.ramp
        kept = 1 - ((pairs - first) / (last - first)).clamp(0, 1)
    frequencies = (1 - kept) * (frequencies / rope.factor) + kept * frequencies
    if rope.turning is not None:
        frequencies[rope.turning :] = 0
    cos_sin = torch.outer(positions, frequencies)
    table = torch.cat([cos_sin.cos(), cos_sin.sin()], dim=1).mul_(rope.gain)
    if rope.query_growth:
        table *= 1 + rope.query_growth * (positions // rope.trained_length).log1p()[:, None]
    return table
