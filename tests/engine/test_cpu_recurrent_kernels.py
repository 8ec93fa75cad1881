"""The CPU's kernels for Qwen3.5. The delta rule's oracle runs whole sequences in float64, and knows no state slots."""

import os
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

from kvcache.dtype import DType
from kvcache.geometry import CapacitySource, Geometry, PageCost
from kvcache.layout import CacheLayout, Entry, LayerCache, PoolSpec
from kvcache.slabs import KVStorage
from tests.support.cpu_kernels import batch_of, cpu_kernels
from tests.support.engines import engine_spec, generate_and_check, running
from tests.support.models import TINY, randomised, tokens
from workers import cpu_info
from workers.batch import NO_PAGE_CHANGES, NO_STATE, Batch, RowStates
from workers.distributed.channel import PlanChannel, Rendezvous
from workers.kernels.cpu.backend import CpuKernels
from workers.kernels.cpu.needs import unmet_need
from workers.kernels.interface import AttentionHeads, DeltaRuleLayer, NormWeights
from workers.kernels.router import ChooseExperts
from workers.model.description import ScoringFunction
from workers.model.sharding import DeltaHeadShard, HeadShard, Shard

TAPS = 4
SLOTS = 12
TOKENS = 400
SHAPES = {
    "published": (DeltaHeadShard(range(2), range(2), key_head_of=(0, 1)), 128, 128),
    "shared-keys": (DeltaHeadShard(range(3, 8), range(1, 3), key_head_of=(0, 1, 1, 0, 1)), 48, 32),
}


class Rig:
    """One recurrent layer on the tape. A token's id is its row of `inputs`, and all slots begin full of NaN."""

    def __init__(self, shape):
        heads, key_dim, value_dim = SHAPES[shape]
        count = len(heads.value_heads)
        channels = heads.channels(key_dim, value_dim)
        entries = (Entry(0, (count, key_dim, value_dim), tokens=16), Entry(0, (TAPS - 1, channels), tokens=16))
        layout = CacheLayout((PoolSpec("state", DType.FLOAT32, is_recurrent=True),), (LayerCache(entries),) * 2, 16)
        geometry = Geometry(PageCost(16, (), ()), (SLOTS,), CapacitySource.NONE, 1, 1)
        self.storage = KVStorage(layout, geometry, torch.device("cpu"))
        for slot in range(SLOTS):
            self.slot(slot).fill_(torch.nan)
        torch.manual_seed(0)
        self.inputs = torch.randn(TOKENS, channels + count * (value_dim + 2))
        self.inputs[::37, -count:] = 100  # where softplus overflows, if it is written as it is defined
        self.layer = DeltaRuleLayer(
            heads=heads,
            key_dim=key_dim,
            value_dim=value_dim,
            convolution=0.5 * torch.randn(TAPS, channels),
            decay_rates=torch.logspace(-4, 0.5, count),
            dt_bias=torch.randn(count),
            norm=NormWeights(1 + 0.2 * torch.randn(value_dim), bias=None, epsilon=1e-6),
            state=layout.region(1, 0),
            history=layout.region(1, 1),
        )

    def slot(self, slot):
        return self.storage.pools[0].page(slot)

    def bits(self, slot):
        return self.slot(slot).view(torch.int32).clone()

    @contextmanager
    def compiled(self, dtype="float32", **options):
        """Yield a function that runs a step. A request is its slots, with the tokens that lead to each in between."""
        channel = PlanChannel(Shard(), Rendezvous())
        with closing(CpuKernels(self.storage, channel, DType(dtype), threads=3, **options)) as kernels:
            run = kernels.compile(lambda: kernels.gated_delta_rule(kernels.look_up(self.inputs), self.layer))
            yield lambda *requests, samples=True: run(step_of(requests, samples)).float().clone()

    def expected(self, ids):
        """Return the outputs of a sequence, by the transition matrices of the Gated DeltaNet paper."""
        layer = self.layer
        count = len(layer.heads.value_heads)
        key_channels = len(layer.heads.key_heads) * layer.key_dim
        mixed, z, b, a = self.inputs[ids].double().split([layer.channels, count * layer.value_dim, count, count], 1)
        filters = layer.convolution.double().T[:, None]
        mixed = functional.silu(functional.conv1d(functional.pad(mixed.T, (TAPS - 1, 0)), filters, groups=len(filters)))
        q, k, v = mixed.T.tensor_split([key_channels, 2 * key_channels], dim=1)
        q, k = (each.unflatten(1, (-1, layer.key_dim, 1))[:, list(layer.heads.key_head_of)] for each in (q, k))
        q, k = (each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt() for each in (q, k))
        v = v.unflatten(1, (count, 1, -1))
        alpha = (1 + (a + layer.dt_bias).exp()).pow(-layer.decay_rates.double())[..., None, None]
        beta = b.sigmoid()[..., None, None]
        state = torch.zeros(count, layer.key_dim, layer.value_dim, dtype=torch.float64)
        outputs = []
        for t in range(len(ids)):
            state = alpha[t] * (torch.eye(layer.key_dim) - beta[t] * k[t] @ k[t].mT) @ state + beta[t] * k[t] @ v[t]
            outputs.append(q[t].mT @ state / layer.key_dim**0.5)
        normed = functional.rms_norm(torch.stack(outputs), [layer.value_dim], layer.norm.weight.double(), eps=1e-6)
        return normed.flatten(1) * functional.silu(z)


def step_of(requests, samples):
    rows = []
    for index, request in enumerate(requests):
        for (source, target), ids in zip(pairwise(request[::2]), request[1::2], strict=True):
            rows += [(token, index, target if place else source, target) for place, token in enumerate(ids)]
    ids, slots, sources, targets = np.array(rows, np.int32).T.copy()
    return Batch(
        tokens=ids,
        positions=ids,
        slots=slots,
        sampled=np.arange(len(ids) * samples, dtype=np.int32),
        page_changes=NO_PAGE_CHANGES,
        states=RowStates(sources=sources, targets=targets),
    )


@pytest.mark.parametrize(
    ("shape", "dtype", "max_rows"),
    [("published", "float32", 640), ("shared-keys", "float32", 7), ("shared-keys", "bfloat16", 640)],
)
def test_segments_resume_from_their_sources_and_leave_snapshots(shape, dtype, max_rows):
    rig = Rig(shape)
    long, short, fork = range(200), range(200, 204), range(300, 370)
    with rig.compiled(dtype, max_rows=max_rows) as step:
        first = step(
            (NO_STATE, short[:1], 9),
            (NO_STATE, long[:2], 5, long[2:3], 1, long[3:132], 7, long[132:196], 0),  # some are shorter than a history
        )
        snapshots = [rig.bits(slot) for slot in (5, 1, 7)]
        second = step((0, long[196:199], 0), (1, fork[:5], 2), (9, short[1:2], 9), (1, fork[5:], 3), (7, fork[:1], 4))
        step((9, short[2:3], 10), samples=False)
        third = step((10, short[3:], 9), (0, long[199:], 11), (5, fork[:1], 6))

    of_long, of_short = rig.expected(long), rig.expected(short)

    def forked(length, ids):
        return rig.expected([*long[:length], *ids])[length:]

    expected = [
        *(of_short[:1], of_long[:196]),
        *(of_long[196:199], forked(3, fork[:5]), of_short[1:2], forked(3, fork[5:]), forked(132, fork[:1])),
        *(of_short[3:], of_long[199:], forked(2, fork[:1])),
    ]
    rounding = 2**-8 if dtype == "bfloat16" else 0  # of the outputs alone
    assert torch.allclose(torch.cat([first, second, third]).double(), torch.cat(expected), rtol=rounding, atol=1e-4)
    assert all(map(torch.equal, snapshots, [rig.bits(slot) for slot in (5, 1, 7)]))
    assert rig.slot(8).isnan().all()
    assert all(rig.slot(slot)[: rig.layer.state.start].isnan().all() for slot in range(SLOTS))  # the other layer's


def test_prefill_and_decode_give_the_same_bits():
    rig = Rig("shared-keys")
    with rig.compiled() as step:
        at_once = step((NO_STATE, range(70), 0))
        one_by_one = [step((1 if token else NO_STATE, [token], 1)) for token in range(70)]
    assert torch.equal(at_once, torch.cat(one_by_one))
    assert torch.equal(rig.bits(0), rig.bits(1))


def test_a_nan_reaches_no_earlier_row_no_earlier_snapshot_and_no_other_request():
    rig = Rig("shared-keys")
    rig.inputs[[10, 25]] = torch.nan
    with rig.compiled() as step:
        outputs = step(
            (NO_STATE, range(10), 0, range(10, 20), 1), (NO_STATE, range(20, 30), 2), (NO_STATE, range(30, 40), 3)
        )
        resumed = step((0, range(40, 45), 1))
    assert outputs[[*range(10, 20), *range(25, 30)]].isnan().all()
    for ids in (range(10), range(20, 25), range(30, 40)):
        assert (outputs[ids] - rig.expected(ids)).abs().max() < 1e-4
    assert (resumed - rig.expected([*range(10), *range(40, 45)])[10:]).abs().max() < 1e-4


def test_a_state_decays_to_zero_without_denormals_and_the_caller_keeps_its_own():
    rig = Rig("shared-keys")
    rig.layer = replace(rig.layer, decay_rates=torch.ones(5), dt_bias=torch.zeros(5))
    rig.inputs[10:] = 0  # Each of these tokens halves the state, and soon adds nothing to it.
    smallest = torch.finfo(torch.float32).tiny
    with rig.compiled() as step:
        step((NO_STATE, range(130), 0, range(130, 150), 1))
    fading, gone = (rig.slot(slot)[rig.layer.state.start : rig.layer.state.stop].double().abs() for slot in (0, 1))
    assert smallest <= fading[fading > 0].min() < 2 * smallest
    assert not gone.any()
    assert np.float32(smallest) / np.float32(4) > 0


@pytest.mark.skipif("avx512f" not in cpu_info.cpu_features(), reason="the other tests run on AVX2 here")
@pytest.mark.slow
def test_avx2_alone_gives_the_same():
    haswell = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    command = [sys.executable, "-m", "pytest", "-q", "-k", "not avx2", __file__]
    done = subprocess.run(command, env=haswell, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def saved(folder, **changes):
    torch.manual_seed(0)
    config = transformers.Qwen3_5TextConfig(**TINY["qwen3_5"]().to_dict() | changes)
    randomised(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return folder


def test_a_model_without_any_attention_layer_matches_transformers(tmp_path):
    folder = saved(tmp_path, layer_types=["linear_attention"] * 3)
    with running(folder, max_prefill_length=37) as engine:
        assert isinstance(engine.runner.kernels, CpuKernels)
        generate_and_check(engine, folder, [tokens(length, seed=length) for length in (1, 100)], 5)


@pytest.mark.parametrize(
    ("key", "value"), [("linear_key_head_dim", 24), ("linear_value_head_dim", 48), ("linear_conv_kernel_dim", 3)]
)
def test_a_shape_without_a_kernel_is_named(tmp_path, key, value):
    assert key in unmet_need(engine_spec(saved(tmp_path, **{key: value})))


@pytest.mark.parametrize("is_normed", [False, True])
@pytest.mark.parametrize(("head_dim", "rotary_dim"), [(256, 64), (64, 16), (96, 42)])
def test_rope_rotates_only_the_first_elements_of_a_head(head_dim, rotary_dim, is_normed):
    torch.manual_seed(0)
    qkv = torch.randn(20, 3 * head_dim)
    turns = torch.polar(torch.ones(20, rotary_dim // 2), 6 * torch.rand(20, rotary_dim // 2))
    cos_sin = torch.cat([turns.real, turns.imag], dim=1)
    norm = NormWeights(1 + 0.2 * torch.randn(head_dim), bias=None, epsilon=1e-6) if is_normed else None
    layer = AttentionHeads(
        heads=HeadShard(heads=range(1), kv_heads=range(1), heads_per_kv_head=1),
        head_dim=head_dim,
        scale=head_dim**-0.5,
        window=None,
        query_cos_sin=cos_sin,
        key_cos_sin=cos_sin,
        query_norm=norm,
        key_norm=norm,
    )
    with cpu_kernels("float32") as kernels:
        found = kernels.compile(lambda: kernels.attend_uncached(kernels.look_up(qkv), layer))(batch_of([20])).clone()

    def rotated(head):
        head = functional.rms_norm(head, [head_dim], norm.weight, eps=1e-6) if norm else head
        turned = torch.complex(*head[:, :rotary_dim].chunk(2, dim=1)) * turns
        return torch.cat([turned.real, turned.imag, head[:, rotary_dim:]], dim=1)

    queries, keys, values = qkv.chunk(3, dim=1)
    expected = functional.scaled_dot_product_attention(rotated(queries), rotated(keys), values, is_causal=True)
    assert (found - expected).abs().max() < 2e-5


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("gate_count", [1, 48])
def test_a_sigmoid_gate_has_a_gate_for_each_column_or_one_for_all(dtype, gate_count):
    torch.manual_seed(0)
    rows = torch.randn(9, 48)
    gates = 4 * torch.randn(9, gate_count)
    gates[:2, 0] = torch.tensor([-200, 200])
    norm = NormWeights(torch.ones(48), bias=None, epsilon=1e-6)  # whose result has the type that attention's has
    with cpu_kernels(dtype) as kernels:
        run = kernels.compile(
            lambda: kernels.sigmoid_gate(
                kernels.norm(kernels.add(kernels.look_up(rows), kernels.look_up(0 * rows)), norm),
                kernels.look_up(gates),
            )
        )
        found = run(batch_of([9])).float()
    expected = functional.rms_norm(rows, [48], eps=1e-6) * gates.sigmoid()
    assert torch.allclose(found, expected, rtol=2**-7 if dtype == "bfloat16" else 1e-5, atol=1e-30)


@pytest.mark.parametrize(
    ("experts", "top_k", "renormalises"), [(256, 8, True), (512, 10, True), (37, 1, False), (5, 5, False)]
)
def test_a_softmax_router_chooses_as_pytorch_does_and_passes_a_nan_on(experts, top_k, renormalises):
    torch.manual_seed(0)
    logits = 3 * torch.randn(30, experts) + torch.linspace(-200, 200, 30)[:, None]
    logits[0, 0] = logits[1, -1] = torch.nan
    router = ChooseExperts(
        top_k=top_k,
        scoring_function=ScoringFunction.SOFTMAX,
        routed_scaling_factor=1.5,
        correction_bias=None,
        expert_scales=None if renormalises else torch.rand(experts),
        first_expert=2,
        renormalises=renormalises,
    )
    with cpu_kernels("float32") as kernels:
        run = kernels.compile(lambda: kernels.apply(router, [kernels.look_up(logits)], 2 * top_k))
        routes = run(batch_of([30])).clone()
    assert torch.allclose(routes[2:], router(logits[2:]), rtol=1e-5, atol=1e-12)
    chosen, weights = routes[:2].chunk(2, dim=1)
    assert weights.isnan().all() and ((chosen >= -2) & (chosen < experts - 2)).all()
