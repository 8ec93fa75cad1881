"""Qwen3-Next: the layers of Qwen3.5-MoE, but with Gated DeltaNet's input projections fused, key head by key head."""

from dataclasses import replace
from itertools import accumulate, pairwise

from workers.model.description import DenseMLP, ModelDescription, MoE
from workers.model.families import llama, qwen3_5, qwen3_moe
from workers.model.families.config import Config
from workers.model.linear_attention import GatedDeltaNet
from workers.model.tensors import Interleaving, Linear

DEFAULTS = qwen3_5.MOE_DEFAULTS | {
    "intermediate_size": 5632,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
}


def describe(config: Config) -> ModelDescription:
    return qwen3_5.model(config.with_defaults(**DEFAULTS), _delta_net, _feed_forward)


def _feed_forward(config: Config, prefix: str) -> DenseMLP | MoE:
    if qwen3_moe.is_sparse(config, prefix):
        return qwen3_moe.routed_and_shared_experts(config, prefix)
    return llama.mlp(config, prefix)


def _delta_net(config: Config, prefix: str) -> GatedDeltaNet:
    net = qwen3_5.delta_net(config, prefix)
    group = net.value_heads // net.key_heads
    values = group * net.value_dim

    def fused(name: str, *sizes: int) -> list[Linear]:
        """Describe the projections in a matrix that has, for each key head, so many rows of each in turn."""
        period = sum(sizes)
        whole = Linear(f"{prefix}.linear_attn.{name}", outputs=net.key_heads * period, inputs=net.query.inputs)
        bounds = pairwise(accumulate(sizes, initial=0))
        return [replace(whole, interleaving=Interleaving(period, own=range(start, stop))) for start, stop in bounds]

    query, key, value, output_gate = fused("in_proj_qkvz", net.key_dim, net.key_dim, values, values)
    beta, decay = fused("in_proj_ba", group, group)
    return replace(net, query=query, key=key, value=value, output_gate=output_gate, beta=beta, decay=decay)
