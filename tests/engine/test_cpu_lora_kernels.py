"""The CPU's LoRA kernels, against products with the merged matrices in float64."""

import pytest
import torch
from torch.nn.functional import silu

from tests.support.cpu_kernels import batch_of, cpu_kernels
from tests.support.random_weights import random_packed
from workers.batch import NO_ADAPTER
from workers.kernels.interface import LoRAWeights
from workers.kernels.packing import Weights, dequantise
from workers.model.description import Activation, ActivationKind
from workers.model.lora import ADAPTER_SLOTS
from workers.model.quantisation import GGUF_FORMATS

INPUTS = 96
LAST_SLOT = ADAPTER_SLOTS - 1
SLOTS = [NO_ADAPTER, 0, 1, 2, 7, LAST_SLOT]
LENGTHS = [3, 1, 8, 19, 2, 700]  # The last makes the batch run in two parts.
RANKS = {0: [1, 0, 0], 1: [8, 8, 8], 2: [0, 5, 131], 7: [0, 0, 0], LAST_SLOT: [3, 16, 0]}  # by slot, of each part


class Case:
    """A matrix of several parts, some adapters for it, and rows to multiply."""

    def __init__(self, outputs, quantised):
        generator = torch.Generator().manual_seed(0)

        def random(*shape):
            return torch.randn(*shape, generator=generator).div(shape[-1] ** 0.5).bfloat16().float()

        self.rows = random(sum(LENGTHS), INPUTS) * 8
        self.parts = [
            random_packed(GGUF_FORMATS["Q8_0"], count, INPUTS, generator, bias=True)
            if quantised
            else Weights(random(count, INPUTS), bias=random(count))
            for count in outputs
        ]
        self.factors = {
            slot: [(random(rank, INPUTS), random(count, rank)) for count, rank in zip(outputs, ranks, strict=False)]
            for slot, ranks in RANKS.items()
        }

    def attach(self, kernels, table, slot):
        updates = [
            LoRAWeights(table=table, a=a, b=b, first_output=sum(part.outputs for part in self.parts[:index]))
            for index, (a, b) in enumerate(self.factors[slot])
            if len(a)
        ]
        kernels.set_adapter(slot, updates)

    def exactly(self, slots=SLOTS):
        base = torch.cat([part.matrix if isinstance(part, Weights) else dequantise(part) for part in self.parts])
        results = []
        for rows, slot in zip(self.rows.split(LENGTHS), slots, strict=True):
            merged = base if slot == NO_ADAPTER else base + torch.cat([b @ a for a, b in self.factors[slot]])
            results.append(rows.double() @ merged.double().T + torch.cat([part.bias for part in self.parts]))
        return torch.cat(results)


def error(found, exact):
    return ((found - exact).norm(dim=1) / exact.norm(dim=1)).max()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.03)])
@pytest.mark.parametrize("quantised", [False, True], ids=["plain", "quantised"])
@pytest.mark.parametrize("is_gated", [False, True], ids=["fused", "gated"])
def test_each_row_gets_the_updates_of_its_own_adapter(dtype, tolerance, quantised, is_gated):
    case = Case(outputs=[77, 77] if is_gated else [45, 7, 70], quantised=quantised)
    expected = case.exactly()
    with cpu_kernels(dtype) as kernels:
        if is_gated:
            matrix = kernels.matrix(case.parts[1:], gate=case.parts[0])
            expected = silu(expected[:, :77]) * expected[:, 77:]
        else:
            matrix = kernels.matrix(case.parts)
        table = kernels.lora_table(matrix)
        activation = Activation(ActivationKind.SILU) if is_gated else None
        step = kernels.compile(lambda: kernels.linear(kernels.look_up(case.rows), matrix, activation, table))
        for slot in RANKS:
            case.attach(kernels, table, slot)
        assert error(step(batch_of(LENGTHS, adapters=SLOTS)), expected) < tolerance


def test_sampled_rows_keep_their_adapters_and_a_freed_slot_leaves_nothing():
    case = Case(outputs=[45, 7, 70], quantised=False)
    sampled = [0, 3, 11, 12, 30, 32, 732]
    plain = case.exactly(slots=[NO_ADAPTER] * len(SLOTS))[sampled]
    with cpu_kernels("float32") as kernels:
        matrix = kernels.matrix(case.parts)
        table = kernels.lora_table(matrix)
        step = kernels.compile(
            lambda: kernels.linear(kernels.select_sampled(kernels.look_up(case.rows)), matrix, lora=table)
        )
        for slot in RANKS:
            case.attach(kernels, table, slot)
        assert error(step(batch_of(LENGTHS, sampled, adapters=SLOTS)), case.exactly()[sampled]) < 1e-5
        assert error(step(batch_of(LENGTHS, sampled)), plain) < 1e-5
        for slot in RANKS:
            kernels.set_adapter(slot, [])
        assert error(step(batch_of(LENGTHS, sampled, adapters=SLOTS)), plain) < 1e-5
