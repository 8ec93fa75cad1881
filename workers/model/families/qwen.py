"""Qwen2 has biases on queries, keys and values; Qwen3 norms queries and keys. Their later layers may slide."""

from collections.abc import Callable
from dataclasses import replace

from workers.model.description import Layer, ModelDescription
from workers.model.families import llama
from workers.model.families.config import Config


def describe_2(config: Config) -> ModelDescription:
    return _model(config.with_values(attention_bias=True), _layer_2)


def describe_3(config: Config) -> ModelDescription:
    return _model(config.with_defaults(head_dim=128), _layer_3)


def _model(config: Config, layer: Callable[[Config, str, str], Layer]) -> ModelDescription:
    config = config.with_defaults(sliding_window=4096, max_window_layers=28, max_position_embeddings=32_768)
    if not (config.get("use_sliding_window") and config.get("sliding_window")):
        config = config.with_values(layer_types=None, max_window_layers=config.count("num_hidden_layers"))
    return llama.model(config, config.layer_types(lambda index: index >= config.get("max_window_layers")), layer)


def _layer_2(config: Config, at: str, kind: str) -> Layer:
    attention = llama.attention(config, at, kind)
    attention = replace(attention, output=replace(attention.output, bias=False))
    return replace(llama.layer(config, at, kind), attention=attention)


def _layer_3(config: Config, at: str, kind: str) -> Layer:
    attention = llama.attention(config, at, kind)
    query, key = (llama.norm(config, f"{at}.self_attn.{part}_norm", attention.head_dim) for part in "qk")
    return replace(llama.layer(config, at, kind), attention=replace(attention, query_norm=query, key_norm=key))
