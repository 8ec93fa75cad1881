"""The `Kernels` interface that every back end provides, and the layer descriptions that it takes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from kvcache.expert_slots import ExpertSlots
from kvcache.layout import Region
from workers.batch import Batch
from workers.kernels.expert_records import ExpertRecords
from workers.kernels.packing import AnyWeights
from workers.kernels.row_store import RowStore
from workers.messages import Sampling
from workers.model.description import Activation
from workers.model.sharding import DeltaHeadShard, HeadShard
from workers.status import SlotTraffic

L2_NORM_EPSILON = 1e-6
"""The gated delta rule adds this to the sum of a query's or a key's squares."""

Rows = Any
"""A back end's handle on one vector per row of the batch. Only that back end may look inside."""

Matrix = Any
"""Weights in a back end's own form."""

LoRATable = Any
"""Where a back end keeps each adapter's updates to one matrix."""


@dataclass(frozen=True)
class Expert:
    """The gated MLP of one MoE expert. Its matrices may differ in format, but a layer's experts are all alike."""

    gate: AnyWeights
    up: AnyWeights
    down: AnyWeights


@dataclass(frozen=True)
class NormWeights:
    """An RMS norm or a layer norm."""

    weight: torch.Tensor
    bias: torch.Tensor | None  # with a bias it is a layer norm; without, an RMS norm
    epsilon: float


@dataclass(frozen=True)
class LoRAWeights:
    """An adapter's update to some outputs of one matrix: `rows @ a.T @ b.T` is added to them, before any activation."""

    table: LoRATable  # the matrix's
    a: torch.Tensor  # [rank, inputs], on the host and in any float type
    b: torch.Tensor  # [outputs, rank], with the adapter's scale folded in
    first_output: int  # among those of the matrix, counting a gate's first


@dataclass(frozen=True, kw_only=True)
class AttentionHeads:
    """This rank's part of an attention layer. See `workers.model.description.Attention`."""

    heads: HeadShard  # this rank's query heads and, for GQA, the KV heads that they share
    head_dim: int
    scale: float
    window: int | None
    query_cos_sin: torch.Tensor | None = None  # [position, rotary_dim]: RoPE's cosines, then its sines
    key_cos_sin: torch.Tensor | None = None
    query_norm: NormWeights | None = None
    key_norm: NormWeights | None = None
    value_norm: NormWeights | None = None
    soft_cap: float | None = None
    sinks: torch.Tensor | None = None  # [this rank's heads]
    is_causal: bool = True


@dataclass(frozen=True, kw_only=True)
class AttentionLayer(AttentionHeads):
    """A causal attention layer with its place in the KV cache."""

    region: Region  # of each KV cache page; the order of elements within it is the back end's choice
    writes: bool = True  # if not, it is given queries alone, and an earlier layer has filled `region`
    is_cached_in_fp8: bool = False


@dataclass(frozen=True)
class CompressorLayer:
    """A compressor's weights, and its place in the KV cache.

    See `workers.model.description.Compressor`, and `workers.kernels.compressed` for the state.
    """

    position_gates: torch.Tensor  # [rate, parts, width]
    norm: NormWeights
    entries: Region  # in the full pool
    state: Region  # in the window pool: room for [2, parts, width] of float32
    state_ring: torch.Tensor  # [request slots, longest draft + 1, 2, parts, width], which the kernels overwrite


@dataclass(frozen=True)
class IndexerLayer:
    """Chooses the `top_k` best compressed entries for each query. See `workers.model.description.Indexer`."""

    heads: int
    top_k: int
    keys: CompressorLayer


@dataclass(frozen=True)
class CompressedLayer:
    """This rank's part of a compressed attention layer, and its place in the KV cache.

    See `workers.model.description.CompressedAttention`. Queries are normed too, without a weight.
    """

    head_dim: int
    window: int
    region: Region
    cos_sin: torch.Tensor  # [position, rotary_dim]: RoPE's cosines, then its sines
    entry_norm: NormWeights
    sinks: torch.Tensor  # [this rank's heads]
    compressor: CompressorLayer | None
    indexer: IndexerLayer | None


@dataclass(frozen=True, kw_only=True)
class DeltaRuleLayer:
    """This rank's part of a Gated DeltaNet layer, and its place in a state slot.

    See `workers.model.linear_attention.GatedDeltaNet`. The order of elements within a region is the back end's choice.
    """

    heads: DeltaHeadShard
    key_dim: int
    value_dim: int
    convolution: torch.Tensor  # [taps, channels]; the last tap is the token's own
    decay_rates: torch.Tensor  # [this rank's value heads]: exp(A_log)
    dt_bias: torch.Tensor  # [this rank's value heads]
    norm: NormWeights
    state: Region  # room for [value heads, key_dim, value_dim] of float32
    history: Region  # room for [taps - 1, channels] of float32: the convolution's last inputs

    @property
    def channels(self) -> int:
        return self.heads.channels(self.key_dim, self.value_dim)


@dataclass(frozen=True)
class ExpertLayers:
    """All of this rank's routed experts, for which an expert cache has slots."""

    layers: Sequence[ExpertRecords]  # in the order in which they run
    streaming_rows: int  # a step with so many rows streams whole layers
    are_mapped: bool  # their records are views of a file


class ExpertCache(Protocol):
    """Holds some of a rank's experts in slots. Its back end's `moe` fetches those that a step lacks."""

    read_failure: str | None
    """Why a step had to leave out an expert. That step's results, and all later ones, are void."""

    @property
    def progress(self) -> int: ...

    @property
    def traffic(self) -> SlotTraffic: ...

    def resize(self, slots: ExpertSlots) -> None:
        """Change the number of slots between two steps, keeping the hottest experts. After an error, call it again."""

    def close(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class HotBufferShape:
    """The hot buffers of HiSparse: one for each request slot in each layer whose entries lie in host memory."""

    layers: int
    requests: int
    size: int  # entries
    width: int  # of an entry
    rate: int  # tokens for each entry
    decode_span: int  # a request with more rows in a step is in prefill, and passes its buffer by

    def layer_of(self, region: Region) -> int:
        """Return the index of the layer that has this region. A page's part in host memory holds nothing else."""
        return region.start // (region.stop - region.start)


class HotBuffers(Protocol):
    """Holds copies of the entries that requests have selected. Its back end's `attend_compressed` fetches them."""

    @property
    def traffic(self) -> SlotTraffic: ...

    def forget(self, request_slots: NDArray[np.int32]) -> None:
        """Empty the buffers of these request slots, in every layer."""


class PenalisedRow(NamedTuple):
    row: int  # of the logits
    slot: int  # the request's row of the counts
    sampling: Sampling


class Kernels(Protocol):
    """A back end: it holds a rank's weights, and provides the operations of the forward pass, and sampling.

    The operations on `Rows` may be called only inside the `forward` that is given to `compile`. A back end may run them
    as they come, or record them once and replay them, so `forward` must not depend on the batch. Every rank makes the
    same calls in the same order.
    """

    is_asynchronous: bool
    """Whether it only queues a step on its device. If so, it also fills a batch's placeholders from its last sample."""

    @property
    def progress(self) -> int:
        """A counter that keeps rising while a step runs, so that a long step is not taken for a hang."""

    def matrix(self, parts: Sequence[AnyWeights], gate: AnyWeights | None = None) -> Matrix:
        """Keep a copy of a matrix that has the outputs of all `parts`, one after another. Quantised ones stay packed.

        The parts and the gate may differ in format. With a gate there is one part, and `linear` needs an activation.
        The result is plain data, in dataclasses, tuples and tensors, so that the weight cache can store it.
        """

    def experts(self, experts: Iterable[Expert], count: int) -> ExpertRecords:
        """Keep a copy of this rank's `count` experts of one layer, taken one by one. Quantised ones stay quantised."""

    def cache_experts(self, experts: ExpertLayers, slots: ExpertSlots) -> ExpertCache:
        """Put all layers behind one expert cache, before `compile`. Without one, every expert stays where it is."""

    def keep_hot_buffers(self, shape: HotBufferShape) -> HotBuffers:
        """Make the hot buffers, before `compile`. A model whose entries lie in host memory needs them."""

    def table(self, values: torch.Tensor) -> torch.Tensor:
        """Keep a float32 copy of a small tensor."""

    def lora_table(self, matrix: Matrix) -> LoRATable:
        """Return an empty table for a matrix's LoRA updates. Every linear layer has one, so it must cost little."""

    def set_adapter(self, slot: int, updates: Sequence[LoRAWeights]) -> None:
        """Keep a copy of an adapter in the model's dtype, in place of what the slot held. No updates free the slot.

        It is called after `compile`, between two steps. The slots are those below `ADAPTER_SLOTS`.
        """

    def compile(self, forward: Callable[[], Rows]) -> Callable[[Batch], torch.Tensor]:
        """Return a function that runs `forward` on a batch.

        On rank 0 its result is that of `forward`, such as the logits. It is float32, and valid until the next call.
        """

    def compile_drafter(self, forward: Callable[[], Rows]) -> Callable[[Batch], torch.Tensor]:
        """Do what `compile` has done, for an MTP drafter. The two share the page tables, but not their results."""

    def read_rows(self, store: RowStore) -> Rows:
        """Return what the store holds for each row. It must not be overwritten."""

    def write_rows(self, rows: Rows, store: RowStore) -> None:
        """Keep a copy of the rows for a later pass. After `select_sampled`, they are only the sampled ones."""

    def embed(
        self,
        embedding: Matrix,
        tokens: range,
        scale: float,
        positions: torch.Tensor | None,
        token_types: torch.Tensor | None = None,
    ) -> Rows:
        """Return each token's embedding times `scale`, plus its rows of `positions` and `token_types` if given.

        `tokens` is this rank's part of the vocabulary. The embedding of any other token is zeros.
        """

    def look_up(self, table: torch.Tensor) -> Rows:
        """Return each token's row of a table."""

    def norm(self, hidden_states: Rows, norm: NormWeights) -> Rows:
        """Apply an RMS norm or a layer norm to each row."""

    def norm_residual(self, hidden_states: Rows, norm: NormWeights) -> Rows:
        """Do what `norm` does, but keep the result in float32, as a residual is. The input may be overwritten."""

    def add(
        self,
        hidden_states: Rows,
        update: Rows,
        update_norm: NormWeights | None = None,
        scales: tuple[float, float] = (1, 1),
    ) -> Rows:
        """Return the residual plus the normed update, each times its scale. Both inputs may be overwritten."""

    def linear(
        self, rows: Rows, matrix: Matrix, activation: Activation | None = None, lora: LoRATable | None = None
    ) -> Rows:
        """Multiply by a matrix, and add its bias and the updates in `lora` of each row's adapter.

        Then apply the activation, with the matrix's gate if it has one.
        """

    def moe(self, rows: Rows, routes: Rows, experts: ExpertRecords, activation: Activation) -> Rows:
        """Run a mixture-of-experts (MoE) layer: return the weighted sum of the outputs of each row's experts.

        A row of `routes` holds k indices into `experts`, and then their k weights. An index beyond either end stands
        for another rank's expert, and adds nothing.
        """

    def attend(self, qkv: Rows, layer: AttentionLayer) -> Rows:
        """Norm the heads and apply RoPE, write keys and values to the KV cache, and run paged attention over it."""

    def attend_uncached(self, qkv: Rows, layer: AttentionHeads) -> Rows:
        """Do what `attend` does, for a batch of whole inputs and without a KV cache. `qkv` may be overwritten."""

    def attend_compressed(self, queries: Rows, sources: Rows, layer: CompressedLayer) -> Rows:
        """Do what `attend` does, for compressed attention.

        Each input holds these parts side by side, leaving out those that the layer lacks:

        - `queries`: this rank's heads; the indexer's heads.
        - `sources`: the window entry; the compressor's values and gates; those of the indexer; its head weights.
        """

    def gated_delta_rule(self, projected: Rows, layer: DeltaRuleLayer) -> Rows:
        """Run a Gated DeltaNet layer from its convolution to its gated norm, on the states that `Batch.states` names.

        `projected` holds this rank's queries, keys, values, output gates (z), b and a side by side, and may be
        overwritten.
        """

    def sigmoid_gate(self, rows: Rows, gates: Rows) -> Rows:
        """Multiply by the sigmoid of `gates`, which has as many columns or only one. `rows` may be overwritten."""

    def apply(self, function: Callable[..., torch.Tensor], inputs: Sequence[Rows], width: int) -> Rows:
        """Run a small operation that is written in PyTorch. `function` maps [rows, ...] to [rows, width].

        Its inputs and its result are float32. It must treat each row by itself, change no input and read no value back
        from the device. A back end that knows the function's class may run a fused kernel in its place.
        """

    def columns(self, rows: Rows, columns: range) -> Rows:
        """Return a view of some columns."""

    def select_sampled(self, hidden_states: Rows) -> Rows:
        """Return only the rows that need logits, or that are pooled."""

    def all_reduce(self, rows: Rows) -> Rows:
        """Return the sum over the tensor-parallel ranks. The all-reduce gives each rank the same bits."""

    def gather(self, rows: Rows, width: int) -> Rows:
        """Return, on rank 0, every rank's `Shard.of(width)` columns side by side."""

    def penalise(self, logits: torch.Tensor, counts: torch.Tensor, rows: Sequence[PenalisedRow]) -> None:
        """Apply repetition, presence and frequency penalties to some rows of `logits`, in place.

        `counts` is [slots, vocabulary] in int32: 1 if the prompt has the token, plus 2 for each use in the reply.
        """

    def sample(self, logits: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> torch.Tensor:
        """Sample a token for each row, by the rule in `workers.kernels.noise`, or `NOT_FINITE` if there is none.

        The result is on the device, and is valid until the next call.
        """

    def close(self) -> None: ...
