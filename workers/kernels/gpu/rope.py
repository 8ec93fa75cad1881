"""The rotary embedding of compressed attention, in which a head's last elements turn with their neighbours."""

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import cdiv, row_blocks
from workers.kernels.gpu.device_batch import DeviceBatch


@triton.jit
def turned(
    heads: tl.tensor,
    position: tl.tensor,
    cos_sin: tl.tensor,
    DIRECTION: tl.constexpr,
    TURNING: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """`heads` is [ROWS, BLOCK], and `position` a scalar or [ROWS, 1]."""
    even, odd = tl.split(tl.reshape(heads, [ROWS, BLOCK // 2, 2]))
    pair = tl.arange(0, BLOCK // 2)[None, :] - (WIDTH - TURNING) // 2
    turns = (pair >= 0) & (pair < TURNING // 2)
    cos_sin += position.to(tl.int64) * TURNING + pair
    cosine, sine = tl.load(cos_sin, turns, 1.0), tl.load(cos_sin + TURNING // 2, turns, 0.0) * DIRECTION
    return tl.reshape(tl.join(even * cosine - odd * sine, odd * cosine + even * sine), [ROWS, BLOCK])


@triton.jit
def _turn(
    heads: tl.tensor,
    target: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    positions: tl.tensor,
    cos_sin: tl.tensor,
    epsilon: tl.tensor,
    DIRECTION: tl.constexpr,
    TURNING: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    item = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row, columns = item // HEADS, tl.arange(0, BLOCK)[None, :]
    present = row < tl.load(live)
    inside = present & (columns < WIDTH)
    head = tl.load(heads + row * stride + item % HEADS * WIDTH + columns, inside, 0.0).to(tl.float32)
    if epsilon is not None:
        head *= tl.rsqrt(tl.sum(head * head, 1)[:, None] / WIDTH + epsilon)
    head = turned(head, tl.load(positions + row, present, 0), cos_sin, DIRECTION, TURNING, WIDTH, BLOCK, ROWS)
    tl.store(target + item * WIDTH + columns, head, inside)


def turn(
    rows: torch.Tensor,
    heads: int,
    cos_sin: torch.Tensor,
    step: DeviceBatch,
    epsilon: float | None = None,
    back: bool = False,
) -> torch.Tensor:
    """From [rows, heads * width] to [rows, heads, width]. With `epsilon` each head is normed first."""
    target = rows.new_empty(len(rows), heads, rows.shape[1] // heads)
    blocks = row_blocks(target.shape[2])
    _turn[(cdiv(len(rows) * heads, blocks["ROWS"]),)](
        *(rows, target, rows.stride(0), step.live, step.positions, cos_sin, epsilon),
        *(-1 if back else 1, cos_sin.shape[1], heads),
        **blocks,
    )
    return target
