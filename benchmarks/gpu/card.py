"""The card's measured limits, and how work on it is timed.

In Triton's interpreter, everything runs at small sizes, only to show that the code runs.
"""

import time
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile
from triton.testing import do_bench_cudagraph

from tests.gpu import rig
from workers.kernels.gpu.assembler import prefer_newer_ptxas
from workers.kernels.gpu.chip import Chip
from workers.kernels.selection import device_of
from workers.spec import DeviceKind, Seat

DEVICE = device_of(Seat(DeviceKind.GPU))
IS_REAL = DEVICE.type == "cuda"


def size(real: int, interpreted: int) -> int:
    return real if IS_REAL else interpreted


def dtypes() -> list[str]:
    """Return the dtypes to check, with the fastest last. The interpreter gets bfloat16 wrong."""
    return [each for each in rig.dtypes() if IS_REAL or each != "bfloat16"]


class Trace(NamedTuple):
    """What the card did while some work ran."""

    idle_share: float  # of the time from its first kernel to its last
    seconds_by_kernel: Counter[str]


class Card:
    def __init__(self) -> None:
        prefer_newer_ptxas(Chip.of(DEVICE))
        self.dtype_name = dtypes()[-1]
        self.dtype = getattr(torch, self.dtype_name)

    @cached_property
    def bandwidth(self) -> float:
        """The bytes per second that a large copy reads and writes."""
        source = self.random(size(1 << 28, 1 << 16))
        return 2 * source.nbytes / self.seconds(partial(torch.mul, source, 1, out=torch.empty_like(source)))

    @cached_property
    def matrix_rate(self) -> float:
        """The floating-point operations per second of a large matrix product."""
        side = size(8192, 16)
        return 2 * side**3 / self.seconds(partial(torch.mm, self.random(side, side), self.random(side, side).T))

    def roofline(self, moved_bytes: float, flops: float) -> float:
        """Return the least time that such work can take: the larger of its memory time and its arithmetic time."""
        return max(moved_bytes / self.bandwidth, flops / self.matrix_rate)

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.dtype, device=DEVICE)

    def seconds(self, work: Callable[[], object]) -> float:
        """Time `work` in a CUDA graph, which leaves Python out. What fits in the L2 cache is read from there."""
        if IS_REAL:
            return do_bench_cudagraph(work, rep=5, return_mode="median") / 1000
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def trace(self, work: Callable[[], object]) -> Trace:
        with profile(activities=[ProfilerActivity.CUDA if IS_REAL else ProfilerActivity.CPU]) as profiler:
            work()
        events = [event for event in profiler.events() if event.device_type.name == DEVICE.type.upper()]
        events.sort(key=lambda event: event.time_range.start)
        seconds = Counter[str]()
        first = reached = events[0].time_range.start
        for event in events:  # Where kernels overlap, the time goes to the earlier one.
            seconds[event.name] += max(0, event.time_range.end - max(reached, event.time_range.start)) / 1e6
            reached = max(reached, event.time_range.end)
        return Trace(idle_share=1 - 1e6 * seconds.total() / (reached - first), seconds_by_kernel=seconds)

    def report(self, label: str, seconds: float, moved_bytes: float, flops: float = 0) -> None:
        share = self.roofline(moved_bytes, flops) / seconds
        rates = f"{moved_bytes / seconds / 1e9:6,.0f} GB/s {flops / seconds / 1e12:6.1f} TFLOP/s"
        print(f"{label:52} {1e6 * seconds:9,.1f} us {rates} {share:5.0%} of the roofline")
