"""GGUF files in an engine, against transformers on the weights as the `gguf` package dequantises them."""

import re
import shutil
from functools import cache

import gguf
import numpy as np
import pytest
import torch

from kvcache.dtype import DType
from tests.support.cases import sampled
from tests.support.engines import generate_and_check, running
from tests.support.gguf_files import (
    BLOCK_TYPES,
    FLOAT_TYPES,
    TINY_CHANGES,
    llama_quantize,
    write_dequantised,
    write_gguf,
    write_tiny_checkpoint,
)
from tests.support.models import SMOLLM, download, tokens
from workers.kernels.packing import dequantise
from workers.layers import gguf_reader
from workers.layers.gguf_blocks import from_blocks
from workers.model.families import FAMILIES
from workers.model.folder import describe
from workers.model.gguf.architectures import ARCHITECTURES, FAMILIES_WITHOUT_ARCHITECTURE
from workers.model.quantisation import GGUF_FORMATS
from workers.model.sharding import Shard

BACK_ENDS = ("reference", "cpu")
PROMPTS = [tokens(300, seed=1), tokens(7, seed=2)]  # The first outlasts the windows, and YaRN's original length.


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name, **changes: write_tiny_checkpoint(name, tmp_path_factory.mktemp(name), **changes))


@pytest.fixture(scope="module")
def wide(checkpoint):
    """A Llama whose rows are whole blocks of 256. The halves of its MLP begin inside a block."""
    return checkpoint("llama", hidden_size=256, intermediate_size=768, num_attention_heads=8, num_key_value_heads=2)


def assert_matches_transformers(folder, file, back_end, tp_size, prompts=PROMPTS):
    oracle = write_dequantised(folder, file, file.with_suffix(".dequantised"))
    with running(file, reference=back_end == "reference", tp_size=tp_size) as engine:
        generate_and_check(engine, oracle, prompts, 4, temperature=0)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_blocks_of_any_bytes_keep_their_values_exactly(name):
    tensor_type = gguf.GGMLQuantizationType[name]
    block_bytes = gguf.GGML_QUANT_SIZES[tensor_type][1]
    rows = np.random.default_rng(0).integers(255, size=(200, 3 * block_bytes), dtype=np.uint8)  # E8M0 has no 255.
    with np.errstate(all="ignore"):
        expected = gguf.quants.dequantize(rows, tensor_type)
    np.testing.assert_array_equal(dequantise(from_blocks(torch.from_numpy(rows), GGUF_FORMATS[name])), expected)


@pytest.mark.parametrize(
    ("name", "back_end", "tp_size"),
    sampled(
        [(name, back_end, size) for name in FLOAT_TYPES + BLOCK_TYPES for back_end in BACK_ENDS for size in (1, 2)],
        always=[(name, "reference", 1) for name in FLOAT_TYPES + BLOCK_TYPES]
        + [("Q4_K", "cpu", 2), ("Q6_K", "reference", 2)],
    ),
)
def test_each_type_matches_transformers(wide, tmp_path, name, back_end, tp_size):
    assert_matches_transformers(wide, write_gguf(wide, tmp_path / "model.gguf", name), back_end, tp_size)


@pytest.mark.parametrize(
    ("family", "back_end", "tp_size"),
    sampled(
        [(family, back_end, size) for family in TINY_CHANGES for back_end in BACK_ENDS for size in (1, 2)],
        always=[(family, "reference", 1) for family in TINY_CHANGES]
        + [("gpt_oss", "cpu", 2), ("gemma4_experts", "cpu", 1), ("qwen3_5_moe", "cpu", 2), ("qwen3_next", "cpu", 2)],
    ),
)
def test_each_architecture_matches_transformers(checkpoint, tmp_path, family, back_end, tp_size):
    folder = checkpoint(family)

    def types(name):
        """Mix the types, as llama.cpp's recipes do."""
        by_part = {"_exps": "MXFP4" if family == "gpt_oss" else "Q4_1", "attn_v": "Q8_0", "attn_k.": "Q5_0"}
        by_part |= {"attn_gate": "Q5_0", "ssm_alpha": "Q8_0", "ssm_ba": "Q8_0", "ssm_beta": "F32"}
        if not name.endswith(".weight") or re.search("norm|rope|sinks|scale|gate_inp|conv1d", name):
            return "F32"
        return next((chosen for part, chosen in by_part.items() if part in name), "Q4_0")

    assert_matches_transformers(folder, write_gguf(folder, tmp_path / "model.gguf", types), back_end, tp_size)


def test_every_family_has_a_gguf_architecture_or_a_reason_for_having_none():
    mapped = [architecture.family for architecture in ARCHITECTURES.values()]
    assert sorted([*mapped, *FAMILIES_WITHOUT_ARCHITECTURE]) == sorted(FAMILIES)


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_gemma_4_in_q4_0_reuses_a_prefix(checkpoint, tmp_path, back_end):
    folder = checkpoint("gemma4")
    file = write_gguf(folder, tmp_path / "model.gguf", "Q4_0")
    oracle = write_dequantised(folder, file, tmp_path / "oracle")
    prompt = tokens(130, seed=3)
    with running(file, reference=back_end == "reference") as engine:
        (first,) = generate_and_check(engine, oracle, [prompt], 4, temperature=0)
        (second,) = generate_and_check(engine, oracle, [prompt + first.tokens + tokens(9, seed=4)], 4, temperature=0)
    assert (first.cached_tokens, second.cached_tokens) == (0, 128)


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    """A function that returns SmolLM2 as llama.cpp's quantiser writes it."""
    root = tmp_path_factory.mktemp("smollm")
    source = cache(lambda: write_gguf(download(SMOLLM), root / "BF16.gguf", "BF16"))
    yield cache(lambda recipe: llama_quantize(source(), root / f"{recipe}.gguf", recipe))
    shutil.rmtree(root)


@pytest.mark.slow
@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("recipe", ["Q4_0", "Q4_K_M"])
def test_smollm_from_llama_cpps_quantiser_matches_transformers(smollm, tmp_path, recipe, back_end, tp_size):
    file = tmp_path / "model.gguf"
    file.symlink_to(smollm(recipe))
    assert_matches_transformers(download(SMOLLM), file, back_end, tp_size, prompts=[tokens(40, seed=5, below=9000)])
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("recipe", sampled(["Q4_K_M", "Q5_K_M", "IQ4_XS", "IQ4_NL"], always=["Q4_K_M"]))
def test_the_recipes_of_llama_cpps_quantiser_match_transformers(wide, tmp_path, recipe):
    file = llama_quantize(write_gguf(wide, tmp_path / "source.gguf"), tmp_path / "model.gguf", recipe)
    assert_matches_transformers(wide, file, "cpu", tp_size=1)


def test_split_files_read_in_small_chunks_give_the_same_model(wide, tmp_path, monkeypatch):
    oracle = write_dequantised(wide, write_gguf(wide, tmp_path / "whole.gguf", "Q5_K"), tmp_path / "oracle")
    first = write_gguf(wide, tmp_path / "split.gguf", "Q5_K", splits=3)
    monkeypatch.setattr(gguf_reader, "CHUNK_BYTES", 9000)
    with running(first, reference=True) as engine:
        generate_and_check(engine, oracle, PROMPTS, 4, temperature=0)


def test_quantised_norms_and_slices_that_cannot_stay_packed_are_dequantised(checkpoint, tmp_path):
    folder = checkpoint("qwen2", head_dim=16)  # Each rank's 3 heads end inside a block.
    assert_matches_transformers(folder, write_gguf(folder, tmp_path / "model.gguf", lambda _: "Q8_0"), "reference", 2)


def test_gemma_4_may_keep_its_experts_gate_and_up_apart(checkpoint, tmp_path):
    def separate(tensors):
        for name in [name for name in tensors if "gate_up" in name]:
            gate, up = np.split(tensors.pop(name), 2, axis=1)
            tensors |= {name.replace("gate_up", "gate"): gate.copy(), name.replace("gate_up", "up"): up.copy()}

    folder = checkpoint("gemma4_experts")
    with running(write_gguf(folder, tmp_path / "model.gguf", edit=separate), reference=True) as engine:
        generate_and_check(engine, folder, PROMPTS, 4, temperature=0)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_the_ledger_counts_little_more_than_the_file(wide, tmp_path, name):
    file = write_gguf(wide, tmp_path / "model.gguf", name)
    stored = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(file).tensors)
    assert 0.99 * stored < Shard().weight_bytes(describe(file), DType.BFLOAT16) < 1.03 * stored
