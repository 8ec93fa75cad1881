"""Reads a node's NVIDIA driver and GPUs through NVML. That starts no CUDA context, so it takes none of their memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pynvml

from cluster.state import Device
from kvcache.dtype import DType
from workers.spec import DeviceKind

_MIB = 1 << 20


@dataclass(frozen=True)
class Driver:
    """NVIDIA's driver, as a process on this node finds it."""

    version: str  # of the kernel module, such as 580.65.06
    cuda: tuple[int, int] | None  # the newest CUDA that libcuda.so.1 supports, or None if that library is missing


def count_gpus() -> int:
    """Count this machine's GPUs as Ray would. Without a working driver it has none."""
    try:
        with _session():
            cards: int = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return cards if visible is None else min(cards, len(list(filter(None, visible.split(",")))))


def read_driver() -> Driver | None:
    """Return the driver's versions, or None if there is no working driver."""
    try:
        with _session():
            return Driver(version=pynvml.nvmlSystemGetDriverVersion(), cuda=_supported_cuda())
    except pynvml.NVMLError:
        return None


def read_gpu(index: int, card: str) -> Device:
    """Describe a card by the memory that is free now. `card` is its index or its UUID, as in CUDA_VISIBLE_DEVICES.

    A card that the driver cannot describe gets no memory and a fault, and so stays unused.
    """
    try:
        with _session():
            if card.strip().isdecimal():
                handle = pynvml.nvmlDeviceGetHandleByIndex(int(card))
            else:
                handle = pynvml.nvmlDeviceGetHandleByUUID(card)
            major, _ = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
            return Device(
                kind=DeviceKind.GPU,
                index=index,
                memory=pynvml.nvmlDeviceGetMemoryInfo(handle).free // _MIB * _MIB,
                fastest_dtype=DType.BFLOAT16 if major >= 8 else DType.FLOAT16,
                product=pynvml.nvmlDeviceGetName(handle),
            )
    except pynvml.NVMLError as error:
        fault = f"NVIDIA's driver cannot describe GPU {card}: {error}"
        return Device(kind=DeviceKind.GPU, index=index, memory=0, fastest_dtype=DType.FLOAT16, fault=fault)


def _supported_cuda() -> tuple[int, int] | None:
    """Ask the libcuda.so.1 that this process would load, so that a forward-compatibility package counts."""
    try:
        version: int = pynvml.nvmlSystemGetCudaDriverVersion_v2()
    except pynvml.NVMLError_LibraryNotFound:
        return None
    return version // 1000, version % 1000 // 10


@contextmanager
def _session() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()
