"""Gemma 4: wider heads in full layers, last layers that read earlier ones' entries, per-layer embeddings, experts."""

from dataclasses import replace
from functools import partial

from workers.model.description import (
    Attention,
    FeedForward,
    Layer,
    LayerEmbeddings,
    LayerInput,
    ModelDescription,
    ModelError,
    MoE,
    MoENorms,
    MoERouter,
)
from workers.model.families import gemma, llama
from workers.model.families.config import FULL, SLIDING, Config
from workers.model.tensors import ExpertMatrices, Linear, Table

DEFAULTS = gemma.DEFAULTS | {
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "max_position_embeddings": 131_072,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
}
ROTARY = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


def describe_unified(config: Config) -> ModelDescription:
    config = config.with_values(hidden_size_per_layer_input=0, enable_moe_block=False)
    return describe(config.with_defaults(sliding_window=1024, max_position_embeddings=262_144))


def describe(config: Config) -> ModelDescription:
    config = config.with_defaults(**DEFAULTS).with_values(rope_parameters=config.get("rope_parameters", ROTARY))
    if config.get("use_bidirectional_attention") != "vision":  # which concerns only images
        config.refuse("use_bidirectional_attention")
    kinds = [*config.layer_types(lambda index: (index + 1) % 6 != 0)[:-1], FULL]
    owners = len(kinds) - config.get("num_kv_shared_layers", 0)
    last_owner = {kind: index for index, kind in enumerate(kinds[: max(owners, 0)])}
    if last_owner.keys() != set(kinds):
        raise ModelError("config.json: num_kv_shared_layers leaves a type of layer with no keys and values to read")

    def layer(config: Config, at: str, kind: str) -> Layer:
        index = int(at.rpartition(".")[2])
        config = config.with_values(**_own_keys(config, index, kind))
        return _layer(config, at, kind, reads=last_owner[kind] if index >= owners else None)

    model = gemma.model(config, kinds, layer)
    if not (width := config.get("hidden_size_per_layer_input")):
        return model
    extra = LayerEmbeddings(
        Linear("model.embed_tokens_per_layer", config.count("vocab_size_per_layer_input"), len(kinds) * width),
        Linear("model.per_layer_model_projection", len(kinds) * width, model.hidden),
        llama.norm(config, "model.per_layer_projection_norm", width),
    )
    return replace(model, layer_embeddings=extra)


def _own_keys(config: Config, index: int, kind: str) -> dict[str, int]:
    if (listed := config.get("per_layer_config")) is not None:
        return next((dict(keys) for layer, keys in listed.items() if int(layer) == index), {})
    if kind == SLIDING:
        return {}
    fewer = config.get("attention_k_eq_v") and config.get("num_global_key_value_heads")
    kv_heads = fewer or config.count("num_key_value_heads")
    return {"head_dim": config.count("global_head_dim", 512), "num_key_value_heads": kv_heads}


def _layer(config: Config, at: str, kind: str, reads: int | None) -> Layer:
    hidden, norm = config.count("hidden_size"), partial(llama.norm, config)
    if reads is not None and config.get("use_double_wide_mlp"):
        config = config.with_values(intermediate_size=2 * config.count("intermediate_size"))
    dense = llama.feed_forward(config, at)
    layer = gemma.sandwich(at, _attention(config, at, kind, reads), dense, norm)
    if config.get("enable_moe_block"):
        layer = replace(layer, feed_forward=_moe(config, at, dense))
    if width := config.get("hidden_size_per_layer_input"):
        gate = Linear(f"{at}.per_layer_input_gate", width, hidden)
        output = Linear(f"{at}.per_layer_projection", hidden, width)
        layer = replace(
            layer, input=LayerInput(dense.activation, gate, output, norm(f"{at}.post_per_layer_input_norm"))
        )
    return replace(layer, scale=Table(f"{at}.layer_scalar", (1,)))


def _attention(config: Config, at: str, kind: str, reads: int | None) -> Attention:
    plain = llama.attention(config, at, kind)
    norm = partial(llama.norm, config, width=plain.head_dim)
    attention = replace(plain, scale=1.0, query_norm=norm(f"{at}.self_attn.q_norm"))
    if reads is not None:
        return replace(attention, key=None, value=None, reads=reads)
    value = plain.key if kind == FULL and config.get("attention_k_eq_v") else plain.value
    return replace(attention, value=value, key_norm=norm(f"{at}.self_attn.k_norm"), value_norm=norm(None))


def _moe(config: Config, at: str, dense: FeedForward) -> MoE:
    hidden, inner = config.count("hidden_size"), config.count("moe_intermediate_size")
    count, norm = config.count("num_experts"), partial(llama.norm, config)
    matrices = partial(ExpertMatrices, count=count, experts=range(count), packing=config.expert_packing())
    both = partial(matrices, f"{at}.experts.gate_up_proj", outputs=2 * inner, inputs=hidden)
    scales = Table(f"{at}.router.per_expert_scale", (count,))
    return MoE(
        MoERouter(Linear(f"{at}.router.proj", count, hidden), config.count("top_k_experts"), expert_scales=scales),
        dense.activation,
        gates=both(rows=range(inner)),
        ups=both(rows=range(inner, 2 * inner)),
        downs=matrices(f"{at}.experts.down_proj", outputs=hidden, inputs=inner, rows=range(hidden)),
        shared=dense,
        norms=MoENorms(
            router=replace(norm(f"{at}.router"), weight="scale", scale=hidden**-0.5),
            experts=norm(f"{at}.pre_feedforward_layernorm_2"),
            experts_output=norm(f"{at}.post_feedforward_layernorm_2"),
            shared_output=norm(f"{at}.post_feedforward_layernorm_1"),
        ),
    )
