"""The fused mixture-of-experts (MoE) layer: two grouped GEMMs with the activation between them.

The (row, chosen expert) pairs are sorted by expert on the device. There are programs for as many tiles of pairs as any
routing could need, and each finds its own expert, or that it has none. FP8 and FP4 weights are dequantised tile by
tile, in registers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import MIN_DOT_SIZE, Chip, block_size, cdiv
from workers.kernels.gpu.rowwise import activate
from workers.kernels.interface import Expert
from workers.kernels.packing import PackedWeights, Weights
from workers.model.description import Activation
from workers.model.quantisation import QuantFormat


@dataclass(frozen=True)
class StackedProjection:
    """One projection of every expert, stacked into one tensor."""

    matrices: torch.Tensor  # [experts, outputs, inputs or their bytes]
    biases: torch.Tensor | None  # [experts, outputs]
    scales: torch.Tensor | None  # [experts, outputs, blocks]
    packing: QuantFormat | None

    @classmethod
    def of(
        cls, experts: Sequence[Sequence[Weights | PackedWeights]], dtype: torch.dtype, device: torch.device
    ) -> "StackedProjection":
        """Copy the weights to `device`. If an expert has several matrices, their outputs are concatenated."""

        def stacked(field: str, dtype: torch.dtype | None = None) -> torch.Tensor | None:
            parts = [getattr(part, field, None) for expert in experts for part in expert]
            if (first := parts[0]) is None:
                return None
            whole = torch.empty(len(parts), *first.shape, dtype=dtype or first.dtype, device=device)
            for place, part in zip(whole, parts, strict=True):  # one by one, so that no device holds them twice
                place.copy_(part)
            return whole.view(len(experts), -1, *first.shape[1:])

        example = experts[0][0]
        packing = example.packing if isinstance(example, PackedWeights) else None
        matrices = stacked("matrix", None if packing else dtype)
        assert matrices is not None
        return cls(matrices=matrices, biases=stacked("bias", torch.float32), scales=stacked("scales"), packing=packing)


@dataclass(frozen=True)
class StackedExperts:
    """This rank's experts of one MoE layer, in the form that `fused_moe` takes."""

    gate_up: StackedProjection  # the gates' outputs come first
    down: StackedProjection

    @classmethod
    def of(cls, experts: Sequence[Expert], dtype: torch.dtype, device: torch.device) -> "StackedExperts":
        gate_up = [(each.gate, each.up) for each in experts]
        down = [(each.down,) for each in experts]
        return cls(gate_up=StackedProjection.of(gate_up, dtype, device), down=StackedProjection.of(down, dtype, device))


@triton.jit
def _dequantised(
    matrices: tl.tensor,
    scales: tl.tensor,
    weight_row: tl.tensor,
    present: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    SCALE_RUN: tl.constexpr,  # inputs of a tile that are sure to share a scale
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Load a [BLOCK_N, BLOCK_K] tile of FP8 or FP4 weights as float32. `workers.kernels.packing` defines the formats.

    A code's bits are put in a float16's places, which gives its value but for a power of two, subnormals included.
    That needs no FP8 or FP4 instruction, and so runs on every GPU.
    """
    BYTES: tl.constexpr = INPUTS * BITS // 8
    BLOCKS: tl.constexpr = (INPUTS + SCALE_BLOCK - 1) // SCALE_BLOCK
    byte = start // BLOCK_K * (BLOCK_K * BITS // 8) + tl.arange(0, BLOCK_K * BITS // 8)[None, :]
    codes = tl.load(matrices + weight_row * BYTES + byte, present & (byte < BYTES), 0).to(tl.uint16)
    block = (start + tl.arange(0, BLOCK_K // SCALE_RUN)[None, :] * SCALE_RUN) // SCALE_BLOCK
    scale = tl.load(scales + weight_row * BLOCKS + block, present & (block < BLOCKS), 0)
    if BITS == 8:
        values = ((codes & 0x7F) << 7 | (codes & 0x80) << 8).to(tl.float16, bitcast=True).to(tl.float32) * 2**8
    else:
        codes = tl.reshape(tl.join(codes, codes >> 4), [BLOCK_N, BLOCK_K])
        values = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 2**14
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return tl.reshape(
        tl.reshape(values, [BLOCK_N, BLOCK_K // SCALE_RUN, SCALE_RUN]) * scale[:, :, None], [BLOCK_N, BLOCK_K]
    )


@triton.jit(do_not_specialize_on_alignment=["routing_weights"])
def _grouped_gemm_kernel(
    target: tl.tensor,  # [pairs, OUTPUTS]
    source: tl.tensor,
    stride: tl.tensor,
    sorted_pairs: tl.tensor,  # the indices of the pairs, in order of expert
    expert_starts: tl.tensor,  # [EXPERTS + 1]: where each expert's pairs begin in `sorted_pairs`
    routing_weights: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    scales: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,  # pairs that read the same row of `source`
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    SCALE_RUN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Find this program's expert, and its tile among that expert's pairs.
    """Multiply BLOCK_M pairs of one expert by BLOCK_N rows of its weights. The grid is (pair tiles, output tiles)."""
    all_experts = tl.arange(0, EXPERTS_BLOCK)
    stops = tl.load(expert_starts + all_experts + 1, all_experts < EXPERTS, 0)
    counts = stops - tl.load(expert_starts + all_experts, all_experts < EXPERTS, 0)
    tiles = (counts + BLOCK_M - 1) // BLOCK_M
    passed = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(passed.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    tile = tl.program_id(0) - tl.sum(tl.where(passed, tiles, 0), 0)
    place = tl.load(expert_starts + expert) + tile * BLOCK_M + tl.arange(0, BLOCK_M)
    present = place < tl.load(expert_starts + expert + 1)
    pair = tl.load(sorted_pairs + place, present, 0)

    output = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    weight_row = expert.to(tl.int64) * OUTPUTS + output
    has_output = output < OUTPUTS
    source += pair[:, None] // PAIRS_PER_ROW * stride
    result = tl.full([BLOCK_M, BLOCK_N], 0, tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        inputs = start + tl.arange(0, BLOCK_K)[None, :]
        rows = tl.load(source + inputs, present[:, None] & (inputs < INPUTS), 0.0)
        if scales is None:
            weights = tl.load(
                matrices + weight_row[:, None] * INPUTS + inputs, has_output[:, None] & (inputs < INPUTS), 0.0
            )
        else:
            weights = _dequantised(
                matrices,
                scales,
                weight_row[:, None],
                has_output[:, None],
                start,
                INPUTS,
                BITS,
                SCALE_BLOCK,
                SCALE_RUN,
                BLOCK_N,
                BLOCK_K,
            ).to(rows.dtype)
        result = tl.dot(rows, tl.trans(weights), result, input_precision="ieee")
    if biases is not None:
        result += tl.load(biases + weight_row, has_output, 0.0)[None, :]
    if routing_weights is not None:
        result *= tl.load(routing_weights + pair, present, 0.0)[:, None]
    tl.store(target + pair[:, None] * OUTPUTS + output[None, :], result, present[:, None] & has_output[None, :])


class _GemmTiling(NamedTuple):
    block_m: int  # pairs
    block_n: int  # outputs
    block_k: int  # inputs


def _gemm_tiling(chip: Chip, dtype: torch.dtype, pairs: int, experts: int) -> _GemmTiling:
    if not chip.uses_tensor_cores(dtype):
        return _GemmTiling(block_m=MIN_DOT_SIZE, block_n=64, block_k=32)
    if pairs <= MIN_DOT_SIZE * experts:  # the average expert fills at most one small tile
        return _GemmTiling(block_m=MIN_DOT_SIZE, block_n=64, block_k=128)
    return _GemmTiling(block_m=64, block_n=128, block_k=64)


def fused_moe(
    rows: torch.Tensor, routes: torch.Tensor, experts: StackedExperts, activation: Activation, chip: Chip
) -> torch.Tensor:
    """Return the weighted sum of each row's experts, in float32. `Kernels.moe` describes `routes`."""
    chosen, routing_weights = routes.chunk(2, dim=1)
    expert_count = len(experts.gate_up.matrices)
    pairs = chosen.numel()
    sorted_experts, sorted_pairs = chosen.int().flatten().sort()
    expert_ids = torch.arange(expert_count + 1, dtype=torch.int32, device=rows.device)
    expert_starts = torch.searchsorted(sorted_experts, expert_ids, out_int32=True)
    tiling = _gemm_tiling(chip, rows.dtype, pairs=pairs, experts=expert_count)
    max_tiles = pairs // tiling.block_m + min(expert_count, pairs)

    def grouped_gemm(
        target: torch.Tensor, source: torch.Tensor, weights: StackedProjection, routing_weights: torch.Tensor | None
    ) -> None:
        outputs = target.shape[1]
        scale_block = weights.packing.block[1] if weights.packing else 0
        grid = (max_tiles, cdiv(outputs, tiling.block_n))
        _grouped_gemm_kernel[grid](
            target=target,
            source=source,
            stride=source.stride(0),
            sorted_pairs=sorted_pairs,
            expert_starts=expert_starts,
            routing_weights=routing_weights,
            matrices=weights.matrices,
            biases=weights.biases,
            scales=weights.scales,
            PAIRS_PER_ROW=pairs // len(source),
            EXPERTS=expert_count,
            EXPERTS_BLOCK=block_size(expert_count),
            OUTPUTS=outputs,
            INPUTS=source.shape[1],
            BITS=weights.packing.bits if weights.packing else 0,
            SCALE_BLOCK=scale_block,
            SCALE_RUN=gcd(scale_block, tiling.block_k),
            BLOCK_M=tiling.block_m,
            BLOCK_N=tiling.block_n,
            BLOCK_K=tiling.block_k,
            num_warps=4 if tiling.block_m == MIN_DOT_SIZE else 8,
            num_stages=3,
        )

    intermediate = rows.new_empty(pairs, experts.gate_up.matrices.shape[1])
    grouped_gemm(target=intermediate, source=rows, weights=experts.gate_up, routing_weights=None)
    intermediate = activate(intermediate, activation, gated=True)
    results = rows.new_zeros(pairs, rows.shape[1])  # those of other ranks' experts stay zero
    grouped_gemm(
        target=results, source=intermediate, weights=experts.down, routing_weights=routing_weights.contiguous()
    )
    return results.unflatten(0, chosen.shape).sum(1, dtype=torch.float32)
