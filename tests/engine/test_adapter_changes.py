"""Adapters that come and go while an engine runs, on two ranks."""

import asyncio
import shutil
from dataclasses import replace
from itertools import cycle
from threading import Thread

import pytest
import safetensors.torch
import torch

from tests.support import adapters
from tests.support.engines import rebuild, running
from tests.support.models import tokens
from tests.support.oracle import TOLERANCE
from workers.messages import FinishReason, Request, Sampling
from workers.model.folder import describe
from workers.model.peft import read_adapter
from workers.server.service import EngineService


@pytest.fixture(scope="module")
def base(tiny):
    return tiny("llama")


@pytest.fixture(scope="module")
def folders(base, tmp_path_factory):
    return [
        adapters.write_adapter(base, tmp_path_factory.mktemp("adapter"), seed=seed, r=4 + seed) for seed in range(2)
    ]


@pytest.fixture(scope="module")
def specs(base, folders):
    return [read_adapter(folder, describe(base)) for folder in folders]


@pytest.fixture(scope="module")
def engine(base):
    with running(base, tp_size=2) as engine:
        yield engine


def request_for(spec, count=6):
    return Request(spec.key, tokens(40, seed=1), count, Sampling(logprobs=0), adapter=spec.key)


def check(base, folder, request, output):
    assert len(output.tokens) == request.max_tokens
    adapters.check(base, folder, request.prompt, output.tokens, [each.chosen for each in output.logprobs])


def test_a_removed_adapter_finishes_its_requests_and_then_gives_its_slot_to_another(engine, base, folders, specs):
    first, second = specs
    assert engine.adapters.set([first]) == {}
    slot = engine.adapters.slot_of(first.key)
    engine.prepare(request_for(first, count=12), then=lambda add: add())
    outputs = {}
    for step in range(12):
        assert first.key in engine.status().adapters
        if step in (0, 3):  # while the request waits, and while it runs
            engine.adapters.set([])
        for output in engine.step():
            output.merge_into(outputs)
    check(base, folders[0], request_for(first, count=12), outputs[first.key])
    assert engine.status().adapters == ()

    engine.adapters.set([second])
    assert engine.adapters.slot_of(second.key) == slot
    output = engine.generate([request_for(second)])[second.key]
    assert output.cached_tokens == 0
    check(base, folders[1], request_for(second), output)


def test_a_file_that_is_missing_or_changed_fails_alone(engine, base, folders, specs, tmp_path):
    good, other = specs
    tensors = safetensors.torch.load_file(other.file)
    tensors[other.updates[-1].b][0, 0] = torch.nan
    safetensors.torch.save_file(tensors, damaged := tmp_path / "damaged.safetensors")
    broken = {
        "No such file": replace(other, file=tmp_path / "gone", digest="1"),
        "has changed since it was checked": replace(other, file=damaged, digest="2"),
    }
    errors = engine.adapters.set([*broken.values(), good])
    assert [cause in errors[spec.key] for cause, spec in broken.items()] == [True] * 2
    assert engine.status().adapters == (good.key,)
    check(base, folders[0], request_for(good), engine.generate([request_for(good)])[good.key])


def test_factors_of_any_float_type_load_beside_unused_tensors_of_any_type(engine, base, folders, tmp_path):
    folder = shutil.copytree(folders[0], tmp_path / "adapter")
    file = folder / "adapter_model.safetensors"
    types = cycle([torch.bfloat16, torch.float16, torch.float64])
    tensors = {name: tensor.to(next(types)) for name, tensor in sorted(safetensors.torch.load_file(file).items())}
    safetensors.torch.save_file(tensors, file)
    adapters.adapted(base, folder)  # PEFT reads the file now, and is spared the tensor that follows.
    unused = {"base_model.model.vision_tower.q_proj.lora_A.weight": torch.ones(8).to(torch.float8_e8m0fnu)}
    safetensors.torch.save_file(tensors | unused, tmp_path / "new")
    (tmp_path / "new").replace(file)
    spec = read_adapter(folder, describe(base))
    assert engine.adapters.set([spec]) == {}
    check(base, folder, request_for(spec), engine.generate([request_for(spec)])[spec.key])


def test_adapters_outlast_preemptions_and_a_rebuild_and_score_their_prompts(engine, base, folders, specs):
    assert engine.adapters.set(specs) == {}
    cases = {
        folder: Request(str(folder), tokens(70, seed=2), 4, Sampling(logprobs=0), adapter=key, score_from=1)
        for folder, key in [(folders[1], specs[1].key), (None, None), (folders[0], specs[0].key)]
    }
    for request in cases.values():
        engine.prepare(request, then=lambda add: add())
    outputs = {}
    for step in range(100):
        for output in engine.step():
            output.merge_into(outputs)
        if step in (1, 4):
            engine.scheduler.preempt_newest()
        if step == 2:
            rebuild(engine, full_pages=engine.cache.geometry.full_pages // 2)
    for folder, request in cases.items():
        check(base, folder, request, outputs[request.id])
        first, *rest = request.prompt
        exact = adapters.logprobs(base, folder, [first], rest)[range(len(rest)), rest]
        scores = torch.tensor([each.chosen for each in outputs[request.id].prompt_logprobs])
        torch.testing.assert_close(scores, exact, atol=TOLERANCE, rtol=0)


def test_a_served_engine_turns_away_a_request_for_an_adapter_that_it_lacks(base, specs):
    async def scenario(engine):
        service = EngineService(engine, asyncio.get_running_loop(), 100)
        Thread(target=service.run, daemon=True).start()

        async def finish():
            return [output.finish async for output in service.generate(request_for(specs[0], count=1))][-1]

        assert await finish() is FinishReason.UNKNOWN_ADAPTER
        assert await service.set_adapters(specs[:1]) == {}
        assert await finish() is FinishReason.LENGTH

    with running(base) as engine:
        asyncio.run(scenario(engine))
