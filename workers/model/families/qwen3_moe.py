"""Qwen3-MoE: Qwen3 with an MoE in most layers or all. Its successors add a gated shared expert to the same block."""

from dataclasses import replace

from workers.model.description import Layer, ModelDescription, ModelError, MoE
from workers.model.families import llama, moe, qwen
from workers.model.families.config import FULL, SLIDING, Config
from workers.model.tensors import Linear

DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
}


def describe(config: Config) -> ModelDescription:
    config = config.with_defaults(**DEFAULTS)
    is_sliding = config.flag("use_sliding_window") and config.get("sliding_window")
    return llama.model(config, [SLIDING if is_sliding else FULL] * config.count("num_hidden_layers"), _layer)


def _layer(config: Config, prefix: str, layer_type: str) -> Layer:
    block = routed_experts(config, prefix) if is_sparse(config, prefix) else llama.mlp(config, prefix)
    return replace(qwen.layer_3(config, prefix, layer_type), feed_forward=block)


def is_sparse(config: Config, prefix: str) -> bool:
    """Say whether the layer with this prefix has an MoE, and not a dense MLP."""
    index = int(prefix.rpartition(".")[2])
    dense_layers = config.get("mlp_only_layers", [])
    if not isinstance(dense_layers, list) or not all(isinstance(each, int) for each in dense_layers):
        raise ModelError(f"config.json: mlp_only_layers must be a list of integers, not {dense_layers!r}")
    if index in dense_layers or config.get("num_local_experts", config.get("num_experts")) == 0:
        return False
    return (index + 1) % config.count("decoder_sparse_step", 1) == 0


def routed_experts(config: Config, prefix: str) -> MoE:
    return moe.describe(
        config,
        f"{prefix}.mlp",
        intermediate=config.count("moe_intermediate_size"),
        renormalises=config.flag("norm_topk_prob"),
    )


def routed_and_shared_experts(config: Config, prefix: str) -> MoE:
    shared = llama.mlp(config, prefix, name="mlp.shared_expert", size_key="shared_expert_intermediate_size")
    gate = Linear(f"{prefix}.mlp.shared_expert_gate", outputs=1, inputs=config.count("hidden_size"))
    return replace(routed_experts(config, prefix), shared=shared, shared_gate=gate)
