"""Quantised safetensors checkpoints: against transformers on their dequantised twins, in the ledger, and damaged."""

import json
import shutil
from functools import cache
from itertools import product

import pytest
import torch

from kvcache.dtype import DType
from kvcache.layout import CacheLayout
from kvcache.slabs import KVStorage
from tests.support.cases import sampled
from tests.support.engines import generate_and_check, running
from tests.support.folders import edit_config, edit_weights, published
from tests.support.models import tokens
from tests.support.quantised import FP8_CHANNELS, GPTQ, INT4, QUANTISED, compressed, write_quantised
from tests.support.random_weights import bytes_in
from workers.kernels.packing import PackedWeights, dequantise
from workers.kernels.reference import ReferenceKernels
from workers.layers.weight_reader import open_reader
from workers.model import families
from workers.model.description import ModelError, find
from workers.model.folder import describe, describe_config, locate_tensors
from workers.model.sharding import Shard, shards
from workers.model.tensor_files import read_header
from workers.model.tensor_matching import match_tensors
from workers.model.tensors import ExpertMatrices, Linear

PROMPTS = [tokens(length, seed=length) for length in (3, 200)]
CASES = list(product(QUANTISED, ["tuned", "reference"], [1, 2]))
ON_TWO_RANKS = ["gpt_oss_mxfp4", "deepseek_v4_fp4", "gemma4_fp8", "compressed_mixed", "awq", "gptq_desc_act"]
ON_TWO_RANKS += ["qwen3_5_moe_fp8", "qwen3_5_awq"]  # Their rows are interleaved.
ALWAYS = [
    *product(QUANTISED, ["reference"], [1]),
    *product(ON_TWO_RANKS, ["tuned"], [2]),
    ("qwen3_next_int4", "reference", 2),
]


@pytest.fixture(scope="module")
def quantised(tiny, tmp_path_factory):
    return cache(lambda name: write_quantised(name, tiny, tmp_path_factory.mktemp(name)))


@pytest.fixture
def copy_of(quantised, tmp_path):
    return lambda name: shutil.copytree(quantised(name)[0], tmp_path / name)


@pytest.mark.parametrize(("name", "back_end", "tp_size"), sampled(CASES, ALWAYS))
def test_it_matches_its_dequantised_twin(quantised, name, back_end, tp_size):
    packed, plain = quantised(name)
    with running(packed, reference=back_end == "reference", tp_size=tp_size) as engine:
        generate_and_check(engine, plain, PROMPTS, 6)


@pytest.mark.parametrize("name", QUANTISED)
def test_the_ledger_counts_the_bytes_that_each_matrix_takes(quantised, name):
    folder, _ = quantised(name)
    model = describe(folder)
    reader = open_reader(folder, model)
    cpu = torch.device("cpu")
    storage = KVStorage(CacheLayout(pools=(), layers=(), page_size=16), geometry=None, device=cpu)
    kernels = ReferenceKernels(storage, ranks=None, dtype=torch.bfloat16, device=cpu)
    for part in (shard.part_of(model) for shard in (Shard(), *shards(2))):
        for matrix in find(part, Linear | ExpertMatrices):
            if isinstance(matrix, Linear):
                read = [reader.linear(matrix)]
            else:
                read = [reader.expert(matrix, expert) for expert in matrix.experts]
            assert {getattr(each, "packing", None) for each in read} == {matrix.held_packing}
            assert bytes_in(kernels.matrix(read)) == matrix.bytes(DType.BFLOAT16.bytes), matrix.name


@pytest.mark.parametrize("name", ["gemma4_fp8", "compressed_fp8", "compressed_int4", "awq_experts", "gptq"])
def test_a_rank_holds_its_share_of_the_file_and_little_more(quantised, name):
    folder, _ = quantised(name)
    held = sum(shard.weight_bytes(describe(folder), DType.FLOAT32) for shard in shards(2))
    assert held < 1.25 * (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize("name", QUANTISED)
def test_the_config_alone_gives_the_size_and_accepts_the_headers(quantised, name):
    folder, _ = quantised(name)
    guessed = describe_config(folder)
    assert Shard().weight_bytes(guessed, DType.BFLOAT16) == Shard().weight_bytes(describe(folder), DType.BFLOAT16)
    assert match_tensors(read_header(folder / "model.safetensors"), guessed, where="the hub")


@pytest.mark.parametrize(
    ("name", "quantisation"),
    [
        ("gptq", GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj"]]}),
        ("gptq_v2_dynamic", QUANTISED["gptq_v2_dynamic"].quantisation | {"lm_head": True}),
        ("fbgemm_fp8", {"quant_method": "fp8", "weight_block_size": [128, 128]}),
        ("modelopt_fp8", None),
        ("gemma4_fp8", QUANTISED["gemma4_fp8"].quantisation | {"modules_to_not_convert": ["model.layers.*"]}),
    ],
)
def test_the_headers_correct_what_the_config_gets_wrong(quantised, copy_of, name, quantisation):
    folder = copy_of(name)
    edit_config(folder, quantization_config=quantisation)
    guessed = describe_config(folder)
    assert describe(folder).parts() == describe(quantised(name)[0]).parts() != guessed.parts()
    assert match_tensors(read_header(folder / "model.safetensors"), guessed, where="the hub")
    with pytest.raises(ModelError, match="the tensor"):
        open_reader(folder, guessed)


def test_a_quantised_head_is_used_though_the_config_ties_it(quantised, copy_of):
    folder = copy_of("gptq")
    edit_config(folder, tie_word_embeddings=True)
    assert describe(folder) == describe(quantised("gptq")[0])


@pytest.mark.parametrize(
    "weights",
    [
        INT4,
        INT4 | {"symmetric": False},
        INT4 | {"symmetric": False, "num_bits": 8, "strategy": "channel", "group_size": None},
        FP8_CHANNELS,
        FP8_CHANNELS | {"strategy": "tensor"},
        FP8_CHANNELS | {"strategy": "block", "block_structure": [32, 64]},
    ],
    ids=lambda weights: "-".join(map(str, weights.values())),
)
def test_what_compressed_tensors_writes_is_read_as_it_reads_it(quantised, tmp_path, weights):
    library = pytest.importorskip("compressed_tensors.quantization")
    compressors = pytest.importorskip("compressed_tensors.compressors")
    scheme = library.QuantizationScheme(targets=["Linear"], weights=weights)
    is_float = weights["type"] == "float"
    compressor = compressors.FloatQuantizationCompressor if is_float else compressors.PackedQuantizationCompressor
    name = "model.layers.0.mlp.up_proj"
    torch.manual_seed(0)
    grid = {"group": (352, 2), "channel": (352, 1), "tensor": (1,), "block": (11, 2)}[weights["strategy"]]
    module = {"weight": torch.randn(352, 128), "weight_scale": 0.1 + torch.rand(grid)}
    if not weights["symmetric"]:
        module["weight_zero_point"] = torch.randint(-8, 8, grid, dtype=torch.int8)
    stored = compressor.compress(module, scheme)

    def with_module(tensors):
        del tensors[f"{name}.weight"]
        return tensors | {f"{name}.{key}": tensor for key, tensor in stored.items()}

    folder = shutil.copytree(quantised("awq")[1], tmp_path / "model")
    edit_weights(folder, with_module)
    config = library.QuantizationConfig(
        config_groups={"group_0": scheme}, format="float-quantized" if is_float else "pack-quantized"
    )
    edit_config(folder, quantization_config=config.model_dump(mode="json"))
    model = describe(folder)
    read = open_reader(folder, model).linear(model.layers[0].feed_forward.up)
    assert isinstance(read, PackedWeights)
    assert torch.equal(dequantise(read), compressor.decompress(stored, scheme)["weight"])


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        ("Qwen--Qwen3-30B-A3B-FP8", (31, 33)),
        ("Qwen--Qwen3-235B-A22B-FP8", (236, 245)),
        ("Qwen--Qwen3-32B-FP8", (34, 36)),
        ("Qwen--Qwen3-32B-FP8-Static-PerTensor", (34, 35)),
    ],
)
def test_a_published_fp8_model_is_sized_at_about_a_byte_for_each_weight(name, gigabytes):
    model = families.describe(json.loads((published() / "configs" / f"{name}_config.json").read_text()))
    assert gigabytes[0] < Shard().weight_bytes(model, DType.BFLOAT16) / 1e9 < gigabytes[1]


@pytest.mark.parametrize(
    ("quantisation", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported; these are: awq, .*gptq"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "'NVFP4' is not supported"),
        ({"quant_method": "awq", "version": "GEMV"}, "'gemv' is not supported"),
        ({"quant_method": "awq", "format": "marlin"}, "'marlin' is not supported"),
        (GPTQ | {"bits": 3}, "3-bit weights are not supported"),
        (GPTQ | {"dynamic": {"+:.*up_proj": {"bits": 2}}}, "2-bit weights are not supported"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "is not valid"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        (GPTQ | {"group_size": 0}, "group_size must be a positive integer"),
        (GPTQ | {"rotation": "hadamard"}, "rotation is not supported"),
        (GPTQ | {"modules_to_not_convert": [3]}, "not a valid"),
        (compressed("nvfp4-pack-quantized", INT4), "'nvfp4-pack-quantized' is not supported"),
        (compressed("mixed-precision", INT4 | {"type": "float"}), "NVFP4, are not supported"),
        (compressed("int-quantized", INT4), "'int-quantized' is not supported"),
        (compressed("marlin-24", INT4), "'marlin-24' is not supported"),
        (compressed("pack-quantized", INT4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse weights"),
        (compressed("pack-quantized", INT4) | {"transform_config": {"config_groups": {}}}, "transform_config is not"),
    ],
)
def test_another_format_is_refused_by_name_from_the_config(tiny, quantisation, message):
    config = json.loads((tiny("qwen2") / "config.json").read_text())
    with pytest.raises(ModelError, match=message):
        families.describe(config | {"quantization_config": quantisation})


def damaged(folder, tensor, damage):
    def edit(weights):
        former = weights.pop(tensor)
        return weights | {tensor: damage(former).contiguous()} if damage else weights

    edit_weights(folder, edit)
    return folder


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("name", "tensor", "damage", "message"),
    [
        ("deepseek_v4_fp4", "layers.0.attn.wq_a.scale", None, "lack the tensor layers.0.attn.wq_a.weight_scale_inv"),
        ("deepseek_v4_fp4", "layers.0.attn.wq_b.scale", lambda x: x[:3], r"scale has shape \[3, 1\], but .* \[8, 1\]"),
        ("deepseek_v4_fp4", "layers.2.ffn.experts.4.w2.weight", None, "lack the tensor .*experts.4.w2.weight"),
        ("deepseek_v4_fp4", "layers.1.ffn.experts.0.w1.weight", torch.Tensor.half, "is F16; supported are I8, U8"),
        ("gpt_oss_mxfp4", "model.layers.0.mlp.experts.down_proj_blocks", None, "lack the tensor .*down_proj_blocks"),
        ("awq", f"{UP}.qzeros", None, f"lack the tensor {UP}.qzeros"),
        ("awq", f"{UP}.qweight", lambda x: x.T, r"qweight has shape \[44, 128\], but .* \[128, 44\]"),
        ("awq_experts", "model.layers.1.experts.0.up_proj.scales", None, "lack the tensor .*experts.0.up_proj.scales"),
        ("compressed_int4_actorder", f"{UP}.weight_g_idx", None, f"lack the tensor {UP}.weight_g_idx"),
        ("fbgemm_fp8", f"{UP}.weight", lambda x: x.to(torch.float8_e5m2), "is F8_E5M2; supported are F8_E4M3"),
    ],
)
def test_damage_to_a_quantised_tensor_is_refused_by_name(copy_of, name, tensor, damage, message):
    folder = damaged(copy_of(name), tensor, damage)
    with pytest.raises(ModelError, match=message):
        locate_tensors(folder, describe(folder))


@pytest.mark.parametrize(
    ("name", "tensor", "damage", "message"),
    [
        ("gptq", f"{UP}.qzeros", lambda x: x + 1, "qzeros has zero points other than 8"),
        ("gptq", f"{UP}.g_idx", lambda x: x.flip(0), "g_idx reorders the inputs"),
        ("compressed_int4_actorder", f"{UP}.weight_g_idx", lambda x: x * 0, "does not put 64 inputs in each group"),
    ],
)
def test_values_that_contradict_the_config_fail_the_load(copy_of, name, tensor, damage, message):
    folder = damaged(copy_of(name), tensor, damage)
    model = describe(folder)
    with pytest.raises(ModelError, match=message):
        open_reader(folder, model).linear(model.layers[1].feed_forward.up)


def test_stored_zero_points_and_group_indices_hold_though_the_config_omits_them(quantised, copy_of):
    folder = copy_of("compressed_int4_actorder")
    edit_config(folder, quantization_config=compressed("pack-quantized", INT4))
    assert describe(folder) == describe(quantised("compressed_int4_actorder")[0])
