"""Mixtral: Mistral with an MoE in place of each MLP."""

from dataclasses import replace

from workers.model.description import Layer, ModelDescription
from workers.model.families import llama, moe
from workers.model.families.config import FULL, SLIDING, Config

DEFAULTS = {
    "num_key_value_heads": 8,
    "intermediate_size": 14_336,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1_000_000,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}

RENAMES = (
    (r"\.mlp\.", ".block_sparse_moe."),
    (r"(\.experts\.\d+)\.gate_proj\.", r"\1.w1."),
    (r"(\.experts\.\d+)\.down_proj\.", r"\1.w2."),
    (r"(\.experts\.\d+)\.up_proj\.", r"\1.w3."),
)
"""From the names of transformers' modules, which adapters and some tools save, to the published ones."""


def describe(config: Config) -> ModelDescription:
    config = config.with_defaults(**DEFAULTS)
    layer_types = [SLIDING if config.get("sliding_window") else FULL] * config.count("num_hidden_layers")
    return replace(llama.model(config, layer_types, _layer), renames=RENAMES)


def _layer(config: Config, prefix: str, layer_type: str) -> Layer:
    experts = moe.describe(
        config,
        f"{prefix}.block_sparse_moe",
        intermediate=config.count("intermediate_size"),
        projections=("w1", "w3", "w2"),
    )
    return replace(llama.layer(config, prefix, layer_type), feed_forward=experts)
