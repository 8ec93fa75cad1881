"""Chooses the assembler, ptxas, with which Triton builds kernels for Hopper GPUs."""

import os

import torch
from triton import knobs

from workers.kernels.gpu.chip import Chip


def prefer_newer_ptxas(chip: Chip) -> None:
    """Use on Hopper the newer of Triton's two assemblers, as Triton 3.9 does. Call this before anything is compiled.

    CUDA 12's ptxas can miscompile a matrix product whose left operand is in registers, as in attention
    (triton-lang/triton#11781). The operator's own choice stands, and so does the old one if torch is built for an
    older CUDA, since the driver might not load the newer one's code.
    """
    if chip.capability[0] == 9 and torch.version.cuda:
        newer = knobs.nvidia.ptxas_blackwell
        if _major(newer.version) <= _major(torch.version.cuda):
            os.environ.setdefault("TRITON_PTXAS_PATH", newer.path)


def _major(version: str) -> int:
    return int(version.partition(".")[0])
