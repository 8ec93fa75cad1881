"""The formats of quantised weights, and how to dequantise them in plain PyTorch.

FP8 is E4M3, one code in a byte. FP4 is E2M1, two in a byte, the lower one first. Each weight is its code's value times
the scale of its block. A scale that is stored as a byte e stands for 2 ** (e - 127).
"""

import torch

from workers.kernels.interface import PackedWeights

_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def scale_values(scales: torch.Tensor) -> torch.Tensor:
    """Return block scales in float32, whether they are stored as floats or as exponent bytes."""
    if scales.dtype.itemsize == 1:
        return torch.exp2(scales.view(torch.uint8).float() - 127)
    return scales.float()


def dequantise(weights: PackedWeights) -> torch.Tensor:
    """Return the weights as [outputs, inputs] in float32."""
    codes = weights.matrix
    if weights.packing.bits == 8:
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        table = torch.tensor([*_FP4, *(-value for value in _FP4)], device=codes.device)
        nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
        values = table[nibbles.int()]
    scales = scale_values(weights.scales).repeat_interleave(weights.packing.block[1], dim=1)
    return values * scales[:, : values.shape[1]]
