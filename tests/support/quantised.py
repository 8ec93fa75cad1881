"""Checkpoints in FP8, FP4 and MXFP4 as they are published, each beside a float32 one with the same values.

The FP4 values come from transformers' decoder, and the FP8 ones from torch.
"""

import json
import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

BLOCK = (24, 40)  # divides no matrix, so there are partial blocks both ways
FP8 = {"quant_method": "fp8", "weight_block_size": BLOCK, "activation_scheme": "dynamic"}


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


def _blockwise(name, weight):
    if name.endswith(("_proj.weight", "_proj")):
        codes, scales, values = fp8(weight)
        return {name: codes, f"{name}_scale_inv": scales}, values


def _per_tensor(name, weight):
    """Give a matrix one scale, under either of the names that it goes by."""
    if name.endswith("_proj.weight"):
        codes, scales, values = fp8(weight, block=weight.shape)
        scale_name = f"{name}_scale_inv" if "mlp" in name else f"{name}_scale"
        return {name: codes, scale_name: scales[0, 0].clone()}, values


QUANTISED = {  # the family, what becomes of a tensor, and the config's keys
    "gpt_oss_mxfp4": ("gpt_oss", _gpt_oss, {"quantization_config": {"quant_method": "mxfp4"}}),
    "deepseek_v4_fp4": (
        "deepseek_v4",
        partial(_deepseek, fp4_experts=True),
        {"quantization_config": FP8 | {"scale_fmt": "ue8m0"}, "expert_dtype": "fp4"},
    ),
    "deepseek_v4_fp8": (
        "deepseek_v4",
        partial(_deepseek, fp4_experts=False),
        {"quantization_config": FP8 | {"scale_fmt": "ue8m0"}},
    ),
    "gemma4_fp8": ("gemma4_experts", _blockwise, {"quantization_config": FP8}),
    "ministral3_fp8": ("ministral3", _per_tensor, {"quantization_config": FP8 | {"weight_block_size": None}}),
}


def write_quantised(name, tiny, root):
    """Write a quantised checkpoint and its float32 twin, and return the two folders."""
    torch.manual_seed(0)
    family, quantise, keys = QUANTISED[name]
    packed = shutil.copytree(tiny(family), root / "packed")
    plain = shutil.copytree(tiny(family), root / "plain")
    stored = {}
    values = {}
    for tensor, weight in load_file(plain / "model.safetensors").items():
        parts, values[tensor] = quantise(tensor, weight) or ({tensor: weight}, weight)
        stored |= parts
    save_file(stored, packed / "model.safetensors")
    save_file(values, plain / "model.safetensors")
    (packed / "config.json").write_text(json.dumps(json.loads((plain / "config.json").read_text()) | keys))
    return packed, plain
