"""RoPE for compressed attention: interleaved (GPT-J style), on the last ROTARY_DIM elements of each head.

The RoPE of ordinary attention is fused into the kernel in `heads`.
"""

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import cdiv, row_tiling
from workers.kernels.gpu.device_batch import DeviceBatch


@triton.jit
def rope_rotated(
    heads: tl.tensor,
    position: tl.tensor,
    cos_sin: tl.tensor,
    DIRECTION: tl.constexpr,  # 1, or -1 for the inverse rotation
    ROTARY_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Return `heads`, which is [ROWS, BLOCK], after RoPE. `position` is a scalar or [ROWS, 1]."""
    even, odd = tl.split(tl.reshape(heads, [ROWS, BLOCK // 2, 2]))
    pair = tl.arange(0, BLOCK // 2)[None, :] - (HEAD_DIM - ROTARY_DIM) // 2
    rotates = (pair >= 0) & (pair < ROTARY_DIM // 2)
    cos_sin += position.to(tl.int64) * ROTARY_DIM + pair
    cosine = tl.load(cos_sin, rotates, 1.0)
    sine = tl.load(cos_sin + ROTARY_DIM // 2, rotates, 0.0) * DIRECTION
    return tl.reshape(tl.join(even * cosine - odd * sine, odd * cosine + even * sine), [ROWS, BLOCK])


@triton.jit
def _rope_kernel(
    heads: tl.tensor,
    target: tl.tensor,
    stride: tl.tensor,
    live_rows: tl.tensor,
    positions: tl.tensor,
    cos_sin: tl.tensor,
    epsilon: tl.tensor,
    DIRECTION: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Apply RoPE to ROWS heads, after an RMS norm without a weight if there is an `epsilon`."""
    item = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row = item // HEADS
    columns = tl.arange(0, BLOCK)[None, :]
    present = row < tl.load(live_rows)
    inside = present & (columns < HEAD_DIM)
    head = tl.load(heads + row * stride + item % HEADS * HEAD_DIM + columns, inside, 0.0).to(tl.float32)
    if epsilon is not None:
        head *= tl.rsqrt(tl.sum(head * head, 1)[:, None] / HEAD_DIM + epsilon)
    head = rope_rotated(
        head, tl.load(positions + row, present, 0), cos_sin, DIRECTION, ROTARY_DIM, HEAD_DIM, BLOCK, ROWS
    )
    tl.store(target + item * HEAD_DIM + columns, head, inside)


def apply_rope(
    rows: torch.Tensor,
    heads: int,
    cos_sin: torch.Tensor,
    device_batch: DeviceBatch,
    epsilon: float | None = None,
    inverse: bool = False,
) -> torch.Tensor:
    """Apply RoPE, from [rows, heads * head_dim] to [rows, heads, head_dim].

    With `epsilon`, each head goes through an RMS norm first.
    """
    head_dim = rows.shape[1] // heads
    target = rows.new_empty(len(rows), heads, head_dim)
    tiling = row_tiling(head_dim)
    grid = (cdiv(len(rows) * heads, tiling.rows),)
    _rope_kernel[grid](
        heads=rows,
        target=target,
        stride=rows.stride(0),
        live_rows=device_batch.live_rows,
        positions=device_batch.positions,
        cos_sin=cos_sin,
        epsilon=epsilon,
        DIRECTION=-1 if inverse else 1,
        ROTARY_DIM=cos_sin.shape[1],
        HEADS=heads,
        HEAD_DIM=head_dim,
        BLOCK=tiling.block,
        ROWS=tiling.rows,
        num_warps=tiling.warps,
    )
    return target
