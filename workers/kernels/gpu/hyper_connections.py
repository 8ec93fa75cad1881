"""A hyper-connection in four launches. `workers.kernels.hyper_connections` is the plain form, and has the layout."""

import torch
import triton
import triton.language as tl
from torch.nn import functional

from workers.kernels.gpu.chip import block_size, cdiv
from workers.kernels.hyper_connections import WeighStreams

_BLOCK = 1024
_NORM_BLOCK = 4096


@triton.jit
def _logits(
    products: tl.tensor, scales: tl.tensor, bias: tl.tensor, index: tl.tensor, inside: tl.tensor, inv_rms: tl.tensor
) -> tl.tensor:
    product = tl.load(products + index, inside, 0.0)
    return product * inv_rms * tl.load(scales + index, inside, 0.0) + tl.load(bias + index, inside, 0.0)


@triton.jit
def _weigh_streams_kernel(
    weights: tl.tensor,
    products: tl.tensor,  # of the matrix with the streams, which are yet to be normed
    streams: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    norm_epsilon: tl.tensor,
    epsilon: tl.tensor,
    ITERATIONS: tl.constexpr,
    WEIGHTS: tl.constexpr,
    N: tl.constexpr,
    N_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Find one row's weights. The whole Sinkhorn-Knopp iteration stays in registers."""
    row = tl.program_id(0).to(tl.int64)
    squares = tl.full([BLOCK], 0, tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(streams + row * WIDTH + columns, columns < WIDTH, 0.0)
        squares += values * values
    inv_rms = tl.rsqrt(tl.sum(squares, 0) / WIDTH + norm_epsilon)

    weights += row * WEIGHTS
    products += row * WEIGHTS
    stream = tl.arange(0, N_BLOCK)
    read = _logits(products, scales, bias, stream, stream < N, inv_rms)
    tl.store(weights + stream, 1 / (1 + tl.exp(-read)) + epsilon, stream < N)
    if WEIGHTS > N:
        write = _logits(products, scales, bias, N + stream, stream < N, inv_rms)
        tl.store(weights + N + stream, 2 / (1 + tl.exp(-write)), stream < N)

        pair = 2 * N + stream[:, None] * N + stream[None, :]  # [from, to]
        inside = (stream[:, None] < N) & (stream[None, :] < N)
        mix = tl.where(stream[None, :] < N, _logits(products, scales, bias, pair, inside, inv_rms), float("-inf"))
        mix = tl.exp(mix - tl.max(mix, 1)[:, None])
        mix = tl.where(inside, mix / tl.sum(mix, 1)[:, None] + epsilon, 0.0)
        mix /= tl.sum(mix, 0)[None, :] + epsilon
        for _ in range(ITERATIONS - 1):
            mix /= tl.sum(mix, 1)[:, None] + epsilon
            mix /= tl.sum(mix, 0)[None, :] + epsilon
        tl.store(weights + pair, mix, inside)


def weigh_streams(connection: WeighStreams, streams: torch.Tensor) -> torch.Tensor:
    rows, width = streams.shape
    products = functional.linear(streams, connection.matrix)
    weights = torch.empty_like(products)
    _weigh_streams_kernel[(rows,)](
        weights=weights,
        products=products,
        streams=streams,
        scales=connection.scales,
        bias=connection.bias,
        norm_epsilon=float(connection.norm_epsilon),
        epsilon=float(connection.epsilon),
        ITERATIONS=connection.sinkhorn_iterations,
        WEIGHTS=len(connection.bias),
        N=connection.streams,
        N_BLOCK=triton.next_power_of_2(connection.streams),
        WIDTH=width,
        BLOCK=min(block_size(width), _NORM_BLOCK),
    )
    return weights


@triton.jit
def _combine_streams_kernel(
    target: tl.tensor,
    streams: tl.tensor,
    weights: tl.tensor,
    update: tl.tensor,  # None to read
    WEIGHTS: tl.constexpr,
    N: tl.constexpr,
    N_BLOCK: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Read or write one block of columns of one row's streams."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    streams += row * N * HIDDEN + columns
    weights += row * WEIGHTS
    if update is None:
        result = tl.full([1, BLOCK], 0, tl.float32)
        for source in tl.static_range(N):
            result += tl.load(weights + source) * tl.load(streams + source * HIDDEN, columns < HIDDEN, 0.0)
        tl.store(target + row * HIDDEN + columns, result, columns < HIDDEN)
    else:
        stream = tl.arange(0, N_BLOCK)[:, None]
        result = tl.load(update + row * HIDDEN + columns, columns < HIDDEN, 0.0).to(tl.float32)
        result *= tl.load(weights + N + stream, stream < N, 0.0)
        for source in tl.static_range(N):
            mix = tl.load(weights + (2 + source) * N + stream, stream < N, 0.0)
            result += mix * tl.load(streams + source * HIDDEN, columns < HIDDEN, 0.0)
        tl.store(target + (row * N + stream) * HIDDEN + columns, result, (stream < N) & (columns < HIDDEN))


def combine_streams(
    count: int, streams: torch.Tensor, weights: torch.Tensor, update: torch.Tensor | None = None
) -> torch.Tensor:
    """Do what `ReadStreams` does with `count` streams or, given an `update`, what `WriteStreams` does."""
    rows, width = streams.shape
    hidden = width // count
    target = streams.new_empty(rows, hidden if update is None else width)
    block = min(block_size(hidden), _BLOCK)
    _combine_streams_kernel[rows, cdiv(hidden, block)](
        target=target,
        streams=streams,
        weights=weights,
        update=update,
        WEIGHTS=weights.shape[1],
        N=count,
        N_BLOCK=triton.next_power_of_2(count),
        HIDDEN=hidden,
        BLOCK=block,
    )
    return target
