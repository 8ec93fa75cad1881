"""The CPU kernels give a lone request's row the same bits, whether it is decoded by itself or verified in a draft."""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch

from tests.engine.test_cpu_formats import INPUTS, SILU, UNLIKE, weights_of
from tests.support.cases import sampled
from tests.support.cpu_kernels import batch_of, cpu_kernels
from tests.support.engines import running
from tests.support.models import TINY, VOCABULARY, tokens
from tests.support.speculation import KnowingProposer, always_drafting, speculation, without_drafts
from workers import cpu_info
from workers.kernels.interface import Expert, LoRAWeights
from workers.messages import Request, Sampling
from workers.speculation import MAX_DRAFT_TOKENS

DTYPES = ["bfloat16", "float32"]
ROW_COUNTS = [*range(2, MAX_DRAFT_TOKENS + 2), 63, 200]  # In float32, so many rows take the wide kernel.
MATRICES = sampled(
    list(product(["plain", *UNLIKE], DTYPES)),
    always=[*product(["plain"], DTYPES), ("Q4_0", "bfloat16"), ("FP8", "bfloat16"), ("Q5_K", "float32")],
)


def random_rows(count, width, seed=0):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(seed))


def check_any_count_of_rows(kernels, forward, adapters=None):
    """Compare the rows of `forward`, which looks up its inputs by token, with what each gives in a step of its own."""
    step = kernels.compile(forward)
    one = batch_of([1], adapters=adapters)
    alone = torch.cat([step(replace(one, tokens=one.tokens + row)).clone() for row in range(max(ROW_COUNTS))])
    assert alone.isfinite().all() and len(alone.unique(dim=0)) == len(alone)
    unequal = [count for count in ROW_COUNTS if not step(batch_of([count], adapters=adapters)).equal(alone[:count])]
    assert not unequal


@pytest.mark.parametrize(("name", "dtype"), MATRICES)
def test_a_product_of_several_slices_with_an_adapter_is_the_same_for_any_count_of_rows(name, dtype):
    rows = random_rows(max(ROW_COUNTS), INPUTS)
    with cpu_kernels(dtype) as kernels:
        matrix = kernels.matrix([weights_of(name, outputs=77)])
        table = kernels.lora_table(matrix)
        a, b = random_rows(5, INPUTS, seed=1) / INPUTS, random_rows(77, 5, seed=2)
        kernels.set_adapter(0, [LoRAWeights(table=table, a=a, b=b, first_output=0)])
        check_any_count_of_rows(kernels, lambda: kernels.linear(kernels.look_up(rows), matrix, lora=table), [0])


@pytest.mark.parametrize(("name", "dtype"), MATRICES)
def test_experts_of_several_slices_are_the_same_for_any_count_of_rows(name, dtype):
    rows = random_rows(max(ROW_COUNTS), INPUTS)
    weights, chosen = random_rows(len(rows), 3, seed=1).softmax(dim=1).topk(2)
    routes = torch.cat([chosen, weights], dim=1)
    shapes = [(256, INPUTS), (256, INPUTS), (INPUTS, 256)]
    experts = [Expert(*(weights_of(name, *shape, seed=3 * e + i) for i, shape in enumerate(shapes))) for e in range(3)]
    with cpu_kernels(dtype) as kernels:
        packed = kernels.experts(experts, len(experts))
        check_any_count_of_rows(
            kernels, lambda: kernels.moe(kernels.look_up(rows), kernels.look_up(routes), packed, SILU)
        )


class FixedLengthProposer(KnowingProposer):
    """Drafts `length` tokens of one reply, of which it first has nearly all right."""

    def __init__(self, reply, length):
        super().__init__(lambda _: reply, VOCABULARY)
        self.restart(first_turn=length - 1)
        self._length = length

    def propose(self, limits, price):
        return super().propose({state: min(limit, self._length) for state, limit in limits.items()}, price)


def check_drafts_change_no_bit(folder, **options):
    """The reply crosses four blocks, and lies beyond every model's sliding window and two chunks of attention."""
    request = Request("", tokens(590, seed=0), 70, Sampling(logprobs=5))
    with running(folder, speculation=speculation(max_tokens=MAX_DRAFT_TOKENS), **options) as engine:
        plain = without_drafts(engine, [request])[""]
        for length in (1, 4, 17, MAX_DRAFT_TOKENS):
            proposer = FixedLengthProposer(plain.tokens, length)
            output = always_drafting(engine, proposer).generate([replace(request, cache_salt=str(length))])[""]
            assert (length, length) in proposer.outcomes
            assert (output.tokens, output.logprobs) == (plain.tokens, plain.logprobs), f"drafts of {length}"


SETTINGS = {
    "one thread": {"threads": 1},  # whose sliding window has several chunks
    "split KV": {"threads": 6},
    "FP8 KV": {"threads": 3, "kv_cache_dtype": "float8_e4m3fn"},
    "two ranks": {"threads": 2, "tp_size": 2},
}
QUICK = [
    ("long_gemma3", "one thread", "float32"),
    ("long_gemma3", "split KV", "float32"),
    ("gpt_oss", "FP8 KV", "float32"),
    ("qwen3_5_moe", "split KV", "bfloat16"),
]
ALL = [
    *product(sorted(TINY.keys() - {"deepseek_v4"}), ["split KV"], DTYPES),
    *product(["long_gemma3", "gpt_oss"], ["one thread", "FP8 KV"], DTYPES),
    *product(["llama", "qwen3_5_moe"], ["two ranks"], DTYPES),
]


@pytest.mark.parametrize(("family", "setting", "dtype"), sampled(ALL, always=QUICK))
def test_drafts_of_any_length_change_no_bit_of_a_lone_reply(tiny, family, setting, dtype):
    check_drafts_change_no_bit(tiny(family), dtype=dtype, **SETTINGS[setting])


@pytest.mark.slow
@pytest.mark.skipif("avx512f" not in cpu_info.cpu_features(), reason="the other tests run on AVX2 here")
def test_these_hold_with_avx2_alone():
    haswell = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", __file__]
    done = subprocess.run(command, env=haswell, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
