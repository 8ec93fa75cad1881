"""The fields that vLLM adds to OpenAI's protocols, and the tool schemas that no grammar can follow to the letter."""

import json
import re

import jsonschema
import pytest

from tests.support.api import CITY, GENERATING, QUESTION, requests
from tests.support.models import SMOLLM
from tests.support.reciter import RECITER

COMPLETIONS, CHAT, RESPONSES, MESSAGES = GENERATING
COUNTING = {"model": SMOLLM, "prompt": "1, 2, 3,", "temperature": 0, "max_tokens": 20}


def ask(client, path, text="What is the capital of France?", most=60, model=SMOLLM, **fields):
    """The reply's text, and its length in tokens."""
    reply = client.post(path, **requests(text, model, most)[path] | {"temperature": 0} | fields)
    if "choices" in reply:
        (choice,) = reply["choices"]
        return choice["text"] if path == COMPLETIONS else choice["message"]["content"], reply["usage"][
            "completion_tokens"
        ]
    return (reply["output"][-1] if path == RESPONSES else reply)["content"][0]["text"], reply["usage"]["output_tokens"]


def token_of(client, text):
    (token,) = client.post("/tokenize", model=SMOLLM, prompt=text)["tokens"]
    return token


@pytest.mark.parametrize("path", GENERATING)
def test_a_stop_token_ends_the_reply_and_min_tokens_puts_the_end_off(client, path):
    question = "The capital of France is" if path == COMPLETIONS else QUESTION[0]["content"]
    whole, _ = ask(client, path, question, most=12)
    cut, length = ask(client, path, question, stop_token_ids=[token_of(client, " Paris")], ignore_eos=True)
    assert whole.startswith(f"{cut} Paris") and length < 12
    longer, later = ask(
        client, path, question, most=length + 3, stop_token_ids=[token_of(client, " Paris")], min_tokens=length + 2
    )
    assert longer.startswith(cut) and " Paris" not in longer and later > length + 2


def test_min_tokens_holds_back_the_end_token_and_stop_strings(client):
    _, natural = ask(client, CHAT)
    assert natural < 20 < ask(client, CHAT, most=25, min_tokens=20)[1]
    (early,), (late,) = (client.post(COMPLETIONS, **COUNTING, stop=", ", min_tokens=n)["choices"] for n in (3, 4))
    assert (early["text"], late["text"], late["stop_reason"]) == (" 4", " 4, 5", ", ")  # a token for each character
    assert ask(client, CHAT, guided_choice=["Paris"], min_tokens=20)[0] == "Paris"
    response = client.http.post(COMPLETIONS, json=COUNTING | {"min_tokens": 21})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "min_tokens")


def test_the_stop_can_be_kept_in_the_text(client):
    for stop, reason in (({"stop": "6"}, "6"), ({"stop_token_ids": [token_of(client, "6")]}, token_of(client, "6"))):
        (choice,) = client.post(COMPLETIONS, **COUNTING | stop, include_stop_str_in_output=True)["choices"]
        assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (" 4, 5, 6", "stop", reason)


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, RESPONSES])
def test_special_tokens_are_shown_on_request(client, path):
    bias = {"logit_bias": {token_of(client, "<|im_start|>"): 100}}
    assert ask(client, path, most=2, **bias) == ("", 2)
    assert ask(client, path, most=2, **bias, skip_special_tokens=False) == ("<|im_start|>" * 2, 2)


def test_the_generation_prompt_can_be_left_out(client):
    body = {"model": SMOLLM, "messages": QUESTION, "add_generation_prompt": False}
    tokens = client.post("/tokenize", **body)["tokens"]
    assert client.post("/detokenize", model=SMOLLM, tokens=tokens)["prompt"].endswith("France?<|im_end|>\n")
    assert client.post(CHAT, **body, max_tokens=1)["usage"]["prompt_tokens"] == len(tokens)


CLOSED_CITY = CITY | {"additionalProperties": False}
CONSTRAINTS = [
    ("json", CLOSED_CITY, r'\{"city": ?"(Oslo|Paris)"\}'),
    ("json", json.dumps(CLOSED_CITY), r'\{"city": ?"(Oslo|Paris)"\}'),
    ("regex", r"^\d{3}/[a-c]{2}$", "[0-9]{3}/[a-c]{2}"),
    ("choice", ['say "no"', "Tromsø"], 'say "no"|Tromsø'),
    ("grammar", 'root ::= "SELECT " column\n\ncolumn ::= "a" | "b"', "SELECT [ab]"),
    ("grammar", 'start: "SELECT " COLUMN\nCOLUMN: /[ab]/', "SELECT [ab]"),
    ("grammar", '?start: "SELECT " column\n?column: "a" | "b"', "SELECT [ab]"),
]


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, RESPONSES])
def test_each_kind_of_constraint_holds_under_both_its_names(client, path):
    for kind, value, pattern in CONSTRAINTS:
        text, _ = ask(client, path, structured_outputs={kind: value, "disable_any_whitespace": True})
        assert re.fullmatch(pattern, text) and ask(client, path, **{f"guided_{kind}": value})[0] == text


def test_a_completion_takes_a_response_format_for_all_its_prompts(client):
    form = {"type": "json_schema", "json_schema": {"schema": CLOSED_CITY}}
    for choice in client.post(COMPLETIONS, **COUNTING | {"prompt": ["a", "b"]}, response_format=form)["choices"]:
        jsonschema.validate(json.loads(choice["text"]), CLOSED_CITY)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("guided_regex", "(?!x)a", "look-around"),
        ("guided_grammar", "root ::= (", "GBNF"),
        ("stop_token_ids", [-1], "id"),
    ],
)
def test_what_cannot_be_enforced_is_refused_under_its_own_name(client, field, value, cause):
    error = client.http.post(COMPLETIONS, json=COUNTING | {field: value}).json()["error"]
    assert error["param"] == field and cause in error["message"]


@pytest.mark.parametrize("path", GENERATING)
def test_a_reply_can_fill_the_context_without_knowing_its_size(client, path):
    most = 32_000 if path == MESSAGES else -1
    body = requests("x" * 4000, RECITER, most)[path] | {"ignore_eos": True}
    usage = client.post(path, **body)["usage"]
    assert (usage.get("total_tokens") or sum(usage.values())) == 4096


def forced_call(client, parameters, **function):
    tool = {"type": "function", "function": {"name": "lookup", "parameters": parameters} | function}
    body = requests("Look up Oslo.", most=80)[CHAT] | {"tools": [tool], "tool_choice": "required", "temperature": 0}
    return client.http.post(CHAT, json=body | {"parallel_tool_calls": False})


def arguments_in(response):
    assert response.status_code == 200, response.text
    (call,) = response.json()["choices"][0]["message"]["tool_calls"]
    return json.loads(call["function"]["arguments"])


def test_only_what_cannot_be_enforced_is_passed_over_and_only_in_a_tool_that_is_not_strict(client):
    properties = {
        "word": {"type": "string", "pattern": "^(?!x)[a-z]+$", "maxLength": 8},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "broken": {"$ref": "#/$defs/absent"},
    }
    parameters = {"type": "object", "properties": properties, "required": ["word", "code"]}
    arguments = arguments_in(forced_call(client, parameters))
    assert len(arguments["word"]) <= 8 and re.fullmatch("[0-9]{3}", arguments["code"])
    del properties["broken"]
    error = forced_call(client, parameters, strict=True).json()["error"]
    assert error["param"] == "tools" and "the tool lookup" in error["message"] and "(?!x)" in error["message"]


@pytest.mark.parametrize("parameters", [None, {}, {"type": "object"}, {"properties": None, "x-origin": "mcp"}], ids=str)
def test_a_forced_call_of_a_tool_without_parameters_has_none(client, parameters):
    assert arguments_in(forced_call(client, parameters)) == {}
