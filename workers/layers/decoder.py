"""One rank's part of a decoder-only transformer, written once for every family and every kernel back end."""

from collections.abc import Callable
from functools import partial
from itertools import zip_longest

from kvcache.layout import CacheLayout
from workers.kernels.interface import Kernels, Rows
from workers.layers.attention import AttentionBlock, CompressedBlock
from workers.layers.feed_forward import FeedForwardBlock, MoEBlock
from workers.layers.loader import Loader
from workers.layers.per_layer_embeddings import LayerEmbedder, LayerInputBlock
from workers.layers.residual import Block, HyperConnectionLayer, Residual
from workers.layers.weight_reader import WeightReader
from workers.model.description import Attention, FeedForward, Layer, ModelDescription
from workers.model.sharding import Shard


class Decoder:
    def __init__(
        self, whole: ModelDescription, shard: Shard, reader: WeightReader, layout: CacheLayout, kernels: Kernels
    ) -> None:
        model, load = shard.part_of(whole), Loader(shard, reader, layout, kernels, whole.max_length)
        self._model, self._kernels = model, kernels
        self._embedding, self._positions = load.matrix(model.embedding), load.optional_table(model.positions)
        self._embed_layers = model.layer_embeddings and LayerEmbedder(model.layer_embeddings, load)
        self._layers = [_Layer(layer, index, load) for index, layer in enumerate(model.layers)]
        self._streams = model.merge and HyperConnectionLayer(model.merge, load)
        self._final_norm = load.norm(model.final_norm)
        self._head = load.matrix(model.head) if model.head else self._embedding

    def forward(self) -> Rows:
        k, model = self._kernels, self._model
        embedded = k.embed(self._embedding, model.embedding.rows, model.embedding_scale, self._positions)
        hidden_states = k.all_reduce(embedded)  # [rows, hidden], float32
        layer_embeddings = self._embed_layers(hidden_states) if self._embed_layers else []
        hidden_states = self._streams.spread(hidden_states) if self._streams else hidden_states
        for layer, embedding in zip_longest(self._layers, layer_embeddings):
            hidden_states = layer(hidden_states, embedding)
        hidden_states = k.sampled(hidden_states)
        hidden_states = self._streams.read(hidden_states) if self._streams else hidden_states
        logits = k.linear(k.norm(hidden_states, self._final_norm), self._head)  # [sampled, this rank's vocabulary]
        if cap := model.logit_cap:
            logits = k.apply(lambda rows: (rows / cap).tanh_().mul_(cap), [logits], len(model.embedding.rows))
        return k.gather(logits, model.vocabulary)


class _Layer:
    def __init__(self, layer: Layer, index: int, load: Loader) -> None:
        attention, block = layer.attention, layer.feed_forward
        self._attention: Block = (
            AttentionBlock(attention, layer.attention_norm, index, load)
            if isinstance(attention, Attention)
            else CompressedBlock(attention, layer.attention_norm, index, load)
        )
        self._feed_forward: Block = (
            FeedForwardBlock(block, layer.feed_forward_norm, load)
            if isinstance(block, FeedForward)
            else MoEBlock(block, layer.feed_forward_norm, load)
        )
        self._input = layer.input and LayerInputBlock(layer.input, load)
        self._joins = _joins(layer, load)

    def __call__(self, hidden_states: Rows, embedding: Rows) -> Rows:
        hidden_states = self._joins[0](hidden_states, self._attention)
        hidden_states = self._joins[1](hidden_states, self._feed_forward)
        return (
            self._joins[2](hidden_states, partial(self._input, embedding=embedding)) if self._input else hidden_states
        )


def _joins(layer: Layer, load: Loader) -> list[Callable[[Rows, Block], Rows]]:
    """For each of a layer's blocks, what runs it and joins its result to the stream."""
    if layer.connections:
        return [HyperConnectionLayer(connection, load) for connection in layer.connections]
    norms = [layer.attention_output_norm, layer.feed_forward_output_norm] + ([layer.input.norm] if layer.input else [])
    scales = [1.0] * (len(norms) - 1) + [load.reader.table(layer.scale).item() if layer.scale else 1.0]
    return [
        Residual(norm, (scale, scale * layer.update_scale), load) for norm, scale in zip(norms, scales, strict=True)
    ]
