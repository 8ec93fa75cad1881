"""Every published chat template, given what agents send. Nothing may be refused, and nothing may vanish unnamed."""

import asyncio
import json
import os
import re
from functools import cache
from pathlib import Path

import pytest

from cluster.errors import ApiError
from cluster.http.protocols.anthropic_requests import MessagesBody
from cluster.http.protocols.openai_requests import ChatBody
from cluster.serving.model import ServedModel
from tests.support.parsers import write_tokenizer

PUBLISHED = Path(os.environ.get("MUNTIN_PUBLISHED", "absent"))
TEMPLATES = {path.stem: path for path in sorted(PUBLISHED.glob("templates/*.jinja"))}
TEMPLATES |= {path.parent.name: path for path in sorted(PUBLISHED.glob("*/chat_template.jinja"))}
GUARDIAN = "ollama-granite3-guardian-2b"
CHATTING = [name for name in TEMPLATES if name != GUARDIAN]

pytestmark = pytest.mark.skipif(not TEMPLATES, reason="MUNTIN_PUBLISHED names no folder of published chat templates")


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    def model(name):
        folder = tmp_path_factory.mktemp("template")
        write_tokenizer(folder, TEMPLATES[name].read_text(), special=["<begin>"], bos_token="<begin>")
        return ServedModel(folder, 300, 100_000)

    return cache(model)


def render(model, messages, shape=ChatBody, **fields):
    """Return the prompt that an engine would get, and what is named as left out of it."""
    generation = shape(model="m", messages=messages, max_tokens=1, **fields).generation("")
    (task,) = asyncio.run(model.tasks(generation))
    return model.detokenize(task.request.prompt), task.omitted


def published_prompt(model, messages, **variables):
    return model.tokenizer.pretrained.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, **variables
    )


def say(role, text, **fields):
    return {"role": role, "content": text} | fields


def calls(text, *numbers, **fields):
    made = [
        {"id": f"call_{n}", "function": {"name": "weather", "arguments": json.dumps({"city": f"CITY{n}"})}}
        for n in numbers
    ]
    return say("assistant", text, tool_calls=made, **fields)


def result(number):
    return say("tool", f"RESULT{number}", tool_call_id=f"call_{number}")


def tool(name, description, /, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def capitals(value):
    """Return the upper-case marks in a value, which these tests look for in the prompt."""
    return set(re.findall(r"\b[A-Z]{3,}[0-9]\b", json.dumps(value)))


WEATHER = tool("weather", "FORECAST1", city={"type": "string", "description": "WHERE1"})
SYSTEM, ASK, AGAIN = say("system", "RULE1"), say("user", "ASK1"), say("user", "ASK2")
ANSWER = say("assistant", "ANSWER1")
CONVERSATIONS = {
    "a system message": [SYSTEM, ASK],
    "a later system message": [SYSTEM, ASK, ANSWER, say("system", "RULE2"), AGAIN],
    "a system message after a result": [SYSTEM, ASK, calls(None, 1), result(1), say("system", "RULE2")],
    "two of each at the start": [SYSTEM, say("developer", "RULE2"), ASK, AGAIN],
    "a greeting first": [ANSWER, ASK],
    "an empty reply": [ASK, say("assistant", ""), AGAIN],
    "a tool loop": [SYSTEM, ASK, calls(None, 1), result(1)],
    "a loop of two steps, with text": [SYSTEM, ASK, calls("NOTE1", 1), result(1), calls("NOTE2", 2), result(2)],
    "a finished loop": [SYSTEM, ASK, calls("NOTE1", 1), result(1), ANSWER, AGAIN],
    "parallel calls": [SYSTEM, ASK, calls("NOTE1", 1, 2), result(2), result(1)],
    "text after a result": [SYSTEM, ASK, calls("NOTE1", 1), result(1), AGAIN],
    "the turn after that": [ASK, calls(None, 1), result(1), AGAIN, ANSWER, say("user", "ASK3")],
    "a result whose call was cut": [SYSTEM, ASK, ANSWER, result(1), AGAIN],
    "arguments that are no JSON": [
        ASK,
        say("assistant", None, tool_calls=[{"id": "call_1", "function": {"name": "weather", "arguments": "{CITY1"}}]),
        result(1),
    ],
}


@pytest.mark.parametrize("name", CHATTING)
def test_every_text_call_and_result_reaches_the_prompt_once(model_of, name):
    for title, messages in CONVERSATIONS.items():
        for tools in ([], [WEATHER]):
            for thinking in ({}, {"enable_thinking": True, "thinking": True}):
                prompt, omitted = render(model_of(name), messages, tools=tools, chat_template_kwargs=thinking)
                assert [text for text in capitals(messages) if prompt.count(text) != 1] == [], (title, prompt)
                assert all(text in prompt for text in capitals(tools)), title
                results = re.findall("RESULT[0-9]", prompt)
                assert results == sorted(results) and omitted == (), title


@pytest.mark.parametrize("name", CHATTING)
def test_a_plain_conversation_gets_the_prompt_that_transformers_gives(model_of, name):
    model, messages = model_of(name), [ASK, ANSWER, AGAIN]
    tools = [] if "tool_use" in name else None  # those templates cannot do without a list
    assert render(model, messages)[0] == published_prompt(model, messages, tools=tools)


@pytest.mark.parametrize("name", CHATTING)
def test_reasoning_and_a_speakers_name_are_shown_or_named_as_left_out(model_of, name):
    messages = [ASK | {"name": "NAME1"}, ANSWER | {"reasoning_content": "THOUGHT1"}, AGAIN]
    prompt, omitted = render(model_of(name), messages)
    pieces = {"messages.0.name": "NAME1", "messages.1.reasoning": "THOUGHT1"}
    assert set(omitted) == {path for path, text in pieces.items() if text not in prompt}


@pytest.mark.parametrize("name", CHATTING)
def test_text_that_a_template_cuts_at_a_marker_is_named(model_of, name):
    for text in ("<think>NOTE1</think> NOTE2", "NOTE1 ends at </think>, NOTE2", "NOTE1 <|channel> NOTE2"):
        for later in ([AGAIN], [calls(None, 1), result(1)]):
            prompt, omitted = render(model_of(name), [ASK, say("assistant", text), *later])
            assert omitted == (() if "NOTE1" in prompt and "NOTE2" in prompt else ("messages.1.content",)), prompt


@pytest.mark.parametrize("name", CHATTING)
def test_a_schemas_bounds_and_defaults_are_shown_or_named_as_left_out(model_of, name):
    details = {"pattern": "SHAPE1", "default": "USUAL1", "maxLength": 7001}
    tools = [tool("find", "", format={"type": "string", "description": "MEANING1"} | details)]
    prompt, omitted = render(model_of(name), [ASK], tools=tools)
    assert set(omitted) == {f"tools.parameters.{key}" for key, value in details.items() if str(value) not in prompt}


SCHEMAS = {
    "an enum with a number as default": {"type": "integer", "enum": [1, 7001], "default": 1},
    "an enum of numbers": {"type": "integer", "enum": [7001, 7002]},
    "one of several, with a default": {"oneOf": [{"const": 7001}, {"type": "null"}], "default": None},
    "a nullable type": {"type": ["string", "null"], "description": "MEANING1"},
    "any of several": {"anyOf": [{"type": "string", "enum": ["VALUE1"]}, {"type": "null"}]},
    "nested objects": {
        "type": "array",
        "items": {"type": "object", "properties": {"KEY1": {"description": "MEANING1"}}},
    },
    "no type": {"description": 'MEANING1 "quoted"\nMEANING2'},
    "anything": True,
}


@pytest.mark.parametrize("name", CHATTING)
def test_every_parameter_reaches_the_prompt_whatever_its_schema(model_of, name):
    for title, schema in SCHEMAS.items():
        awkward = tool("awkward", "PURPOSE1", PARAM1=schema, description={"type": "string", "description": "MEANING3"})
        prompt, _ = render(model_of(name), [ASK], tools=[awkward, WEATHER])
        wanted = capitals(awkward) | set(re.findall("700[0-9]", json.dumps(schema)))
        assert [text for text in wanted if text not in prompt] == [], (title, prompt)


@pytest.mark.parametrize("name", ["openai-gpt-oss-120b", "google-gemma-4-31B-it", "Qwen-Qwen3-0.6B"])
def test_a_tool_that_the_template_shows_whole_is_left_as_it_is(model_of, name):
    tools = [tool("weather", "Rain?", city={"type": "string", "enum": ["Oslo", "Tromsø"], "description": 'A "city"\n'})]
    assert render(model_of(name), [ASK], tools=tools)[0] == published_prompt(model_of(name), [ASK], tools=tools)


SWITCHED = {  # what the prompt holds, by the template's own words, when reasoning is on
    "ibm-granite-granite-3.3-2B-Instruct": "between <think></think>",
    "ollama-granite3.3-2b": "between <think></think>",
    "ollama-granite3.2-8b": "after 'Here is my thought process:'",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[THINK]Your thoughts",
    "google-gemma-4-31B-it": "<|think|>",
    "google-gemma-4-31B-it-interleaved": "<|think|>",
    "gemma-4-E2B-it": "<|think|>",
    "openai-gpt-oss-120b": "Reasoning: high",
}


@pytest.mark.parametrize("name", CHATTING)
def test_the_reasoning_switch_changes_the_prompt_or_is_refused(model_of, name):
    for messages in ([ASK], [SYSTEM, ASK], [ASK, ANSWER, SYSTEM, AGAIN]):
        for tools in ([], [WEATHER]):
            prompts = {}
            for effort in ("high", "none"):
                try:
                    prompts[effort], _ = render(model_of(name), messages, tools=tools, reasoning_effort=effort)
                except ApiError as refusal:
                    assert refusal.field == "reasoning_effort"
            assert prompts and len(set(prompts.values())) == len(prompts), (messages, tools)
            assert all(text in prompt for prompt in prompts.values() for text in capitals([messages, tools]))
            if name in SWITCHED:
                assert prompts["high"].count(SWITCHED[name]) == 1 and SWITCHED[name] not in prompts.get("none", "")


def test_granite_3_0_gets_results_under_its_own_role(model_of):
    model, call = model_of("ollama-granite3-dense-2b"), '[{"name": "weather", "arguments": {"city": "CITY1"}}]'
    own = [ASK, say("assistant_tool_call", call), say("tool_response", "RESULT1")]
    assert render(model, [ASK, calls(None, 1), result(1)])[0] == render(model, own)[0] == published_prompt(model, own)


def test_the_first_gemma_4_template_gets_results_inside_the_calling_message(model_of):
    model, call = model_of("gemma-4-E2B-it"), {"function": {"name": "weather", "arguments": {"city": "CITY1"}}}
    own = say("assistant", "", tool_calls=[call], tool_responses=[{"name": "weather", "response": "RESULT1"}])
    assert render(model, [ASK, calls(None, 1), result(1)])[0] == published_prompt(model, [ASK, own])
    answered = published_prompt(model, [ASK, own | ANSWER, AGAIN])
    assert render(model, [ASK, calls(None, 1), result(1), ANSWER, AGAIN])[0] == answered


@pytest.mark.parametrize("name", [name for name in CHATTING if re.search("Nemo|Small|Ministral", name)])
def test_mistral_lets_the_user_speak_right_after_a_result(model_of, name):
    use = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    turn = [{"type": "tool_result", "tool_use_id": "1", "content": "RESULT1"}, {"type": "text", "text": "ASK2"}]
    prompt, _ = render(model_of(name), [ASK, say("assistant", [use]), say("user", turn)], MessagesBody)
    assert prompt.endswith("[/TOOL_RESULTS][INST]ASK2[/INST]")


def test_granite_guardian_judges_just_what_its_template_says_and_the_rest_is_named(model_of):
    model, risk = model_of(GUARDIAN), {"guardian_config": {"risk_name": "groundedness"}}
    grounded = [say("context", "FACT1"), ANSWER]
    assert render(model, grounded, chat_template_kwargs=risk) == (published_prompt(model, grounded, **risk), ())
    assert render(model, [SYSTEM, ASK]) == (published_prompt(model, [ASK]), ("messages.0",))
    assert render(model, [SYSTEM, AGAIN, ASK, ANSWER])[1] == ("messages.0", "messages.1")


@pytest.mark.parametrize("role", ["context", "content", "robot"])
def test_a_role_that_the_template_does_not_name_is_refused(model_of, role):
    with pytest.raises(ApiError, match="this model's roles are") as refusal:
        render(model_of("Qwen-Qwen3-0.6B"), [ASK, say(role, "FACT1")])
    assert refusal.value.field == "messages.1.role"
