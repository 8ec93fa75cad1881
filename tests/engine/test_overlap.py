"""Scheduling a step while the last is still uncommitted. `tests/gpu` runs the same on the Triton back end."""

import os
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support.engines import running
from tests.support.models import tokens
from tests.support.simulation import Simulation, geometry
from tests.support.turmoil import check_replies_in_turmoil
from workers.messages import FinishReason, Request, Sampling


def overlapping(engine):
    """Make a CPU engine overlap its steps. It is fast enough to try many more cases than Triton's interpreter."""
    run, sample, sampled = engine.runner.run, engine.runner.kernels.sample, []

    def sample_and_keep(*arguments, **keys):
        sampled[:] = (result := sample(*arguments, **keys)).tolist()
        return result

    def fill_and_run(batch):
        filled = [token if token >= 0 else max(0, sampled[~token]) for token in batch.tokens]
        return run(replace(batch, tokens=np.array(filled, np.int32)))

    engine.runner.run, engine.runner.kernels.sample, engine.overlaps = fill_and_run, sample_and_keep, True
    return engine


@pytest.mark.parametrize("overlaps", [True, False])
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_replies_match_transformers_through_stops_cancellation_preemption_and_rebuilds(tiny, family, overlaps):
    with running(tiny(family), max_running_requests=3, max_prefill_length=32) as engine:
        engine = overlapping(engine) if overlaps else engine
        assert sum(check_replies_in_turmoil(engine, tiny(family), seed, reply=20) for seed in range(8)) > 40


def test_the_host_tier_saves_and_restores_what_overlapping_steps_computed(tiny):
    with open(os.memfd_create("tier"), "wb") as file:
        file.truncate(16 << 20)
        tier = Path(f"/proc/self/fd/{file.fileno()}")
        for _ in range(2):  # The second engine starts empty, and gets the same prompts.
            with running(tiny("gemma3"), max_running_requests=3, host_tier=tier) as engine:
                for seed in range(3):
                    check_replies_in_turmoil(overlapping(engine), tiny("gemma3"), seed, reply=20)
        assert engine.cache.transfers_ended


def test_a_preempted_request_keeps_its_penalties_although_another_had_its_slot(tiny):
    sampling = Sampling(repetition_penalty=3.0, frequency_penalty=-1.0)
    first, second = (Request(str(seed), tokens(60, seed), 30, sampling) for seed in range(2))
    with running(tiny("llama"), max_prefill_length=128) as engine:
        calm = overlapping(engine).generate([first, second])
        for request in (first, second):
            engine.scheduler.add(request)
        outputs = [output for _ in range(5) for output in engine.step()]
        slots = [state.slot for state in engine.scheduler.running.values()]
        engine.scheduler.preempt_newest()
        engine.scheduler.preempt_newest()
        engine.scheduler._free_slots[-2:] = slots  # so that they swap
        outputs += engine.generate([]).values()
    for name, output in calm.items():
        assert [token for each in outputs if each.request_id == name for token in each.tokens] == output.tokens


def test_a_step_returns_the_tokens_of_the_one_before_and_none_is_run_past_the_last_token(tiny):
    with running(tiny("llama")) as engine:
        run, rows = overlapping(engine).runner.run, []
        engine.runner.run = lambda batch: rows.append(len(batch)) or run(batch)
        engine.scheduler.add(Request("", tokens(5, seed=0), 3))
        assert [len(engine.step()) for _ in range(4)] == [0, 1, 1, 1]
        assert rows == [5, 1, 1] and not engine.busy


def test_a_request_that_is_replaced_while_its_token_is_on_the_way_does_not_get_it(tiny):
    with running(tiny("llama")) as engine:
        overlapping(engine).scheduler.add(Request("same", tokens(5, seed=0), 1))
        engine.step()
        assert len(engine.generate([Request("same", tokens(5, seed=1), 4)])["same"].tokens) == 4


@pytest.mark.parametrize("fields", [{"max_tokens": 0}, {"max_tokens": 2, "generated": [3, 4]}])
def test_a_request_that_is_at_its_length_already_still_ends(tiny, fields):
    with running(tiny("llama"), max_prefill_length=16) as engine:
        for length in (14, 15, 16, 17):  # One of them has just its last token left after a chunk.
            request = Request("", tokens(length, seed=length), **fields)
            assert overlapping(engine).generate([request])[""].finish is FinishReason.LENGTH


@pytest.mark.parametrize("window", [None, 512])
def test_a_decode_step_of_256_long_requests_sends_each_rank_under_20_kb(window):
    simulation = Simulation(geometry(256 * 510, 40_000 if window else 0, window, running=256, prefill=1 << 16))
    for first in range(256):
        simulation.add([first] * 8000, reply=100)
    while len(simulation.first_token_steps) < 256:
        simulation.step()
    batches = [simulation.step().batch for _ in range(20)]
    assert {len(batch) for batch in batches} == {256}
    assert max(len(pickle.dumps(batch)) for batch in batches) < 20_000
