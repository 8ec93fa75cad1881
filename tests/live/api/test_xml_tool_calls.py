"""A tool loop in the XML format of Qwen3.5, on its published template, through each protocol's official client."""

import json
from itertools import pairwise

import pytest

from tests.support.api import QUESTION
from tests.support.folders import published
from tests.support.parsers import write_tokenizer
from tests.support.reciter import FIRST_PIECE, write_chain

MODEL = "xml-reciter"
THOUGHT, TEXT = "Which file?", "One moment."
ARGUMENTS = {"path": "12", "code": '  print("é")\n', "force": True, "lines": [1, 2]}
SCHEMA = {
    "type": "object",
    "properties": {
        "force": {"type": "boolean"},
        "path": {"type": "string"},
        "code": {"type": "string"},
        "lines": {"anyOf": [{"type": "array", "items": {"type": "integer"}}, {"type": "null"}]},
    },
    "required": ["path", "code"],
}
PIECES = [
    f"{THOUGHT}\n</thi",
    f"nk>\n\n{TEXT}\n\n<tool_",
    "call>\n<function=ed",
    "it>\n<parameter=path>\n1",
    "2\n</parameter>\n<parameter=code>\n  print(",
    '"é")\n\n</param',
    "eter>\n<parameter=force>\nTrue\n</parameter>\n<parameter=lines>\n[1,",
    " 2]\n</parameter>\n</function>\n</tool_call>",
]


@pytest.fixture(scope="module")
def reciter(ray, args, states_at_start, tmp_path_factory):
    """Serve a model that recites `PIECES` after the line break with which the template ends every prompt."""
    folder, template = tmp_path_factory.mktemp(MODEL), (published() / "templates/Qwen3.5-4B.jinja").read_text()
    tokenizer = write_tokenizer(folder, template, pieces=[piece.encode() for piece in PIECES])
    script = [1 + ord("\n"), *range(FIRST_PIECE, FIRST_PIECE + len(PIECES))]
    write_chain(folder, len(tokenizer), pairwise(script), context=4096)
    http = ray.deploy(args, "run").http
    assert http.post("/v1/models", json={"name": MODEL, "model": str(folder)}).status_code == 201
    yield MODEL
    http.delete(f"/v1/models/{MODEL}").raise_for_status()


@pytest.mark.parametrize("strict", [False, True])
def test_a_chat_completion_streams_the_call_and_its_next_prompt_holds_the_reply(sdk, client, reciter, strict):
    tools = [{"type": "function", "function": {"name": "edit", "parameters": SCHEMA, "strict": strict}}]
    with sdk.chat.completions.stream(model=reciter, messages=QUESTION, tools=tools, temperature=0) as stream:
        (choice,) = stream.get_final_completion().choices
    message, (call,) = choice.message, choice.message.tool_calls
    assert (message.reasoning_content, message.content, choice.finish_reason) == (THOUGHT, TEXT, "tool_calls")
    assert (call.function.name, json.loads(call.function.arguments)) == ("edit", ARGUMENTS)

    def prompt(messages):
        tokens = client.post("/tokenize", model=reciter, messages=messages, tools=tools)["tokens"]
        return client.post("/detokenize", model=reciter, tokens=tokens)["prompt"]

    turn = [message.model_dump(exclude_none=True), {"role": "tool", "tool_call_id": call.id, "content": "Done."}]
    assert prompt([*QUESTION, *turn]).startswith(prompt(QUESTION) + "".join(PIECES))


def test_a_response_has_the_call_and_takes_it_back(sdk, reciter):
    options = {
        "model": reciter,
        "tools": [{"type": "function", "name": "edit", "parameters": SCHEMA}],
        "temperature": 0,
    }
    with sdk.responses.stream(input=QUESTION, **options) as stream:
        response = stream.get_final_response()
    thought, _, call = response.output
    assert (thought.content[0].text, response.output_text, json.loads(call.arguments)) == (THOUGHT, TEXT, ARGUMENTS)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done."}
    again = sdk.responses.create(input=[*QUESTION, *response.output, result], **options)
    assert json.loads(again.output[-1].arguments) == ARGUMENTS
    assert again.usage.input_tokens_details.cached_tokens > response.usage.input_tokens - 17


def test_an_anthropic_message_has_the_call_and_takes_it_back(claude, reciter):
    options = {"model": reciter, "tools": [{"name": "edit", "input_schema": SCHEMA}], "max_tokens": 50}
    options |= {"thinking": {"type": "adaptive"}, "extra_body": {"temperature": 0}}
    with claude.messages.stream(messages=QUESTION, **options) as stream:
        message = stream.get_final_message()
    thought, text, call = message.content
    assert (thought.thinking, text.text, call.input, message.stop_reason) == (THOUGHT, TEXT, ARGUMENTS, "tool_use")

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Done."}
    turn = [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    assert claude.messages.create(messages=[*QUESTION, *turn], **options).content[-1].input == ARGUMENTS
