"""The fastest that this machine could run each standard workload, from its measured bandwidth and matrix rate.

A limit takes each step at the larger of its memory time and its arithmetic time. It assumes that all prompts of a turn
are one step, and that a shared prefix is computed and read only once. It is for dense models, whose layers have
full attention or are recurrent.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import Barrier
from typing import NamedTuple

import numba
import numpy as np
import torch

from benchmarks.client import SMOLLM
from benchmarks.roofline import DenseCosts, IdealStep, Work, total
from benchmarks.workloads import STANDARD, Workload
from cluster import hub
from kvcache.slabs import allocate
from workers.cpu_info import usable_cores
from workers.kernels.cpu.simd import HAS_BFLOAT, LANES, address_of, elements, floats, load, prefetch, reduce_sum, splat
from workers.kernels.cpu.tile import COLUMNS, ROWS, accumulate, by_rows, store_tile, tile_columns
from workers.model.description import ModelDescription

_ELEMENT_BYTES = 2  # bfloat16
_READ_BYTES = 1 << 30
_PREFETCH_DISTANCES = (512, 2048)  # in bytes; processors differ in which is faster
_TILE_WORDS = 64
_TRIES = 60


@dataclass(frozen=True)
class Machine:
    """The best of several tries, on all cores at once."""

    bandwidth: float  # bytes read per second
    matrix_rate: float  # floating-point operations per second, on operands in the first-level cache

    @classmethod
    def measure(cls) -> "Machine":
        threads = len(usable_cores())
        operands = torch.rand(threads, 1 << 14).to(torch.bfloat16 if HAS_BFLOAT else torch.float32)
        arrays = (operands.view(torch.uint16) if HAS_BFLOAT else operands).numpy()
        repeats = 50_000
        flops = 2 * repeats * ROWS * COLUMNS * _TILE_WORDS * (4 // operands.element_size())

        return cls(
            bandwidth=MemoryProbe().measure(_TRIES).best,
            matrix_rate=_rates(flops, lambda thread: _multiply(arrays[thread], repeats), _TRIES).best,
        )

    def seconds(self, *parts: Work) -> float:
        """Return the least time for work whose reading and arithmetic overlap perfectly."""
        moved_bytes, flops = total(parts)
        return max(moved_bytes / self.bandwidth, flops / self.matrix_rate)

    def __str__(self) -> str:
        return f"{self.bandwidth / 1e9:.1f} GB/s and {self.matrix_rate / 1e9:.0f} GFLOP/s"


class Rates(NamedTuple):
    best: float  # of the fastest try
    sustained: float  # of all tries together


class MemoryProbe:
    """Measures the bytes per second of a bare read on all cores, at the prefetch distance that suits the processor."""

    def __init__(self) -> None:
        self._memory = allocate(_READ_BYTES, torch.uint8, torch.device("cpu")).fill_(1)
        self._share = _READ_BYTES // len(usable_cores()) // 4096 * 4096

    def measure(self, tries: int) -> Rates:
        by_distance = [_rates(self._share, partial(self._read, distance), tries) for distance in _PREFETCH_DISTANCES]
        return Rates(*map(max, zip(*by_distance, strict=True)))

    def _read(self, distance: int, thread: int) -> None:
        _read(self._memory.data_ptr() + thread * self._share, self._share, distance)


def _rates(amount: int, work: Callable[[int], object], count: int) -> Rates:
    """Run `work(thread)`, which does `amount`, `count` times on a thread for each core. Return their joint rates."""
    cores = usable_cores()
    together = Barrier(len(cores))
    work(0)  # This compiles it.

    def tries(thread: int) -> list[float]:
        os.sched_setaffinity(0, [cores[thread]])  # or two short bursts may be left on one core
        times = []
        for _ in range(count):
            together.wait()
            times.append(time.perf_counter())
            work(thread)
        together.wait()
        return [*times, time.perf_counter()]

    with ThreadPoolExecutor(len(cores)) as pool:
        starts = np.min(list(pool.map(tries, range(len(cores)))), axis=0)
    seconds = np.diff(starts)
    return Rates(best=len(cores) * amount / seconds.min(), sustained=len(cores) * amount / seconds.mean())


@numba.njit(nogil=True)
def _read(address, size, prefetch_distance):
    """Read memory in four places at once, which gives a core more bandwidth than one does."""
    total = splat(0.0)
    for start in range(address, address + size // 4, 4 * LANES):
        line = splat(0.0)
        for place in range(4):
            prefetch(start + place * (size // 4) + prefetch_distance)
            line = line + load(floats(start + place * (size // 4)))
        total = total + line
    return reduce_sum(total)


@by_rows
def _multiply_tiles(zeros, operands, repeats):
    pack = 2 if HAS_BFLOAT else 1
    tile = zeros
    for _ in range(repeats * COLUMNS // tile_columns(zeros)):
        for i in range(0, _TILE_WORDS * pack, pack):
            words = operands + i * COLUMNS
            tile = accumulate(tile, operands + i, _TILE_WORDS * pack, words, words + LANES * pack)
    store_tile(tile, floats(address_of(operands + (1 << 13))), COLUMNS)


@numba.njit(nogil=True)
def _multiply(array, repeats):
    _multiply_tiles(ROWS, elements(array.ctypes.data, array), repeats)


def ideal_steps(model: ModelDescription, workload: Workload) -> Iterator[IdealStep]:
    """Yield the least work that a workload needs, step by step."""
    clients = workload.clients
    costs = DenseCosts.of(model, _ELEMENT_BYTES)

    def step(rows: int, pairs: float, own_tokens: int) -> IdealStep:
        return costs.step(rows=rows, sampled=clients, pairs=pairs, cached_tokens=workload.prefix + clients * own_tokens)

    for turn in range(workload.requests):
        own_tokens = workload.prompt * (turn + 1 if workload.prefix else 1)
        length = workload.prefix + own_tokens
        new_prefix = 0 if turn else workload.prefix
        rows = clients * workload.prompt
        yield step(rows + new_prefix, rows * (length - workload.prompt / 2) + new_prefix**2 / 2, own_tokens)
        for generated in range(1, workload.reply):
            yield step(clients, clients * (length + generated), own_tokens + generated)


def limit(machine: Machine, model: ModelDescription, workload: Workload) -> float:
    """Return the most tokens per second that the machine allows."""
    return workload.counted_tokens / sum(machine.seconds(*step) for step in ideal_steps(model, workload))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[SMOLLM], metavar="MODEL", help="a hub id or a folder")
    names = parser.parse_args().models
    machine = Machine.measure()
    print(f"This machine gives {machine}.")
    for name in names:
        model = hub.resolve(name, "main").description
        limits = (f"{label} {limit(machine, model, workload):.1f}" for label, workload in STANDARD.items())
        print(f"{name}, in tokens/s: {', '.join(limits)}")


if __name__ == "__main__":
    main()
