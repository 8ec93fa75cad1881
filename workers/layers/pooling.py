"""One rank's shard of an embedder or a reranker: an encoder or a decoder that has no KV cache, and its pooling head."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from workers.kernels.interface import Rows
from workers.kernels.transfer import upload
from workers.layers.attention import AttentionBlock
from workers.layers.decoder import DecoderLayer
from workers.layers.loader import WeightLoader
from workers.layers.mlp import MLPBlock
from workers.model.description import Attention, DenseMLP, Layer, ModelDescription
from workers.model.pooling import HeadActivation, HeadDense, HeadNormalise, Pooler, PoolingMode

_HeadStep = Callable[[torch.Tensor], torch.Tensor]

_ACTIVATIONS: dict[HeadActivation, _HeadStep] = {
    HeadActivation.IDENTITY: lambda vectors: vectors,
    HeadActivation.TANH: torch.tanh,
    HeadActivation.RELU: torch.relu,
    HeadActivation.GELU: functional.gelu,
    HeadActivation.SIGMOID: torch.sigmoid,
}


class PoolingModel:
    """The embedding, the layers and the pooling head. Building it loads this rank's weights."""

    def __init__(self, model: ModelDescription, loader: WeightLoader) -> None:
        assert model.pooler
        self._model = model
        self._kernels = loader.kernels
        self._embedding = loader.matrix(model.embedding)
        self._position_embedding = loader.table(model.positions)[model.first_position :] if model.positions else None
        self._type_embedding = loader.optional_table(model.token_types)
        self._embedding_norm = loader.optional_norm(model.embedding_norm)
        self._layers = [
            EncoderLayer(layer, index, loader) if layer.is_post_norm else DecoderLayer(layer, index, loader)
            for index, layer in enumerate(model.layers)
        ]
        self._final_norm = loader.optional_norm(model.final_norm)
        self._reads_one_token = model.pooler.reads_one_token
        self.head = PoolingHead(model.pooler, loader)
        self.linear_layers = loader.linear_layers

    def forward(self) -> Rows:
        """Compute the hidden states of the tokens that are pooled, which the batch lists as `sampled`."""
        kernels = self._kernels
        model = self._model
        hidden_states = kernels.embed(
            self._embedding, model.embedding.rows, model.embedding_scale, self._position_embedding, self._type_embedding
        )
        hidden_states = kernels.all_reduce(hidden_states)  # [tokens, hidden], float32
        if self._embedding_norm:
            hidden_states = kernels.norm_residual(hidden_states, self._embedding_norm)

        *layers, last_layer = self._layers
        for layer in layers:
            hidden_states = layer.feed_forward(layer.attend(hidden_states))
        hidden_states = last_layer.attend(hidden_states)
        if self._reads_one_token:  # The other tokens need no last MLP, since nothing attends to them again.
            hidden_states = last_layer.feed_forward(kernels.select_sampled(hidden_states))
        else:
            hidden_states = kernels.select_sampled(last_layer.feed_forward(hidden_states))
        return kernels.norm_residual(hidden_states, self._final_norm) if self._final_norm else hidden_states


class EncoderLayer:
    """A post-norm layer, as in BERT: each block reads the hidden states as they are, and their sum is normed."""

    def __init__(self, layer: Layer, index: int, loader: WeightLoader) -> None:
        assert isinstance(layer.attention, Attention) and isinstance(layer.feed_forward, DenseMLP)
        self._kernels = loader.kernels
        self._attention = AttentionBlock(layer.attention, norm=None, layer_index=index, loader=loader)
        self._attention_norm = loader.norm(layer.attention_norm)
        self._mlp = MLPBlock(layer.feed_forward, norm=None, loader=loader)
        self._mlp_norm = loader.norm(layer.feed_forward_norm)

    def attend(self, hidden_states: Rows) -> Rows:
        summed = self._kernels.add(hidden_states, self._attention(hidden_states))
        return self._kernels.norm_residual(summed, self._attention_norm)

    def feed_forward(self, hidden_states: Rows) -> Rows:
        summed = self._kernels.add(hidden_states, self._mlp(hidden_states))
        return self._kernels.norm_residual(summed, self._mlp_norm)


class PoolingHead:
    """Pools each input's hidden states, and applies the dense layers. It is small, and runs in PyTorch on rank 0."""

    def __init__(self, pooler: Pooler, loader: WeightLoader) -> None:
        self._modes = pooler.modes
        self._steps = [_load_step(step, loader) for step in pooler.steps]

    def __call__(
        self, hidden_states: torch.Tensor, counts: NDArray[np.int32], positions: NDArray[np.int32]
    ) -> torch.Tensor:
        """Map [tokens, hidden] to [inputs, dimensions]. Each input has `counts` of the tokens, at these `positions`."""
        vectors = torch.cat([_pool(hidden_states, mode, counts, positions) for mode in self._modes], dim=1)
        for step in self._steps:
            vectors = step(vectors)
        return vectors


def _load_step(step: HeadDense | HeadNormalise, loader: WeightLoader) -> _HeadStep:
    if isinstance(step, HeadNormalise):
        return functional.normalize
    weight = loader.table(step.weight)
    bias = loader.optional_table(step.bias)
    return lambda vectors: _ACTIVATIONS[step.activation](functional.linear(vectors, weight, bias))


def _pool(
    hidden_states: torch.Tensor, mode: PoolingMode, counts: NDArray[np.int32], positions: NDArray[np.int32]
) -> torch.Tensor:
    on_device = partial(upload, device=hidden_states.device)
    starts = counts.cumsum() - counts
    if mode is PoolingMode.FIRST_TOKEN:
        return hidden_states[on_device(starts)]
    if mode is PoolingMode.LAST_TOKEN:
        return hidden_states[on_device(starts + counts - 1)]

    # A bag of each input's rows is PyTorch's fast and deterministic reduction over segments.
    rows = on_device(np.arange(len(positions)))
    reduce_inputs = partial(functional.embedding_bag, rows, hidden_states, on_device(starts))
    if mode is PoolingMode.MAX:
        return reduce_inputs(mode="max")
    weights = positions + 1.0 if mode is PoolingMode.WEIGHTED_MEAN else np.ones(len(positions))
    totals = np.add.reduceat(weights, starts)
    weights /= np.repeat(np.sqrt(totals) if mode is PoolingMode.MEAN_SQRT_LENGTH else totals, counts)
    return reduce_inputs(mode="sum", per_sample_weights=on_device(weights.astype(np.float32)))
