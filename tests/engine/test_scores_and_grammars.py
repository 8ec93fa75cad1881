import asyncio
import re
from contextlib import aclosing
from dataclasses import replace
from threading import Event, Thread

import pytest
import torch
from tokenizers import Tokenizer

from kvcache.layout import FULL_POOL
from tests.support import oracle
from tests.support.engines import running
from tests.support.models import tokens
from workers.batch import MAX_PROMPT_LOGPROB_ROWS
from workers.messages import FinishReason, Request, Sampling
from workers.server.service import EngineService

PATTERN = "([a-f]{3}-[0-9]{2} ){6}"


def scored(name, prompt, **fields):
    return Request(name, prompt, 3, Sampling(logprobs=2), **{"score_from": 1} | fields)


def guided(name, seed, grammar=f"start: /{PATTERN}/"):
    return Request(name, tokens(20, seed), 100, Sampling(1.0, seed=seed), frozenset({0}), grammar=grammar)


def check_scores(folder, request, output):
    prompt, start = request.prompt, request.score_from
    exact = oracle.logprobs(folder, prompt[:start], prompt[start:])
    chosen = exact[range(len(exact)), prompt[start:]]
    close = {"atol": oracle.TOLERANCE, "rtol": 0}
    torch.testing.assert_close(torch.tensor([each.chosen for each in output.prompt_logprobs]), chosen, **close)
    top = torch.tensor([[value for _, value in each.top] for each in output.prompt_logprobs])
    torch.testing.assert_close(top, exact.topk(2).values, **close)
    oracle.check(folder, prompt, output.tokens, [each.chosen for each in output.logprobs])


def run_with_preemptions(engine, requests):
    outputs = {}
    for request in requests:
        engine.scheduler.add(request, engine.grammars.make(request))
    for step in range(10_000):
        for output in engine.step():
            output.merge_into(outputs)
        if not engine.busy:
            return outputs
        if step % 3 == 1 and engine.scheduler.running:
            engine.scheduler.preempt_newest()
            engine.cache.evict(FULL_POOL, engine.cache.usage()[0].cached * (step % 2))
    raise AssertionError("the requests never finished")


@pytest.mark.parametrize("reference", [False, True])
def test_prompts_are_scored_as_transformers_does_in_any_company_and_despite_the_cache(tiny, reference):
    folder, long = tiny("gemma3"), tokens(700, seed=0)
    plain = Request("plain", long, 30, Sampling(logprobs=0))
    requests = [
        scored("long", long),
        scored("pair", long[:2]),
        scored("one row over", tokens(MAX_PROMPT_LOGPROB_ROWS + 2, seed=1)),
        scored("resumed", long, score_from=333),
    ]
    with running(folder, reference=reference, max_prefill_length=1024) as engine:
        run, rows = engine.runner.run, []
        engine.runner.run = lambda batch: rows.append(len(batch.sampled)) or run(batch)
        outputs = engine.generate([plain, *requests, scored("single", [5])])
    for request in requests:
        check_scores(folder, request, outputs[request.id])
    oracle.check(folder, long, outputs["plain"].tokens)
    assert outputs["plain"].prompt_logprobs == outputs["single"].prompt_logprobs == ()
    assert max(rows) <= MAX_PROMPT_LOGPROB_ROWS + len(outputs)


def test_scores_and_grammars_survive_preemption_and_a_move(tiny):
    folder, request = tiny("gemma3"), scored("scored", tokens(200, seed=2))
    with running(folder, max_prefill_length=128) as engine:
        calm = engine.generate([guided("guided", 1)])["guided"]
        moved = engine.generate([replace(guided("guided", 1), generated=calm.tokens[:17])])["guided"]
        check_scores(folder, request, run_with_preemptions(engine, [request])["scored"])
        preempted = run_with_preemptions(engine, [guided("guided", 1)])["guided"]
    assert re.fullmatch(PATTERN, Tokenizer.from_file(str(folder / "tokenizer.json")).decode(calm.tokens))
    assert calm.finish is FinishReason.STOP
    assert calm.tokens == preempted.tokens == calm.tokens[:17] + moved.tokens


@pytest.mark.parametrize("reference", [False, True])
def test_a_grammar_that_fails_ends_its_own_request_only(tiny, reference):
    folder, plain = tiny("gemma3"), Request("plain", tokens(20, seed=3), 30)
    broken = [guided("wrong", 1, "start: ("), guided("dead end", 2, 'start: "abc" loop\nloop: loop')]
    with running(folder, reference=reference) as engine:
        outputs = engine.generate([*broken, plain, guided("sound", 3)])
        assert engine.cache.usage()[0].locked == 0
    assert [outputs[request.id].finish for request in broken] == [FinishReason.GRAMMAR_FAILED] * 2
    assert outputs["sound"].finish is FinishReason.STOP
    oracle.check(folder, plain.prompt, outputs["plain"].tokens)


def test_others_are_served_while_a_grammar_compiles_and_a_request_cancelled_meanwhile_never_runs(tiny):
    async def scenario(engine):
        service, compiled, make = EngineService(engine, asyncio.get_running_loop(), 100), Event(), engine.grammars.make
        engine.grammars.make = lambda request: compiled.wait() and make(request)
        add, added = engine.scheduler.add, []
        engine.scheduler.add = lambda request, *rest: added.append(request.id) or add(request, *rest)
        Thread(target=service.run, daemon=True).start()

        async def first_output(request):
            async with aclosing(service.generate(request)) as outputs:
                return await anext(outputs)

        cancelled = asyncio.create_task(first_output(guided("cancelled", 1)))
        kept = asyncio.create_task(first_output(replace(guided("kept", 2), max_tokens=1)))
        assert (await asyncio.create_task(first_output(Request("plain", [5], 1)))).finish
        cancelled.cancel()
        await asyncio.wait([cancelled])
        compiled.set()
        assert (await kept).finish
        assert added == ["plain", "kept"]

    with running(tiny("gemma3")) as engine:
        asyncio.run(scenario(engine))
