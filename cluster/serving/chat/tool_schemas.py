"""Getting all of a tool's parameters into the prompt.

Some templates translate a JSON schema into a notation of their own. They drop what they have no words for, such as an
enum of numbers or a `$ref`, or fail on it. The tool's description then carries the schema. That costs tokens, so a
dropped bound or annotation, such as `minimum` or `title`, is only reported to the client.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

from cluster.serving import limits
from cluster.serving.chat.renderer import GREETING, Refused, Renderer
from cluster.serving.messages import Chat, Json, Tool, Toolbox

_ESCAPE = re.compile(r"\\+(u00..|[a-z])?")
_PLAIN_TYPES = ("string", "number", "integer", "boolean", "array", "object")
_DETAILS = {"title", "default", "examples", "format", "pattern", "minLength", "maxLength", "multipleOf"}
_DETAILS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems", "uniqueItems"}
_DETAILS |= {"additionalProperties", "minProperties", "maxProperties"}


class Shown(Enum):
    WHOLE = auto()
    IN_PART = auto()
    REFUSED = auto()


class Outcome(NamedTuple):
    shown: Shown
    dropped: frozenset[str] = frozenset()  # keywords that will be nowhere in the prompt


class ToolSchemas:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._outcome = lru_cache(limits.TOOLS)(self._try)  # agents send the same tools with every request

    def fit(self, tools: Sequence[Tool]) -> tuple[tuple[Tool, ...], list[str]]:
        """The tools in a form that the template can show, and the paths of the keywords that it will still drop."""
        fitted, dropped = [], set[str]()
        for tool in tools:
            schema = json.dumps(tool.parameters, ensure_ascii=False)
            outcome = self._outcome(schema)
            dropped |= outcome.dropped
            if outcome.shown is not Shown.WHOLE:
                tool = replace(
                    tool,
                    description=f"{tool.description} The JSON schema of its parameters is {schema}".lstrip(),
                    parameters=_plain(tool.parameters) if outcome.shown is Shown.REFUSED else tool.parameters,
                )
            fitted.append(tool)
        return tuple(fitted), [f"tools.parameters.{keyword}" for keyword in sorted(dropped)]

    def _try(self, schema: str) -> Outcome:
        parameters = json.loads(schema)
        try:
            added = _words(self._prompt(parameters)) - _words(self._prompt(_plain({})))
        except Refused:
            return Outcome(Shown.REFUSED)
        wanted = _words(json.dumps(list(_texts(parameters)), ensure_ascii=False))
        if not wanted.keys() <= added.keys():
            return Outcome(Shown.IN_PART)
        details = {keyword for keyword, _ in _keywords(parameters) if keyword in _DETAILS}
        return Outcome(Shown.WHOLE, dropped=frozenset(details - added.keys()))

    def _prompt(self, parameters: Json) -> str:
        return self._renderer.present(Chat([GREETING], Toolbox((Tool("tool", "", parameters),))))


def _words(text: str) -> Counter[str]:
    """The same for a text and for its form inside a JSON string."""
    return Counter(re.findall(r"\w+", _ESCAPE.sub(" ", text)))


def _keywords(schema: Any) -> Iterator[tuple[str, Any]]:
    """Each keyword with its value, at any depth."""
    if isinstance(schema, list):
        for member in schema:
            yield from _keywords(member)
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        yield keyword, value
        if keyword == "properties" and isinstance(value, dict):
            yield from _keywords(list(value.values()))
        elif keyword not in ("description", "enum", "const", "default", "examples"):
            yield from _keywords(value)


def _texts(schema: Json) -> Iterator[Any]:
    """What a model must read to fill in the parameters: their names, their descriptions and the values allowed."""
    for keyword, value in _keywords(schema):
        if keyword == "properties" and isinstance(value, dict):
            yield from value
        elif keyword in ("description", "enum", "const"):
            values = value if isinstance(value, list) else [value]
            yield from (each for each in values if type(each) in (str, int, float))


def _plain(schema: Json) -> Json:
    """Only what every template takes: each parameter's name, one type, description and default."""
    properties, required = schema.get("properties"), schema.get("required")
    listed = {}
    for name, given in properties.items() if isinstance(properties, dict) else ():
        given = given if isinstance(given, dict) else {}
        types = given["type"] if isinstance(given.get("type"), list) else [given.get("type")]
        listed[name] = {key: given[key] for key in ("default",) if key in given} | {
            "type": next((each for each in types if each in _PLAIN_TYPES), "string"),
            "description": str(given.get("description") or ""),
        }
    required = [name for name in listed if isinstance(required, list) and name in required]
    return {"type": "object", "properties": listed, "required": required}
