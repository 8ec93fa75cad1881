"""SmolLM2-1.7B, the smallest test model that calls tools unasked, through `muntin serve`."""

import json

import openai
import pytest

from tests.support.launcher import launched, wait_until_ready
from tests.support.models import download
from tests.support.ray_cluster import free_port

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "The city"}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get_weather", "description": "Get a city's weather", "parameters": CITY},
    },
    {"type": "function", "function": {"name": "get_time", "description": "Get the current time"}},
]
QUESTION = {"role": "user", "content": "What is the weather in Paris and in Oslo?"}
ASKING = {"model": MODEL, "tools": TOOLS, "temperature": 0, "max_tokens": 80}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    download(MODEL)
    port = free_port()
    with launched(tmp_path_factory.mktemp("trained"), {"models": [{"model": MODEL}]}, port) as (process, log):
        wait_until_ready(process, log)
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as sdk:
            yield sdk.chat.completions


def calls_in(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def test_two_look_ups_become_two_calls_and_their_results_a_plain_answer(chat):
    message = chat.create(messages=[QUESTION], **ASKING).choices[0].message
    assert calls_in(message) == [("get_weather", {"city": "Paris"}), ("get_weather", {"city": "Oslo"})]
    with chat.stream(messages=[QUESTION], **ASKING) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert calls_in(streamed) == calls_in(message) and not message.content and not streamed.content

    results = [
        {"role": "tool", "tool_call_id": call.id, "content": weather}
        for call, weather in zip(message.tool_calls, ("Sunny, 21 C", "Sleet, 2 C"), strict=True)
    ]
    answer = chat.create(messages=[QUESTION, message, *results], **ASKING).choices[0].message
    assert not answer.tool_calls and "<" not in answer.content
    assert "sunny" in answer.content.lower() and "sleet" in answer.content.lower()


def test_a_forced_call_of_a_tool_without_parameters_has_no_arguments(chat):
    choice = {"type": "function", "function": {"name": "get_time"}}
    assert calls_in(chat.create(messages=[QUESTION], tool_choice=choice, **ASKING).choices[0].message) == [
        ("get_time", {})
    ]
