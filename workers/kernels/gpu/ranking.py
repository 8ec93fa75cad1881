"""Top-k selection over a row of floats, without sorting it. The sampler, the indexer and slots use it."""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-(2**31) + 1)
HIGHEST = tl.constexpr(2**31 - 1)


@triton.jit
def ordinals(values: tl.tensor) -> tl.tensor:
    """Map floats to integers in the same order. Both zeros map to 0, and a NaN lies beyond an infinity."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & HIGHEST), bits)


@triton.jit
def top_k_threshold(values: tl.tensor, count: tl.tensor, wanted: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Return the ordinal that only the `wanted` greatest values and their ties reach, and how many values reach it.

    This is a bisection, with one pass over the row per iteration. Its ends move to values that occur in the row, which
    saves most iterations.
    """
    low = tl.full([], LOWEST, tl.int32)
    high = tl.full([], HIGHEST, tl.int32)
    reached = tl.full([], 0, tl.int32) + count
    while (low < high) & (reached > wanted):
        middle = ((low.to(tl.int64) + high.to(tl.int64) + 1) >> 1).to(tl.int32)
        counts = tl.full([BLOCK], 0, tl.int32)
        above = tl.full([BLOCK], HIGHEST, tl.int32)
        below = tl.full([BLOCK], LOWEST, tl.int32)
        for start in range(0, count, BLOCK):
            index = start + tl.arange(0, BLOCK)
            ordinal = tl.where(index < count, ordinals(tl.load(values + index, index < count, 0.0)), LOWEST)
            counts += (ordinal >= middle).to(tl.int32)
            above = tl.where(ordinal >= middle, tl.minimum(above, ordinal), above)
            below = tl.where(ordinal >= middle, below, tl.maximum(below, ordinal))
        found = tl.sum(counts, 0)
        if found >= wanted:
            low = tl.min(above, 0)
            reached = found
        else:
            high = tl.max(below, 0)
    return low, reached


@triton.jit
def write_top_k(values: tl.tensor, count: tl.tensor, wanted: tl.tensor, target: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Write the indices of the `wanted` greatest values to `target`, in ascending order. Of ties, the last are kept."""
    threshold, reached = top_k_threshold(values, count, wanted, BLOCK)
    surplus = reached - wanted
    taken = tl.full([], 0, tl.int32)
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        ordinal = ordinals(tl.load(values + index, index < count, 0.0))
        ties = (ordinal == threshold).to(tl.int32)
        kept = (index < count) & ((ordinal > threshold) | ((ties > 0) & (tl.cumsum(ties, 0) > surplus)))
        tl.store(target + taken + tl.cumsum(kept.to(tl.int32), 0) - 1, index, kept)
        surplus -= tl.sum(ties, 0)
        taken += tl.sum(kept.to(tl.int32), 0)
