"""Speculation on the Triton back end. Needs no pytest, since the GPU benchmark uses it."""

import random
from contextlib import contextmanager
from unittest.mock import patch

import torch

from tests.gpu.serving import on_triton
from tests.support import oracle
from tests.support.engines import generate_and_check
from tests.support.models import tokens
from tests.support.speculation import KnowingProposer, always_drafting, knowing, speculation
from tests.support.turmoil import check_replies_in_turmoil, requests_of_every_kind
from workers.messages import Request, Sampling
from workers.model.folder import describe

DRAFT = 3


@contextmanager
def _replayed(engine):
    """Collect the batches that a model's CUDA graphs run, and refuse one that they do not."""

    def replay(arrays):
        batches.append(arrays)
        result = original(arrays)
        assert result is not None, f"no graph holds {arrays.shape}"
        return result

    batches = []
    original = engine.runner.kernels.graphs.replay
    with patch.object(engine.runner.kernels.graphs, "replay", replay):
        yield batches


def _greedy_reply(folder, prompt, length):
    text = list(prompt)
    with torch.no_grad():
        for _ in range(length):
            text.append(int(oracle.model(str(folder), torch.float32)(torch.tensor([text])).logits[0, -1].argmax()))
    return text[len(prompt) :]


def check_verification(folder, tp_size=1, prompt_length=13, reply=8):
    """Drafts are wrong at each of their tokens in turn, or right. Beside them runs a request that has none."""
    requests = [
        Request("drafted", tokens(prompt_length, seed=1), reply, Sampling(logprobs=0)),
        Request("plain", tokens(2, seed=2), 3, Sampling(logprobs=0)),
    ]
    known = {"drafted": _greedy_reply(folder, requests[0].prompt, reply)}
    proposer = KnowingProposer(lambda request: known.get(request.id), describe(folder).vocabulary)
    limits = {"max_running_requests": 2, "max_prefill_length": prompt_length + 2, "max_model_len": 256}
    with (
        on_triton(folder, tp_size=tp_size, speculation=speculation(max_tokens=DRAFT), **limits) as engine,
        _replayed(always_drafting(engine, proposer)) as batches,
    ):
        outputs = engine.generate(requests)
    for request in requests:
        output = outputs[request.id]
        oracle.check(folder, request.prompt, output.tokens, [each.chosen for each in output.logprobs])
    assert outputs["drafted"].tokens == known["drafted"]
    assert proposer.outcomes.keys() >= {(DRAFT, accepted) for accepted in range(DRAFT)}
    verifications = [arrays for arrays in batches if len(arrays.sampled) > len(arrays.starts)]
    assert not any(len(arrays.prefill_tiles) for arrays in verifications), "a draft must take split-KV attention"
    assert verifications[0].tokens[0] < 0, "the first must overlap the step before it"


def check_a_draft_model(folder, tp_size=1, reply=7):
    """A model that drafts for itself, on one rank and in graphs of its own, is always right."""
    drafted_by_itself = speculation("draft_model", max_tokens=2, drafter=folder)
    limits = {"max_running_requests": 2, "max_prefill_length": 16, "max_model_len": 256}
    prompts = [tokens(13, seed=1), tokens(2, seed=2)]
    with (
        on_triton(folder, tp_size=tp_size, speculation=drafted_by_itself, **limits) as engine,
        _replayed(always_drafting(engine).scheduler.speculator.proposer) as batches,
    ):
        outputs = generate_and_check(engine, folder, prompts, reply, temperature=1.0, seed=5)
    assert all(output.accepted_drafts and not output.rejected_drafts for output in outputs)
    assert not any(len(arrays.prefill_tiles) for arrays in batches[1:]), "only the prompts may prefill"


def check_drafts_in_turmoil(folder, seed=0, reply=6, grammars=True):
    """Penalised and guided requests sample row by row, from a copy of the graphs' logits."""
    with on_triton(folder, speculation=speculation(max_tokens=DRAFT)) as engine:
        proposer, _ = knowing(engine, requests_of_every_kind(random.Random(seed), reply, grammars))
        check_replies_in_turmoil(engine, folder, seed, reply, grammars)
    assert len({accepted for _, accepted in proposer.outcomes}) > 1
