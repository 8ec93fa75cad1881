"""Requests of every kind, which are stopped, cancelled, preempted and rebuilt under, with transformers as the judge.

Needs no pytest, since the GPU benchmark uses it.
"""

import random
from collections import Counter
from dataclasses import replace

import torch
from transformers import RepetitionPenaltyLogitsProcessor

from tests.support import oracle
from tests.support.engines import rebuild
from tests.support.models import tokens
from workers.messages import FinishReason, Request, Sampling

GRAMMAR = "start: /[a-f]{2}-[0-9]{2}/"


def requests_of_every_kind(luck, reply, grammars):
    shared = tokens(37, seed=luck.random())

    def request(name, length=None, **fields):
        prompt = tokens(length, seed=luck.random()) if length else shared
        return replace(Request(name, prompt, reply, Sampling(logprobs=2)), **fields)

    often = frozenset(range(0, 300, 3))
    penalties = Sampling(repetition_penalty=1.4, presence_penalty=-1.5, frequency_penalty=0.4, logit_bias={9: 2.5})
    requests = [
        request("greedy"),
        request("twin"),  # whose pages are given up for those of the first
        request("cancelled", 5, max_tokens=60),
        request("sampled", 14, sampling=Sampling(0.9, seed=luck.getrandbits(32), logprobs=0)),
        request("penalised", 30, sampling=penalties),
        request("also penalised", 4, sampling=penalties),  # which may take over the other's slot
        request("stopped", 15, stop_tokens=often, min_tokens=3, max_tokens=60),
        request("one token", 1, max_tokens=1),
        request("scored", 6, score_from=1),
    ]
    if grammars:
        requests.append(request("guided", 13, grammar=GRAMMAR, stop_tokens=frozenset({0}), max_tokens=20))
    luck.shuffle(requests)
    return requests


def check_replies_in_turmoil(engine, folder, seed, reply=6, grammars=True):
    """Each upheaval comes between two steps, and so, if the engine overlaps them, while one has yet to be committed."""
    luck = random.Random(seed)
    requests = requests_of_every_kind(luck, reply, grammars)
    for request in requests:
        engine.scheduler.add(request, engine.grammars.make(request))
    large = engine.cache.geometry
    rebuilds = [{"full_pages": large.full_pages, "window_pages": large.window_pages}, {"full_pages": 14}]
    outputs, tokens_at_cancellation, preemptions = {}, None, 0
    while engine.busy:
        for output in engine.step():
            assert output.request_id not in outputs or not outputs[output.request_id].finish
            output.merge_into(outputs)
        if tokens_at_cancellation is None and "cancelled" in outputs:
            engine.scheduler.cancel("cancelled")
            tokens_at_cancellation = len(outputs["cancelled"].tokens)
        if rebuilds and (luck.random() < 0.3 or not engine.scheduler.waiting):
            rebuild(engine, **rebuilds.pop())
        if engine.scheduler.running and preemptions < reply and luck.random() < 0.3:
            engine.scheduler.preempt_newest()
            preemptions += 1
    engine.cache.finish_transfers()
    assert not rebuilds and not any(pool.locked for pool in engine.cache.usage())
    assert len(outputs["cancelled"].tokens) == tokens_at_cancellation
    for request in requests:
        _check_reply(engine, folder, request, outputs[request.id])
    return preemptions


def _check_reply(engine, folder, request, output):
    reply, sampling = output.tokens, request.sampling
    assert not request.stop_tokens & set(reply[:-1])
    if request.id != "cancelled":
        is_stopped = reply[-1] in request.stop_tokens
        assert output.finish is (FinishReason.STOP if is_stopped else FinishReason.LENGTH)
        assert is_stopped or len(reply) == request.max_tokens
    if sampling.logprobs is not None:
        exact = oracle.logprobs(folder, request.prompt, reply)
        expected = torch.cat([exact.gather(1, torch.tensor(reply)[:, None]), exact.topk(sampling.logprobs).values], 1)
        reported = torch.tensor([[each.chosen, *(value for _, value in each.top)] for each in output.logprobs])
        torch.testing.assert_close(reported, expected, atol=oracle.TOLERANCE, rtol=0)
    assert len(output.prompt_logprobs) == (len(request.prompt) - 1 if request.score_from else 0)
    if sampling.temperature:
        oracle.check(folder, request.prompt, reply, temperature=sampling.temperature, seed=sampling.seed)
    else:
        _check_greedy_choices(folder, request, reply, engine.grammars.make(request))


def _check_greedy_choices(folder, request, reply, matcher):
    sampling, text = request.sampling, torch.tensor([[*request.prompt, *reply]])
    with torch.no_grad():
        logits = oracle.model(str(folder), torch.float32)(text).logits
    for index, token in enumerate(reply):
        end = len(request.prompt) + index
        (scores,) = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(
            text[:, :end], logits[:, end - 1]
        )
        for earlier, count in Counter(reply[:index]).items():
            scores[earlier] -= sampling.presence_penalty + sampling.frequency_penalty * count
        for biased, bias in sampling.logit_bias.items():
            scores[biased] += bias
        if index < request.min_tokens:
            scores[list(request.stop_tokens)] = -torch.inf
        if matcher:
            scores[torch.from_numpy(matcher.forbidden(len(scores)))] = -torch.inf
            matcher.advance(token)
        assert scores.max() - scores[token] <= oracle.TOLERANCE, f"token {index} of {request.id!r} is not the best"
