"""The fused mixture-of-experts (MoE) layer: two grouped GEMMs with the activation between them.

The (row, chosen expert) pairs are sorted by expert on the device, and `matmul` multiplies each by its expert. It finds
an expert through a table of addresses, and so does not know whether that lies in a slot.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from workers.kernels.expert_records import ExpertRecords, RecordField
from workers.kernels.gpu.chip import Chip
from workers.kernels.gpu.matmul import SortedPairs, multiply_by_experts
from workers.kernels.gpu.rowwise import activate
from workers.kernels.gpu.weights import Segment, segments_of
from workers.kernels.interface import Expert
from workers.kernels.packing import PackedWeights
from workers.model.description import Activation

_RECORD_ALIGNMENT = 128


@dataclass(frozen=True)
class _SegmentedExpert:
    gate_up: tuple[Segment, ...]  # the gate's outputs come first
    down: tuple[Segment, ...]


@dataclass(frozen=True)
class LocatedExperts:
    """One layer's experts as `fused_moe` takes them."""

    form: _SegmentedExpert  # each tensor stands for a field of any record, and holds only where that begins
    addresses: torch.Tensor  # [experts]: of each record

    @classmethod
    def of(cls, layer: ExpertRecords, addresses: torch.Tensor) -> "LocatedExperts":
        def stand_in(field: RecordField) -> torch.Tensor:
            start = addresses.new_full((1,), field.start)
            return start.view(field.dtype)[:1].expand(field.shape)

        return cls(layer.with_fields(stand_in), addresses)


def pack_experts(experts: Iterable[Expert], count: int, dtype: torch.dtype, device: torch.device) -> ExpertRecords:
    def pack(expert: Expert) -> _SegmentedExpert:
        if isinstance(expert.gate, PackedWeights) and expert.gate.input_order is not None:
            # Only some experts' two orders may be equal, and all experts must have one form.
            gate_up = segments_of([expert.gate], dtype, device) + segments_of([expert.up], dtype, device)
        else:
            gate_up = segments_of([expert.gate, expert.up], dtype, device)
        return _SegmentedExpert(gate_up=gate_up, down=segments_of([expert.down], dtype, device))

    return ExpertRecords.of(map(pack, experts), count, device, alignment=_RECORD_ALIGNMENT)


def record_addresses(layer: ExpertRecords) -> torch.Tensor:
    """Return the addresses of records that lie on the device."""
    return torch.arange(len(layer), device=layer.records.device) * layer.record_bytes + layer.records.data_ptr()


def fused_moe(
    rows: torch.Tensor,
    routes: torch.Tensor,
    experts: LocatedExperts,
    activation: Activation,
    chip: Chip,
    fetch: Callable[[torch.Tensor], None] | None,
) -> torch.Tensor:
    """Return the weighted sum of each row's experts, in float32. `Kernels.moe` describes `routes`.

    `fetch` is given where each expert's pairs begin, before any expert is read.
    """
    chosen, routing_weights = routes.chunk(2, dim=1)
    sorted_experts, indices = chosen.int().flatten().sort()
    expert_ids = torch.arange(len(experts.addresses) + 1, dtype=torch.int32, device=rows.device)
    expert_starts = torch.searchsorted(sorted_experts, expert_ids, out_int32=True)
    pairs = SortedPairs(indices=indices, expert_starts=expert_starts, records=experts.addresses)
    if fetch:
        fetch(expert_starts)

    intermediate = rows.new_empty(len(indices), sum(segment.outputs for segment in experts.form.gate_up))
    multiply_by_experts(intermediate, rows, experts.form.gate_up, pairs, chip)
    intermediate = activate(intermediate, activation, gated=True)
    results = rows.new_zeros(len(indices), rows.shape[1])  # those of other ranks' experts stay zero
    multiply_by_experts(results, intermediate, experts.form.down, pairs, chip, routing_weights.contiguous())
    return results.unflatten(0, chosen.shape).sum(1, dtype=torch.float32)
