"""Reading parts of tensors from safetensors files. What is read may be a view of a file, for a back end to copy."""

from functools import lru_cache, partial
from pathlib import Path

import torch
from safetensors import safe_open

from workers.kernels.interface import NormWeights, PackedWeights, Weights
from workers.kernels.packing import scale_values
from workers.model.description import ModelDescription
from workers.model.folder import locate_tensors
from workers.model.tensors import FP4, ExpertMatrices, Linear, Norm, Table, scales_of

_ALL = slice(None)


class WeightReader:
    def __init__(self, folder: Path, model: ModelDescription) -> None:
        self._tensors, self._fp8 = locate_tensors(folder, model), model.fp8
        self._open = lru_cache(maxsize=2)(partial(safe_open, framework="pt"))

    def table(self, table: Table) -> torch.Tensor:
        return self._read(table.name, _ALL).float()

    def norm(self, norm: Norm) -> NormWeights:
        weight = self._read(f"{norm.name}.{norm.weight}", _ALL).float() if norm.name else torch.ones(norm.width)
        bias = self._read(f"{norm.name}.bias", _ALL).float() if norm.centred else None
        return NormWeights((weight + norm.weight_offset) * norm.scale, bias, norm.epsilon)

    def linear(self, linear: Linear) -> Weights:
        name, rows, columns = f"{linear.name}.weight", _slice(linear.rows), _slice(linear.columns)
        matrix = self._read(name, columns, rows).T if linear.transposed else self._read(name, rows, columns)
        if scales_of(name) in self._tensors:
            scales = scale_values(self._read(scales_of(name)))
            if self._fp8 and scales.numel() > 1:
                high, wide = self._fp8.block
                scales = scales[_blocks(linear.rows, high)][:, _blocks(linear.columns, wide)]
            matrix = matrix.float().mul_(scales if scales.numel() > 1 else scales.flatten())
        return Weights(matrix, self._read(f"{linear.name}.bias", rows).float() if linear.bias else None)

    def expert(self, matrices: ExpertMatrices, expert: int) -> Weights | PackedWeights:
        def read(name: str) -> torch.Tensor:
            return self._read(name, slice(expert, expert + 1))[0] if matrices.stacked else self._read(name)

        rows, (stored, stored_scales, stored_bias) = _slice(matrices.rows), matrices.of(expert)
        matrix, bias = read(stored.name), read(stored_bias.name)[rows].float() if stored_bias else None
        if not (matrices.packing and stored_scales):
            return Weights((matrix.T if matrices.transposed else matrix)[rows], bias)
        scales = read(stored_scales.name)
        scales = scales.view(torch.uint8) if matrices.packing == FP4 else scale_values(scales)
        own_scales = scales[_blocks(matrices.rows, matrices.packing.block[0])]
        return PackedWeights(matrix.view(torch.uint8).flatten(1)[rows], bias, own_scales, matrices.packing)

    def _read(self, name: str, *index: slice) -> torch.Tensor:
        stored = self._tensors[name]
        file = self._open(stored.file)
        part: torch.Tensor = file.get_slice(stored.name)[index] if index else file.get_tensor(stored.name)
        return part


def _slice(part: range) -> slice:
    return slice(part.start, part.stop, part.step)


def _blocks(part: range, size: int) -> torch.Tensor:
    """The block of each of `part`."""
    return torch.arange(part.start, part.stop, part.step) // size
