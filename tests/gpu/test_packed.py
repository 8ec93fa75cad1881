"""Packed weights on the Triton back end: whole engines against transformers, and the bytes that are held."""

from contextlib import nullcontext
from itertools import product

import pytest
import torch

pytest.importorskip("triton")

from tests.gpu.matrix_cases import FORMATS, MATRIX_CASES
from tests.gpu.recording import recorded_graphs
from tests.gpu.rig import Rig, check
from tests.gpu.serving import check_against_its_twin
from tests.support.gguf_files import write_dequantised, write_gguf, write_tiny_checkpoint
from tests.support.quantised import QUANTISED, write_quantised
from tests.support.random_weights import bytes_in, random_packed
from workers.kernels.gpu import matmul
from workers.kernels.gpu.chip import Chip, cdiv
from workers.kernels.gpu.needs import MAX_SPLIT_K_FLOATS
from workers.kernels.gpu.weights import Segment
from workers.kernels.interface import Expert
from workers.model.tensors import Linear
from workers.status import CacheOutcome

GPUS = torch.cuda.device_count()
with_graphs = nullcontext if GPUS else recorded_graphs


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tp_size"), list(product(QUANTISED, [1, 2])))
def test_a_quantised_checkpoint_matches_its_dequantised_twin(tiny, tmp_path, name, tp_size):
    if 0 < GPUS < tp_size:
        pytest.skip("needs two GPUs, or none")
    with with_graphs() if tp_size == 1 else nullcontext():
        check_against_its_twin(*write_quantised(name, tiny, tmp_path), tp_size=tp_size)


@pytest.mark.slow
@pytest.mark.parametrize("tp_size", [1, 2])
def test_a_gguf_file_of_mixed_types_matches_its_dequantised_weights(tmp_path, tp_size):
    def type_of(name):
        by_part = {"norm": "F32", "bias": "F32", "rope": "F32", "embd": "Q6_K", "attn_v": "Q6_K", "gate": "IQ4_XS"}
        return next((chosen for part, chosen in by_part.items() if part in name), "Q4_K")

    if 0 < GPUS < tp_size:
        pytest.skip("needs two GPUs, or none")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2}
    folder = write_tiny_checkpoint("llama", tmp_path / "model", **sizes)
    file = write_gguf(folder, tmp_path / "model.gguf", type_of)
    check_against_its_twin(file, write_dequantised(folder, file, tmp_path / "plain"), tp_size=tp_size)


@pytest.mark.slow
def test_packed_weights_return_from_the_weight_cache(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("MUNTIN_WEIGHT_CACHE_DIR", str(tmp_path / "cache"))
    folders = write_quantised("gptq_desc_act", tiny, tmp_path)
    outcomes = [check_against_its_twin(*folders, weight_cache_bytes=1 << 30) for _ in range(2)]
    assert outcomes == [CacheOutcome.MISS, CacheOutcome.HIT]


def test_a_graph_can_look_up_a_packed_embedding():
    with with_graphs():
        check(MATRIX_CASES["embedding-Q6_K"], torch.float32)


@pytest.mark.parametrize("name", FORMATS)
def test_the_device_holds_the_bytes_that_the_ledger_counts(name):
    kernels = Rig(torch.float16).start()
    gate, up, down = (random_packed(FORMATS[name], outputs=40, inputs=544, bias=True) for _ in range(3))
    counted = Linear("matrix", outputs=40, inputs=544, bias=True, packing=FORMATS[name]).bytes(element_bytes=2)
    assert bytes_in(kernels.matrix([up], gate)) == 2 * counted
    padding = bytes_in(kernels.experts([Expert(gate, up, down)] * 2, count=2)) - 6 * counted
    assert 0 <= padding < 6 * 7 * 128  # Each tensor of a record begins on a multiple of 128 bytes.


@pytest.mark.parametrize(("outputs", "inputs"), [(2048, 2048), (6144, 4096), (4096, 14336), (128_256, 4096)])
def test_decoding_gives_every_sm_work_within_the_planned_scratch_space(outputs, inputs):
    chip = Chip(capability=(9, 0), sm_count=128)
    segment = Segment(FORMATS["Q4_0"], inputs=inputs, codes=torch.empty(outputs, 0), bias=None)
    tiling = matmul._dense_tiling(chip, torch.bfloat16, rows=1)
    splits = matmul._splits(chip, tiling, segment)
    assert splits * cdiv(outputs, tiling.block_n) >= chip.sm_count
    assert splits == 1 or splits * tiling.block_m * outputs <= MAX_SPLIT_K_FLOATS
