"""Writes a checkpoint folder as GGUF in the way of llama.cpp's converter, and reads such a file back for transformers.

It uses the `gguf` package, and nothing of Muntin's.
"""

import json
import math
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.gguf_layouts import stored_tensors
from tests.support.gguf_metadata import ARCHITECTURES, model_metadata, tokenizer_metadata
from tests.support.models import TINY, randomised
from tests.support.tokenizer_forms import write_byte_level_json

FLOAT_TYPES = ("F32", "F16", "BF16")
BLOCK_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4")

_SCALE_BYTES = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "IQ4_NL": (0,), "IQ4_XS": (0,)}
"""The types to which the `gguf` package cannot quantise, and where in a block their float16 scales lie."""

_GEMMA = {"query_pre_attn_scalar": 32}
_EXPERTS = {"moe_intermediate_size": 96, "shared_expert_intermediate_size": 64, "norm_topk_prob": True}
TINY_CHANGES = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "ministral3": {},
    "qwen2": {"use_sliding_window": False, "layer_types": ["full_attention"] * 2},
    "qwen3": {},
    "qwen3_5": {},
    "qwen3_5_moe": _EXPERTS,
    "qwen3_next": _EXPERTS | {"mlp_only_layers": []},
    "qwen3_moe": {"moe_intermediate_size": 96, "norm_topk_prob": True, "decoder_sparse_step": 1},
    "mixtral": {"sliding_window": None},
    "granite": {"hidden_size": 192},
    "gemma2": _GEMMA,
    "gemma3": _GEMMA | {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]},
    "gemma4": {"hidden_size_per_layer_input": 32},
    "gemma4_experts": {"moe_intermediate_size": 96},
    "gemma4_unified": {},
    "gpt_oss": {"swiglu_limit": 7.0},
}
"""The models of `TINY` that GGUF can hold, without the settings that it has no key for."""


def write_tiny_checkpoint(name, folder, **changes):
    """Write a tiny random model of `TINY_CHANGES` as a folder, with rows that are whole blocks of 32."""
    torch.manual_seed(0)
    config = TINY[name]()
    config = type(config).from_dict(config.to_dict() | {"intermediate_size": 160} | TINY_CHANGES[name] | changes)
    randomised(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    write_byte_level_json(folder)
    template = "{% for message in messages %}{{ message.content }}<|endoftext|>{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>", "chat_template": template}))
    return folder


def write_gguf(folder, file, types="F32", splits=1, metadata=None, edit=None):
    """Write the checkpoint in `folder` as `file`, and return that path or the first split's.

    `types` is the matrices' type, or a function that gives a tensor's type from its name. As in llama.cpp, a matrix
    whose rows are not whole blocks is F16. K-quants and IQ4 get random blocks of the right magnitude; for true ones,
    see `llama_quantize`. `metadata` overrides keys, and None removes one. `edit` may change the float32 arrays by name.
    """
    config = json.loads((folder / "config.json").read_text())
    tensors = {each.name: each.values() for each in stored_tensors(config, _load(folder))} | _rope_divisors(config)
    if edit:
        edit(tensors)
    architecture = ARCHITECTURES[config["model_type"]]
    per_split = 0 if splits == 1 else math.ceil(len(tensors) / splits)
    writer = gguf.GGUFWriter(file, architecture, split_max_tensors=per_split)
    add_metadata(writer, model_metadata(config) | tokenizer_metadata(folder, config) | (metadata or {}))
    for name, values in tensors.items():
        is_matrix = values.ndim > 1 and name.endswith(".weight") and not re.search("ffn_gate_inp|ssm_conv1d", name)
        chosen = types(name) if callable(types) else types if is_matrix else "F32"
        if values.shape[-1] % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[chosen]][0]:
            chosen = "F16"
        writer.add_tensor(name, _quantised(values, chosen), raw_dtype=gguf.GGMLQuantizationType[chosen])
    return finish(writer)


def write_metadata(file, metadata):
    """Write a GGUF file without tensors."""
    writer = gguf.GGUFWriter(file, "llama")
    add_metadata(writer, metadata)
    return finish(writer)


def write_dequantised(folder, file, target):
    """Copy the checkpoint in `folder` to `target`, with the float32 values that a GGUF file made from it holds."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = _load(folder)
    for each in stored_tensors(json.loads((folder / "config.json").read_text()), tensors):
        each.assign(gguf.quants.dequantize(stored[each.name].data, stored[each.name].tensor_type))
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
    return target


def llama_quantize(source, target, recipe):
    """Quantise a GGUF file with llama.cpp's own program, or skip the test where there is none."""
    if not shutil.which("llama-quantize"):
        pytest.skip("llama-quantize is not on PATH; `. .ci/tools` installs it")
    subprocess.run(["llama-quantize", source, target, recipe, "2"], check=True, capture_output=True)
    return target


def _load(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor.float() for file in files for name, tensor in load_file(file).items()}


def _rope_divisors(config):
    """Return the tensor that holds Llama 3's or Gemma 4's scaling, worked out from transformers' frequencies."""
    parameters = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if "proportional" in str(parameters):
        pairs = model_metadata(config)["gemma4.attention.key_length"] // 2
        rotated = int(pairs * parameters["full_attention"]["partial_rotary_factor"])
        return {"rope_freqs.weight": np.float32([1] * rotated + [1e30] * (pairs - rotated))}
    if parameters.get("rope_type") != "llama3":
        return {}
    llama = transformers.LlamaConfig.from_dict(config)
    scaled, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](llama, "cpu")
    unscaled = llama.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
    return {"rope_freqs.weight": (unscaled / scaled).numpy()}


def _quantised(values, name):
    tensor_type = gguf.GGMLQuantizationType[name]
    if name not in _SCALE_BYTES:
        return gguf.quants.quantize(values, tensor_type)
    block, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
    generator = np.random.default_rng(values.view(np.uint32).ravel()[:4])
    blocks = generator.integers(256, size=(values.size // block, block_bytes), dtype=np.uint8)
    scales = [blocks[:, start : start + 2].view(np.float16) for start in _SCALE_BYTES[name]]
    for scale, mean in zip(scales, (1, 2 ** int(name[-3] == "5") * 8), strict=False):  # Offsets centre the weights.
        scale[:] = mean * generator.uniform(0.5, 1.5, scale.shape)
    factor = values.std() / gguf.quants.dequantize(blocks, tensor_type).std()
    for scale in scales:
        scale[:] = scale.astype(np.float32) * factor
    return blocks.reshape(*values.shape[:-1], -1)


def add_metadata(writer, metadata):
    for key, value in metadata.items():
        writer.kv_data[0].pop(key, None)
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(writer.path)[0]
