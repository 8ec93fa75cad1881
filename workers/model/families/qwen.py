"""Qwen2 is Llama with QKV biases, and Qwen3 is Llama with QK-norm. Their later layers may have a sliding window."""

from dataclasses import replace

from workers.model.description import Layer, ModelDescription
from workers.model.families import llama
from workers.model.families.config import Config


def describe_2(config: Config) -> ModelDescription:
    return _model(config.with_values(attention_bias=True), _layer_2)


def describe_3(config: Config) -> ModelDescription:
    return _model(config.with_defaults(head_dim=128), layer_3)


def _model(config: Config, describe_layer: llama.DescribeLayer) -> ModelDescription:
    config = config.with_defaults(sliding_window=4096, max_window_layers=28, max_position_embeddings=32_768)
    if not (config.get("use_sliding_window") and config.get("sliding_window")):
        config = config.with_values(layer_types=None, max_window_layers=config.count("num_hidden_layers"))
    layer_types = config.layer_types(is_sliding=lambda index: index >= config.get("max_window_layers"))
    return llama.model(config, layer_types, describe_layer)


def _layer_2(config: Config, prefix: str, layer_type: str) -> Layer:
    attention = llama.attention(config, prefix, layer_type)
    attention = replace(attention, output=replace(attention.output, bias=False))
    return replace(llama.layer(config, prefix, layer_type), attention=attention)


def layer_3(config: Config, prefix: str, layer_type: str) -> Layer:
    attention = llama.attention(config, prefix, layer_type)
    attention = replace(
        attention,
        query_norm=llama.norm(config, f"{prefix}.self_attn.q_norm", attention.head_dim),
        key_norm=llama.norm(config, f"{prefix}.self_attn.k_norm", attention.head_dim),
    )
    return replace(llama.layer(config, prefix, layer_type), attention=attention)
