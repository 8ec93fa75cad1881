"""Reading the bodies that real clients send, which hold more fields than any one server knows.

An unknown field is ignored, and named in a header. It is refused only if it is known to change a reply, or if it looks
like a misspelling of a field that is read.
"""

import re
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher, get_close_matches
from functools import cache
from typing import Any, ClassVar
from urllib.parse import quote

from pydantic import ConfigDict

from cluster.errors import invalid
from cluster.http.bodies import Body
from cluster.serving import limits

HEADER = "x-muntin-ignored"
HEADER_CHARACTERS = 2000
"""Reverse proxies refuse a reply whose headers are over about 4 KiB."""

_NOT_MISSPELT = {"context", "mode", "speed"}
"""Real fields of these protocols that resemble `content`, `model` and `seed`."""

_LONGEST_NAME = 100


class Tolerant(Body):
    model_config = ConfigDict(extra="allow")

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Fields that would change the reply, each with the values at which it does not."""

    def skipped_as(self) -> str | None:
        """The name under which this whole object is ignored, if it is."""
        return None

    def dropped(self) -> list[str]:
        """The paths, relative to this object, of any parts of its known fields that it ignores."""
        return []


class Skipped(Tolerant):
    """An object that is ignored whole, and named by its type."""

    type: str

    def skipped_as(self) -> str:
        return self.type


def remove_ignored(body: Tolerant) -> list[str]:
    """Take the unknown fields out of a body, and return their paths. One that recurs in a list counts once."""
    found: dict[tuple[str, str], str] = {}
    _visit(body, path="", kind="", found=found)
    return list(found.values())


def header(paths: Iterable[str]) -> dict[str, str]:
    """The paths are the client's text, so they are percent-encoded."""
    value = ", ".join(quote(path, safe="") for path in paths)
    if len(value) > HEADER_CHARACTERS:
        value = f"{value[:HEADER_CHARACTERS].rpartition(' ')[0]} ..."
    return {HEADER: value} if value else {}


def _visit(part: Tolerant, path: str, kind: str, found: dict[tuple[str, str], str]) -> None:
    """`kind` is `path` without its list indices."""
    if skipped := part.skipped_as():
        _note(found, kind, skipped, f"{re.sub(r'[0-9]+[.]$', '', path)}{skipped}")
        return
    unknown = part.model_extra or {}
    for name, value in unknown.items():
        if name in part.unsupported and value not in part.unsupported[name]:
            message = f"{path}{name} is not supported, and ignoring it would change the reply."
            raise invalid(path + name, message, "unsupported_parameter")
        if (kind, name := name[:_LONGEST_NAME]) not in found:
            if name not in part.unsupported and (meant := _meant_by(name, type(part))):
                raise invalid(path + name, f"{path}{name} is unknown; did you mean {meant}?", "unsupported_parameter")
            _note(found, kind, name, path + name)
    unknown.clear()
    for name, value in vars(part).items():
        if isinstance(value, Tolerant):
            _visit(value, f"{path}{name}.", f"{kind}{name}.", found)
        elif isinstance(value, list) and value and isinstance(value[0], Tolerant):
            for index, member in enumerate(value):
                _visit(member, f"{path}{name}.{index}.", f"{kind}{name}.", found)
    for name in part.dropped():
        _note(found, kind, name, path + name)


def _note(found: dict[tuple[str, str], str], kind: str, name: str, path: str) -> None:
    found.setdefault((kind, name), path)
    if len(found) > limits.IGNORED_NAMES:
        raise invalid(None, f"The body has more than {limits.IGNORED_NAMES} different fields that would be ignored.")


def _meant_by(name: str, shape: type[Tolerant]) -> str | None:
    """The field of which this name is a near miss: in its case, its separators, or a letter or two."""
    if name in _NOT_MISSPELT:
        return None
    known, letters = _fields_by_letters(shape), _letters(name)
    transposed = [each for each in known if sorted(each) == sorted(letters)]
    close = transposed or get_close_matches(letters, known, n=1, cutoff=0.8)
    if not close or re.fullmatch(rf"{known[close[0]]}_\w+", name):  # `reasoning_id` is a field of its own
        return None
    shared = sum(block.size for block in SequenceMatcher(a=letters, b=close[0]).get_matching_blocks())
    return known[close[0]] if transposed or max(len(letters), len(close[0])) - shared <= 2 else None


@cache
def _fields_by_letters(shape: type[Tolerant]) -> dict[str, str]:
    names = (field.alias or name for name, field in shape.model_fields.items())
    return {_letters(name): name for name in names}


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())
