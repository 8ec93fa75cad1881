"""Random `PackedWeights` in any format, for the tests and the timings of kernels."""

from dataclasses import is_dataclass

import torch

from workers.kernels.packing import PackedWeights, pack_codes
from workers.model.quantisation import Levels, ScaleType

_TYPICAL_LEVELS = {Levels.NONLINEAR: 70, Levels.FP4: 3, Levels.FP8: 100}
_TYPICAL_GROUP_TERM = 32


def random_packed(packing, outputs, inputs, generator=None, bias=False):
    """Return weights on the CPU that keep the size of their inputs. Every finite code may occur."""

    def integers(low, high, columns, dtype=torch.uint8):
        return torch.randint(low, high, (outputs, columns), generator=generator, dtype=dtype)

    def floats(size):
        values = size * (0.5 + torch.rand(outputs, blocks, generator=generator))
        if packing.scale_type is ScaleType.POWER:
            return (values.log2().round() + 127).byte()
        signs = 2 * integers(0, 2, blocks, torch.int8) - 1
        return (signs * values).to(getattr(torch, packing.scale_type.value))

    def group_terms():
        return integers(-_TYPICAL_GROUP_TERM, 2 * _TYPICAL_GROUP_TERM, inputs // packing.group, torch.int8)

    blocks = packing.blocks(inputs)
    codes = integers(0, 2**packing.bits, inputs)
    if packing.levels is Levels.FP8:
        codes[codes & 127 == 127] = 0  # NaN
    size = inputs**-0.5 / (_TYPICAL_GROUP_TERM if packing.group else 1)
    return PackedWeights(
        packing=packing,
        codes=pack_codes(codes, packing.bits),
        scales=floats(size / _TYPICAL_LEVELS.get(packing.levels, 2**packing.bits / 3)),
        zero_points=integers(0, 2**packing.bits, blocks) if packing.has_zero_points else None,
        offsets=floats(size) if packing.has_offsets else None,
        group_scales=group_terms() if packing.group else None,
        group_offsets=group_terms() if packing.group and packing.has_offsets else None,
        bias=0.3 * torch.randn(outputs, generator=generator) if bias else None,
        input_order=torch.randperm(inputs, generator=generator).int() if packing.is_reordered else None,
    )


def bytes_in(held):
    """Return the memory that the tensors of a back end's matrix keep alive."""
    if isinstance(held, torch.Tensor):
        return held.untyped_storage().nbytes()
    if is_dataclass(held):
        return bytes_in(list(vars(held).values()))
    return sum(map(bytes_in, held)) if isinstance(held, list | tuple) else 0
