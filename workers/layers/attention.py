"""Attention blocks: multi-head or grouped-query attention (GQA), and DeepSeek-V4's compressed attention.

A block does the projections. The attention kernel norms the heads, applies RoPE, and writes and reads the KV cache.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

from kvcache.dtype import DType
from workers.kernels.interface import (
    AttentionHeads,
    AttentionLayer,
    CompressedLayer,
    CompressorLayer,
    IndexerLayer,
    Rows,
)
from workers.layers.linear import LinearLayer
from workers.layers.loader import WeightLoader
from workers.model.description import Attention, CompressedAttention, Compressor, Indexer
from workers.model.tensors import Linear, Norm

# A compressed layer's KV cache regions, in the order of `Shard.cache_layout`. Region 0 is the sliding window. Each
# compressor then has two: its entries and its state.
_COMPRESSOR_REGION = 1
_INDEXER_REGION = 3


class AttentionBlock:
    """Attention over this rank's heads, with one fused QKV projection. It applies its own pre-norm, if it has one."""

    def __init__(self, attention: Attention, norm: Norm | None, layer_index: int, loader: WeightLoader) -> None:
        self._kernels = loader.kernels
        self._norm = loader.optional_norm(norm)
        self._qkv_proj = loader.linear(attention.query, attention.key, attention.value)
        self._attend = _load_attention(attention, layer_index, loader)
        self._gate_proj = loader.linear(attention.output_gate) if attention.output_gate else None
        self._output_proj = loader.linear(attention.output)

    def __call__(self, hidden_states: Rows) -> Rows:
        kernels = self._kernels
        normed = kernels.norm(hidden_states, self._norm) if self._norm else hidden_states
        gates = self._gate_proj(normed) if self._gate_proj else None
        qkv = self._qkv_proj(normed)  # [tokens, (heads + 2 * kv_heads) * head_dim]
        del normed  # A back end may reuse its memory.
        attended = self._attend(qkv)  # [tokens, heads * head_dim]
        if gates is not None:
            attended = kernels.sigmoid_gate(attended, gates)
        partial_sum = self._output_proj(attended)  # [tokens, hidden]
        return kernels.all_reduce(partial_sum)


def _load_attention(attention: Attention, layer_index: int, loader: WeightLoader) -> Callable[[Rows], Rows]:
    """Return the layer's attention: over the KV cache or, in a model that has none, over the step's own inputs."""
    shard = loader.shard.heads(attention)
    rope = attention.rope
    heads = AttentionHeads(
        heads=shard,
        head_dim=attention.head_dim,
        scale=attention.scale,
        window=attention.window,
        query_cos_sin=loader.query_cos_sin(rope) if rope else None,
        key_cos_sin=loader.key_cos_sin(rope) if rope else None,
        query_norm=loader.optional_norm(attention.query_norm),
        key_norm=loader.optional_norm(attention.key_norm),
        value_norm=loader.optional_norm(attention.value_norm),
        soft_cap=attention.soft_cap,
        sinks=loader.table(attention.sinks)[shard.heads] if attention.sinks else None,
        is_causal=attention.is_causal,
    )
    if not loader.layout.pools:
        return partial(loader.kernels.attend_uncached, layer=heads)
    region = loader.layout.region(layer_index if attention.kv_source_layer is None else attention.kv_source_layer)
    layer = AttentionLayer(
        **vars(heads),
        region=region,
        writes=attention.kv_source_layer is None,
        is_cached_in_fp8=loader.layout.pools[region.pool].dtype is DType.FLOAT8,
    )
    return partial(loader.kernels.attend, layer=layer)


class _OutputGroup(NamedTuple):
    """The low-rank output projection of one group of heads."""

    columns: range  # the group's part of this rank's attention output
    down_proj: LinearLayer
    up_proj: LinearLayer


class CompressedAttentionBlock:
    """DeepSeek-V4's attention, compressed sparse (CSA) or heavily compressed (HCA), over this rank's heads.

    Only the query heads are sharded. Every rank computes and stores all KV entries, and runs the whole indexer.
    """

    def __init__(self, attention: CompressedAttention, norm: Norm, layer_index: int, loader: WeightLoader) -> None:
        indexer = attention.indexer
        self._kernels = loader.kernels
        self._norm = loader.norm(norm)
        self._latent_proj = loader.linear(attention.latent)
        self._latent_norm = loader.norm(attention.latent_norm)
        self._query_proj = loader.linear(attention.query, indexer.query if indexer else None)
        self._source_proj = loader.linear(*_source_projections(attention))
        self._layer = _load_compressed_layer(attention, layer_index, loader)
        self._output_groups = _load_output_groups(attention, loader)

    def __call__(self, hidden_states: Rows) -> Rows:
        kernels = self._kernels
        normed = kernels.norm(hidden_states, self._norm)  # [tokens, hidden]
        queries = self._latent_proj(normed)  # [tokens, q_lora_rank]
        queries = kernels.norm(queries, self._latent_norm)
        queries = self._query_proj(queries)  # [tokens, heads * head_dim + the indexer's queries]
        attended = kernels.attend_compressed(queries, self._source_proj(normed), self._layer)
        group_outputs = (self._project_output(attended, group) for group in self._output_groups)
        return kernels.all_reduce(reduce(kernels.add, group_outputs))

    def _project_output(self, attended: Rows, group: _OutputGroup) -> Rows:
        rows = self._kernels.columns(attended, group.columns)  # [tokens, the group's heads * head_dim]
        rows = group.down_proj(rows)  # [tokens, o_lora_rank]
        return group.up_proj(rows)  # [tokens, hidden]


def _source_projections(attention: CompressedAttention) -> list[Linear]:
    """List the matrices that make the `sources` of `Kernels.attend_compressed`, in the order that it expects."""
    projections = [attention.entry]
    for compressor in attention.compressors:
        projections += [compressor.values, compressor.gates]
    if attention.indexer:
        projections.append(attention.indexer.head_weights)
    return projections


def _load_compressed_layer(attention: CompressedAttention, layer_index: int, loader: WeightLoader) -> CompressedLayer:
    def load_compressor(compressor: Compressor, first_region: int) -> CompressorLayer:
        return CompressorLayer(
            position_gates=loader.table(compressor.position_gates).unflatten(1, (compressor.parts, -1)),
            norm=loader.norm(compressor.norm),
            entries=loader.layout.region(layer_index, first_region),
            state=loader.layout.region(layer_index, first_region + 1),
            state_ring=loader.state_ring(2, compressor.parts, compressor.width),
        )

    def load_indexer(indexer: Indexer) -> IndexerLayer:
        keys = load_compressor(indexer.keys, _INDEXER_REGION)
        return IndexerLayer(heads=indexer.heads, top_k=indexer.top_k, keys=keys)

    return CompressedLayer(
        head_dim=attention.head_dim,
        window=attention.window,
        region=loader.layout.region(layer_index),
        cos_sin=loader.key_cos_sin(attention.rope),
        entry_norm=loader.norm(attention.entry_norm),
        sinks=loader.table(attention.sinks)[loader.shard.heads(attention).heads],
        compressor=load_compressor(attention.compressor, _COMPRESSOR_REGION) if attention.compressor else None,
        indexer=load_indexer(attention.indexer) if attention.indexer else None,
    )


def _load_output_groups(attention: CompressedAttention, loader: WeightLoader) -> list[_OutputGroup]:
    groups = []
    start = 0
    for down, up in attention.outputs:
        columns = range(start, start + len(down.columns))
        groups.append(_OutputGroup(columns=columns, down_proj=loader.linear(down), up_proj=loader.linear(up)))
        start = columns.stop
    return groups
