"""Weights as the Triton kernels hold them. Quantised ones stay packed, in as many bytes as the ledger counts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from workers.kernels.packing import TERMS, AnyWeights, Weights
from workers.model.quantisation import UNIT, QuantFormat

_LOW_BYTES = UNIT // 2
"""The bytes of a unit that hold the low 4 bits of its codes."""


@dataclass(frozen=True)
class Segment:
    """The neighbouring outputs of a matrix that share a format, which one launch multiplies.

    The terms are those of `PackedWeights`, except that a code's bits above the fourth lie apart, so that both parts are
    aligned for wide loads.
    """

    packing: QuantFormat | None
    inputs: int
    codes: torch.Tensor  # [outputs, bytes] of uint8; without `packing`, the weights in the model's dtype
    bias: torch.Tensor | None  # [outputs]
    high_bits: torch.Tensor | None = None  # as `codes`, for codes of 5 or 6 bits
    scales: torch.Tensor | None = None
    zero_points: torch.Tensor | None = None
    offsets: torch.Tensor | None = None
    group_scales: torch.Tensor | None = None
    group_offsets: torch.Tensor | None = None
    input_order: torch.Tensor | None = None  # [inputs] of int32

    @property
    def outputs(self) -> int:
        return len(self.codes)


def segments_of(parts: Sequence[AnyWeights], dtype: torch.dtype, device: torch.device) -> tuple[Segment, ...]:
    """Copy a matrix to `device`, in as few segments as its parts allow."""
    runs = [[parts[0]]]
    for part in parts[1:]:
        if _can_join(runs[-1][-1], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return tuple(_segment(run, dtype, device) for run in runs)


def _can_join(first: AnyWeights, second: AnyWeights) -> bool:
    if (first.bias is None) != (second.bias is None):
        return False
    if isinstance(first, Weights) or isinstance(second, Weights):
        return type(first) is type(second)
    if first.input_order is None or second.input_order is None:
        return first.packing == second.packing
    return first.packing == second.packing and torch.equal(first.input_order, second.input_order)


def _segment(parts: list[AnyWeights], dtype: torch.dtype, device: torch.device) -> Segment:
    example = parts[0]
    sizes = [part.outputs for part in parts]

    def stacked(
        field: str, dtype: torch.dtype | None = None, select: Callable[[torch.Tensor], torch.Tensor] = lambda term: term
    ) -> torch.Tensor:
        first = select(getattr(example, field))
        whole = torch.empty(sum(sizes), *first.shape[1:], dtype=dtype or first.dtype, device=device)
        for place, part in zip(whole.split(sizes), parts, strict=True):  # one by one, so that no device holds two
            place.copy_(select(getattr(part, field)))
        return whole

    bias = None if example.bias is None else stacked("bias", torch.float32)
    if isinstance(example, Weights):
        return Segment(packing=None, inputs=example.matrix.shape[1], codes=stacked("matrix", dtype), bias=bias)

    terms = {name: stacked(name) for name in TERMS if name != "codes" and getattr(example, name) is not None}
    if example.packing.bits in (4, 8):
        terms["codes"] = stacked("codes").flatten(1)
    else:
        terms["codes"] = stacked("codes", select=lambda codes: codes[..., :_LOW_BYTES]).flatten(1)
        terms["high_bits"] = stacked("codes", select=lambda codes: codes[..., _LOW_BYTES:]).flatten(1)
    if example.input_order is not None:
        terms["input_order"] = example.input_order.to(device, copy=True)
    return Segment(packing=example.packing, inputs=example.inputs, bias=bias, **terms)
