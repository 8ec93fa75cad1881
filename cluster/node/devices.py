"""Finding a node's devices."""

import math
import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from cluster.state import Device
from kvcache.dtype import DType
from workers import cpu_info
from workers.spec import DeviceKind, Seat

_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_NEARLY = 0.85


@dataclass(frozen=True)
class DeviceSettings:
    cpu_devices: int | None = None
    cpu_device_memory: int | None = None


@dataclass(frozen=True)
class Hardware:
    devices: tuple[Device, ...]
    seats: Mapping[Device, Seat]
    cards: tuple[str, ...]  # Ray's ids of the GPUs, by index
    cpus_per_device: float  # of Ray's logical CPUs


def discover(resources: Mapping[str, float], settings: DeviceSettings) -> Hardware:
    """`resources` are the node's, as Ray lists them. A node to which Ray gives no CPU has no CPU device."""
    gpus, cpus = int(resources.get("GPU", 0)), resources.get("CPU", 0)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = tuple(visible.split(",") if visible else map(str, range(gpus)))[:gpus]
    measured = [_gpu(index, card) for index, card in enumerate(cards)]
    seats = {gpu: Seat(DeviceKind.GPU, gpu.index) for gpu in _levelled(measured)}

    count = (settings.cpu_devices or (0 if gpus else 1)) if cpus else 0
    cores = cpu_info.usable_cores()
    share = max(1, min(len(cores), math.ceil(cpus)) // (count or 1))
    # Under a CPU quota the cores are shared with other containers, and no fixed ones are ours.
    owned = cpus >= len(cores) >= count
    dtype = DType.BFLOAT16 if cpu_info.has_tuned_kernels() else DType.FLOAT32
    for index in range(count):
        device = Device(DeviceKind.CPU, index, settings.cpu_device_memory or node_memory() // count, dtype)
        seats[device] = Seat(DeviceKind.CPU, index, share, cores[index * share : (index + 1) * share] if owned else ())
    claim = cpus / (count or 1)
    return Hardware(tuple(seats), seats, cards, math.floor(claim) or max(1, math.floor(claim * 10_000)) / 10_000)


def count_gpus() -> int:
    """As Ray would count them."""
    try:
        cards = len(
            subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=True, timeout=30).stdout.splitlines()
        )
    except (OSError, subprocess.SubprocessError):
        return 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return cards if visible is None else min(cards, len(list(filter(None, visible.split(",")))))


def node_memory() -> int:
    limits = (Path(file).read_text().strip() for file in _MEMORY_LIMITS if Path(file).exists())
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def _levelled(gpus: Sequence[Device]) -> list[Device]:
    """A block needs identical devices, so cards of one product with nearly the same free memory all get the least."""
    levelled: list[Device] = []
    for gpu in sorted(gpus, key=lambda gpu: gpu.memory):
        near = (other for other in levelled if other.product == gpu.product and other.memory >= _NEARLY * gpu.memory)
        levelled.append(replace(gpu, memory=next(near, gpu).memory))
    return sorted(levelled, key=lambda gpu: gpu.index)


def _gpu(index: int, card: str) -> Device:
    """Its memory is what is free now. A card that the driver does not know has none, so nothing is placed on it."""
    query = ["nvidia-smi", f"--id={card}", "--query-gpu=name,memory.free,compute_cap", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout
        product, mebibytes, capability = (part.strip() for part in answer.rsplit(",", 2))
        dtype = DType.BFLOAT16 if float(capability) >= 8 else DType.FLOAT16
        return Device(DeviceKind.GPU, index, int(mebibytes) << 20, dtype, product)
    except (OSError, ValueError, subprocess.SubprocessError):
        return Device(DeviceKind.GPU, index, 0, DType.FLOAT16, "unknown to nvidia-smi")
