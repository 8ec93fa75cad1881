"""A tool, and calls of it in the XML format of Qwen3.5 and Qwen3-Coder."""

import json

import pytest

from cluster.serving.messages import (
    Chat,
    ConversationMessage,
    Tool,
    Toolbox,
)
from tests.support.folders import published
from tests.support.parsers import write_tokenizer
from tests.support.replies import prompt_of, read

QWEN35, CODER = "Qwen3.5-4B", "Qwen3-Coder"
END_OF_TURN = "<|im_end|>\n"
END_OF_VALUE = b"\n</parameter>\n"
ASK = ConversationMessage("user", "Go on.")

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
POINT = {"type": "object", "properties": {"x": INTEGER}, "required": ["x"], "additionalProperties": False}
DEFINITIONS = {"$defs": {"Point": POINT, "Name": STRING, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, INTEGER]}}}
EDIT = {
    "type": "object",
    "properties": {
        "path": STRING,
        "code": STRING,
        "line": {"anyOf": [INTEGER, NULL]},
        "force": {"type": "boolean"},
        "points": {"type": "array", "items": {"$ref": "#/$defs/Point"}},
    },
    "required": ["path", "code"],
    "$defs": {"Point": POINT},
}
ARGUMENTS = {
    "path": "12",
    "code": '\n\tif a < b:\r\n    print("</parameter> \\n é😀")\n\n',
    "line": None,
    "force": True,
    "points": [{"x": 1}],
}

both_templates = pytest.mark.parametrize("name", [QWEN35, CODER])


def write_qwen(name, folder):
    """Write a tokenizer with a published template, and with the markers that are single tokens in Qwen's own."""
    template = (published() / "templates" / f"{name}.jinja").read_text()
    write_tokenizer(
        folder, template, added=["<think>", "</think>", "<tool_call>", "</tool_call>"], pieces=[END_OF_VALUE]
    )
    return folder


def chat_with(schema=EDIT, strict=False, **choice):
    return Chat([ASK], Toolbox((Tool("edit", "Edits.", schema, strict),), **choice))


def one_parameter(schema):
    return {"type": "object", "properties": {"value": schema}, "required": ["value"]} | DEFINITIONS


def call_of(*parameters, **more):
    tags = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in [*parameters, *more.items()])
    return f"<tool_call>\n<function=edit>\n{tags}</function>\n</tool_call>"


def parse(model, chat, reply, **options):
    """Parse a reply a byte at a time, and check that it comes out as it does whole."""
    choice = read(model, chat, reply, step=1, **options)
    assert choice.parts == read(model, chat, reply, **options).parts
    return choice


def reply_by_template(model, chat, calls, **fields):
    """Return the reply that the model was trained to give: what its template adds to the prompt for this message."""
    render = model.tokenizer.pretrained.apply_chat_template
    options = {"tools": [tool.as_function() for tool in chat.toolbox.tools], "tokenize": False} | chat.variables
    asked = [{"role": "user", "content": ASK.content}]
    made = [{"function": {"name": "edit", "arguments": arguments}} for arguments in calls]
    prompt = render(asked, add_generation_prompt=True, **options)
    whole = render([*asked, {"role": "assistant", "content": "", "tool_calls": made} | fields], **options)
    assert prompt_of(model, chat) == prompt and whole.startswith(prompt)
    return whole.removeprefix(prompt).removesuffix(END_OF_TURN)


def same_json(first, second):
    """Compare values as JSON does, to which 1 is not true."""
    return json.dumps(first) == json.dumps(second)


PLAIN = call_of(path="a", code="b")
PLAIN_CALL = ("edit", {"path": "a", "code": "b"})
