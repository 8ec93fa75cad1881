"""Gemma 4's assistant: a few narrow layers that have queries alone, and read the KV cache of their target."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from workers.model.description import Attention, ModelDescription, ModelError
from workers.model.families import gemma4
from workers.model.families.config import Config
from workers.model.families.quantised import with_quantisation
from workers.model.mtp import Assistant, TokenClusters
from workers.model.tensors import Linear, StoredAs, Table

TARGET_SIZES = {"gemma4_assistant": 1536, "gemma4_unified_assistant": 3840}
"""The model types, each with its default `backbone_hidden_size`."""


def describe(values: Mapping[str, Any], target: ModelDescription) -> ModelDescription:
    """Describe the assistant whose `config.json` holds `values`. Raise `ModelError` unless it fits `target`."""
    config = Config(values)
    text_config = Config(config.get("text_config", {})).with_values(
        num_kv_shared_layers=0,  # They all share, but with the target's layers.
        use_double_wide_mlp=False,
        tie_word_embeddings=config.flag("tie_word_embeddings", True),
    )
    text_config.refuse("hidden_size_per_layer_input", "enable_moe_block")
    text_config = text_config.with_values(hidden_size_per_layer_input=0)
    is_unified = values["model_type"] == "gemma4_unified_assistant"
    model = gemma4.describe_unified(text_config) if is_unified else gemma4.describe(text_config)

    if not _is_gemma_4(target):
        raise ModelError("the drafter is an assistant for Gemma 4, and the model is of another family")
    target_hidden = config.count("backbone_hidden_size", TARGET_SIZES[values["model_type"]])
    _check_same("backbone_hidden_size", target_hidden, target.hidden)
    _check_same("vocab_size", model.vocabulary, target.vocabulary)
    assistant = Assistant(
        input_projection=Linear("pre_projection", outputs=model.hidden, inputs=2 * target_hidden),
        output_projection=Linear("post_projection", outputs=target_hidden, inputs=model.hidden),
        clusters=_clusters(config, model) if config.flag("use_ordered_embeddings") else None,
    )
    layers = tuple(replace(layer, attention=_reading(layer.attention, target)) for layer in model.layers)
    model = replace(model, max_length=target.max_length, layers=layers, logit_cap=None, assistant=assistant)
    return with_quantisation(model, config)


def _is_gemma_4(model: ModelDescription) -> bool:
    """Tell the family by the norm of its values, which no other has."""
    return any(isinstance(attention, Attention) and attention.value_norm for attention in model.attentions)


def _reading(attention: object, target: ModelDescription) -> Attention:
    """Make a layer read the KV cache of the target's last layer of its type."""
    assert isinstance(attention, Attention)
    kind = "sliding-window" if attention.window else "full-attention"
    for index, source in reversed(list(enumerate(target.attentions))):
        if isinstance(source, Attention) and source.key and bool(source.window) == bool(attention.window):
            _check_same(f"head_dim in {kind} layers", attention.head_dim, source.head_dim)
            _check_same(f"number of KV heads in {kind} layers", attention.kv_heads, source.kv_heads)
            window = min(attention.window or 0, source.window or 0) or None  # The cache keeps no more.
            if window == 1:
                raise ModelError("an assistant needs a sliding_window of at least 2")
            return replace(
                attention, key=None, value=None, key_norm=None, value_norm=None, kv_source_layer=index, window=window
            )
    raise ModelError(f"the assistant has {kind} layers, and the model has none whose KV cache they could read")


def _clusters(config: Config, model: ModelDescription) -> TokenClusters:
    count = config.count("num_centroids", 2048)
    top_k = config.count("centroid_intermediate_top_k", 32)
    if model.vocabulary % count:
        raise ModelError(f"config.json: {model.vocabulary} tokens do not make {count} equal clusters (num_centroids)")
    if top_k > count:
        raise ModelError(f"config.json: centroid_intermediate_top_k is {top_k}, but num_centroids is only {count}")
    return TokenClusters(
        centroids=Linear("masked_embedding.centroids", outputs=count, inputs=model.hidden),
        token_ordering=Table("masked_embedding.token_ordering", (model.vocabulary,), stored_as=StoredAs.INTEGERS),
        top_k=top_k,
    )


def _check_same(what: str, own: int, targets: int) -> None:
    if own != targets:
        raise ModelError(f"the assistant was made for another model: its {what} is {own}, and the model's is {targets}")
