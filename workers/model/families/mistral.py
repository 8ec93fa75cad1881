"""Mistral and Ministral: Llama with a sliding window in every layer, unless the config says otherwise."""

from dataclasses import replace

from workers.model.description import Layer, ModelDescription
from workers.model.families import llama, rope
from workers.model.families.config import Config


def describe(config: Config) -> ModelDescription:
    config = config.with_defaults(sliding_window=4096, num_key_value_heads=8, max_position_embeddings=131_072)
    layer_types = config.layer_types(is_sliding=lambda _: bool(config.get("sliding_window")))
    return llama.model(config, layer_types, _layer)


def describe_3(config: Config) -> ModelDescription:
    """Describe Ministral 3, which differs only in its defaults."""
    config = config.with_defaults(sliding_window=None, head_dim=128, rms_norm_eps=1e-5, max_position_embeddings=262_144)
    return describe(config)


def _layer(config: Config, prefix: str, layer_type: str) -> Layer:
    attention = llama.attention(config, prefix, layer_type)
    rope_params = rope.parameters(config, layer_type)
    query_growth = rope_params.number("llama_4_scaling_beta", 0)
    if attention.rope and query_growth:
        scaled_rope = replace(
            attention.rope,
            query_growth=query_growth,
            original_max_positions=rope_params.count("original_max_position_embeddings"),
        )
        attention = replace(attention, rope=scaled_rope)
    return replace(llama.layer(config, prefix, layer_type), attention=attention)
