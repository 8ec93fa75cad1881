"""What the gateway decides by itself, tested without Ray."""

import asyncio
import json
import logging
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from cluster.errors import ApiError
from cluster.http import openapi
from cluster.serving import limits, reply
from cluster.serving.messages import Generation, KeepAlive, PartKind, ReplyPart
from cluster.serving.model import ServedModel
from tests.support.api import GENERATING, QUESTION, TOOLS, check_keys, requests
from tests.support.gateway import Handle, gateway
from tests.support.parsers import write_tokenizer
from workers.messages import FinishReason, RequestOutput

COMPLETIONS, CHAT, RESPONSES, MESSAGES = GENERATING
PREFILLED = {"messages": [*QUESTION, {"role": "assistant", "content": "It is"}]}
NAMESPACE = {"type": "namespace", "tools": [{"type": "function", "name": name} for name in ("a", "b")]}


@pytest.fixture(scope="module")
def http():
    with TestClient(gateway(Handle())) as http:
        yield http


def test_the_document_lists_every_route_but_the_dashboards():
    served = {
        (path, method)
        for path, operations in gateway(Handle()).openapi()["paths"].items()
        for method in operations
        if path != "/" and not path.startswith("/dashboard")
    }
    assert served == {(path, method) for path, listed in openapi.document()["paths"].items() for method in listed}


def test_every_route_wants_its_own_key_and_no_salt_leads_to_another_keys_cache(monkeypatch, caplog):
    monkeypatch.setenv("MUNTIN_API_KEYS", "first-secret, second-secret")
    monkeypatch.setenv("MUNTIN_ADMIN_KEY", "admin-secret")
    caplog.set_level(logging.DEBUG)
    handle = Handle()
    with TestClient(gateway(handle)) as http:
        check_keys(http, openapi.document(), "second-secret", "admin-secret")

        def salts(key, salt):
            """Call each generating route, and return the cache salts that reached the model."""
            for path, body in requests("Hi", "m").items():
                assert http.post(path, json=body | {"cache_salt": salt}, headers={"x-api-key": key}).status_code == 200
            return {generation.cache_salt for generation in handle.generations[-4:]}

        (first,) = salts("first-secret", "")
        tried = [salts("second-secret", salt) for salt in ("", first, first[:-1], f"../{first}", "first-secret")]
    assert len({first}.union(*tried)) == 6
    assert "secret" not in first + caplog.text and "outcome=stop" in caplog.text


def nested(depth):
    return {"a": nested(depth - 1)} if depth > 1 else {}


def user(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}}


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "two"]}, "prompt.1"),
        (COMPLETIONS, {"prompt": ["x"] * 1025}, "prompt"),
        (COMPLETIONS, {"prompt": ["x"] * 9, "n": 128}, "n"),
        (COMPLETIONS, {"n": 129}, "n"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (COMPLETIONS, {"temperature": "hot"}, "temperature"),
        (COMPLETIONS, {"top_p": 1.5}, "top_p"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"stop": ["x", ""]}, "stop.1"),
        (COMPLETIONS, {"stop": "x" * 1025}, "stop"),
        (COMPLETIONS, {"stop": ["x"] * 33}, "stop"),
        (COMPLETIONS, {"logit_bias": {"one": 1}}, "logit_bias.one"),
        (COMPLETIONS, {"suffix": "!"}, "suffix"),
        (COMPLETIONS, {"min_tokens": -1}, "min_tokens"),
        (COMPLETIONS, {"max_tokens": -2}, "max_tokens"),
        (COMPLETIONS, {"stop_token_ids": [1] * 1025}, "stop_token_ids"),
        (COMPLETIONS, {"guided_json": "{"}, "guided_json"),
        (COMPLETIONS, {"guided_choice": []}, "guided_choice"),
        (COMPLETIONS, {"guided_grammar": "x" * 40_000}, "guided_grammar"),
        (COMPLETIONS, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex"),
        (COMPLETIONS, {"structured_outputs": {}}, "structured_outputs"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "function", "content": ""}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages.0.content"),
        (CHAT, {"messages": [*QUESTION, {"role": "tool", "content": "5"}]}, "messages.1.tool_call_id"),
        (CHAT, user({"type": "image_url", "image_url": {"url": "x"}}), "messages.0.content.0.type"),
        (CHAT, user({"type": "text", "text": 5}), "messages.0.content.0.text"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"functions": [{"name": "clock"}]}, "functions"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        (CHAT, {"messages": [{"role": "a b", "content": ""}]}, "messages.0.role"),
        (CHAT, PREFILLED | {"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt"),
        (CHAT, {"tools": TOOLS * 2}, "tools"),
        (CHAT, {"tools": [{"type": "custom", "custom": {}}]}, "tools.0.type"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools.0.function.name"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tool_choice": "sometimes"}, "tool_choice"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"type": "function"}}, "tool_choice.function"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (CHAT, schema(nested(limits.NESTING + 1)), "response_format.json_schema.schema"),
        (CHAT, schema({"const": "x" * limits.SCHEMA_BYTES}), "response_format.json_schema.schema"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"tools": [{"type": "local_shell"}]}, "tools.0.type"),
        (RESPONSES, {"tools": [{"type": "function"}]}, "tools.0.name"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        (RESPONSES, {"tools": [NAMESPACE | {"name": f"n{index}"} for index in range(300)]}, "tools"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "input.0.type"),
        (RESPONSES, {"input": [{"role": "robot", "content": "x"}]}, "input.0.role"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content.0.type"),
        (RESPONSES, {"input": [{"type": "function_call", "name": "f", "arguments": ""}]}, "input.0.call_id"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"max_tokens": -1}, "max_tokens"),
        (MESSAGES, user({"type": "image", "source": {}}), "messages.0.content.0.type"),
        (MESSAGES, user({"type": "tool_result"}), "messages.0.content.0.tool_use_id"),
        (MESSAGES, user({"type": "thinking", "thinking": "x"}), "messages.0.content.0"),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0.type"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_wrong_field_is_named_in_the_callers_protocol(http, path, body, field):
    response = http.post(path, json=requests("Hi", "m")[path] | body)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    if path == MESSAGES:
        assert response.json()["type"] == "error" and error["message"].split()[0].rstrip(":") == field
    else:
        assert error["param"] == field and field in error["message"]


def test_what_is_just_within_the_limits_is_taken(http):
    body = requests("Hi", "m")[CHAT] | schema(nested(limits.NESTING)) | {"stop": ["x" * 1024] * 32, "n": 128}
    assert http.post(CHAT, json=body).status_code == 200


@pytest.mark.parametrize("path", GENERATING)
def test_a_large_body_becomes_a_generation_off_the_loop_that_answers_others(http, path, monkeypatch):
    def generation(*values, **named):
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()
        made.append(Generation(*values, **named))
        return made[0]

    made = []
    monkeypatch.setattr("cluster.http.protocols.fields.Generation", generation)
    assert http.post(path, json=requests("Hi" * 200_000, "m")[path]).status_code == 200 and made


@pytest.mark.parametrize("path", GENERATING)
def test_a_failure_after_keep_alives_is_the_streams_last_event(path):
    handle = Handle()
    handle.items = [KeepAlive(None), KeepAlive(None), ApiError(503, "model_unavailable", "No room.")]
    with TestClient(gateway(handle)) as http:
        response = http.post(path, json=requests("Hi", "m")[path] | {"stream": True})
    *waits, last = response.text.strip().split("\n\n")
    assert waits == ['event: ping\ndata: {"type":"ping"}' if path == MESSAGES else ": keep-alive"] * 2
    assert json.loads(last.partition("data: ")[2])["error"]["message"] == "No room."


@pytest.mark.parametrize("arguments", ['{"a": 1e999}', '{"a": "\\ud800"}', '{"a": ', "[]"])
def test_arguments_that_anthropics_reply_cannot_hold_come_as_they_were_written(arguments):
    handle = Handle()
    handle.items[0].choices[0].parts = [ReplyPart(PartKind.CALL, arguments, "f")]
    with TestClient(gateway(handle)) as http:
        (block,) = http.post(MESSAGES, json=requests("Hi", "m")[MESSAGES]).json()["content"]
    assert block["input"] == {"INVALID_JSON": arguments}


def test_only_a_stream_says_that_it_is_waiting(tmp_path, monkeypatch):
    async def scenario(stream):
        async def generate(request, whereabouts):
            await loaded.wait()
            whereabouts.group = "g"
            yield RequestOutput("", [5], [], 0, FinishReason.LENGTH)

        generation = Generation(["Hi"], stream=stream)
        loaded = asyncio.Event()
        items = []
        if not stream:
            asyncio.get_running_loop().call_later(0.02, loaded.set)
        async for item in reply.Reply(model, generation, await model.tasks(generation)).run(
            SimpleNamespace(generate=generate)
        ):
            items.append(item)
            if len(items) == 2:
                loaded.set()
        return items

    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.001)
    write_tokenizer(tmp_path, None)
    model = ServedModel(tmp_path, 300, 100)
    streamed = asyncio.run(scenario(stream=True))
    (whole,) = asyncio.run(scenario(stream=False))
    assert streamed[:2] == [KeepAlive(None)] * 2
    assert streamed[-1].choices == whole.choices
    assert whole.replica == "g"
