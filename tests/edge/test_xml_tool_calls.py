"""The XML tool calls of Qwen3.5 and Qwen3-Coder, on their published templates, which are the oracle of the format."""

import asyncio
import json
import random
from dataclasses import replace
from functools import cache
from itertools import permutations

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.errors import ApiError
from cluster.serving.messages import (
    Call,
    Chat,
    ConversationMessage,
    Ending,
    Generation,
    PartKind,
    Reasoning,
    Tool,
    Toolbox,
)
from cluster.serving.model import ServedModel
from tests.support.folders import published
from tests.support.parsers import write_tokenizer
from tests.support.replies import VOCABULARY, calls_in, is_json, prompt_of, read, task_for
from workers.engine.grammars import GrammarCompiler
from workers.messages import FinishReason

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


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    def folder(name):
        path = tmp_path_factory.mktemp("template")
        template = (published() / "templates" / f"{name}.jinja").read_text()
        added = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
        write_tokenizer(path, template, added=added, pieces=[END_OF_VALUE])
        return path

    return cache(folder)


@pytest.fixture(scope="module")
def model_of(folder_of):
    return cache(lambda name: ServedModel(folder_of(name), VOCABULARY, 100_000))


@pytest.fixture(scope="module")
def compiler(folder_of):
    return GrammarCompiler(folder_of(CODER))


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


@pytest.mark.parametrize(("name", "thinking"), [(QWEN35, True), (QWEN35, False), (CODER, False)])
@pytest.mark.parametrize("text", ["", "Two edits."])
def test_a_tool_loop_reads_what_the_template_writes_and_keeps_its_prefix(model_of, name, thinking, text):
    model, chat = model_of(name), replace(chat_with(), variables={"enable_thinking": thinking})
    thought = "Which file?\n\nBoth." if thinking else ""
    reply = reply_by_template(model, chat, [ARGUMENTS, {}], content=text, reasoning_content=thought)
    choice = parse(model, chat, reply)
    assert (choice.text(PartKind.REASONING), choice.text(), choice.ending) == (thought, text, Ending.CALLS)
    assert same_json(calls_in(choice), [("edit", ARGUMENTS), ("edit", {})])

    calls = tuple(Call(str(index), *call) for index, call in enumerate(calls_in(choice)))
    turn = ConversationMessage("assistant", choice.text(), choice.text(PartKind.REASONING), calls)
    results = [ConversationMessage("tool", "Done.", call_id=call.id) for call in calls]
    assert prompt_of(model, replace(chat, messages=[ASK, turn, *results])).startswith(prompt_of(model, chat) + reply)


FRAGMENTS = ["\n", " ", "<", ">", '"', "\\", "5", "None", "</parameter>.", "</function>.", "<parameter=x>", "</think>"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=8).map("".join)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
CONTAINERS = st.lists(SCALARS | TEXTS, max_size=3) | st.dictionaries(TEXTS, SCALARS | TEXTS, max_size=3)


@both_templates
@settings(max_examples=40)
@given(text=TEXTS, value=SCALARS | CONTAINERS, step=st.integers(1, 30))
def test_any_value_comes_back_from_the_template_as_it_went_in(model_of, name, text, value, step):
    model, arguments = model_of(name), {"text": text, "value": value}
    chat = chat_with({"properties": {"text": STRING, "value": {}}})
    choice = read(model, chat, reply_by_template(model, chat, [arguments]), step=step)
    assert same_json(calls_in(choice), [("edit", arguments)])


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (STRING, {text: text for text in ("", "12", "null", "None", "True", '{"a": 1}', '"quoted"', " a ", "\n")}),
        ({"$ref": "#/$defs/Name"}, {"12": "12"}),
        ({"allOf": [{"$ref": "#/$defs/Name"}, {"minLength": 1}]}, {"12": "12"}),
        (INTEGER, {"12": 12, " -3 ": -3, "None": None, "many": "many", "1,000": "1,000", "": ""}),
        ({"type": "number"}, {"1e-07": 1e-7, "2.50": 2.5, "nan": "nan", "Infinity": "Infinity"}),
        ({"type": "boolean"}, {"True": True, "false": False, "FALSE": False, "maybe": "maybe"}),
        ({"type": ["string", "null"]}, {"None": None, "null": None, "Non": "Non", "None.": "None.", "12": "12"}),
        ({"anyOf": [STRING, NULL]}, {"None": None, "[1]": "[1]", "": ""}),
        (STRING | {"nullable": True}, {"None": None, "1": "1"}),
        ({"oneOf": [STRING, INTEGER]}, {"12": 12, "007": "007", "True": "True", "[1]": "[1]"}),
        ({"anyOf": [STRING, {"type": "array"}]}, {'["a"]': ["a"], "[a]": "[a]", "12": "12"}),
        ({"anyOf": [{"$ref": "#/$defs/Point"}, NULL]}, {'{"x": 1}': {"x": 1}, "None": None}),
        ({"enum": ["1", 2, "None", None]}, {"1": "1", "2": 2, "None": "None", "null": None}),
        ({"type": "object"}, {"{'a': (True, None)}": {"a": [True, None]}, '{"a": "b\nc"}': {"a": "b\nc"}}),
        ({"type": "array"}, {text: text for text in ("[1, 2", "[{1}]", "[f()]", "['\\ud800']", "[" * 2000)}),
        ({}, {"12": 12, "1.10": "1.10", "True": True, "none": "none", '{"a":1}': {"a": 1}, '"a"': '"a"'}),
        ({"$ref": "#/$defs/Loop"}, {"12": 12}),
        ({"$ref": "#/required/0/missing"}, {"12": 12, "a": "a"}),
        ({"type": {"a": []}, "enum": 3, "anyOf": "b"}, {"12": 12, "a": "a"}),
    ],
    ids=json.dumps,
)
def test_the_schema_gives_a_value_its_type(model_of, schema, values):
    reply = "\n".join(call_of(value=text) for text in values)
    choice = parse(model_of(CODER), chat_with(one_parameter(schema)), reply)
    assert same_json(calls_in(choice), [("edit", {"value": value}) for value in values.values()])


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (EDIT, 12),
        ({"additionalProperties": STRING}, "12"),
        ({"$ref": "#/$defs/All", "$defs": {"All": {"properties": {"value": STRING}}}}, "12"),
        ({"type": "object", "anyOf": [{"properties": {"value": STRING}}, POINT]}, "12"),
    ],
)
def test_a_parameter_outside_the_listed_properties_is_kept(model_of, schema, value):
    assert calls_in(parse(model_of(CODER), chat_with(schema), call_of(value="12"))) == [("edit", {"value": value})]


PLAIN = call_of(path="a", code="b")
PLAIN_CALL = ("edit", {"path": "a", "code": "b"})


@pytest.mark.parametrize(
    "reply",
    [
        PLAIN.replace("\n", ""),
        PLAIN.removeprefix("<tool_call>\n"),
        PLAIN.removesuffix("\n</tool_call>"),
        PLAIN.replace("</function>\n", ""),
        PLAIN.replace("</parameter>\n", ""),
        PLAIN.replace("=path", "= path ").replace("</parameter>", "</parameter>\n  "),
        '<tool_call>\n{"name": "edit", "arguments": {"path": "a", "code": "b"}}\n</tool_call>',
    ],
    ids=["one line", "no opening", "no closing", "no </function>", "no </parameter>", "spaces", "Hermes"],
)
def test_the_slips_that_models_make_are_forgiven(model_of, reply):
    choice = parse(model_of(CODER), chat_with(), f"So:\n\n{reply}")
    assert (choice.text(), calls_in(choice)) == ("So:", [PLAIN_CALL])


@pytest.mark.parametrize(
    "code",
    [
        "a\n</parameter>\nb",
        "a\n</parameter>",
        "<parameter=path>",
        "a\n<parameter=path>\nb",
        "</function>\n",
        "</tool_call>",
    ],
)
def test_a_tag_within_a_value_is_text(model_of, code):
    choice = parse(model_of(CODER), chat_with(), call_of(path="a", code=code))
    assert calls_in(choice) == [("edit", {"path": "a", "code": code})]


@pytest.mark.parametrize(
    "text",
    [
        "Use <function=edit> or <function=other>\n",
        "<tool_call>\n<function=edit> is it.",
        "<tool_call>\n<function=\nno>",
    ],
)
def test_text_about_calls_is_left_alone(model_of, text):
    choice = parse(model_of(CODER), chat_with(), text)
    assert (choice.text(), choice.ending) == (text, Ending.STOP)


@pytest.mark.parametrize(
    ("reply", "thought", "calls"),
    [
        (f"Hm.\n\n{PLAIN}", "Hm.", 1),
        (f"Hm.\n{PLAIN}\n{PLAIN}\n</think>\n", "Hm.", 2),
        (f"Like\n{PLAIN}\n</think>\n\n{PLAIN}", f"Like\n{PLAIN}", 1),
        (f"Like\n{PLAIN}\nor", f"Like\n{PLAIN}\nor", 0),
        (f"I use <tool_call> tags.\n</think>\n\n{PLAIN}", "I use <tool_call> tags.", 1),
    ],
    ids=["never closed", "closed late", "a draft", "a draft, cut short", "a mention"],
)
def test_a_call_within_reasoning_counts_only_if_the_reply_ends_with_it(model_of, reply, thought, calls):
    choice = parse(model_of(QWEN35), chat_with(), reply)
    assert (choice.text(PartKind.REASONING), choice.text(), calls_in(choice)) == (thought, "", [PLAIN_CALL] * calls)


def test_a_call_that_is_cut_short_has_streamed_its_text_but_is_no_json(model_of):
    model, chat = model_of(CODER), chat_with()
    reply = reply_by_template(model, chat, [ARGUMENTS])
    for end in range(reply.index("12"), reply.index("</function>") + len("</function>")):
        (call,) = read(model, chat, reply[:end], FinishReason.LENGTH).parts
        assert call.name == "edit" and not is_json(call.text)
    (call,) = read(model, chat, reply[: reply.index(" b:")], FinishReason.LENGTH).parts
    assert call.text == '{"path": "12", "code": "\\n\\tif a <'


@both_templates
def test_a_broken_call_in_the_history_leaves_the_others_in_the_models_format(model_of, name):
    calls = (Call("1", *PLAIN_CALL), Call("2", "edit", '{"path": "cut'))
    prompt = prompt_of(
        model_of(name), replace(chat_with(), messages=[ASK, ConversationMessage("assistant", calls=calls)])
    )
    assert PLAIN + "\n" + call_of(INVALID_JSON='{"path": "cut') in prompt


def allows(model, compiler, chat, reply):
    tokens = [*model.tokenizer.encode(reply, 100_000), 0]
    return not compiler.make(replace(task_for(model, chat).request, generated=tokens)).failed


@both_templates
@pytest.mark.parametrize(
    "choice",
    [{"strict": True}, {"required": True}, {"only": frozenset({"edit"})}],
    ids=["strict", "required", "allowed"],
)
def test_a_grammar_allows_the_calls_that_the_template_writes(model_of, folder_of, name, choice):
    model, compiler, chat = model_of(name), GrammarCompiler(folder_of(name)), chat_with(**choice)
    calls = [ARGUMENTS, {"code": "</parameter></function>\n<parameter=path>\n", "path": ""}]
    text = "" if chat.toolbox.required else "Two edits."
    reply = reply_by_template(model, chat, calls, content=text, reasoning_content="Hm.")
    assert allows(model, compiler, chat, reply)
    assert same_json(calls_in(parse(model, chat, reply)), [("edit", arguments) for arguments in calls])
    assert not allows(model, compiler, chat_with(**choice, parallel=False), reply)


def test_a_strict_call_has_its_parameters_once_each_in_any_order(model_of, compiler):
    def is_allowed(reply):
        return allows(model_of(CODER), compiler, chat_with(strict=True), reply)

    parameters = [("path", "a"), ("code", "b"), ("force", "true")]
    assert all(is_allowed(call_of(*order)) for order in permutations(parameters))
    assert not is_allowed(call_of(*parameters[1:]))
    for wrong in [("path", "a"), ("other", "1"), ("line", "one"), ("points", '[{"y": 1}]')]:
        assert not is_allowed(call_of(*parameters, wrong))
    unopened = "So:\n" + PLAIN.removeprefix("<tool_call>\n")
    assert is_allowed(unopened) and not is_allowed(unopened.replace("path", "other"))


def test_a_listed_parameter_cannot_pass_for_one_of_the_others(model_of, compiler):
    chat = chat_with(POINT | {"additionalProperties": True}, strict=True)
    assert allows(model_of(CODER), compiler, chat, call_of(y="a", x="1", z="b"))
    assert not allows(model_of(CODER), compiler, chat, call_of(("x", "1"), ("x", "a")))


def test_a_string_with_a_generous_bound_can_be_closed(model_of, compiler):
    model, chat = model_of(CODER), chat_with(one_parameter(STRING | {"maxLength": 10_000}), strict=True)
    matcher = compiler.make(task_for(model, chat).request)
    for token in [*model.tokenizer.encode(call_of(value="a\n</parameters>\r\nb"), 1000), 0]:
        assert not matcher.forbidden(VOCABULARY)[token]
        matcher.advance(token)


def test_a_grammar_lets_no_call_slip_through_the_reasoning(model_of):
    model, chat = model_of(QWEN35), chat_with(strict=True)
    spelled = [1 + byte for byte in call_of(other="1").encode()]
    assert not calls_in(parse(model, chat, [*spelled, model.tokenizer.added["</think>"]]))


def sample_call(model, compiler, chat, seed):
    """Sample a reply that the grammar allows, with a liking for whatever could end a value or be misread."""
    request, generator = task_for(model, chat).request, random.Random(seed)
    matcher, tokens = compiler.make(request), []
    weights = np.ones(VOCABULARY)
    weights[[1 + byte for byte in b'\n</>fx"]}15Na']] = 30
    weights[257] = 200  # END_OF_VALUE
    while not tokens or tokens[-1] not in request.stop_tokens:
        allowed = np.flatnonzero(~matcher.forbidden(VOCABULARY))
        assert not matcher.failed and len(tokens) < 5000
        tokens += generator.choices(allowed.tolist(), weights[allowed])
        matcher.advance(tokens[-1])
    return tokens


IN_TAGS = [
    STRING,
    STRING | {"minLength": 2, "maxLength": 3},
    STRING | {"pattern": r"^\d{2}/[^a]$"},
    STRING | {"pattern": "ab", "maxLength": 5},
    {"enum": ["1", "None", 'é"\n\x7f', None]},
    {"anyOf": [{"const": "12"}, {"$ref": "#/$defs/Name"}, NULL], "default": None},
    {"type": ["integer", "null"], "minimum": 5, "maximum": 20},
    {"type": "boolean"},
    {"const": False},
    {"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "array", "items": STRING, "maxItems": 2}]},
    {"description": "Anything."},
]
IN_JSON = [
    STRING | {"format": "date"},
    STRING | {"maxLength": 100_000},
    STRING | {"pattern": "^a$|^b$"},
    {"anyOf": [STRING | {"maxLength": 1}, INTEGER | {"minimum": 10}]},
    {"allOf": [STRING, {"maxLength": 1}]},
]
WHOLE_SCHEMAS = [
    *((one_parameter(schema), True) for schema in IN_TAGS),
    *((one_parameter(schema), False) for schema in IN_JSON),
    ({"properties": {"x": NULL}, "additionalProperties": {"type": "boolean"}}, True),
    ({"anyOf": [POINT, {"properties": {"y": NULL}, "additionalProperties": False}]}, False),
    ({"properties": {"a": NULL, "b": {"$ref": "#/properties/a"}}}, False),
    ({"properties": {"a>b": NULL}}, False),
    ({"properties": {f"p{index}": NULL for index in range(64)}, "required": ["p63"]}, True),
    ({"properties": {f"p{index}": NULL for index in range(65)}}, False),
]


@pytest.mark.parametrize(("schema", "in_tags"), WHOLE_SCHEMAS, ids=lambda value: json.dumps(value)[:110])
def test_whatever_a_strict_grammar_allows_is_read_as_valid_arguments(model_of, compiler, schema, in_tags):
    model, chat = model_of(CODER), chat_with(schema, strict=True, required=True, parallel=False)
    for seed in range(6):
        tokens = sample_call(model, compiler, chat, seed)
        ((_, arguments),) = calls_in(read(model, chat, tokens))
        jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())
        assert model.detokenize(tokens).startswith("<tool_call>\n<function=edit>\n" + ("<" if in_tags else "{"))


@pytest.mark.parametrize(
    "awkward",
    [
        STRING | {"pattern": "(?=a)a"},
        STRING | {"minLength": 3, "maxLength": 2},
        {"type": "array", "uniqueItems": True},
        {"$ref": "#/$defs/Missing"},
    ],
    ids=json.dumps,
)
def test_what_cannot_be_enforced_is_refused_if_strict_and_else_skipped(model_of, compiler, awkward):
    model, schema = model_of(CODER), {"properties": {"value": awkward, "line": INTEGER}, "required": ["value", "line"]}
    with pytest.raises(ApiError, match="The schema of the tool edit cannot be enforced"):
        asyncio.run(model.tasks(Generation([chat_with(schema, strict=True)])))
    (task,) = asyncio.run(model.tasks(Generation([chat_with(schema, required=True)])))
    for line, fails in (("1", False), ("one", True)):
        tokens = [*model.tokenizer.encode(call_of(value="[1, 1]", line=line), 1000), 0]
        assert compiler.make(replace(task.request, generated=tokens)).failed is fails


def test_only_qwen_3_5_can_be_asked_to_reason(model_of):
    asked = replace(chat_with(), reasoning=Reasoning("high", required=True))
    declined = replace(asked, reasoning=Reasoning("none", required=True))
    assert parse(model_of(QWEN35), asked, "Hm.").text(PartKind.REASONING) == "Hm."
    assert parse(model_of(QWEN35), declined, "Hm.").text() == "Hm."
    with pytest.raises(ApiError, match="does not reason"):
        task_for(model_of(CODER), asked)
