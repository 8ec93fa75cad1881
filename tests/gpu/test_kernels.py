"""Every Triton kernel against the reference: on the GPU if there is one, and otherwise in Triton's interpreter."""

from functools import partial
from itertools import product

import pytest
import torch

pytest.importorskip("triton")

from tests.gpu.cases import CASES, IndexerShape, compressed_attention
from tests.gpu.rig import check, dtypes
from tests.support.cases import sampled
from workers.kernels.gpu import indexer

ALWAYS = [
    ("norms-150", "float32"),
    ("activations-77", "float16"),
    ("activations-77", "float32"),  # which tells the two kinds of GELU apart
    ("attention-32-uneven-shard", "float16"),
    ("attention-32-overflow", "float16"),
    ("attention-64-window-extras", "bfloat16"),
    ("attention-32-spans-window-extras", "float16"),
    ("attention-fp8-80", "float16"),
    ("sigmoid-gates-77", "float16"),
    ("delta-rule-uneven-shard", "float32"),
    ("delta-rule-overflow", "bfloat16"),
    ("delta-rule-spans", "float16"),
    ("uncached-32", "bfloat16"),
    ("uncached-64-extras-uneven-shard", "float32"),
    ("uncached-80-causal-window", "float16"),
    ("encoder-embedding", "float16"),
    ("lora-fused", "float32"),
    ("lora-gated-packed", "float16"),
    ("lora-many-and-head", "bfloat16"),
    ("compressed-4-indexed", "float32"),
    ("compressed-4-indexed-spans", "float16"),
    ("compressed-4-hisparse", "float32"),
    ("moe-slots-streaming", "float16"),
    *((f"dense-{name}", "float16") for name in ("Q8_0", "Q4_1", "Q5_0", "Q6_K", "fp8-rows", "awq", "int4-96")),
    ("dense-mixed-parts", "float16"),
    ("embedding-gptq-act-order", "float16"),
    ("moe-mixed", "float16"),
    ("moe-fp8", "float16"),
    ("moe-fp4", "bfloat16"),
    ("router-softplus", "float32"),
    ("router-512-top-10-as-scored", "float32"),
    ("hyper-connections-3", "float32"),
    ("penalties", "float32"),
    ("sampling-301", "float32"),
    ("moves", "float16"),
]


@pytest.mark.parametrize(("case", "dtype"), sampled(product(CASES, dtypes()), ALWAYS))
def test_a_kernel_matches_the_reference(case, dtype):
    check(CASES[case], getattr(torch, dtype))


@pytest.mark.slow
def test_the_indexer_takes_its_rows_in_tiles_and_its_entries_in_blocks(monkeypatch):
    monkeypatch.setattr(indexer, "_BLOCK", 16)
    monkeypatch.setattr(indexer, "MAX_INDEXER_FLOATS", 16 * 50)
    check(partial(compressed_attention, rate=4, indexer=IndexerShape(heads=24, head_dim=16, top_k=8)), torch.float32)
