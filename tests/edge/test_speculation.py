"""Speculation on the request path: the `prediction` field, and the counts of draft tokens."""

import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types import CompletionUsage
from starlette.testclient import TestClient
from transformers import AutoTokenizer

from cluster.config import ModelConfig
from cluster.http import metrics
from cluster.http.traffic_reports import model_traffic
from cluster.serving import limits
from cluster.serving.choice import ChoiceBuilder
from cluster.serving.messages import Generation
from cluster.serving.model import ServedModel
from tests.support import tokenizer_forms as forms
from tests.support.api import requests
from tests.support.gateway import Handle, gateway
from tests.support.parsers import write_tokenizer
from tests.support.stand_in_deployment import StandInGroup, stand_in_server, until
from workers.messages import FinishReason, RequestOutput

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"


@pytest.fixture
def anyio_backend():
    return "asyncio"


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
        counts = {"accepted_drafts": accepted, "rejected_drafts": 5 - accepted}
        RequestOutput("" if merged else str(step), run, [], 0, None, **counts).merge_into(outputs)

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


def sent(path, **fields):
    """Return the gateway's response, and the predictions that it has passed on."""
    handle = Handle()
    with TestClient(gateway(handle)) as http:
        response = http.post(path, json=requests("Hi", "m")[path] | fields)
    return response, [generation.prediction for generation in handle.generations]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize("path", [COMPLETE, CHAT])
def test_a_prediction_is_a_text_or_parts_and_a_long_one_is_cut(path):
    longest = "a" * limits.PREDICTION_CHARACTERS
    for content, text in (
        ("one two", "one two"),
        (parts("one t", "wo"), "one two"),
        ([], ""),
        (longest + "b", longest),
    ):
        response, predictions = sent(path, prediction={"type": "content", "content": content})
        assert predictions == [text] and "x-muntin-ignored" not in response.headers
    assert sent(path, prediction=None)[1] == [""]


@pytest.mark.parametrize(
    "prediction",
    [
        "text",
        parts("text"),
        {"type": "content"},
        {"type": "text", "content": "a"},
        {"type": "content", "content": 7},
        {"type": "content", "content": ["a"]},
        {"type": "content", "content": [{"type": "image_url", "image_url": {}}]},
        {"type": "content", "content": [*parts("a"), {"type": "text"}]},
    ],
)
def test_a_malformed_prediction_is_named_as_ignored_as_it_always_was(prediction):
    response, predictions = sent(CHAT, prediction=prediction)
    assert (response.status_code, response.headers["x-muntin-ignored"], predictions) == (200, "prediction", [""])


def test_a_field_that_resembles_prediction_and_a_prediction_on_another_route_are_ignored():
    for path, name in ((CHAT, "predictions"), (COMPLETE, "production"), ("/v1/responses", "prediction")):
        response, predictions = sent(path, **{name: {"type": "content", "content": "a"}})
        assert (response.headers["x-muntin-ignored"], predictions) == (name, [""])


def predicted(model, prompt, text, n=1):
    return [list(task.request.prediction) for task in model._build_tasks(Generation([prompt], n=n, prediction=text))]


@pytest.mark.parametrize(
    ("family", "write_vocabulary", "settings"),
    [
        ("llama", forms.write_sentencepiece, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}),
        ("llama", forms.write_sentencepiece, {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        ("gemma2", forms.write_sentencepiece, {"eos_token": "</s>", "bos_token": "<s>"}),
        ("gpt2", forms.write_vocab_and_merges, {}),
    ],
)
def test_a_prediction_has_the_tokens_of_a_reply_with_that_text(tmp_path, family, write_vocabulary, settings):
    write_vocabulary(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    model, oracle = ServedModel(tmp_path, vocabulary=400, max_length=100), AutoTokenizer.from_pretrained(tmp_path)

    prompt = oracle.encode("It is:")
    for text in ("the end", " the end", "\n\nthe end", "   the end", "字 and 😀"):
        (tokens,) = predicted(model, prompt, text)
        assert prompt + tokens == oracle.encode(f"It is:{text}")

    # After a template's special token, the model writes SentencePiece's first space, and the client never sees it.
    assert predicted(model, [oracle.eos_token_id], "the end") == [oracle.encode("the end", add_special_tokens=False)]


def test_a_prediction_costs_no_context_and_is_cut_to_it_and_to_a_choices_share(model, monkeypatch):
    (task,) = model._build_tasks(Generation(["a" * 90], prediction="b" * 100_000))
    assert (task.request.max_tokens, list(task.request.prediction)) == (10, bytes_as_tokens("b" * 100))
    monkeypatch.setattr(limits, "REPLY_ENTRIES", 60)
    assert predicted(model, "a", "b" * 100, n=3) == [bytes_as_tokens("b" * 20)] * 3


class DraftingGroup(StandInGroup):
    """Makes 4 tokens in a step, from 5 draft tokens. Without an allowance it stalls after a request's first step."""

    async def _answer(self, request):
        self.requests.append(request)
        for length in range(len(request.generated) + 4, request.max_tokens + 1, 4):
            finish = FinishReason.LENGTH if length == request.max_tokens else None
            yield RequestOutput(request.id, [40] * 4, [], 0, finish, accepted_drafts=3, rejected_drafts=2)
            await until(lambda: self.allowance)


@pytest.mark.anyio
async def test_a_prediction_and_the_counts_outlive_a_group_and_a_deployment(tiny):
    first, second, third = DraftingGroup("a", allowance=0), DraftingGroup("b", allowance=0), DraftingGroup("c")
    body = {"prompt": [1, 2], "max_tokens": 16, "n": 2, "prediction": {"type": "content", "content": "Hello"}}
    async with stand_in_server(tiny("llama"), first) as server:
        asking = server.post(COMPLETE, **body, stream=True, stream_options={"include_usage": True})
        await until(lambda: server.total("generated_tokens") == 8)
        server.route(second)
        first.die()
        await until(lambda: server.total("generated_tokens") == 16)
        server.route(third)
        server.lose_deployment()
        *_, last, _ = (await asking).text.strip().split("\n\n")
        unstreamed = (await server.post(COMPLETE, **body)).json()
        figures = await server.traffic.read(with_history=True)

    hello = AutoTokenizer.from_pretrained(tiny("llama")).encode("Hello", add_special_tokens=False)
    attempts = [(len(each.generated), list(each.prediction)) for group in (second, third) for each in group.requests]
    assert attempts == [(length, hello) for length in (4, 4, 8, 8, 0, 0)]
    for reply in (json.loads(last.removeprefix("data: ")), unstreamed):
        usage = CompletionUsage.model_validate(reply["usage"])
        details = usage.completion_tokens_details
        assert (usage.completion_tokens, usage.total_tokens) == (32, 34)
        assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (24, 16)
    scrape = metrics.write(["m"], gateways=1, traffic=figures, overview=None).splitlines()
    traffic = model_traffic(figures, ["m"], time.time())["m"]
    assert 'muntin_draft_tokens_total{model="m"} 80.0' in scrape
    assert 'muntin_accepted_draft_tokens_total{model="m"} 48.0' in scrape
    assert (traffic["draft_acceptance_rate"], traffic["drafted_output_share"]) == (0.6, 0.75)


@pytest.mark.anyio
async def test_a_model_with_speculation_off_gets_no_prediction_and_says_so(tiny):
    group = StandInGroup("a")
    async with stand_in_server(tiny("llama"), group) as server:
        server.service.config = ModelConfig(name="m", model=str(tiny("llama")), speculative_config="off")
        response = await server.post(COMPLETE, prompt=[1, 2], prediction={"type": "content", "content": "Hello"})
    assert response.headers["x-muntin-ignored"] == "prediction"
    assert [request.prediction for request in group.requests] == [()]
