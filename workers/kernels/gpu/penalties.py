"""Repetition, presence and frequency penalties for all of a step's requests, in one launch."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import block_size, cdiv
from workers.kernels.interface import PenalisedRow
from workers.kernels.transfer import upload

# The columns of a penalised row's settings, and their number.
_ROW = tl.constexpr(0)
_SLOT = tl.constexpr(1)
_REPETITION = tl.constexpr(2)
_PRESENCE = tl.constexpr(3)
_FREQUENCY = tl.constexpr(4)
_SETTINGS = tl.constexpr(5)


@triton.jit
def _penalties_kernel(
    logits: tl.tensor,
    stride: tl.tensor,
    counts: tl.tensor,
    settings: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Penalise one block of one row. Only the logits of tokens that have occurred are read and written."""
    settings += tl.program_id(0) * _SETTINGS
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    count = tl.load(counts + tl.load(settings + _SLOT).to(tl.int64) * VOCAB_SIZE + tokens, tokens < VOCAB_SIZE, 0)
    logits += tl.load(settings + _ROW).to(tl.int64) * stride + tokens
    scores = tl.load(logits, count > 0, 0.0)
    repetition = tl.load(settings + _REPETITION)
    scores = tl.where(scores > 0, scores / repetition, scores * repetition)
    in_reply = count // 2
    scores -= tl.where(in_reply > 0, tl.load(settings + _PRESENCE) + tl.load(settings + _FREQUENCY) * in_reply, 0.0)
    tl.store(logits, scores, count > 0)


def penalise(logits: torch.Tensor, counts: torch.Tensor, rows: Sequence[PenalisedRow]) -> None:
    """Do what `Kernels.penalise` describes."""
    settings = [
        (row, slot, sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
        for row, slot, sampling in rows
    ]
    vocab_size = logits.shape[1]
    block = min(block_size(vocab_size), 2048)
    _penalties_kernel[len(rows), cdiv(vocab_size, block)](
        logits=logits,
        stride=logits.stride(0),
        counts=counts,
        settings=upload(np.array(settings, np.float32), logits.device),
        VOCAB_SIZE=vocab_size,
        BLOCK=block,
    )
