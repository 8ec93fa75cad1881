"""Looks up rows of an embedding that stays packed."""

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import cdiv
from workers.kernels.gpu.unpack import tile_arguments, weight_tile
from workers.kernels.gpu.weights import Segment

_BLOCK_ROWS = 8
_BLOCK_INPUTS = 256


@triton.jit(do_not_specialize=["count"])
def _embedding_kernel(
    target: tl.tensor,
    indices: tl.tensor,
    count: tl.tensor,
    input_order: tl.tensor,
    codes: tl.tensor,
    high_bits: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    offsets: tl.tensor,
    group_scales: tl.tensor,
    group_offsets: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    LEVELS: tl.constexpr,
    ZERO: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    SCALE_RUN: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    tile = tl.program_id(1)
    weights = weight_tile(
        tl.load(indices + row, row < count, 0).to(tl.int64),
        tile,
        codes,
        high_bits,
        scales,
        zero_points,
        offsets,
        group_scales,
        group_offsets,
        INPUTS,
        BITS,
        LEVELS,
        ZERO,
        SCALE_BLOCK,
        SCALE_RUN,
        BLOCK_N,
        BLOCK_K,
    )
    column = tile * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    inside = column < INPUTS
    if input_order is not None:
        column = tl.load(input_order + column, inside, 0)
    tl.store(target + row * INPUTS + column, weights, (row < count) & inside)


def embedding_rows(embedding: Segment, indices: torch.Tensor) -> torch.Tensor:
    """Return the rows with these indices, in float32."""
    target = indices.new_empty(len(indices), embedding.inputs, dtype=torch.float32)
    _embedding_kernel[cdiv(len(indices), _BLOCK_ROWS), cdiv(embedding.inputs, _BLOCK_INPUTS)](
        target=target,
        indices=indices,
        count=len(indices),
        input_order=embedding.input_order,
        **tile_arguments(embedding, _BLOCK_INPUTS),
        BLOCK_N=_BLOCK_ROWS,
    )
    return target
