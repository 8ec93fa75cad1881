"""Writes the grammar that holds the parameters of an XML call to a tool's schema.

llguidance enforces a schema only on JSON. That serves for every value but a string, which has no quotes here, so a
string's keywords become a regular expression. Whatever is allowed, `xml_values.py` must read as a valid value.
"""

import json
import re
from typing import Any

from llguidance import regex_to_lark

from cluster.serving.messages import Json
from cluster.serving.parsers.history import as_json
from cluster.serving.parsers.lark import ANY_TEXT, MAX_UNORDERED, LarkWriter
from cluster.serving.parsers.xml_values import ToolSchema, is_branch, listed_values, types_of

PARAMETER = "<parameter="
END_PARAMETER = "</parameter>"
END_VALUE = f"\n{END_PARAMETER}\n"
"""Under a grammar, the first of these ends a value."""

MAX_COPIED_DEFINITIONS = 64 << 10
"""Each parameter with a `$ref` needs its own copy of the tool's definitions. This bounds their total length."""

MAX_COUNTED_LENGTH = 16 << 10
"""The largest bound on the length of a string in tags. Counting costs lexer states, of which llguidance has few."""

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "nullable"}
_ANNOTATIONS |= {"$schema", "$comment"}
_DEFINITIONS = ("$defs", "definitions")
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
_STRING_KEYWORDS = {"type", "enum", "const", "minLength", "maxLength", "pattern"}
_CONDITIONS = {"$ref", "allOf", "anyOf", "oneOf", "not", "if"}
_KEY = r"[^<>\n]+"
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_PATTERN = re.compile(r"(?P<start>\^?)(?P<body>(?:\\[^AzZbB]|\[\^|[^\\^$])*)(?P<end>\$?)")  # with no anchor inside


def _line_not_starting_with(text: str) -> str:
    """Return the regular expression for a line that does not begin with this text."""
    first = text[0].replace("/", r"\/")
    goes_on = f"|{first}{_line_not_starting_with(text[1:])}" if text[1:] else ""
    return rf"([^{first}\n].*{goes_on})?"


# Written with `~`, this would exhaust llguidance's limits at the closing tag of a string that has a `maxLength`.
_OPEN_VALUE = rf"/.*(\n{_line_not_starting_with(END_PARAMETER)})*/"


class _NeedsJson(Exception):
    """The schema cannot be enforced on parameters in tags."""


def parameters_rule(lark: LarkWriter, schema: Json, strict: bool) -> str | None:
    """Return the rule for a call's parameters in any order, or None if the schema can be enforced only on JSON."""
    try:
        return _ParametersWriter(lark, schema, strict).rule()
    except _NeedsJson:
        return None


class _ParametersWriter:
    """Writes the rules for one tool."""

    def __init__(self, lark: LarkWriter, schema: Json, strict: bool) -> None:
        self._lark = lark
        self._root = schema
        self._schema = ToolSchema(schema)
        self._strict = strict
        self._definitions = {keyword: schema[keyword] for keyword in _DEFINITIONS if keyword in schema}

    def rule(self) -> str:
        properties = self._root.get("properties", {})
        required = self._root.get("required", [])
        others = self._root.get("additionalProperties", True)
        _require(_keywords(self._root) <= _OBJECT_KEYWORDS)
        _require(isinstance(properties, dict) and len(properties) <= MAX_UNORDERED)
        _require(all(re.fullmatch(_KEY, name) and name == name.strip() for name in properties))
        _require(isinstance(required, list) and all(isinstance(name, str) and name in properties for name in required))
        _require(not _OTHER_REFERENCE.search(json.dumps(self._root)))
        copies = sum(map(_has_reference, [*properties.values(), others]))
        _require(copies * len(json.dumps(self._definitions)) <= MAX_COPIED_DEFINITIONS)

        heads = {name: _quoted(f"{PARAMETER}{name}>\n") for name in properties}
        rules = {name: f"{heads[name]} {self._value(schema)}" for name, schema in properties.items()}
        other_rule = None
        if others is not False:
            any_head = rf"/{PARAMETER}[^<>\s\x1c-\x1f]+>\n/"
            other_head = self._lark.terminal(f"{any_head} & ~({' | '.join(heads.values())})" if heads else any_head)
            other_rule = f"{other_head} {self._value(others)}"
        return self._lark.in_any_order(
            required=[rule for name, rule in rules.items() if name in required],
            optional=[rule for name, rule in rules.items() if name not in required],
            repeated=other_rule,
        )

    def _value(self, schema: Any) -> str:
        """Return the rule for a value and its closing tag."""
        _require(schema is True or isinstance(schema, dict))
        if schema is True or not _keywords(schema):
            return self._text([ANY_TEXT])
        parts = list(self._schema.parts(schema))
        branches = [part for part in parts if is_branch(part)]
        types = {name for branch in branches for name in types_of(branch)}
        is_union = all(map(_only_unites, parts))
        if "string" in types:
            # Beside any other type, a string such as `5` would be read as a value that may be out of bounds.
            _require(is_union and types <= {"string", "null"})
            options = [self._string(branch) for branch in branches if "string" in types_of(branch)]
            return self._text([*options, '"None"', '"null"'] if "null" in types else options)
        _require(bool(types))
        standalone = schema | self._definitions if _has_reference(schema) else schema
        options = [self._lark.json(standalone, lenient=not self._strict)]
        if is_union:
            options += [_quoted(str(constant)) for constant in (True, False, None) if _allows(branches, constant)]
        return f"{self._lark.either(options)} {_quoted(END_VALUE)}"

    def _text(self, options: list[str]) -> str:
        """Return the rule for text that matches one of the options, and its closing tag."""
        open_value = self._lark.terminal(_OPEN_VALUE)
        return self._lark.terminal(f"(({' | '.join(options)}) & {open_value}) {_quoted(END_VALUE)}")

    def _string(self, branch: Json) -> str:
        """Return the expression for the strings that a schema allows."""
        _require(_keywords(branch) <= (_STRING_KEYWORDS if self._strict else _STRING_KEYWORDS | {"format"}))
        conditions = []
        if branch.keys() & {"enum", "const"}:
            strings = [value for value in listed_values(branch) or () if isinstance(value, str)]
            _require(bool(strings) and not any(END_PARAMETER in string for string in strings))
            conditions.append(f"({' | '.join(map(_quoted, strings))})")
        if branch.keys() & {"minLength", "maxLength"}:
            least = branch.get("minLength", 0)
            most = branch.get("maxLength", least)
            _require(type(least) is type(most) is int and 0 <= least <= most <= MAX_COUNTED_LENGTH)
            conditions.append(f"/(?s:.{{{least},{branch.get('maxLength', '')}}})/")
        if "pattern" in branch:
            conditions.append(_search_for(branch["pattern"]))
        return f"({' & '.join(conditions) or ANY_TEXT})"


def _quoted(text: str) -> str:
    """Return a text as a Lark string, which is a JSON string in which DEL is escaped too."""
    return as_json(text).replace("\x7f", r"\u007f")


def _has_reference(schema: Any) -> bool:
    return '"$ref"' in json.dumps(schema)


def _require(condition: bool) -> None:
    if not condition:
        raise _NeedsJson


def _keywords(schema: Json) -> set[str]:
    """Return the keywords of a schema that may rule out a value."""
    return {keyword for keyword in schema if keyword not in _ANNOTATIONS and not keyword.startswith("x-")}


def _only_unites(part: Json) -> bool:
    """Return whether a part of a schema leaves valid whatever one of its branches allows."""
    if is_branch(part):
        return not part.keys() & _CONDITIONS
    if _keywords(part) == {"allOf"}:
        return isinstance(part["allOf"], list) and len(part["allOf"]) == 1
    return _keywords(part) in ({"$ref"}, {"anyOf"})


def _allows(branches: list[Json], constant: bool | None) -> bool:
    for branch in branches:
        if ("null" if constant is None else "boolean") in types_of(branch):
            if any(value is constant for value in listed_values(branch) or [constant]):
                return True
    return False


def _search_for(pattern: Any) -> str:
    """Return the expression for a text in which a schema's `pattern` is found."""
    if not (isinstance(pattern, str) and (found := _PATTERN.fullmatch(pattern))):
        raise _NeedsJson
    before = "" if found["start"] else "(?s:.*)"
    after = "" if found["end"] else "(?s:.*)"
    return f"/{before}(?:{regex_to_lark(found['body'], use_ascii='dw')}){after}/"
