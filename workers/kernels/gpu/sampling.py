"""Token sampling on the device (greedy, top-k, top-p and min-p), with one program for each row of logits.

Sampling is an exponential race, which `workers.kernels.noise` describes. As on the CPU, the top-p threshold is never
searched for. Instead, a winner that lies outside the nucleus rules out itself and all less likely tokens, and the race
is run again.
"""

import struct
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from workers.kernels.gpu.chip import block_size, cdiv
from workers.kernels.gpu.ranking import HIGHEST, ordinals, top_k_threshold
from workers.kernels.noise import NOT_FINITE, WORD, key_digest
from workers.kernels.transfer import upload
from workers.messages import Sampling

_NOT_FINITE = tl.constexpr(NOT_FINITE)
_PLACEHOLDER_BLOCK = 1024

# The columns of a row's sampling settings, and their number.
_INV_TEMPERATURE = tl.constexpr(0)
_TOP_K = tl.constexpr(1)
_TOP_P = tl.constexpr(2)
_MIN_P = tl.constexpr(3)
_KEY_LOW = tl.constexpr(4)
_KEY_HIGH = tl.constexpr(5)
_SETTINGS = tl.constexpr(6)

# A row's settings as the host collects them.
_ROW = struct.Struct("<4d8s")
_ROW_FIELDS = np.dtype([*((name, "<f8") for name in ("temperature", "top_k", "top_p", "min_p")), ("digest", "<u8")])
_GREEDY_ROW = bytes(_ROW.size)


@triton.jit
def _waiting_times(tokens: tl.tensor, key_low: tl.tensor, key_high: tl.tensor) -> tl.tensor:
    """Return each token's exponential noise: -log(1 - chance), where the chance comes from `noise.token_bits`."""
    bits = tokens.to(tl.uint32) ^ key_low
    bits = (bits ^ bits >> 16) * 0x21F0AAAD
    bits = (bits ^ bits >> 15 ^ key_high) * 0x735A2D97
    bits = (bits ^ bits >> 15) * 0x21F0AAAD
    bits ^= bits >> 16
    chance = (bits.to(tl.float32) + 0.5) * 2.0**-32
    rest = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    series = chance * (1 + chance * (1 / 2 + chance * (1 / 3 + chance * (1 / 4))))  # winners have small chances
    return tl.where(chance < 1 / 32, series, -tl.log(rest))


@triton.jit
def _argmax(scores: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Return the lowest of the tokens that have the greatest score."""
    return tl.min(tl.where(scores == tl.max(scores, 0), tokens, HIGHEST), 0)


@triton.jit
def _mass(
    logits: tl.tensor,
    peak: tl.tensor,
    inv_temperature: tl.tensor,
    threshold: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the unnormalised probability of the tokens whose logits reach the ordinal `threshold`."""
    sums = tl.full([BLOCK], 0, tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        scores = tl.load(logits + tokens, tokens < VOCAB_SIZE, float("-inf"))
        sums += tl.where(ordinals(scores) >= threshold, tl.exp((scores - peak) * inv_temperature), 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _race(
    logits: tl.tensor,
    peak: tl.tensor,
    inv_temperature: tl.tensor,
    threshold: tl.tensor,
    settings: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Sample one of the tokens that pass min-p and whose logits reach the ordinal `threshold`."""
    min_p = tl.load(settings + _MIN_P).to(tl.float32)
    key_low = tl.load(settings + _KEY_LOW).to(tl.uint32)
    key_high = tl.load(settings + _KEY_HIGH).to(tl.uint32)
    best = tl.full([BLOCK], 0, tl.float32)
    winners = tl.full([BLOCK], 0, tl.int32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        scores = tl.load(logits + tokens, tokens < VOCAB_SIZE, float("-inf"))
        weights = tl.exp((scores - peak) * inv_temperature)
        paces = weights / _waiting_times(tokens, key_low, key_high)
        leads = (ordinals(scores) >= threshold) & (weights >= min_p) & (paces > best)
        best = tl.where(leads, paces, best)
        winners = tl.where(leads, tokens, winners)
    return _argmax(best, winners)


@triton.jit
def _sample_kernel(
    target: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    settings: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Find one row's greedy token, and then sample instead if the row has a temperature."""
    logits += tl.program_id(0).to(tl.int64) * stride
    settings += tl.program_id(0) * _SETTINGS
    peaks = tl.full([BLOCK], float("-inf"), tl.float32)
    winners = tl.full([BLOCK], 0, tl.int32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        scores = tl.load(logits + tokens, tokens < VOCAB_SIZE, float("-inf"))
        scores = tl.where(scores == scores, scores, float("inf"))  # a NaN makes the peak infinite
        new_peaks = tl.maximum(scores, peaks)
        winners = tl.where(scores > peaks, tokens, winners)
        peaks = new_peaks
    peak = tl.max(peaks, 0)
    winner = _argmax(peaks, winners)
    finite = tl.abs(peak) < float("inf")
    inv_temperature = tl.load(settings + _INV_TEMPERATURE).to(tl.float32)

    if finite & (inv_temperature > 0):
        threshold, _ = top_k_threshold(logits, VOCAB_SIZE, tl.load(settings + _TOP_K).to(tl.int32), BLOCK)
        top_p = tl.load(settings + _TOP_P).to(tl.float32)
        winner = _race(logits, peak, inv_temperature, threshold, settings, VOCAB_SIZE, BLOCK)
        if top_p < 1:
            nucleus = top_p * _mass(logits, peak, inv_temperature, threshold, VOCAB_SIZE, BLOCK)
            threshold = ordinals(tl.load(logits + winner)) + 1
            while (threshold <= ordinals(peak)) & (
                _mass(logits, peak, inv_temperature, threshold, VOCAB_SIZE, BLOCK) >= nucleus
            ):
                winner = _race(logits, peak, inv_temperature, threshold, settings, VOCAB_SIZE, BLOCK)
                threshold = tl.maximum(ordinals(tl.load(logits + winner)), threshold) + 1
    tl.store(target + tl.program_id(0), tl.where(finite, winner, _NOT_FINITE))


def _settings(samplings: Sequence[Sampling], positions: Sequence[int], vocab_size: int) -> NDArray[np.float64]:
    """Return each row's settings in float64, which holds each 32-bit half of a key exactly."""
    # This runs for every request in every step, so it reads each of them once and leaves the rest to numpy.
    packed = [
        _ROW.pack(each.temperature, each.top_k or vocab_size, each.top_p, each.min_p, key_digest(each.seed, position))
        if each.temperature
        else _GREEDY_ROW
        for each, position in zip(samplings, positions, strict=True)
    ]
    rows = np.frombuffer(b"".join(packed), _ROW_FIELDS)
    keys = rows["digest"] >> np.uint64(1)
    columns = (
        np.where(rows["temperature"], 1 / rows["temperature"].clip(1e-38, 1e30), 0),
        np.minimum(rows["top_k"], vocab_size),
        rows["top_p"],
        rows["min_p"],
        keys & WORD,
        keys >> 32,
    )
    return np.stack(columns, axis=1, dtype=np.float64)


def sample(logits: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int], target: torch.Tensor) -> None:
    """Sample a token for each row of `logits`, into the start of `target`."""
    count, vocab_size = logits.shape
    _sample_kernel[(count,)](
        target=target,
        logits=logits,
        stride=logits.stride(0),
        settings=upload(_settings(samplings, positions, vocab_size), logits.device),
        VOCAB_SIZE=vocab_size,
        BLOCK=min(block_size(vocab_size), 4096),
        num_warps=16,
    )


@triton.jit(do_not_specialize=["count"])
def _fill_placeholders_kernel(tokens: tl.tensor, count: tl.tensor, sampled: tl.tensor, BLOCK: tl.constexpr) -> None:
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(tokens + rows, rows < count, 0)
    known = tl.load(sampled - 1 - token, token < 0, 0)
    tl.store(tokens + rows, tl.maximum(known, 0), token < 0)


def fill_placeholders(tokens: torch.Tensor, sampled: torch.Tensor) -> None:
    """Put the last step's `sampled` tokens in place of a batch's placeholders.

    A request whose logits were not finite gets token 0. It has failed, and the host will discard this step's result.
    """
    grid = (cdiv(len(tokens), _PLACEHOLDER_BLOCK),)
    _fill_placeholders_kernel[grid](tokens=tokens, count=len(tokens), sampled=sampled, BLOCK=_PLACEHOLDER_BLOCK)
