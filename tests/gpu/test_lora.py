"""LoRA adapters on the Triton back end: whole engines against PEFT, and what adapters cost a step and the device."""

import time
from collections import Counter
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.interpreter import InterpretedFunction

from tests.gpu.lora_cases import random_update
from tests.gpu.lora_serving import (
    PREFILL,
    add,
    check_adapters_against_the_reference,
    serve_while_adapters_change,
    write_random_adapter,
)
from tests.gpu.matrix_cases import random_weights
from tests.gpu.recording import recorded_graphs
from tests.gpu.rig import Rig
from tests.gpu.serving import on_triton
from tests.support import adapters
from tests.support.cases import sampled
from tests.support.engines import engine_spec
from tests.support.models import tokens
from tests.support.quantised import write_quantised
from tests.support.stand_in_card import StandInCard
from workers.kernels.gpu import lora
from workers.kernels.gpu.adapters import DeviceAdapters
from workers.kernels.gpu.chip import Chip
from workers.kernels.working_memory import GpuWorkingMemory
from workers.messages import Request
from workers.model.folder import describe
from workers.model.peft import read_adapter

GPUS = torch.cuda.device_count()
needs_the_interpreter = pytest.mark.skipif(GPUS > 0, reason="the stand-in card needs the interpreter")


def graphs_for(tp_size):
    return recorded_graphs() if not GPUS and tp_size == 1 else nullcontext()


def check_against_peft(served, plain, root, tp_size):
    if 0 < GPUS < tp_size:
        pytest.skip("needs two GPUs, or none")
    options = [{}, {"r": 20, "use_rslora": True}, {"r": 3, "target_modules": ["v_proj", "up_proj", "lm_head"]}]
    folders = [adapters.write_adapter(plain, root / str(seed), seed, **each) for seed, each in enumerate(options)]
    specs = [read_adapter(folder, describe(served)) for folder in folders]
    with on_triton(served, tp_size=tp_size, max_prefill_length=PREFILL) as engine:
        replies = serve_while_adapters_change(engine, *specs)
    by_key = {spec.key: folder for spec, folder in zip(specs, folders, strict=True)}
    for request, output in replies:
        reported = [each.chosen for each in output.logprobs]
        adapters.check(plain, by_key.get(request.adapter), request.prompt, output.tokens, reported)


@pytest.mark.parametrize(("family", "tp_size"), sampled([("llama", 1), ("llama", 2), ("gemma3", 1)], [("llama", 1)]))
def test_adapters_that_come_and_go_between_overlapped_steps_match_peft(tiny, tmp_path, family, tp_size):
    with graphs_for(tp_size):
        check_against_peft(tiny(family), tiny(family), tmp_path, tp_size)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tp_size"), [("gptq_desc_act", 1), ("compressed_int4", 2)])
def test_adapters_on_a_quantised_base_match_peft_on_its_dequantised_twin(tiny, tmp_path, name, tp_size):
    check_against_peft(*write_quantised(name, tiny, tmp_path), tmp_path, tp_size)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "gemma4", "gpt_oss", "deepseek_v4"])
def test_an_adapter_on_every_linear_layer_matches_the_reference(tiny, family):
    with graphs_for(tp_size=1):
        check_adapters_against_the_reference(tiny(family))


def random_adapters(folder, root, count):
    return [write_random_adapter(describe(folder), root / str(seed), rank=4, seed=seed) for seed in range(count)]


@needs_the_interpreter
def test_steps_with_adapters_replay_graphs(tiny, tmp_path):
    specs = random_adapters(tiny("llama"), tmp_path, count=12)
    with StandInCard(lambda rows: 0).installed() as card, on_triton(tiny("llama"), max_running_requests=16) as engine:
        engine.adapters.set(specs)
        for seed, spec in enumerate(specs):
            add(engine, Request(spec.key, tokens(40, seed), 20, adapter=spec.key))
            engine.step()
        engine.generate([])
        assert set(card.steps) == {"graph"}


@needs_the_interpreter
def test_all_adapters_of_a_step_share_two_launches_a_layer_and_a_step_without_any_has_none(tiny, tmp_path):
    def launches(used):
        prompts = {seed: tokens(5, seed) for seed in range(4)}
        keys = [spec.key for spec in used] + [None] * (4 - len(used))
        counts = Counter()
        with patch.object(InterpretedFunction, "run", lambda kernel, *_, **__: counts.update([kernel.fn.__name__])):
            engine.generate(Request(str(seed), prompt, 1, adapter=keys[seed]) for seed, prompt in prompts.items())
        return counts

    specs = random_adapters(tiny("llama"), tmp_path, count=3)
    with on_triton(tiny("llama")) as engine:
        base = launches(used=[])
        engine.adapters.set(specs)
        layers = len(engine.runner.model.linear_layers)
        assert launches(used=[]) == base
        assert launches(used=specs) == base + Counter(_lora_shrink_kernel=layers, _lora_expand_kernel=layers)


@needs_the_interpreter
def test_an_adapter_is_freed_only_once_the_card_has_finished_the_step_that_uses_it(tiny, tmp_path):
    def free(*arguments):
        was_finished.append(time.monotonic() >= card.free_at)
        really_free(*arguments)

    (spec,) = random_adapters(tiny("llama"), tmp_path, count=1)
    really_free = DeviceAdapters.free
    was_finished = []
    with StandInCard(lambda rows: 0.2).installed() as card, on_triton(tiny("llama")) as engine:
        engine.adapters.set([spec])
        add(engine, Request("only", tokens(5, seed=0), 9, adapter=spec.key))
        engine.step()
        engine.cancel("only")
        with patch.object(DeviceAdapters, "free", free):
            engine.adapters.set([])
    assert was_finished == [True]


@needs_the_interpreter
def test_loading_an_adapter_shows_the_watchdog_each_layer_that_it_compiles_for(tiny, tmp_path):
    with StandInCard(lambda rows: 0).installed(), on_triton(tiny("llama")) as engine:
        before = engine.runner.progress
        engine.adapters.set(random_adapters(tiny("llama"), tmp_path, count=1))
        assert engine.runner.progress - before >= len(engine.runner.model.linear_layers)


def test_an_adapter_takes_its_own_bytes_whatever_the_ranks_of_the_others():
    rig = Rig(torch.float16)
    kernels = rig.start_uncached()
    table = kernels.lora_table(kernels.matrix([random_weights(rig, None, outputs=40, inputs=64)]))
    for slot, rank in enumerate((3, 200)):
        kernels.set_adapter(slot, [random_update(rig, table, rank, inputs=64, outputs=40)])
    held = kernels._adapters._factors
    assert [factors.nbytes for factors in held.values()] == [2 * rank * (64 + 40) for rank in (3, 200)]
    for slot in range(2):
        kernels.set_adapter(slot, [])
    assert not held and table.on_device is None


@pytest.mark.parametrize("rows", [1, 256, 1024, 8448])
def test_the_low_rank_products_fit_the_planned_memory(tiny, rows):
    updates = lora.DeviceUpdates(torch.empty(1, 7, 5), max_rank=250, max_outputs=64, alignment=8)
    source = torch.empty(rows, 14336, device="meta")
    tiles = lora.AdapterTiles(tiles=source, live=source)
    with patch.object(lora, "_lora_shrink_kernel") as shrink, patch.object(lora, "_lora_expand_kernel"):
        lora.add_updates(source, source, updates, tiles, Chip(capability=(9, 0), sm_count=132))
    spec = engine_spec(tiny("llama"))
    memory = GpuWorkingMemory(spec.model, tp_size=1, dtype=spec.dtype, cost=spec.geometry.cost, card=1 << 34)
    planned = memory.adapter_bytes(running=1, prefill=rows, rank=250) - memory.adapter_bytes(1, rows, rank=0)
    assert shrink.__getitem__.return_value.call_args.kwargs["low_rank"].nbytes <= planned
