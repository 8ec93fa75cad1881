"""Which part of a model each rank of a group holds, and what that costs.

Attention is split by heads, a feed-forward block by its inner width, a mixture by experts, and the embeddings and the
head by vocabulary. Every rank holds the rest, which is small.
"""

from dataclasses import dataclass, replace

from kvcache.dtype import DType
from kvcache.geometry import PageCost
from kvcache.layout import FULL_POOL, CacheLayout, Entry, LayerCache, PoolSpec
from workers.model.description import (
    Attention,
    CompressedAttention,
    FeedForward,
    Layer,
    ModelDescription,
    ModelError,
    MoE,
)
from workers.model.tensors import Linear

WINDOW_POOL = 1
"""The index of the sliding-window pool, in a model that has such layers."""


@dataclass(frozen=True)
class HeadShard:
    """A run of query heads and the KV heads that they read. A KV head that two ranks read is stored by both."""

    heads: range
    kv_heads: range
    heads_per_kv_head: int

    def kv_head_of(self) -> list[int]:
        """For each of this rank's query heads, the index of its KV head on this rank."""
        return [head // self.heads_per_kv_head - self.kv_heads.start for head in self.heads]


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    tp_size: int = 1

    def of(self, count: int) -> range:
        """This rank's part of `count` things. Parts differ by at most one."""
        return range(count * self.rank // self.tp_size, count * (self.rank + 1) // self.tp_size)

    def heads(self, attention: Attention | CompressedAttention) -> HeadShard:
        heads = self._at_least_one_of(attention.heads, "attention heads")
        group = attention.heads // (attention.kv_heads if isinstance(attention, Attention) else 1)
        return HeadShard(heads, range(heads[0] // group, heads[-1] // group + 1), group)

    def part_of(self, model: ModelDescription) -> ModelDescription:
        """The same description, with each matrix narrowed to what this rank holds."""
        extra = model.layer_embeddings
        return replace(
            model,
            embedding=self._rows(model.embedding),
            head=model.head and self._rows(model.head),
            positions=None if self.rank else model.positions,
            layer_embeddings=extra and replace(extra, table=self._rows(extra.table)),
            layers=tuple(map(self._layer, model.layers)),
        )

    def weight_bytes(self, model: ModelDescription, dtype: DType) -> int:
        return sum(part.bytes(dtype.bytes) for part in self.part_of(model).parts())

    def cache_layout(self, model: ModelDescription, page_size: int, dtype: DType) -> CacheLayout:
        if page_size % model.compressed_tokens:
            raise ModelError(
                f"page_size is {page_size}; it must be a multiple of {model.compressed_tokens}, "
                "since this model compresses so many tokens into one entry"
            )
        layers = tuple(self._cache(layer.attention, page_size, dtype) for layer in model.layers)
        return CacheLayout(pools=_cache_pools(model, dtype), layers=layers, page_size=page_size)

    def _cache(self, attention: Attention | CompressedAttention, page_size: int, dtype: DType) -> LayerCache:
        kv_heads = len(self.heads(attention).kv_heads)
        if isinstance(attention, Attention):
            own = Entry(WINDOW_POOL if attention.window else FULL_POOL, (2, kv_heads, attention.head_dim))
            return LayerCache((own,)) if attention.reads is None else LayerCache(reads=attention.reads)
        entries = [Entry(WINDOW_POOL, (attention.head_dim,))]
        for compressor in attention.compressors:
            float32_state = (2, compressor.parts, compressor.width, 4 // dtype.bytes)
            entries.append(Entry(FULL_POOL, (compressor.width,), tokens=compressor.rate))
            entries.append(Entry(WINDOW_POOL, float32_state, tokens=page_size))
        return LayerCache(tuple(entries))

    def _layer(self, layer: Layer) -> Layer:
        attention, block = layer.attention, layer.feed_forward
        return replace(
            layer,
            attention=self._attention(attention) if isinstance(attention, Attention) else self._compressed(attention),
            feed_forward=self._feed_forward(block) if isinstance(block, FeedForward) else self._moe(block),
        )

    def _attention(self, attention: Attention) -> Attention:
        heads = self.heads(attention)
        queries, keys = _elements(heads.heads, attention.head_dim), _elements(heads.kv_heads, attention.head_dim)
        return replace(
            attention,
            query=attention.query.with_rows(queries),
            key=attention.key and attention.key.with_rows(keys),
            value=attention.value and attention.value.with_rows(keys),
            output=self._summed(attention.output, queries),
        )

    def _compressed(self, attention: CompressedAttention) -> CompressedAttention:
        own, outputs = _elements(self.heads(attention).heads, attention.head_dim), []
        for group, (first, second) in enumerate(attention.outputs):
            start = group * first.inputs
            if columns := range(max(0, own.start - start), min(first.inputs, own.stop - start)):
                outputs.append((first.with_columns(columns), second))
        return replace(attention, query=attention.query.with_rows(own), outputs=tuple(outputs))

    def _feed_forward(self, block: FeedForward) -> FeedForward:
        down = self._summed(block.down, self.of(block.down.inputs))
        return replace(block, gate=block.gate and self._rows(block.gate), up=self._rows(block.up), down=down)

    def _moe(self, block: MoE) -> MoE:
        own = self._at_least_one_of(block.ups.count, "experts")
        gates, ups, downs = (replace(matrices, experts=own) for matrices in (block.gates, block.ups, block.downs))
        return replace(
            block, gates=gates, ups=ups, downs=downs, shared=block.shared and self._feed_forward(block.shared)
        )

    def _rows(self, linear: Linear) -> Linear:
        return linear.with_rows(self.of(len(linear.rows)))

    def _summed(self, linear: Linear, columns: range) -> Linear:
        """Of the ranks whose results are summed, one adds the bias."""
        return replace(linear.with_columns(columns), bias=linear.bias and not self.rank)

    def _at_least_one_of(self, count: int, things: str) -> range:
        if self.tp_size > count:
            raise ModelError(
                f"tensor_parallel_size is {self.tp_size}; it must be from 1 to {count}, the model's number of {things}"
            )
        return self.of(count)


def _cache_pools(model: ModelDescription, dtype: DType) -> tuple[PoolSpec, ...]:
    """List the pools of the model's KV cache. Layers with different windows share one pool, which keeps the widest."""
    pools = [PoolSpec(name="full", dtype=dtype)]
    if model.window:
        pools.append(PoolSpec(name="window", dtype=dtype, window=model.window))
    return tuple(pools)


def _elements(heads: range, width: int) -> range:
    return range(heads.start * width, heads.stop * width)


def shards(tp_size: int) -> list[Shard]:
    return [Shard(rank, tp_size) for rank in range(tp_size)]


def page_cost(model: ModelDescription, tp_size: int, page_size: int, dtype: DType) -> PageCost:
    layouts = [shard.cache_layout(model, page_size, dtype) for shard in shards(tp_size)]
    pools = layouts[0].pools
    page_bytes = tuple(max(layout.page_bytes(pool) for layout in layouts) for pool in range(len(pools)))
    return PageCost(page_size=page_size, pools=pools, page_bytes=page_bytes)
