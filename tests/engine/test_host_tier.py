"""Real pages through a real tier, from one engine to the next."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kvcache.host_tier import HEADER, TierUsage
from tests.support.cases import sampled
from tests.support.engines import engine_spec, generate, generate_and_check, running
from tests.support.models import TINY, tokens
from workers.engine.core import Engine
from workers.spec import DeviceKind, Seat

PROMPT = tokens(650, seed=1)


@pytest.fixture
def tier():
    descriptor = os.memfd_create("tier")
    os.ftruncate(descriptor, 64 << 20)
    yield Path(f"/proc/{os.getpid()}/fd/{descriptor}")
    os.close(descriptor)


def usage(tier):
    with tier.open("rb") as file:
        return TierUsage.read(file.read(HEADER.itemsize))


def cached(folder, tier, salt="", **options):
    with running(folder, host_tier=tier, **options) as engine:
        return generate_and_check(engine, folder, [PROMPT], 8, salt)[0].cached_tokens


@pytest.mark.parametrize(
    ("name", "tp_size"),
    sampled([*((name, 1) for name in TINY), ("gpt_neo", 2)], [("mistral", 1), ("deepseek_v4", 1), ("gpt_neo", 2)]),
)
def test_the_next_engine_resumes_from_the_tier_with_the_same_scores(tiny, tier, name, tp_size):
    assert [cached(tiny(name), tier, tp_size=tp_size) for _ in range(2)] == [0, 640]
    assert 0 < usage(tier).loaded_bytes <= usage(tier).saved_bytes


@pytest.mark.parametrize("other", [{"salt": "other"}, {"reference": True}, {"page_size": 32}, {"tp_size": 2}])
def test_another_tenant_back_end_page_size_or_sharding_misses(tiny, tier, other):
    assert [cached(tiny("gemma3"), tier, **options) for options in ({}, other)] == [0, 0]


def test_other_weights_or_another_type_miss(tiny, tier, tmp_path):
    folder = shutil.copytree(tiny("gemma3"), tmp_path / "model")

    def hit(dtype):
        with running(folder, host_tier=tier, dtype=dtype, reference=True) as engine:
            return generate(engine, [PROMPT], 1)[0].cached_tokens

    assert [hit(dtype) for dtype in ("float16", "bfloat16", "bfloat16")] == [0, 0, 640]
    with (folder / "model.safetensors").open("r+b") as weights:
        weights.seek(-4, os.SEEK_END)
        weights.write(bytes(4))
    assert hit("bfloat16") == 0


@pytest.mark.parametrize("call", ["pwritev", "preadv"])
def test_a_short_copy_is_a_miss(tiny, tier, monkeypatch, call):
    whole = getattr(os, call)
    with monkeypatch.context() as patch:
        patch.setattr(os, call, lambda file, buffers, offset: whole(file, [buffers[0][:100]], offset))
        assert [cached(tiny("gemma3"), tier) for _ in range(2)] == [0, 0]
    assert usage(tier).failed_transfers


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_a_gpu_gets_its_pages_back_through_pinned_memory(tiny, tier):
    spec = replace(engine_spec(tiny("gemma3"), host_tier=tier), seats=(Seat(DeviceKind.GPU),))
    prompts = [tokens(650, seed) for seed in range(6)]
    for expected in (0, 640):
        engine = Engine(spec)
        outputs = generate_and_check(engine, tiny("gemma3"), prompts, 8)
        engine.close()
        assert [output.cached_tokens for output in outputs] == [expected] * 6
    assert not usage(tier).failed_transfers
