"""Finds the cores and instruction sets of this machine's processor, without torch."""

import os
import platform
import re
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from llvmlite import binding

_CPU_FOLDERS = Path("/sys/devices/system/cpu")


class CorePlace(NamedTuple):
    """Where a logical core lies. Cores that are near each other sort together."""

    numa_node: int
    physical_core: int  # named by the first of the hyper-threads that share it


def place_of(core: int) -> CorePlace:
    """Ask Linux where a core lies. Elsewhere, every core is taken to be a physical one on node 0."""
    folder = _CPU_FOLDERS / f"cpu{core}"
    node = next((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), 0)
    siblings = folder / "topology/thread_siblings_list"  # such as 2,66 or 2-3
    listed = re.findall(r"\d+", siblings.read_text()) if siblings.exists() else []
    return CorePlace(numa_node=node, physical_core=min(map(int, listed), default=core))


def usable_cores() -> tuple[int, ...]:
    return tuple(sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


@cache
def cpu_features() -> frozenset[str]:
    """Return the features that numba compiles for: the processor's, unless `NUMBA_CPU_FEATURES` narrows them."""
    flags = os.environ.get("NUMBA_CPU_FEATURES") or binding.get_host_cpu_features().flatten()
    return frozenset(flag[1:] for flag in flags.split(",") if flag.startswith("+"))


def has_tuned_kernels() -> bool:
    return sys.platform == "linux" and platform.machine() == "x86_64" and {"avx2", "fma"} <= cpu_features()
