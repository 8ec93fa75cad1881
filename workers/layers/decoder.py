"""One rank's shard of a decoder-only transformer, written once for every family and every kernel back end."""

from functools import partial
from itertools import zip_longest

import torch

from workers.kernels.interface import Rows
from workers.layers.attention import AttentionBlock, CompressedAttentionBlock
from workers.layers.linear_attention import GatedDeltaNetBlock
from workers.layers.loader import WeightLoader
from workers.layers.mlp import MLPBlock
from workers.layers.moe import MoEBlock
from workers.layers.per_layer_embeddings import PerLayerEmbedder, PerLayerInputBlock
from workers.layers.residual import Block, HyperConnectionLayer, load_residuals
from workers.model.description import Attention, DenseMLP, Layer, ModelDescription
from workers.model.linear_attention import GatedDeltaNet
from workers.model.lora import tied_head


class Decoder:
    """The embedding, the layers, the final norm and the LM head. Building it loads this rank's weights."""

    def __init__(self, model: ModelDescription, loader: WeightLoader) -> None:
        assert model.final_norm
        self._model = model
        self._kernels = loader.kernels
        self._embedding = loader.matrix(model.embedding)
        self._position_embedding = loader.optional_table(model.positions)
        self._per_layer_embedder = PerLayerEmbedder(model.layer_embeddings, loader) if model.layer_embeddings else None
        self._layers = [DecoderLayer(layer, index, loader) for index, layer in enumerate(model.layers)]
        self._hyper_connection = HyperConnectionLayer(model.merge, loader) if model.merge else None
        self._final_norm = loader.norm(model.final_norm)
        if model.head:
            self._lm_head = loader.linear(model.head)
        else:
            self._lm_head = loader.linear_over(self._embedding, parts=[tied_head(model)])
        self.linear_layers = loader.linear_layers
        self.cos_sin = loader.query_cos_sin  # An assistant shares the RoPE tables.

    def forward(self) -> Rows:
        """Compute, on rank 0, the logits of the tokens that are sampled from.

        It takes no batch: `Kernels.compile` supplies the tokens, their positions and their KV cache pages.
        """
        return self.logits(self.final_states(self.run_layers()))

    def embed(self) -> Rows:
        model = self._model
        rows = self._kernels.embed(
            self._embedding, model.embedding.rows, model.embedding_scale, self._position_embedding
        )
        return self._kernels.all_reduce(rows)  # [tokens, hidden], float32

    def run_layers(self) -> Rows:
        """Compute every token's hidden states, as they leave the last layer."""
        hidden_states = self.embed()
        per_layer_embeddings = self._per_layer_embedder(hidden_states) if self._per_layer_embedder else []
        if self._hyper_connection:
            hidden_states = self._hyper_connection.expand(hidden_states)  # [tokens, streams * hidden]
        for layer, per_layer_embedding in zip_longest(self._layers, per_layer_embeddings):
            hidden_states = layer(hidden_states, per_layer_embedding)
        return hidden_states

    def final_states(self, hidden_states: Rows) -> Rows:
        """Reduce the last layer's output to what the LM head takes."""
        hidden_states = self._kernels.select_sampled(hidden_states)
        if self._hyper_connection:
            hidden_states = self._hyper_connection.merge(hidden_states)
        return self._kernels.norm(hidden_states, self._final_norm)  # [sampled, hidden]

    def logits(self, final_states: Rows) -> Rows:
        model = self._model
        logits = self._lm_head(final_states)  # [sampled, vocabulary shard]
        if model.logit_cap:
            logits = self._kernels.apply(partial(_soft_cap, cap=model.logit_cap), [logits], len(model.embedding.rows))
        return self._kernels.gather(logits, model.vocabulary)  # [sampled, vocabulary]


class DecoderLayer:
    """Attention and then an MLP or MoE, each inside a residual connection. A block applies its own pre-norm."""

    def __init__(self, layer: Layer, index: int, loader: WeightLoader) -> None:
        self._attention: Block
        if isinstance(layer.attention, Attention):
            self._attention = AttentionBlock(layer.attention, layer.attention_norm, index, loader)
        elif isinstance(layer.attention, GatedDeltaNet):
            self._attention = GatedDeltaNetBlock(layer.attention, layer.attention_norm, index, loader)
        else:
            self._attention = CompressedAttentionBlock(layer.attention, layer.attention_norm, index, loader)

        self._feed_forward: Block
        if isinstance(layer.feed_forward, DenseMLP):
            self._feed_forward = MLPBlock(layer.feed_forward, layer.feed_forward_norm, loader)
        else:
            self._feed_forward = MoEBlock(layer.feed_forward, layer.feed_forward_norm, loader)

        self._per_layer_input = PerLayerInputBlock(layer.per_layer_input, loader) if layer.per_layer_input else None
        self._residual = load_residuals(layer, loader)

    def __call__(self, hidden_states: Rows, per_layer_embedding: Rows | None) -> Rows:
        hidden_states = self.feed_forward(self.attend(hidden_states))
        if self._per_layer_input and self._residual.per_layer_input:
            block = partial(self._per_layer_input, embedding=per_layer_embedding)
            hidden_states = self._residual.per_layer_input(hidden_states, block)
        return hidden_states

    def attend(self, hidden_states: Rows) -> Rows:
        return self._residual.attention(hidden_states, self._attention)  # x + attention(norm(x))

    def feed_forward(self, hidden_states: Rows) -> Rows:
        return self._residual.feed_forward(hidden_states, self._feed_forward)  # x + mlp(norm(x))


def _soft_cap(logits: torch.Tensor, cap: float) -> torch.Tensor:
    """Apply logit soft-capping: cap * tanh(logits / cap)."""
    return (logits / cap).tanh_().mul_(cap)
