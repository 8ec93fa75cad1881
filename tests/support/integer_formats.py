"""Writes a matrix in the integer formats of AWQ, GPTQ and compressed-tensors. It shares no code with the reader."""

from typing import NamedTuple

import torch


class Rounded(NamedTuple):
    """A matrix rounded to integers, in groups of inputs."""

    bits: int
    codes: torch.Tensor  # [outputs, inputs], from 0
    zero_points: torch.Tensor  # [outputs, groups]
    scales: torch.Tensor  # [outputs, groups]
    group_of: torch.Tensor  # [inputs]

    @property
    def values(self):
        return (self.codes - self.zero_points[:, self.group_of]) * self.scales.float()[:, self.group_of]


def rounded(weight, bits=4, group=64, symmetric=False, reordered=False, scale_dtype=torch.float16):
    """Round a matrix with random scales and zero points, of which some are the least and the largest possible."""
    outputs, inputs = weight.shape
    group_of = torch.arange(inputs) // (inputs if group == -1 else group)
    grid = (outputs, int(group_of[-1]) + 1)
    if reordered:
        group_of = group_of[torch.randperm(inputs)]
    levels = 2**bits
    scales = ((4 + 2 * torch.rand(grid)) * weight.std() / levels).to(scale_dtype)
    zero_points = torch.full(grid, levels // 2) if symmetric else torch.randint(levels, grid)
    codes = (weight / scales.float()[:, group_of]).round().long() + zero_points[:, group_of]
    return Rounded(bits, codes.clamp(0, levels - 1), zero_points, scales, group_of)


def words(codes, bits, order=None):
    """Pack each row into int32 from the lowest bits up. `order` names the code that each place of a word takes."""
    per_word = 32 // bits
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % per_word))
    packed = sum(codes[:, code::per_word] * 2 ** (bits * place) for place, code in enumerate(order or range(per_word)))
    return packed.int().contiguous()


def as_awq(matrix):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": words(matrix.codes.T, matrix.bits, order),
        "qzeros": words(matrix.zero_points.T, matrix.bits, order),
        "scales": matrix.scales.T.contiguous(),
    }


def as_gptq(matrix, version=1):
    return {
        "qweight": words(matrix.codes, matrix.bits).T.contiguous(),
        "qzeros": words(matrix.zero_points.T - (version == 1) * 1, matrix.bits),
        "scales": matrix.scales.T.contiguous(),
        "g_idx": matrix.group_of.int(),
    }


def as_pack_quantized(matrix):
    tensors = {
        "weight_packed": words(matrix.codes, matrix.bits),
        "weight_scale": matrix.scales,
        "weight_shape": torch.tensor(matrix.codes.shape),
    }
    if (matrix.zero_points != 2 ** (matrix.bits - 1)).any():
        tensors["weight_zero_point"] = words(matrix.zero_points.T, matrix.bits).T.contiguous()
    if (matrix.group_of.diff() < 0).any():
        tensors["weight_g_idx"] = matrix.group_of.int()
    return tensors
