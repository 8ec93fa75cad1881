"""Estimates what a rank needs of its device beyond its weights and its KV cache. It imports no torch."""

from kvcache.dtype import DType
from kvcache.geometry import PageCost, pages_for
from kvcache.slab_size import gpu_slab_overhead
from workers.batch import MAX_PROMPT_LOGPROB_ROWS
from workers.kernels.gpu import needs as gpu_needs
from workers.model.description import (
    MAX_TILE_FLOATS,
    CompressedAttention,
    DenseMLP,
    Indexer,
    ModelDescription,
    MoE,
    RoPE,
    find,
)
from workers.model.linear_attention import GatedDeltaNet
from workers.model.pooling import HeadDense
from workers.model.tensors import Linear
from workers.speculation import max_verified_rows

_FLOAT_BYTES = 4
_INDEX_BYTES = 4
_ADDRESS_BYTES = 8

CONTEXT_BYTES = 768 << 20
"""For the CUDA context, the kernels and cuBLAS's workspaces."""
_NCCL_BYTES = 512 << 20
GRAPH_BYTES_PER_LAYER = 128 << 10
"""What the driver keeps of one layer's launches in one CUDA graph."""
_SPLIT_BYTES = _FLOAT_BYTES * gpu_needs.MAX_SPLIT_STATE_FLOATS
_MAX_FUSED_PARTS = 8
"""No linear layer fuses more stored matrices. An adapter may update each of them."""


class CpuWorkingMemory:
    """One step's activations and results, and the RoPE tables, all in float32.

    `draft_tokens` is the length of the longest draft, or 0 if the model does not speculate.
    """

    def __init__(self, model: ModelDescription, tp_size: int, *, draft_tokens: int = 0) -> None:
        self._model = model
        self._draft_tokens = draft_tokens
        self._state_rings = _state_ring_bytes(model, draft_tokens)
        tiles = _FLOAT_BYTES * 8 * MAX_TILE_FLOATS if any(find(model, CompressedAttention)) else 0
        self._fixed = _rope_bytes(model) + tiles
        self._per_row = _row_bytes(model, tp_size, block_element_bytes=_FLOAT_BYTES)
        # Logits, and log-probabilities or counts for penalties.
        self._per_request = _pooled_bytes(model) if model.pooler else 2 * _FLOAT_BYTES * model.vocabulary

    def eager_bytes(self, running: int, prefill: int) -> int:
        rows = most_rows(self._model, running, prefill)
        step = rows * self._per_row + running * self._per_request
        if self._draft_tokens:
            verified = max_verified_rows(running)
            step = max(step, verified * (self._per_row + self._per_request))
        return self._fixed + running * self._state_rings + step

    def graph_bytes(self, running: int, prefill: int) -> int:
        return 0

    def adapter_bytes(self, running: int, prefill: int, rank: int) -> int:
        """Count what a step takes more while the model has LoRA adapters, of which the highest rank is `rank`."""
        return _FLOAT_BYTES * most_rows(self._model, running, prefill) * _MAX_FUSED_PARTS * rank


class GpuWorkingMemory:
    """All that the Triton back end takes of a GPU with `card` bytes. `docs/gpu.md` lists the parts."""

    def __init__(
        self, model: ModelDescription, *, tp_size: int, dtype: DType, cost: PageCost, card: int, draft_tokens: int = 0
    ) -> None:
        self._model = model
        self._draft_tokens = draft_tokens
        self._state_rings = _state_ring_bytes(model, draft_tokens)
        self._fixed = _rope_bytes(model) + CONTEXT_BYTES + (gpu_slab_overhead(cost, card) if cost.pools else 0)
        self._fixed += _NCCL_BYTES if tp_size > 1 else 0
        self._per_row = _row_bytes(model, tp_size, block_element_bytes=dtype.bytes)
        self._per_logit = _logit_bytes(model, tp_size, dtype)
        paged_pools = sum(not pool.is_recurrent for pool in cost.pools)
        self._page_table = _ADDRESS_BYTES * paged_pools * pages_for(model.max_length, cost.page_size)
        split_states = [_FLOAT_BYTES * each.heads * (each.head_dim + 4) for each in model.attentions]
        self._split_state = max(split_states, default=0)
        self._indexer_scores = _FLOAT_BYTES * gpu_needs.MAX_INDEXER_FLOATS if any(find(model, Indexer)) else 0
        packed = [(linear.packing, linear.inputs) for linear in find(model, Linear) if linear.packing]
        self._split_k_sums = _FLOAT_BYTES * gpu_needs.MAX_SPLIT_K_FLOATS if packed else 0
        # An act-order matrix takes a reordered copy of its inputs.
        self._per_row += dtype.bytes * max((inputs for packing, inputs in packed if packing.is_reordered), default=0)
        # For each head, the chunked delta rule keeps a row of two matrices, and a few single numbers.
        delta_heads = max((-(-net.value_heads // tp_size) for net in find(model, GatedDeltaNet)), default=0)
        self._per_row += delta_heads * (2 * gpu_needs.STATE_CHUNK_ROWS * dtype.bytes + 4 * _FLOAT_BYTES)

    def eager_bytes(self, running: int, prefill: int) -> int:
        """Count all but the CUDA graphs."""
        rows = most_rows(self._model, running, prefill)
        if self._model.pooler:
            return self._fixed + self._pass_bytes(rows, sampled=rows) + running * _pooled_bytes(self._model)
        scored = min(prefill, MAX_PROMPT_LOGPROB_ROWS)
        eager = self._pass_bytes(rows, sampled=running + scored)
        # The sampler keeps counts for penalties, and log-probabilities take two more copies of their rows.
        verified = self._verified_rows(running)
        row_of_logits = _FLOAT_BYTES * self._model.vocabulary
        sampler = row_of_logits * (running + 2 * max(running, scored, verified))
        eager = max(eager, 2 * verified * row_of_logits)  # Verification may copy the logits, and then pick rows.
        return self._fixed + running * (self._page_table + self._state_rings) + eager + sampler

    def graph_bytes(self, running: int, prefill: int) -> int:
        """Count the graphs themselves, and the memory pool that they share, which holds the largest one's pass."""
        sizes = self._graph_rows(running, prefill)
        rows = min(most_rows(self._model, running, prefill), gpu_needs.MAX_GRAPH_ROWS)
        pool = self._pass_bytes(rows, sampled=rows if self._model.pooler else min(running, rows))
        if (verified := self._verified_rows(running)) > running:
            more_results = _FLOAT_BYTES * self._model.vocabulary * (verified - running)  # All graphs share these.
            pool = max(pool + more_results, self._pass_bytes(verified, sampled=verified))
        return pool + len(sizes) * len(self._model.layers) * GRAPH_BYTES_PER_LAYER

    def adapter_bytes(self, running: int, prefill: int, rank: int) -> int:
        """Count what the rank takes more while the model has LoRA adapters, of which the highest rank is `rank`.

        That is a second set of graphs, and the low-rank products of one layer, both in the graphs' pool and outside it.
        """
        rows = max(most_rows(self._model, running, prefill), gpu_needs.MAX_LORA_SPLIT_ROWS)
        columns = _MAX_FUSED_PARTS * (rank + -rank % gpu_needs.LORA_RANK_BLOCK)
        graphs = len(self._graph_rows(running, prefill)) * len(self._model.layers) * GRAPH_BYTES_PER_LAYER
        return graphs + _FLOAT_BYTES * (rows + gpu_needs.MAX_LORA_SPLIT_ROWS) * columns

    def _graph_rows(self, running: int, prefill: int) -> list[int]:
        if self._model.pooler:
            return gpu_needs.pooling_graph_rows(most_rows(self._model, running, prefill))
        sizes = [*gpu_needs.decode_graph_rows(running), *gpu_needs.mixed_graph_rows(running, prefill)]
        return sizes + gpu_needs.verification_graph_rows(running) if self._draft_tokens else sizes

    def _verified_rows(self, running: int) -> int:
        return max_verified_rows(running) if self._draft_tokens else 0

    def _pass_bytes(self, rows: int, sampled: int) -> int:
        activations = rows * self._per_row + self._split_k_sums
        if self._model.pooler:
            return activations + sampled * _FLOAT_BYTES * self._model.hidden
        scratch = min(sampled * gpu_needs.MAX_SPLITS * self._split_state, _SPLIT_BYTES) + self._indexer_scores
        return activations + sampled * self._model.vocabulary * self._per_logit + scratch


def most_rows(model: ModelDescription, running: int, prefill: int) -> int:
    """Return the rows of the largest step. A pooling model does not decode, and does not split a long input."""
    return max(prefill, model.max_length) if model.pooler else running + prefill


def hot_buffer_bytes(model: ModelDescription, dtype: DType, *, running: int, prefill: int, on_gpu: bool) -> int:
    """Count what HiSparse takes of a device: in each layer, a hot buffer for every request that may run.

    A GPU also has room for one layer's entries of the longest prompt, for finding entries, and for their addresses.
    """
    total = shared = 0
    for layer in model.attentions:
        if isinstance(layer, CompressedAttention) and layer.hot_buffer_size and layer.compressor and layer.indexer:
            entry_bytes = layer.compressor.width * dtype.bytes
            total += running * layer.hot_buffer_size * (entry_bytes + 2 * _INDEX_BYTES)
            entries = model.max_length // layer.compressor.rate
            rows = max(running + prefill, max_verified_rows(running)) + gpu_needs.MAX_GRAPH_ROWS
            shared = entries * (entry_bytes + running * _INDEX_BYTES) + running * layer.hot_buffer_size * _ADDRESS_BYTES
            shared += rows * layer.indexer.top_k * (_ADDRESS_BYTES + _INDEX_BYTES)
    return total + on_gpu * shared


def _pooled_bytes(model: ModelDescription) -> int:
    """Count the copies of one input's vector in the pooling head."""
    assert model.pooler
    widths = [step.weight.shape[0] for step in model.pooler.steps if isinstance(step, HeadDense)]
    return 3 * _FLOAT_BYTES * max([len(model.pooler.modes) * model.hidden, *widths])


def _logit_bytes(model: ModelDescription, tp_size: int, dtype: DType) -> int:
    """Count the copies of one logit on a GPU, from the LM head to the sampler. Soft-capping makes two, in float32."""
    in_shard = dtype.bytes + (2 * _FLOAT_BYTES if model.logit_cap else 0)
    gathered = 2 * (_FLOAT_BYTES if model.logit_cap else dtype.bytes) if tp_size > 1 else 0
    return -(-in_shard // tp_size) + gathered + _FLOAT_BYTES


def _state_ring_bytes(model: ModelDescription, draft_tokens: int) -> int:
    """Count the compressors' states that one running request has outside the KV cache."""
    layers = [attention for attention in model.attentions if isinstance(attention, CompressedAttention)]
    floats = sum(2 * compressor.parts * compressor.width for layer in layers for compressor in layer.compressors)
    return _FLOAT_BYTES * (draft_tokens + 1) * floats


def _rope_bytes(model: ModelDescription) -> int:
    # Where queries are scaled by their position, they have a table of their own.
    columns = sum(rope.rotary_dim * (2 if rope.query_growth else 1) for rope in set(find(model, RoPE)))
    return _FLOAT_BYTES * model.max_length * columns


def _row_bytes(model: ModelDescription, tp_size: int, block_element_bytes: int) -> int:
    """Count one token's activations. The residual and its copies are always float32, unlike the inside of a block."""
    streams = model.merge.streams if model.merge else 1
    embeddings = model.layer_embeddings.table.inputs if model.layer_embeddings else 0
    widest_block = max(
        *(4 * attention.heads * attention.head_dim // tp_size for attention in model.attentions),
        *(4 * net.value_heads * (net.key_dim + net.value_dim) // tp_size for net in find(model, GatedDeltaNet)),
        *(4 * block.up.outputs // tp_size for block in find(model, DenseMLP)),
        *(2 * block.router.top_k * (model.hidden + block.downs.inputs) for block in find(model, MoE)),
    )
    residual = 4 * streams * model.hidden + 4 * embeddings
    return _FLOAT_BYTES * residual + block_element_bytes * (4 * model.hidden + widest_block)
