"""Gets all of a tool's parameters into the prompt.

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
from cluster.serving.chat.renderer import GREETING, TemplateRefused, TemplateRenderer
from cluster.serving.messages import Chat, Json, Tool, Toolbox

_ESCAPE = re.compile(r"\\+(u00..|[a-z])?")
_PLAIN_TYPES = ("string", "number", "integer", "boolean", "array", "object")
_DETAILS = {"title", "default", "examples", "format", "pattern", "minLength", "maxLength", "multipleOf"}
_DETAILS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems", "uniqueItems"}
_DETAILS |= {"additionalProperties", "minProperties", "maxProperties"}


class SchemaCoverage(Enum):
    """How much of a schema's names, descriptions and allowed values the template shows."""

    WHOLE = auto()
    IN_PART = auto()
    REFUSED = auto()


class SchemaOutcome(NamedTuple):
    """What the template does with one schema."""

    coverage: SchemaCoverage
    dropped: frozenset[str] = frozenset()  # keywords that will be nowhere in the prompt


class ToolSchemaFitter:
    """Adapts each tool to what one chat template can show of its schema."""

    def __init__(self, renderer: TemplateRenderer) -> None:
        self._renderer = renderer
        self._outcome = lru_cache(limits.TOOLS)(self._probe)  # agents send the same tools with every request

    def fit(self, tools: Sequence[Tool]) -> tuple[tuple[Tool, ...], list[str]]:
        """Return the tools in a form that the template can show, and the paths of the keywords that it still drops."""
        fitted = []
        dropped: set[str] = set()
        for tool in tools:
            schema = json.dumps(tool.parameters, ensure_ascii=False)
            outcome = self._outcome(schema)
            dropped |= outcome.dropped
            if outcome.coverage is not SchemaCoverage.WHOLE:
                tool = replace(
                    tool,
                    description=f"{tool.description} The JSON schema of its parameters is {schema}".lstrip(),
                    parameters=_plain_schema(tool.parameters)
                    if outcome.coverage is SchemaCoverage.REFUSED
                    else tool.parameters,
                )
            fitted.append(tool)
        return tuple(fitted), [f"tools.parameters.{keyword}" for keyword in sorted(dropped)]

    def _probe(self, schema: str) -> SchemaOutcome:
        """Render a tool with this schema and one with no parameters, and see which words the schema adds."""
        parameters = json.loads(schema)
        try:
            added = _words(self._prompt(parameters)) - _words(self._prompt(_plain_schema({})))
        except TemplateRefused:
            return SchemaOutcome(SchemaCoverage.REFUSED)
        wanted = _words(json.dumps(list(_texts(parameters)), ensure_ascii=False))
        if not wanted.keys() <= added.keys():
            return SchemaOutcome(SchemaCoverage.IN_PART)
        details = {keyword for keyword, _ in _keywords(parameters) if keyword in _DETAILS}
        return SchemaOutcome(SchemaCoverage.WHOLE, dropped=frozenset(details - added.keys()))

    def _prompt(self, parameters: Json) -> str:
        tool = Tool(name="tool", description="", parameters=parameters)
        return self._renderer.adapt_and_render(Chat([GREETING], Toolbox(tools=(tool,))))


def _words(text: str) -> Counter[str]:
    """Count a text's words. Escapes are ignored, so the count is the same for its form inside a JSON string."""
    return Counter(re.findall(r"\w+", _ESCAPE.sub(" ", text)))


def _keywords(schema: Any) -> Iterator[tuple[str, Any]]:
    """Yield each keyword of a schema with its value, at any depth."""
    if isinstance(schema, list):
        for member in schema:
            yield from _keywords(member)
    if not isinstance(schema, dict):
        return
    for keyword, value in schema.items():
        yield keyword, value
        if keyword == "properties" and isinstance(value, dict):
            yield from _keywords(list(value.values()))
        elif keyword not in ("description", "enum", "const", "default", "examples"):
            yield from _keywords(value)


def _texts(schema: Json) -> Iterator[Any]:
    """Yield what a model must read to fill in the parameters: their names, descriptions and allowed values."""
    for keyword, value in _keywords(schema):
        if keyword == "properties" and isinstance(value, dict):
            yield from value
        elif keyword in ("description", "enum", "const"):
            values = value if isinstance(value, list) else [value]
            yield from (each for each in values if type(each) in (str, int, float))


def _plain_schema(schema: Json) -> Json:
    """Reduce a schema to what every template takes: each parameter's name, one type, description and default."""
    properties = schema.get("properties")
    required = schema.get("required")
    listed = {}
    if isinstance(properties, dict):
        listed = {name: _plain_parameter(given) for name, given in properties.items()}
    required = [name for name in listed if isinstance(required, list) and name in required]
    return {"type": "object", "properties": listed, "required": required}


def _plain_parameter(schema: Any) -> Json:
    given = schema if isinstance(schema, dict) else {}
    types = given["type"] if isinstance(given.get("type"), list) else [given.get("type")]
    plain = {"default": given["default"]} if "default" in given else {}
    plain["type"] = next((each for each in types if each in _PLAIN_TYPES), "string")
    plain["description"] = str(given.get("description") or "")
    return plain
