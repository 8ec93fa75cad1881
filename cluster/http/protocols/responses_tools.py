"""The tools of OpenAI's Responses. A model knows only functions, so the other kinds are offered as functions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import StringConstraints
from pydantic_core import from_json

from cluster.http.protocols import fields
from cluster.http.protocols.fields import TOOL_LIST
from cluster.http.tolerance import SkippedObject, TolerantObject
from cluster.serving.messages import Json, Tool

_HOSTED_TOOLS = "web_search|file_search|code_interpreter|image_generation|mcp|tool_search|programmatic_tool_calling"


class FunctionTool(fields.Function):
    """A function that the model may call."""

    type: Literal["function"]


class AnyText(TolerantObject):
    """The format of a custom tool that takes any text."""

    type: Literal["text"]


class Grammar(TolerantObject):
    """The grammar of a custom tool's input. The model is shown it, but it is not enforced."""

    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(TolerantObject):
    """A tool that takes free text. It becomes a function with one parameter, `input`."""

    type: Literal["custom"]
    name: fields.ToolName
    description: str = ""
    format: AnyText | Grammar = AnyText(type="text")

    def tool(self) -> Tool:
        input_description = "The tool's whole input, as plain text."
        if isinstance(self.format, Grammar):
            input_description += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        properties = {"input": {"type": "string", "description": input_description}}
        parameters = {"type": "object", "properties": properties, "required": ["input"]}
        return Tool(name=self.name, description=self.description, parameters=parameters)


class Namespace(TolerantObject):
    """A named group of tools."""

    type: Literal["namespace"]
    name: fields.ToolName
    description: str = ""
    tools: Annotated[list[FunctionTool | CustomTool], TOOL_LIST]


class HostedTool(SkippedObject):
    """A tool that OpenAI's own servers would run. The model is not told of it."""

    type: Annotated[str, StringConstraints(pattern=rf"^({_HOSTED_TOOLS})(_preview)?[0-9_]{{0,11}}$")]


class HostedItem(SkippedObject):
    """The work of a hosted tool, in a conversation that began at OpenAI. It is ignored."""

    type: Annotated[str, StringConstraints(pattern=rf"^({_HOSTED_TOOLS})_(call|output|list_tools|approval_\w{{1,8}})$")]


AnyTool = FunctionTool | CustomTool | Namespace | HostedTool


@dataclass(frozen=True)
class Callee:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class FlatTools:
    """Flattens a request's tools into the functions that the model is offered, and maps their names back."""

    def __init__(self, given: Sequence[AnyTool]) -> None:
        self.tools: list[Tool] = []
        self._callees: dict[str, Callee] = {}  # by flat name
        for tool in given:
            if isinstance(tool, Namespace):
                self._add_namespace(tool)
            elif not isinstance(tool, HostedTool):
                self._add(tool)
        name_counts = Counter(callee.name for callee in self._callees.values())
        # For each tool whose own name is unambiguous, its flat name.
        self._flat_names = {
            callee.name: flat for flat, callee in self._callees.items() if name_counts[callee.name] == 1
        }

    def resolve(self, name: str) -> str:
        """Return the flat name. A client or a model may leave out the namespace if no other tool has that name."""
        return name if name in self._callees else self._flat_names.get(name, name)

    def callee(self, name: str) -> Callee:
        """Return the client's tool for a name that the model called."""
        return self._callees.get(self.resolve(name), Callee(name))

    def _add_namespace(self, namespace: Namespace) -> None:
        """Add a namespace's tools. Its description goes before that of the first."""
        introduction = ""
        if namespace.description:
            introduction = f"About all tools of {namespace.name}: {namespace.description}\n\n"
        for index, member in enumerate(namespace.tools):
            self._add(member, namespace=namespace.name, introduction=introduction if index == 0 else "")

    def _add(self, given: FunctionTool | CustomTool, namespace: str | None = None, introduction: str = "") -> None:
        name = flat_name(given.name, namespace)
        self.tools.append(replace(given.tool(), name=name, description=introduction + given.description))
        self._callees[name] = Callee(given.name, namespace, is_custom=isinstance(given, CustomTool))


def flat_name(name: str, namespace: str | None) -> str:
    """Return the name by which the model knows a tool: `namespace__name`."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_arguments(text: str) -> Json:
    """Wrap a custom tool's input as the arguments of its function."""
    return {"input": text}


def custom_input(arguments: str) -> str:
    """Unwrap a custom tool's input from arguments that may be cut short. Any but a single text stay as written."""
    try:
        values = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    if isinstance(values, dict) and len(values) == 1:
        (text,) = values.values()
        if isinstance(text, str):
            return text
    return arguments
