"""Tolerates the bodies that real clients send, which hold more fields than any one server knows.

An unknown field is ignored, and named in a response header. It is refused only if it is known to change a reply, or if
it looks like a misspelling of a field that is read.
"""

import re
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher, get_close_matches
from functools import cache
from typing import Any, ClassVar
from urllib.parse import quote

from pydantic import ConfigDict

from cluster.errors import invalid
from cluster.http.bodies import StrictObject
from cluster.serving import limits

HEADER = "x-muntin-ignored"
MAX_HEADER_CHARACTERS = 2000
"""The header is cut to this length, because reverse proxies refuse a reply whose headers are over about 4 KiB."""

_NOT_MISSPELT = {"context", "mode", "speed"}
"""Real fields of these protocols that resemble `content`, `model` and `seed`."""

_MAX_NAME_CHARACTERS = 100


class TolerantObject(StrictObject):
    """An object of an inference request. It keeps unknown fields at validation, for `remove_ignored` to judge."""

    model_config = ConfigDict(extra="allow")

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Fields that would change the reply, each with the values at which it does not."""

    hints: ClassVar[tuple[str, ...]] = ()
    """Fields that cannot change the reply. A near miss of one is ignored like any unknown field."""

    mixed_lists: ClassVar[tuple[str, ...]] = ()
    """The fields whose lists may hold both texts and objects. Any other list is judged by its first member."""

    def skipped_as(self) -> str | None:
        """Return the name to report if this whole object is ignored, and otherwise None."""
        return None

    def dropped_parts(self) -> list[str]:
        """Return the paths, relative to this object, of any parts of its known fields that it ignores."""
        return []


class SkippedObject(TolerantObject):
    """An object that is ignored whole, and named by its type."""

    type: str

    def skipped_as(self) -> str:
        return self.type


def remove_ignored(body: TolerantObject) -> list[str]:
    """Take the unknown fields out of a body, and return their paths. One that recurs in a list counts once."""
    ignored = _IgnoredPaths()
    _visit(body, path="", unindexed_path="", ignored=ignored)
    return list(ignored.paths.values())


def header(paths: Iterable[str]) -> dict[str, str]:
    """Return the header that names `paths`, if there are any. They are the client's text, so are percent-encoded."""
    value = ", ".join(quote(path, safe="") for path in paths)
    if len(value) > MAX_HEADER_CHARACTERS:
        value = f"{value[:MAX_HEADER_CHARACTERS].rpartition(' ')[0]} ..."
    return {HEADER: value} if value else {}


class _IgnoredPaths:
    """Collects the paths of what a body's reader ignores. A name that recurs in a list keeps only its first path."""

    def __init__(self) -> None:
        self.paths: dict[tuple[str, str], str] = {}  # by the object's path without list indices, and the name in it

    def has(self, unindexed_path: str, name: str) -> bool:
        return (unindexed_path, name) in self.paths

    def add(self, unindexed_path: str, name: str, full_path: str) -> None:
        self.paths.setdefault((unindexed_path, name), full_path)
        if len(self.paths) > limits.IGNORED_NAMES:
            message = f"The body has more than {limits.IGNORED_NAMES} different fields that would be ignored."
            raise invalid(None, message)


def _visit(part: TolerantObject, path: str, unindexed_path: str, ignored: _IgnoredPaths) -> None:
    """Remove the unknown fields of `part`, and of every object inside it.

    The paths are prefixes, such as `messages.3.` for `path` and `messages.` for `unindexed_path`.
    """
    if skipped_name := part.skipped_as():
        list_path = re.sub(r"[0-9]+[.]$", "", path)
        ignored.add(unindexed_path, skipped_name, full_path=list_path + skipped_name)
        return
    _remove_unknown_fields(part, path, unindexed_path, ignored)
    for name, value in vars(part).items():
        if isinstance(value, TolerantObject):
            _visit(value, f"{path}{name}.", f"{unindexed_path}{name}.", ignored)
        elif isinstance(value, list) and value and (name in part.mixed_lists or isinstance(value[0], TolerantObject)):
            for index, member in enumerate(value):
                if isinstance(member, TolerantObject):
                    _visit(member, f"{path}{name}.{index}.", f"{unindexed_path}{name}.", ignored)
    for name in part.dropped_parts():
        ignored.add(unindexed_path, name, full_path=path + name)


def _remove_unknown_fields(part: TolerantObject, path: str, unindexed_path: str, ignored: _IgnoredPaths) -> None:
    """Remove one object's unknown fields. Refuse one that would change the reply, or that looks misspelt."""
    unknown = part.model_extra or {}
    for full_name, value in unknown.items():
        if full_name in part.unsupported and value not in part.unsupported[full_name]:
            message = f"{path}{full_name} is not supported, and ignoring it would change the reply."
            raise invalid(path + full_name, message, "unsupported_parameter")
        name = full_name[:_MAX_NAME_CHARACTERS]
        if ignored.has(unindexed_path, name):
            continue
        if name not in part.unsupported and (meant := _field_meant_by(name, type(part))):
            raise invalid(path + name, f"{path}{name} is unknown; did you mean {meant}?", "unsupported_parameter")
        ignored.add(unindexed_path, name, full_path=path + name)
    unknown.clear()


def _field_meant_by(name: str, object_class: type[TolerantObject]) -> str | None:
    """Return the field of which `name` is a near miss: in its case, its separators, or a letter or two."""
    if name in _NOT_MISSPELT:
        return None
    known = _fields_by_letters(object_class)
    letters = _letters(name)
    anagrams = [candidate for candidate in known if sorted(candidate) == sorted(letters)]
    candidates = anagrams or get_close_matches(letters, known, n=1, cutoff=0.8)
    if not candidates:
        return None
    closest = candidates[0]
    field = known[closest]
    if re.fullmatch(rf"{field}_\w+", name):  # `reasoning_id` is a field of its own, not a misspelt `reasoning`.
        return None
    shared_letters = sum(block.size for block in SequenceMatcher(a=letters, b=closest).get_matching_blocks())
    differing_letters = max(len(letters), len(closest)) - shared_letters
    return field if anagrams or differing_letters <= 2 else None


@cache
def _fields_by_letters(object_class: type[TolerantObject]) -> dict[str, str]:
    names = (field.alias or name for name, field in object_class.model_fields.items())
    return {_letters(name): name for name in names if name not in object_class.hints}


def _letters(name: str) -> str:
    """Return the name in lower case and without separators."""
    return re.sub(r"[-_ ]", "", name.lower())
