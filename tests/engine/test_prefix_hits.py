"""A hit changes no output."""

from itertools import product

import pytest

from tests.support import oracle
from tests.support.cases import sampled
from tests.support.engines import generate, generate_and_check, running
from tests.support.models import GPT_NEO, download, tokens

TAIL_START = 256
PAGE_SIZES = [1, 4, 16, 128]


def check_every_tail(engine, folder, text, page_size, step=1):
    """Prompts that are cut from `text` end at every slot of a page, and each resumes from the one before."""
    tails = range(TAIL_START + 1, TAIL_START + page_size + 2, step)
    generate(engine, [text[: tails[0]]], 1)
    exact = oracle.logprobs(folder, text[: tails[0]], [*text[tails[0] : tails[-1]], 0])
    for length in tails:
        (output,) = generate(engine, [text[:length]], 1)
        assert output.cached_tokens >= (length - 1 - step) // page_size * page_size
        scores = exact[length - tails[0]]
        assert scores[output.tokens[0]] >= scores.max() - oracle.TOLERANCE
        assert output.logprobs[0].chosen == pytest.approx(scores[output.tokens[0]].item(), abs=oracle.TOLERANCE)


@pytest.mark.parametrize(
    ("name", "page_size"),
    [*product(["gemma3"], PAGE_SIZES), *sampled(product([GPT_NEO], PAGE_SIZES), [(GPT_NEO, 16)])],
)
def test_output_after_a_hit_equals_output_without_one(tiny, name, page_size):
    folder = download(name) if name == GPT_NEO else tiny(name)
    sizes = {"max_model_len": 640, "num_tokens": 1536, "max_running_requests": 1, "max_prefill_length": 128}
    text = tokens(600, seed=1)
    with running(folder, page_size=page_size, **sizes) as engine:
        assert engine.cache.geometry.window_pages < engine.cache.geometry.full_pages or page_size == 128
        check_every_tail(engine, folder, text, page_size)

        generate(engine, [tokens(560, seed) for seed in (2, 3)], 2)  # churns both pools, but leaves part of `text`
        edited = text[:300] + tokens(50, seed=4)
        first, again, turn = (
            generate_and_check(engine, folder, [p], 6)[0] for p in (edited, edited, edited + text[:9])
        )
        assert first.tokens == again.tokens
        assert again.cached_tokens == 349 // page_size * page_size <= turn.cached_tokens

        generate(engine, [tokens(560, seed) for seed in (5, 6, 7)], 2)  # now every page has been reused
        check_every_tail(engine, folder, text, page_size, step=1 if name == "gemma3" else 1 + page_size // 8)


def test_an_edit_at_46600_of_55000_tokens_computes_only_from_the_last_checkpoint(tiny, monkeypatch):
    sizes = {"max_model_len": 65_536, "num_tokens": 129_600, "max_running_requests": 4, "max_prefill_length": 512}
    first = tokens(55_000, seed=1)
    second = first[:46_600] + tokens(8400, seed=2)
    with running(tiny("long_gemma3"), dtype="bfloat16", **sizes) as engine:
        assert engine.cache.geometry.window_pages * 16 == 25_920
        generate(engine, [first], 1)
        run, rows = engine.runner.run, []
        monkeypatch.setattr(engine.runner, "run", lambda batch: rows.append(len(batch)) or run(batch))
        (output,) = generate(engine, [second], 1)
    assert output.cached_tokens >= 44_000
    assert sum(rows) == 55_000 - output.cached_tokens
