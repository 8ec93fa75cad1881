"""Small formulas in plain PyTorch that several blocks and back ends share."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from workers.kernels.interface import NormWeights, PenalisedRow
from workers.model.sharding import FP8_SCALE_BYTES, FP8_TOP_LEVELS


def normed(rows: torch.Tensor, norm: NormWeights | None) -> torch.Tensor:
    """Apply an RMS norm or a layer norm along the last dimension, or nothing if `norm` is None."""
    if norm is None:
        return rows
    if norm.bias is None:
        return functional.rms_norm(rows, list(norm.weight.shape), norm.weight, norm.epsilon)
    return functional.layer_norm(rows, norm.weight.shape, norm.weight, norm.bias, norm.epsilon)


def to_fp8_entries(keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return each head's key and value in FP8, and then their two scales."""
    fp8 = torch.finfo(torch.float8_e4m3fn)
    pairs = torch.stack([keys, values], dim=-2)
    largest = pairs.abs().amax(dim=-1, keepdim=True).clamp(min=2.0**-100)
    candidates = torch.stack([largest / level for level in FP8_TOP_LEVELS])
    rounded = (pairs / candidates).clamp(fp8.min, fp8.max).to(torch.float8_e4m3fn).float() * candidates
    scales = candidates.gather(0, (rounded - pairs).square().sum(dim=-1, keepdim=True).argmin(dim=0, keepdim=True))[0]
    codes = (pairs / scales).clamp(fp8.min, fp8.max).to(torch.float8_e4m3fn)
    return torch.cat([codes.flatten(-2), scales.flatten(-2).view(codes.dtype)], dim=-1)


def from_fp8_entries(entries: torch.Tensor) -> torch.Tensor:
    """Return each head's key and value side by side, in float32."""
    pairs: torch.Tensor = entries[..., :-FP8_SCALE_BYTES].float().unflatten(-1, (2, -1))
    scales = entries[..., -FP8_SCALE_BYTES:].flatten().clone().view(torch.float32)
    return (pairs * scales.view(*pairs.shape[:-1], 1)).flatten(-2)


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
