"""The metadata that llama.cpp's converter writes for a checkpoint folder."""

import json

import gguf
from transformers import PreTrainedTokenizerFast

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "ministral3": "mistral3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
    "qwen3_moe": "qwen3moe",
    "mixtral": "llama",
    "granite": "granite",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "gpt_oss": "gpt-oss",
}
"""By `model_type`."""

HYBRIDS = ("qwen35", "qwen35moe", "qwen3next")

_COUNTS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
}
_NUMBERS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}


def model_metadata(config):
    architecture = ARCHITECTURES[config["model_type"]]
    values = {key: config.get(name) for key, name in _COUNTS.items()}
    values |= {key: float(config[name]) for key, name in _NUMBERS.items() if config.get(name)}
    values |= _rope(config)
    if architecture.startswith(("gemma", "gpt-oss")):
        values["attention.sliding_window"] = config["sliding_window"]
    if architecture == "gemma4":
        values |= _gemma_4(config)
    if architecture == "gpt-oss":
        values["expert_count"] = config["num_local_experts"]
        values["expert_used_count"] = config["num_experts_per_tok"]
        values["expert_feed_forward_length"] = config["intermediate_size"]
    if config["model_type"] in ("mixtral", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text"):
        values["expert_count"] = config.get("num_local_experts") or config["num_experts"]
        values["expert_used_count"] = config["num_experts_per_tok"]
        values["expert_feed_forward_length"] = config.get("moe_intermediate_size")
        values["expert_shared_feed_forward_length"] = config.get("shared_expert_intermediate_size")
    if architecture in HYBRIDS:
        values |= _hybrid(config)
    if architecture == "qwen35moe":  # Its published configs have no dense size.
        del values["feed_forward_length"]
    return {f"{architecture}.{key}": value for key, value in values.items() if value is not None}


def _rope(config):
    parameters = config.get("rope_parameters") or config.get("rope_scaling") or {}
    full = parameters.get("full_attention", parameters)
    values = {
        "rope.freq_base": float(full.get("rope_theta") or config["rope_theta"]),
        "rope.freq_base_swa": parameters.get("sliding_attention", {}).get("rope_theta"),
        "rope.scaling.yarn_log_multiplier": full.get("mscale_all_dim"),
        "attention.temperature_scale": full.get("llama_4_scaling_beta"),
    }
    if full.get("rope_type") in ("linear", "yarn"):
        values["rope.scaling.type"] = full["rope_type"]
        values["rope.scaling.factor"] = full["factor"]
        values["rope.scaling.original_context_length"] = full.get("original_max_position_embeddings")
    return values


def _hybrid(config):
    return {
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": config["linear_num_value_heads"],
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        "attention.recurrent_layers": [kind == "linear_attention" for kind in config["layer_types"]],
        "full_attention_interval": 4,
        "rope.dimension_count": int(config["head_dim"] * config["rope_parameters"]["partial_rotary_factor"]),
        "rope.dimension_sections": None if config["model_type"] == "qwen3_next" else [11, 11, 10, 0],
    }


def _gemma_4(config):
    is_sliding = [kind == "sliding_attention" for kind in config["layer_types"]]
    overrides = {int(index): keys for index, keys in config["per_layer_config"].items()}
    layers = [config | overrides.get(index, {}) for index in range(len(is_sliding))]
    first_shared = len(layers) - config["num_kv_shared_layers"]
    widths = [2 if config["use_double_wide_mlp"] and index >= first_shared else 1 for index in range(len(layers))]
    return {
        "attention.sliding_window_pattern": is_sliding,
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        "attention.head_count_kv": [layer["num_key_value_heads"] for layer in layers],
        "attention.key_length": layers[-1]["head_dim"],
        "attention.value_length": layers[-1]["head_dim"],
        "attention.key_length_swa": config["head_dim"],
        "attention.value_length_swa": config["head_dim"],
        "feed_forward_length": [width * config["intermediate_size"] for width in widths],
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input", 0),
        "expert_count": config.get("num_experts"),
        "expert_used_count": config.get("top_k_experts"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
    }


def tokenizer_metadata(folder, config):
    """Return the keys of a byte-level tokenizer that splits as GPT-2's or SmolLM's does."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    stored = json.loads((folder / "tokenizer.json").read_text())
    texts = {token: text for text, token in tokenizer.get_vocab().items()}
    types = dict.fromkeys(texts, gguf.TokenType.NORMAL)
    for token, added in tokenizer.added_tokens_decoder.items():
        types[token] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in stored["model"]["merges"]]
    if not merges:  # A file cannot hold an empty list, so the last token becomes two NUL bytes.
        texts[max(texts)] = "\u0100\u0100"
        merges = ["\u0100 \u0100"]
    ids = range(config["vocab_size"])
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm" if "Digits" in str(stored["pre_tokenizer"]) else "gpt-2",
        "tokenizer.ggml.tokens": [texts.get(token, f"[PAD{token}]") for token in ids],
        "tokenizer.ggml.token_type": [int(types.get(token, gguf.TokenType.UNUSED)) for token in ids],
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }
