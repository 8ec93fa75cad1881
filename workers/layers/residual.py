"""Residual connections: how a block's output joins the hidden states, by a sum or through a hyper-connection."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from workers.kernels.hyper_connections import ReadStreams, WeighStreams, WriteStreams
from workers.kernels.interface import Rows
from workers.layers.loader import WeightLoader
from workers.model.description import HyperConnection, Layer
from workers.model.tensors import Norm

Block = Callable[[Rows], Rows]
"""Maps the hidden states to an update of them."""

ResidualConnection = Callable[[Rows, Block], Rows]
"""Runs a block on the hidden states, and returns them with its update joined in."""


class LayerResiduals(NamedTuple):
    """The residual connection around each block of a layer."""

    attention: ResidualConnection
    feed_forward: ResidualConnection
    per_layer_input: ResidualConnection | None = None


def load_residuals(layer: Layer, loader: WeightLoader) -> LayerResiduals:
    """Build a layer's residual connections. The layer's `output_scale` is folded into the last sum."""
    if layer.hyper_connections:
        attention, feed_forward = layer.hyper_connections
        return LayerResiduals(
            attention=HyperConnectionLayer(attention, loader),
            feed_forward=HyperConnectionLayer(feed_forward, loader),
        )

    def residual_sum(output_norm: Norm | None, scale: float = 1.0) -> ResidualSum:
        return ResidualSum(output_norm, residual_scale=scale, update_scale=scale * layer.update_scale, loader=loader)

    output_scale = loader.reader.table(layer.output_scale).item() if layer.output_scale else 1.0
    if layer.per_layer_input:
        return LayerResiduals(
            attention=residual_sum(layer.attention_output_norm),
            feed_forward=residual_sum(layer.feed_forward_output_norm),
            per_layer_input=residual_sum(layer.per_layer_input.norm, output_scale),
        )
    return LayerResiduals(
        attention=residual_sum(layer.attention_output_norm),
        feed_forward=residual_sum(layer.feed_forward_output_norm, output_scale),
    )


class ResidualSum:
    """Computes residual_scale * x + update_scale * output_norm(block(x)), where the norm is optional."""

    def __init__(
        self, output_norm: Norm | None, residual_scale: float, update_scale: float, loader: WeightLoader
    ) -> None:
        self._kernels = loader.kernels
        self._output_norm = loader.optional_norm(output_norm)
        self._scales = (residual_scale, update_scale)

    def __call__(self, hidden_states: Rows, block: Block) -> Rows:
        return self._kernels.add(hidden_states, block(hidden_states), self._output_norm, self._scales)


class HyperConnectionLayer:
    """Runs a `HyperConnection`. The residual streams lie side by side: [tokens, streams * hidden]."""

    def __init__(self, connection: HyperConnection, loader: WeightLoader) -> None:
        self._kernels = loader.kernels
        self._num_streams = connection.streams
        self._num_weights, self._total_size = connection.matrix.shape
        # Each weight takes the scale of its kind: 0 to read, 1 to write and 2 to mix.
        kinds = torch.arange(self._num_weights).div(connection.streams, rounding_mode="floor").clamp(max=2)
        self._weigh = WeighStreams(
            streams=connection.streams,
            matrix=loader.table(connection.matrix),
            scales=loader.kernels.table(loader.reader.table(connection.scales)[kinds]),
            bias=loader.table(connection.bias),
            norm_epsilon=connection.norm_epsilon,
            epsilon=connection.epsilon,
            sinkhorn_iterations=connection.sinkhorn_iterations,
        )

    def __call__(self, streams: Rows, block: Block) -> Rows:
        weights = self._weights(streams)
        update = block(self._read(streams, weights))  # [tokens, hidden]
        return self._kernels.apply(WriteStreams(self._num_streams), [streams, weights, update], self._total_size)

    def expand(self, embedded: Rows) -> Rows:
        """Start every stream as a copy of the embedding."""
        return self._kernels.apply(lambda rows: rows.repeat(1, self._num_streams), [embedded], self._total_size)

    def merge(self, streams: Rows) -> Rows:
        """Reduce the streams to [tokens, hidden], after the last layer."""
        return self._read(streams, self._weights(streams))

    def _weights(self, streams: Rows) -> Rows:
        return self._kernels.apply(self._weigh, [streams], self._num_weights)

    def _read(self, streams: Rows, weights: Rows) -> Rows:
        hidden = self._total_size // self._num_streams
        return self._kernels.apply(ReadStreams(self._num_streams), [streams, weights], hidden)
