"""Turns the text of an XML call's parameter into JSON, with the type that the tool's schema gives it.

The templates write a string as it is, an object or an array as JSON, and anything else as Python prints it. A schema
comes from the client, so nothing here assumes that it is well formed.
"""

import ast
import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

from pydantic_core import from_json

from cluster.serving.messages import Json
from cluster.serving.parsers.history import as_json

_TYPE_NAMES = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
ANY_TYPE = frozenset(_TYPE_NAMES.values())
_SYNONYMS = {"integer": "number", "str": "string"}
_TYPING_KEYWORDS = {"type", "enum", "const"}
_COMBINING_KEYWORDS = {"$ref", "anyOf", "oneOf", "allOf"}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_NULLS = ("None", "null")


class ValueType(NamedTuple):
    """What a parameter may hold."""

    types: frozenset[str]  # JSON's names for them, with integers counted as numbers
    strings: frozenset[str] = frozenset()  # those that an `enum` or a `const` lists


class ToolSchema:
    """Finds the types of a tool's parameters, through `$ref`, `anyOf`, `oneOf` and `allOf`."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._objects = list(self.parts(root, stop_at_types=False))

    def parameter_names(self) -> set[str]:
        return {name for part in self._objects for name in _properties(part)}

    def type_of(self, name: str) -> ValueType:
        """Return the type of a parameter. One that the schema says nothing about may hold anything."""
        schemas = [_properties(part)[name] for part in self._objects if name in _properties(part)]
        branches = self.branches({"anyOf": schemas} if schemas else self._root.get("additionalProperties"))
        types = frozenset(name for branch in branches for name in types_of(branch))
        strings = (value for branch in branches for value in listed_values(branch) or () if isinstance(value, str))
        return ValueType(types or ANY_TYPE, frozenset(strings))

    def branches(self, schema: Any) -> list[Json]:
        """Return the alternatives that a schema comes down to."""
        return [part for part in self.parts(schema) if is_branch(part)]

    def parts(self, schema: Any, stop_at_types: bool = True) -> Iterator[Json]:
        """Yield a schema and those that it combines or refers to, each of them once."""
        pending = [schema]
        seen = set()
        while pending:
            part = pending.pop()
            if not isinstance(part, dict):
                yield {} if part is True else {"not": {}}  # what `true` and `false` stand for
            elif id(part) not in seen:
                seen.add(id(part))
                yield part
                if not (stop_at_types and is_branch(part)):
                    pending += self._members(part)

    def _members(self, schema: Json) -> list[Any]:
        members = [*_as_list(schema.get("anyOf")), *_as_list(schema.get("oneOf"))]
        for member in _as_list(schema.get("allOf")):  # One that only adds a bound or a description widens no type.
            if isinstance(member, dict) and member.keys() & {*_TYPING_KEYWORDS, *_COMBINING_KEYWORDS, "properties"}:
                members.append(member)
        if "$ref" in schema:
            members.append(self._resolve(str(schema["$ref"])))
        return members

    def _resolve(self, reference: str) -> Any:
        """Return the part of the tool's schema that a JSON pointer names, or None."""
        document, *path = unquote(reference).split("/")
        target: Any = self._root if document == "#" else None
        for step in path:
            try:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
            except (LookupError, TypeError, ValueError):
                return None
        return target


def is_branch(schema: Json) -> bool:
    """Return whether a schema settles its type by itself, without the schemas that it may combine."""
    return bool(schema.keys() & _TYPING_KEYWORDS) or not schema.keys() & _COMBINING_KEYWORDS


def types_of(branch: Json) -> frozenset[str]:
    """Return the types that a schema allows by its own keywords."""
    declared = branch.get("type")
    names = [str(name).lower() for name in (declared if isinstance(declared, list) else [declared])]
    types = frozenset(_SYNONYMS.get(name, name) for name in names) & ANY_TYPE or ANY_TYPE
    if branch.get("nullable") is True:  # OpenAPI's way to say so
        types |= {"null"}
    if (values := listed_values(branch)) is not None:
        types &= {_TYPE_NAMES[type(value)] for value in values}
    return types


def listed_values(branch: Json) -> list[Any] | None:
    """Return the only values that a schema allows, or None if it lists none."""
    if "const" in branch:
        return [branch["const"]]
    return _as_list(branch.get("enum")) or None


def _properties(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


class ValueConverter:
    """Converts one value as its text arrives. A string streams, and anything else is held back until it is whole."""

    def __init__(self, expected: ValueType) -> None:
        self._expected = expected
        self._held = ""
        self._streaming = False

    def push(self, text: str) -> str:
        """Add text, and return the JSON that it makes certain."""
        if self._streaming:
            return as_json(text)[1:-1]
        self._held += text
        self._streaming = self._is_string()
        return as_json(self._held)[:-1] if self._streaming else ""

    def finish(self) -> str:
        """Return the rest of the JSON. Text that cannot be read as the expected type becomes a string."""
        if self._streaming:
            return '"'
        text = self._held
        converted = _literal_as_json(text.strip())
        if converted is None or ("string" in self._expected.types and not self._outranks_string(converted)):
            return as_json(text)
        return converted

    def _is_string(self) -> bool:
        """Return whether the value is a string, whatever text may follow."""
        if self._expected.types == {"string", "null"}:
            return not any(null.startswith(self._held) for null in _NULLS)
        return self._expected.types == {"string"} and bool(self._held)

    def _outranks_string(self, converted: str) -> bool:
        """Return whether a text that could be a string is another allowed value, as a template would write that."""
        value = from_json(converted)
        if isinstance(value, str) or self._held in self._expected.strings:
            return False
        is_canonical = isinstance(value, list | dict) or self._held in (str(value), as_json(value))
        return is_canonical and _TYPE_NAMES[type(value)] in self._expected.types


def _literal_as_json(text: str) -> str | None:
    """Return the JSON of a value that is written in JSON or in Python, or None if the text is neither."""
    if constant := _CONSTANTS.get(text.lower()):
        return constant
    with suppress(ValueError):
        from_json(text, allow_inf_nan=False)
        return text
    if text.startswith(("[", "{")):
        for parse in (_parse_with_line_breaks, _parse_python):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
                return as_json(from_json(json.dumps(parse(text), allow_nan=False)))  # This refuses lone surrogates.
    return None


def _parse_with_line_breaks(text: str) -> Any:
    """Parse JSON whose strings hold line breaks or tabs that are not escaped."""
    return json.loads(text, strict=False)


def _parse_python(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape.
        return ast.literal_eval(text)
