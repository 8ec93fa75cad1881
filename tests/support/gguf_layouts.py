"""Where llama.cpp's converter puts each of a checkpoint's tensors. It uses nothing of Muntin's."""

import re
from typing import NamedTuple

import gguf
import torch

from tests.support.gguf_metadata import ARCHITECTURES, HYBRIDS

_ODD_NAMES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
_ONE_EXPERT = re.compile(r"\.experts\.(\d+)\.(\w+)\.weight")
_MIXTRAL_PARTS = {"w1": "gate", "w2": "down", "w3": "up"}


class Stored(NamedTuple):
    """A tensor of the GGUF file, whose elements are those of some views of the checkpoint's tensors in turn."""

    name: str
    views: list
    shape: tuple
    offset: float = 0.0

    def values(self):
        values = torch.cat([view.flatten() for view in self.views]).reshape(self.shape) + self.offset
        return (-values.exp() if self.name.endswith("ssm_a") else values).numpy()

    def assign(self, values):
        """Set the checkpoint's tensors to what the file holds."""
        values = torch.tensor(values).flatten() - self.offset
        values = (-values).log() if self.name.endswith("ssm_a") else values
        for view, part in zip(self.views, values.split([view.numel() for view in self.views]), strict=True):
            view.copy_(part.view(view.shape))


def stored_tensors(config, tensors):
    architecture = ARCHITECTURES[config["model_type"]]
    (key,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.TensorNameMap(key, config["num_hidden_layers"])
    tensors = {name.replace("model.language_model.", "model."): tensor for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        layer, _, within = name.removeprefix("model.layers.").partition(".")
        if architecture == "gpt-oss" and ".experts." in name:
            yield from _gpt_oss_experts(layer, within, tensor)
        elif expert := _ONE_EXPERT.search(name):
            if expert[1] == "0":
                count = config.get("num_local_experts") or config["num_experts"]
                each = [tensors[name.replace(".experts.0.", f".experts.{index}.")] for index in range(count)]
                part = _MIXTRAL_PARTS.get(expert[2], expert[2].removesuffix("_proj"))
                yield Stored(f"blk.{layer}.ffn_{part}_exps.weight", each, (count, *tensor.shape))
        elif within.startswith("linear_attn."):
            for stored in _delta_net(config, within.split(".")[1], tensor):
                yield stored._replace(name=f"blk.{layer}.{stored.name}")
        elif within in _ODD_NAMES:
            yield Stored(f"blk.{layer}.{_ODD_NAMES[within]}", [tensor], tensor.shape)
        else:
            suffixed = name if name.endswith((".weight", ".bias")) else f"{name}.weight"
            view = tensor
            if architecture in ("llama", "mistral3", "granite") and ("q_proj" in name or "k_proj" in name):
                heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
                view = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2)
            offset = float(architecture in ("gemma2", "gemma3", *HYBRIDS) and name.endswith("norm.weight"))
            yield Stored(names.get_name(suffixed, (".weight", ".bias")), [view], tensor.shape, offset)


def _gpt_oss_experts(layer, within, tensor):
    suffix = "bias" if within.endswith("_bias") else "weight"
    by_output = tensor if suffix == "bias" else tensor.transpose(1, 2)
    parts = {"down": by_output} if "down" in within else {"gate": by_output[:, ::2], "up": by_output[:, 1::2]}
    return [Stored(f"blk.{layer}.ffn_{part}_exps.{suffix}", [view], view.shape) for part, view in parts.items()]


def _delta_net(config, module, tensor):
    key_heads = config["linear_num_key_heads"]
    group = config["linear_num_value_heads"] // key_heads
    key_dim = config["linear_key_head_dim"]
    keys = 2 * key_heads * key_dim

    def by_value_head(tensor, dim=0):
        """Qwen3.5's files have the first value head of each key head, then the second of each, and so on."""
        grouped = tensor.unflatten(dim, (key_heads, group, -1))
        return grouped if config["model_type"] == "qwen3_next" else grouped.transpose(dim, dim + 1)

    if module == "in_proj_qkvz":
        values = group * config["linear_value_head_dim"]
        *qkv, z = tensor.unflatten(0, (key_heads, -1)).split([key_dim, key_dim, values, values], dim=1)
        shape = (-1, tensor.shape[1])
        return [Stored("attn_qkv.weight", qkv, shape), Stored("attn_gate.weight", [z], shape)]
    if module in ("in_proj_qkv", "conv1d"):
        name = "ssm_conv1d.weight" if module == "conv1d" else "attn_qkv.weight"
        return [Stored(name, [tensor[:keys], by_value_head(tensor[keys:])], tensor.squeeze(1).shape)]
    if module == "out_proj":
        return [Stored("ssm_out.weight", [by_value_head(tensor, dim=1)], tensor.shape)]
    if module in ("norm", "in_proj_ba"):
        return [Stored("ssm_norm.weight" if module == "norm" else "ssm_ba.weight", [tensor], tensor.shape)]
    names = {
        "in_proj_z": "attn_gate.weight",
        "in_proj_a": "ssm_alpha.weight",
        "in_proj_b": "ssm_beta.weight",
        "A_log": "ssm_a",
        "dt_bias": "ssm_dt.bias",
    }
    return [Stored(names[module], [by_value_head(tensor)], tensor.shape)]
