"""Chooses the fastest back end that can run a model on a device."""

import logging
import os

import torch

from kvcache.dtype import DType
from kvcache.slabs import KVStorage
from workers import cpu_info
from workers.distributed.channel import PlanChannel
from workers.distributed.collectives import ProcessGroup
from workers.kernels.cpu import needs as cpu_needs
from workers.kernels.cpu.tape import MAX_ROWS
from workers.kernels.gpu import needs as gpu_needs
from workers.kernels.interface import Kernels
from workers.kernels.reference import ReferenceKernels
from workers.kernels.working_memory import most_rows
from workers.model.description import ModelError
from workers.spec import DeviceKind, EngineSpec, Seat

logger = logging.getLogger("muntin")


def device_of(seat: Seat) -> torch.device:
    """Return the torch device for a rank. In Triton's interpreter, a GPU's tensors lie in the host's memory."""
    if seat.kind is DeviceKind.GPU and os.environ.get("TRITON_INTERPRET") != "1":
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as nvidia-smi and Ray count; CUDA reads it once
        return torch.device("cuda", seat.index)
    return torch.device("cpu")


def choose_kernels(spec: EngineSpec, channel: PlanChannel, storage: KVStorage, device: torch.device) -> Kernels:
    """Return the tuned back end for this rank's device, or else the reference one. It also sets torch's threads."""
    seat = spec.seats[channel.shard.rank]
    threads = seat.threads or len(cpu_info.usable_cores())
    settle_vector_math()
    torch.set_num_threads(threads)
    if not spec.reference_kernels:
        if obstacle := _unmet_need(spec, seat, device):
            logger.warning("Using the slow reference kernels: the tuned ones need %s.", obstacle)
        elif seat.kind is DeviceKind.GPU:
            from workers.kernels.gpu.serving import ServingKernels

            return ServingKernels(storage, ProcessGroup(channel, device), spec)
        else:
            from workers.kernels.cpu.backend import CpuKernels  # compiles for x86 only

            torch.set_num_threads(1)  # torch's idle threads would spin on the kernels' cores
            # Without a KV cache, a step cannot be run in parts.
            whole_step = most_rows(spec.model, spec.geometry.max_running_requests, spec.geometry.requested_prefill)
            return CpuKernels(storage, channel, spec.dtype, threads, whole_step if spec.model.pooler else MAX_ROWS)
    if seat.kind is DeviceKind.GPU and spec.geometry.host_bytes:
        key = "moe_cache_size" if spec.geometry.offloads_experts else "hisparse_config"
        raise ModelError(f"on a GPU, {key} needs the Triton kernels, and this model runs on the reference ones")
    return ReferenceKernels(storage, ProcessGroup(channel, device), getattr(torch, spec.dtype), device)


def settle_vector_math() -> None:
    """Call each of MKL's vector functions once from a single thread, before any real use.

    MKL chooses each function's code at its first call. If two threads make that call, one may get a rough version.
    A RoPE cos/sin table would then be wrong by 1e-4 for as long as the rank lives (pytorch/pytorch#188792).
    """
    for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh):
        function(torch.ones(1))


def _unmet_need(spec: EngineSpec, seat: Seat, device: torch.device) -> str | None:
    if seat.kind is DeviceKind.CPU:
        return cpu_needs.unmet_need(spec)
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    return gpu_needs.unmet_need(spec.model, spec.dtype, capability)


def warm_up(dtype: DType) -> None:
    """Compile the tuned CPU kernels, or read them from disk, ahead of need."""
    if cpu_info.has_tuned_kernels() and dtype is not DType.FLOAT16:
        from workers.kernels.cpu.backend import warm_up as warm_up_cpu_kernels

        warm_up_cpu_kernels(dtype)
