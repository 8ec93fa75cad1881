"""Granite: Llama with multipliers on the embedding, the attention scores, each block's output and the logits."""

from dataclasses import replace

from workers.model.description import Layer, ModelDescription
from workers.model.families import llama
from workers.model.families.config import FULL, Config


def describe(config: Config) -> ModelDescription:
    model = llama.model(config, [FULL] * config.count("num_hidden_layers"), _layer)
    # The final norm's scale divides the logits.
    final_norm = replace(llama.norm(config, "model.norm"), scale=1 / config.positive("logits_scaling", 1))
    return replace(model, embedding_scale=config.number("embedding_multiplier", 1), final_norm=final_norm)


def _layer(config: Config, prefix: str, layer_type: str) -> Layer:
    layer = llama.layer(config, prefix, layer_type)
    attention = llama.attention(config, prefix, layer_type)
    return replace(
        layer,
        attention=replace(attention, scale=config.number("attention_multiplier", 1)),
        update_scale=config.number("residual_multiplier", 1),
    )
