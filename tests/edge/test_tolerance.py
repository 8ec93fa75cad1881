"""Bodies with fields that Muntin does not read: which are ignored and named, and which are refused."""

import json
import logging
import typing

import pytest
from anthropic.types.beta import message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from starlette.testclient import TestClient

from cluster.errors import ApiError
from cluster.serving.messages import Call, ConversationMessage, PartKind, ReplyPart
from tests.support.api import GENERATING, QUESTION, TOOLS, requests
from tests.support.gateway import Handle, gateway

COMPLETIONS, CHAT, RESPONSES, MESSAGES = GENERATING


@pytest.fixture(scope="module")
def handle():
    return Handle()


@pytest.fixture(scope="module")
def http(handle):
    with TestClient(gateway(handle)) as http:
        yield http


@pytest.fixture
def post(http):
    return lambda path, body: http.post(path, json=requests("Hi", "m")[path] | body)


def ignored(response):
    """Return the paths that a successful response names as ignored."""
    assert response.status_code == 200, response.text
    return response.headers["x-muntin-ignored"].split(", ") if "x-muntin-ignored" in response.headers else []


def objects_in(value, path=""):
    """Yield each object of a body with its path, but not schemas and arguments, whose keys are the client's own."""
    members = ()
    if isinstance(value, dict):
        yield path, value
        members = value.items()
    elif isinstance(value, list):
        members = enumerate(value)
    for key, member in members:
        is_schema = key in ("parameters", "input_schema", "schema")
        is_arguments = key == "input" and isinstance(member, dict)
        if not (is_schema or is_arguments):
            yield from objects_in(member, f"{path}{key}.")


TEXT = [{"type": "text", "text": "Hi"}]
SCHEMA = {"schema": {"type": "object"}}
FULL_BODIES = {
    COMPLETIONS: {"stream_options": {"include_usage": True}, "structured_outputs": {"regex": "a"}},
    CHAT: {
        "messages": [
            {"role": "user", "content": TEXT},
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "clock", "arguments": "{}"}}]},
        ],
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "clock"}},
        "response_format": {"type": "json_schema", "json_schema": SCHEMA},
    },
    RESPONSES: {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "custom_tool_call", "call_id": "1", "name": "edit", "input": "x"},
            {"type": "custom_tool_call_output", "call_id": "1", "output": "done"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "edit"}]}],
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "json_schema"} | SCHEMA},
    },
    MESSAGES: {
        "system": TEXT,
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "clock", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": TEXT}]},
        ],
        "tools": [{"name": "clock", "input_schema": {}}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "adaptive"},
        "output_config": {"format": {"type": "json_schema"} | SCHEMA},
    },
}


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize("stream", [False, True])
def test_a_new_field_at_any_level_is_named_and_changes_nothing(post, handle, path, stream):
    text = json.dumps(FULL_BODIES[path] | {"stream": stream})
    assert ignored(post(path, json.loads(text))) == []
    plain = handle.generations[-1]
    for place, _ in objects_in(json.loads(text)):
        body = json.loads(text)
        dict(objects_in(body))[place]["novelty"] = {"of": ["any", 1]}
        assert (ignored(post(path, body)), handle.generations[-1]) == ([f"{place}novelty"], plain)


OFFICIAL = {  # with the fields that would change the reply, or that need stored state
    COMPLETIONS: (completion_create_params.CompletionCreateParamsBase, "suffix"),
    CHAT: (chat_create_params.CompletionCreateParamsBase, "audio function_call functions moderation"),
    RESPONSES: (
        response_create_params.ResponseCreateParamsBase,
        "conversation moderation previous_response_id prompt top_logprobs",
    ),
    MESSAGES: (message_create_params.MessageCreateParamsBase, "compaction container mcp_servers thread"),
}


@pytest.mark.parametrize("path", GENERATING)
def test_no_field_of_the_official_clients_passes_for_a_misspelling(post, path):
    shape, unsupported = OFFICIAL[path]
    messages = {name: (post(path, {name: [1.5]}).json().get("error") or {}) for name in typing.get_type_hints(shape)}
    assert not [name for name, error in messages.items() if "did you mean" in error.get("message", "")]
    refused = {name for name, error in messages.items() if "would change the reply" in error.get("message", "")}
    assert refused == set(unsupported.split())


@pytest.mark.parametrize(
    ("path", "body", "field", "meant"),
    [
        (COMPLETIONS, {"temprature": 0}, "temprature", "temperature"),
        (COMPLETIONS, {"stpo": "."}, "stpo", "stop"),
        (CHAT, {"maxTokens": 5}, "maxTokens", "max_tokens"),
        (CHAT, {"top-p": 0.5}, "top-p", "top_p"),
        (CHAT, {"tool": []}, "tool", "tools"),
        (CHAT, {"stream_options": {"include_useage": True}}, "stream_options.include_useage", "include_usage"),
        (CHAT, {"messages": [QUESTION[0] | {"toolCalls": []}]}, "messages.0.toolCalls", "tool_calls"),
        (RESPONSES, {"reasoning": {"efort": "low"}}, "reasoning.efort", "effort"),
        (MESSAGES, {"stop_sequence": ["."]}, "stop_sequence", "stop_sequences"),
    ],
)
def test_a_near_miss_is_refused_with_the_field_that_was_meant(post, path, body, field, meant):
    response = post(path, body)
    assert response.status_code == 400
    assert response.json()["error"]["message"] == f"{field} is unknown; did you mean {meant}?"


@pytest.mark.parametrize(
    ("path", "field", "harmless", "harmful"),
    [
        (COMPLETIONS, "suffix", "", "!"),
        (CHAT, "length_penalty", 1.0, 2.0),
        (CHAT, "bad_words", [], ["no"]),
        (CHAT, "system", "", "Be brief."),
        (CHAT, "functions", [], [{"name": "clock"}]),
        (CHAT, "function_call", "none", {"name": "clock"}),
        (CHAT, "reasoning_format", "parsed", "hidden"),
        (RESPONSES, "n", 1, 2),
        (RESPONSES, "response_format", {"type": "text"}, {"type": "json_object"}),
        (MESSAGES, "stop", [], ["."]),
        (MESSAGES, "parallel_tool_calls", True, False),
    ],
)
def test_an_unsupported_field_is_refused_only_at_a_value_that_would_change_the_reply(
    post, path, field, harmless, harmful
):
    assert ignored(post(path, {field: harmless})) == [field]
    response = post(path, {field: harmful})
    assert response.status_code == 400 and f"{field} is not supported" in response.json()["error"]["message"]


def test_the_header_is_short_and_holds_the_clients_names_as_text(post, http, caplog):
    caplog.set_level(logging.INFO)
    sent_back = {"role": "assistant", "content": "Hi", "provider_specific_fields": {"refusal": None}}
    response = post(CHAT, {"messages": [*QUESTION, sent_back] * 50, "a\r\nb: é, c": 1})
    assert ignored(response) == ["a%0D%0Ab%3A%20%C3%A9%2C%20c", "messages.1.provider_specific_fields"]
    assert "ignored=a%0D%0Ab%3A%20%C3%A9%2C%20c,messages.1.provider_specific_fields\n" in caplog.text
    long = post(CHAT, {f"{index}{'x' * 5000}": 1 for index in range(90)})
    assert len(long.headers["x-muntin-ignored"]) < 2100 and ignored(long)[-1] == "..."
    many = post(CHAT, {"messages": [QUESTION[0] | {f"x{index}": 1} for index in range(257)]})
    assert many.status_code == 400 and "more than 256" in many.text


def test_requests_with_ignored_fields_are_counted():
    with TestClient(gateway(Handle())) as http:
        for extra in ({}, {"user": "ann"}, {"store": True}):
            assert http.post(CHAT, json=requests("Hi", "m")[CHAT] | extra).status_code == 200
        assert 'muntin_requests_with_ignored_fields_total{model="m"} 2.0' in http.get("/metrics").text


def test_control_routes_take_no_unknown_field(monkeypatch):
    monkeypatch.setenv("MUNTIN_ADMIN_KEY", "secret")
    with TestClient(gateway(Handle()), headers={"x-api-key": "secret"}) as http:
        assert http.post("/v1/models/unload", json={"model": "m", "force": True}).status_code == 400


@pytest.mark.parametrize(
    "system",
    [
        [{"type": "text", "text": "x-anthropic-billing-header: cch=1;"}, {"type": "text", "text": "Be brief."}],
        [{"type": "text", "text": "x-anthropic-billing-header: cch=2;\n\nBe brief."}],
        "x-anthropic-billing-header: cch=3;\nBe brief.",
    ],
)
def test_claude_codes_billing_line_is_dropped_and_nothing_beside_it(post, handle, system):
    assert ignored(post(MESSAGES, {"system": system})) == ["system.x-anthropic-billing-header"]
    assert [message.content for message in handle.generations[-1].prompts[0].messages] == ["Be brief.", "Hi"]


def test_hosted_tools_and_encrypted_reasoning_are_skipped_by_name(post, handle):
    hidden = {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, *TEXT]}
    body = {"messages": [*QUESTION, hidden], "tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    assert ignored(post(MESSAGES, body)) == ["messages.1.content.redacted_thinking", "tools.web_search_20250305"]
    hosted = [{"type": "web_search_preview_2025_03_11"}, {"type": "file_search", "vector_store_ids": []}]
    response = post(RESPONSES, {"input": [{"type": "reasoning", "encrypted_content": "x"}, *QUESTION], "tools": hosted})
    assert ignored(response) == ["input.reasoning", "tools.web_search_preview_2025_03_11", "tools.file_search"]
    (chat,) = handle.generations[-1].prompts
    assert (response.json()["tools"], chat.toolbox.tools, len(chat.messages)) == ([], (), 1)


def test_the_earlier_work_of_hosted_tools_is_skipped_by_name(post, handle):
    blocks = [{"type": "server_tool_use", "id": "1"}, {"type": "web_search_tool_result", "content": []}]
    response = post(MESSAGES, {"messages": [*QUESTION, {"role": "assistant", "content": blocks + TEXT}, *QUESTION]})
    assert ignored(response) == [f"messages.1.content.{block['type']}" for block in blocks]
    assert handle.generations[-1].prompts[0].messages[1] == ConversationMessage("assistant", "Hi")
    kinds = ["web_search_call", "tool_search_output", "mcp_list_tools", "mcp_approval_response"]
    response = post(RESPONSES, {"input": [*({"type": kind, "id": "1"} for kind in kinds), *QUESTION]})
    assert ignored(response) == [f"input.{kind}" for kind in kinds]
    assert len(handle.generations[-1].prompts[0].messages) == 1


@pytest.mark.parametrize("name", ["reasoning_id", "reasoning_text", "reasoning_details", "tool_call_index"])
def test_another_servers_field_that_begins_like_a_known_one_is_no_near_miss(post, name):
    assert ignored(post(CHAT, {"messages": [{"role": "assistant", "content": "Hi", name: "x"}]})) == [
        f"messages.0.{name}"
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, ConversationMessage("assistant")),
        ([{"type": "thinking", "thinking": "Hm."}, *TEXT], ConversationMessage("assistant", "Hi", "Hm.")),
        ([{"type": "thinking", "thinking": TEXT}], ConversationMessage("assistant", "", "Hi")),
    ],
)
def test_an_earlier_reply_is_taken_as_its_client_kept_it(post, handle, content, message):
    assert ignored(post(CHAT, {"messages": [*QUESTION, {"role": "assistant", "content": content}, *QUESTION]})) == []
    assert handle.generations[-1].prompts[0].messages[1] == message


@pytest.mark.parametrize(
    ("reasoning_content", "reasoning", "thinking", "kept"),
    [
        ("A", "A", "A", "A"),
        ("A", "B", "C", "A\nB\nC"),
        ("A", "", "B", "A\nB"),
        ("", "A", "B", "A\nB"),
        ("A", "B", "A", "A\nB"),
    ],
)
def test_reasoning_under_several_names_is_neither_lost_nor_repeated(
    post, handle, reasoning_content, reasoning, thinking, kept
):
    reply = {
        "role": "assistant",
        "reasoning_content": reasoning_content,
        "reasoning": reasoning,
        "content": [{"type": "thinking", "thinking": thinking}, *TEXT],
    }
    assert ignored(post(CHAT, {"messages": [*QUESTION, reply, *QUESTION]})) == []
    assert handle.generations[-1].prompts[0].messages[1] == ConversationMessage("assistant", "Hi", kept)


@pytest.mark.parametrize(
    ("content", "summary", "kept", "named"),
    [("Long", None, "Long", []), (None, "Short", "Short", []), ("Long", "Short", "Long", ["input.1.summary"])],
)
def test_a_summary_is_named_where_the_whole_reasoning_replaces_it(post, handle, content, summary, kept, named):
    item = {
        "type": "reasoning",
        "content": [{"type": "reasoning_text", "text": content}] if content else [],
        "summary": [{"type": "summary_text", "text": summary}] if summary else [],
    }
    assert ignored(post(RESPONSES, {"input": [*QUESTION, item, *QUESTION, item, *QUESTION]})) == named
    assert handle.generations[-1].prompts[0].messages[1].reasoning == kept


def test_parameters_beside_their_function_are_refused(post):
    response = post(CHAT, {"tools": [{"type": "function", "function": {"name": "clock"}, "parameters": SCHEMA}]})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "tools.0.parameters")


@pytest.mark.parametrize(("value", "cause"), [(0, "at least 1, or -1"), (2**31, "less than"), ("5", "integer")])
def test_a_wrong_max_tokens_is_told_what_is_wrong(post, value, cause):
    for path, field in ((CHAT, "max_tokens"), (CHAT, "max_completion_tokens"), (RESPONSES, "max_output_tokens")):
        assert cause in post(path, {field: value}).json()["error"]["message"]


def test_a_result_that_answers_no_call_is_taken(post, handle):
    event = {"type": "function_call_output", "namespace": "goals", "name": "goal", "output": "Go on."}
    assert ignored(post(RESPONSES, {"input": [*QUESTION, event]})) == []
    assert handle.generations[-1].prompts[0].messages[-1] == ConversationMessage("tool", "Go on.", name="goals__goal")


def test_tools_of_one_name_in_two_namespaces_stay_apart():
    find = {"type": "function", "name": "find"}
    tools = [
        {"type": "namespace", "name": "mcp__mail__", "description": "Letters.", "tools": [find]},
        {"type": "namespace", "name": "files", "tools": [find, {"type": "custom", "name": "edit"}]},
    ]
    earlier = {"type": "function_call", "call_id": "1", "namespace": "files", "name": "find", "arguments": "{}"}
    handle = Handle()
    handle.items[0].choices[0].parts = [
        ReplyPart(PartKind.CALL, "{}", "mcp__mail__find"),
        ReplyPart(PartKind.CALL, '{"input": "a\\n\\"b', "edit"),  # cut short, and without its namespace
    ]
    with TestClient(gateway(handle)) as http:
        first, second = http.post(RESPONSES, json={"model": "m", "input": [earlier], "tools": tools}).json()["output"]
    (chat,) = handle.generations[-1].prompts
    assert [tool.name for tool in chat.toolbox.tools] == ["mcp__mail__find", "files__find", "files__edit"]
    assert "Letters." in chat.toolbox.tools[0].description and chat.messages[0].calls == (Call("1", "files__find", {}),)
    assert (first["type"], first["namespace"], first["name"]) == ("function_call", "mcp__mail__", "find")
    assert (second["type"], second["namespace"], second["input"]) == ("custom_tool_call", "files", 'a\n"b')


@pytest.mark.parametrize(("retry_after", "headers"), [(5, {"retry-after": "5"}), (None, {"x-should-retry": "false"})])
def test_clients_are_told_whether_to_try_again(retry_after, headers):
    handle = Handle()
    handle.items = [ApiError(503, "model_unavailable", "No.", retry_after=retry_after)]
    with TestClient(gateway(handle)) as http:
        response = http.post(CHAT, json=requests("Hi", "m")[CHAT])
    assert {name: value for name, value in response.headers.items() if "retry" in name} == headers
