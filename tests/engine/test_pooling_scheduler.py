"""The scheduler of pooling models, with a stand-in for the model: an input's result is the sum of its pooled tokens."""

import random

import numpy as np
import pytest

from workers.batch import NO_ADAPTER
from workers.engine.pooling_scheduler import PoolingScheduler
from workers.messages import FinishReason, PoolingRequest, SchedulerEvent
from workers.model.pooling import ModelTask, Pooler, PoolingMode


def scheduler_of(mode=PoolingMode.MEAN, max_tokens=100, max_inputs=8):
    return PoolingScheduler(Pooler(ModelTask.EMBED, (mode,)), max_tokens=max_tokens, max_inputs=max_inputs)


def run_step(scheduler):
    step = scheduler.schedule()
    pooled = np.split(step.batch.tokens[step.batch.sampled], step.pooled_counts.cumsum()[:-1])
    return step.batch, scheduler.commit(step, np.array([[tokens.sum()] for tokens in pooled], np.float32))


def steps_until_answered(scheduler, request_id):
    steps = 1
    while request_id not in [output.request_id for output in run_step(scheduler)[1]]:
        steps += 1
    return steps


@pytest.mark.parametrize(
    ("mode", "pooled"),
    [
        (PoolingMode.MEAN, lambda tokens, unpooled: tokens[unpooled:] or tokens[-1:]),
        (PoolingMode.FIRST_TOKEN, lambda tokens, unpooled: tokens[unpooled:][:1] or tokens[-1:]),
        (PoolingMode.LAST_TOKEN, lambda tokens, unpooled: tokens[-1:]),
    ],
)
def test_every_input_is_computed_once_and_whole_within_the_limits(mode, pooled):
    chance = random.Random(0)
    scheduler = scheduler_of(mode)
    events = []
    scheduler.on_event = lambda request_id, event: events.append((request_id, event))
    expected, found = {}, {}
    for number in range(400):
        if number < 150:
            lengths = [chance.choice([1, 2, 9, 40, 100, 130]) for _ in range(chance.randint(1, 6))]
            inputs = [[chance.randrange(1000) for _ in range(length)] for length in lengths]
            request = PoolingRequest(str(number), inputs, unpooled=chance.choice([0, 2]), tenant=chance.choice("abc"))
            scheduler.add(request, adapter=chance.choice([NO_ADAPTER, 0, 3]))
            expected[request.id] = [[sum(pooled(tokens, request.unpooled))] for tokens in inputs]
        if scheduler.jobs and chance.random() < 0.1:
            scheduler.cancel(cancelled := chance.choice(list(scheduler.jobs)))
            del expected[cancelled]
        if scheduler.jobs:
            batch, outputs = run_step(scheduler)
            input_count = np.count_nonzero(batch.positions == 0)
            assert input_count <= 8 and (len(batch) <= 100 or input_count == 1)
            assert batch.adapters is None or (np.diff(batch.adapters) >= 0).all()
            found |= {output.request_id: output.pooled.tolist() for output in outputs}
    assert found == expected
    assert (scheduler.jobs, scheduler.running, scheduler.schedule()) == ({}, 0, None)
    assert all(events.count((request_id, SchedulerEvent.SCHEDULED)) == 1 for request_id in found)


def test_the_inputs_of_many_requests_share_a_step_without_padding():
    scheduler = scheduler_of()
    scheduler.add(PoolingRequest("a", [[5, 6, 7], [8]], token_types=[[0, 1, 1], [0]], tenant="one"), adapter=4)
    scheduler.add(PoolingRequest("b", [[9, 10]], tenant="other"))
    batch, outputs = run_step(scheduler)
    assert batch.tokens.tolist() == [9, 10, 5, 6, 7, 8]
    assert batch.positions.tolist() == [0, 1, 0, 1, 2, 0]
    assert batch.token_types.tolist() == [0, 0, 0, 1, 1, 0]
    assert batch.adapters.tolist() == [NO_ADAPTER, NO_ADAPTER, 4, 4, 4, 4]
    assert {output.request_id: output.pooled.tolist() for output in outputs} == {"a": [[18], [8]], "b": [[19]]}


@pytest.mark.parametrize("tenant", ["indexer", "searcher"])
def test_a_query_does_not_wait_for_a_corpus(tenant):
    scheduler = scheduler_of()
    for part in range(50):
        scheduler.add(PoolingRequest(f"part {part}", [[1] * 50] * 20, tenant="indexer"))
    for _ in range(5):
        run_step(scheduler)
        scheduler.add(PoolingRequest("query", [[1] * 10], tenant=tenant))
        assert steps_until_answered(scheduler, "query") <= 2


def test_a_request_of_a_few_parts_does_not_wait_for_one_of_many():
    scheduler = scheduler_of()
    for name, parts in [("corpus", 50), ("page", 2)]:
        for part in range(parts):
            scheduler.add(PoolingRequest(f"{name} {part}", [[1] * 50] * 2, total_tokens=100 * parts))
    assert steps_until_answered(scheduler, "page 1") <= 4


def test_a_flood_of_queries_does_not_starve_a_long_request():
    scheduler = scheduler_of()
    scheduler.add(PoolingRequest("long", [[1] * 100] * 5))
    for number in range(1000):
        scheduler.add(PoolingRequest(str(number), [[1] * 20]))
    assert steps_until_answered(scheduler, "long") <= 10


def test_a_result_that_is_not_finite_fails_only_its_own_request():
    scheduler = scheduler_of()
    for name in "ab":
        scheduler.add(PoolingRequest(name, [[1]]))
    outputs = scheduler.commit(scheduler.schedule(), np.array([[np.nan], [1]], np.float32))
    assert [output.finish for output in outputs] == [FinishReason.NOT_FINITE, FinishReason.STOP]
