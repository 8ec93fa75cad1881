"""Drafts on the Triton back end against transformers: on the GPU if there is one, else in the interpreter."""

from contextlib import contextmanager
from itertools import product
from unittest.mock import patch

import pytest
import torch

pytest.importorskip("triton")

from tests.gpu.cases import CASES
from tests.gpu.recording import recorded_graphs
from tests.gpu.rig import check
from tests.gpu.serving import check_that_only_the_fetch_waits, on_triton
from tests.gpu.speculative_serving import check_a_draft_model, check_drafts_in_turmoil, check_verification
from tests.support.cases import sampled
from tests.support.engines import generate
from tests.support.models import tokens
from tests.support.speculation import KnowingProposer, always_drafting, speculation
from tests.support.stand_in_card import StandInCard
from workers.kernels.gpu import softmax

GPUS = torch.cuda.device_count()
WITH_STATE = ["gemma3", "qwen3_5", "deepseek_v4"]


@contextmanager
def with_graphs(tp_size=1):
    """Have one rank in the interpreter record its graphs. They are few and small, since each capture takes seconds."""
    if 0 < GPUS < tp_size:
        pytest.skip("needs two GPUs, or none")
    if GPUS or tp_size > 1:
        yield
        return
    with (
        recorded_graphs(),
        patch("workers.kernels.gpu.graphs.verification_graph_rows", return_value=[4, 12]),
        patch("kvcache.drafter.MIN_DRAFTER_PREFILL", 32),
    ):
        yield


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("family", "tp_size"), sampled([("llama", 1), *product(WITH_STATE, [1, 2])], [("llama", 1)]))
def test_drafts_are_verified_in_graphs_and_change_no_reply(tiny, family, tp_size):
    with with_graphs(tp_size):
        check_verification(tiny(family), tp_size)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("family", ["gemma3", "deepseek_v4"])
def test_drafts_are_rejected_beyond_the_window_and_around_the_end_of_a_page(tiny, family):
    with with_graphs():
        check_verification(tiny(family), prompt_length=124, reply=13)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("family", "tp_size"), [("llama", 2), *product(WITH_STATE, [1])])
def test_a_draft_model_runs_in_graphs_of_its_own(tiny, family, tp_size):
    with with_graphs(tp_size):
        check_a_draft_model(tiny(family), tp_size)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_drafts_hold_through_penalties_grammars_cancellation_preemption_and_rebuilds(tiny, family):
    check_drafts_in_turmoil(tiny(family))


@pytest.mark.slow
def test_a_step_with_drafts_waits_only_for_its_tokens(tiny):
    with with_graphs():
        check_that_only_the_fetch_waits(tiny("gemma3"), drafts=True)


def test_spans_take_fewer_splits_where_their_states_have_no_room(monkeypatch):
    monkeypatch.setattr(softmax, "MAX_SPLIT_STATE_FLOATS", 1)
    check(CASES["attention-32-spans-overflow"], torch.float16)


@pytest.mark.skipif(GPUS > 0, reason="the stand-in card needs the interpreter")
@pytest.mark.parametrize(("running", "draft"), [(1, 31), (2, 31), (16, 3), (32, 1)])
def test_the_largest_drafts_have_a_graph_however_few_requests_may_run(tiny, running, draft):
    options = {"max_running_requests": running, "speculation": speculation(max_tokens=draft)}
    with StandInCard(lambda rows: 0).installed() as card, on_triton(tiny("llama"), **options) as engine:
        proposer = KnowingProposer(lambda request: [0] * 64, vocabulary=300)
        proposer.restart(first_turn=draft)
        generate(always_drafting(engine, proposer), [tokens(1, seed) for seed in range(running)], 2 * draft + 3)
    assert proposer.outcomes[draft, draft] >= running
    assert card.steps.keys() == {"graph"}
