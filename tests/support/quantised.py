"""Quantised safetensors checkpoints as they are published, each beside a float32 one with the same values.

The FP4 values come from transformers' decoder, and the FP8 ones from torch.
"""

import json
import re
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.integer_formats import as_awq, as_gptq, as_pack_quantized, rounded
from tests.support.models import randomised

BLOCK = (24, 64)  # divides few matrices, so there are partial blocks both ways
FP8 = {"quant_method": "fp8", "weight_block_size": BLOCK, "activation_scheme": "dynamic"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
WIDE = {"hidden_size": 128, "intermediate_size": 352, "tie_word_embeddings": False}
"""Sizes at which every matrix stays packed. Two ranks split the MLP and the attention's output inside a group."""


def fp4(*shape):
    """Return random codes [..., blocks, 16], their exponents, and the values [experts, outputs, inputs]."""
    blocks = (*shape[:-1], shape[-1] // 32)
    codes = torch.randint(256, (*blocks, 16)).byte()
    exponents = torch.randint(121, 125, blocks).byte()
    return codes, exponents, convert_moe_packed_tensors(codes, exponents, dtype=torch.float32).mT.contiguous()


def fp8(weight, block=BLOCK, powers=False):
    """Return a weight's codes, scales and dequantised values. Large scales make some codes subnormal."""
    *stack, outputs, inputs = weight.shape
    grid = (*stack, -(-outputs // block[0]), -(-inputs // block[1]))
    scales = 2 ** torch.randint(-8, 1, grid).float() if powers else 0.003 + torch.rand(grid) ** 4
    spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    spread = spread[..., :outputs, :inputs]
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    if powers:
        scales = scales.to(torch.float8_e8m0fnu)
    return codes, scales, codes.float() * spread


# Each function below quantises one weight. It returns the tensors to store and the dequantised values, or None to
# leave the weight as it is.


def _gpt_oss(name, weight):
    if name.endswith(("gate_up_proj", "down_proj")):
        codes, exponents, values = fp4(*weight.mT.shape)
        return {f"{name}_blocks": codes, f"{name}_scales": exponents}, values.mT.contiguous()


def _deepseek(name, weight, fp4_experts):
    published_spellings = {"model.": "", "embed_tokens": "embed", "head.hc_": "head_", "attn.norm": "attn.kv_norm"}
    for saved, published in published_spellings.items():
        name = name.replace(saved, published)
    scale = name.removesuffix("weight") + "scale"
    if fp4_experts and ".experts." in name:
        codes, exponents, values = (each[0] for each in fp4(1, *weight.shape))
        return {name: codes.flatten(1).view(torch.int8), scale: exponents.view(torch.float8_e8m0fnu)}, values
    if re.search(r"(\.w[123]|attn\.w\w+|indexer\.wq_b)\.weight", name):
        codes, scales, values = fp8(weight, powers=True)
        return {name: codes, scale: scales}, values
    return {name: weight}, weight


def _blockwise(name, weight, block=BLOCK):
    if re.search(r"_proj(_qkvz?|_z)?(\.weight)?$", name):
        codes, scales, values = fp8(weight, block)
        return {name: codes, f"{name}_scale_inv": scales}, values


def _per_tensor(name, weight):
    """Give a matrix one scale, under either of the names that it goes by."""
    if name.endswith("_proj.weight"):
        codes, scales, values = fp8(weight, block=weight.shape)
        scale_name = f"{name}_scale_inv" if "mlp" in name else f"{name}_scale"
        return {name: codes, scale_name: scales[0, 0].clone()}, values


def _per_channel(name, weight):
    """Give each row a scale. The scale of the activations is stored too, and means nothing to the weights."""
    if name.endswith("_proj.weight"):
        codes, scales, values = fp8(weight, block=(1, weight.shape[1]))
        return {name: codes, f"{name}_scale": scales, name.replace("weight", "input_scale"): torch.ones(1)}, values


def _integers(store, modules=r"_proj", **options):
    def quantise(name, weight):
        if re.search(rf"({modules})\.weight$", name):
            is_conv1d = ".c_" in name
            matrix = rounded(weight.T if is_conv1d else weight, **options)
            values = matrix.values.T.contiguous() if is_conv1d else matrix.values
            return {name.removesuffix("weight") + key: tensor for key, tensor in store(matrix).items()}, values

    return quantise


def _either(*quantisers):
    return lambda name, weight: next(filter(None, (quantise(name, weight) for quantise in quantisers)), None)


def _expert_by_expert(quantise):
    """Store Gemma 4's stacked experts as quantisers do, with a module for each projection of each expert."""

    def quantise_each(name, weight):
        prefix, _, projections = name.rpartition(".experts.")
        if not prefix:
            return quantise(name, weight)
        projections = projections.split("_")[:-1]
        stored = {}
        values = weight.clone()
        for expert, matrices in enumerate(values):
            for projection, matrix in zip(projections, matrices.chunk(len(projections)), strict=True):
                parts, matrix[:] = quantise(f"{prefix}.experts.{expert}.{projection}_proj.weight", matrix)
                stored |= parts
        return stored, values

    return quantise_each


def _only(pattern, quantise):
    return lambda name, weight: re.search(pattern, name) and quantise(name, weight)


def compressed(stored_format, *groups, ignore=("lm_head",)):
    """Return the `quantization_config` of compressed-tensors. A group is the keys of its weights, and its targets."""
    config_groups = {
        f"group_{index}": {"targets": group.pop("targets", ["Linear"]), "weights": group}
        for index, group in enumerate(map(dict, groups))
    }
    keys = {"format": stored_format, "config_groups": config_groups, "ignore": ignore}
    return {"quant_method": "compressed-tensors", "quantization_status": "compressed"} | keys


class Recipe(NamedTuple):
    family: str
    quantise: Callable
    quantisation: dict  # the `quantization_config`
    keys: dict = {}  # of the config; the model is written anew if they change its sizes


INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": True}
FP8_CHANNELS = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
_WIDE_EXPERTS = WIDE | {"moe_intermediate_size": 96}
_WIDE_QWEN = _WIDE_EXPERTS | {"shared_expert_intermediate_size": 128}
_QWEN_GPTQ_SCOPE = {"lm_head": {}, "model.language_model.embed_tokens": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}}
_int4 = partial(_integers, as_pack_quantized, scale_dtype=torch.bfloat16)

QUANTISED = {
    "gpt_oss_mxfp4": Recipe("gpt_oss", _gpt_oss, {"quant_method": "mxfp4"}),
    "deepseek_v4_fp4": Recipe(
        "deepseek_v4", partial(_deepseek, fp4_experts=True), FP8 | {"scale_fmt": "ue8m0"}, {"expert_dtype": "fp4"}
    ),
    "deepseek_v4_fp8": Recipe("deepseek_v4", partial(_deepseek, fp4_experts=False), FP8 | {"scale_fmt": "ue8m0"}),
    "gemma4_fp8": Recipe("gemma4_experts", _blockwise, FP8, _WIDE_EXPERTS),
    "gemma4_fp8_odd_blocks": Recipe(
        "gemma4_experts", partial(_blockwise, block=(24, 40)), FP8 | {"weight_block_size": (24, 40)}
    ),
    "ministral3_fp8": Recipe("ministral3", _per_tensor, FP8 | {"weight_block_size": None}),
    "fbgemm_fp8": Recipe("qwen2", _per_channel, {"quant_method": "fbgemm_fp8"}, WIDE),
    "modelopt_fp8": Recipe(
        "qwen2", _per_tensor, {"quant_algo": "FP8", "ignore": ["lm_head"], "producer": {"name": "modelopt"}}, WIDE
    ),
    "compressed_fp8": Recipe(
        "gemma4_experts", _expert_by_expert(_per_channel), compressed("float-quantized", FP8_CHANNELS), _WIDE_EXPERTS
    ),
    "compressed_int4": Recipe(
        "qwen2",
        _either(_int4("embed_tokens", bits=8, group=-1, symmetric=True), _int4("_proj|lm_head", symmetric=True)),
        compressed(
            "pack-quantized",
            INT4,
            INT4 | {"num_bits": 8, "strategy": "channel", "group_size": None, "targets": ["Embedding"]},
            ignore=[],
        ),
        WIDE,
    ),
    "compressed_int4_actorder": Recipe(
        "qwen2",
        _int4(reordered=True),
        compressed("pack-quantized", INT4 | {"symmetric": False, "actorder": "group"}),
        WIDE,
    ),
    "compressed_mixed": Recipe(
        "qwen2",
        _either(_int4("[qk]_proj|gate_proj"), lambda name, weight: "v_proj" not in name and _per_channel(name, weight)),
        compressed(
            "mixed-precision",
            FP8_CHANNELS,
            INT4 | {"symmetric": False, "targets": ["re:.*[qk]_proj$", "re:.*gate_proj$"]},
            ignore=["lm_head", "re:model.*v_proj"],
        ),
        WIDE,
    ),
    "awq": Recipe("qwen2", _integers(as_awq), _AWQ, WIDE),
    "awq_experts": Recipe("gemma4_experts", _expert_by_expert(_integers(as_awq)), _AWQ, _WIDE_EXPERTS),
    "gptq": Recipe("qwen2", _integers(as_gptq, "_proj|lm_head", symmetric=True), GPTQ | {"lm_head": True}, WIDE),
    "gptq_desc_act": Recipe(
        "gemma4_experts",
        _expert_by_expert(_integers(as_gptq, reordered=True)),
        GPTQ | {"sym": False, "desc_act": True},
        _WIDE_EXPERTS,
    ),
    "gptq_v2_dynamic": Recipe(
        "qwen2",
        _either(
            _integers(partial(as_gptq, version=2), "down_proj", bits=8, group=-1),
            _integers(partial(as_gptq, version=2), "[qkv]_proj|gate_proj|up_proj"),
        ),
        GPTQ
        | {"sym": False, "checkpoint_format": "gptq_v2"}
        | {"dynamic": {"-:.*o_proj": {}, "+:.*down_proj": {"bits": 8, "group_size": -1}}},
        WIDE,
    ),
    "qwen3_5_moe_fp8": Recipe(
        "qwen3_5_moe",
        _blockwise,
        FP8
        | {
            "modules_to_not_convert": [
                f"model.language_model.layers.{i}.linear_attn.in_proj_{x}" for i in (0, 2) for x in "ab"
            ]
        },
        _WIDE_QWEN,
    ),
    "qwen3_5_moe_gptq": Recipe(
        "qwen3_5_moe",
        _only(r"\.experts\.", _integers(as_gptq, symmetric=True)),
        GPTQ | {"dynamic": _QWEN_GPTQ_SCOPE},
        _WIDE_QWEN,
    ),
    "qwen3_5_awq": Recipe(
        "qwen3_5",
        _only(r"layers\.[12]\.", _integers(as_awq, "_proj|_qkv|_z")),
        _AWQ | {"modules_to_not_convert": ["visual", "in_proj_a", "in_proj_b", "model.layers.0.", "mtp"]},
        WIDE,
    ),
    "qwen3_next_fp8": Recipe("qwen3_next", _blockwise, FP8 | {"modules_to_not_convert": ["in_proj_ba"]}, _WIDE_QWEN),
    "qwen3_next_int4": Recipe(
        "qwen3_next",
        _int4("_proj|_qkvz|_ba", reordered=True),
        compressed("pack-quantized", INT4 | {"symmetric": False, "actorder": "group"}),
        _WIDE_QWEN,
    ),
    "mixtral_awq": Recipe(
        "mixtral", _integers(as_awq, r"_proj|\.w\d"), _AWQ | {"modules_to_not_convert": ["gate"]}, WIDE
    ),
    "gptq_gpt2": Recipe("gpt2", _integers(as_gptq, r"\.c_\w+", group=-1, symmetric=True), GPTQ | {"group_size": -1}),
}


def write_quantised(name, tiny, root):
    """Write a quantised checkpoint and its float32 twin, and return the two folders."""
    torch.manual_seed(0)
    recipe = QUANTISED[name]
    plain = shutil.copytree(tiny(recipe.family), root / "plain")
    if "hidden_size" in recipe.keys:
        config = transformers.AutoConfig.from_pretrained(plain, **recipe.keys)
        randomised(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(plain)
    packed = shutil.copytree(plain, root / "packed")
    stored = {}
    values = {}
    for tensor, weight in load_file(plain / "model.safetensors").items():
        parts, values[tensor] = recipe.quantise(tensor, weight) or ({tensor: weight}, weight)
        stored |= parts
    save_file(stored, packed / "model.safetensors")
    save_file(values, plain / "model.safetensors")
    keys = recipe.keys | {"quantization_config": recipe.quantisation}
    (packed / "config.json").write_text(json.dumps(json.loads((plain / "config.json").read_text()) | keys))
    return packed, plain
