"""Grouped experts.

The (row, choice) pairs are sorted by expert on the device. There are programs for as many tiles of pairs as any routing
could need, and each finds its own expert, or that it has none. Packed weights are widened tile by tile, in registers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import LEAST_SIDE, Chip, block_for, cdiv
from workers.kernels.gpu.rowwise import activate
from workers.kernels.interface import Expert, PackedWeights, Weights
from workers.model.description import Activation
from workers.model.tensors import Packing


@dataclass(frozen=True)
class Stack:
    """The same matrix of every expert."""

    matrices: torch.Tensor  # [experts, outputs, inputs or their bytes]
    biases: torch.Tensor | None  # [experts, outputs]
    scales: torch.Tensor | None  # [experts, outputs, blocks]
    packing: Packing | None

    @classmethod
    def of(
        cls, experts: Sequence[Sequence[Weights | PackedWeights]], dtype: torch.dtype, device: torch.device
    ) -> "Stack":
        """Each expert's matrices go one below the other."""

        def stacked(field: str, dtype: torch.dtype | None = None) -> torch.Tensor | None:
            parts = [getattr(part, field, None) for expert in experts for part in expert]
            if (first := parts[0]) is None:
                return None
            whole = torch.empty(len(parts), *first.shape, dtype=dtype or first.dtype, device=device)
            for place, part in zip(whole, parts, strict=True):  # one by one, so that no device holds them twice
                place.copy_(part)
            return whole.view(len(experts), -1, *first.shape[1:])

        packing = first.packing if isinstance(first := experts[0][0], PackedWeights) else None
        matrices = stacked("matrix", None if packing else dtype)
        assert matrices is not None
        return cls(matrices, stacked("bias", torch.float32), stacked("scales"), packing)


@dataclass(frozen=True)
class Experts:
    ups: Stack  # the gates' outputs come first
    downs: Stack

    @classmethod
    def of(cls, experts: Sequence[Expert], dtype: torch.dtype, device: torch.device) -> "Experts":
        ups, downs = [(each.gate, each.up) for each in experts], [(each.down,) for each in experts]
        return cls(Stack.of(ups, dtype, device), Stack.of(downs, dtype, device))


@triton.jit
def _unpacked(
    matrices: tl.tensor,
    scales: tl.tensor,
    line: tl.tensor,
    present: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    RUN: tl.constexpr,  # inputs of a tile that are sure to share a scale
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[LINES, DEPTH] in float32, as `workers.kernels.packing` defines it.

    A code's bits are put in a float16's places, which gives its value but for a power of two, subnormals included.
    That needs no FP8 or FP4 instruction, and so runs on every chip.
    """
    BYTES: tl.constexpr = INPUTS * BITS // 8
    BLOCKS: tl.constexpr = (INPUTS + SCALE_BLOCK - 1) // SCALE_BLOCK
    byte = start // DEPTH * (DEPTH * BITS // 8) + tl.arange(0, DEPTH * BITS // 8)[None, :]
    codes = tl.load(matrices + line * BYTES + byte, present & (byte < BYTES), 0).to(tl.uint16)
    block = (start + tl.arange(0, DEPTH // RUN)[None, :] * RUN) // SCALE_BLOCK
    scale = tl.load(scales + line * BLOCKS + block, present & (block < BLOCKS), 0)
    if BITS == 8:
        values = ((codes & 0x7F) << 7 | (codes & 0x80) << 8).to(tl.float16, bitcast=True).to(tl.float32) * 2**8
    else:
        codes = tl.reshape(tl.join(codes, codes >> 4), [LINES, DEPTH])
        values = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 2**14
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return tl.reshape(tl.reshape(values, [LINES, DEPTH // RUN, RUN]) * scale[:, :, None], [LINES, DEPTH])


@triton.jit(do_not_specialize_on_alignment=["shares"])
def _grouped_product(
    target: tl.tensor,
    source: tl.tensor,
    stride: tl.tensor,
    order: tl.tensor,
    edges: tl.tensor,
    shares: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    scales: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    PAIRS: tl.constexpr,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    every = tl.arange(0, EXPERTS_BLOCK)
    counts = tl.load(edges + every + 1, every < EXPERTS, 0) - tl.load(edges + every, every < EXPERTS, 0)
    tiles = (counts + PAIRS - 1) // PAIRS
    passed = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(passed.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    tile = tl.program_id(0) - tl.sum(tl.where(passed, tiles, 0), 0)
    place = tl.load(edges + expert) + tile * PAIRS + tl.arange(0, PAIRS)
    present = place < tl.load(edges + expert + 1)
    pair = tl.load(order + place, present, 0)

    output = tl.program_id(1) * LINES + tl.arange(0, LINES)
    line, wanted = expert.to(tl.int64) * OUTPUTS + output, output < OUTPUTS
    source += pair[:, None] // PAIRS_PER_ROW * stride
    result = tl.full([PAIRS, LINES], 0, tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inputs = start + tl.arange(0, DEPTH)[None, :]
        rows = tl.load(source + inputs, present[:, None] & (inputs < INPUTS), 0.0)
        if scales is None:
            weights = tl.load(matrices + line[:, None] * INPUTS + inputs, wanted[:, None] & (inputs < INPUTS), 0.0)
        else:
            weights = _unpacked(
                matrices, scales, line[:, None], wanted[:, None], start, INPUTS, BITS, SCALE_BLOCK, RUN, LINES, DEPTH
            ).to(rows.dtype)
        result = tl.dot(rows, tl.trans(weights), result, input_precision="ieee")
    if biases is not None:
        result += tl.load(biases + line, wanted, 0.0)[None, :]
    if shares is not None:
        result *= tl.load(shares + pair, present, 0.0)[:, None]
    tl.store(target + pair[:, None] * OUTPUTS + output[None, :], result, present[:, None] & wanted[None, :])


def fused_moe(
    rows: torch.Tensor, routes: torch.Tensor, experts: Experts, activation: Activation, chip: Chip
) -> torch.Tensor:
    """See `Kernels.fused_moe`."""
    chosen, shares = routes.chunk(2, dim=1)
    count, pairs = len(experts.ups.matrices), chosen.numel()
    ranked, order = chosen.int().flatten().sort()
    edges = torch.searchsorted(ranked, torch.arange(count + 1, dtype=torch.int32, device=rows.device), out_int32=True)
    if not chip.multiplies(rows.dtype):
        tile, lines, depth = LEAST_SIDE, 64, 32
    else:
        tile, lines, depth = (LEAST_SIDE, 64, 128) if pairs <= LEAST_SIDE * count else (64, 128, 64)

    def product(target: torch.Tensor, source: torch.Tensor, stack: Stack, shares: torch.Tensor | None) -> torch.Tensor:
        outputs, inputs = target.shape[1], source.shape[1]
        bits, block = (stack.packing.bits, stack.packing.block[1]) if stack.packing else (0, 0)
        _grouped_product[pairs // tile + min(count, pairs), cdiv(outputs, lines)](
            *(target, source, source.stride(0), order, edges, shares, stack.matrices, stack.biases, stack.scales),
            *(pairs // len(source), count, block_for(count), outputs, inputs, bits, block, gcd(block, depth)),
            *(tile, lines, depth),
            num_warps=4 if tile == LEAST_SIDE else 8,
            num_stages=3,
        )
        return target

    inner = product(rows.new_empty(pairs, experts.ups.matrices.shape[1]), rows, experts.ups, None)
    inner = activate(inner, activation, gated=True)
    results = rows.new_zeros(pairs, rows.shape[1])  # those of other ranks' experts stay zero
    product(results, inner, experts.downs, shares.contiguous())
    return results.unflatten(0, chosen.shape).sum(1, dtype=torch.float32)
