"""Times the matrix kernel on packed weights, beside the card's roofline and cuBLAS on the same weights unpacked.

It also times the LoRA kernels, beside the product that they add to.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import torch

from benchmarks.gpu.card import DEVICE, IS_REAL, Card, size
from benchmarks.gpu.jobs import Job
from tests.gpu.lora_cases import random_update
from tests.gpu.matrix_cases import FORMATS
from tests.gpu.rig import TOLERANCES, Rig
from tests.support.random_weights import random_packed
from workers.kernels.interface import Expert
from workers.kernels.packing import AnyWeights, Weights, dequantise
from workers.model.description import Activation, ActivationKind
from workers.model.quantisation import MXFP4

TIMED_FORMATS = ("Q4_0", "Q4_K", "Q6_K", "Q8_0", "IQ4_XS", "fp8-blocks", "awq", "gptq-act-order")
SHAPES = [(6144, 4096), (4096, 14336)] if IS_REAL else [(64, 256)]
"""The outputs and inputs of Llama-3.1-8B's QKV and down projections."""

ROWS = (1, 16, 64, 256, 4096) if IS_REAL else (2,)
_BEYOND_L2_BYTES = size(256 << 20, 1)


def jobs() -> Iterator[Job]:
    for name in TIMED_FORMATS:
        yield Job(f"time kernel matrix in {name}", partial(_time_dense, name))
    yield Job("time kernel MoE", _time_moe)
    yield Job("time kernel LoRA", _time_lora)


def _time_dense(name: str) -> None:
    card = Card()
    kernels = Rig(card.dtype).start()
    packing = FORMATS[name]

    def time_rows(label: str, weights: AnyWeights, weight_bytes: int, rows: torch.Tensor) -> torch.Tensor:
        """Take several copies in turn, as a model takes its layers, so that none is read from the L2 cache."""
        copies = [kernels.matrix([weights]) for _ in range(-(-_BEYOND_L2_BYTES // weight_bytes))]
        seconds = card.seconds(lambda: [kernels.linear(rows, copy) for copy in copies]) / len(copies)
        card.report(label, seconds, weight_bytes, flops=2 * rows.numel() * weights.outputs)
        return kernels.linear(rows, copies[0]).float()

    for outputs, inputs in SHAPES:
        packed = random_packed(packing, outputs, inputs)
        plain = Weights(dequantise(packed).to(card.dtype))
        for count in ROWS:
            rows = card.random(count, inputs)
            label = f"{outputs:,} x {inputs:,}, {count:,} rows"
            ours = time_rows(label, packed, outputs * packing.row_bytes(inputs), rows)
            theirs = time_rows("  cuBLAS, unpacked", plain, plain.matrix.nbytes, rows)
            error = (ours - theirs).abs().max() / theirs.abs().max()
            assert error <= TOLERANCES[card.dtype], f"the results differ by {error:.2g}"


def _time_lora() -> None:
    """The rows are shared evenly among up to four adapters."""
    card = Card()
    rig = Rig(card.dtype)
    kernels = rig.start_uncached()
    for (outputs, inputs), rank in product(SHAPES, (16, 64)):
        matrix = kernels.matrix([Weights(card.random(outputs, inputs))])
        table = kernels.lora_table(matrix)
        for slot in range(4):
            kernels.set_adapter(slot, [random_update(rig, table, rank, inputs, outputs)])
        for count in ROWS:
            batch = rig.whole_inputs([count])
            kernels.compile(lambda: torch.empty(0))(replace(batch, adapters=batch.positions * 4 // count))
            plain = partial(kernels.linear, card.random(count, inputs), matrix)
            base, adapted = card.seconds(plain), card.seconds(partial(plain, lora=table))
            label = f"{outputs:,} x {inputs:,}, rank {rank}, {count:,} rows"
            print(f"{label:52} {1e6 * (adapted - base):9,.1f} us on top of {1e6 * base:,.1f} us")


def _time_moe() -> None:
    """A layer of gpt-oss-20b, which takes 4 of 32 experts for each row."""
    card = Card()
    kernels = Rig(card.dtype).start()
    width = size(2880, 32)
    count = size(32, 4)
    for label, weights, row_bytes in (
        ("floats", Weights(card.random(width, width) / width), width * card.dtype.itemsize),
        ("MXFP4", random_packed(MXFP4, width, width), MXFP4.row_bytes(width)),
    ):
        experts = kernels.experts([Expert(weights, weights, weights)] * count, count)
        for rows in (1, 32, 4096) if IS_REAL else (2,):
            routing_weights, chosen = torch.rand(rows, count, device=DEVICE).topk(4)
            routes = torch.cat([chosen, routing_weights], dim=1)
            work = partial(kernels.moe, card.random(rows, width), routes, experts, Activation(ActivationKind.SILU))
            moved_bytes = len(chosen.unique()) * 3 * width * row_bytes
            card.report(f"{label}, {rows:,} rows", card.seconds(work), moved_bytes, flops=24 * rows * width**2)
