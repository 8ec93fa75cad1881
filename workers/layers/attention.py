"""Attention blocks: multi-head or grouped-query attention (GQA), and DeepSeek-V4's compressed attention.

A block does the projections. The attention kernel norms the heads, applies RoPE, and writes and reads the KV cache.
"""

from functools import reduce
from typing import NamedTuple

from kvcache.dtype import DType
from workers.kernels.interface import AttentionLayer, CompressedLayer, CompressorLayer, IndexerLayer, Matrix, Rows
from workers.layers.loader import WeightLoader
from workers.model.description import Attention, CompressedAttention, Compressor, Indexer
from workers.model.tensors import Linear, Norm

# A compressed layer's KV cache regions, in the order of `Shard.cache_layout`. Region 0 is the sliding window. Each
# compressor then has two: its entries and its state.
_COMPRESSOR_REGION = 1
_INDEXER_REGION = 3


class AttentionBlock:
    """Pre-norm attention over this rank's heads, with one fused QKV projection."""

    def __init__(self, attention: Attention, norm: Norm, layer_index: int, loader: WeightLoader) -> None:
        heads = loader.shard.heads(attention)
        rope = attention.rope
        region = loader.layout.region(layer_index)
        self._kernels = loader.kernels
        self._norm = loader.norm(norm)
        self._qkv_proj = loader.matrix(attention.query, attention.key, attention.value)
        self._layer = AttentionLayer(
            heads=heads,
            head_dim=attention.head_dim,
            scale=attention.scale,
            window=attention.window,
            region=region,
            query_cos_sin=loader.query_cos_sin(rope) if rope else None,
            key_cos_sin=loader.key_cos_sin(rope) if rope else None,
            query_norm=loader.optional_norm(attention.query_norm),
            key_norm=loader.optional_norm(attention.key_norm),
            value_norm=loader.optional_norm(attention.value_norm),
            soft_cap=attention.soft_cap,
            sinks=loader.table(attention.sinks)[heads.heads] if attention.sinks else None,
            writes=attention.kv_source_layer is None,
            is_cached_in_fp8=loader.layout.pools[region.pool].dtype is DType.FLOAT8,
        )
        self._output_proj = loader.matrix(attention.output)

    def __call__(self, hidden_states: Rows) -> Rows:
        kernels = self._kernels
        # [tokens, hidden] -> [tokens, (heads + 2 * kv_heads) * head_dim]
        qkv = kernels.linear(kernels.norm(hidden_states, self._norm), self._qkv_proj)
        attended = kernels.attend(qkv, self._layer)  # [tokens, heads * head_dim]
        partial_sum = kernels.linear(attended, self._output_proj)  # [tokens, hidden]
        return kernels.all_reduce(partial_sum)


class _OutputGroup(NamedTuple):
    """The low-rank output projection of one group of heads."""

    columns: range  # the group's part of this rank's attention output
    down_proj: Matrix
    up_proj: Matrix


class CompressedAttentionBlock:
    """DeepSeek-V4's attention, compressed sparse (CSA) or heavily compressed (HCA), over this rank's heads.

    Only the query heads are sharded. Every rank computes and stores all KV entries, and runs the whole indexer.
    """

    def __init__(self, attention: CompressedAttention, norm: Norm, layer_index: int, loader: WeightLoader) -> None:
        indexer = attention.indexer
        self._kernels = loader.kernels
        self._norm = loader.norm(norm)
        self._latent_proj = loader.matrix(attention.latent)
        self._latent_norm = loader.norm(attention.latent_norm)
        self._query_proj = loader.matrix(attention.query, indexer.query if indexer else None)
        self._source_proj = loader.matrix(*_source_projections(attention))
        self._layer = _load_compressed_layer(attention, layer_index, loader)
        self._output_groups = _load_output_groups(attention, loader)

    def __call__(self, hidden_states: Rows) -> Rows:
        kernels = self._kernels
        normed = kernels.norm(hidden_states, self._norm)  # [tokens, hidden]
        queries = kernels.linear(normed, self._latent_proj)  # [tokens, q_lora_rank]
        queries = kernels.norm(queries, self._latent_norm)
        queries = kernels.linear(queries, self._query_proj)  # [tokens, heads * head_dim + the indexer's queries]
        attended = kernels.attend_compressed(queries, kernels.linear(normed, self._source_proj), self._layer)
        group_outputs = (self._project_output(attended, group) for group in self._output_groups)
        return kernels.all_reduce(reduce(kernels.add, group_outputs))

    def _project_output(self, attended: Rows, group: _OutputGroup) -> Rows:
        kernels = self._kernels
        rows = kernels.columns(attended, group.columns)  # [tokens, the group's heads * head_dim]
        rows = kernels.linear(rows, group.down_proj)  # [tokens, o_lora_rank]
        return kernels.linear(rows, group.up_proj)  # [tokens, hidden]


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
        groups.append(_OutputGroup(columns=columns, down_proj=loader.matrix(down), up_proj=loader.matrix(up)))
        start = columns.stop
    return groups
