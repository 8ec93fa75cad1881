"""The CPU kernels with many threads, shared prefixes and split KV entries, against transformers."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import oracle
from tests.support.engines import generate, generate_and_check, running
from tests.support.models import tokens
from workers.kernels.cpu.attention_plan import MEMBER_COUNT, PART, PARTS, SHARED_PAGES
from workers.messages import Request, Sampling

FIRST, SECOND = tokens(400, seed=1), tokens(200, seed=2)
SHARING = [
    *(prefix + tokens(3 + 7 * index, seed=10 + index) for index in range(3) for prefix in (FIRST, SECOND)),
    FIRST[:300] + tokens(120, seed=3),  # shares most of a prefix
    FIRST[:20] + tokens(300, seed=4),  # shares too little
    tokens(5, seed=5),
]


def last_items(engine):
    team = engine.runner.kernels.team
    return team._plan_arrays["items"][: team._step["item_count"]]


def start_together(engine, prompts, reply):
    """Cache the prompts, and run them until all are decoding. Return the requests, and their outputs so far."""
    generate(engine, prompts, 1)
    requests = [Request(str(index), prompt, reply, Sampling(logprobs=0)) for index, prompt in enumerate(prompts)]
    for request in requests:
        engine.scheduler.add(request)
    outputs = {}
    while len(outputs) < len(requests) or min(len(output.tokens) for output in outputs.values()) < 2:
        for output in engine.step():
            output.merge_into(outputs)
    return requests, outputs


def finish_and_check(engine, folder, requests, outputs):
    for output in engine.generate([]).values():
        output.merge_into(outputs)
    for request in requests:
        output = outputs[request.id]
        assert len(output.tokens) == request.max_tokens
        oracle.check(folder, request.prompt, output.tokens, [each.chosen for each in output.logprobs])


@pytest.mark.parametrize(
    ("family", "threads", "page_size"),
    [("llama", 1, 16), ("llama", 7, 48), ("gemma2", 2, 16), ("gpt_oss", 5, 16), ("gemma4", 12, 32)],
)
def test_requests_that_share_prefixes_are_grouped_and_match_transformers(tiny, family, threads, page_size):
    sizes = {"max_running_requests": 9, "max_prefill_length": 512, "num_tokens": 9600, "page_size": page_size}
    with running(tiny(family), threads=threads, **sizes) as engine:
        requests, outputs = start_together(engine, SHARING, reply=20)
        groups = last_items(engine)[last_items(engine)[:, PART] == 0]
        assert sorted(groups[:, MEMBER_COUNT]) == [1, 1, 3, 4]
        assert sorted(groups[:, SHARED_PAGES]) == [0, 0, 200 // page_size, 300 // page_size]
        finish_and_check(engine, tiny(family), requests, outputs)


def test_more_requests_than_one_group_holds_may_share_a_prefix(tiny):
    prompts = [SECOND + tokens(2, seed) for seed in range(20)]
    with running(tiny("qwen3"), threads=1, max_running_requests=20, max_prefill_length=512) as engine:
        requests, outputs = start_together(engine, prompts, reply=5)
        assert sorted(last_items(engine)[:, MEMBER_COUNT]) == [4, 16]
        finish_and_check(engine, tiny("qwen3"), requests, outputs)


def test_a_short_newcomer_with_the_same_first_page_joins_no_long_request(tiny):
    prompts = [FIRST[:16] + tokens(length, seed) for seed, length in enumerate((400, 400, 400, 10))]
    with running(tiny("qwen3"), threads=8, max_prefill_length=512) as engine:
        start_together(engine, prompts, reply=5)
        assert set(last_items(engine)[:, MEMBER_COUNT]) == {1} and len(last_items(engine)) > 8


def test_a_model_without_paged_attention_plans_none(tiny):
    """Its pages hold 128 tokens, so a plan would read past the end of the page table."""
    with running(tiny("deepseek_v4"), max_prefill_length=512) as engine:
        generate_and_check(engine, tiny("deepseek_v4"), [tokens(16 * 20 + 1, seed=0)], 2)
        assert not len(last_items(engine))


@pytest.mark.parametrize("family", ["gpt_oss", "long_gemma3"])
def test_a_lone_long_request_is_split_among_many_threads(tiny, family):
    with running(tiny(family), threads=24) as engine:
        generate_and_check(engine, tiny(family), [tokens(900, seed=0)], 6)
        assert last_items(engine)[0, PARTS] > 8


def test_the_threads_timing_never_changes_a_bit(tiny):
    """Far more threads than cores lose their cores at random, and so steal each other's tasks in every order."""
    with running(tiny("gemma4_experts"), threads=16, dtype="bfloat16", max_running_requests=9) as engine:
        runs = [generate(engine, SHARING[:4], 12, salt=str(attempt)) for attempt in range(4)]
    chosen = [[[each.chosen for each in output.logprobs] for output in outputs] for outputs in runs]
    assert np.isfinite(chosen).all() and chosen == chosen[:1] * 4


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "gemma4"])
def test_shared_and_split_prefixes_are_as_accurate_in_bfloat16_as_transformers(tiny, family):
    sizes = {"max_running_requests": 9, "max_prefill_length": 512}
    with running(tiny(family), threads=5, dtype="bfloat16", **sizes) as engine:
        outputs = generate(engine, SHARING, 20, temperature=1.0)
    ours = torch.tensor([[each.chosen for each in output.logprobs] for output in outputs])
    exact, theirs = (
        torch.stack(
            [
                oracle.logprobs(tiny(family), prompt, output.tokens, dtype)[range(20), output.tokens]
                for prompt, output in zip(SHARING, outputs, strict=True)
            ]
        )
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert (ours - exact).abs().mean() <= (theirs - exact).abs().mean()


@pytest.mark.slow
def test_these_hold_for_the_avx512_kernels_on_a_processor_that_lacks_them(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.support.emulated_avx512", __file__]
    command += [str(Path(__file__).with_name("test_cpu_formats.py")), "-k", "not avx2"]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
