"""Finds a node's devices: its GPUs, or slices of its cores and memory."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import psutil

from cluster.node.cuda_support import cuda_fault
from cluster.node.nvml import read_gpu
from cluster.state import Device, offloadable
from kvcache.dtype import DType
from workers import cpu_info
from workers.spec import DeviceKind, Seat

_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_MEMORY_STATS = {
    "/sys/fs/cgroup/memory.stat": ("anon", "shmem"),
    "/sys/fs/cgroup/memory/memory.stat": ("total_rss", "total_shmem"),
}
"""Where each version of cgroups says what a container holds that cannot be dropped."""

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
    """List this node's devices, given its `resources` in Ray. A node to which Ray gives no CPU has no CPU device."""
    gpus = int(resources.get("GPU", 0))
    cpus = resources.get("CPU", 0)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = tuple(visible.split(",") if visible else map(str, range(gpus)))[:gpus]
    measured = [read_gpu(index, card) for index, card in enumerate(cards)]
    if measured and (fault := cuda_fault()):
        measured = [replace(gpu, fault=fault) for gpu in measured]
    count = (settings.cpu_devices or (0 if gpus else 1)) if cpus else 0
    on_this_host = partial(replace, host_memory=offloadable(_rounded_down(node_memory())), host_sharers=gpus + count)
    seats = {on_this_host(gpu): Seat(DeviceKind.GPU, gpu.index) for gpu in _levelled(measured)}

    # In this order, a device's slice keeps to one NUMA node where it can, and has both hyper-threads of each core.
    cores = tuple(sorted(cpu_info.usable_cores(), key=cpu_info.place_of))
    share = max(1, min(len(cores), math.ceil(cpus)) // (count or 1))
    # Under a CPU quota the cores are shared with other containers, and no fixed ones are ours.
    owned = cpus >= len(cores) >= count
    dtype = DType.BFLOAT16 if cpu_info.has_tuned_kernels() else DType.FLOAT32
    widens = "avx512bf16" not in cpu_info.cpu_features()
    for index in range(count):
        memory = settings.cpu_device_memory or node_memory() // count
        device = Device(kind=DeviceKind.CPU, index=index, memory=memory, fastest_dtype=dtype, widens_bfloat16=widens)
        first = index * len(cores) // count  # Left-over cores are spread out, so they push no slice off its node.
        own_cores = cores[first : first + share] if owned else ()
        seats[on_this_host(device)] = Seat(kind=DeviceKind.CPU, index=index, threads=share, cores=own_cores)
    _warn_of_devices_across_numa_nodes(seats, cores)
    claim = cpus / (count or 1)
    # Ray takes whole numbers of CPUs, or a fraction of one in steps of 0.0001.
    cpus_per_device = math.floor(claim) or max(1, math.floor(claim * 10_000)) / 10_000
    return Hardware(devices=tuple(seats), seats=seats, cards=cards, cpus_per_device=cpus_per_device)


def node_memory() -> int:
    limits = (Path(file).read_text().strip() for file in _MEMORY_LIMITS if Path(file).exists())
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def free_memory(memory: int) -> int:
    """Return what programs could still take of a node with that much `memory`, within any container's limit."""
    free = psutil.virtual_memory().available
    for file, names in _MEMORY_STATS.items():
        if Path(file).exists():
            stats = dict(line.split() for line in Path(file).read_text().splitlines())
            free = min(free, memory - sum(int(stats.get(name, 0)) for name in names))
    return free


def _rounded_down(memory: int) -> int:
    """Drop under 1% of a size, so that like nodes, whose memory differs by a few pages, share their memory plans."""
    grain = 1 << max(0, memory.bit_length() - 8)
    return memory // grain * grain


def _warn_of_devices_across_numa_nodes(seats: Mapping[Device, Seat], cores: Sequence[int]) -> None:
    node_of = {core: cpu_info.place_of(core).numa_node for core in cores}
    if spanning := [device.name for device, seat in seats.items() if len({node_of[core] for core in seat.cores}) > 1]:
        logging.getLogger("muntin").warning(
            "The cores of %s lie on several NUMA nodes, so some will read their weights from distant memory. Set "
            "cpu_devices to %d or a multiple of it, and give a large model a tensor_parallel_size to match.",
            " and ".join(spanning),
            len(set(node_of.values())),
        )


def _levelled(gpus: Sequence[Device]) -> list[Device]:
    """Give like cards with nearly the same free memory the least among them, since a block needs identical devices."""
    levelled: list[Device] = []
    for gpu in sorted(gpus, key=lambda gpu: gpu.memory):
        near = (other for other in levelled if other.product == gpu.product and other.memory >= _NEARLY * gpu.memory)
        levelled.append(replace(gpu, memory=next(near, gpu).memory))
    return sorted(levelled, key=lambda gpu: gpu.index)
