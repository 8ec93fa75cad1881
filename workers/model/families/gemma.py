"""Gemma 2 and 3: Llama's matrices, with window layers and a norm on either side of each block."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from workers.model.description import Attention, FeedForward, Layer, ModelDescription
from workers.model.families import llama
from workers.model.families.config import FULL, SLIDING, Config
from workers.model.tensors import Norm

DEFAULTS = {  # a multimodal checkpoint's config leaves all of these out
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def describe_2(config: Config) -> ModelDescription:
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    return _model(config.with_defaults(**DEFAULTS, **caps, vocab_size=256_000, max_position_embeddings=8192), 2, _layer)


def describe_3(config: Config) -> ModelDescription:
    config = config.with_defaults(**DEFAULTS, vocab_size=262_208, max_position_embeddings=131_072)
    given = config.get("rope_parameters", {})
    full = {"rope_theta": config.get("rope_theta", 1e6)} | given.get(FULL, {}) | config.get("rope_scaling", {})
    sliding = {"rope_theta": config.get("rope_local_base_freq", 1e4)} | given.get(SLIDING, {})
    config = config.with_values(rope_parameters={FULL: full, SLIDING: sliding}, rope_scaling=None)
    config = config.with_values(attn_logit_softcapping=None)  # stored in these files too, but never applied
    return _model(config, config.count("sliding_window_pattern", 6), _layer_3)


def model(config: Config, kinds: Sequence[str], layer: Callable[[Config, str, str], Layer]) -> ModelDescription:
    """What all Gemmas do around their layers."""
    plain = llama.model(
        config.with_values(hidden_act=config.get("hidden_activation", "gelu_pytorch_tanh")), kinds, layer
    )
    cap = config.number("final_logit_softcapping", 0) or None
    return replace(plain, embedding_scale=plain.hidden**0.5, logit_cap=cap, overflows_float16=True)


def sandwich(at: str, attention: Attention, feed_forward: FeedForward, norm: Callable[[str], Norm]) -> Layer:
    return Layer(
        norm(f"{at}.input_layernorm"),
        attention,
        norm(f"{at}.pre_feedforward_layernorm"),
        feed_forward,
        attention_output_norm=norm(f"{at}.post_attention_layernorm"),
        feed_forward_output_norm=norm(f"{at}.post_feedforward_layernorm"),
    )


def _model(config: Config, period: int, layer: Callable[[Config, str, str], Layer]) -> ModelDescription:
    config.refuse("use_bidirectional_attention")
    kinds = config.layer_types(lambda index: (index + 1) % period != 0)
    return replace(model(config, kinds, layer), final_norm=_norm(config, "model.norm"))


def _norm(config: Config, name: str, width: int | None = None) -> Norm:
    return replace(llama.norm(config, name, width), weight_offset=1.0)


def _layer(config: Config, at: str, kind: str, query_norm: Norm | None = None, key_norm: Norm | None = None) -> Layer:
    attention = replace(
        llama.attention(config, at, kind),
        scale=config.positive("query_pre_attn_scalar") ** -0.5,
        soft_cap=config.number("attn_logit_softcapping", 0) or None,
        query_norm=query_norm,
        key_norm=key_norm,
    )
    return sandwich(at, attention, llama.feed_forward(config, at), lambda name: _norm(config, name))


def _layer_3(config: Config, at: str, kind: str) -> Layer:
    norms = (_norm(config, f"{at}.self_attn.{part}_norm", config.count("head_dim")) for part in "qk")
    return _layer(config, at, kind, *norms)
