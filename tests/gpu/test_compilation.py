"""Compiles the kernels for real GPUs, which Triton can do without one."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from tests.gpu.cases import CASES
from tests.support.pooling_models import write_pooling
from tests.support.quantised import write_quantised

ROOT = Path(__file__).parents[2]
SHARED_KIB = {75: 64, 80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
"""The most that a block may have, from the table of compute capabilities in NVIDIA's CUDA Programming Guide."""

MAX_SPILLED_BYTES = 64

ATTENTION = ("_attention_kernel", "_compressed_attention_kernel")
KV_READERS = (*ATTENTION, "_indexer_scores_kernel")
DELTA_PRODUCTS = ("_delta_solve_kernel", "_delta_scan_kernel")
DELTA_RULE = ("_convolution_kernel", "_delta_decode_kernel", *DELTA_PRODUCTS)
PRODUCTS = (*KV_READERS, "_matmul_kernel", "_lora_shrink_kernel", "_lora_expand_kernel", *DELTA_PRODUCTS)


def compiled(capability, dtype, names, cache):
    """Compile the named cases or models, check each kernel's shared memory and instructions, and return the reports."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", "tests.gpu.compiling", str(capability), dtype, *names]
    kernels = list(map(json.loads, subprocess.check_output(command, env=environment, cwd=ROOT).splitlines()))
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_KIB[capability] << 10, kernel
        instructions = " ".join(kernel["instructions"])
        if kernel["kernel"] in KV_READERS:
            assert "cp.async.cg" in instructions or "ld.global.v4" in instructions, kernel  # both move 16 bytes
        if kernel["kernel"] in ATTENTION:
            assert "ld.global.b16" not in instructions, kernel
        if kernel["kernel"] in PRODUCTS and capability >= 80 and dtype != "float32":
            assert "mma" in instructions, kernel
        if kernel["kernel"] in DELTA_RULE and kernel["occasion"].startswith("delta-rule-128"):  # the published shape
            assert "ld.global.v4" in instructions and kernel["stack"] <= MAX_SPILLED_BYTES, kernel
    return kernels


def check_that_only_loads_compile(folders, cache):
    """No request compiles a kernel, and a model compiles none for LoRA until it gets an adapter."""
    occasions = {(each["occasion"], "lora" in each["kernel"]) for each in compiled(90, "bfloat16", folders, cache)}
    assert occasions == {("load", False), ("adapter", True)}


def launched_kernels():
    """Return the names of all kernels, found in the source by their launches: `_name[grid](...)`."""
    source = "".join(file.read_text() for file in (ROOT / "workers/kernels/gpu").glob("*.py"))
    return set(re.findall(r"^ +(_\w+)\[", source, re.MULTILINE))


def test_every_parameter_that_a_kernel_exempts_from_specialisation_exists():
    """Triton ignores an unknown name there, and the kernel is then compiled again while requests wait."""
    exempted = [
        (node.name, name, {parameter.arg for parameter in node.args.args})
        for file in (ROOT / "workers/kernels/gpu").glob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.FunctionDef)
        for decorator in node.decorator_list
        for keyword in getattr(decorator, "keywords", [])
        if keyword.arg.startswith("do_not_specialize")
        for name in ast.literal_eval(keyword.value)
    ]
    assert exempted
    assert [(kernel, name) for kernel, name, parameters in exempted if name not in parameters] == []


def test_every_kernel_compiles_for_the_chip_with_the_least_shared_memory_that_has_bfloat16(tmp_path):
    names = ["norms-150", "attention-128-spans", "compressed-4-hisparse", "moe-slots-least", "sampling-301", "moves"]
    names += ["router-softplus", "hyper-connections-3", "penalties", "dense-Q5_K", "embedding-Q6_K"]
    names += ["attention-fp8-128", "uncached-32", "lora-many-and-head", "delta-rule-128-spans", "sigmoid-gates-77"]
    assert {kernel["kernel"] for kernel in compiled(89, "bfloat16", names, tmp_path)} == launched_kernels()


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("capability", "dtype"),
    [(75, "float16"), *((chip, "bfloat16") for chip in (80, 89, 90, 100, 120)), (89, "float32")],
)
def test_every_case_compiles_within_the_chips_limits(capability, dtype, tmp_path):
    assert {kernel["kernel"] for kernel in compiled(capability, dtype, CASES, tmp_path)} == launched_kernels()


@pytest.mark.slow
def test_float32_fits_the_oldest_chip_up_to_the_stated_head_dim(tmp_path):
    assert compiled(75, "float32", ["attention-128", "attention-256-window", "delta-rule-128"], tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_no_request_waits_for_the_compiler(tiny, tmp_path):
    folders = [tiny(family) for family in ("gpt2", "gemma4", "gpt_oss", "deepseek_v4", "qwen3_5_moe")]
    folders.append(tiny("sparse_deepseek_v4"))
    check_that_only_loads_compile(folders, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_no_request_to_a_pooling_model_waits_for_the_compiler(tmp_path):
    folders = [write_pooling(name, tmp_path / name) for name in ("bert", "xlm_roberta_reranker", "qwen3_embedder")]
    check_that_only_loads_compile(folders, tmp_path / "cache")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_no_request_to_a_quantised_model_waits_for_the_compiler(tiny, tmp_path):
    folders = [write_quantised(name, tiny, tmp_path / name)[0] for name in ("compressed_int4", "gptq_desc_act")]
    check_that_only_loads_compile(folders, tmp_path / "cache")
