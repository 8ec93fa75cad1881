"""The draft model: it changes no reply, agrees with a target that is its twin, and keeps a prefix cache of its own."""

import pytest

from tests.engine.test_overlap import overlapping
from tests.engine.test_speculation import with_nan
from tests.support import oracle
from tests.support.engines import generate, generate_and_check, rebuild, running
from tests.support.models import tokens
from tests.support.speculation import FixedCosts, always_drafting, speculation
from tests.support.turmoil import check_replies_in_turmoil
from workers.messages import Request, Sampling


def drafted_by(folder):
    return speculation("draft_model", max_tokens=4, drafter=folder)


def drafter_of(engine):
    return engine.scheduler.speculator.proposer


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "seed": 5}], ids=["greedy", "seeded"])
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5", "deepseek_v4"])
def test_a_model_that_drafts_for_itself_is_always_right_since_it_has_the_same_noise(tiny, family, sampling):
    with running(tiny(family), speculation=drafted_by(tiny(family))) as engine:
        prompts = [tokens(110, seed=1), tokens(7, seed=2)]
        for output in generate_and_check(always_drafting(engine), tiny(family), prompts, 40, **sampling):
            assert output.accepted_drafts >= 24
            assert output.rejected_drafts == 0


@pytest.mark.parametrize("drafter", ["gemma3", "qwen3_5", "deepseek_v4"])
def test_a_drafters_wrong_guesses_leave_nothing_in_its_own_cache(tiny, drafter):
    """The target is another model, so nearly all guesses are wrong. Each must still be the drafter's best."""
    with running(tiny("llama"), speculation=drafted_by(tiny(drafter))) as engine:
        drafts = []
        drafter_of(engine).follow = lambda step, _: drafts.extend(
            (state.tokens[: len(state.tokens) - len(draft.accepted)].tolist(), draft.tokens)
            for state, draft in step.drafts.items()
        )
        (output,) = generate_and_check(always_drafting(engine), tiny("llama"), [tokens(115, seed=1)], 24)
    assert output.rejected_drafts > 40
    for text, draft in drafts:
        oracle.check(tiny(drafter), text, draft)


@pytest.mark.parametrize(("overlaps", "tp_size"), [(False, 2), (True, 1)], ids=["two ranks", "overlapping"])
def test_replies_hold_through_stops_cancellation_preemption_and_rebuilds(tiny, overlaps, tp_size):
    options = {"max_running_requests": 3, "tp_size": tp_size, "speculation": drafted_by(tiny("gemma3"))}
    with running(tiny("gemma3"), **options) as engine:
        engine = always_drafting(overlapping(engine) if overlaps else engine)
        for seed in range(3):
            assert check_replies_in_turmoil(engine, tiny("gemma3"), seed, reply=30)
        assert drafter_of(engine).device_seconds
        assert not any(pool.locked for pool in drafter_of(engine).cache.usage())


def test_the_drafter_computes_a_prefix_once_for_each_salt_and_keeps_it_through_a_rebuild(tiny):
    with running(tiny("llama"), speculation=drafted_by(tiny("gemma3"))) as engine:
        runner, rows = drafter_of(always_drafting(engine)).runner, []
        run = runner.run
        runner.run = lambda batch: rows.append(len(batch)) or run(batch)

        def first_pass(salt):
            rows.clear()
            generate(engine, [tokens(200, seed=1)], 4, salt)
            return rows[0]

        assert [first_pass(salt) for salt in ("", "", "another")] == [201, 9, 201]
        rebuild(engine, full_pages=64)
        assert drafter_of(engine).cache.geometry.full_pages == runner.storage.pools[0].pages == 64
        assert first_pass("") == 9


def test_a_drafter_with_a_shorter_context_drafts_up_to_its_end(tiny):
    with running(tiny("llama"), speculation=drafted_by(tiny("gpt2")), max_model_len=1100) as engine:
        (output,) = generate_and_check(always_drafting(engine), tiny("llama"), [tokens(1010, seed=1)], 30)
    assert output.rejected_drafts


def test_a_prediction_is_used_beside_a_draft_model(tiny):
    with running(tiny("llama"), speculation=drafted_by(tiny("gemma3"))) as engine:
        prompt, sampling = tokens(20, seed=1), Sampling(temperature=1.0)
        reply = always_drafting(engine).generate([Request("", prompt, 60, sampling)])[""].tokens
        predicted = engine.generate([Request("", prompt, 60, sampling, prediction=reply)])[""]
    assert predicted.tokens == reply
    assert predicted.accepted_drafts > 30


def test_a_drafter_that_overflows_is_soon_left_alone(tiny, tmp_path):
    drafter = with_nan(tiny("mistral"), tmp_path / "drafter", "model.norm.weight", row=0)
    with running(tiny("llama"), speculation=drafted_by(drafter)) as engine:
        engine.scheduler.speculator.costs = FixedCosts(max_rows=64, free_rows=8)
        proposer, passes = drafter_of(engine), []
        proposer._first_pass_share = proposer._pass_share = 0.2
        run = proposer.runner.run
        proposer.runner.run = lambda batch: passes.append(batch) or run(batch)
        generate_and_check(engine, tiny("llama"), [tokens(9, seed=1)], 300, temperature=2.0)
    assert 0 < len(passes) < 30


def test_steps_overlap_again_once_the_batch_has_no_room_for_drafts(tiny):
    with running(tiny("llama"), speculation=drafted_by(tiny("llama")), max_running_requests=64) as engine:
        always_drafting(overlapping(engine)).scheduler.add(Request("first", [1], 900))
        assert sum(output.accepted_drafts for _ in range(4) for output in engine.step())
        for index in range(63):
            engine.scheduler.add(Request(str(index), [index, 1], 20))
        for _ in range(6):
            engine.step()
        assert all(state.tokens[-1] < 0 for state in engine.scheduler.running.values())  # placeholders
