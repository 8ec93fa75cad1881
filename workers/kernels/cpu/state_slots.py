"""Finds a request's segments, and a recurrent layer's place in their state slots. See `RowStates`."""

from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.simd import LANES, Pointer, addresses, floats, integers, load, splat, store
from workers.kernels.cpu.tape import Instruction, StepRecord


@kernel
def segment_stop(step: StepRecord, start: int, limit: int) -> int:
    """Return the end of the rows from `start` on that have the same target, or `limit` if that comes first."""
    targets = integers(step.state_targets)
    stop = start + 1
    while stop < limit and targets[stop] == targets[start]:
        stop += 1
    return stop


@kernel
def _region(op: Instruction, slot: int) -> Pointer:
    """Return the instruction's region of a state slot."""
    return floats(addresses(op.slabs)[slot // op.slab_pages] + slot % op.slab_pages * op.page_bytes + op.region)


@kernel
def take_over(op: Instruction, step: StepRecord, row: int, offset: int, count: int) -> Pointer:
    """Return `count` elements of the row's target, from `offset` on, once they hold what its source does.

    A kernel takes over only what it is about to update, so the copy costs no further pass over memory.
    """
    source_slot = integers(step.state_sources)[row]
    target_slot = integers(step.state_targets)[row]
    target = _region(op, target_slot) + offset
    if source_slot < 0:  # NO_STATE
        for i in range(0, count, LANES):
            store(target + i, splat(0.0))
    elif source_slot != target_slot:
        source = _region(op, source_slot) + offset
        for i in range(0, count, LANES):
            store(target + i, load(source + i))
    return target
