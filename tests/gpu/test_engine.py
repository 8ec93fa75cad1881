"""The whole engine on the Triton back end against transformers: on the GPU if there is one, else in the interpreter."""

import json
import shutil
from contextlib import nullcontext
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

pytest.importorskip("triton")

from tests.gpu.on_card import check_the_pinned_host_tier
from tests.gpu.recording import RecordedGraph, recorded_graphs
from tests.gpu.recurrent_serving import check_states_across_a_rebuild, check_that_a_discarded_row_spoils_no_snapshot
from tests.gpu.rig import dtypes
from tests.gpu.serving import (
    check_accuracy,
    check_across_a_rebuild,
    check_that_only_the_fetch_waits,
    check_the_fp8_cache,
    on_triton,
)
from tests.support.cases import sampled
from tests.support.engines import generate, generate_and_check
from tests.support.models import TINY, tokens
from tests.support.stand_in_card import StandInCard
from tests.support.turmoil import check_replies_in_turmoil
from workers.messages import FinishReason, Request

GPUS = torch.cuda.device_count()
with_graphs = nullcontext if GPUS else recorded_graphs


@pytest.mark.parametrize("family", sampled(TINY, ["gemma3"]))
def test_a_family_matches_transformers_across_a_rebuild(tiny, family):
    with with_graphs(), on_triton(tiny(family)) as engine:
        check_across_a_rebuild(engine, tiny(family))


@pytest.mark.parametrize(
    ("check", "tp_size"),
    sampled(
        product([check_states_across_a_rebuild, check_that_a_discarded_row_spoils_no_snapshot], [1, 2]),
        [(check_states_across_a_rebuild, 1)],
    ),
)
def test_recurrent_states_match_transformers(tiny, check, tp_size):
    if 0 < GPUS < tp_size:
        pytest.skip("needs two GPUs, or none")
    with with_graphs() if tp_size == 1 else nullcontext():
        check(tiny("qwen3_5"), tp_size)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_snapshot_returns_from_the_host_tier(tiny):
    check_the_pinned_host_tier(tiny("qwen3_5"))  # Without a card, nothing is pinned.


@pytest.mark.slow
def test_an_fp8_cache_matches_transformers_through_hits_a_rebuild_and_the_host_tier(tiny):
    with with_graphs():
        check_the_fp8_cache(tiny("gemma3"))


@pytest.mark.parametrize(
    ("family", "tp_size"),
    sampled(
        [("llama", 1), ("gemma3", 1), ("gpt_oss", 1), ("qwen3_5", 1), ("llama", 2), ("qwen3_5", 2)], [("llama", 1)]
    ),
)
def test_overlapped_replies_match_transformers_through_stops_cancellation_preemption_and_rebuilds(
    tiny, family, tp_size
):
    if 0 < GPUS < tp_size:
        pytest.skip("needs two GPUs, or none")
    with on_triton(tiny(family), tp_size=tp_size) as engine:
        assert engine.overlaps and check_replies_in_turmoil(engine, tiny(family), seed=0)


@pytest.mark.skipif(GPUS > 0, reason="the stand-in card needs the interpreter")
def test_short_steps_replay_a_graph_with_or_without_prompt_tokens(tiny):
    limits = {"max_running_requests": 16, "max_prefill_length": 2048, "max_model_len": 2048}
    with StandInCard(lambda rows: 0).installed() as card, on_triton(tiny("llama"), **limits) as engine:
        for number, length in enumerate([700, 3, 1, 129, 40, 1000]):
            engine.scheduler.add(Request(str(number), tokens(length, seed=number), 20))
            engine.step()
        assert card.steps == {"graph": 6}
        generate(engine, [tokens(1500, seed=9)], 1)
        assert card.steps["eager"] == 1


@pytest.mark.skipif(GPUS > 0, reason="the stand-in card needs the interpreter")
def test_a_short_chunk_deep_in_a_prompt_shows_the_watchdog_each_layer(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 32_768}))
    limits = {"max_running_requests": 4, "max_prefill_length": 1000, "max_model_len": 32_768, "num_tokens": 32_768}
    with StandInCard(lambda rows: 0).installed() as card, on_triton(folder, **limits) as engine:
        engine.scheduler.add(Request("long", tokens(30_000, seed=0), 8))
        for _ in range(29):
            engine.step()
        before = engine.runner.progress
        engine.step()
        assert engine.runner.progress - before > config["num_hidden_layers"]
        card.steps.clear()
        engine.step()
        assert card.steps == {"graph": 1}, "decoding keeps its graph"


@pytest.mark.skipif(GPUS == 1, reason="needs two GPUs, or none")
@pytest.mark.parametrize(
    "family", sampled(["llama", "gemma4", "gemma4_experts", "gpt_oss", "deepseek_v4", "qwen3_5_moe"], [])
)
def test_two_ranks_match_transformers_across_a_rebuild(tiny, family):
    with on_triton(tiny(family), tp_size=2) as engine:
        check_across_a_rebuild(engine, tiny(family))


@pytest.mark.parametrize(
    "family", sampled(["gemma4", "gemma4_experts", "gpt_oss", "deepseek_v4", "qwen3_5"], ["deepseek_v4"])
)
def test_the_warm_up_leaves_no_trace(tiny, family):
    with with_graphs(), on_triton(tiny(family), max_running_requests=1, max_prefill_length=16) as engine:
        engine.runner.kernels.warm_up(engine.runner.run)
        generate_and_check(engine, tiny(family), [tokens(6, seed=0)], 3)


@pytest.mark.slow
def test_a_request_whose_scores_overflow_ends_alone_and_spoils_no_page(tiny, tmp_path):
    folder = shutil.copytree(tiny("gpt_neo"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["transformer.wpe.weight"][45] = float("nan")
    save_file(weights, folder / "model.safetensors")
    with on_triton(folder, max_model_len=96, num_tokens=112) as engine:
        poisoned, beside = generate(engine, [tokens(60, seed=1), tokens(5, seed=2)], 3)
        assert (poisoned.finish, poisoned.tokens, beside.finish) == (FinishReason.NOT_FINITE, [], FinishReason.LENGTH)
        (sharing,) = generate_and_check(engine, tiny("gpt_neo"), [tokens(60, seed=1)[:40]], 2)
        assert sharing.cached_tokens == 32
        generate_and_check(engine, tiny("gpt_neo"), [tokens(15, seed) for seed in range(3)], 3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_half_precision_is_as_accurate_as_that_of_transformers(tiny, family):
    check_accuracy(tiny(family), dtypes()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "deepseek_v4", "qwen3_5"])
def test_a_step_fetches_at_most_once(tiny, family):
    with with_graphs():
        check_that_only_the_fetch_waits(tiny(family))


@pytest.mark.parametrize(
    "waits", [lambda x: x.tolist(), lambda x: bool(x.sum()), lambda x: x[x > 0], lambda x: x[[0]], lambda x: x.unique()]
)
def test_the_stand_in_for_graphs_refuses_what_a_real_capture_would(waits):
    rows = torch.ones(2)
    with pytest.raises(AssertionError, match="cannot be captured"), RecordedGraph().capture():
        waits(rows)
