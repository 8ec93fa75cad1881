"""RMS norm, layer norm, residual sums and the MLP's activations, each in one pass and in float32."""

from math import pi, sqrt
from typing import NamedTuple, assert_never

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import block_size, cdiv, row_tiling
from workers.kernels.interface import NormWeights
from workers.model.description import Activation, ActivationKind

_ACTIVATION_ELEMENTS = 2048


class NormArguments(NamedTuple):
    """An optional norm in the form that `normed` takes."""

    weight: torch.Tensor | None
    bias: torch.Tensor | None
    epsilon: float


def norm_arguments(norm: NormWeights | None) -> NormArguments:
    if norm is None:
        return NormArguments(weight=None, bias=None, epsilon=0.0)
    return NormArguments(weight=norm.weight, bias=norm.bias, epsilon=float(norm.epsilon))


@triton.jit
def normed(
    rows: tl.tensor, columns: tl.tensor, weight: tl.tensor, bias: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Return `rows` after a layer norm if there is a bias, else an RMS norm. Without a weight, return them unchanged.

    `rows` is 2-D, and must be zero in the columns beyond WIDTH.
    """
    if weight is not None:
        inside = columns < WIDTH
        if bias is not None:
            rows = tl.where(inside, rows - tl.sum(rows, 1)[:, None] / WIDTH, 0.0)
        rows *= tl.rsqrt(tl.sum(rows * rows, 1)[:, None] / WIDTH + epsilon) * tl.load(weight + columns, inside, 0.0)
        if bias is not None:
            rows += tl.load(bias + columns, inside, 0.0)
    return rows


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4))))  # 1 + small would round it away
    return tl.where(x > 0, x, 0.0) + tl.where(small < 1 / 32, series, tl.log(1 + small))


@triton.jit(do_not_specialize=["count"])
def _add_norm_kernel(
    target: tl.tensor,
    count: tl.tensor,
    hidden_states: tl.tensor,
    hidden_stride: tl.tensor,
    update: tl.tensor,
    update_stride: tl.tensor,
    hidden_scale: tl.tensor,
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
        result += tl.load(hidden_states + rows * hidden_stride + columns, inside, 0.0).to(tl.float32) * hidden_scale
    tl.store(target + rows * WIDTH + columns, result, inside)


def add_normed(
    hidden_states: torch.Tensor | None,
    update: torch.Tensor,
    norm: NormWeights | None,
    scales: tuple[float, float],
    dtype: torch.dtype,
) -> torch.Tensor:
    """Return `hidden_states` plus the normalised `update`, each times its scale, as `Kernels.add` does.

    Without `hidden_states` this is a plain norm.
    """
    count, width = update.shape
    hidden_scale, update_scale = scales
    target = update.new_empty(update.shape, dtype=dtype)
    update_norm = norm_arguments(norm)
    tiling = row_tiling(width)
    grid = (cdiv(count, tiling.rows),)
    _add_norm_kernel[grid](
        target=target,
        count=count,
        hidden_states=hidden_states,
        hidden_stride=0 if hidden_states is None else hidden_states.stride(0),
        update=update,
        update_stride=update.stride(0),
        hidden_scale=float(hidden_scale),
        update_scale=float(update_scale),
        weight=update_norm.weight,
        bias=update_norm.bias,
        epsilon=update_norm.epsilon,
        WIDTH=width,
        BLOCK=tiling.block,
        ROWS=tiling.rows,
        num_warps=tiling.warps,
    )
    return target


@triton.jit(do_not_specialize=["count"])
def _activation_kernel(
    target: tl.tensor,
    source: tl.tensor,
    count: tl.tensor,
    linear: tl.tensor,
    cubic: tl.tensor,
    limit: tl.tensor,
    offset: tl.tensor,
    ERF: tl.constexpr,  # whether the curve is the exact GELU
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
    result = 0.5 * x * (1 + tl.erf(linear * x)) if ERF else x / (1 + tl.exp(-x * (linear + cubic * x * x)))
    if GATED:
        up = tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
        result *= tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + offset
    tl.store(target + rows * WIDTH + columns, result, inside)


def activate(source: torch.Tensor, activation: Activation, gated: bool) -> torch.Tensor:
    """Apply SiLU or GELU. If `gated` (SwiGLU or GeGLU), the first half of each row is the gate.

    The kernel computes SiLU and tanh GELU as x * sigmoid(linear * x + cubic * x ** 3).
    """
    cubic = 0.0
    match activation.kind:
        case ActivationKind.SILU:
            linear = float(activation.sharpness)
        case ActivationKind.GELU:
            linear = sqrt(0.5)
        case ActivationKind.GELU_TANH:
            linear = 2 * sqrt(2 / pi)
            cubic = 0.044715 * linear
        case unknown:
            assert_never(unknown)
    width = source.shape[1] // 2 if gated else source.shape[1]
    target = source.new_empty(len(source), width)
    block = min(block_size(width), _ACTIVATION_ELEMENTS)
    rows = _ACTIVATION_ELEMENTS // block
    grid = (cdiv(len(source), rows), cdiv(width, block))
    _activation_kernel[grid](
        target=target,
        source=source,
        count=len(source),
        linear=linear,
        cubic=cubic,
        limit=float(activation.limit),
        offset=float(activation.offset),
        ERF=activation.kind is ActivationKind.GELU,
        GATED=gated,
        WIDTH=width,
        BLOCK=block,
        ROWS=rows,
    )
    return target
