"""Mistral and Ministral: Llama, in which every layer slides unless the config says otherwise."""

from dataclasses import replace

from workers.model.description import Layer, ModelDescription
from workers.model.families import llama, rope
from workers.model.families.config import Config


def describe(config: Config) -> ModelDescription:
    config = config.with_defaults(sliding_window=4096, num_key_value_heads=8, max_position_embeddings=131_072)
    return llama.model(config, config.layer_types(lambda _: bool(config.get("sliding_window"))), _layer)


def describe_3(config: Config) -> ModelDescription:
    defaults = {"sliding_window": None, "head_dim": 128, "rms_norm_eps": 1e-5, "max_position_embeddings": 262_144}
    return describe(config.with_defaults(**defaults))


def _layer(config: Config, at: str, kind: str) -> Layer:
    attention, keys = llama.attention(config, at, kind), rope.parameters(config, kind)
    if attention.rope and (growth := keys.number("llama_4_scaling_beta", 0)):
        length = keys.count("original_max_position_embeddings")
        attention = replace(attention, rope=replace(attention.rope, query_growth=growth, trained_length=length))
    return replace(llama.layer(config, at, kind), attention=attention)
