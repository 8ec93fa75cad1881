"""The forms in which converters have written Qwen3.5 and Qwen3-Next as GGUF, each against transformers."""

from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.engines import generate_and_check, running
from tests.support.gguf_files import llama_quantize, write_dequantised, write_gguf, write_tiny_checkpoint
from tests.support.models import tokens
from workers.model.description import ModelError
from workers.model.folder import describe

PROMPTS = [tokens(70, seed=1)]
RECURRENT_LAYERS = (0, 2)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name, **changes: write_tiny_checkpoint(name, tmp_path_factory.mktemp(name), **changes))


def assert_matches_transformers(file, folder, **options):
    with running(file, reference=True, **options) as engine:
        generate_and_check(engine, folder, PROMPTS, 3)


def add_mtp_layer(tensors):
    tensors |= {name.replace("blk.1.", "blk.3."): values for name, values in tensors.items() if "blk.1." in name}
    tensors["blk.3.nextn.eh_proj.weight"] = np.ones((64, 128), np.float32)


def test_merged_projections_are_read_and_the_mtp_layer_is_passed_over(checkpoint, tmp_path):
    merges = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}

    def edit(tensors):
        add_mtp_layer(tensors)
        for layer in RECURRENT_LAYERS:
            for merged, parts in merges.items():
                halves = [tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
                tensors[f"blk.{layer}.{merged}.weight"] = np.concatenate(halves)

    metadata = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    file = write_gguf(checkpoint("qwen3_5"), tmp_path / "model.gguf", metadata=metadata, edit=edit)
    assert_matches_transformers(file, checkpoint("qwen3_5"), tp_size=2)


def test_qwen3_next_may_keep_its_fused_projection(checkpoint, tmp_path):
    folder = checkpoint("qwen3_next")
    original = load_file(folder / "model.safetensors")

    def edit(tensors):
        for layer in RECURRENT_LAYERS:
            del tensors[f"blk.{layer}.attn_qkv.weight"], tensors[f"blk.{layer}.attn_gate.weight"]
            tensors[f"blk.{layer}.ssm_in.weight"] = original[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]

    assert_matches_transformers(write_gguf(folder, tmp_path / "model.gguf", edit=edit), folder)


def test_ollamas_spellings_are_read(checkpoint, tmp_path):
    def edit(tensors):
        tensors["mtp.fc.weight"] = tensors["v.patch_embed.weight"] = np.ones((2, 32), np.float32)
        for layer in RECURRENT_LAYERS:
            tensors[f"blk.{layer}.ssm_dt"] = tensors.pop(f"blk.{layer}.ssm_dt.bias")

    keys = {
        "attention.head_count_kv": [0, 3, 0],
        "attention.recurrent_layers": None,
        "feed_forward_length": 0,
        "ssm.v_head_reordered": True,
    }
    metadata = {f"qwen35moe.{key}": value for key, value in keys.items()}
    file = write_gguf(checkpoint("qwen3_5_moe"), tmp_path / "model.gguf", metadata=metadata, edit=edit)
    assert_matches_transformers(file, checkpoint("qwen3_5_moe"))


def test_a_hybrid_from_llama_cpps_quantiser_matches_transformers(checkpoint, tmp_path):
    folder = checkpoint("qwen3_5_moe", hidden_size=256)
    file = llama_quantize(write_gguf(folder, tmp_path / "source.gguf"), tmp_path / "model.gguf", "Q4_K_M")
    assert_matches_transformers(file, write_dequantised(folder, file, tmp_path / "oracle"), tp_size=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edit": add_mtp_layer}, r"has the tensor blk\.3\."),
        ({"edit": lambda tensors: tensors.pop("blk.2.attn_gate.weight")}, r"lack the tensor blk\.2\.attn_gate"),
        ({"metadata": {"qwen35.ssm.group_count": None}}, r"qwen35\.ssm\.group_count is missing"),
        ({"metadata": {"qwen35.ssm.group_count": 4}}, "6 linear value heads cannot share 4 key heads"),
        ({"metadata": {"qwen35.ssm.inner_size": 100}}, r"ssm\.inner_size is not a multiple"),
        ({"metadata": {"qwen35.nextn_predict_layers": 3}}, "nextn_predict_layers is 3, but block_count is 3"),
        ({"metadata": {"qwen35.pooling_type": 3}}, "a model with recurrent layers cannot embed"),
    ],
)
def test_a_faulty_file_is_refused_by_name(checkpoint, tmp_path, options, message):
    with pytest.raises(ModelError, match=message):
        describe(write_gguf(checkpoint("qwen3_5"), tmp_path / "model.gguf", **options))


def test_decay_rates_that_were_not_converted_fail_the_load(checkpoint, tmp_path):
    def edit(tensors):
        tensors["blk.2.ssm_a"] = np.log(-tensors["blk.2.ssm_a"])

    file = write_gguf(checkpoint("qwen3_5"), tmp_path / "model.gguf", edit=edit)
    with pytest.raises(ModelError, match=r"blk\.2\.ssm_a must hold -exp\(A_log\)"), running(file, reference=True):
        pass
