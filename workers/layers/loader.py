"""Loads one rank's weights from a checkpoint into a kernel back end."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import torch

from kvcache.layout import CacheLayout
from workers.kernels.expert_records import ExpertRecords
from workers.kernels.interface import Expert, Kernels, Matrix, NormWeights
from workers.kernels.packing import AnyWeights, take_rows
from workers.layers.linear import LinearLayer
from workers.layers.rope import cos_sin_table
from workers.layers.weight_reader import WeightReader
from workers.model.description import MoE, RoPE
from workers.model.sharding import Shard
from workers.model.tensors import ExpertMatrices, Linear, Norm, Table

MatrixSource = Callable[[Callable[[], Matrix], Sequence[Linear | ExpertMatrices]], Matrix]
"""Gives the next matrix, from a function that would read and pack it and from its parts. A cache need not call it."""

CosSinTables = Callable[[RoPE], torch.Tensor]
"""Gives a RoPE's table for queries, which includes `query_growth`."""


def cos_sin_tables(kernels: Kernels, max_length: int) -> CosSinTables:
    """Make each table once, for all layers with the same RoPE. An assistant looks one position beyond the last."""
    return cache(lambda rope: kernels.table(cos_sin_table(rope, max_length + 1)))


class WeightLoader:
    """Gives a block all that it is built from: its weights in the back end's form, its shard and the KV cache layout.

    A block must not keep the loader, since the loader keeps the checkpoint's files mapped.
    """

    def __init__(
        self,
        shard: Shard,
        reader: WeightReader,
        layout: CacheLayout,
        kernels: Kernels,
        cos_sin: CosSinTables,
        matrices: MatrixSource,
        request_slots: int,
        draft_tokens: int,
    ) -> None:
        self.shard = shard
        self.reader = reader
        self.layout = layout
        self.kernels = kernels
        self.linear_layers: list[LinearLayer] = []  # all that it has made, for adapters to attach to
        self.expert_layers: list[ExpertRecords] = []  # the same, for the expert cache
        self._matrices = matrices
        self._ring_shape = (request_slots, draft_tokens + 1)
        self.query_cos_sin = cos_sin

    def linear(self, *fused: Linear | None, gate: Linear | None = None) -> LinearLayer:
        """Load a linear layer over the `matrix` of these parts."""
        return self.linear_over(self.matrix(*fused, gate=gate), parts=[part for part in (gate, *fused) if part])

    def linear_over(self, matrix: Matrix, parts: Sequence[Linear]) -> LinearLayer:
        """Return a linear layer over a matrix that is loaded already, such as an embedding that is tied to the head."""
        self.linear_layers.append(LinearLayer(self.kernels, matrix, parts))
        return self.linear_layers[-1]

    def matrix(self, *fused: Linear | None, gate: Linear | None = None) -> Matrix:
        """Load one matrix with the outputs of all those given, one after another, as for QKV. None is skipped."""

        def pack() -> Matrix:
            parts = [self._read(linear) for linear in fused if linear]
            return self.kernels.matrix(parts, self._read(gate) if gate else None)

        return self._matrices(pack, [linear for linear in (*fused, gate) if linear])

    def experts(self, moe: MoE) -> ExpertRecords:
        """Load this rank's routed experts of one MoE layer."""

        def read(index: int) -> Expert:
            return Expert(
                gate=self.reader.expert(moe.gates, index),
                up=self.reader.expert(moe.ups, index),
                down=self.reader.expert(moe.downs, index),
            )

        def pack() -> Matrix:
            return self.kernels.experts(map(read, moe.ups.experts), count=len(moe.ups.experts))

        self.expert_layers.append(self._matrices(pack, [moe.gates, moe.ups, moe.downs]))
        return self.expert_layers[-1]

    def table(self, table: Table) -> torch.Tensor:
        return self.kernels.table(self.reader.table(table))

    def optional_table(self, table: Table | None) -> torch.Tensor | None:
        return self.table(table) if table else None

    def state_ring(self, *shape: int) -> torch.Tensor:
        """Make room for a state of this shape after each of every running request's latest tokens."""
        return self.kernels.table(torch.zeros(()).expand(*self._ring_shape, *shape))

    def norm(self, norm: Norm) -> NormWeights:
        stored = self.reader.norm(norm)
        return NormWeights(
            weight=self.kernels.table(stored.weight),
            bias=None if stored.bias is None else self.kernels.table(stored.bias),
            epsilon=stored.epsilon,
        )

    def optional_norm(self, norm: Norm | None) -> NormWeights | None:
        return self.norm(norm) if norm else None

    def key_cos_sin(self, rope: RoPE) -> torch.Tensor:
        """Return the RoPE table for keys. It is the queries' own table unless they have `query_growth`."""
        return self.query_cos_sin(replace(rope, query_growth=0.0))

    def _read(self, linear: Linear) -> AnyWeights:
        """Read a matrix. An interleaved one is picked out of the stretch of stored rows that it spans."""
        if not linear.interleaving:
            return self.reader.linear(linear)
        rows = linear.stored_rows
        stretch = replace(linear, interleaving=None, part=(range(rows[0], rows[-1] + 1), linear.columns))
        return take_rows(self.reader.linear(stretch), torch.tensor(rows) - rows[0])
