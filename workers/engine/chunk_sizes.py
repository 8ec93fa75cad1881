"""How far a defaulted prefill chunk grows on a CPU.

A longer chunk wastes less on barriers, and keeps more threads busy. But every other request waits for its step, and so
do cancellations and rebuilds. So a chunk grows only to a fixed amount of arithmetic for each thread.
"""

from typing import NamedTuple

from workers.model.description import ModelDescription, MoE, find
from workers.model.tensors import Linear

LONGEST = 512
"""Longer chunks gain nothing more."""

SHARED_FLOPS = 12e9
ALONE_FLOPS = 60e9
"""For each thread. A core with only AVX2 takes about 0.15 s and 0.7 s."""

_GRAIN = 64


class ChunkSizes(NamedTuple):
    """The prompt tokens that a step should take, if `Geometry.grown_prefill` allows them."""

    shared: int  # while there are other requests
    alone: int  # while the prompt is the only request


NO_GROWTH = ChunkSizes(shared=0, alone=0)


def chunk_sizes(model: ModelDescription, threads: int) -> ChunkSizes:
    """Return the sizes for a model whose ranks have that many threads between them."""
    weights = sum(len(linear.rows) * len(linear.columns) for linear in find(model.layers, Linear))
    weights += sum(3 * moe.router.top_k * model.hidden * moe.downs.inputs for moe in find(model.layers, MoE))

    def tokens_within(flops: float) -> int:
        return min(LONGEST, int(threads * flops / (2 * weights)) // _GRAIN * _GRAIN)

    return ChunkSizes(shared=tokens_within(SHARED_FLOPS), alone=tokens_within(ALONE_FLOPS))
