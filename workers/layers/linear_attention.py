"""The Gated DeltaNet block. It does the projections, and one kernel does all that lies between them."""

import torch

from workers.kernels.interface import DeltaRuleLayer, Rows
from workers.layers.loader import WeightLoader
from workers.model.linear_attention import GatedDeltaNet
from workers.model.tensors import Norm

# The layer's regions of a state slot, in the order of `Shard.cache_layout`.
_STATE_REGION = 0
_HISTORY_REGION = 1


class GatedDeltaNetBlock:
    """Linear attention over this rank's value heads, with one fused input projection and its own pre-norm."""

    def __init__(self, net: GatedDeltaNet, norm: Norm, layer_index: int, loader: WeightLoader) -> None:
        self._kernels = loader.kernels
        self._norm = loader.norm(norm)
        self._input_proj = loader.linear(net.query, net.key, net.value, net.output_gate, net.beta, net.decay)
        self._layer = _load_layer(net, layer_index, loader)
        self._output_proj = loader.linear(net.output)

    def __call__(self, hidden_states: Rows) -> Rows:
        kernels = self._kernels
        projected = self._input_proj(kernels.norm(hidden_states, self._norm))  # [tokens, q | k | v | z | b | a]
        outputs = kernels.gated_delta_rule(projected, self._layer)  # [tokens, value heads * value_dim]
        return kernels.all_reduce(self._output_proj(outputs))  # [tokens, hidden]


def _load_layer(net: GatedDeltaNet, layer_index: int, loader: WeightLoader) -> DeltaRuleLayer:
    heads = loader.shard.delta_heads(net)
    read = loader.reader.table
    keep = loader.kernels.table
    all_keys = net.key_heads * net.key_dim
    queries, keys, values = (
        read(net.convolution).flatten(1).split([all_keys, all_keys, net.value_heads * net.value_dim])
    )
    channels = [
        queries.unflatten(0, (-1, net.key_dim))[heads.key_heads],
        keys.unflatten(0, (-1, net.key_dim))[heads.key_heads],
        values.unflatten(0, (-1, net.value_dim))[heads.value_heads],
    ]
    return DeltaRuleLayer(
        heads=heads,
        key_dim=net.key_dim,
        value_dim=net.value_dim,
        convolution=keep(torch.cat([part.flatten(0, 1) for part in channels]).T.contiguous()),
        decay_rates=keep(read(net.a_log)[heads.value_heads].exp()),
        dt_bias=keep(read(net.dt_bias)[heads.value_heads]),
        norm=loader.norm(net.norm),
        state=loader.layout.region(layer_index, _STATE_REGION),
        history=loader.layout.region(layer_index, _HISTORY_REGION),
    )
