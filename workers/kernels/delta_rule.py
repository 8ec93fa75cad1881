"""The gated delta rule in plain PyTorch, token by token as `GatedDeltaNet` states it. It is the reference's kernel."""

from collections.abc import Callable

import torch
from torch.nn import functional

from kvcache.layout import Region
from kvcache.slabs import Slabs
from workers.batch import NO_STATE
from workers.kernels.formulas import normed
from workers.kernels.host_batch import HostBatch
from workers.kernels.interface import L2_NORM_EPSILON, DeltaRuleLayer


def gated_delta_rule(
    projected: torch.Tensor, layer: DeltaRuleLayer, *, batch: HostBatch, slabs: Slabs, progressed: Callable[[], None]
) -> torch.Tensor:
    """Do what `Kernels.gated_delta_rule` describes."""
    assert batch.states
    heads = len(layer.heads.value_heads)
    mixed, gates, beta, decay = projected.split([layer.channels, heads * layer.value_dim, heads, heads], dim=1)
    beta = beta.sigmoid()
    decay = (-layer.decay_rates * functional.softplus(decay + layer.dt_bias)).exp()

    outputs = []
    for rows in batch.states.segments():
        progressed()
        source = int(batch.states.sources[rows.start])
        target = slabs.page(int(batch.states.targets[rows.start]))
        history = _read(slabs, source, layer.history, like=projected).view(-1, layer.channels)
        state = _read(slabs, source, layer.state, like=projected).view(heads, layer.key_dim, layer.value_dim)
        inputs = torch.cat([history, mixed[rows]])
        convolved = (inputs.unfold(0, len(layer.convolution), 1) * layer.convolution.T).sum(dim=-1)
        queries, keys, values = _split_heads(functional.silu(convolved), layer)
        for query, key, value, strength, kept in zip(queries, keys, values, beta[rows], decay[rows], strict=True):
            state *= kept[:, None, None]
            correction = strength[:, None, None] * (value - key @ state)  # [heads, 1, value_dim]
            state += key.mT * correction
            outputs.append(query @ state)
        target[layer.history.start : layer.history.stop] = inputs[len(inputs) - len(history) :].flatten()
        target[layer.state.start : layer.state.stop] = state.flatten()
    return normed(torch.stack(outputs), layer.norm).flatten(1) * functional.silu(gates)


def _read(slabs: Slabs, slot: int, region: Region, like: torch.Tensor) -> torch.Tensor:
    if slot == NO_STATE:
        return like.new_zeros(region.stop - region.start)
    return slabs.page(slot)[region.start : region.stop].clone()


def _split_heads(convolved: torch.Tensor, layer: DeltaRuleLayer) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the scaled query, the key and the value of each value head, each as [tokens, heads, 1, its size]."""
    key_channels = 2 * len(layer.heads.key_heads) * layer.key_dim
    paired = convolved[:, :key_channels].unflatten(1, (2, -1, 1, layer.key_dim))
    paired = paired * (paired.square().sum(dim=-1, keepdim=True) + L2_NORM_EPSILON).rsqrt()
    queries, keys = paired[:, :, list(layer.heads.key_head_of)].unbind(1)
    return queries * layer.key_dim**-0.5, keys, convolved[:, key_channels:].unflatten(1, (-1, 1, layer.value_dim))
