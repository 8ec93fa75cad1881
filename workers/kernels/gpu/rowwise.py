"""Norms, residual sums and activations, each in one pass and in float32."""

from math import pi, sqrt

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import block_for, cdiv, row_blocks
from workers.kernels.interface import NormWeights
from workers.model.description import Activation, ActivationKind

_ACTIVATION_ELEMENTS = 2048


def norm_arguments(norm: NormWeights | None) -> tuple[torch.Tensor | None, torch.Tensor | None, float]:
    return (norm.weight, norm.bias, float(norm.epsilon)) if norm else (None, None, 0.0)


@triton.jit
def normed(
    rows: tl.tensor, columns: tl.tensor, weight: tl.tensor, bias: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """`rows` is 2-D, and zero in the columns beyond WIDTH. Without a weight it stays as it is."""
    if weight is not None:
        inside = columns < WIDTH
        if bias is not None:
            rows = tl.where(inside, rows - tl.sum(rows, 1)[:, None] / WIDTH, 0.0)
        rows *= tl.rsqrt(tl.sum(rows * rows, 1)[:, None] / WIDTH + epsilon) * tl.load(weight + columns, inside, 0.0)
        if bias is not None:
            rows += tl.load(bias + columns, inside, 0.0)
    return rows


@triton.jit(do_not_specialize=["count"])
def _add_normed(
    target: tl.tensor,
    count: tl.tensor,
    hidden_states: tl.tensor,
    stream_stride: tl.tensor,
    update: tl.tensor,
    update_stride: tl.tensor,
    stream_scale: tl.tensor,
    update_scale: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    result = tl.load(update + rows * update_stride + columns, inside, 0.0).to(tl.float32)
    result = normed(result, columns, weight, bias, epsilon, WIDTH) * update_scale
    if hidden_states is not None:
        result += tl.load(hidden_states + rows * stream_stride + columns, inside, 0.0).to(tl.float32) * stream_scale
    tl.store(target + rows * WIDTH + columns, result, inside)


def add_normed(
    hidden_states: torch.Tensor | None,
    update: torch.Tensor,
    norm: NormWeights | None,
    scales: tuple[float, float],
    dtype: torch.dtype,
) -> torch.Tensor:
    """As `Kernels.add`; without a stream it is a norm."""
    target, blocks = update.new_empty(update.shape, dtype=dtype), row_blocks(update.shape[1])
    sources = hidden_states, 0 if hidden_states is None else hidden_states.stride(0), update, update.stride(0)
    _add_normed[(cdiv(len(update), blocks["ROWS"]),)](
        target, len(update), *sources, *map(float, scales), *norm_arguments(norm), **blocks
    )
    return target


@triton.jit(do_not_specialize=["count"])
def _activate(
    target: tl.tensor,
    source: tl.tensor,
    count: tl.tensor,
    linear: tl.tensor,
    cubic: tl.tensor,
    limit: tl.tensor,
    offset: tl.tensor,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    source += rows * (WIDTH + GATED * WIDTH) + columns
    x = tl.load(source, inside, 0.0).to(tl.float32)
    if GATED:
        x = tl.where(x > limit, limit, x)  # unlike a minimum, this keeps a NaN
    result = x / (1 + tl.exp(-x * (linear + cubic * x * x)))
    if GATED:
        up = tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
        result *= tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + offset
    tl.store(target + rows * WIDTH + columns, result, inside)


def activate(source: torch.Tensor, activation: Activation, gated: bool) -> torch.Tensor:
    """If `gated`, the first half of each row is the gate. Both curves are x * sigmoid(linear * x + cubic * x ** 3)."""
    gelu = 2 * sqrt(2 / pi)
    curve = (gelu, 0.044715 * gelu) if activation.curve is ActivationKind.GELU_TANH else (activation.sharpness, 0)
    width = source.shape[1] // (1 + gated)
    block = min(block_for(width), _ACTIVATION_ELEMENTS)
    target, rows = source.new_empty(len(source), width), _ACTIVATION_ELEMENTS // block
    numbers = map(float, (*curve, activation.limit, activation.offset))
    _activate[cdiv(len(source), rows), cdiv(width, block)](
        target, source, len(source), *numbers, gated, width, block, rows
    )
    return target
