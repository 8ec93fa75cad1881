"""The CPU's kernels for embedders and rerankers, against PyTorch's own operations in float64."""

import pytest
import torch
from torch.nn import functional

from tests.support.cpu_kernels import batch_of, cpu_kernels
from workers.kernels.interface import AttentionHeads
from workers.kernels.packing import Weights
from workers.model.description import Activation, ActivationKind
from workers.model.sharding import HeadShard

LENGTHS = [1, 2, 15, 16, 17, 31, 32, 33, 95, 96, 97, 300, 5]  # around a span's half, a span and a chunk of keys
ALL_HEADS = HeadShard(heads=range(3), kv_heads=range(3), heads_per_kv_head=1)
UNEVEN_GQA = HeadShard(heads=range(4, 9), kv_heads=range(1, 3), heads_per_kv_head=3)


def attend(qkv, layer, lengths=LENGTHS):
    with cpu_kernels("float32", max_rows=sum(lengths)) as kernels:
        return kernels.compile(lambda: kernels.attend_uncached(kernels.look_up(qkv), layer))(batch_of(lengths)).clone()


def random_qkv(layer):
    width = (len(layer.heads.heads) + 2 * len(layer.heads.kv_heads)) * layer.head_dim
    return torch.randn(sum(LENGTHS), width, generator=torch.Generator().manual_seed(0))


def exactly(qkv, layer):
    kv_heads = len(layer.heads.kv_heads)
    heads = qkv.double().unflatten(1, (-1, layer.head_dim)).transpose(0, 1)
    queries, keys, values = heads.split([len(layer.heads.heads), kv_heads, kv_heads])
    scores = queries @ keys[layer.heads.kv_head_of()].mT * layer.scale
    if layer.soft_cap:
        scores = (scores / layer.soft_cap).tanh() * layer.soft_cap
    visible = torch.ones(len(qkv), len(qkv), dtype=torch.bool)
    if layer.is_causal:
        visible = visible.tril().triu(1 - (layer.window or len(qkv)))
    weights = scores.exp() * visible
    total = weights.sum(-1, keepdim=True) + (0 if layer.sinks is None else layer.sinks.exp()[:, None, None])
    return (weights / total @ values[layer.heads.kv_head_of()]).transpose(0, 1).flatten(1)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": False},
        {"is_causal": False, "head_dim": 64, "heads": UNEVEN_GQA},
        {"head_dim": 128, "heads": UNEVEN_GQA},
        {"window": 1},
        {"window": 20, "soft_cap": 2.0},
        {"window": 130, "sinks": torch.tensor([-1.0, 0.5, 3.0])},
    ],
    ids=lambda options: "+".join(options),
)
def test_each_input_attends_only_to_itself(options):
    layer = AttentionHeads(**{"heads": ALL_HEADS, "head_dim": 32, "scale": 0.3, "window": None} | options)
    qkv = random_qkv(layer)
    expected = torch.cat([exactly(rows, layer) for rows in qkv.split(LENGTHS)])
    assert (attend(qkv, layer) - expected).abs().max() < 2e-5


def test_an_input_gets_the_same_bits_in_any_batch_and_its_nan_stays_its_own():
    layer = AttentionHeads(heads=ALL_HEADS, head_dim=32, scale=0.3, window=None, is_causal=False)
    qkv = random_qkv(layer)
    inputs = qkv.split(LENGTHS)
    inputs[3].fill_(torch.nan)
    together = attend(qkv, layer).split(LENGTHS)
    assert [index for index, rows in enumerate(together) if not rows.isfinite().all()] == [3]
    assert torch.equal(together[2], attend(inputs[2], layer, lengths=LENGTHS[2:3]))


def test_gelu_is_the_exact_one():
    rows = torch.cat([torch.linspace(-12, 12, 32 * 600), torch.tensor([-1e30, 1e30]).repeat(16)]).view(-1, 32)
    with cpu_kernels("float32") as kernels:
        identity = kernels.matrix([Weights(torch.eye(32), bias=None)])
        step = kernels.compile(lambda: kernels.linear(kernels.look_up(rows), identity, Activation(ActivationKind.GELU)))
        torch.testing.assert_close(
            step(batch_of([len(rows)])), functional.gelu(rows.double()).float(), atol=1e-6, rtol=0
        )
