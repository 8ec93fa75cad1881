"""How a block's result joins the stream: by a sum, or through a hyper-connection."""

from collections.abc import Callable

import torch
from torch.nn import functional

from workers.kernels.interface import Rows
from workers.layers.loader import Loader
from workers.model.description import HyperConnection
from workers.model.tensors import Norm

Block = Callable[[Rows], Rows]


class Residual:
    def __init__(self, norm: Norm | None, scales: tuple[float, float], load: Loader) -> None:
        self._kernels, self._norm, self._scales = load.kernels, load.optional_norm(norm), scales

    def __call__(self, hidden_states: Rows, block: Block) -> Rows:
        return self._kernels.add(hidden_states, block(hidden_states), self._norm, self._scales)


class HyperConnectionLayer:
    """A hyper-connection. The streams lie side by side: [rows, streams * hidden]."""

    def __init__(self, connection: HyperConnection, load: Loader) -> None:
        self._kernels, self._connection, self._count = load.kernels, connection, connection.streams
        self._width = connection.matrix.shape[1]
        self._matrix, self._bias = load.table(connection.matrix), load.table(connection.bias)
        kinds = torch.arange(len(self._bias)).div(self._count, rounding_mode="floor").clamp(max=2)
        self._scales = load.kernels.table(load.reader.table(connection.scales)[kinds])

    def __call__(self, streams: Rows, block: Block) -> Rows:
        weights = self._weights(streams)
        return self._kernels.apply(self._write, [streams, weights, block(self.read(streams, weights))], self._width)

    def spread(self, embedded: Rows) -> Rows:
        return self._kernels.apply(lambda rows: rows.repeat(1, self._count), [embedded], self._width)

    def read(self, streams: Rows, weights: Rows = None) -> Rows:
        weights = self._weights(streams) if weights is None else weights
        return self._kernels.apply(self._read, [streams, weights], self._width // self._count)

    def _weights(self, streams: Rows) -> Rows:
        """Before their non-linear steps: for reading, for writing and for carrying over."""

        def weights(streams: torch.Tensor) -> torch.Tensor:
            normed = functional.rms_norm(streams, [self._width], eps=self._connection.norm_epsilon)
            return functional.linear(normed, self._matrix) * self._scales + self._bias

        return self._kernels.apply(weights, [streams], len(self._bias))

    def _read(self, streams: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        shares = weights[:, None, : self._count].sigmoid() + self._connection.epsilon
        return shares.matmul(streams.unflatten(1, (self._count, -1)))[:, 0]

    def _write(self, streams: torch.Tensor, weights: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        count, epsilon = self._count, self._connection.epsilon
        carry = weights[:, 2 * count :].unflatten(1, (count, count)).softmax(2) + epsilon  # [rows, from, to]
        for turn in range(2 * self._connection.iterations - 1):  # Sinkhorn: columns and rows in turn add up to one
            carry /= carry.sum(1 + turn % 2, keepdim=True) + epsilon
        written = 2 * weights[:, count : 2 * count, None].sigmoid() * result[:, None]
        return written.baddbmm(carry.mT, streams.unflatten(1, (count, -1))).flatten(1)
