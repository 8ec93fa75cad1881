"""Speculation on the request path: the `prediction` field, and the counts of draft tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.serving.choice import ChoiceBuilder
from cluster.serving.messages import Generation
from cluster.serving.model import ServedModel
from tests.support.parsers import write_tokenizer
from workers.messages import RequestOutput


def bytes_as_tokens(text):
    return [1 + byte for byte in text.encode()]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    write_tokenizer(folder, None)
    return ServedModel(folder, vocabulary=300, max_length=100)


@given(steps=st.lists(st.integers(0, 5), min_size=1, max_size=4), merged=st.booleans(), data=st.data())
def test_draft_tokens_past_a_stop_string_count_as_rejected(model, steps, merged, data):
    """Each step drafts 5 tokens, and `steps` says how many were right."""
    was_drafted = [index < accepted for accepted in steps for index in range(accepted + 1)]
    length = data.draw(st.integers(1, len(was_drafted)))
    tokens = iter(bytes_as_tokens("a" * (length - 1) + "." * len(was_drafted)))
    outputs = {}
    for step, accepted in enumerate(steps):
        run = [next(tokens) for _ in range(accepted + 1)]
        name = "" if merged else str(step)
        RequestOutput(name, run, [], 0, None, accepted_drafts=accepted, rejected_drafts=5 - accepted).merge_into(
            outputs
        )

    builder = ChoiceBuilder(0, model, model._build_tasks(Generation(["a"]))[0], stops=["."])
    drafted = 0
    for output in outputs.values():
        if not builder.finished:
            builder.add(output)
            drafted += 5 * (len(steps) if merged else 1)
    assert builder.completion_tokens == length and builder.accepted_drafts + builder.rejected_drafts == drafted
    exact = sum(was_drafted[:length])
    dropped_steps = was_drafted[length:-1].count(False) if merged else 0
    assert builder.accepted_drafts == max(0, exact - dropped_steps)
