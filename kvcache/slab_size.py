"""The size of a slab, for planning memory without torch."""

from kvcache.geometry import PageCost

CPU_SLAB_BYTES = 16 << 20
GPU_SLAB_BYTES = 256 << 20
"""These are large, since torch takes GPU memory in multiples of `_GPU_GRAIN` and wastes the rest of the last."""

_GPU_GRAIN = 2 << 20
_GPU_SEGMENT = 20 << 20
"""The least that torch takes for a pool's last slab, which may be short."""


def slab_pages(page_bytes: int, on_gpu: bool) -> int:
    return max(1, (GPU_SLAB_BYTES if on_gpu else CPU_SLAB_BYTES) // page_bytes)


def gpu_slab_overhead(cost: PageCost, memory: int) -> int:
    """Bound what pools within `memory` take beyond their pages: rounding, and the slab that a resize holds twice."""
    page = max(cost.page_bytes, default=0)
    slabs = memory // max(GPU_SLAB_BYTES - page, GPU_SLAB_BYTES // 2)
    return slabs * min(page, _GPU_GRAIN) + len(cost.pools) * _GPU_SEGMENT + max(page, GPU_SLAB_BYTES)
