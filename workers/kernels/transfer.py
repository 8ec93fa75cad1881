"""Copies between the host and a device that do not make the host wait. On a CPU they copy nothing."""

import numpy as np
import torch
from numpy.typing import ArrayLike


def upload(values: ArrayLike, device: torch.device) -> torch.Tensor:
    """Start a copy to the device. It goes through pinned memory, which torch keeps until the device has read it."""
    tensor = torch.from_numpy(np.asarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(tensor: torch.Tensor) -> torch.Tensor:
    """Start a copy to the host.

    The result may be read only once the host has waited for something later, such as the step's tokens.
    """
    return tensor.to("cpu", non_blocking=True)
