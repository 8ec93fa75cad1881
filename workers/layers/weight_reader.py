"""Chooses the reader for a checkpoint's files. A reader gives the slices of the tensors that one rank needs."""

from pathlib import Path
from typing import Protocol

import torch

from workers.kernels.interface import NormWeights
from workers.kernels.packing import AnyWeights
from workers.layers.gguf_reader import GGUFWeightReader
from workers.layers.safetensors_reader import SafetensorsReader
from workers.model.description import ModelDescription
from workers.model.folder import gguf_file
from workers.model.tensors import ExpertMatrices, Linear, Norm, Table


class WeightReader(Protocol):
    """Reads one kind of checkpoint. What it returns may be a view of a file, for a back end to copy."""

    def table(self, table: Table) -> torch.Tensor:
        """Read a small tensor in float32."""

    def norm(self, norm: Norm) -> NormWeights:
        """Read a norm, with its `weight_offset` and `scale` folded into the weight."""

    def linear(self, linear: Linear) -> AnyWeights:
        """Read the wanted rows and columns of a matrix. It is packed if it has a `held_packing`."""

    def expert(self, matrices: ExpertMatrices, expert: int) -> AnyWeights:
        """Read the wanted rows of one expert's matrix. It is packed if it has a `held_packing`."""


def open_reader(folder: Path, model: ModelDescription) -> WeightReader:
    file = gguf_file(folder)
    return GGUFWeightReader(file, model) if file else SafetensorsReader(folder, model)
