"""Output gates: the sigmoid gate of attention and of shared experts, and Gated DeltaNet's norm with its SiLU gate."""

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import block_size, cdiv, row_tiling
from workers.kernels.gpu.rowwise import normed
from workers.kernels.interface import NormWeights

_GATE_ELEMENTS = 2048


@triton.jit(do_not_specialize=["count"])
def _sigmoid_gate_kernel(
    source: tl.tensor,
    stride: tl.tensor,
    gates: tl.tensor,
    gate_stride: tl.tensor,
    count: tl.tensor,
    ONE_GATE: tl.constexpr,  # whether a row's columns share a gate
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    if ONE_GATE:
        gate = tl.load(gates + rows * gate_stride, rows < count, 0.0)
    else:
        gate = tl.load(gates + rows * gate_stride + columns, inside, 0.0)
    result = tl.load(source + rows * stride + columns, inside, 0.0).to(tl.float32) / (1 + tl.exp(-gate.to(tl.float32)))
    tl.store(source + rows * stride + columns, result, inside)


def sigmoid_gate(source: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    """Multiply `source` in place by the sigmoid of `gates`, which has as many columns or only one."""
    count, width = source.shape
    block = min(block_size(width), _GATE_ELEMENTS)
    rows = _GATE_ELEMENTS // block
    _sigmoid_gate_kernel[cdiv(count, rows), cdiv(width, block)](
        source=source,
        stride=source.stride(0),
        gates=gates,
        gate_stride=gates.stride(0),
        count=count,
        ONE_GATE=gates.shape[1] == 1,
        WIDTH=width,
        BLOCK=block,
        ROWS=rows,
    )
    return source


@triton.jit(do_not_specialize=["count"])
def _gated_norm_kernel(
    source: tl.tensor,
    gates: tl.tensor,
    count: tl.tensor,  # heads, in all rows
    weight: tl.tensor,
    epsilon: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    item = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (item < count) & (columns < HEAD_DIM)
    source += item * HEAD_DIM + columns
    heads = normed(tl.load(source, inside, 0.0).to(tl.float32), columns, weight, None, epsilon, HEAD_DIM)
    gate = tl.load(gates + item // HEADS * GATE_STRIDE + item % HEADS * HEAD_DIM + columns, inside, 0.0).to(tl.float32)
    tl.store(source, heads * gate / (1 + tl.exp(-gate)), inside)


def gated_norm(source: torch.Tensor, gates: torch.Tensor, norm: NormWeights) -> torch.Tensor:
    """Give each head of `source`, which is [rows, heads, head_dim], its RMS norm and its SiLU gate, in place."""
    rows, heads, head_dim = source.shape
    tiling = row_tiling(head_dim)
    _gated_norm_kernel[(cdiv(rows * heads, tiling.rows),)](
        source=source,
        gates=gates,
        count=rows * heads,
        weight=norm.weight,
        epsilon=float(norm.epsilon),
        GATE_STRIDE=gates.stride(0),
        HEADS=heads,
        HEAD_DIM=head_dim,
        BLOCK=tiling.block,
        ROWS=tiling.rows,
        num_warps=tiling.warps,
    )
    return source
