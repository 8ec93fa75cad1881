"""Residual connections: how a block's output joins the hidden states, by a sum or through a hyper-connection."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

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
    """Runs a `HyperConnection`. The residual streams lie side by side: [tokens, streams * hidden].

    For n streams, a token's weights are n to read, n to write and n * n to mix: the paper's H_pre, H_post and H_res.
    """

    def __init__(self, connection: HyperConnection, loader: WeightLoader) -> None:
        self._kernels = loader.kernels
        self._connection = connection
        self._num_streams = connection.streams
        self._total_size = connection.matrix.shape[1]  # streams * hidden
        self._matrix = loader.table(connection.matrix)
        self._bias = loader.table(connection.bias)
        # Each weight takes the scale of its kind: 0 to read, 1 to write and 2 to mix.
        kinds = torch.arange(len(self._bias)).div(self._num_streams, rounding_mode="floor").clamp(max=2)
        self._scales = loader.kernels.table(loader.reader.table(connection.scales)[kinds])

    def __call__(self, streams: Rows, block: Block) -> Rows:
        weights = self._weights(streams)
        update = block(self._read(streams, weights))  # [tokens, hidden]
        return self._kernels.apply(self._mix_and_write, [streams, weights, update], self._total_size)

    def expand(self, embedded: Rows) -> Rows:
        """Start every stream as a copy of the embedding."""
        return self._kernels.apply(lambda rows: rows.repeat(1, self._num_streams), [embedded], self._total_size)

    def merge(self, streams: Rows) -> Rows:
        """Reduce the streams to [tokens, hidden], after the last layer."""
        return self._read(streams, self._weights(streams))

    def _weights(self, streams: Rows) -> Rows:
        """Return the weights to read, write and mix, before their non-linear steps."""
        return self._kernels.apply(self._project, [streams], len(self._bias))

    def _read(self, streams: Rows, weights: Rows) -> Rows:
        return self._kernels.apply(self._weighted_sum, [streams, weights], self._total_size // self._num_streams)

    # The rest is the PyTorch that `Kernels.apply` runs.

    def _project(self, streams: torch.Tensor) -> torch.Tensor:
        normed = functional.rms_norm(streams, [self._total_size], eps=self._connection.norm_epsilon)
        return functional.linear(normed, self._matrix) * self._scales + self._bias

    def _weighted_sum(self, streams: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        n = self._num_streams
        read_weights = weights[:, None, :n].sigmoid() + self._connection.epsilon  # [tokens, 1, n]
        return read_weights.matmul(streams.unflatten(1, (n, -1)))[:, 0]

    def _mix_and_write(self, streams: torch.Tensor, weights: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
        n = self._num_streams
        epsilon = self._connection.epsilon
        mix = weights[:, 2 * n :].unflatten(1, (n, n)).softmax(2) + epsilon  # [tokens, from, to]
        # Sinkhorn-Knopp: normalise the columns and the rows in turn. The softmax was the first such step.
        for step in range(2 * self._connection.sinkhorn_iterations - 1):
            mix /= mix.sum(1 + step % 2, keepdim=True) + epsilon
        write_weights = 2 * weights[:, n : 2 * n, None].sigmoid()  # [tokens, n, 1]
        written = write_weights * update[:, None]  # [tokens, n, hidden]
        return written.baddbmm(mix.mT, streams.unflatten(1, (n, -1))).flatten(1)
