"""Counts of hits, misses and fetched bytes, which kernels add to and the host reads without waiting."""

import torch
import triton
import triton.language as tl

from workers.status import SlotTraffic


@triton.jit
def count_traffic(counters: tl.tensor, hits: tl.tensor, misses: tl.tensor, fetched_bytes: tl.tensor) -> None:
    tl.atomic_add(counters, hits.to(tl.int64))
    tl.atomic_add(counters + 1, misses.to(tl.int64))
    tl.atomic_add(counters + 2, fetched_bytes.to(tl.int64))


class SlotCounters:
    def __init__(self, device: torch.device) -> None:
        self.on_device = torch.zeros(3, dtype=torch.int64, device=device)
        self._on_host = torch.zeros(3, dtype=torch.int64, pin_memory=device.type == "cuda")

    @property
    def traffic(self) -> SlotTraffic:
        """The counts as of the last `publish` that the device has reached."""
        hits, misses, fetched_bytes = self._on_host.tolist()
        return SlotTraffic(hits=hits, misses=misses, fetched_bytes=fetched_bytes)

    def publish(self) -> None:
        self._on_host.copy_(self.on_device, non_blocking=True)

    def clear(self) -> None:
        self.on_device.zero_()
        self.publish()
