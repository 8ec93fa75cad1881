"""Decides whether the installed torch can use a node's GPUs, without importing it."""

import os
import runpy
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from cluster.node.nvml import Driver, read_driver

_OLDEST_DRIVERS = {12: 525, 13: 580}
"""The first driver of each major version of CUDA. It runs every minor version of that CUDA too."""


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None  # such as 13.0


def cuda_fault() -> str | None:
    """Return why torch cannot use any GPU of this node, or None if nothing is known against it."""
    if os.environ.get("TRITON_INTERPRET") == "1":  # The GPU kernels then run on the CPU.
        return None
    driver = read_driver()
    return _mismatch(_installed_torch(), driver) if driver else None  # Without a driver, each card has its own fault.


def _installed_torch() -> TorchBuild:
    """Read `torch.version`, which is a file of constants. The package's metadata does not always name its CUDA."""
    package = find_spec("torch")
    assert package and package.origin
    constants = runpy.run_path(str(Path(package.origin).with_name("version.py")))
    return TorchBuild(version=constants["__version__"], cuda=constants["cuda"])


def _mismatch(torch: TorchBuild, driver: Driver) -> str | None:
    """Say what was found, what is needed and what to do, or return None if the two suit each other."""
    if torch.cuda is None:
        return (
            f"torch {torch.version} is built without CUDA; install a CUDA build, "
            "or set CUDA_VISIBLE_DEVICES to an empty value to serve on the CPU"
        )
    if driver.cuda is None:
        return (
            f"NVIDIA driver {driver.version} is installed, but its libcuda.so.1 cannot be loaded; "
            "in a container, NVIDIA_DRIVER_CAPABILITIES must include compute"
        )
    needed = int(torch.cuda.partition(".")[0])
    major, minor = driver.cuda
    if major >= needed:
        return None
    built = f"torch {torch.version} is built for CUDA {torch.cuda}"
    oldest = _OLDEST_DRIVERS.get(needed)
    if oldest and int(driver.version.partition(".")[0]) >= oldest:
        return (
            f"{built}, which NVIDIA driver {driver.version} supports, but a libcuda.so.1 for CUDA {major}.{minor} "
            "is loaded in place of the driver's own; take that one off the library path"
        )
    wanted = f"NVIDIA driver {oldest} or later" if oldest else f"an NVIDIA driver for CUDA {needed}"
    return (
        f"{built} and needs {wanted}, but the driver is {driver.version}, for CUDA {major}.{minor}; "
        f"upgrade the driver, or install a torch that is built for CUDA {major}"
    )
