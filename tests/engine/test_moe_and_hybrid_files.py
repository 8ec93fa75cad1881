"""The Qwen MoE and hybrid families and Mixtral, in the forms and at the sizes in which they are published."""

import json
import shutil
from math import prod

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from cluster.hub import resolve
from tests.support.adapters import write_adapter
from tests.support.engines import generate_and_check, running
from tests.support.folders import edit_config, edit_weights, published
from tests.support.gguf_files import write_gguf, write_tiny_checkpoint
from tests.support.mock_hub import mock_hub_in_use
from tests.support.models import TINY, randomised, tokens
from workers.model import families
from workers.model.description import ModelError
from workers.model.folder import describe, describe_config, locate_tensors
from workers.model.peft import ADAPTER_WEIGHTS, read_adapter
from workers.model.tensor_files import read_header
from workers.model.tensor_matching import match_tensors

PROMPTS = [tokens(70, seed=0)]
MROPE = {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_interleaved": True, "mrope_section": [3, 3, 2]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 64}


def write_multimodal(family, folder, rope, is_tied=False):
    """Write a checkpoint as Qwen publishes it: with a vision tower, stacked experts and a layer for MTP."""
    torch.manual_seed(0)
    text = TINY[family]().to_dict() | {"rope_parameters": dict(rope), "tie_word_embeddings": is_tied}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=VISION, tie_word_embeddings=is_tied
    )
    model = randomised(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder, save_original_format=False)

    def add_mtp(weights):
        layer = {name.partition("layers.1.")[2]: each for name, each in weights.items() if "model.layers.1." in name}
        return weights | {f"mtp.layers.0.{name}": tensor.clone() for name, tensor in layer.items()}

    edit_weights(folder, add_mtp)
    return folder


@pytest.mark.parametrize(
    ("family", "rope", "is_tied"),
    [("qwen3_5", MROPE | {"rope_type": "default"}, True), ("qwen3_5_moe", MROPE | YARN, False)],
    ids=["dense-tied", "moe-yarn"],
)
def test_the_text_model_of_a_multimodal_checkpoint_is_served(tmp_path, family, rope, is_tied):
    folder = write_multimodal(family, tmp_path, rope, is_tied)
    names = load_file(folder / "model.safetensors").keys()
    assert "model.language_model.layers.0.linear_attn.A_log" in names
    assert ("model.language_model.layers.0.mlp.experts.gate_up_proj" in names) == (family == "qwen3_5_moe")
    assert ("lm_head.weight" not in names) == is_tied == (describe(folder).head is None)
    with running(folder, reference=True) as engine:
        generate_and_check(engine, folder, PROMPTS, 3)


def test_an_adapter_of_a_multimodal_checkpoint_updates_only_its_text_model(tmp_path):
    folder = write_multimodal("qwen3_5", tmp_path / "model", MROPE)
    adapter = write_adapter(folder, tmp_path / "adapter", target_modules=["qkv", "in_proj_qkv", "q_proj"])
    assert any(".visual." in name for name in load_file(adapter / ADAPTER_WEIGHTS))
    assert [
        update.target.removeprefix("model.layers.") for update in read_adapter(adapter, describe(folder)).updates
    ] == [
        "0.linear_attn.in_proj_qkv",
        "1.self_attn.q_proj",
        "2.linear_attn.in_proj_qkv",
    ]


def test_an_adapter_for_single_experts_is_refused_by_name(tiny, tmp_path):
    adapter = write_adapter(tiny("mixtral"), tmp_path, target_modules=["q_proj"])
    module = "base_model.model.model.layers.0.block_sparse_moe.experts.3.w1"
    factors = {f"{module}.lora_A.weight": torch.ones(8, 64), f"{module}.lora_B.weight": torch.ones(72, 8)}
    save_file(factors, adapter / ADAPTER_WEIGHTS)
    with pytest.raises(ModelError, match=r"experts\.3\.w1; LoRA on an MoE's experts is not supported"):
        read_adapter(adapter, describe(tiny("mixtral")))


@pytest.mark.parametrize(
    ("family", "apart", "stacked"),
    [
        ("mixtral", "block_sparse_moe.experts.4.w3.weight", "mlp.experts.gate_up_proj"),
        ("qwen3_moe", "mlp.experts.4.up_proj.weight", "mlp.experts.gate_up_proj"),
    ],
)
def test_experts_may_be_stored_one_by_one_or_stacked(tiny, tmp_path, family, apart, stacked):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(family))
    model.save_pretrained(tmp_path, save_original_format=False)
    for folder, name in ((tiny(family), apart), (tmp_path, stacked)):
        headers = read_header(folder / "model.safetensors")
        found = match_tensors(headers, describe_config(folder), where="the hub")
        assert f"model.layers.1.{name}" in [tensor.name for tensor in found.values()]
        assert len(found) == len(headers)
    with running(tmp_path, reference=True) as engine:
        generate_and_check(engine, tiny(family), PROMPTS, 3)


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
def test_on_the_hub_the_headers_alone_give_the_description_that_the_weights_do(tmp_path, monkeypatch, form):
    folder = write_tiny_checkpoint("qwen3_5_moe", tmp_path / "model")
    if form == "gguf":
        (tmp_path / form).mkdir()
        folder = write_gguf(folder, tmp_path / form / "model-Q8_0.gguf", "Q8_0").parent
    with mock_hub_in_use(tmp_path, monkeypatch) as hub:
        hub.add("maker/model", folder)
        source = resolve("maker/model", "main")
        assert source.check_weights().description == describe(folder) == source.fetch().description


@pytest.mark.parametrize("expert", [0, 4])
def test_a_missing_expert_is_named(tiny, tmp_path, expert):
    folder = shutil.copytree(tiny("mixtral"), tmp_path / "model")
    name = f"model.layers.1.block_sparse_moe.experts.{expert}.w2.weight"
    edit_weights(folder, lambda weights: {key: tensor for key, tensor in weights.items() if key != name})
    with pytest.raises(ModelError, match=f"lack the tensor {name}"):
        locate_tensors(folder, describe(folder))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid' is not supported"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate false is not supported"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "6 linear value heads cannot share 4 key heads"),
        ("qwen3_next", {"linear_num_key_heads": 2}, r"in_proj_qkvz.weight has shape \[480, 64\], but .* \[448, 64\]"),
        ("qwen3_next", {"mlp_only_layers": 1}, "mlp_only_layers must be a list"),
        ("qwen3_next", {"mlp_only_layers": ["1"]}, "mlp_only_layers must be a list of integers"),
        ("qwen3_5", {"layer_types": 3}, "layer_types must be a list"),
        ("qwen3_5", {"attn_output_gate": "false"}, "attn_output_gate must be true or false"),
        ("qwen3_moe", {"norm_topk_prob": "false"}, "norm_topk_prob must be true or false"),
        ("qwen3_moe", {"use_sliding_window": "false"}, "use_sliding_window must be true or false"),
        ("mixtral", {"num_experts_per_tok": True}, "num_experts_per_tok must be a positive integer"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step must be a positive integer"),
        ("qwen3_moe", {"moe_intermediate_size": 48}, r"experts\.0\.gate_proj.weight has shape \[40, 64\]"),
        ("mixtral", {"num_local_experts": 10**9}, "a layer has 1,000,000,000 experts"),
        ("mixtral", {"num_experts_per_tok": 6}, "cannot choose 6 of 5 experts"),
    ],
)
def test_what_a_family_cannot_do_is_refused_by_name(tiny, tmp_path, family, changes, message):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    edit_config(folder, **changes)
    with pytest.raises(ModelError, match=message):
        locate_tensors(folder, describe(folder))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_a_recurrent_model_does_not_embed(tiny, family):
    with pytest.raises(ModelError, match="a model with recurrent layers cannot embed"):
        describe(tiny(family), task="embed")


def parameters(values):
    return sum(prod(tensor.shape) for tensor in families.describe(values).tensors())


def parameters_in_transformers(values):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**values)
        ).num_parameters()


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen3_moe", "mixtral"])
def test_absent_keys_take_the_defaults_of_transformers(family):
    keys = {"vocab_size": 1000, "hidden_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 16}
    completed = json.loads(transformers.AutoConfig.for_model(family, **keys).to_json_string(use_diff=False))
    assert families.describe(keys | {"model_type": family}) == families.describe(completed)


_QWEN3_5 = {"vocab_size": 248_320, "num_key_value_heads": 4}
_DENSE = _QWEN3_5 | {"model_type": "qwen3_5_text"}
_MOE = _QWEN3_5 | {"model_type": "qwen3_5_moe_text"}
FULL_SIZES = {
    "Qwen3.6-27B": (
        _DENSE
        | {"hidden_size": 5120, "intermediate_size": 17_408, "num_hidden_layers": 64, "num_attention_heads": 24}
        | {"linear_num_value_heads": 48},
        26.9e9,
    ),
    "Qwen3.5-35B-A3B": (
        _MOE | {"hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16, "num_key_value_heads": 2},
        34.7e9,
    ),
    "Qwen3.8-2.4T-A95B": (
        _MOE
        | {"hidden_size": 8192, "num_hidden_layers": 92, "num_attention_heads": 64, "linear_num_value_heads": 128}
        | {"num_experts": 512, "moe_intermediate_size": 2048, "shared_expert_intermediate_size": 2048},
        2.42e12,
    ),
    "Qwen3-Next-80B-A3B": (
        {"model_type": "qwen3_next", "vocab_size": 151_936}
        | {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 16},
        79.7e9,
    ),
}
"""The sizes that are not the family's defaults, and the text model's parameters without the layer for MTP."""


@pytest.mark.parametrize("name", FULL_SIZES)
def test_at_its_full_size_a_hybrid_has_the_parameters_that_transformers_gives_it(name):
    values, rounded = FULL_SIZES[name]
    assert parameters(values) == parameters_in_transformers(values) == pytest.approx(rounded, rel=0.003)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("Qwen--Qwen3-30B-A3B", 30_532_122_624),
        ("Qwen--Qwen3-235B-A22B", 235_093_634_560),
        ("mistralai--Mixtral-8x7B-v0.1", 46_702_792_704),
        ("mistralai--Mixtral-8x22B-v0.1", 140_620_634_112),
    ],
)
def test_a_published_moe_has_the_parameters_that_transformers_gives_it(name, count):
    values = json.loads((published() / "configs" / f"{name}_config.json").read_text())
    assert parameters(values) == parameters_in_transformers(values) == count
