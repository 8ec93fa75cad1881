"""gpt-oss: attention sinks, and clamped experts whose gate and up outputs alternate."""

from dataclasses import replace
from functools import partial

from workers.model.description import Activation, ActivationKind, Layer, ModelDescription, MoE, MoERouter
from workers.model.families import llama
from workers.model.families.config import Config
from workers.model.tensors import FP4, ExpertMatrices, Linear, Table

DEFAULTS = {
    "head_dim": 64,
    "sliding_window": 128,
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131_072,
    "rope_theta": 150_000,
}
ROTARY = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


def describe(config: Config) -> ModelDescription:
    config = config.with_defaults(**DEFAULTS).with_values(rope_parameters=config.get("rope_parameters", ROTARY))
    return llama.model(config, config.layer_types(lambda index: index % 2 == 0), _layer)


def _layer(config: Config, at: str, kind: str) -> Layer:
    attention = llama.attention(config, at, kind)
    attention = replace(attention, sinks=Table(f"{at}.self_attn.sinks", (attention.heads,)))
    return replace(llama.layer(config, at, kind), attention=attention, feed_forward=_moe(config, at))


def _moe(config: Config, at: str) -> MoE:
    hidden, inner = config.count("hidden_size"), config.count("intermediate_size")
    count, packing = config.count("num_local_experts"), config.expert_packing()
    if packing not in (None, FP4):
        config.refuse("quantization_config")
    matrices = partial(ExpertMatrices, count=count, experts=range(count), packing=packing, bias=True, transposed=True)
    both = partial(matrices, f"{at}.mlp.experts.gate_up_proj", outputs=2 * inner, inputs=hidden)
    return MoE(
        MoERouter(Linear(f"{at}.mlp.router", count, hidden, bias=True), config.count("num_experts_per_tok", 4)),
        Activation(ActivationKind.SILU, config.positive("swiglu_limit", 7), 1.0, config.number("swiglu_alpha", 1.702)),
        gates=both(rows=range(0, 2 * inner, 2)),
        ups=both(rows=range(1, 2 * inner, 2)),
        downs=matrices(f"{at}.mlp.experts.down_proj", outputs=hidden, inputs=inner, rows=range(hidden)),
    )
