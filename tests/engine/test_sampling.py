from collections import Counter

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.support import oracle
from tests.support.engines import generate, running
from tests.support.models import tokens
from workers.kernels.noise import NOT_FINITE
from workers.messages import Sampling

CUTS = [{}, {"top_k": 5}, {"top_p": 0.8}, {"min_p": 0.1}, {"top_k": 12, "top_p": 0.9, "min_p": 0.02}, {"top_p": 0.0}]


@pytest.fixture(scope="module")
def back_ends(tiny):
    with running(tiny("gpt2")) as tuned, running(tiny("gpt2"), reference=True) as reference:
        yield tuned.runner.kernels, reference.runner.kernels


def rows_of(logits, count):
    """As a back end leaves them: with memory to spare after each row, here filled to mislead."""
    return torch.nn.functional.pad(logits, (0, 32), value=99.0).repeat(count, 1)[:, : len(logits)]


@pytest.mark.parametrize("cuts", CUTS, ids=str)
def test_draws_follow_the_distribution_that_transformers_defines(back_ends, cuts):
    logits, draws = 2 * torch.randn(37, generator=torch.Generator().manual_seed(0)), 6000
    scores = logits[None]
    for warp in (
        TemperatureLogitsWarper(1.3),
        TopKLogitsWarper(cuts.get("top_k", 37)),
        TopPLogitsWarper(cuts.get("top_p", 1.0)),
        MinPLogitsWarper(cuts.get("min_p", 0.0)),
    ):
        scores = warp(None, scores)
    samplings = [Sampling(1.3, seed=index // 100, **cuts) for index in range(draws)]
    positions = [index % 100 for index in range(draws)]
    tuned, reference = (kernels.sample(rows_of(logits, draws), samplings, positions).tolist() for kernels in back_ends)
    assert tuned == reference
    counts = Counter(tuned)
    for token, chance in enumerate(scores.softmax(-1)[0].tolist()):
        assert abs(counts[token] - draws * chance) <= 4.5 * (draws * chance * (1 - chance)) ** 0.5 + (chance > 0)


@pytest.mark.parametrize("cuts", [*CUTS, {"top_p": 0.05}], ids=str)
def test_the_back_ends_draw_alike_from_a_wide_vocabulary(back_ends, cuts):
    logits, draws = 2 * torch.randn(5003, generator=torch.Generator().manual_seed(1)), 100
    samplings = [Sampling(0.8, seed=seed, **cuts) for seed in range(draws)]
    tuned, reference = (each.sample(rows_of(logits, draws), samplings, range(draws)).tolist() for each in back_ends)
    assert tuned == reference


@pytest.mark.parametrize("temperature", [0.0, 1e-5, 1.0])
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_row_that_is_not_finite_gives_no_token(back_ends, poison, temperature):
    for kernels in back_ends:
        logits = rows_of(torch.tensor([-float("inf")] * 20 + [1.0]), 2)
        logits[0, 3] = poison
        assert kernels.sample(logits, [Sampling(temperature)] * 2, [0, 0]).tolist() == [NOT_FINITE, 20]


def test_a_draw_depends_on_seed_and_position_and_not_on_the_batch(tiny):
    prompt = tokens(20, seed=0)
    with running(tiny("llama")) as engine:
        (alone,) = generate(engine, [prompt], 40, temperature=1.0, seed=5)
        crowded = generate(engine, [tokens(90, seed=1), prompt], 40, salt="cold", temperature=1.0, seed=5)[1]
        (continued,) = generate(engine, [prompt + alone.tokens[:15]], 25, temperature=1.0, seed=5)
        (reseeded,) = generate(engine, [prompt], 40, temperature=1.0, seed=6)
    assert alone.tokens == crowded.tokens == alone.tokens[:15] + continued.tokens != reseeded.tokens


def test_penalties_and_biases_change_the_choice_but_not_the_reported_logprobs(tiny):
    prompt, options = tokens(20, seed=0), {"presence_penalty": 0.4, "frequency_penalty": -0.3, "logit_bias": {9: 2.5}}
    with running(tiny("llama")) as engine:
        (output,) = generate(engine, [prompt], 60, **options)
        (unrepeated,) = generate(engine, [prompt], 60, repetition_penalty=1.5)
    exact = oracle.logprobs(tiny("llama"), prompt, output.tokens)
    for index, token in enumerate(output.tokens):
        scores = exact[index].clone()
        assert output.logprobs[index].chosen == pytest.approx(scores[token].item(), abs=1e-3)
        for earlier, count in Counter(output.tokens[:index]).items():
            scores[earlier] -= 0.4 - 0.3 * count
        scores[9] += 2.5
        assert token == scores.argmax()

    text = torch.tensor([prompt + unrepeated.tokens])
    logits = oracle.model(str(tiny("llama")), torch.float32)(text).logits.detach()
    penalise = RepetitionPenaltyLogitsProcessor(1.5)
    assert unrepeated.tokens == [penalise(text[:, :end], logits[:, end - 1]).argmax() for end in range(20, 80)]
