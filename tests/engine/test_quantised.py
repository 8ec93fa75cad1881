"""Quantised checkpoints against transformers on their dequantised twins."""

from functools import cache
from itertools import product

import pytest
from safetensors.torch import load_file, save_file

from kvcache.dtype import DType
from tests.support.cases import sampled
from tests.support.engines import generate, generate_and_check, running
from tests.support.models import tokens
from tests.support.quantised import QUANTISED, write_quantised
from workers.kernels.cpu.backend import CpuKernels
from workers.model.description import ModelError, find
from workers.model.folder import describe, locate_tensors
from workers.model.sharding import Shard
from workers.model.tensors import ExpertMatrices

PROMPTS = [tokens(length, seed=length) for length in (3, 200)]
CASES = list(product(QUANTISED, ["tuned", "reference"], [1, 2]))


@pytest.fixture(scope="module")
def quantised(tiny, tmp_path_factory):
    return cache(lambda name: write_quantised(name, tiny, tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize(
    ("name", "back_end", "tp_size"),
    sampled(CASES, [case for case in CASES if case[1:] in [("tuned", 2), ("reference", 1)]]),
)
def test_it_matches_its_dequantised_twin(quantised, name, back_end, tp_size):
    packed, plain = quantised(name)
    with running(packed, reference=back_end == "reference", tp_size=tp_size) as engine:
        generate_and_check(engine, plain, PROMPTS, 6)


@pytest.mark.parametrize("name", ["gpt_oss_mxfp4", "gemma4_fp8"])
def test_in_bfloat16_packed_experts_give_the_very_scores_of_dequantised_ones(quantised, name):
    def scores(folder):
        with running(folder, dtype="bfloat16") as engine:
            return [output.logprobs for output in generate(engine, PROMPTS, 6)]

    packed, plain = quantised(name)
    assert scores(packed) == scores(plain)


@pytest.mark.parametrize(("name", "bits"), [("gpt_oss_mxfp4", 4), ("deepseek_v4_fp4", 4), ("deepseek_v4_fp8", 8)])
def test_experts_stay_packed_and_the_ledger_counts_the_bytes_that_they_take(quantised, monkeypatch, name, bits):
    folder, _ = quantised(name)
    held = []
    load_experts = CpuKernels.experts

    def load_and_record(*args):
        loaded = load_experts(*args)
        held.extend(loaded)
        return loaded

    monkeypatch.setattr(CpuKernels, "experts", load_and_record)
    with running(folder, tp_size=2, dtype="bfloat16"):
        taken = 0
        for matrix in held:
            taken += sum(part.nbytes for part in (matrix.panels, matrix.scales, matrix.bias) if part is not None)
    matrices = list(find(Shard(rank=0, tp_size=2).part_of(describe(folder)), ExpertMatrices))
    code_bytes = sum(matrix.panels.nbytes for matrix in held)
    assert code_bytes == len(matrices) * 2 * 96 * 64 * bits // 8  # two of five experts
    assert taken == sum(each.bytes(DType.BFLOAT16.bytes) for each in matrices)


@pytest.mark.parametrize(
    ("tensor", "damage", "message"),
    [
        ("layers.0.attn.wq_a.scale", None, "lack the tensor layers.0.attn.wq_a.weight_scale_inv"),
        ("layers.0.attn.wq_a.scale", lambda tensor: tensor[:1], r"wq_a.scale has shape \[1, 2\], but .* \[2, 2\]"),
        ("layers.2.ffn.experts.4.w2.weight", None, r"lack the tensor layers.2.ffn.experts.4.w2.weight"),
        ("layers.1.ffn.experts.0.w1.weight", lambda tensor: tensor.half(), "w1.weight is F16; supported are I8, U8"),
    ],
)
def test_damage_to_a_quantised_tensor_is_refused_by_name(tiny, tmp_path, tensor, damage, message):
    folder, _ = write_quantised("deepseek_v4_fp4", tiny, tmp_path)
    weights = load_file(folder / "model.safetensors")
    former = weights.pop(tensor)
    if damage:
        weights[tensor] = damage(former)
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(ModelError, match=message):
        locate_tensors(folder, describe(folder))
