"""Attention, plain and compressed."""

from functools import reduce
from itertools import accumulate, pairwise

from workers.kernels.interface import AttentionLayer, CompressedLayer, CompressorLayer, IndexerLayer, Rows
from workers.layers.loader import Loader
from workers.model.description import Attention, CompressedAttention, Compressor
from workers.model.tensors import Norm


class AttentionBlock:
    def __init__(self, attention: Attention, norm: Norm, index: int, load: Loader) -> None:
        heads, rope = load.shard.heads(attention), attention.rope
        self._kernels, self._norm = load.kernels, load.norm(norm)
        self._qkv = load.matrix(attention.query, attention.key, attention.value)
        self._layer = AttentionLayer(
            heads,
            attention.head_dim,
            attention.scale,
            attention.window,
            load.layout.region(index),
            query_cos_sin=load.query_cos_sin(rope) if rope else None,
            key_cos_sin=load.key_cos_sin(rope) if rope else None,
            query_norm=load.optional_norm(attention.query_norm),
            key_norm=load.optional_norm(attention.key_norm),
            value_norm=load.optional_norm(attention.value_norm),
            soft_cap=attention.soft_cap,
            sinks=load.table(attention.sinks)[heads.heads] if attention.sinks else None,
            writes=attention.reads is None,
        )
        self._output = load.matrix(attention.output)

    def __call__(self, hidden_states: Rows) -> Rows:
        k = self._kernels
        qkv = k.linear(k.norm(hidden_states, self._norm), self._qkv)  # [rows, (heads + 2 kv heads) * width]
        return k.all_reduce(k.linear(k.attend(qkv, self._layer), self._output))


class CompressedBlock:
    """Every rank computes and stores all entries, and makes the indexer's choice for itself."""

    def __init__(self, attention: CompressedAttention, norm: Norm, index: int, load: Loader) -> None:
        def compressor(described: Compressor, first_entry: int) -> CompressorLayer:
            gates = load.table(described.position_gates).unflatten(1, (described.parts, -1))
            regions = (load.layout.region(index, first_entry + i) for i in range(2))
            return CompressorLayer(gates, load.norm(described.norm), *regions)

        indexer = attention.indexer
        self._kernels, self._norm = load.kernels, load.norm(norm)
        self._latent, self._latent_norm = load.matrix(attention.latent), load.norm(attention.latent_norm)
        self._queries = load.matrix(attention.query, indexer.query if indexer else None)
        compressed = (linear for each in attention.compressors for linear in (each.values, each.gates))
        self._sources = load.matrix(attention.entry, *compressed, indexer.head_weights if indexer else None)
        self._layer = CompressedLayer(
            attention.head_dim,
            attention.window,
            load.layout.region(index),
            load.key_cos_sin(attention.rope),
            load.norm(attention.entry_norm),
            load.table(attention.sinks)[load.shard.heads(attention).heads],
            compressor(attention.compressor, first_entry=1) if attention.compressor else None,
            IndexerLayer(indexer.heads, indexer.keep, compressor(indexer.keys, first_entry=3)) if indexer else None,
        )
        edges = accumulate((len(first.columns) for first, _ in attention.outputs), initial=0)
        self._groups = [
            (range(start, stop), load.matrix(first), load.matrix(second))
            for (start, stop), (first, second) in zip(pairwise(edges), attention.outputs, strict=True)
        ]

    def __call__(self, hidden_states: Rows) -> Rows:
        k = self._kernels
        normed = k.norm(hidden_states, self._norm)
        queries = k.linear(k.norm(k.linear(normed, self._latent), self._latent_norm), self._queries)
        attended = k.attend_compressed(queries, k.linear(normed, self._sources), self._layer)  # [rows, heads * width]
        groups = (k.linear(k.linear(k.columns(attended, own), first), second) for own, first, second in self._groups)
        return k.all_reduce(reduce(k.add, groups))
