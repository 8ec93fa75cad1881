"""Verifying drafts changes no reply, and rejected drafts leave nothing behind."""

import os
import random
import shutil
from itertools import product
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.engine.test_overlap import overlapping
from tests.support import oracle
from tests.support.cases import sampled
from tests.support.engines import generate_and_check, running
from tests.support.models import TINY, tokens
from tests.support.speculation import Insisting, always_drafting, knowing, speculation, without_drafts
from tests.support.turmoil import check_replies_in_turmoil, requests_of_every_kind
from workers.messages import FinishReason, Request, Sampling

DRAFT = 5
EVERY_OUTCOME = {(DRAFT, accepted) for accepted in range(DRAFT + 1)}
WITH_STATE = ["gemma3", "qwen3_5", "deepseek_v4"]


def greedy_and_seeded(length, reply):
    samplings = [Sampling(logprobs=0), Sampling(temperature=0.9, seed=11, logprobs=0)]
    return [Request(str(seed), tokens(length + seed, seed), reply, each) for seed, each in enumerate(samplings)]


def check_against_plain_and_transformers(engine, folder, requests):
    proposer, plain = knowing(engine, requests)
    outputs = engine.generate(requests)
    for request in requests:
        output, sampling = outputs[request.id], request.sampling
        assert output.tokens == plain[request.id].tokens
        reported = [each.chosen for each in output.logprobs]
        oracle.check(folder, request.prompt, output.tokens, reported, sampling.temperature, sampling.seed)
    assert not any(pool.locked for pool in engine.cache.usage())
    accepted = sum(accepted * times for (_, accepted), times in proposer.outcomes.items())
    drafted = sum(drafted * times for (drafted, _), times in proposer.outcomes.items())
    assert sum(output.accepted_drafts for output in outputs.values()) == accepted
    assert sum(output.rejected_drafts for output in outputs.values()) == drafted - accepted
    return proposer.outcomes, outputs


@pytest.mark.parametrize("family", sorted(TINY.keys() - {"long_gemma3"}))
def test_every_family_replies_as_without_drafts_however_many_are_right(tiny, family):
    """The replies cross page boundaries, the end of the first window and, at 4 and 128, those of compression."""
    length = 100 if family == "deepseek_v4" else 20
    with running(tiny(family), speculation=speculation(max_tokens=DRAFT)) as engine:
        outcomes, _ = check_against_plain_and_transformers(engine, tiny(family), greedy_and_seeded(length, reply=50))
    assert outcomes.keys() >= EVERY_OUTCOME


@pytest.mark.parametrize(
    ("family", "tp_size"), sampled(list(product(WITH_STATE, [1, 2])), [("gemma3", 1), ("qwen3_5", 1), ("qwen3_5", 2)])
)
def test_the_reference_kernels_and_two_ranks_verify_drafts_too(tiny, family, tp_size):
    options = {"tp_size": tp_size, "reference": tp_size == 1}
    with running(tiny(family), speculation=speculation(max_tokens=DRAFT), **options) as engine:
        outcomes, _ = check_against_plain_and_transformers(engine, tiny(family), greedy_and_seeded(100, reply=45))
    assert outcomes.keys() >= EVERY_OUTCOME


@pytest.mark.parametrize("family", WITH_STATE)
def test_a_draft_may_begin_and_be_rejected_on_either_side_of_a_boundary(tiny, family):
    """At 128 a page ends in each of these models, and so do both kinds of compressed entry."""
    with running(tiny(family), speculation=speculation(max_tokens=DRAFT)) as engine:
        for before in range(1, DRAFT + 3):
            request = Request("", tokens(128 - before, seed=1), 10, Sampling(logprobs=0))
            proposer, plain = knowing(engine, [request])
            for right in range(DRAFT + 1):
                proposer.restart(first_turn=right)
                salted = Request("", request.prompt, 10, request.sampling, cache_salt=f"{before} {right}")
                output = engine.generate([salted])[""]
                assert output.tokens == plain[""].tokens
                assert [each.chosen for each in output.logprobs] == pytest.approx(
                    [each.chosen for each in plain[""].logprobs], abs=1e-4
                )
            assert proposer.outcomes.keys() >= EVERY_OUTCOME


@pytest.mark.parametrize(
    ("family", "overlaps"),
    sampled(list(product(WITH_STATE, [False, True])), [("gemma3", False), ("qwen3_5", True), ("deepseek_v4", False)]),
)
def test_grammars_penalties_and_stops_hold_through_cancellation_preemption_and_rebuilds(tiny, family, overlaps):
    options = {"max_running_requests": 3, "speculation": speculation(max_tokens=DRAFT)}
    with running(tiny(family), **options) as engine:
        engine = overlapping(engine) if overlaps else engine
        for seed in range(3):
            proposer, _ = knowing(engine, requests_of_every_kind(random.Random(seed), reply=30, grammars=True))
            assert check_replies_in_turmoil(engine, tiny(family), seed, reply=30)
            assert {accepted for _, accepted in proposer.outcomes} == set(range(DRAFT + 1))


@pytest.mark.parametrize("family", WITH_STATE)
def test_the_next_turn_is_exact_from_the_prefix_cache_and_from_the_host_tier(tiny, family):
    request = Request("", tokens(110, seed=3), 40, Sampling(logprobs=0))
    with open(os.memfd_create("tier"), "wb") as file:
        file.truncate(64 << 20)
        options = {"host_tier": Path(f"/proc/self/fd/{file.fileno()}"), "speculation": speculation(max_tokens=DRAFT)}
        with running(tiny(family), **options) as engine:
            _, outputs = check_against_plain_and_transformers(engine, tiny(family), [request])
            history = [*request.prompt, *outputs[""].tokens]
            (from_cache,) = generate_and_check(engine, tiny(family), [[*history, 5, 6]], 3)
        with running(tiny(family), **options) as engine:
            (from_tier,) = generate_and_check(engine, tiny(family), [[*history, 7, 8]], 3)
        page_size = engine.cache.page_size
    assert from_cache.cached_tokens == from_tier.cached_tokens == (len(history) - 1) // page_size * page_size


def with_nan(folder, copy, tensor, row):
    shutil.copytree(folder, copy)
    weights = load_file(folder / "model.safetensors")
    weights[tensor][row] = float("nan")
    save_file(weights, copy / "model.safetensors", metadata={"format": "pt"})
    return copy


KERNELS = {"tuned": {}, "fp8": {"kv_cache_dtype": "float8_e4m3fn"}, "reference": {"reference": True}}


@pytest.mark.parametrize("options", KERNELS.values(), ids=KERNELS)
def test_a_rejected_token_that_overflows_spoils_nothing_and_a_real_one_still_ends_the_reply(tiny, tmp_path, options):
    request = Request("", list(range(3, 23)), 20)
    folder = with_nan(tiny("mistral"), tmp_path / "token", "model.embed_tokens.weight", row=2)
    with running(folder, speculation=speculation(), **options) as engine:
        plain = without_drafts(engine, [request])[""]
        drafted = always_drafting(engine, Insisting([1, 2])).generate([request])[""]
    assert (drafted.tokens, drafted.finish) == (plain.tokens, FinishReason.LENGTH)
    assert drafted.rejected_drafts > 30

    folder = with_nan(tiny("mistral"), tmp_path / "value", "model.layers.1.self_attn.v_proj.weight", row=5)
    with running(folder, **options) as engine:
        assert engine.generate([request])[""].finish is FinishReason.NOT_FINITE


def test_a_state_pool_that_is_full_of_snapshots_has_a_slot_for_every_draft(tiny):
    sizes = {"max_running_requests": 4, "num_state_slots": 6, "max_prefill_length": 512}
    with running(tiny("qwen3_5"), speculation=speculation(), **sizes) as engine:
        always_drafting(engine, Insisting([1]))
        for seed in range(4):
            output = engine.generate([Request("", tokens(850, seed), 12)])[""]
            assert 2 * output.accepted_drafts + output.rejected_drafts >= 10
