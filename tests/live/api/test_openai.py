"""Completions and chat completions, through the official client."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch
from transformers import AutoTokenizer

from tests.support import oracle, reciter
from tests.support.api import CITY, QUESTION, TOOLS
from tests.support.client import wait_for
from tests.support.models import GPT_NEO, SMOLLM, download
from tests.support.ray_cluster import ROOT
from tests.support.reciter import RECITER

both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def lax(client):
    """The client's types do not allow the nulls in OpenAI's own streamed or echoed completions."""
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key="none", max_retries=0) as sdk:
        yield sdk


def chat(sdk, stream, model=SMOLLM, messages=QUESTION, **options):
    """A streamed one is put together by the client."""
    if not stream:
        return sdk.chat.completions.create(model=model, messages=messages, **options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in sdk.chat.completions.create(model=model, messages=messages, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def without_drafts(usage):
    """How much is drafted depends on the machine's speed."""
    drafts = {"accepted_prediction_tokens", "rejected_prediction_tokens"}
    return usage.model_dump(exclude={"completion_tokens_details": drafts})


def calls_in(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def test_a_conversation_reuses_its_earlier_turn_unless_the_salt_differs(sdk):
    first = sdk.chat.completions.create(model=SMOLLM, messages=QUESTION, temperature=0)
    turn = [*QUESTION, first.choices[0].message, {"role": "user", "content": [{"type": "text", "text": "And Italy?"}]}]
    warm, cold = (
        sdk.chat.completions.create(model=SMOLLM, messages=turn, max_completion_tokens=2, extra_body=extra).usage
        for extra in ({}, {"cache_salt": "someone else"})
    )
    assert warm.prompt_tokens_details.cached_tokens > first.usage.total_tokens - 17
    assert cold.prompt_tokens_details.cached_tokens == 0


def test_a_streamed_chat_equals_the_whole_one_with_usage_last(sdk):
    options = {"model": SMOLLM, "messages": QUESTION, "seed": 4, "max_tokens": 40, "logprobs": True, "top_logprobs": 2}
    whole = sdk.chat.completions.create(**options, extra_body={"cache_salt": "whole"})
    *chunks, last = sdk.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}, extra_body={"cache_salt": "streamed"}
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.usage for chunk in chunks] == [None] * len(chunks)
    assert (last.choices, without_drafts(last.usage)) == ([], without_drafts(whole.usage))
    scores = [score for chunk in chunks for score in chunk.choices[0].logprobs.content]
    assert scores == whole.choices[0].logprobs.content
    assert b"".join(bytes(score.bytes) for score in scores).decode().startswith(whole.choices[0].message.content)
    assert all(len(score.top_logprobs) == 2 and score.logprob <= score.top_logprobs[0].logprob for score in scores)


@both_ways
def test_most_of_a_predicted_reply_is_drafted_and_a_stop_string_cuts_it_where_it_would(client, sdk, stream):
    def counters():
        return [
            client.metric(f'muntin_{kind}_tokens_total{{model="{SMOLLM}"}}') for kind in ("accepted_draft", "draft")
        ]

    # The model is sure of these tokens, so bfloat16's rounding cannot change one.
    messages = [{"role": "user", "content": "Say the alphabet."}, {"role": "assistant", "content": "A, B, C, D, E,"}]
    rest = "".join(f" {letter}," for letter in "FGHIJKLMNOPQRSTUVWXY")
    options = {"temperature": 0, "n": 2, "stop": ", S", "logprobs": True, "max_tokens": 60}
    options["prediction"] = {"type": "content", "content": [{"type": "text", "text": rest}]}
    accepted_before, drafted_before = counters()
    reply = chat(sdk, stream, messages=messages, **options, extra_body={"continue_final_message": True})
    text = rest.partition(", S")[0]
    assert [choice.message.content for choice in reply.choices] == [text] * 2
    for choice in reply.choices:  # The client itself repeats the first score of a stream's second choice.
        assert "".join(score.token for score in choice.logprobs.content[-27:]) == f"{text}, S"
    assert reply.usage.completion_tokens == 2 * 27

    details = reply.usage.completion_tokens_details
    accepted, rejected = details.accepted_prediction_tokens, details.rejected_prediction_tokens
    assert reply.usage.completion_tokens / 4 < accepted < reply.usage.completion_tokens
    assert counters() == [accepted_before + accepted, drafted_before + accepted + rejected]
    assert 0 < client.model(SMOLLM)["traffic"]["draft_acceptance_rate"] <= 1


@both_ways
def test_a_stop_string_that_spans_tokens_ends_the_text_before_it(client, lax, stream):
    options = {"prompt": "1, 2, 3, 4,", "max_tokens": 500, "temperature": 0, "stop": ["never", ", 9"], "logprobs": 1}
    reply = lax.completions.create(model=SMOLLM, stream=stream, **options)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert "".join(choice.text for choice in choices) == " 5, 6, 7, 8"
    assert choices[-1].finish_reason == "stop"
    assert "".join(token for choice in choices for token in choice.logprobs.tokens) == " 5, 6, 7, 8, 9"
    wait_for(lambda: client.cache(SMOLLM)["replicas"][0]["running"] == 0)


@both_ways
def test_text_that_looked_like_the_start_of_a_stop_string_is_sent_in_the_end(lax, stream):
    reply = lax.completions.create(
        model=SMOLLM, prompt="1, 2, 3,", max_tokens=3, temperature=0, stop=", 5!", stream=stream
    )
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (" 4,", "length")


def test_each_prompt_gets_n_choices_that_a_seed_repeats_streamed_or_alone(lax):
    prompts, options = ["Once upon a time", "def add("], {"model": GPT_NEO, "max_tokens": 8, "seed": 3, "n": 2}
    whole = lax.completions.create(prompt=prompts, **options)
    texts = [choice.text for choice in whole.choices]
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3] and len(set(texts)) == 4
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (4 + 3, 4 * 8)
    assert [choice.text for choice in lax.completions.create(prompt=prompts[1], **options).choices] == texts[2:]

    tokens = AutoTokenizer.from_pretrained(download(GPT_NEO))(prompts).input_ids
    *chunks, last = lax.completions.create(
        prompt=tokens, stream=True, stream_options={"include_usage": True}, **options
    )
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert ["".join(choice.text for choice in choices if choice.index == index) for index in range(4)] == texts
    assert sorted(choice.index for choice in choices if choice.finish_reason) == [0, 1, 2, 3]
    assert (last.choices, without_drafts(last.usage)) == ([], without_drafts(whole.usage))
    assert not any(chunk.usage for chunk in chunks)

    unseeded = lax.completions.create(model=GPT_NEO, prompt=["I"] * 3, max_tokens=12)
    assert len({choice.text for choice in unseeded.choices}) > 1


@both_ways
def test_penalties_and_biases_reach_the_draw(lax, stream):
    def said(**options):
        bias = {str(1 + ord("a")): 100, str(1 + ord("b")): 99}  # this model scores both 0
        reply = lax.completions.create(
            model=RECITER, prompt="?", max_tokens=4, temperature=0, logit_bias=bias, stream=stream, **options
        )
        return "".join(chunk.choices[0].text for chunk in (reply if stream else [reply]))

    assert [said(), said(frequency_penalty=2), said(presence_penalty=2)] == ["aaaa", "abab", "abaa"]


@both_ways
@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("letters", [40, 800], ids=["one step", "several steps"])
def test_echo_scores_every_prompt_token_as_transformers_does_even_when_it_is_cached(lax, stream, max_tokens, letters):
    text = "Zoë said: " + (ROOT / "tests/support/prose.txt").read_text()[:letters]
    tokens = AutoTokenizer.from_pretrained(download(GPT_NEO)).encode(text)
    options = {"model": GPT_NEO, "prompt": text, "echo": True, "logprobs": 1, "temperature": 0}
    reply = lax.completions.create(**options, max_tokens=max_tokens, stream=stream)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    first, *scores = (score for choice in choices if choice.logprobs for score in choice.logprobs.token_logprobs)
    assert first is None and len(scores) == len(tokens) - 1 + max_tokens
    assert (len(tokens) > 128) == (letters == 800)
    exact = oracle.logprobs(download(GPT_NEO), tokens[:1], tokens[1:])[range(len(tokens) - 1), tokens[1:]]
    assert (torch.tensor(scores[: len(exact)]) - exact).abs().mean() < 0.1  # the server may run in bfloat16
    echoed = "".join(choice.text for choice in choices)
    assert echoed.startswith(text) and (echoed == text) == (max_tokens == 0) and choices[-1].finish_reason == "length"


def test_developer_messages_and_content_parts_reach_the_prompt_wherever_they_stand(client, sdk):
    messages = [
        {
            "role": "developer",
            "content": [{"type": "text", "text": "Be terse."}, {"type": "text", "text": "No lists."}],
        },
        *QUESTION,
        {"role": "developer", "content": "Answer in French."},
    ]
    tokens = client.post("/tokenize", model=SMOLLM, messages=messages)["tokens"]
    prompt = client.post("/detokenize", model=SMOLLM, tokens=tokens)["prompt"]
    assert "system\nBe terse.\nNo lists.<|im_end|>" in prompt and "system\nAnswer in French.<|im_end|>" in prompt
    assert chat(sdk, False, messages=messages, max_tokens=1).usage.prompt_tokens == len(tokens)


def test_text_is_tokenised_and_restored(client):
    text = "Grüße <|im_end|> 😀"
    tokens = AutoTokenizer.from_pretrained(download(SMOLLM)).encode(text)
    assert client.post("/tokenize", model=SMOLLM, prompt=text) == {
        "count": len(tokens),
        "max_model_len": 8192,
        "tokens": tokens,
    }
    assert client.post("/detokenize", model=SMOLLM, tokens=tokens) == {"prompt": text}


@both_ways
def test_reasoning_whole_characters_and_parallel_calls_come_apart(sdk, stream):
    reply = chat(sdk, stream, RECITER, tools=TOOLS, n=2)
    for choice in reply.choices:
        assert (choice.message.reasoning_content, choice.message.content) == (reciter.THOUGHT, reciter.TEXT)
        assert (calls_in(choice), choice.finish_reason) == (reciter.CALLS, "tool_calls")
    assert len({call.id for choice in reply.choices for call in choice.message.tool_calls}) == 4
    assert reply.usage.completion_tokens_details.reasoning_tokens == 4

    message = reply.choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "fine"} for call in message.tool_calls]
    options = {"tools": TOOLS, "parallel_tool_calls": False, "reasoning_effort": "none"}
    (choice,) = chat(sdk, stream, RECITER, [*QUESTION, message, *results], **options).choices
    assert calls_in(choice) == reciter.CALLS[:1] and not hasattr(choice.message, "reasoning_content")
    assert not calls_in(chat(sdk, stream, RECITER, tools=TOOLS, tool_choice="none").choices[0])


@both_ways
def test_a_model_that_knows_no_tools_can_be_made_to_call_one(sdk, stream):
    options = {"tools": TOOLS, "temperature": 0, "max_tokens": 80}
    (named,) = chat(sdk, stream, **options, tool_choice={"type": "function", "function": {"name": "weather"}}).choices
    assert (calls_in(named), named.finish_reason) == ([("weather", {"city": "Paris"})], "tool_calls")
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "clock"}}]}
    for choice, names in (
        ("required", {"clock", "weather"}),
        ({"type": "allowed_tools", "allowed_tools": allowed}, {"clock"}),
    ):
        (forced,) = chat(sdk, stream, **options, tool_choice=choice, parallel_tool_calls=False).choices
        assert len(calls_in(forced)) == 1 and calls_in(forced)[0][0] in names and not forced.message.content


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    coastal: bool


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the client, about its own `parsed`
def test_the_clients_own_structured_output_works(sdk):
    options = {"model": SMOLLM, "messages": QUESTION, "temperature": 0, "response_format": Capital}
    whole = sdk.chat.completions.parse(**options).choices[0].message
    with sdk.chat.completions.stream(**options) as events:
        assert events.get_final_completion().choices[0].message.content == whole.content
    assert whole.parsed.city == "Paris"
    free = chat(
        sdk, False, messages=[*QUESTION, whole, *QUESTION], response_format={"type": "json_object"}, max_tokens=3
    )
    assert free.choices[0].message.content.startswith("{")


def test_a_hundred_sampled_replies_all_follow_a_bounded_schema(sdk):
    properties = {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"},
        "homes": {"type": "array", "items": CITY | {"additionalProperties": False}, "maxItems": 1},
    }
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}}
    choices = chat(sdk, False, n=100, seed=0, temperature=1.0, response_format=form).choices
    for choice in choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema)
    assert len(choices) == 100 and len({choice.message.content for choice in choices}) > 50
