"""The properties of a GPU, and the block sizes, that decide the shape of a kernel launch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

MIN_DOT_SIZE = 16
"""The smallest side of a matrix that `tl.dot` accepts."""


@dataclass(frozen=True)
class Chip:
    """A GPU's compute capability and its number of streaming multiprocessors (SMs)."""

    capability: tuple[int, int]
    sm_count: int

    @classmethod
    def of(cls, device: torch.device) -> "Chip":
        if device.type != "cuda":
            return cls(capability=(8, 0), sm_count=1)  # Triton's interpreter
        properties = torch.cuda.get_device_properties(device)
        return cls(capability=(properties.major, properties.minor), sm_count=properties.multi_processor_count)

    def uses_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Return whether Triton multiplies `dtype` on tensor cores. If not, only small tiles fit the registers."""
        return self.capability >= (8, 0) and dtype.itemsize == 2

    def splits(self, programs: int, limit: int) -> int:
        """Return into how many parts, at most `limit`, each of `programs` must be cut to keep the GPU busy."""
        return max(1, min(limit, cdiv(8 * self.sm_count, programs)))


def cdiv(count: int, size: int) -> int:
    """Divide, rounding up."""
    return -(-count // size)


def block_size(width: int) -> int:
    """Round `width` up to a valid side of a Triton block: a power of two, and large enough for `tl.dot`."""
    return max(MIN_DOT_SIZE, 1 << (width - 1).bit_length())


class RowTiling(NamedTuple):
    """The launch shape of a kernel whose programs each take whole rows."""

    block: int  # the row's width, rounded up
    rows: int  # per program
    warps: int


def row_tiling(width: int, elements: int = 2048) -> RowTiling:
    """Return the tiling that gives each program about `elements` elements, in whole rows of `width`."""
    block = block_size(width)
    return RowTiling(block=block, rows=max(1, elements // block), warps=min(16, max(4, block // 512)))
