"""DeepSeek-V4, which writes calls in DSML. A forced call has JSON in place of its parameters."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from pydantic_core import from_json

from cluster.serving.messages import Call, ConversationMessage, Kind, Tool
from cluster.serving.parsers.base import Expected, ReplyParser, stream_arguments
from cluster.serving.parsers.history import as_json, with_instructions
from cluster.serving.parsers.lark import Lark
from cluster.serving.parsers.scanner import Reading, Scanner

# ruff: noqa: RUF001 (the bars are full-width)
DSML, USER = "｜DSML｜", "<｜User｜>"
_CALLS, _END_CALLS = f"<{DSML}tool_calls>", f"</{DSML}tool_calls>"
_INVOKE, _END_INVOKE = f'<{DSML}invoke name="', f"</{DSML}invoke>"
_PARAMETER, _END_PARAMETER = f'<{DSML}parameter name="', f"</{DSML}parameter>"

_TEMPLATE = """<｜begin▁of▁sentence｜>
{%- set asked = namespace(last=-1) %}
{%- for message in messages if message.role == "system" %}
    {{- ("" if loop.first else "\\n\\n") + message.content }}
{%- endfor %}
{%- set turns = messages | rejectattr("role", "equalto", "system") | list %}
{%- for message in turns %}
    {%- if message.role == "user" %}{% set asked.last = loop.index %}{% endif %}
{%- endfor %}
{%- for message in turns %}
    {%- if message.role == "assistant" %}
        {%- set kept = thinking and (tools or loop.index > asked.last) %}
        {{- "<｜Assistant｜>" + ("<think>" + (message.reasoning_content or "") if kept else "") + "</think>" }}
        {{- message.content + "<｜end▁of▁sentence｜>" }}
    {%- else %}
        {{- "<｜User｜>" if loop.first or loop.previtem.role == "assistant" else "\\n\\n" }}
        {{- "<tool_result>" + message.content + "</tool_result>" if message.role == "tool" else message.content }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<｜Assistant｜>" + ("<think>" if thinking else "</think>") }}{% endif %}"""


class DeepSeek(ReplyParser):
    opening = _CALLS
    markers = (DSML,)
    punctuation = "\n", "\n", f"\n{_END_CALLS}"

    def __init__(self, has_template: bool) -> None:
        super().__init__(("<think>", "</think>"))
        self.template = None if has_template else _TEMPLATE

    def present(
        self, messages: list[ConversationMessage], tools: Sequence[Tool]
    ) -> tuple[list[ConversationMessage], Sequence[Tool]]:
        if not self.template:
            return messages, tools
        shown = [
            replace(m, content=f"{m.content}\n\n{_written(m.calls)}", calls=()) if m.calls else m for m in messages
        ]
        return with_instructions(shown, _instructions(tools)) if tools else shown, tools

    def call_rule(self, lark: Lark, name: str, arguments: str) -> str:
        head, tail = f'{_INVOKE}{name}">\n', f"\n{_END_INVOKE}"
        return f"{lark.literal(head)} {arguments} {lark.literal(tail)}"

    def read_calls(self, scanner: Scanner, expected: Expected, opening: str) -> Reading[bool]:
        called = False
        while (expected.parallel or not called) and (yield from scanner.accept(_INVOKE)):
            name, marker = yield from scanner.gather('">')
            if not (name and marker):
                scanner.emit(Kind.TEXT, _INVOKE + name + marker)
                break
            called = True
            if (yield from scanner.peek("{")):
                yield from stream_arguments(scanner, name)
            else:
                yield from _read_parameters(scanner, name)
            yield from scanner.accept(_END_INVOKE)
        if called:
            yield from scanner.accept(_END_CALLS)
        else:
            scanner.emit(Kind.TEXT, opening)
        return called


def _read_parameters(scanner: Scanner, name: str) -> Reading[None]:
    scanner.emit(Kind.CALL, "{", name)
    comma = ""
    while (yield from scanner.accept(_PARAMETER)):
        key, marker = yield from scanner.gather('" string="true">', '" string="false">', '">')
        text, closed = yield from scanner.gather(_END_PARAMETER)
        value = as_json(text)
        if "true" not in marker:
            with suppress(ValueError):
                value = as_json(from_json(text))
        scanner.emit(Kind.CALL, f"{comma}{as_json(key)}: {value}")
        if not closed:  # cut short, and the arguments must not pass for whole
            return
        comma = ", "
    scanner.emit(Kind.CALL, "}" if (yield from scanner.peek(_END_INVOKE)) else "")


def _written(calls: Sequence[Call]) -> str:
    lines = [_CALLS]
    for call in calls:
        lines.append(f'{_INVOKE}{call.name}">')
        if isinstance(call.arguments, str):
            lines.append(call.arguments)
        else:
            for key, value in call.arguments.items():
                plain, text = ("true", value) if isinstance(value, str) else ("false", as_json(value))
                lines.append(f'{_PARAMETER}{key}" string="{plain}">{text}{_END_PARAMETER}')
        lines.append(_END_INVOKE)
    return "\n".join([*lines, _END_CALLS])


def _instructions(tools: Sequence[Tool]) -> str:
    example = _written([Call("", "$TOOL_NAME", {"$TEXT_PARAMETER": "as it is", "$OTHER_PARAMETER": ["in", "JSON"]})])
    schemas = (as_json({"name": t.name, "description": t.description, "parameters": t.parameters}) for t in tools)
    return (
        f"## Tools\n\nTo call tools, finish any reasoning and then write a block like this one:\n\n{example}\n\n"
        "### Available Tool Schemas\n\n" + "\n".join(schemas) + "\n\nUse only these names and parameters.\n"
    )
