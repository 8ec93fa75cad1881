"""The three steps of a hyper-connection in plain PyTorch, as functions for `Kernels.apply`.

The residual streams lie side by side: [tokens, streams * hidden]. For n streams, a token's weights are n to read, n to
write and n * n to mix: the paper's H_pre, H_post and H_res. A connection that only reads has just the first n.
"""

from dataclasses import dataclass

import torch
from torch.nn import functional


@dataclass(frozen=True)
class WeighStreams:
    """Derives each token's weights from its streams. See `workers.model.description.HyperConnection`."""

    streams: int
    matrix: torch.Tensor  # [weights, streams * hidden]
    scales: torch.Tensor  # [weights]
    bias: torch.Tensor  # [weights]
    norm_epsilon: float
    epsilon: float
    sinkhorn_iterations: int

    @property
    def only_reads(self) -> bool:
        return len(self.bias) == self.streams

    def __call__(self, streams: torch.Tensor) -> torch.Tensor:
        n = self.streams
        normed = functional.rms_norm(streams, [streams.shape[1]], eps=self.norm_epsilon)
        logits = functional.linear(normed, self.matrix) * self.scales + self.bias
        read = logits[:, :n].sigmoid() + self.epsilon
        if self.only_reads:
            return read
        write = 2 * logits[:, n : 2 * n].sigmoid()
        mix = logits[:, 2 * n :].unflatten(1, (n, n)).softmax(2) + self.epsilon  # [tokens, from, to]
        # Sinkhorn-Knopp: normalise the columns and the rows in turn. The softmax was the first such step.
        for step in range(2 * self.sinkhorn_iterations - 1):
            mix /= mix.sum(1 + step % 2, keepdim=True) + self.epsilon
        return torch.cat([read, write, mix.flatten(1)], dim=1)


@dataclass(frozen=True)
class ReadStreams:
    """Sums the streams into a block's input, [tokens, hidden]."""

    streams: int

    def __call__(self, streams: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return weights[:, None, : self.streams].matmul(streams.unflatten(1, (self.streams, -1)))[:, 0]


@dataclass(frozen=True)
class WriteStreams:
    """Mixes the streams, and adds a block's output to each."""

    streams: int

    def __call__(self, streams: torch.Tensor, weights: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
        n = self.streams
        written = weights[:, n : 2 * n, None] * update[:, None]  # [tokens, n, hidden]
        mix = weights[:, 2 * n :].unflatten(1, (n, n))
        return written.baddbmm(mix.mT, streams.unflatten(1, (n, -1))).flatten(1)
