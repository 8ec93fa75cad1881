"""Reading a checkpoint's folder: what is refused, tied LM heads, older config spellings and multimodal models."""

import json
import shutil
from math import prod

import pytest
import torch
import transformers

from tests.support.engines import generate, generate_and_check, running
from tests.support.folders import edit_config, edit_weights, published, with_own_head
from tests.support.models import TINY, randomised, tokens
from workers.model import families
from workers.model.description import ModelError
from workers.model.folder import WEIGHTS_INDEX, describe, describe_config, locate_tensors

EMBEDDING = "transformer.wte.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("gpt2"), tmp_path / "model")


def write_index(folder, weight_map):
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    (folder / WEIGHTS_INDEX).write_text(json.dumps({"weight_map": weight_map}))


def without(weights, name):
    return {key: tensor for key, tensor in weights.items() if key != name}


def with_misshapen_head(weights):
    return weights | {"lm_head.weight": torch.ones(300, 96)}


def as_int8(weights):
    return {name: tensor.char() for name, tensor in weights.items()}


def truncate(file):
    file.write_bytes(file.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: (path / "config.json").unlink(), "has no config.json"),
        (lambda path: (path / "config.json").write_text("{"), "config.json cannot be read"),
        (lambda path: edit_config(path, model_type="mamba"), "'mamba' is not supported; these are: .*llama"),
        (lambda path: edit_config(path, quantization_config={"bits": 4}), "quant_method None is not supported"),
        (lambda path: edit_config(path, quantization_config={"quant_method": "hqq"}), "'hqq' is not supported; .*fp8"),
        (lambda path: edit_config(path, model_type=["llama"]), "not a valid"),
        (lambda path: (path / "model.safetensors").rename(path / "model.gguf"), "model.gguf is not a GGUF file"),
        (
            lambda path: (path / "model.safetensors").rename(path / "pytorch_model.bin"),
            "only safetensors weights are read",
        ),
        (lambda path: edit_config(path, activation_function="relu"), "'relu' is not supported"),
        (lambda path: edit_config(path, n_embd="wide"), "n_embd must be a positive integer"),
        (lambda path: edit_config(path, n_layer=3), r"lack the tensor transformer\.h\.2"),
        (lambda path: edit_config(path, vocab_size=300), r"wte.weight has shape \[301, 96\], but .* \[300, 96\]"),
        (lambda path: write_index(path, weight_map=None), "weight_map must give a file"),
        (
            lambda path: write_index(path, weight_map={"a": "part.safetensors", "b": "lost.safetensors"}),
            "has no lost.safetensors",
        ),
        (lambda path: write_index(path, weight_map={"a": "../part.safetensors"}), "lies outside the model's folder"),
        (lambda path: edit_config(path, transformers_weights="adapter_model.bin"), "only safetensors weights are read"),
        (lambda path: edit_weights(path, with_misshapen_head), "lm_head.weight has shape"),
        (
            lambda path: edit_weights(path, lambda weights: without(weights, EMBEDDING)),
            "lack the tensor transformer.wte.weight",
        ),
        (lambda path: (path / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda path: truncate(path / "model.safetensors"), "is truncated"),
        (lambda path: edit_weights(path, as_int8), "is I8"),
    ],
)
def test_a_damaged_model_is_refused_with_the_cause(folder, damage, message):
    damage(folder)
    with pytest.raises(ModelError, match=message):
        locate_tensors(folder, describe(folder))


def test_a_model_saved_without_its_prefix_or_with_a_byte_order_mark_is_the_same_model(folder, tiny):
    def without_prefix(weights):
        return {name.removeprefix("transformer."): tensor for name, tensor in weights.items()}

    edit_weights(folder, without_prefix)
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")
    with running(folder) as engine:
        generate_and_check(engine, tiny("gpt2"), [tokens(9, seed=0)], 5)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3", {"rope_parameters": {"rope_type": "longrope"}}, "rope_type 'longrope' is not supported; .*yarn"),
        ("qwen3", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' is not supported"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "rotating 0.5 of a head"),
        ("ministral", {"layer_types": ["full_attention", "mamba"]}, "layer_types 'mamba' is not supported"),
        ("ministral", {"layer_types": ["full_attention"]}, "layer_types has 1 entries, for 2 layers"),
        ("qwen3", {"is_causal": False}, "is_causal false is not supported"),
        ("qwen3", {"rms_norm_eps": -1}, "rms_norm_eps must be above 0"),
        ("qwen3", {"rope_parameters": {"rope_theta": 0}}, "rope_theta must be above 0"),
        ("deepseek_v4", {"index_head_dim": 4}, "rotary embedding takes 8 elements"),
        ("granite", {"logits_scaling": "8"}, "logits_scaling must be a number"),
        ("gemma4", {"num_kv_shared_layers": 4}, "num_kv_shared_layers leaves"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is not supported"),
        ("gpt_oss", {"num_experts_per_tok": 6}, "cannot choose 6 of 5 experts"),
        ("deepseek_v4", {"num_experts_per_tok": 3}, r"tid2eid has shape \[301, 2\], but .* \[301, 3\]"),
        ("deepseek_v4", {"layer_types": None, "compress_ratios": [0, 8, 128]}, "8 is not supported"),
        ("deepseek_v4", {"quantization_config": {"quant_method": "fp8"}, "expert_dtype": "int4"}, "'int4' is not"),
    ],
)
def test_what_a_family_cannot_do_is_refused_by_name(tiny, tmp_path, family, changes, message):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    edit_config(folder, **changes)
    with pytest.raises(ModelError, match=message):
        locate_tensors(folder, describe(folder))


def assert_matches_transformers(folder, **options):
    with running(folder, **options) as engine:
        generate_and_check(engine, folder, [tokens(9, seed=0)], 5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_stored_copy_of_the_embedding_takes_no_memory_whatever_its_type(folder, dtype):
    def add_copy(weights):
        embedding = weights[EMBEDDING].bfloat16()
        return weights | {EMBEDDING: embedding, "lm_head.weight": embedding.to(dtype, copy=True)}

    edit_weights(folder, add_copy)
    assert "lm_head.weight" not in locate_tensors(folder, describe(folder))


@pytest.mark.parametrize(("family", "tp_size"), [("gpt2", 1), ("granite", 2), ("deepseek_v4", 1)])
def test_a_stored_head_that_differs_is_used_though_the_config_ties_it(tiny, tmp_path, family, tp_size):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    if family == "deepseek_v4":
        edit_config(folder, tie_word_embeddings=True)
    else:
        with_own_head(folder)
    assert_matches_transformers(folder, tp_size=tp_size)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("row", [0, 3_333, 9_999])
def test_one_differing_element_anywhere_unties_the_head(folder, row, dtype):
    embedding = torch.randn(10_000, 96, generator=torch.Generator().manual_seed(0)).half()
    head = embedding.to(dtype, copy=True)
    head[row, -1] += 1
    edit_weights(folder, lambda weights: weights | {EMBEDDING: embedding, "lm_head.weight": head})
    edit_config(folder, vocab_size=10_000)
    assert "lm_head.weight" in locate_tensors(folder, describe(folder))


def test_a_description_that_predates_the_weights_cannot_drop_their_head(folder):
    with pytest.raises(ModelError, match=r"lm_head\.weight in .* differs from the embedding"):
        locate_tensors(with_own_head(folder), describe_config(folder))


def test_a_tied_model_may_store_only_its_head(folder):
    edit_weights(folder, lambda weights: without(weights, EMBEDDING) | {"lm_head.weight": weights[EMBEDDING]})
    assert describe(folder).head is None
    assert_matches_transformers(folder)


@pytest.mark.parametrize("reference", [False, True])
def test_weights_in_float64_are_read(folder, reference):
    edit_weights(folder, lambda weights: {name: tensor.double() for name, tensor in weights.items()})
    assert_matches_transformers(folder, reference=reference)


@pytest.mark.parametrize("index", ['{"weight_map": {"a": "model-00001-of-00002.safetensors"}}', "{"])
def test_an_index_beside_a_single_file_is_passed_over(folder, index):
    (folder / WEIGHTS_INDEX).write_text(index)
    assert_matches_transformers(folder)


def test_the_config_may_name_the_weights_file(folder):
    shutil.copy(folder / "model.safetensors", folder / "tuned.safetensors")
    edit_weights(folder, lambda weights: {name: 2 * tensor for name, tensor in weights.items()})
    edit_config(folder, transformers_weights="tuned.safetensors")
    assert_matches_transformers(folder)


@pytest.mark.parametrize(
    "keys",
    [
        {"quant_algo": "NVFP4"},
        {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4"},
        {"quantized_layers": {"layers.0.ffn.experts": {"quant_algo": "NVFP4"}}},
        {"config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 16}}}},
    ],
    ids=lambda keys: list(keys)[-1],
)
def test_nvfp4_is_refused_though_it_calls_itself_fp8(folder, keys):
    edit_config(folder, quantization_config={"quant_method": "fp8"} | keys)
    with pytest.raises(ModelError, match=r"NVFP4.* not supported"):
        describe(folder)


@pytest.mark.parametrize("size", ["Flash", "Pro"])
def test_a_published_nvfp4_model_is_refused_and_its_original_is_not(size):
    def config(name):
        return json.loads((published() / "configs" / f"{name}_config.json").read_text())

    assert families.describe(config(f"deepseek-ai--DeepSeek-V4-{size}")).fp8_block == (128, 128)
    with pytest.raises(ModelError, match="NVFP4 weights are not supported"):
        families.describe(config(f"nvidia--DeepSeek-V4-{size}-NVFP4"))


def test_yarn_lengthens_a_model_whose_config_keeps_the_trained_length(tiny):
    config = json.loads((tiny("qwen3") / "config.json").read_text()) | {"max_position_embeddings": 320}
    assert families.describe(config).max_length == 16 * 256


YARN = {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256}
NEWER_KEYS = (
    "layer_types",
    "mlp_layer_types",
    "rope_parameters",
    "per_layer_config",
    "partial_rotary_factor",
    "compress_rates",
)
OLDER_SPELLINGS = {
    "qwen2": {"rope_theta": 1e4, "rope_scaling": None},
    "qwen3": {"rope_theta": 1e4, "rope_scaling": YARN, "sliding_window": 40, "max_window_layers": 0},
    "gemma2": {"rope_theta": 1e4},
    "gemma3": {
        "sliding_window_pattern": 2,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
        "attn_logit_softcapping": 2.0,
    },
    "gemma4_experts": {"global_head_dim": 64, "num_global_key_value_heads": 1},
    "gpt_oss": {"rope_theta": 1e4, "rope_scaling": YARN | {"truncate": False}},
    "deepseek_v4": {
        "compress_ratios": [0, 4, 128, 0],
        "num_hash_layers": 1,
        "qk_rope_head_dim": 8,
        "rope_scaling": YARN | {"factor": 32.0, "original_max_position_embeddings": 4096},
    },
}


@pytest.mark.parametrize("family", OLDER_SPELLINGS)
def test_older_spellings_describe_the_same_model(tiny, tmp_path, family):
    config = json.loads((tiny(family) / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in NEWER_KEYS}
    (tmp_path / "config.json").write_text(json.dumps(config | OLDER_SPELLINGS[family]))
    assert describe(tmp_path) == describe(tiny(family))


@pytest.mark.parametrize("name", ["DeepseekV4Config", "GptOssConfig", "Gemma4TextConfig", "Ministral3Config"])
def test_at_its_full_size_a_model_is_described_with_all_the_weights_that_transformers_gives_it(name):
    config = getattr(transformers, name)()
    with torch.device("meta"):
        tensors = transformers.AutoModelForCausalLM.from_config(config).state_dict(keep_vars=True).values()
    described = families.describe(json.loads(config.to_json_string())).tensors()
    assert sum(prod(tensor.shape) for tensor in described) == sum(tensor.numel() for tensor in set(tensors))


VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
MULTIMODAL = {
    "gemma3": lambda text: transformers.Gemma3Config(text_config=text, vision_config=VISION),
    "gemma4": lambda text: transformers.Gemma4Config(text_config=text),
    "ministral3": lambda text: transformers.Mistral3Config(
        text_config=text, vision_config=VISION | {"model_type": "pixtral"}
    ),
}


@pytest.mark.parametrize(("family", "own_head"), [*((family, False) for family in MULTIMODAL), ("ministral3", True)])
def test_the_text_model_of_a_multimodal_checkpoint_is_served(tmp_path, family, own_head):
    torch.manual_seed(0)
    config = MULTIMODAL[family](TINY[family]())
    model = randomised(transformers.AutoModelForImageTextToText.from_config(config))
    if own_head:  # as after tuning a published one: the outer config says tied, and the inner is right
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 8)
    model.save_pretrained(tmp_path)
    prompt = tokens(70, seed=0)
    with running(tmp_path) as engine:
        (output,) = generate(engine, [prompt], 1)
    with torch.no_grad():
        best = model.eval()(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max(-1)
    assert (output.tokens[0], output.logprobs[0].chosen) == (best.indices, pytest.approx(best.values.item(), abs=1e-3))
