"""What is read from a PEFT adapter's files, and what is refused. The files are written by hand."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import save_file

from tests.support.pooling_models import write_modules
from workers.model import families, peft_config
from workers.model.description import ModelError
from workers.model.folder import describe
from workers.model.peft import ADAPTER_WEIGHTS, read_adapter
from workers.model.peft_config import ADAPTER_CONFIG

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}
QUERIES = [f"model.layers.{index}.self_attn.q_proj" for index in range(2)]
CONFIG = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "base_model_name_or_path": "maker/base"}


def base(**changes):
    return families.describe(SIZES | {"model_type": "llama"} | changes)


def factors(*modules, outputs=64, dtype=np.float32):
    shapes = {"lora_A": (4, 64), "lora_B": (outputs, 4)}
    return {
        f"base_model.model.{module}.{part}.weight": np.ones(shape, dtype)
        for module in modules
        for part, shape in shapes.items()
    }


@pytest.fixture
def written(tmp_path):
    def write(tensors=None, **keys):
        (tmp_path / ADAPTER_CONFIG).write_text(json.dumps(CONFIG | keys))
        save_file(factors(*QUERIES) if tensors is None else tensors, tmp_path / ADAPTER_WEIGHTS)
        return tmp_path

    return write


@pytest.mark.parametrize(
    "option",
    [
        {"peft_type": "IA3"},
        {"use_dora": True},
        {"use_qalora": True},
        {"use_a_later_variant": True},
        {"kasa_config": {"beta": 1}},
        {"modules_to_save": ["lm_head"]},
        {"bias": "lora_only"},
        {"lora_bias": True},
        {"trainable_token_indices": [0]},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"alora_invocation_tokens": [5]},
        {"layer_replication": [[0, 2], [1, 2]]},
        *({"init_lora_weights": each} for each in ("pissa_niter_4", "OLoRA", "loftq", "corda", "lora_ga")),
        *({"lora_alpha": each} for each in ("8", float("nan"), 1e39, -(10**400))),
        {"exclude_modules": "(" * 2000 + ")" * 2000},
        {"rank_pattern": ["q_proj"]},
        {"alpha_pattern": {"(": 1}},
        {"target_modules": 5},
    ],
    ids=lambda option: str(option)[:60],
)
def test_an_option_that_is_not_served_is_refused_by_name(written, option):
    with pytest.raises(ModelError, match=f"{ADAPTER_CONFIG}: .*{next(iter(option))}"):
        read_adapter(written(**option), base())


def test_every_option_of_the_installed_peft_is_refused_or_known_to_be_served(written):
    from peft import LoraConfig

    read = "peft_type r lora_alpha use_rslora rank_pattern alpha_pattern init_lora_weights"
    targeting = "target_modules exclude_modules layers_to_transform layers_pattern"
    descriptive = "task_type auto_mapping peft_version base_model_name_or_path revision inference_mode runtime_config"
    for_training = "lora_dropout eva_config corda_config astra_config loftq_config lora_ga_config"
    idle_alone = "fan_in_fan_out megatron_core qalora_group_size ensure_weight_tying"
    served = f"{read} {targeting} {descriptive} {for_training} {idle_alone}".split()
    for option in LoraConfig.__dataclass_fields__.keys() - served:
        with pytest.raises(ModelError, match=option):
            read_adapter(written(**{option: True}), base())


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"base_model.model.model.embed_tokens.lora_embedding_A": (4, 99)}, "LoRA on an embedding"),
        ({"base_model.model.lm_head.weight": (99, 64)}, "lm_head.weight, which is not supported"),
        ({f"base_model.model.{QUERIES[0]}.base_layer.bias": (64,)}, "base_layer.bias, which is not supported"),
        ({f"base_model.model.{QUERIES[0]}.lora_B.bias": (64,)}, "lora_B.bias, which is not supported"),
        ({f"base_model.model.{QUERIES[0]}.lora_magnitude_vector": (64,)}, "lora_magnitude_vector, which is not"),
        ({f"base_model.model.{QUERIES[0]}.lora_A.weight": (5, 64)}, "the rank 4, but its tensors have"),
        ({f"base_model.model.{QUERIES[0]}.lora_A.weight": (4,)}, "not a float matrix"),
        ({"base_model.model.model.layers.0.mlp.up_proj.lora_A.weight": (4, 64)}, "both lora_A and lora_B"),
        (
            {"layers.0.self_attn.q_proj.lora_A.weight": (4, 64), "layers.0.self_attn.q_proj.lora_B.weight": (64, 4)},
            "twice",
        ),
    ],
)
def test_a_tensor_that_would_go_unused_or_is_malformed_is_refused(written, tensors, message):
    folder = written(factors(*QUERIES) | {name: np.ones(shape, np.float32) for name, shape in tensors.items()})
    with pytest.raises(ModelError, match=message):
        read_adapter(folder, base())


@pytest.mark.parametrize("keys", [{"target_modules": ["v_proj"]}, {"exclude_modules": r".*\.1\..*"}], ids=str)
def test_tensors_that_peft_would_pass_over_are_refused(written, keys):
    with pytest.raises(ModelError, match="does not target"):
        read_adapter(written(**keys), base())


@pytest.mark.parametrize(
    ("changes", "evidence"),
    [
        ({"hidden_size": 128}, "has 64 inputs and 64 outputs, and this model's has 128 and 128"),
        ({"num_hidden_layers": 1}, "it updates model.layers.1.self_attn.q_proj, and this model has no such"),
        ({"num_hidden_layers": 3}, "made for 2 layers, and this model has 3"),
        ({"model_type": "bert"}, "this model has no such linear layer"),
    ],
)
def test_an_adapter_for_another_base_is_refused_with_the_evidence_and_its_own_base(written, changes, evidence):
    with pytest.raises(ModelError, match=f"does not fit this base model: .*{evidence}.*trained on maker/base"):
        read_adapter(written(target_modules=["q_proj"]), base(**changes))


def test_an_adapter_that_chose_the_first_layers_fits_a_deeper_model(written):
    folder = written(target_modules=["q_proj"], layers_to_transform=[0, 1])
    assert [update.target for update in read_adapter(folder, base(num_hidden_layers=3)).updates] == QUERIES


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_of_a_multimodal_adapter_only_the_text_model_counts(written, prefix):
    vision = factors("model.vision_tower.encoder.layers.7.self_attn.q_proj", outputs=7)
    text = factors(*(name.replace("model.", prefix) for name in QUERIES))
    assert [update.target for update in read_adapter(written(vision | text), base()).updates] == QUERIES
    with pytest.raises(ModelError, match="updates none of the layers"):
        read_adapter(written(vision), base())


def test_the_key_follows_the_weights_and_the_scale_but_not_the_rest_of_the_config(written):
    def key(*tensors, **keys):
        return read_adapter(written(*tensors, **keys), base()).key

    assert key() == key(lora_dropout=0.5, base_model_name_or_path="/elsewhere", init_lora_weights="gaussian")
    assert len({key(), key(lora_alpha=9), key(use_rslora=True), key(factors(*QUERIES, dtype=np.float16))}) == 4


def test_a_pattern_that_would_never_finish_is_refused(written, monkeypatch):
    monkeypatch.setattr(peft_config, "PATTERN_SECONDS", 0.05)
    with pytest.raises(ModelError, match="rank_pattern has a regular expression that takes too long"):
        read_adapter(written(rank_pattern={r"(.|.|..)*(?<=!)": 1}), base())


def test_an_embedders_adapter_must_pool_as_its_base_does(written):
    folder = written(factors(*(f"encoder.layer.{index}.attention.self.query" for index in range(2)), "pooler.dense"))
    (folder / "config.json").write_text(json.dumps(SIZES | {"model_type": "bert"}))
    encoder = base(model_type="bert")
    assert len(read_adapter(write_modules(folder, normalise=False), encoder).updates) == 2
    for modules, message in [
        ({"modes": ["cls"]}, "pools or normalises otherwise"),
        ({"dense": [(8, "Tanh")]}, "dense"),
    ]:
        with pytest.raises(ModelError, match=message):
            read_adapter(write_modules(folder, **modules), encoder)


def test_pickled_or_truncated_weights_are_refused_with_the_reason(written):
    weights = written() / ADAPTER_WEIGHTS
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(ModelError, match="is truncated"):
        read_adapter(weights.parent, base())
    weights.rename(weights.with_suffix(".bin"))
    with pytest.raises(ModelError, match=r"adapter_model\.bin can run code"):
        read_adapter(weights.parent, base())


def test_an_adapter_and_a_model_are_each_told_where_they_belong(written, tiny):
    with pytest.raises(ModelError, match=r"is an adapter, not a model.*under that model's `adapters`"):
        describe(written())
    with pytest.raises(ModelError, match=r"is a whole model, not an adapter.*under `models`"):
        read_adapter(tiny("llama"), base())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_weights_that_are_not_finite_are_refused_and_the_largest_finite_ones_are_not(written, dtype):
    folder = written()

    def read_with(value):
        tensors = {name: torch.from_numpy(each).to(dtype) for name, each in factors(*QUERIES).items()}
        tensors[f"base_model.model.{QUERIES[1]}.lora_B.weight"][-1, -1] = value
        safetensors.torch.save_file(tensors, folder / ADAPTER_WEIGHTS)
        return read_adapter(folder, base())

    assert len(read_with(-torch.finfo(dtype).max).updates) == 2
    for value in (torch.nan, torch.inf, -torch.inf):
        with pytest.raises(ModelError, match=r"1\.self_attn\.q_proj\.lora_B\.weight in .* holds NaN or infinity"):
            read_with(value)
