"""The one matrix kernel, for packed dense layers and for all experts. Compile-time constants specialise it by format.

A program unpacks each tile of weights once, for all of its rows. With few rows, the inputs are split among programs too
(split-K), so that the whole GPU reads weights. Their sums are then added in a fixed order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import MIN_DOT_SIZE, Chip, block_size, cdiv
from workers.kernels.gpu.needs import MAX_SPLIT_K_FLOATS
from workers.kernels.gpu.unpack import tile_arguments, weight_tile
from workers.kernels.gpu.weights import Segment

_SUM_BLOCK = 1024
_SPLIT_INPUTS_PER_ROW = 32
"""A split has at least so many inputs for each row of its tile, or its sums would be as much traffic as its weights."""


class MatmulTiling(NamedTuple):
    block_m: int  # rows
    block_n: int  # outputs
    block_k: int  # inputs
    warps: int = 4
    splits_inputs: bool = False  # allowed only where one tile holds all the rows


_SMALL = MatmulTiling(block_m=MIN_DOT_SIZE, block_n=64, block_k=128)
_WITHOUT_TENSOR_CORES = MatmulTiling(block_m=MIN_DOT_SIZE, block_n=64, block_k=32)
_DENSE_TILINGS = {  # by the least number of rows
    1: _SMALL._replace(splits_inputs=True),
    17: MatmulTiling(block_m=64, block_n=64, block_k=64, splits_inputs=True),
    65: MatmulTiling(block_m=64, block_n=64, block_k=64),
    257: MatmulTiling(block_m=128, block_n=128, block_k=64, warps=8),
}

TILING_ROWS = tuple(_DENSE_TILINGS)
"""Numbers of rows that between them launch every variant of the kernel that a dense layer has."""


class SortedPairs(NamedTuple):
    """The (row, chosen expert) pairs of an MoE layer, sorted by expert."""

    indices: torch.Tensor
    expert_starts: torch.Tensor  # [experts + 1]: where each expert's pairs begin in `indices`
    records: torch.Tensor  # [experts]: where each expert's weights lie


@triton.jit
def _in_record(stand_in: tl.tensor, record: tl.tensor) -> tl.tensor:
    """Return a pointer to one of an expert's tensors. The stand-in has its type, and holds where it begins."""
    return tl.multiple_of((record + tl.load(stand_in.to(tl.pointer_type(tl.int64)))).to(stand_in.dtype), 16)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["routing_weights", "records"])
def _matmul_kernel(
    target: tl.tensor,  # [splits, count, TARGET_STRIDE]
    source: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,  # rows, or pairs of a row and an expert
    sorted_pairs: tl.tensor,  # None in a dense layer
    expert_starts: tl.tensor,
    records: tl.tensor,
    routing_weights: tl.tensor,
    input_order: tl.tensor,
    bias: tl.tensor,
    codes: tl.tensor,
    high_bits: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    offsets: tl.tensor,
    group_scales: tl.tensor,
    group_offsets: tl.tensor,
    TARGET_STRIDE: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,  # pairs that read the same row of `source`
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    LEVELS: tl.constexpr,
    ZERO: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    SCALE_RUN: tl.constexpr,
    TILES_PER_SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Multiply BLOCK_M rows of one expert by BLOCK_N of its outputs. The grid is (row tiles, output tiles, splits).

    An MoE layer has as many row tiles as any routing could need, and each finds its own expert, or that it has none.
    """
    output = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    weight_row = tl.minimum(output, OUTPUTS - 1).to(tl.int64)
    if sorted_pairs is None:
        pair = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
        present = pair < count
    else:
        all_experts = tl.arange(0, EXPERTS_BLOCK)
        stops = tl.load(expert_starts + all_experts + 1, all_experts < EXPERTS, 0)
        counts = stops - tl.load(expert_starts + all_experts, all_experts < EXPERTS, 0)
        row_tiles = (counts + BLOCK_M - 1) // BLOCK_M
        passed = tl.cumsum(row_tiles, 0) <= tl.program_id(0)
        expert = tl.sum(passed.to(tl.int32), 0)
        if expert >= EXPERTS:
            return
        row_tile = tl.program_id(0) - tl.sum(tl.where(passed, row_tiles, 0), 0)
        place = tl.load(expert_starts + expert) + row_tile * BLOCK_M + tl.arange(0, BLOCK_M)
        present = place < tl.load(expert_starts + expert + 1)
        pair = tl.load(sorted_pairs + place, present, 0)
        record = tl.load(records + expert)
        codes = _in_record(codes, record)
        if input_order is not None:
            input_order = _in_record(input_order, record)
        if bias is not None:
            bias = _in_record(bias, record)
        if high_bits is not None:
            high_bits = _in_record(high_bits, record)
        if scales is not None:
            scales = _in_record(scales, record)
        if zero_points is not None:
            zero_points = _in_record(zero_points, record)
        if offsets is not None:
            offsets = _in_record(offsets, record)
        if group_scales is not None:
            group_scales = _in_record(group_scales, record)
        if group_offsets is not None:
            group_offsets = _in_record(group_offsets, record)

    split = tl.program_id(2)
    source += pair[:, None] // PAIRS_PER_ROW * stride
    result = tl.full([BLOCK_M, BLOCK_N], 0, tl.float32)
    for step in range(TILES_PER_SPLIT):
        tile = split * TILES_PER_SPLIT + step
        column = tile * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        inside = column < INPUTS
        if input_order is not None:
            column = tl.load(input_order + column, inside, 0)
        rows = tl.load(source + column, present[:, None] & inside, 0.0)
        weights = weight_tile(
            weight_row[:, None],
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
        result = tl.dot(rows, tl.trans(weights.to(rows.dtype)), result, input_precision="ieee")
    if bias is not None:
        result += tl.where(split == 0, tl.load(bias + weight_row), 0.0)[None, :]
    if routing_weights is not None:
        result *= tl.load(routing_weights + pair, present, 0.0)[:, None]
    target += (split * count + pair[:, None]) * TARGET_STRIDE + output[None, :]
    tl.store(target, result, present[:, None] & (output < OUTPUTS)[None, :])


@triton.jit(do_not_specialize=["count"])
def _sum_splits_kernel(
    target: tl.tensor,
    sums: tl.tensor,  # [SPLITS, count, OUTPUTS]
    count: tl.tensor,
    TARGET_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    output = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.full([BLOCK], 0, tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(sums + (split * count + row) * OUTPUTS + output, output < OUTPUTS, 0.0)
    tl.store(target + row * TARGET_STRIDE + output, total, output < OUTPUTS)


def multiply(rows: torch.Tensor, segments: Sequence[Segment], chip: Chip) -> torch.Tensor:
    """Multiply rows by a dense layer, and add its bias."""
    count = len(rows)
    result = rows.new_empty(count, sum(segment.outputs for segment in segments))
    if not count:
        return result
    tiling = _dense_tiling(chip, rows.dtype, count)
    row_tiles = cdiv(count, tiling.block_m)
    for segment, target in zip(segments, _columns_of(result, segments), strict=True):
        source = rows if segment.input_order is None else rows.index_select(1, segment.input_order)
        splits = _splits(chip, tiling, segment)
        if splits == 1:
            _launch(target, source, segment, tiling, row_tiles)
            continue
        sums = rows.new_empty(splits * count, segment.outputs, dtype=torch.float32)
        _launch(sums, source, segment, tiling, row_tiles, splits=splits)
        _sum_splits_kernel[count, cdiv(segment.outputs, _SUM_BLOCK)](
            target=target,
            sums=sums,
            count=count,
            TARGET_STRIDE=target.stride(0),
            OUTPUTS=segment.outputs,
            SPLITS=splits,
            BLOCK=_SUM_BLOCK,
        )
    return result


def multiply_by_experts(
    result: torch.Tensor,
    source: torch.Tensor,
    segments: Sequence[Segment],
    pairs: SortedPairs,
    chip: Chip,
    routing_weights: torch.Tensor | None = None,
) -> None:
    """Fill each pair's row of `result`, unless its expert is another rank's. `source` has the rows, or the pairs."""
    experts = len(pairs.records)
    tiling = _expert_tiling(chip, source.dtype, pairs=len(result), experts=experts)
    row_tiles = len(result) // tiling.block_m + min(experts, len(result))
    for segment, target in zip(segments, _columns_of(result, segments), strict=True):
        _launch(target, source, segment, tiling, row_tiles, pairs=pairs, routing_weights=routing_weights)


def _launch(
    target: torch.Tensor,
    source: torch.Tensor,
    segment: Segment,
    tiling: MatmulTiling,
    row_tiles: int,
    splits: int = 1,
    pairs: SortedPairs | None = None,
    routing_weights: torch.Tensor | None = None,
) -> None:
    count = len(target) // splits
    experts = len(pairs.records) if pairs else 1
    _matmul_kernel[row_tiles, cdiv(segment.outputs, tiling.block_n), splits](
        target=target,
        source=source,
        stride=source.stride(0),
        count=count,
        sorted_pairs=pairs.indices if pairs else None,
        expert_starts=pairs.expert_starts if pairs else None,
        records=pairs.records if pairs else None,
        routing_weights=routing_weights,
        input_order=segment.input_order if pairs else None,  # A dense layer's inputs are put in order beforehand.
        bias=segment.bias,
        **tile_arguments(segment, tiling.block_k),
        TARGET_STRIDE=target.stride(0),
        PAIRS_PER_ROW=count // len(source),
        EXPERTS=experts,
        EXPERTS_BLOCK=block_size(experts),
        OUTPUTS=segment.outputs,
        TILES_PER_SPLIT=cdiv(segment.inputs, tiling.block_k * splits),
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        num_warps=tiling.warps,
        num_stages=3,
    )


def _columns_of(result: torch.Tensor, segments: Sequence[Segment]) -> Sequence[torch.Tensor]:
    return result.split([segment.outputs for segment in segments], dim=1)


def _dense_tiling(chip: Chip, dtype: torch.dtype, rows: int) -> MatmulTiling:
    if not chip.uses_tensor_cores(dtype):
        return _WITHOUT_TENSOR_CORES._replace(splits_inputs=rows <= _WITHOUT_TENSOR_CORES.block_m)
    return _DENSE_TILINGS[max(least for least in _DENSE_TILINGS if least <= rows)]


def _expert_tiling(chip: Chip, dtype: torch.dtype, pairs: int, experts: int) -> MatmulTiling:
    if not chip.uses_tensor_cores(dtype):
        return _WITHOUT_TENSOR_CORES
    if pairs <= _SMALL.block_m * experts:  # the average expert fills at most one small tile
        return _SMALL
    return MatmulTiling(block_m=64, block_n=128, block_k=64, warps=8)


def _splits(chip: Chip, tiling: MatmulTiling, segment: Segment) -> int:
    """Return among how many programs a segment's inputs are split. Each gets some."""
    if not tiling.splits_inputs:
        return 1
    by_traffic = segment.inputs // (_SPLIT_INPUTS_PER_ROW * tiling.block_m)
    by_memory = MAX_SPLIT_K_FLOATS // (tiling.block_m * segment.outputs)
    wanted = chip.splits(cdiv(segment.outputs, tiling.block_n), limit=min(by_traffic, by_memory))
    tiles = cdiv(segment.inputs, tiling.block_k)
    return cdiv(tiles, cdiv(tiles, wanted))
