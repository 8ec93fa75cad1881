"""The CPU's kernels for quantised weights, against PyTorch on the dequantised ones."""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch
from torch.nn.functional import silu

from tests.support.cases import sampled
from tests.support.cpu_kernels import batch_of, cpu_kernels
from tests.support.random_weights import random_packed
from workers import cpu_info
from workers.kernels.cpu.packer import WeightPacker
from workers.kernels.interface import Expert
from workers.kernels.packing import Weights, dequantise, take_columns
from workers.model.description import Activation, ActivationKind
from workers.model.quantisation import GGUF_FORMATS, QuantFormat, ScaleType, fp8_format

ZERO_POINTS = QuantFormat("AWQ", bits=4, block=128, has_zero_points=True, scale_type=ScaleType.BFLOAT16)
FORMATS = GGUF_FORMATS | {"AWQ": ZERO_POINTS, "FP8": fp8_format(128), "FP8_rows": fp8_format()}
UNLIKE = ["Q4_0", "Q8_0", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4", "AWQ", "FP8"]  # between them they take every path
SILU = Activation(ActivationKind.SILU)
INPUTS = 2304  # more than a chunk of units, and several slices
ROWS = [1, 2, 3, 4, 5, 6, 7, 13, 200]


def run(dtype, rows, forward, counts):
    """Yield what `forward(kernels, rows)` gives for the first so many rows."""
    with cpu_kernels(dtype) as kernels:
        step = kernels.compile(lambda: forward(kernels, kernels.look_up(rows)))
        for count in counts:
            yield step(batch_of([count])).float().clone()


def whole_rows(count, inputs):
    """Return activations that 8 bits hold exactly, with another scale in each unit and some that saturate a sum."""
    units = torch.randint(-127, 128, (count, inputs // 32, 32), generator=torch.Generator().manual_seed(1)).float()
    units[:, :, 5] = 127
    units[:, 0] = 127
    units[:, 1] = -127
    return (units * 2.0 ** (-8 - torch.arange(count * inputs // 32).view(count, -1, 1) % 3)).flatten(1)


def weights_of(name, outputs, inputs=INPUTS, seed=0, **changes):
    generator = torch.Generator().manual_seed(seed)
    if name == "plain":
        matrix = torch.randn(outputs, inputs, generator=generator).div(inputs**0.5).bfloat16().float()
        return Weights(matrix, bias=torch.randn(outputs, generator=generator))
    return random_packed(replace(FORMATS[name], **changes), outputs, inputs, generator, bias=True)


def exactly(rows, weights):
    matrix = weights.matrix if isinstance(weights, Weights) else dequantise(weights)
    return (rows.double() @ matrix.double().T + weights.bias).float()


def error(found, exact):
    return ((found - exact).norm(dim=1) / exact.norm(dim=1)).max()


@pytest.mark.parametrize(
    ("name", "dtype"),
    sampled(list(product(FORMATS, ["bfloat16", "float32"])), [*product(UNLIKE, ["bfloat16"]), ("Q5_K", "float32")]),
)
def test_every_height_of_tile_multiplies_exactly(name, dtype):
    weights = weights_of(name, outputs=77)
    rows = whole_rows(max(ROWS), INPUTS)
    rounds_weights = name.startswith("FP8") and dtype == "bfloat16" and "avx512bf16" in cpu_info.cpu_features()
    for found in run(dtype, rows, lambda kernels, rows: kernels.linear(rows, kernels.matrix([weights])), ROWS):
        assert error(found, exactly(rows[: len(found)], weights)) < (4e-3 if rounds_weights else 1e-5)


@pytest.mark.parametrize(("outputs", "inputs"), [(77, 2304), (250, 96), (384, 1540)])
def test_many_rows_in_float32_multiply_exactly(outputs, inputs):
    gate, up = (weights_of("plain", outputs, inputs, seed) for seed in range(2))
    rows = torch.randn(640, inputs, generator=torch.Generator().manual_seed(0))
    counts = [47, 48, 97, 265, 640]
    for found in run("float32", rows, lambda kernels, rows: kernels.linear(rows, kernels.matrix([up])), counts):
        assert error(found, exactly(rows[: len(found)], up)) < 1e-5
    for found in run(
        "float32", rows, lambda kernels, rows: kernels.linear(rows, kernels.matrix([up], gate), SILU), counts
    ):
        assert error(found, (silu(exactly(rows, gate)) * exactly(rows, up))[: len(found)]) < 1e-5


def test_a_row_gets_the_same_bits_in_any_batch_and_its_nan_stays_its_own():
    weights = weights_of("Q4_0", outputs=64)
    rows = torch.randn(40, INPUTS, generator=torch.Generator().manual_seed(0))
    rows[1, 70] = torch.nan
    rows[2, 9] = torch.inf
    rows[3] = 0
    alone, few, many = run(
        "bfloat16", rows, lambda kernels, rows: kernels.linear(rows, kernels.matrix([weights])), [1, 4, 40]
    )
    assert torch.equal(alone[0], few[0]) and torch.equal(alone[0], many[0])
    assert many.isfinite().any(dim=1).tolist() == [row not in (1, 2) for row in range(40)]
    assert torch.equal(many[3], weights.bias)
    assert error(many[4:], exactly(rows[4:], weights)) < 0.01


def test_the_rows_of_the_lm_head_lose_almost_nothing_to_rounding():
    weights = weights_of("Q6_K", outputs=40)
    rows = torch.randn(200, INPUTS, generator=torch.Generator().manual_seed(0)).bfloat16().float()

    def forward(kernels, rows):
        return kernels.linear(kernels.select_sampled(rows), kernels.matrix([weights]))

    for found in run("bfloat16", rows, forward, [1, 3, 4, 200]):
        assert error(found, exactly(rows[: len(found)], weights)) < 1e-4


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_parts_of_a_matrix_may_differ_in_format_and_in_order(dtype):
    parts = [weights_of(name, outputs) for name, outputs in [("Q4_0", 40), ("plain", 16), ("plain", 8), ("Q6_K", 33)]]
    parts += [weights_of("AWQ", 20, seed=seed, is_reordered=True) for seed in (1, 2)]
    rows = whole_rows(9, INPUTS)
    (found,) = run(dtype, rows, lambda kernels, rows: kernels.linear(rows, kernels.matrix(parts)), [9])
    exact = torch.cat([exactly(rows, part) for part in parts], dim=1)
    assert error(found[:, :97], exact[:, :97]) < 1e-5
    assert error(found, exact) < (1e-5 if dtype == "float32" else 0.02)


@pytest.mark.parametrize(("gate", "up"), [("Q4_0", "Q6_K"), ("plain", "Q4_0"), ("Q4_0", "plain"), ("AWQ", "AWQ")])
def test_experts_may_have_a_format_for_each_projection(gate, up):
    def expert(seed):
        order = {"is_reordered": True} if gate == "AWQ" else {}
        projections = [(gate, 96, 256), (up, 96, 256), ("Q4_0", 256, 96)]
        return Expert(*(weights_of(*each, seed=3 * seed + i, **order) for i, each in enumerate(projections)))

    experts = [expert(seed) for seed in range(3)]
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(200, 256, generator=generator)
    chosen = torch.stack([torch.randperm(4, generator=generator)[:2] for _ in rows])  # 3 is another rank's
    routes = torch.cat([chosen, torch.rand(200, 2, generator=generator)], dim=1)

    def forward(kernels, rows):
        return kernels.moe(rows, kernels.look_up(routes), kernels.experts(experts, len(experts)), SILU)

    outputs = [exactly(silu(exactly(rows, each.gate)) * exactly(rows, each.up), each.down) for each in experts]
    outputs = torch.stack([*outputs, torch.zeros_like(rows)], dim=1)
    exact = (outputs.gather(1, chosen[:, :, None].expand(-1, -1, 256)) * routes[:, 2:, None]).sum(dim=1)
    for found in run("bfloat16", rows, forward, [1, 200]):
        assert error(found, exact[: len(found)]) < 0.03


def test_a_shard_that_begins_and_ends_inside_blocks_stays_packed():
    whole = weights_of("Q6_K", outputs=33, inputs=1024)
    shard = take_columns(whole, range(128, 672), inputs=1024)
    rows = whole_rows(7, 544)
    (found,) = run("float32", rows, lambda kernels, rows: kernels.linear(rows, kernels.matrix([shard])), [7])
    assert shard.packing.block == 128
    assert error(found, rows @ dequantise(whole)[:, 128:672].T + whole.bias) < 1e-5


def test_a_tall_embedding_is_read_from_its_packed_form():
    table = replace(weights_of("Q6_K", outputs=4200, inputs=256), bias=None)

    def forward(kernels, _):
        return kernels.embed(kernels.matrix([table]), tokens=range(-4100, 100), scale=2.0, positions=None)

    (found,) = run("bfloat16", torch.zeros(120, 16), forward, [120])
    assert torch.equal(found, torch.cat([2 * dequantise(table)[4100:], torch.zeros(20, 256)]))


@pytest.mark.parametrize("name", FORMATS)
def test_a_packed_matrix_takes_the_bytes_that_the_ledger_counts(name):
    panels = WeightPacker(torch.bfloat16, threads=1).pack(weights_of(name, outputs=128, inputs=512))
    assert panels.words.nbytes + panels.terms.nbytes == 128 * FORMATS[name].row_bytes(512)


@pytest.mark.skipif("avx512f" not in cpu_info.cpu_features(), reason="the other tests run on AVX2 here")
@pytest.mark.parametrize("names", sampled(["Q4_0 or Q8_0", "not float32"], ["Q4_0 or Q8_0"]))
def test_avx2_alone_gives_the_same(names):
    haswell = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    chosen = f"every_height and bfloat16 and ({names})"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", "-k", chosen, __file__]
    done = subprocess.run(command, env=haswell, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
