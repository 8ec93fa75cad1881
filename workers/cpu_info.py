"""Finds the cores and instruction sets of this machine's processor, without torch."""

import os
import platform
import sys
from functools import cache

from llvmlite import binding


def usable_cores() -> tuple[int, ...]:
    return tuple(sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


@cache
def cpu_features() -> frozenset[str]:
    """Return the features that numba compiles for: the processor's, unless `NUMBA_CPU_FEATURES` narrows them."""
    flags = os.environ.get("NUMBA_CPU_FEATURES") or binding.get_host_cpu_features().flatten()
    return frozenset(flag[1:] for flag in flags.split(",") if flag.startswith("+"))


def has_tuned_kernels() -> bool:
    return sys.platform == "linux" and platform.machine() == "x86_64" and {"avx2", "fma"} <= cpu_features()
