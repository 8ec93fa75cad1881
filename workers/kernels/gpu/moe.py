"""The fused mixture-of-experts (MoE) layer: two grouped GEMMs with the activation between them.

The (row, chosen expert) pairs are sorted by expert on the device, and `matmul` multiplies each by its expert.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from workers.kernels.gpu.chip import Chip
from workers.kernels.gpu.matmul import SortedPairs, multiply_by_experts
from workers.kernels.gpu.rowwise import activate
from workers.kernels.gpu.weights import Segment, segments_of
from workers.kernels.interface import Expert
from workers.model.description import Activation


@dataclass(frozen=True)
class StackedExperts:
    """This rank's experts of one MoE layer, in the form that `fused_moe` takes."""

    gate_up: tuple[Segment, ...]  # the gates' outputs come first
    down: tuple[Segment, ...]

    @classmethod
    def of(cls, experts: Sequence[Expert], dtype: torch.dtype, device: torch.device) -> "StackedExperts":
        gates = [expert.gate for expert in experts]
        ups = [expert.up for expert in experts]
        downs = [expert.down for expert in experts]
        return cls(gate_up=segments_of([gates, ups], dtype, device), down=segments_of([downs], dtype, device))


def fused_moe(
    rows: torch.Tensor, routes: torch.Tensor, experts: StackedExperts, activation: Activation, chip: Chip
) -> torch.Tensor:
    """Return the weighted sum of each row's experts, in float32. `Kernels.moe` describes `routes`."""
    chosen, routing_weights = routes.chunk(2, dim=1)
    sorted_experts, indices = chosen.int().flatten().sort()
    expert_ids = torch.arange(experts.down[0].experts + 1, dtype=torch.int32, device=rows.device)
    pairs = SortedPairs(indices=indices, expert_starts=torch.searchsorted(sorted_experts, expert_ids, out_int32=True))

    intermediate = rows.new_empty(len(indices), sum(segment.outputs for segment in experts.gate_up))
    multiply_by_experts(intermediate, rows, experts.gate_up, pairs, chip)
    intermediate = activate(intermediate, activation, gated=True)
    results = rows.new_zeros(len(indices), rows.shape[1])  # those of other ranks' experts stay zero
    multiply_by_experts(results, intermediate, experts.down, pairs, chip, routing_weights.contiguous())
    return results.unflatten(0, chosen.shape).sum(1, dtype=torch.float32)
