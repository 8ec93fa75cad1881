"""Every family, on every back end and at several widths, against transformers."""

import json
import os
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvcache.dtype import DType
from kvcache.layout import FULL_POOL
from tests.support import oracle
from tests.support.cases import sampled
from tests.support.engines import generate, generate_and_check, rebuild, running
from tests.support.models import GPT_NEO, SMOLLM, TINY, download, tokens
from workers.layers.safetensors_reader import SafetensorsReader
from workers.messages import FinishReason, Request
from workers.model.folder import describe
from workers.model.sharding import Shard, page_cost, shards

PROMPTS = [tokens(length, seed=length) for length in (1, 16, 17, 130, 700)]
both_back_ends = pytest.mark.parametrize("reference", [False, True], ids=["tuned", "reference"])


FAMILIES = [name for name in TINY if name != "long_gemma3"]
CASES = list(product(FAMILIES, ["tuned", "reference"], [1, 2]))
EVERY_BLOCK = ["llama", "gpt2", "gemma2", "gemma4", "gemma4_experts", "gpt_oss", "deepseek_v4"]
USUAL = [
    *product(FAMILIES, ["tuned"], [1, 2]),
    *product(EVERY_BLOCK, ["reference"], [1]),
    ("deepseek_v4", "reference", 2),
]


@pytest.mark.parametrize(("family", "back_end", "tp_size"), sampled(CASES, USUAL))
def test_a_family_matches_transformers_chunked_batched_after_a_hit_and_after_a_rebuild(tiny, family, back_end, tp_size):
    sizes = {"max_prefill_length": 101, "max_running_requests": 5, "num_tokens": 8192}
    with running(tiny(family), reference=back_end == "reference", tp_size=tp_size, **sizes) as engine:
        generate(engine, [tokens(900, seed) for seed in (1, 2)], 1)  # so that the others lie where a shrink moves them
        generate_and_check(engine, tiny(family), PROMPTS, 12)
        (edited,) = generate_and_check(engine, tiny(family), [PROMPTS[-1][:690] + PROMPTS[1]], 3)
        assert edited.cached_tokens >= 640

        answer = rebuild(engine, full_pages=1536 // engine.cache.page_size)
        assert answer.moved_pages
        (longer,) = generate_and_check(engine, tiny(family), [PROMPTS[-1] + PROMPTS[3]], 3)
        assert longer.cached_tokens >= 640


def test_a_step_larger_than_the_tape_runs_in_parts(tiny):
    with running(tiny("gemma3"), max_prefill_length=2000, threads=3) as engine:
        generate_and_check(engine, tiny("gemma3"), PROMPTS[::-1], 4, temperature=0.9, seed=1)


def test_a_chunk_that_samples_nothing_skips_the_layers_that_own_no_entries(tiny):
    with running(tiny("gemma4"), max_prefill_length=64) as engine:
        engine.scheduler.add(Request("", tokens(128, seed=1), 1))
        engine.step()
        first = engine.runner.progress
        (output,) = engine.step()
        assert output.finish and first < 0.6 * (engine.runner.progress - first)


@both_back_ends
@pytest.mark.parametrize(
    ("family", "tp_size"),
    [("llama", 4), ("gemma3", 3)],
    ids=["more-ranks-than-kv-heads", "one-kv-head"],
)
def test_ranks_together_match_transformers(tiny, family, tp_size, reference):
    with running(tiny(family), tp_size=tp_size, reference=reference) as engine:
        generate_and_check(engine, tiny(family), PROMPTS, 12)


def test_each_rank_reads_and_stores_only_its_shard(monkeypatch):
    folder = download(SMOLLM)
    model = describe(folder)
    halves = [shard.heads(model.layers[0].attention) for shard in shards(2)]
    assert [(list(half.heads), list(half.kv_heads)) for half in halves] == [
        ([0, 1, 2, 3], [0, 1]),
        ([4, 5, 6, 7, 8], [1, 2]),
    ]

    read, elements = SafetensorsReader._read, []
    monkeypatch.setattr(
        SafetensorsReader, "_read", lambda *args: elements.append((part := read(*args)).numel()) or part
    )
    with running(folder, tp_size=2, dtype="bfloat16") as engine:
        assert 0.48 < sum(elements) / 134_515_008 < 0.52
        assert 2 * sum(elements) == pytest.approx(Shard(0, 2).weight_bytes(model, DType.BFLOAT16), rel=0.01)
        assert engine.runner.storage.layout.page_bytes(FULL_POOL) == 16 * 30 * 2 * 2 * 64 * 2


def test_layers_that_read_other_layers_entries_cost_no_bytes_and_neither_do_missing_kinds_of_layer(tiny):
    def page_bytes(family):
        cost = page_cost(describe(tiny(family)), 1, 16, DType.BFLOAT16)
        return cost.full_bytes, cost.window_bytes

    def layer(kv_heads, head_dim):
        return 16 * 2 * kv_heads * head_dim * 2

    assert page_bytes("gemma4") == (layer(2, 64), 2 * layer(2, 32))  # of two full and three window layers
    assert page_bytes("mistral") == (0, 2 * layer(3, 32))
    assert page_bytes("qwen3") == (2 * layer(3, 32), 0)  # it has a sliding_window, and no use_sliding_window


@pytest.mark.parametrize(
    ("family", "tp_size"),
    [*product(["gpt2", "gemma4", "gemma4_experts", "gpt_oss", "deepseek_v4", "qwen3_next"], [1]), ("qwen3_5", 2)],
)
def test_in_bfloat16_the_tuned_kernels_stay_as_close_as_transformers(tiny, family, tp_size):
    with running(tiny(family), dtype="bfloat16", tp_size=tp_size) as engine:
        (output,) = generate(engine, [PROMPTS[3]], 60, temperature=1.0, seed=0)
    assert_as_accurate_as_transformers(tiny(family), PROMPTS[3], output)


def test_preemption_changes_no_token(tiny):
    prompts = [tokens(40, seed) for seed in range(4)]
    with running(tiny("gpt_neo"), max_model_len=256, num_tokens=320) as engine:
        preempt, preempted = engine.scheduler.preempt_newest, []
        engine.scheduler.preempt_newest = lambda: preempted.append(job := preempt()) or job
        generate_and_check(engine, tiny("gpt_neo"), prompts, 150, temperature=0.8, seed=3)
    assert len(preempted) >= 3


@pytest.mark.parametrize("name", [SMOLLM, GPT_NEO])
def test_bfloat16_is_as_accurate_as_that_of_transformers(name):
    folder, prompt = download(name), tokens(300, seed=0, below=40_000)
    with running(folder, dtype="bfloat16", max_running_requests=1) as engine:
        (output,) = generate(engine, [prompt], 100, temperature=1.0, seed=0)
    assert_as_accurate_as_transformers(folder, prompt, output)


def assert_as_accurate_as_transformers(folder, prompt, output):
    exact, theirs = (
        oracle.logprobs(folder, prompt, output.tokens, dtype)[range(len(output.tokens)), output.tokens]
        for dtype in (torch.float32, torch.bfloat16)
    )
    ours = torch.tensor([each.chosen for each in output.logprobs])
    assert (ours - exact).abs().mean() <= 1.5 * (theirs - exact).abs().mean()


@both_back_ends
def test_a_request_whose_scores_overflow_ends_alone_and_spoils_no_page(tiny, tmp_path, reference):
    folder = shutil.copytree(tiny("gpt_neo"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["transformer.wpe.weight"][45] = float("nan")
    save_file(weights, folder / "model.safetensors")
    with running(folder, reference=reference, max_model_len=96, num_tokens=112) as engine:
        poisoned, beside = generate(engine, [tokens(60, seed=1), tokens(5, seed=2)], 9)
        assert (poisoned.finish, poisoned.tokens, beside.finish) == (FinishReason.NOT_FINITE, [], FinishReason.LENGTH)
        (sharing,) = generate_and_check(engine, tiny("gpt_neo"), [tokens(60, seed=1)[:40]], 4)
        assert sharing.cached_tokens == 32
        generate_and_check(engine, tiny("gpt_neo"), [tokens(3, seed) for seed in range(4)], 20)


def test_an_engine_runs_on_avx2_in_a_process_without_ray_or_pydantic(tiny):
    script = """
import json, sys
sys.modules |= dict.fromkeys(["ray", "pydantic", "transformers"])
from itertools import product
from pathlib import Path
from kvcache.dtype import DType
from kvcache.sizing import Defaults, Sizing, solve
from workers import engine, messages, spec
from workers.model import folder, sharding
from workers.kernels.cpu.tile import ROWS

path, dtype = Path(sys.argv[1]), DType.BFLOAT16
model = folder.describe(path)
geometry = solve(Sizing(1024), sharding.page_cost(model, 1, 16, dtype), 1 << 30, Defaults(4, 64))
request = messages.Request("", json.loads(sys.argv[2]), 20, messages.Sampling(logprobs=0))
output = engine.Engine(spec.EngineSpec(path, model, dtype, geometry)).generate([request])[""]
print(json.dumps([ROWS, output.tokens, [each.chosen for each in output.logprobs]]))
"""
    haswell = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    command = [sys.executable, "-c", script, tiny("gemma3"), json.dumps(PROMPTS[3])]
    printed = subprocess.check_output(command, env=haswell, cwd=Path(__file__).parents[2])
    rows, reply, reported = json.loads(printed)
    exact = oracle.logprobs(tiny("gemma3"), PROMPTS[3], reply)[range(20), reply]
    assert rows == 6
    assert (torch.tensor(reported) - exact).abs().mean() < 0.03
