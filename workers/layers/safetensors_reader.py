"""Reads the slices of a checkpoint's tensors that one rank needs."""

from functools import lru_cache, partial
from pathlib import Path

import torch
from safetensors import safe_open

from workers.kernels.interface import NormWeights
from workers.kernels.packing import PackedWeights, Weights, scale_values
from workers.model.description import ModelDescription
from workers.model.folder import locate_tensors
from workers.model.quantisation import MXFP4
from workers.model.tensors import ExpertMatrices, Linear, Norm, Table, scales_of

_ALL = slice(None)


class SafetensorsReader:
    """Reads weights from safetensors files. What it returns may be a view of a file, for a back end to copy."""

    def __init__(self, folder: Path, model: ModelDescription) -> None:
        self._tensors = locate_tensors(folder, model)
        self._fp8 = model.fp8_block
        self._open = lru_cache(maxsize=2)(partial(safe_open, framework="pt"))

    def table(self, table: Table) -> torch.Tensor:
        return self._read(table.name, _ALL).float()

    def norm(self, norm: Norm) -> NormWeights:
        """Read a norm, with its `weight_offset` and `scale` folded into the weight."""
        weight = self._read(f"{norm.name}.{norm.weight}", _ALL).float() if norm.name else torch.ones(norm.width)
        bias = self._read(f"{norm.name}.bias", _ALL).float() if norm.centred else None
        return NormWeights(weight=(weight + norm.weight_offset) * norm.scale, bias=bias, epsilon=norm.epsilon)

    def linear(self, linear: Linear) -> Weights:
        """Read the wanted rows and columns of a matrix, as [outputs, inputs]. One in FP8 is dequantised."""
        name = f"{linear.name}.weight"
        rows = _slice(linear.rows)
        columns = _slice(linear.columns)
        matrix = self._read(name, columns, rows).T if linear.transposed else self._read(name, rows, columns)
        if scales_of(name) in self._tensors:
            matrix = self._dequantise(matrix, linear, scales_name=scales_of(name))
        bias = self._read(f"{linear.name}.bias", rows).float() if linear.bias else None
        return Weights(matrix=matrix, bias=bias)

    def expert(self, matrices: ExpertMatrices, expert: int) -> Weights | PackedWeights:
        """Read one expert's matrix. A quantised one stays packed, and each of its rows gets its own scales."""

        def read(name: str) -> torch.Tensor:
            return self._read(name, slice(expert, expert + 1))[0] if matrices.stacked else self._read(name)

        rows = _slice(matrices.rows)
        stored = matrices.tensors_of(expert)
        matrix = read(stored.matrix.name)
        bias = read(stored.bias.name)[rows].float() if stored.bias else None
        if not (matrices.packing and stored.scales):
            if matrices.transposed:
                matrix = matrix.T
            return Weights(matrix=matrix[rows], bias=bias)

        scales = read(stored.scales.name)
        scales = scales.view(torch.uint8) if matrices.packing == MXFP4 else scale_values(scales)
        return PackedWeights(
            matrix=matrix.view(torch.uint8).flatten(1)[rows],
            bias=bias,
            scales=scales[_block_indices(matrices.rows, matrices.packing.block[0])],
            packing=matrices.packing,
        )

    def _dequantise(self, matrix: torch.Tensor, linear: Linear, scales_name: str) -> torch.Tensor:
        """Multiply a slice of an FP8 matrix by its scales: one for each block, or one for the whole tensor."""
        scales = scale_values(self._read(scales_name))
        if self._fp8 and scales.numel() > 1:
            block_rows, block_columns = self._fp8
            scales = scales[_block_indices(linear.rows, block_rows)][:, _block_indices(linear.columns, block_columns)]
        return matrix.float().mul_(scales if scales.numel() > 1 else scales.flatten())

    def _read(self, name: str, *index: slice) -> torch.Tensor:
        stored = self._tensors[name]
        file = self._open(stored.file)
        part: torch.Tensor = file.get_slice(stored.name)[index] if index else file.get_tensor(stored.name)
        return part


def _slice(part: range) -> slice:
    return slice(part.start, part.stop, part.step)


def _block_indices(part: range, block_size: int) -> torch.Tensor:
    """Return the index of the quantisation block that each row or column in `part` lies in."""
    return torch.arange(part.start, part.stop, part.step) // block_size
