"""The forward passes of multi-token prediction (MTP): DeepSeek-V4's MTP layer, and Gemma 4's assistant.

Each maps a token and a hidden state to logits, and to the hidden state for its next pass. The first hidden state is the
target's. `workers.model.mtp` describes both.
"""

from functools import partial
from math import inf
from typing import Protocol

import torch

from workers.kernels.interface import Rows
from workers.kernels.row_store import RowStore
from workers.layers.decoder import Decoder, DecoderLayer
from workers.layers.loader import WeightLoader
from workers.layers.residual import HyperConnectionLayer
from workers.model.description import ModelDescription
from workers.model.mtp import TokenClusters


class MTPModel(Protocol):
    """A target together with its drafter."""

    def verify(self, outputs: RowStore) -> Rows:
        """Do the target's `forward`, and leave its hidden states in `outputs`."""

    def draft(self, inputs: RowStore, outputs: RowStore) -> Rows:
        """Compute the drafter's logits from `inputs`, and leave the sampled rows' hidden states in `outputs`."""


class DecoderWithMTP(Decoder):
    """DeepSeek-V4 with its MTP layer. That has KV cache entries of its own, so it needs the streams of every row."""

    def __init__(self, model: ModelDescription, loader: WeightLoader) -> None:
        super().__init__(model, loader)
        mtp = model.mtp
        assert mtp
        self._embedding_norm = loader.norm(mtp.embedding_norm)
        self._embedding_proj = loader.linear(mtp.embedding_projection)
        self._stream_norm = loader.norm(mtp.stream_norm)
        self._stream_proj = loader.linear(mtp.stream_projection)
        self._mtp_layer = DecoderLayer(mtp.layer, index=len(model.layers), loader=loader)
        self._mtp_merge = HyperConnectionLayer(mtp.merge, loader)
        self._mtp_norm = loader.norm(mtp.final_norm)

    def verify(self, outputs: RowStore) -> Rows:
        streams = self.run_layers()  # [tokens, streams * hidden]
        self._kernels.write_rows(streams, outputs)
        return self.logits(self.final_states(streams))

    def draft(self, inputs: RowStore, outputs: RowStore) -> Rows:
        kernels = self._kernels
        streams = kernels.select_sampled(self._mtp_layer(self._first_streams(inputs), per_layer_embedding=None))
        kernels.write_rows(streams, outputs)
        return self.logits(kernels.norm(self._mtp_merge.merge(streams), self._mtp_norm))

    def _first_streams(self, inputs: RowStore) -> Rows:
        """Project each stream by itself, and add the projected embedding to all of them."""
        kernels = self._kernels
        hidden = self._model.hidden
        embedded = self._embedding_proj(kernels.norm(self.embed(), self._embedding_norm))  # [tokens, hidden]
        given = kernels.read_rows(inputs)  # [tokens, streams * hidden]
        streams = [kernels.columns(given, range(start, start + hidden)) for start in range(0, inputs.width, hidden)]
        projected = [self._stream_proj(kernels.norm(stream, self._stream_norm)) for stream in streams]
        return kernels.apply(_add_to_each, [embedded, *projected], inputs.width)


class AssistedDecoder:
    """Gemma 4 with its assistant. `loader` gives the assistant's weights, and the layout of the target's KV cache."""

    def __init__(self, target: Decoder, model: ModelDescription, loader: WeightLoader) -> None:
        assistant = model.assistant
        assert assistant and model.final_norm
        self._target = target
        self._kernels = loader.kernels
        self._vocabulary = model.vocabulary
        self._input_proj = loader.linear(assistant.input_projection)
        self._layers = [DecoderLayer(layer, index, loader) for index, layer in enumerate(model.layers)]
        self._final_norm = loader.norm(model.final_norm)
        self._output_proj = loader.linear(assistant.output_projection)
        self._lm_head = loader.linear(model.head or model.embedding)
        clusters = assistant.clusters
        self._cluster_mask = _ClusterMask(clusters, tokens=model.embedding.rows, loader=loader) if clusters else None

    def verify(self, outputs: RowStore) -> Rows:
        normed = self._target.final_states(self._target.run_layers())  # [sampled, the target's hidden]
        self._kernels.write_rows(normed, outputs)
        return self._target.logits(normed)

    def draft(self, inputs: RowStore, outputs: RowStore) -> Rows:
        kernels = self._kernels
        joined = kernels.apply(_side_by_side, [self._target.embed(), kernels.read_rows(inputs)], 2 * inputs.width)
        hidden_states = self._input_proj(joined)  # [tokens, hidden]
        for layer in self._layers:
            hidden_states = layer(hidden_states, per_layer_embedding=None)
        normed = kernels.norm(kernels.select_sampled(hidden_states), self._final_norm)
        kernels.write_rows(self._output_proj(normed), outputs)
        logits = self._lm_head(normed)  # [sampled, vocabulary shard]
        if self._cluster_mask:
            logits = self._cluster_mask(logits, normed)
        return kernels.gather(logits, self._vocabulary)


class _ClusterMask:
    """Rules out each token whose cluster is not among a row's best. `tokens` is this rank's part of the vocabulary."""

    def __init__(self, clusters: TokenClusters, tokens: range, loader: WeightLoader) -> None:
        self._kernels = loader.kernels
        self._centroids = loader.linear(clusters.centroids)
        self._width = len(tokens)
        places = loader.table(clusters.token_ordering).argsort()
        cluster_of = places[tokens.start : tokens.stop] // (len(places) // clusters.centroids.outputs)
        self._mask = partial(_keep_best_clusters, cluster_of=cluster_of.int(), top_k=clusters.top_k)

    def __call__(self, logits: Rows, normed: Rows) -> Rows:
        return self._kernels.apply(self._mask, [logits, self._centroids(normed)], self._width)


def _keep_best_clusters(
    logits: torch.Tensor, scores: torch.Tensor, cluster_of: torch.Tensor, top_k: int
) -> torch.Tensor:
    biases = torch.full_like(scores, -inf).scatter_(1, scores.topk(top_k).indices, 0.0)  # [rows, clusters]
    return biases.index_select(1, cluster_of).add_(logits)


def _add_to_each(embedded: torch.Tensor, *streams: torch.Tensor) -> torch.Tensor:
    return torch.stack(streams, dim=1).add_(embedded[:, None]).flatten(1)


def _side_by_side(*parts: torch.Tensor) -> torch.Tensor:
    return torch.cat(parts, dim=1)
