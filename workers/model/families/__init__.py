"""Model families. Each maps its `config.json` and weight names onto a `ModelDescription`."""

from collections.abc import Callable, Mapping
from typing import Any

from workers.model.description import ModelDescription, ModelError
from workers.model.families import (
    bert,
    deepseek_v4,
    gemma,
    gemma4,
    gemma4_assistant,
    gpt2,
    gpt_neo,
    gpt_oss,
    granite,
    llama,
    mistral,
    mixtral,
    qwen,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
)
from workers.model.families.config import Config, reading_config
from workers.model.families.quantised import with_quantisation

FAMILIES: dict[str, Callable[[Config], ModelDescription]] = {
    "bert": bert.describe,
    "camembert": bert.describe_roberta,
    "deepseek_v4": deepseek_v4.describe,
    "gemma2": gemma.describe_2,
    "gemma3_text": gemma.describe_3,
    "gemma4_text": gemma4.describe,
    "gemma4_unified_text": gemma4.describe_unified,
    "gpt2": gpt2.describe,
    "gpt_neo": gpt_neo.describe,
    "gpt_oss": gpt_oss.describe,
    "granite": granite.describe,
    "llama": llama.describe,
    "ministral": mistral.describe,
    "ministral3": mistral.describe_3,
    "mistral": mistral.describe,
    "mixtral": mixtral.describe,
    "qwen2": qwen.describe_2,
    "qwen3": qwen.describe_3,
    "qwen3_5_moe_text": qwen3_5.describe_moe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_moe": qwen3_moe.describe,
    "qwen3_next": qwen3_next.describe,
    "roberta": bert.describe_roberta,
    "xlm-roberta": bert.describe_roberta,
}

MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
"""Multimodal checkpoints, of which only the text model is served, with the family of one that names none."""


def describe(values: Mapping[str, Any]) -> ModelDescription:
    """Describe the model whose `config.json` holds `values`. Raise `ModelError` if it cannot be served."""
    family = values.get("model_type")
    with reading_config(family):
        if family in MULTIMODAL:
            return describe(_text_config(values, default_family=MULTIMODAL[family]))
        if family in gemma4_assistant.TARGET_SIZES:
            raise ModelError(
                f"a {family} cannot generate by itself. Serve the Gemma 4 model that it was made for, and give the "
                "assistant as the `model` of its speculative_config, with method mtp"
            )
        if family not in FAMILIES:
            supported = ", ".join(sorted(FAMILIES | MULTIMODAL))
            raise ModelError(f"model_type {family!r} is not supported; these are: {supported}")
        config = Config(values)
        model = FAMILIES[family](config)
        if config.get("is_causal") is False and not model.pooler:
            raise ModelError("config.json: is_causal false is not supported")
        return with_quantisation(model, config)


def _text_config(values: Mapping[str, Any], default_family: str) -> dict[str, Any]:
    """Return the config of a multimodal checkpoint's text model, with the keys that it inherits."""
    keys = ("quantization_config", "compression_config", "tie_word_embeddings")
    inherited = {key: values[key] for key in keys if key in values}
    text_config: dict[str, Any] = {"model_type": default_family} | inherited | values["text_config"]
    if values.get("tie_word_embeddings"):  # Either level may tie the LM head.
        text_config["tie_word_embeddings"] = True
    return text_config
