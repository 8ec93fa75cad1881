"""Copies between the host and a device that do not make the host wait."""

import numpy as np
import torch
from numpy.typing import ArrayLike


def upload(values: ArrayLike, device: torch.device) -> torch.Tensor:
    """Start a copy to the device."""
    return _staged(values, device).to(device, non_blocking=True)


def upload_into(target: torch.Tensor, values: ArrayLike) -> None:
    """Start a copy over a tensor on the device. The work that is already queued still sees the old values."""
    target.copy_(_staged(values, target.device), non_blocking=True)


def download(tensor: torch.Tensor) -> torch.Tensor:
    """Start a copy to the host.

    The result may be read only once the host has waited for a later `timeline.mark`.
    """
    return tensor.to("cpu", non_blocking=True)


def _staged(values: ArrayLike, device: torch.device) -> torch.Tensor:
    """Put values where `device` can fetch them: for a GPU in pinned memory, which torch keeps until it has."""
    tensor = torch.from_numpy(np.asarray(values))
    return tensor.pin_memory() if device.type == "cuda" else tensor
