"""Sampling on the device, one program for each row. See `workers.kernels.noise` for the race.

As on the CPU, the bound of top-p is never searched for: a winner that lies outside the nucleus rules out itself and all
lighter tokens, and the race is run again.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import block_for
from workers.kernels.gpu.ranking import HIGHEST, bound_of_greatest, ordinals
from workers.kernels.noise import WORD, sample_key
from workers.kernels.transfer import upload
from workers.messages import Sampling

_NOT_FINITE = tl.constexpr(-1)
_SHARPNESS, _TOP_K, _TOP_P, _MIN_P, _KEY_LOW, _KEY_HIGH, _SETTINGS = map(tl.constexpr, range(7))


@triton.jit
def _waiting_times(tokens: tl.tensor, key_low: tl.tensor, key_high: tl.tensor) -> tl.tensor:
    """-log(1 - chance), where the chance comes from `noise.token_bits`."""
    bits = tokens.to(tl.uint32) ^ key_low
    bits = (bits ^ bits >> 16) * 0x21F0AAAD
    bits = (bits ^ bits >> 15 ^ key_high) * 0x735A2D97
    bits = (bits ^ bits >> 15) * 0x21F0AAAD
    bits ^= bits >> 16
    chance, rest = (bits.to(tl.float32) + 0.5) * 2.0**-32, ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    series = chance * (1 + chance * (1 / 2 + chance * (1 / 3 + chance * (1 / 4))))  # winners have small chances
    return tl.where(chance < 1 / 32, series, -tl.log(rest))


@triton.jit
def _first_best(scores: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(scores == tl.max(scores, 0), tokens, HIGHEST), 0)


@triton.jit
def _mass(
    logits: tl.tensor, peak: tl.tensor, sharpness: tl.tensor, bound: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The sum of the weights of the tokens whose logits reach `bound`."""
    sums = tl.full([BLOCK], 0, tl.float32)
    for start in range(0, SIZE, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        scores = tl.load(logits + tokens, tokens < SIZE, float("-inf"))
        sums += tl.where(ordinals(scores) >= bound, tl.exp((scores - peak) * sharpness), 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _race(
    logits: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    bound: tl.tensor,
    settings: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    min_p = tl.load(settings + _MIN_P).to(tl.float32)
    key_low, key_high = tl.load(settings + _KEY_LOW).to(tl.uint32), tl.load(settings + _KEY_HIGH).to(tl.uint32)
    best, winners = tl.full([BLOCK], 0, tl.float32), tl.full([BLOCK], 0, tl.int32)
    for start in range(0, SIZE, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        scores = tl.load(logits + tokens, tokens < SIZE, float("-inf"))
        weights = tl.exp((scores - peak) * sharpness)
        paces = weights / _waiting_times(tokens, key_low, key_high)
        leads = (ordinals(scores) >= bound) & (weights >= min_p) & (paces > best)
        best, winners = tl.where(leads, paces, best), tl.where(leads, tokens, winners)
    return _first_best(best, winners)


@triton.jit
def _sample(
    target: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    settings: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    logits += tl.program_id(0).to(tl.int64) * stride
    settings += tl.program_id(0) * _SETTINGS
    peaks, winners = tl.full([BLOCK], float("-inf"), tl.float32), tl.full([BLOCK], 0, tl.int32)
    for start in range(0, SIZE, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        scores = tl.load(logits + tokens, tokens < SIZE, float("-inf"))
        scores = tl.where(scores == scores, scores, float("inf"))
        peaks, winners = tl.maximum(scores, peaks), tl.where(scores > peaks, tokens, winners)
    peak, winner = tl.max(peaks, 0), _first_best(peaks, winners)
    finite, sharpness = tl.abs(peak) < float("inf"), tl.load(settings + _SHARPNESS).to(tl.float32)

    if finite & (sharpness > 0):
        bound, _ = bound_of_greatest(logits, SIZE, tl.load(settings + _TOP_K).to(tl.int32), BLOCK)
        top_p = tl.load(settings + _TOP_P).to(tl.float32)
        winner = _race(logits, peak, sharpness, bound, settings, SIZE, BLOCK)
        if top_p < 1:
            nucleus = top_p * _mass(logits, peak, sharpness, bound, SIZE, BLOCK)
            bound = ordinals(tl.load(logits + winner)) + 1
            while (bound <= ordinals(peak)) & (_mass(logits, peak, sharpness, bound, SIZE, BLOCK) >= nucleus):
                winner = _race(logits, peak, sharpness, bound, settings, SIZE, BLOCK)
                bound = tl.maximum(ordinals(tl.load(logits + winner)), bound) + 1
    tl.store(target + tl.program_id(0), tl.where(finite, winner, _NOT_FINITE))


def sample(logits: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> torch.Tensor:
    """For `fetch`."""
    count, size = logits.shape
    settings = np.zeros((count, _SETTINGS.value))  # float64 holds 32 bits exactly. A sharpness of 0 is greedy.
    for row, (sampling, position) in enumerate(zip(samplings, positions, strict=True)):
        if sampling.temperature:
            sharpness, key = min(max(1 / sampling.temperature, 1e-30), 1e38), sample_key(sampling.seed, position)
            cuts = min(sampling.top_k or size, size), sampling.top_p, sampling.min_p
            settings[row] = sharpness, *cuts, key & WORD, key >> 32
    tokens, block = logits.new_empty(count, dtype=torch.int32), min(block_for(size), 4096)
    _sample[(count,)](tokens, logits, logits.stride(0), upload(settings, logits.device), size, block, num_warps=16)
    return tokens


def fetch(tokens: torch.Tensor) -> list[int | None]:
    """The one place where a step waits for the device."""
    return [None if token == _NOT_FINITE.value else token for token in tokens.tolist()]
