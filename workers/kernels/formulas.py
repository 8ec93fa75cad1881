"""Small formulas in plain PyTorch that several blocks and back ends share."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from workers.kernels.interface import NormWeights, PenalisedRow


def normed(rows: torch.Tensor, norm: NormWeights | None) -> torch.Tensor:
    """Apply an RMS norm or a layer norm along the last dimension, or nothing if `norm` is None."""
    if norm is None:
        return rows
    if norm.bias is None:
        return functional.rms_norm(rows, list(norm.weight.shape), norm.weight, norm.epsilon)
    return functional.layer_norm(rows, norm.weight.shape, norm.weight, norm.bias, norm.epsilon)


def as_cached(entries: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round keys and values to the KV cache's type. FP8 has no infinity, so what is too large becomes its largest."""
    if dtype == torch.float8_e4m3fn:
        entries = entries.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return entries.to(dtype)


def softmax_with_sinks(scores: torch.Tensor, visible: torch.Tensor, sinks: torch.Tensor | None) -> torch.Tensor:
    """Return the attention weights of the visible entries. A sink is one more score, whose weight is dropped.

    `scores` is [queries, heads, entries] and is overwritten; `visible` is [queries, entries]; `sinks` is [heads].
    """
    scores.masked_fill_(~visible[:, None], -torch.inf)
    if sinks is None:
        return scores.softmax(-1)
    sink_scores = sinks[:, None].expand(len(scores), -1, 1)
    return torch.cat([scores, sink_scores], dim=-1).softmax(-1)[..., :-1]


def penalise(logits: torch.Tensor, counts: torch.Tensor, rows: Sequence[PenalisedRow]) -> None:
    """Do what `Kernels.penalise` describes, touching only the tokens that have occurred."""
    for row, slot, sampling in rows:
        seen = counts[slot].nonzero()[:, 0]
        in_reply = counts[slot, seen] // 2
        scores = logits[row, seen]
        scores = torch.where(scores > 0, scores / sampling.repetition_penalty, scores * sampling.repetition_penalty)
        logits[row, seen] = scores - (
            sampling.presence_penalty * (in_reply > 0) + sampling.frequency_penalty * in_reply
        )
