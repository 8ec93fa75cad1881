"""The model description: a transformer's blocks, the names and shapes of their weights, and their KV cache needs.

Every class here, from `Attention` to `ModelDescription`, is frozen data and not a module: it holds no tensor and has
no forward pass. A family in `workers.model.families` fills them in from `config.json`, without torch. The controller
sizes and checks a model from its description, and the blocks in `workers.layers` run it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from math import inf, lcm
from typing import Any, TypeVar

from workers.model.linear_attention import GatedDeltaNet
from workers.model.mtp import Assistant, MTPLayer
from workers.model.pooling import ModelTask, Pooler
from workers.model.tensors import ExpertMatrices, Linear, Norm, Parameter, Table, TensorSpec

PAGE_SIZE = 16
"""The default number of tokens in a KV cache page."""

MAX_TILE_FLOATS = 1 << 22
"""Compressed attention takes as many queries at a time as keep each of its temporaries within this many floats."""


class ModelError(ValueError):
    """A model that cannot be served. The message says why."""


class ActivationKind(Enum):
    """The non-linear function of an MLP."""

    SILU = "silu"
    GELU = "gelu"  # the exact form, with the error function
    GELU_TANH = "gelu_tanh"


@dataclass(frozen=True)
class Activation:
    """Describes an MLP's activation.

    Without a gate it is f(x), where `kind` names f. With one, as in SwiGLU and GeGLU, it is
    f(min(gate, limit)) * (clamp(x, -limit, limit) + offset).
    """

    kind: ActivationKind
    limit: float = inf
    offset: float = 0.0
    sharpness: float = 1.0  # SILU is x * sigmoid(sharpness * x)


@dataclass(frozen=True)
class RoPE:
    """Describes a rotary position embedding, which rotates `rotary_dim` elements of a head in pairs.

    Linear scaling divides every pair's frequency by `factor`. Llama 3 scaling and YaRN divide the low frequencies,
    keep the high ones, and blend those between. `workers.layers.rope` computes the cos/sin table.
    """

    rotary_dim: int
    theta: float
    factor: float = 1.0
    original_max_positions: int = 0  # the context length of training, before scaling
    # Llama 3: a pair that makes fewer than `low_freq_factor` rotations within `original_max_positions` is fully
    # scaled, and one that makes more than `high_freq_factor` is not scaled. Both are given, or neither.
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    yarn_ramp: tuple[float, float] | None = None  # from the last pair that is not scaled to the first fully scaled
    rotated_pairs: int | None = None  # proportional RoPE: only the first so many pairs rotate
    divisors: tuple[float, ...] | None = None  # of each pair's frequency; GGUF stores Llama 3 and proportional RoPE so
    attention_factor: float = 1.0  # multiplies queries and keys; YaRN's mscale
    # Llama 4 scaling (`llama_4_scaling_beta`): a query is multiplied by
    # 1 + query_growth * log(1 + position // original_max_positions).
    query_growth: float = 0.0


@dataclass(frozen=True)
class Attention:
    """Describes multi-head or grouped-query attention (GQA). It is data, not a module: `AttentionBlock` runs it.

    RoPE is in the NeoX style: it takes a head's first `rotary_dim` elements, and rotates element i of their first half
    with element i of their second half.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # of the attention scores
    query: Linear
    key: Linear | None
    value: Linear | None
    output: Linear
    window: int | None = None  # the sliding window, which includes the current token
    rope: RoPE | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    soft_cap: float | None = None  # logit soft-capping: a score becomes soft_cap * tanh(score / soft_cap)
    sinks: Table | None = None  # attention sinks: for each head one more score in the softmax, which has no value
    output_gate: Linear | None = None  # gated attention: its sigmoid multiplies the heads' outputs
    kv_source_layer: int | None = None  # KV sharing: the layer whose KV cache it reads, having no `key` or `value`
    is_causal: bool = True  # if not, a token sees its whole input. Only a pooling model may have that, and no `window`.


@dataclass(frozen=True)
class Compressor:
    """Describes DeepSeek-V4's KV compressor, which makes one KV cache entry of every `rate` tokens.

    Each element of the entry is the mean of the tokens' values under a softmax of their gates. With two parts the
    entries overlap: the first half of a token's values and gates goes to the entry after its own.
    """

    rate: int
    values: Linear
    gates: Linear
    position_gates: Table  # [rate, parts * width]
    norm: Norm

    @property
    def width(self) -> int:
        """The number of elements in an entry."""
        return self.norm.width

    @property
    def parts(self) -> int:
        """The number of entries that a token contributes to: 1 or 2."""
        return self.values.outputs // self.width


@dataclass(frozen=True)
class Indexer:
    """Describes DeepSeek-V4's lightning indexer, which chooses the `top_k` compressed entries that a query sees.

    It scores them by small keys of its own, which are compressed at the same rate.
    """

    heads: int
    top_k: int
    query: Linear
    head_weights: Linear
    keys: Compressor
    hot_buffer_size: int | None = None  # HiSparse: the entries lie in host memory, and a request keeps so many at hand


@dataclass(frozen=True)
class CompressedAttention:
    """Describes DeepSeek-V4's attention. It is data, not a module: `CompressedAttentionBlock` runs it.

    All heads share one KV entry per token, which serves as both key and value. They attend over a sliding window of
    these, and over the compressor's entries. With an indexer this is compressed sparse attention (CSA), with only a
    compressor it is heavily compressed attention (HCA), and with neither it is sliding-window attention.

    RoPE is interleaved: each of a head's last elements rotates with its neighbour. The output is rotated back.
    """

    heads: int
    head_dim: int
    window: int
    rope: RoPE
    latent: Linear  # the low-rank down-projection; queries are made from its normed output
    latent_norm: Norm
    query: Linear
    entry: Linear  # makes a token's KV entry
    entry_norm: Norm
    sinks: Table  # attention sinks, as in `Attention`
    # The grouped low-rank output projection: a (down, up) pair for each group of heads. The groups' results add up.
    outputs: tuple[tuple[Linear, Linear], ...]
    compressor: Compressor | None = None
    indexer: Indexer | None = None

    @property
    def compressors(self) -> list[Compressor]:
        """The layer's own compressor and then the indexer's, where it has them."""
        compressors = [self.compressor] if self.compressor else []
        if self.indexer:
            compressors.append(self.indexer.keys)
        return compressors

    @property
    def hot_buffer_size(self) -> int | None:
        return self.indexer.hot_buffer_size if self.indexer else None


@dataclass(frozen=True)
class DenseMLP:
    """Describes a dense MLP, down(activation(up(x))), which may be gated. It is data: `MLPBlock` runs it."""

    activation: Activation
    up: Linear
    down: Linear
    gate: Linear | None = None


class ScoringFunction(Enum):
    """How an MoE router turns its logits into the experts' scores."""

    SOFTMAX = "softmax"
    SIGMOID = "sigmoid"
    SQRT_SOFTPLUS = "sqrtsoftplus"


@dataclass(frozen=True)
class MoERouter:
    """Describes top-k routing: a token takes the `top_k` experts that score best, weighted by their scores.

    The weights are multiplied by `routed_scaling_factor`.
    """

    linear: Linear
    top_k: int  # experts per token
    scoring_function: ScoringFunction = ScoringFunction.SOFTMAX
    routed_scaling_factor: float = 1.0
    correction_bias: Table | None = None  # added to the scores for the choice, but not for the weights
    experts_by_token: Table | None = None  # hash routing, a fixed choice: [vocabulary, chosen]
    expert_scales: Table | None = None  # multipliers of the weights: [experts]
    renormalises: bool = True  # whether the chosen experts' scores are first scaled to add up to 1


@dataclass(frozen=True)
class MoENorms:
    """Describes the extra norms of Gemma 4's MoE.

    The router and the routed experts each norm the hidden states for themselves. The outputs of the routed experts
    and of the shared expert are each normed before they are added.
    """

    router: Norm
    experts: Norm
    experts_output: Norm
    shared_output: Norm


@dataclass(frozen=True)
class MoE:
    """Describes a mixture of experts. It is data, not a module: `MoEBlock` runs it.

    A token's output is the weighted sum of a few gated MLPs out of many, plus that of the shared expert, if any.
    """

    router: MoERouter
    activation: Activation
    gates: ExpertMatrices
    ups: ExpertMatrices
    downs: ExpertMatrices
    shared: DenseMLP | None = None
    shared_gate: Linear | None = None  # it has one output, whose sigmoid multiplies the shared expert's
    norms: MoENorms | None = None

    def __post_init__(self) -> None:
        if self.ups.count > MAX_EXPERTS:
            raise ModelError(f"config.json: a layer has {self.ups.count:,} experts, and the most is {MAX_EXPERTS:,}")
        if self.router.top_k > self.ups.count:
            raise ModelError(f"config.json: a token cannot choose {self.router.top_k} of {self.ups.count} experts")


@dataclass(frozen=True)
class HyperConnection:
    """Describes a manifold-constrained hyper-connection (mHC), which replaces the residual sum in DeepSeek-V4.

    The model carries several residual streams. From the normed streams the connection derives one weight per stream
    to read a block's input. Unless it only reads, it also derives one weight per stream to write the block's output,
    and a doubly stochastic matrix that mixes the streams.
    """

    streams: int
    matrix: Table  # [weights, streams * hidden]
    bias: Table  # [weights]
    scales: Table  # one for each kind of weight: read, write and mix
    norm_epsilon: float
    epsilon: float
    sinkhorn_iterations: int


@dataclass(frozen=True)
class PerLayerEmbeddings:
    """Describes Gemma 4's per-layer embeddings (PLE), a further small embedding of each token for each layer.

    Each is the sum of a part looked up by token and a part projected from the main embedding.
    """

    table: Linear  # [vocabulary, layers * per-layer size]
    projection: Linear
    norm: Norm


@dataclass(frozen=True)
class PerLayerInput:
    """Describes the third block of a layer that takes a per-layer embedding.

    It computes norm(output(activation(gate(x)) * embedding)).
    """

    activation: Activation
    gate: Linear
    output: Linear
    norm: Norm


@dataclass(frozen=True)
class Layer:
    """Describes a transformer layer. It is data, not a module: `DecoderLayer` or `EncoderLayer` runs it."""

    attention_norm: Norm
    attention: Attention | CompressedAttention | GatedDeltaNet
    feed_forward_norm: Norm
    feed_forward: DenseMLP | MoE
    attention_output_norm: Norm | None = None
    feed_forward_output_norm: Norm | None = None
    update_scale: float = 1.0  # multiplies each block's output before it is added to the residual
    hyper_connections: tuple[HyperConnection, HyperConnection] | None = None  # around attention, and feed-forward
    per_layer_input: PerLayerInput | None = None
    output_scale: Table | None = None  # multiplies the hidden states that leave the layer
    is_post_norm: bool = False  # as in BERT: each block's norm follows the residual sum, and does not precede the block


@dataclass(frozen=True)
class ModelDescription:
    """Describes a transformer. It is data, not a module: `Decoder` runs it or, if it has a `pooler`, `PoolingModel`."""

    max_length: int
    embedding: Linear  # [vocabulary, hidden]
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    head: Linear | None  # the LM head; None if it is tied to the embedding, or there is a `pooler`
    positions: Table | None = None  # learned position embeddings: [position, hidden]
    embedding_scale: float = 1.0
    layer_embeddings: PerLayerEmbeddings | None = None
    merge: HyperConnection | None = None  # merges the residual streams after the last layer
    logit_cap: float | None = None  # soft-capping of the final logits
    overflows_float16: bool = False
    fp8_block: tuple[int, int] | None = None  # the outputs and inputs that share a scale, in block-quantised FP8
    renames: tuple[tuple[str, str], ...] = ()  # (pattern, replacement) for other spellings within tensors' names
    mtp: MTPLayer | None = None  # only if it is to draft
    assistant: Assistant | None = None  # if so, it is no whole model, and its `embedding` is only its tied LM head
    # Only a pooling model has these. It has no compressed attention, KV sharing or per-layer embeddings.
    pooler: Pooler | None = None
    embedding_norm: Norm | None = None
    token_types: Table | None = None  # embeddings that tell a query from its document: [type, hidden]
    first_position: int = 0  # the row of `positions` for an input's first token

    @property
    def task(self) -> ModelTask:
        return self.pooler.task if self.pooler else ModelTask.GENERATE

    @property
    def vocabulary(self) -> int:
        return self.embedding.outputs

    @property
    def hidden(self) -> int:
        return self.embedding.inputs

    @property
    def attentions(self) -> list[Attention | CompressedAttention]:
        """The attention of those layers that look at earlier tokens one by one, which a recurrent layer does not."""
        return [layer.attention for layer in self.layers if not isinstance(layer.attention, GatedDeltaNet)]

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer keeps a recurrent state."""
        return any(isinstance(layer.attention, GatedDeltaNet) for layer in self.layers)

    @property
    def window(self) -> int | None:
        """The longest sliding window of any layer."""
        return max((attention.window for attention in self.attentions if attention.window), default=None)

    @property
    def compressed_tokens(self) -> int:
        """The fewest tokens that make whole KV cache entries in every layer. It is 1 if no layer compresses."""
        rates: list[int] = []
        for layer in self.layers:
            if isinstance(layer.attention, CompressedAttention):
                rates += [compressor.rate for compressor in layer.attention.compressors]
        return lcm(*rates)

    @property
    def page_size(self) -> int:
        """The model's default number of tokens in a KV cache page."""
        return lcm(PAGE_SIZE, self.compressed_tokens)

    def limited_to(self, max_model_len: int | None) -> "ModelDescription":
        """Return the model as it is served. A lower limit spares the RoPE tables for the positions beyond it."""
        if (max_model_len or 0) > self.max_length:
            raise ModelError(f"max_model_len is {max_model_len}; it must be from 1 to the model's {self.max_length}")
        return replace(self, max_length=max_model_len or self.max_length)

    def with_hot_buffers(self, size: int | None) -> "ModelDescription":
        """Return the model as it is served with HiSparse or, given None, without."""
        served: ModelDescription = map_pieces(self, Indexer, lambda indexer: replace(indexer, hot_buffer_size=size))
        return served

    def parts(self) -> list[Parameter]:
        """List every matrix, norm and table of the model."""
        return [piece for piece in _walk(self) if isinstance(piece, Parameter)]

    def tensors(self) -> list[TensorSpec]:
        """List the tensors that the checkpoint must hold, each once."""
        return list(dict.fromkeys(tensor for part in self.parts() for tensor in part.tensors()))


MAX_EXPERTS = 8192
"""Far more than any model has in a layer. Each expert's tensors are listed, so an absurd count would stall a check."""

T = TypeVar("T")


def find(within: object, kind: type[T]) -> Iterator[T]:
    """Yield every instance of `kind` in a description, or in a piece of one."""
    return (piece for piece in _walk(within) if isinstance(piece, kind))


def map_pieces(within: Any, kind: type[T], convert: Callable[[T], T]) -> Any:
    """Return a description, or a piece of one, in which every instance of `kind` has been converted."""
    if isinstance(within, kind):
        return convert(within)
    if type(within) is tuple:
        return tuple(map_pieces(child, kind, convert) for child in within)
    if isinstance(within, Parameter) or not hasattr(within, "__dataclass_fields__"):
        return within
    return replace(within, **{name: map_pieces(child, kind, convert) for name, child in vars(within).items()})


def _walk(root: object) -> list[object]:
    """List `root` and the dataclasses and plain tuples inside it, breadth first. Parameters are leaves."""
    pieces = [root]
    for piece in pieces:  # The list grows as it is read.
        if not isinstance(piece, Parameter):
            children = piece if isinstance(piece, tuple) else vars(piece).values()
            pieces += (child for child in children if type(child) is tuple or hasattr(child, "__dataclass_fields__"))
    return pieces
