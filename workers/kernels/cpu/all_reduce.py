"""The shared-memory all-reduce between tensor-parallel ranks on one machine.

`CpuKernels.all_reduce` records it as three instructions. Each rank copies its rows into its own columns of a shared
buffer (COPY), waits until all ranks have done so (BARRIER), and adds up all the parts for itself (ALL_REDUCE).
"""

from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.rowwise import add_elements, copy_elements
from workers.kernels.cpu.simd import addresses, floats
from workers.kernels.cpu.sync import COUNTER_STRIDE, atomic_add, wait_until
from workers.kernels.cpu.tape import Instruction

RANK_YIELDS = 1000
"""How often a waiting rank yields its core before it naps. It is high because ranks with uneven shares of heads wait
at every barrier, and a nap oversleeps."""


@kernel
def barrier(op: Instruction) -> None:
    """Wait until every rank has arrived here. Each counts its own arrivals, in shared memory at `op.source`."""
    arrivals = addresses(op.source)
    own_arrivals = atomic_add(arrivals + op.first * COUNTER_STRIDE, 1) + 1
    for rank in range(op.count):
        wait_until(arrivals + rank * COUNTER_STRIDE, own_arrivals, RANK_YIELDS)


@kernel
def sum_parts(op: Instruction, row: int) -> None:
    """Add up the ranks' parts, which lie side by side in a source row. All ranks add them in the same order."""
    source = floats(op.source) + row * op.source_stride
    target = floats(op.target) + row * op.target_stride
    copy_elements(source, target, op.width)
    for rank in range(1, op.count):
        add_elements(target, source + rank * op.width, op.width)
