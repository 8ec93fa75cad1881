"""Llama, and the pieces that later families put together in their own ways."""

from collections.abc import Callable, Sequence

from workers.model.description import Attention, FeedForward, Layer, ModelDescription, ModelError, RoPE, find
from workers.model.families import rope
from workers.model.families.config import FULL, SLIDING, Config
from workers.model.tensors import Linear, Norm


def describe(config: Config) -> ModelDescription:
    return model(config, [FULL] * config.count("num_hidden_layers"), layer)


def model(config: Config, kinds: Sequence[str], layer: Callable[[Config, str, str], Layer]) -> ModelDescription:
    """`layer` is given the config, the start of the layer's tensors' names, and its entry of `kinds`."""
    hidden, vocabulary = config.count("hidden_size"), config.count("vocab_size")
    layers = tuple(layer(config, f"model.layers.{index}", kind) for index, kind in enumerate(kinds))
    stretched = (int(rope.factor * rope.trained_length) for rope in find(layers, RoPE) if rope.ramp)
    return ModelDescription(
        # Those who switch YaRN on in a config seldom raise its length too.
        max_length=max([config.count("max_position_embeddings", 2048), *stretched]),
        embedding=Linear("model.embed_tokens", vocabulary, hidden),
        layers=layers,
        final_norm=norm(config, "model.norm"),
        head=None if config.get("tie_word_embeddings") else Linear("lm_head", vocabulary, hidden),
    )


def layer(config: Config, at: str, kind: str) -> Layer:
    first, second = norm(config, f"{at}.input_layernorm"), norm(config, f"{at}.post_attention_layernorm")
    return Layer(first, attention(config, at, kind), second, feed_forward(config, at))


def norm(config: Config, name: str | None, width: int | None = None) -> Norm:
    return Norm(name, width or config.count("hidden_size"), config.positive("rms_norm_eps", 1e-6))


def attention(config: Config, at: str, kind: str) -> Attention:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads, width = config.count("num_key_value_heads", heads), config.count("head_dim", hidden // heads)
    if heads % kv_heads:
        raise ModelError(f"config.json: {heads} attention heads cannot share {kv_heads} key-value heads evenly")
    bias = bool(config.get("attention_bias"))
    return Attention(
        heads,
        kv_heads,
        width,
        scale=width**-0.5,
        query=Linear(f"{at}.self_attn.q_proj", heads * width, hidden, bias),
        key=Linear(f"{at}.self_attn.k_proj", kv_heads * width, hidden, bias),
        value=Linear(f"{at}.self_attn.v_proj", kv_heads * width, hidden, bias),
        output=Linear(f"{at}.self_attn.o_proj", hidden, heads * width, bias),
        window=config.count("sliding_window") if kind == SLIDING else None,
        rope=rope.rope(rope.parameters(config, kind), width),
    )


def feed_forward(config: Config, at: str) -> FeedForward:
    hidden, inner, bias = config.count("hidden_size"), config.count("intermediate_size"), bool(config.get("mlp_bias"))
    return FeedForward(
        config.activation("hidden_act", "silu"),
        gate=Linear(f"{at}.mlp.gate_proj", inner, hidden, bias),
        up=Linear(f"{at}.mlp.up_proj", inner, hidden, bias),
        down=Linear(f"{at}.mlp.down_proj", hidden, inner, bias),
    )
