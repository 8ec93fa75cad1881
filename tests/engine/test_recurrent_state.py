"""A recurrent state must survive all that can happen to a running request. transformers judges every reply."""

import pytest

from tests.support import oracle
from tests.support.engines import generate, generate_and_check, rebuild, running
from tests.support.models import tokens
from workers.messages import Request, Sampling

back_ends = pytest.mark.parametrize(
    "options", [{}, {"tp_size": 2}, {"reference": True}], ids=["tuned", "two-ranks", "reference"]
)


@pytest.fixture
def folder(tiny):
    return tiny("qwen3_5")


@back_ends
def test_every_kind_of_snapshot_resumes_with_the_same_scores(folder, options):
    prompt = tokens(700, seed=1)
    with running(folder, max_prefill_length=333, **options) as engine:
        (first,) = generate_and_check(engine, folder, [prompt], 40)
        later = {
            "regular": (prompt[:300] + tokens(30, seed=2), 256),
            "before an edit": (prompt[:660] + tokens(30, seed=3), 624),
            "end of the prompt": (prompt, 688),
            "end of the reply": (prompt + first.tokens + tokens(9, seed=4), 736),
        }
        outputs = generate_and_check(engine, folder, [each for each, _ in later.values()], 5)
        assert [output.cached_tokens for output in outputs] == [hit for _, hit in later.values()]
        together = generate_and_check(engine, folder, [prompt[:300] + tokens(3, seed) for seed in range(5, 9)], 20)
        assert [output.cached_tokens for output in together] == [288] * 4  # where the first edit branched off


@back_ends
@pytest.mark.parametrize("slots", [5, 30], ids=["recomputed", "resumed"])
def test_preemption_changes_no_score(folder, options, slots):
    sizes = {"max_model_len": 256, "num_tokens": 320, "max_running_requests": 4, "num_state_slots": slots}
    with running(folder, **sizes, **options) as engine:
        preempt, preempted = engine.scheduler.preempt_newest, []
        engine.scheduler.preempt_newest = lambda: preempted.append(job := preempt()) or job
        generate_and_check(engine, folder, [tokens(40, seed) for seed in range(4)], 100, temperature=0.8, seed=3)
    assert len(preempted) >= 2


@back_ends
def test_running_requests_go_on_while_their_slots_are_moved_and_the_pool_grows_again(folder, options):
    prompts = [tokens(length, seed=length) for length in (15, 100, 333)]
    with running(folder, max_running_requests=3, num_state_slots=30, max_prefill_length=64, **options) as engine:
        generate(engine, [tokens(900, seed) for seed in (1, 2)], 1)  # so that the others lie where a shrink moves them
        for index, prompt in enumerate(prompts):
            engine.scheduler.add(Request(str(index), prompt, 30, Sampling(logprobs=0)))
        outputs = {}
        for slots in (7, 40, None):
            for _ in range(4 if slots else 100):
                for output in engine.step():
                    output.merge_into(outputs)
            if slots:
                assert bool(rebuild(engine, state_slots=slots).moved_locked_pages) == (slots == 7)
        assert not engine.busy and engine.status().usage[-1].locked == 0
    for index, prompt in enumerate(prompts):
        output = outputs[str(index)]
        assert len(output.tokens) == 30
        oracle.check(folder, prompt, output.tokens, [each.chosen for each in output.logprobs])


def test_a_step_larger_than_the_tape_carries_its_states_from_part_to_part(folder):
    with running(folder, max_prefill_length=2000, threads=3) as engine:
        generate_and_check(engine, folder, [tokens(length, seed=length) for length in (700, 130, 900)], 4)
