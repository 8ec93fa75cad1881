"""The tools of OpenAI's Responses. A model knows only functions, so the other kinds are offered as functions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import StringConstraints
from pydantic_core import from_json

from cluster.http.protocols import fields
from cluster.http.protocols.fields import TOOLS
from cluster.http.tolerance import Skipped, Tolerant
from cluster.serving.messages import Json, Tool

_HOSTED = "web_search|file_search|code_interpreter|image_generation|mcp|tool_search|programmatic_tool_calling"


class FunctionTool(fields.Function):
    type: Literal["function"]


class AnyText(Tolerant):
    type: Literal["text"]


class Grammar(Tolerant):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Tolerant):
    """A tool that takes free text. It becomes a function with one parameter, `input`."""

    type: Literal["custom"]
    name: fields.ToolName
    description: str = ""
    format: AnyText | Grammar = AnyText(type="text")

    def tool(self) -> Tool:
        meaning = "The tool's whole input, as plain text."
        if isinstance(self.format, Grammar):
            meaning += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        properties = {"input": {"type": "string", "description": meaning}}
        return Tool(self.name, self.description, {"type": "object", "properties": properties, "required": ["input"]})


class Namespace(Tolerant):
    type: Literal["namespace"]
    name: fields.ToolName
    description: str = ""
    tools: Annotated[list[FunctionTool | CustomTool], TOOLS]


class HostedTool(Skipped):
    """One that OpenAI's own servers would run. The model is not told of it."""

    type: Annotated[str, StringConstraints(pattern=rf"^({_HOSTED})(_preview)?[0-9_]{{0,11}}$")]


class HostedItem(Skipped):
    """What a hosted tool did earlier in a conversation that began at OpenAI."""

    type: Annotated[str, StringConstraints(pattern=rf"^({_HOSTED})_(call|output|list_tools|approval_\w{{1,8}})$")]


AnyTool = FunctionTool | CustomTool | Namespace | HostedTool


@dataclass(frozen=True)
class Callee:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class FlatTools:
    """The functions that the model is offered, and the way back from their names."""

    def __init__(self, given: Sequence[AnyTool]) -> None:
        self.tools: list[Tool] = []
        self._callees: dict[str, Callee] = {}
        for each in given:
            if isinstance(each, Namespace):
                for index, member in enumerate(each.tools):
                    introduction = f"About all tools of {each.name}: {each.description}\n\n"
                    self._add(member, each.name, introduction if each.description and index == 0 else "")
            elif not isinstance(each, HostedTool):
                self._add(each)
        uses = Counter(callee.name for callee in self._callees.values())
        self._by_own_name = {callee.name: flat for flat, callee in self._callees.items() if uses[callee.name] == 1}

    def resolve(self, name: str) -> str:
        """The flat name. A client or a model may leave the namespace out, where no other tool has that name."""
        return name if name in self._callees else self._by_own_name.get(name, name)

    def callee(self, name: str) -> Callee:
        return self._callees.get(self.resolve(name), Callee(name))

    def _add(self, given: FunctionTool | CustomTool, namespace: str | None = None, introduction: str = "") -> None:
        name = flat_name(given.name, namespace)
        self.tools.append(replace(given.tool(), name=name, description=introduction + given.description))
        self._callees[name] = Callee(given.name, namespace, is_custom=isinstance(given, CustomTool))


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_arguments(text: str) -> Json:
    return {"input": text}


def custom_input(arguments: str) -> str:
    """The text in a call of a custom tool, which may be cut short. What is not one text stays as it was written."""
    try:
        values = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    if isinstance(values, dict) and len(values) == 1 and isinstance(text := next(iter(values.values())), str):
        return text
    return arguments
