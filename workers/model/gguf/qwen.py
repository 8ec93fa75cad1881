"""How GGUF holds the Qwen models that have experts or Gated DeltaNet layers. Its converters have varied in that."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from workers.model.description import ModelError
from workers.model.families.config import FULL
from workers.model.families.qwen3_5 import LINEAR
from workers.model.gguf.metadata import ConfigValues, Metadata
from workers.model.linear_attention import GatedDeltaNet
from workers.model.tensors import Linear, Table

NEGATED_DECAY_RATES = "ssm_a"
"""The tensor of a layer that holds -exp(A_log). The reader turns it back."""


def moe_keys(metadata: Metadata) -> ConfigValues:
    """Map the keys of the experts. As in llama.cpp, every layer has them, and their weights are renormalised."""
    return {
        "num_experts": metadata["expert_count"],
        "num_experts_per_tok": metadata["expert_used_count"],
        "moe_intermediate_size": metadata.for_all_layers("expert_feed_forward_length"),
        "norm_topk_prob": True,
    } | metadata.renamed(shared_expert_intermediate_size="expert_shared_feed_forward_length")


def hybrid_keys(metadata: Metadata) -> ConfigValues:
    """Map the keys of Gated DeltaNet. Files tell the layers' types in three ways, so those come from the tensors."""
    value_heads = metadata["ssm.time_step_rank"]
    value_dim, rest = divmod(metadata["ssm.inner_size"], value_heads)
    if rest:
        raise ModelError(f"ssm.inner_size is not a multiple of ssm.time_step_rank, which is {value_heads}")
    is_recurrent = [metadata.has_tensor(f"blk.{index}.ssm_out.weight") for index in range(metadata.layers)]
    return {
        "layer_types": [LINEAR if each else FULL for each in is_recurrent],
        "num_key_value_heads": max(metadata.by_layer("attention.head_count_kv")),  # Ollama gives recurrent layers 0.
        "linear_num_key_heads": metadata["ssm.group_count"],
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": metadata["ssm.state_size"],
        "linear_value_head_dim": value_dim,
        "linear_conv_kernel_dim": metadata["ssm.conv_kernel"],
    }


def hybrid_moe_keys(metadata: Metadata) -> ConfigValues:
    return hybrid_keys(metadata) | moe_keys(metadata)


def stored_delta_net(net: GatedDeltaNet, metadata: Metadata, packed: Callable[[Linear], Linear]) -> GatedDeltaNet:
    """Lay out a layer as its file does, once its weights have been renamed. `packed` gives a matrix its format."""
    layer = net.output.name.rpartition(".")[0]

    def has(tensor: str) -> bool:
        return metadata.has_tensor(f"{layer}.{tensor}")

    def stacked(tensor: str, *fields: str) -> dict[str, Linear]:
        """Describe some of the layer's projections as the rows of one matrix, one whole projection after another."""
        sizes = [len(getattr(net, field).rows) for field in fields]
        whole = packed(Linear(f"{layer}.{tensor}", outputs=sum(sizes), inputs=net.query.inputs))
        starts = (sum(sizes[:index]) for index in range(len(sizes)))
        return {
            field: whole.with_rows(range(start, start + size))
            for field, start, size in zip(fields, starts, sizes, strict=True)
        }

    projections: dict[str, Any] = {}
    if has("attn_qkv_gate.weight"):
        projections |= stacked("attn_qkv_gate", "query", "key", "value", "output_gate")
    elif not has("ssm_in.weight"):  # That is Qwen3-Next's own matrix, which its first files keep.
        projections |= stacked("attn_qkv", "query", "key", "value") | stacked("attn_gate", "output_gate")
    if has("ssm_beta_alpha.weight"):
        projections |= stacked("ssm_beta_alpha", "beta", "decay")

    dt_bias = "ssm_dt" if has("ssm_dt") else "ssm_dt.bias"  # Ollama leaves out the suffix.
    return replace(
        net,
        **projections,
        convolution=Table(f"{layer}.ssm_conv1d.weight", shape=(net.convolution.shape[0], net.taps)),
        a_log=replace(net.a_log, name=f"{layer}.{NEGATED_DECAY_RATES}"),
        dt_bias=replace(net.dt_bias, name=f"{layer}.{dt_bias}"),
        has_tiled_heads=bool(metadata.get("ssm.v_head_reordered", metadata.architecture != "qwen3next")),
        is_rearranged=True,
    )
