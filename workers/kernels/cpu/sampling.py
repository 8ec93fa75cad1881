"""Sampling without sorting. `workers.kernels.noise` describes the exponential race that picks the token.

A token's weight is its probability divided by the largest one. Top-k, top-p and min-p each become a lower bound on the
weights.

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
    load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
    where_at_least,
)
from workers.kernels.noise import NOT_FINITE

_token_bits = kernel(noise.token_bits)
_HASH_VALUES = float(noise.WORD + 1)
_SCREENED_AT_ONCE = 128
"""Tokens that are screened together for one that could take the lead."""


@kernel
def _measure(weights: Pointer, vocab_size: int, bound: float, counting: bool) -> float:
    """Return the number of the weights that reach `bound` if `counting`, and else their sum."""
    even = splat(0.0)
    odd = splat(0.0)
    for i in range(0, vocab_size, 2 * LANES):
        even_weights = load(weights + i)
        odd_weights = load(weights + (i + LANES))
        even = even + where_at_least(even_weights, bound, splat(1.0) if counting else even_weights)
        odd = odd + where_at_least(odd_weights, bound, splat(1.0) if counting else odd_weights)
    return reduce_sum(even + odd)


@kernel
def _top_k_bound(weights: Pointer, vocab_size: int, floor: float, top_k: int) -> np.float32:
    """Return a bound, from `floor` up, that only the `top_k` heaviest weights and their ties reach.

    It is a binary search over the bound's bits, since positive floats are ordered as their bits are.
    """
    low = np.float32(floor).view(np.int32)
    high = np.float32(1).view(np.int32)
    while low < high:
        middle = np.int32((low + high + 1) // 2)
        count = _measure(weights, vocab_size, middle.view(np.float32), counting=True)
        if count < top_k:
            high = np.int32(middle - 1)
        else:
            low = middle
            high = middle if count == top_k else high
    return np.int32(low).view(np.float32)


@kernel
def _race(weights: NDArray[np.float32], vocab_size: int, bound: float, key: int) -> int:
    """Return the winner of the race among the tokens whose weights reach `bound`.

    A waiting time is at least the `uniform` number that it is made from. That rules most tokens out in a loop that
    vectorises and takes no logarithm.
    """
    winner = 0
    best = 0.0
    for first in range(0, vocab_size, _SCREENED_AT_ONCE):
        group = weights[first : min(vocab_size, first + _SCREENED_AT_ONCE)]
        pace = np.float32(0.999 * best / 2**24)  # `coarse` is the top 24 bits of `uniform`.
        has_contender = False
        for i in range(len(group)):
            coarse = np.float32(np.int32(_token_bits(key, (first + i) & noise.WORD) >> 8))
            has_contender |= (group[i] >= bound) & (group[i] >= pace * coarse)
        for i in range(len(group) if has_contender else 0):
            uniform = (_token_bits(key, first + i) + 0.5) / _HASH_VALUES
            if group[i] >= bound and group[i] > best * uniform:
                score = group[i] / -math.log1p(-uniform)
                if score > best:
                    winner = first + i
                    best = score
    return winner


@entry
def sample_token(
    logits_address: int,
    vocab_size: int,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    key: int,
    scratch: NDArray[np.float32],
) -> int:
    """Sample a token from one row of logits, or return `NOT_FINITE`.

    The row must be readable, and `scratch` long enough, for 32 elements beyond `vocab_size`.
    """
    logits = floats(logits_address)
    weights = floats(scratch.ctypes.data)
    lane_max = splat(-np.inf)
    poison = splat(0.0)
    for i in range(0, vocab_size, LANES):
        scores = keep_lanes(load(logits + i), 0, vocab_size - i)
        lane_max = maximum(scores, lane_max)
        poison = poison + maximum(0.0, scores) * 0.0  # NaN once a score is NaN or plus infinity
    max_logit = reduce_max(lane_max)
    if not math.isfinite(max_logit + reduce_sum(poison)):
        return NOT_FINITE
    if temperature == 0:  # Greedy: find the first vector, and then the first lane, that holds the maximum.
        for i in range(0, vocab_size, LANES):
            if reduce_max(keep_lanes(load(logits + i), 0, vocab_size - i)) == max_logit:
                break
        while logits[i] != max_logit:
            i += 1
        return i

    inverse_temperature = min(1 / temperature, 1e38)
    for i in range(0, vocab_size + LANES, LANES):
        store(weights + i, exp((keep_lanes(load(logits + i), 0, vocab_size - i) - max_logit) * inverse_temperature))
    bound = np.float32(1e-30)
    if 0 < top_k < vocab_size:
        bound = _top_k_bound(weights, vocab_size, bound, top_k)
    nucleus_mass = top_p * _measure(weights, vocab_size, bound, counting=False)
    bound = max(bound, np.float32(min_p))
    while True:
        winner = _race(scratch, vocab_size, bound, key)
        # Raise the bound to the next float above the winner. It is in the nucleus if heavier tokens do not fill that.
        bound = np.int32(np.float32(weights[winner]).view(np.int32) + 1).view(np.float32)
        if top_p >= 1 or weights[winner] >= 1 or _measure(weights, vocab_size, bound, counting=False) < nucleus_mass:
            return winner
