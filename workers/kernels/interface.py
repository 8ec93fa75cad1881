"""What a kernel back end provides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from kvcache.layout import Region
from workers.batch import Batch
from workers.messages import Sampling
from workers.model.description import Activation
from workers.model.sharding import HeadShard
from workers.model.tensors import Packing

Rows = Any
"""A back end's handle on one vector per row of the batch. Only that back end may look inside."""

Matrix = Any
"""Weights in a back end's own form."""


@dataclass(frozen=True)
class Weights:
    matrix: torch.Tensor  # [outputs, inputs], in any float type
    bias: torch.Tensor | None = None


@dataclass(frozen=True)
class PackedWeights:
    """Small floats; `workers.kernels.packing` says what they stand for."""

    matrix: torch.Tensor  # [outputs, bytes] of uint8
    bias: torch.Tensor | None
    scales: torch.Tensor  # [outputs, blocks of inputs]: uint8 exponents for FP4, and float32 for FP8
    packing: Packing


@dataclass(frozen=True)
class Expert:
    """All three are packed alike, or none is."""

    gate: Weights | PackedWeights
    up: Weights | PackedWeights
    down: Weights | PackedWeights


@dataclass(frozen=True)
class NormWeights:
    weight: torch.Tensor
    bias: torch.Tensor | None  # with a bias it is a layer norm; without, an RMS norm
    epsilon: float


@dataclass(frozen=True)
class AttentionLayer:
    """See `workers.model.description.Attention`."""

    heads: HeadShard
    head_dim: int
    scale: float
    window: int | None
    region: Region  # the order of elements within it is the back end's choice
    query_cos_sin: torch.Tensor | None = None  # [position, head_width]: rotary cosines, then sines
    key_cos_sin: torch.Tensor | None = None
    query_norm: NormWeights | None = None
    key_norm: NormWeights | None = None
    value_norm: NormWeights | None = None
    soft_cap: float | None = None
    sinks: torch.Tensor | None = None  # [this rank's heads]
    writes: bool = True  # if not, it is given queries alone, and an earlier layer has filled `region`


@dataclass(frozen=True)
class CompressorLayer:
    """See `workers.model.description.Compressor`, and `workers.kernels.compressed` for the state."""

    position_gates: torch.Tensor  # [rate, parts, width]
    norm: NormWeights
    entries: Region  # in the full pool
    state: Region  # in the window pool: room for [2, parts, width] of float32


@dataclass(frozen=True)
class IndexerLayer:
    heads: int
    keep: int
    keys: CompressorLayer


@dataclass(frozen=True)
class CompressedLayer:
    """See `workers.model.description.CompressedAttention`. Queries are normed too, without a weight."""

    head_dim: int
    window: int
    region: Region
    cos_sin: torch.Tensor  # [position, elements that turn]: cosines, then sines
    entry_norm: NormWeights
    sinks: torch.Tensor  # [this rank's heads]
    compressor: CompressorLayer | None
    indexer: IndexerLayer | None


class Kernels(Protocol):
    """The operations may be called only inside the `forward` that is given to `compile`.

    A back end may run them as they come, or record them once and replay them, so `forward` must not depend on the
    batch. Every rank makes the same calls in the same order.
    """

    @property
    def progress(self) -> int:
        """Rises while a step is at work, however long that step is."""

    def matrix(self, weights: Weights, gate: Weights | None = None) -> Matrix:
        """Keep a copy of `weights`. With a gate, `linear` needs an activation."""

    def experts(self, experts: Sequence[Expert]) -> Matrix:
        """Keep a copy of this rank's experts, no wider than they are."""

    def table(self, values: torch.Tensor) -> torch.Tensor:
        """Keep a float32 copy of a small tensor."""

    def compile(self, forward: Callable[[], Rows]) -> Callable[[Batch], torch.Tensor]:
        """A function from a batch to, on rank 0, its logits: float32, and valid until the next call."""

    def embed(self, embedding: Matrix, tokens: range, scale: float, positions: torch.Tensor | None) -> Rows:
        """Each token's row times `scale`, or zeros for a token outside `tokens`; plus its position's row."""

    def look_up(self, table: torch.Tensor) -> Rows:
        """Each token's row of a table."""

    def norm(self, hidden_states: Rows, norm: NormWeights) -> Rows: ...

    def add(
        self,
        hidden_states: Rows,
        update: Rows,
        update_norm: NormWeights | None = None,
        scales: tuple[float, float] = (1, 1),
    ) -> Rows:
        """The stream and the normed update, each times its scale. Both may be overwritten."""

    def linear(self, rows: Rows, matrix: Matrix, activation: Activation | None = None) -> Rows: ...

    def moe(self, rows: Rows, routes: Rows, experts: Matrix, activation: Activation) -> Rows:
        """The weighted sum of each row's experts.

        A row of `routes` holds k indices into `experts`, and then their k weights. An index beyond either end stands
        for another rank's expert, and adds nothing.
        """

    def attend(self, qkv: Rows, layer: AttentionLayer) -> Rows:
        """Norm and rotate the heads, write keys and values to their pages, and attend over those pages."""

    def attend_compressed(self, queries: Rows, sources: Rows, layer: CompressedLayer) -> Rows:
        """The same for compressed attention. Each of the two holds, side by side, those of these that the layer has:

        - `queries`: this rank's heads; the indexer's heads.
        - `sources`: the window entry; the compressor's values and gates; those of the indexer; its head weights.
        """

    def apply(self, function: Callable[..., torch.Tensor], inputs: Sequence[Rows], width: int) -> Rows:
        """For the small steps that are worth no kernel: `function` in PyTorch, from [rows, ...] to [rows, width].

        All is float32. It must treat each row by itself, change no input and read no value back from the device.
        """

    def columns(self, rows: Rows, columns: range) -> Rows:
        """A view."""

    def sampled(self, hidden_states: Rows) -> Rows:
        """Only the rows that need logits."""

    def all_reduce(self, rows: Rows) -> Rows:
        """The sum over ranks, the same to the bit on each."""

    def gather(self, rows: Rows, width: int) -> Rows:
        """On rank 0, every rank's `Shard.of(width)` columns side by side."""

    def sample(self, logits: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> list[int | None]:
        """A token for each row, by the rule in `workers.kernels.noise`; None for a row that is not finite."""

    def close(self) -> None: ...
