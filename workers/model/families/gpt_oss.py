"""gpt-oss: attention sinks, YaRN, and an MoE with clamped SwiGLU experts whose gate and up outputs are interleaved."""

from dataclasses import replace
from functools import partial

from workers.model.description import Activation, ActivationKind, Layer, ModelDescription, MoE, MoERouter
from workers.model.families import llama
from workers.model.families.config import Config
from workers.model.tensors import ExpertMatrices, Linear, Table

DEFAULTS = {
    "head_dim": 64,
    "sliding_window": 128,
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131_072,
    "rope_theta": 150_000,
}
DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


def describe(config: Config) -> ModelDescription:
    config = config.with_defaults(**DEFAULTS).with_values(rope_parameters=config.get("rope_parameters", DEFAULT_ROPE))
    layer_types = config.layer_types(is_sliding=lambda index: index % 2 == 0)
    return llama.model(config, layer_types, _layer)


def _layer(config: Config, prefix: str, layer_type: str) -> Layer:
    attention = llama.attention(config, prefix, layer_type)
    attention = replace(attention, sinks=Table(f"{prefix}.self_attn.sinks", shape=(attention.heads,)))
    return replace(llama.layer(config, prefix, layer_type), attention=attention, feed_forward=_moe(config, prefix))


def _moe(config: Config, prefix: str) -> MoE:
    hidden = config.count("hidden_size")
    intermediate = config.count("intermediate_size")
    num_experts = config.count("num_local_experts")
    experts = partial(ExpertMatrices, count=num_experts, experts=range(num_experts), bias=True, transposed=True)
    gate_up = partial(experts, f"{prefix}.mlp.experts.gate_up_proj", outputs=2 * intermediate, inputs=hidden)
    return MoE(
        router=MoERouter(
            linear=Linear(f"{prefix}.mlp.router", outputs=num_experts, inputs=hidden, bias=True),
            top_k=config.count("num_experts_per_tok", 4),
        ),
        activation=Activation(
            ActivationKind.SILU,
            limit=config.positive("swiglu_limit", 7),
            offset=1.0,
            sharpness=config.number("swiglu_alpha", 1.702),
        ),
        gates=gate_up(rows=range(0, 2 * intermediate, 2)),
        ups=gate_up(rows=range(1, 2 * intermediate, 2)),
        downs=experts(f"{prefix}.mlp.experts.down_proj", outputs=hidden, inputs=intermediate, rows=range(hidden)),
    )
