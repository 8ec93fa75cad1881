"""The model description: a decoder's blocks, the names of their weights, and their cache needs.

It is read from `config.json` without torch. The controller sizes and checks a model from it, and `Decoder` runs it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from math import inf, lcm
from typing import TypeVar

from workers.model.tensors import ExpertMatrices, Linear, Norm, Packing, Part, Table, Tensor

PAGE_SIZE = 16

TILE_FLOATS = 1 << 22
"""Compressed attention takes as many queries at a time as keep each of its temporaries within this."""


class ModelError(ValueError):
    """A model that cannot be served. The message says why."""


class ActivationKind(Enum):
    SILU = "silu"
    GELU_TANH = "gelu_tanh"


@dataclass(frozen=True)
class Activation:
    """curve(x); or with a gate, curve(min(gate, limit)) * (clamp(x, -limit, limit) + offset)."""

    curve: ActivationKind
    limit: float = inf
    offset: float = 0.0
    sharpness: float = 1.0  # SILU is x * sigmoid(sharpness * x)


@dataclass(frozen=True)
class RoPE:
    """Rotary position embedding of `rotary_dim` elements, which turn in pairs."""

    rotary_dim: int
    base: float
    factor: float = 1.0  # slows the rotation
    trained_length: int = 0
    # Llama 3: a pair that makes fewer turns than the first figure within `trained_length` is slowed by the whole
    # factor, one that makes more than the second is left alone, and those between are blended.
    turns: tuple[float, float] | None = None
    ramp: tuple[float, float] | None = None  # YaRN: the same, from the last pair left alone to the first fully slowed
    turning: int | None = None  # if given, only so many pairs turn
    gain: float = 1.0  # lengthens queries and keys
    query_growth: float = 0.0  # lengthens a query by this times log(1 + position // trained_length)


@dataclass(frozen=True)
class Attention:
    """In the rotary embedding, element i of a head's first half turns with element i of its second."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    query: Linear
    key: Linear | None
    value: Linear | None
    output: Linear
    window: int | None = None  # includes the current token
    rope: RoPE | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    soft_cap: float | None = None  # a score becomes cap * tanh(score / cap)
    sinks: Table | None = None  # for each head, one more score, which has no value
    reads: int | None = None  # without key and value: the layer whose entries it attends over


@dataclass(frozen=True)
class Compressor:
    """Makes one entry of every `rate` tokens: element by element, their values' mean under a softmax of their gates.

    With two parts, the first half of a token's values and gates goes to the entry after its own.
    """

    rate: int
    values: Linear
    gates: Linear
    position_gates: Table  # [rate, parts * width]
    norm: Norm

    @property
    def width(self) -> int:
        return self.norm.width

    @property
    def parts(self) -> int:
        return self.values.outputs // self.width


@dataclass(frozen=True)
class Indexer:
    """Chooses the `keep` compressed entries that a query sees, by small keys that are compressed at the same rate."""

    heads: int
    keep: int
    query: Linear
    head_weights: Linear
    keys: Compressor


@dataclass(frozen=True)
class CompressedAttention:
    """Every head attends over a window of single entries, each both key and value, and over compressed ones.

    In the rotary embedding, a head's last elements turn, each with its neighbour; the result is turned back.
    """

    heads: int
    head_dim: int
    window: int
    rope: RoPE
    latent: Linear  # queries are made of this, normed
    latent_norm: Norm
    query: Linear
    entry: Linear
    entry_norm: Norm
    sinks: Table
    outputs: tuple[tuple[Linear, Linear], ...]  # for each group of heads, two matrices in a row; their results add up
    compressor: Compressor | None = None
    indexer: Indexer | None = None

    @property
    def compressors(self) -> list[Compressor]:
        return [each for each in (self.compressor, self.indexer and self.indexer.keys) if each]


@dataclass(frozen=True)
class FeedForward:
    """down(activation(up(x))), or the same with a gate."""

    activation: Activation
    up: Linear
    down: Linear
    gate: Linear | None = None


class ScoringFunction(Enum):
    SOFTMAX = "softmax"
    SIGMOID = "sigmoid"
    SQRT_SOFTPLUS = "sqrtsoftplus"


@dataclass(frozen=True)
class MoERouter:
    """Takes the `chosen` experts that score best, and weighs them by their scores, which it makes add up to `scale`."""

    linear: Linear
    chosen: int
    score: ScoringFunction = ScoringFunction.SOFTMAX
    scale: float = 1.0
    choice_bias: Table | None = None  # counts for the choice, and not for the weights
    by_token: Table | None = None  # [vocabulary, chosen]: a fixed choice
    expert_scales: Table | None = None  # multiply the weights


@dataclass(frozen=True)
class MoENorms:
    """Router and experts norm the stream for themselves, and the two results are normed before they are added."""

    router: Norm
    experts: Norm
    experts_output: Norm
    shared_output: Norm


@dataclass(frozen=True)
class MoE:
    """The weighted sum of a few gated feed-forward blocks out of many, plus one that every token passes."""

    router: MoERouter
    activation: Activation
    gates: ExpertMatrices
    ups: ExpertMatrices
    downs: ExpertMatrices
    shared: FeedForward | None = None
    norms: MoENorms | None = None

    def __post_init__(self) -> None:
        if self.router.chosen > self.ups.count:
            raise ModelError(f"config.json: a token cannot choose {self.router.chosen} of {self.ups.count} experts")


@dataclass(frozen=True)
class HyperConnection:
    """Takes the place of the residual sum where there are several streams.

    From the normed streams it derives weights: one per stream to read them; and, unless it only reads, one per stream
    to write a block's result, and a doubly stochastic matrix to carry the streams over.
    """

    streams: int
    matrix: Table  # [weights, streams * hidden]
    bias: Table  # [weights]
    scales: Table  # one for each kind of weight
    norm_epsilon: float
    epsilon: float
    iterations: int


@dataclass(frozen=True)
class LayerEmbeddings:
    """A further, small embedding for each layer: half looked up by token, half projected from the main embedding."""

    table: Linear  # [vocabulary, layers * width]
    projection: Linear
    norm: Norm


@dataclass(frozen=True)
class LayerInput:
    """A third block: norm(output(activation(gate(x)) * the layer's embedding))."""

    activation: Activation
    gate: Linear
    output: Linear
    norm: Norm


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    attention: Attention | CompressedAttention
    feed_forward_norm: Norm
    feed_forward: FeedForward | MoE
    attention_output_norm: Norm | None = None
    feed_forward_output_norm: Norm | None = None
    update_scale: float = 1.0  # of each block's result
    connections: tuple[HyperConnection, HyperConnection] | None = None
    input: LayerInput | None = None
    scale: Table | None = None  # of the stream that leaves the layer


@dataclass(frozen=True)
class ModelDescription:
    max_length: int
    embedding: Linear  # [vocabulary, hidden]
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Linear | None  # None where the embedding serves
    positions: Table | None = None  # learned: [position, hidden]
    embedding_scale: float = 1.0
    layer_embeddings: LayerEmbeddings | None = None
    merge: HyperConnection | None = None  # reads the streams at the end
    logit_cap: float | None = None
    overflows_float16: bool = False
    fp8: Packing | None = None  # of the matrices that are stored in FP8, unless they have a single scale
    renames: tuple[tuple[str, str], ...] = ()  # other spellings within tensors' names, and those used here

    @property
    def vocabulary(self) -> int:
        return self.embedding.outputs

    @property
    def hidden(self) -> int:
        return self.embedding.inputs

    @property
    def window(self) -> int | None:
        return max((layer.attention.window for layer in self.layers if layer.attention.window), default=None)

    @property
    def compressed_tokens(self) -> int:
        """The fewest tokens that make whole entries in every layer."""
        attentions = (layer.attention for layer in self.layers)
        return lcm(*(each.rate for a in attentions if isinstance(a, CompressedAttention) for each in a.compressors))

    @property
    def page_size(self) -> int:
        """The default."""
        return lcm(PAGE_SIZE, self.compressed_tokens)

    def limited_to(self, max_model_len: int | None) -> "ModelDescription":
        """Return the model as it is served. A lower limit spares the RoPE tables for the positions beyond it."""
        if (max_model_len or 0) > self.max_length:
            raise ModelError(f"max_model_len is {max_model_len}; it must be from 1 to the model's {self.max_length}")
        return replace(self, max_length=max_model_len or self.max_length)

    def parts(self) -> list[Part]:
        return [piece for piece in _pieces(self) if isinstance(piece, Part)]

    def tensors(self) -> list[Tensor]:
        """All that the model's files must hold."""
        return list(dict.fromkeys(tensor for part in self.parts() for tensor in part.tensors()))


T = TypeVar("T")


def find(within: object, kind: type[T]) -> Iterator[T]:
    """Everything of one kind in a description, or in a piece of one."""
    return (piece for piece in _pieces(within) if isinstance(piece, kind))


def _pieces(within: object) -> list[object]:
    pieces = [within]
    for piece in pieces:  # it grows
        if not isinstance(piece, Part):
            inner = piece if isinstance(piece, tuple) else vars(piece).values()
            pieces += (each for each in inner if type(each) is tuple or hasattr(each, "__dataclass_fields__"))
    return pieces
