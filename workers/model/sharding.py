"""Tensor parallelism: which shard of a model's weights and KV cache each rank holds, and what that costs.

Attention and Gated DeltaNet are split by heads, an MLP by its intermediate size, an MoE by experts, and the embeddings
and the LM head by vocabulary. The rest is small, and is replicated. Sharding maps one description to another, so no
family knows of it.
"""

from dataclasses import dataclass, replace

from kvcache.dtype import DType
from kvcache.expert_slots import ExpertSlots
from kvcache.geometry import PageCost
from kvcache.layout import FULL_POOL, CacheLayout, Entry, LayerCache, PoolSpec
from workers.model.description import (
    Attention,
    CompressedAttention,
    DenseMLP,
    Layer,
    ModelDescription,
    ModelError,
    MoE,
    find,
)
from workers.model.linear_attention import GatedDeltaNet
from workers.model.quantisation import UNIT
from workers.model.tensors import Linear

WINDOW_POOL = 1
"""The index of the sliding-window pool, in a model that has such layers."""

FP8_SCALE_BYTES = 8
"""In FP8, each key and each value has a float32 scale, which puts its largest element on one of `FP8_TOP_LEVELS`."""

FP8_TOP_LEVELS = (448.0, 416.0, 384.0, 352.0, 320.0, 288.0, 256.0, 240.0)
"""A level of each mantissa. With any of them the largest element, which is often an outlier, is exact.

Each rounds the other elements differently, and the one with the least squared error is taken.
"""


@dataclass(frozen=True)
class HeadShard:
    """One rank's query heads and the KV heads that they read. Under GQA, two ranks may both store a KV head."""

    heads: range
    kv_heads: range
    heads_per_kv_head: int

    def kv_head_of(self) -> list[int]:
        """Return, for each of this rank's query heads, the index of its KV head on this rank."""
        return [head // self.heads_per_kv_head - self.kv_heads.start for head in self.heads]


@dataclass(frozen=True)
class DeltaHeadShard:
    """One rank's value heads of a Gated DeltaNet layer, and the key heads that they read. Ranks may share one."""

    value_heads: range
    key_heads: range
    key_head_of: tuple[int, ...]  # for each of this rank's value heads, the index of its key head on this rank

    def channels(self, key_dim: int, value_dim: int) -> int:
        """Count the elements of this rank's queries, keys and values."""
        return 2 * len(self.key_heads) * key_dim + len(self.value_heads) * value_dim


@dataclass(frozen=True)
class Shard:
    """One rank's place in a tensor-parallel group, from which its share of a model follows."""

    rank: int = 0
    tp_size: int = 1

    def of(self, count: int) -> range:
        """Return this rank's share of `count` things. The ranks' shares differ in size by at most one."""
        return range(count * self.rank // self.tp_size, count * (self.rank + 1) // self.tp_size)

    def heads(self, attention: Attention | CompressedAttention) -> HeadShard:
        """Return this rank's heads. `tp_size` need not divide the number of query heads or of KV heads."""
        heads = self._at_least_one_of(attention.heads, "attention heads")
        total_kv_heads = attention.kv_heads if isinstance(attention, Attention) else 1
        group_size = attention.heads // total_kv_heads
        kv_heads = range(heads[0] // group_size, heads[-1] // group_size + 1)
        return HeadShard(heads=heads, kv_heads=kv_heads, heads_per_kv_head=group_size)

    def delta_heads(self, net: GatedDeltaNet) -> DeltaHeadShard:
        """Return this rank's heads of a recurrent layer. `tp_size` need not divide either number of heads."""
        value_heads = self._at_least_one_of(net.value_heads, "linear attention heads")
        read = [net.key_head_of(head) for head in value_heads]
        key_heads = range(min(read), max(read) + 1)
        return DeltaHeadShard(value_heads, key_heads=key_heads, key_head_of=tuple(map(key_heads.index, read)))

    def part_of(self, model: ModelDescription) -> ModelDescription:
        """Return the same description, with each matrix sliced to what this rank holds."""
        layer_embeddings = model.layer_embeddings
        if layer_embeddings:
            layer_embeddings = replace(layer_embeddings, table=self._split_outputs(layer_embeddings.table))
        return replace(
            model,
            embedding=self._split_outputs(model.embedding),
            head=self._split_outputs(model.head) if model.head else None,
            positions=model.positions if self.rank == 0 else None,  # The all-reduce must add them only once.
            token_types=model.token_types if self.rank == 0 else None,
            layer_embeddings=layer_embeddings,
            layers=tuple(self._layer(layer) for layer in model.layers),
            mtp=replace(model.mtp, layer=self._layer(model.mtp.layer)) if model.mtp else None,
        )

    def weight_bytes(self, model: ModelDescription, dtype: DType) -> int:
        """Return the memory that this rank's weights take once they are loaded."""
        return sum(part.bytes(dtype.bytes) for part in self.part_of(model).parts())

    def cache_layout(self, model: ModelDescription, page_size: int, dtype: DType) -> CacheLayout:
        """Return what each layer stores in this rank's KV cache, and in which pool. A pooling model has no pools."""
        if model.pooler:
            return CacheLayout(pools=(), layers=(), page_size=page_size)
        if page_size % model.compressed_tokens:
            raise ModelError(
                f"page_size is {page_size}; it must be a multiple of {model.compressed_tokens}, "
                "since this model compresses so many tokens into one entry"
            )
        if dtype is DType.FLOAT8 and any(isinstance(layer.attention, CompressedAttention) for layer in model.layers):
            raise ModelError("kv_cache_dtype is fp8; it must be auto, since this model compresses its KV cache itself")
        if dtype is DType.FLOAT8 and page_size % 4:  # Pages must begin on 16 bytes.
            raise ModelError(f"page_size is {page_size}; it must be a multiple of 4, since kv_cache_dtype is fp8")
        pools = _cache_pools(model, dtype)
        layers = tuple(
            self._layer_state(layer.attention, pool=len(pools) - 1, page_size=page_size)
            if isinstance(layer.attention, GatedDeltaNet)
            else self._layer_cache(layer.attention, page_size, dtype)
            for layer in model.layers + ((model.mtp.layer,) if model.mtp else ())
        )
        return CacheLayout(pools=pools, layers=layers, page_size=page_size)

    def _layer_state(self, net: GatedDeltaNet, pool: int, page_size: int) -> LayerCache:
        """List what a state slot holds of a recurrent layer: the heads' states, and the convolution's last inputs."""
        heads = self.delta_heads(net)
        states = (len(heads.value_heads), net.key_dim, net.value_dim)
        history = (net.taps - 1, heads.channels(net.key_dim, net.value_dim))
        return LayerCache((Entry(pool, states, tokens=page_size), Entry(pool, history, tokens=page_size)))

    def _layer_cache(self, attention: Attention | CompressedAttention, page_size: int, dtype: DType) -> LayerCache:
        kv_heads = len(self.heads(attention).kv_heads)
        if isinstance(attention, CompressedAttention):
            return _compressed_layer_cache(attention, page_size, dtype)
        if attention.kv_source_layer is not None:
            return LayerCache(reads=attention.kv_source_layer)
        pool = WINDOW_POOL if attention.window else FULL_POOL
        return LayerCache((kv_entry(pool, kv_heads=kv_heads, head_dim=attention.head_dim, dtype=dtype),))

    def _layer(self, layer: Layer) -> Layer:
        block = layer.feed_forward
        layer = replace(layer, feed_forward=self._mlp(block) if isinstance(block, DenseMLP) else self._moe(block))
        if isinstance(layer.attention, Attention):
            return replace(layer, attention=self._attention(layer.attention))
        if isinstance(layer.attention, GatedDeltaNet):
            return replace(layer, attention=self._delta_net(layer.attention))
        return replace(layer, attention=self._compressed(layer.attention))

    def _attention(self, attention: Attention) -> Attention:
        heads = self.heads(attention)
        query_rows = _elements_of(heads.heads, attention.head_dim)
        kv_rows = _elements_of(heads.kv_heads, attention.head_dim)
        return replace(
            attention,
            query=attention.query.with_rows(query_rows),
            key=attention.key.with_rows(kv_rows) if attention.key else None,
            value=attention.value.with_rows(kv_rows) if attention.value else None,
            output_gate=attention.output_gate.with_rows(query_rows) if attention.output_gate else None,
            output=self._split_inputs(attention.output, query_rows),
        )

    def _delta_net(self, net: GatedDeltaNet) -> GatedDeltaNet:
        heads = self.delta_heads(net)
        key_rows = _elements_of(heads.key_heads, net.key_dim)
        value_rows = _elements_of(heads.value_heads, net.value_dim)
        return replace(
            net,
            query=net.query.with_rows(key_rows),
            key=net.key.with_rows(key_rows),
            value=net.value.with_rows(value_rows),
            output_gate=net.output_gate.with_rows(value_rows),
            beta=net.beta.with_rows(heads.value_heads),
            decay=net.decay.with_rows(heads.value_heads),
            output=self._split_inputs(net.output, value_rows),
        )

    def _compressed(self, attention: CompressedAttention) -> CompressedAttention:
        """Keep this rank's query heads, and the parts of the output groups that those heads feed."""
        query_rows = _elements_of(self.heads(attention).heads, attention.head_dim)
        outputs = []
        for group, (down, up) in enumerate(attention.outputs):
            group_start = group * down.inputs
            columns = range(max(0, query_rows.start - group_start), min(down.inputs, query_rows.stop - group_start))
            if columns:
                outputs.append((down.with_columns(columns), up))
        return replace(attention, query=attention.query.with_rows(query_rows), outputs=tuple(outputs))

    def _mlp(self, mlp: DenseMLP) -> DenseMLP:
        """Keep this rank's share of the intermediate size. It is of whole units, if that keeps `down` packed."""
        units, rest = divmod(mlp.down.inputs, UNIT)
        by_units = mlp.down.packing and not rest and units >= self.tp_size
        share = _elements_of(self.of(units), UNIT) if by_units else self.of(mlp.down.inputs)
        return replace(
            mlp,
            gate=mlp.gate.with_rows(share) if mlp.gate else None,
            up=mlp.up.with_rows(share),
            down=self._split_inputs(mlp.down, share),
        )

    def _moe(self, moe: MoE) -> MoE:
        experts = self._at_least_one_of(moe.ups.count, "experts")
        return replace(
            moe,
            gates=replace(moe.gates, experts=experts),
            ups=replace(moe.ups, experts=experts),
            downs=replace(moe.downs, experts=experts),
            shared=self._mlp(moe.shared) if moe.shared else None,
        )

    def _split_outputs(self, linear: Linear) -> Linear:
        """Keep this rank's share of the outputs, as a column-parallel or vocabulary-parallel layer does."""
        return linear.with_rows(self.of(len(linear.rows)))

    def _split_inputs(self, linear: Linear, inputs: range) -> Linear:
        """Keep some of the inputs, as a row-parallel layer does. An all-reduce follows, so only rank 0 has the bias."""
        return replace(linear.with_columns(inputs), bias=linear.bias and self.rank == 0)

    def _at_least_one_of(self, count: int, things: str) -> range:
        if self.tp_size > count:
            raise ModelError(
                f"tensor_parallel_size is {self.tp_size}; it must be from 1 to {count}, the model's number of {things}"
            )
        return self.of(count)


def kv_entry(pool: int, kv_heads: int, head_dim: int, dtype: DType) -> Entry:
    """Return what attention stores of a token: a key and a value for each KV head, and in FP8 their scales."""
    return Entry(pool, (kv_heads, 2 * head_dim + (FP8_SCALE_BYTES if dtype is DType.FLOAT8 else 0)))


def _compressed_layer_cache(attention: CompressedAttention, page_size: int, dtype: DType) -> LayerCache:
    """List the sliding window's entries and then, for each compressor, its entries and its state for each page."""
    entries = [Entry(WINDOW_POOL, (attention.head_dim,))]
    for compressor in attention.compressors:
        # The state is float32 whatever the pool's type, so the last dimension counts the elements in four bytes.
        state_shape = (2, compressor.parts, compressor.width, 4 // dtype.bytes)
        is_on_host = compressor is attention.compressor and attention.hot_buffer_size is not None
        entries.append(Entry(FULL_POOL, (compressor.width,), tokens=compressor.rate, is_on_host=is_on_host))
        entries.append(Entry(WINDOW_POOL, state_shape, tokens=page_size))
    return LayerCache(tuple(entries))


def _cache_pools(model: ModelDescription, dtype: DType) -> tuple[PoolSpec, ...]:
    """List the pools of the model's KV cache. Layers with different windows share one pool, which keeps the widest."""
    pools = [PoolSpec(name="full", dtype=dtype)]
    if model.window:
        pools.append(PoolSpec(name="window", dtype=dtype, window=model.window))
    if model.is_recurrent:  # Rounding would build up in a state, so it is float32 whatever the model's type.
        pools.append(PoolSpec(name="state", dtype=DType.FLOAT32, is_recurrent=True))
    return tuple(pools)


def _elements_of(things: range, size: int) -> range:
    return range(things.start * size, things.stop * size)


def shards(tp_size: int) -> list[Shard]:
    """Return the shard of every rank in a group."""
    return [Shard(rank=rank, tp_size=tp_size) for rank in range(tp_size)]


def page_cost(model: ModelDescription, tp_size: int, page_size: int, dtype: DType) -> PageCost:
    """Return the bytes of a KV cache page in each pool, on the rank where they are most."""
    layouts = [shard.cache_layout(model, page_size, dtype) for shard in shards(tp_size)]
    pools = layouts[0].pools
    page_bytes = []
    for pool in range(len(pools)):
        page_bytes.append(max(layout.page_bytes(pool) for layout in layouts))
    host_bytes = layouts[0].page_bytes(FULL_POOL, on_host=True) if pools else 0  # Every rank has all such entries.
    return PageCost(page_size=page_size, pools=pools, page_bytes=tuple(page_bytes), host_bytes=host_bytes)


def expert_slots(model: ModelDescription, tp_size: int, dtype: DType, is_file_backed: bool) -> ExpertSlots | None:
    """Return a slot for every expert of the rank that has the most, which is the last. A dense model has none."""
    layers = list(find(Shard(rank=tp_size - 1, tp_size=tp_size).part_of(model), MoE))
    if not layers:
        return None
    (per_layer,) = {len(moe.ups.experts) for moe in layers}
    layer_bytes = [sum(part.bytes(dtype.bytes) for part in (moe.gates, moe.ups, moe.downs)) for moe in layers]
    return ExpertSlots(
        count=len(layers) * per_layer,
        layers=len(layers),
        per_layer=per_layer,
        slot_bytes=max(layer_bytes) // per_layer,
        all_bytes=sum(layer_bytes),
        is_file_backed=is_file_backed,
    )
