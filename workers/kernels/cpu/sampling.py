"""Sampling without sorting: every cut is a bound on the weights. See `workers.kernels.noise` for the race.

The bound of top-p is never searched for. The race is run without it, and a winner that turns out to lie outside the
nucleus rules out itself and all lighter tokens. The first winner inside is the one that the nucleus alone would give.
"""

import math

import numpy as np
from numpy.typing import NDArray

from workers.kernels import noise
from workers.kernels.cpu.jit import entry, kernel
from workers.kernels.cpu.simd import (
    LANES,
    Pointer,
    exp,
    floats,
    keep_lanes,
    larger,
    largest,
    load,
    splat,
    store,
    total,
    where_at_least,
)  # fmt: skip

NOT_FINITE = -1

_token_bits = kernel(noise.token_bits)
_WORDS = float(noise.WORD + 1)
_HEAT = 128
"""Tokens that are screened together for one that could take the lead."""


@kernel
def _measure(weights: Pointer, size: int, bound: float, counting: bool) -> float:
    """The number, or else the sum, of the weights that reach `bound`."""
    even = odd = splat(0.0)
    for i in range(0, size, 2 * LANES):
        a, b = load(weights + i), load(weights + (i + LANES))
        even = even + where_at_least(a, bound, splat(1.0) if counting else a)
        odd = odd + where_at_least(b, bound, splat(1.0) if counting else b)
    return total(even + odd)


@kernel
def _bound_of_heaviest(weights: Pointer, size: int, least: float, wanted: int) -> np.float32:
    """A bound from `least` up that only the `wanted` heaviest, and their ties, reach. Floats order as their bits."""
    low, high = np.float32(least).view(np.int32), np.float32(1).view(np.int32)
    while low < high:
        middle = np.int32((low + high + 1) // 2)
        count = _measure(weights, size, middle.view(np.float32), True)
        if count < wanted:
            high = np.int32(middle - 1)
        else:
            low, high = middle, middle if count == wanted else high
    return np.int32(low).view(np.float32)


@kernel
def _race(weights: NDArray[np.float32], size: int, bound: float, key: int) -> int:
    """A waiting time is at least its `chance`, which rules most tokens out in vectors and without a logarithm."""
    winner, best = 0, 0.0
    for first in range(0, size, _HEAT):
        heat, pace, contenders = weights[first : min(size, first + _HEAT)], np.float32(0.999 * best / 2**24), False
        for i in range(len(heat)):
            coarse = np.float32(np.int32(_token_bits(key, (first + i) & noise.WORD) >> 8))
            contenders |= (heat[i] >= bound) & (heat[i] >= pace * coarse)
        for i in range(len(heat) if contenders else 0):
            chance = (_token_bits(key, first + i) + 0.5) / _WORDS
            if heat[i] >= bound and heat[i] > best * chance:
                score = heat[i] / -math.log1p(-chance)
                if score > best:
                    winner, best = first + i, score
    return winner


@entry
def sample_token(
    row: int,
    size: int,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    key: int,
    scratch: NDArray[np.float32],
) -> int:
    """`row` is the address of `size` logits. It must be readable, and `scratch` long enough, for 32 more."""
    logits, weights = floats(row), floats(scratch.ctypes.data)
    peaks, poison = splat(-np.inf), splat(0.0)
    for i in range(0, size, LANES):
        scores = keep_lanes(load(logits + i), 0, size - i)
        peaks = larger(scores, peaks)
        poison = poison + larger(0.0, scores) * 0.0  # NaN once a score is NaN or plus infinity
    peak = largest(peaks)
    if not math.isfinite(peak + total(poison)):
        return NOT_FINITE
    if temperature == 0:
        for i in range(0, size, LANES):
            if largest(keep_lanes(load(logits + i), 0, size - i)) == peak:
                break
        while logits[i] != peak:
            i += 1
        return i

    sharpness = min(1 / temperature, 1e38)
    for i in range(0, size + LANES, LANES):
        store(weights + i, exp((keep_lanes(load(logits + i), 0, size - i) - peak) * sharpness))
    bound = np.float32(1e-30)
    if 0 < top_k < size:
        bound = _bound_of_heaviest(weights, size, bound, top_k)
    nucleus = top_p * _measure(weights, size, bound, False)
    bound = max(bound, np.float32(min_p))
    while True:
        winner = _race(scratch, size, bound, key)
        bound = np.int32(np.float32(weights[winner]).view(np.int32) + 1).view(np.float32)
        if top_p >= 1 or weights[winner] >= 1 or _measure(weights, size, bound, False) < nucleus:
            return winner
