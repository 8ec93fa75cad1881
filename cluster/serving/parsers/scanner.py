"""Reading a reply as it arrives.

A dialect reads with `yield from`, as if the whole text were there. Each method suspends it until enough has come,
and holds back only what could still turn out to be a marker.
"""

from collections.abc import Generator, Sequence
from typing import TypeVar

from cluster.serving.messages import Kind, Part
from cluster.serving.text import find_first

T = TypeVar("T")
Reading = Generator[None, None, T]


class Scanner:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.parts: list[Part] = []
        self.kind: Kind | None = None  # of the text that is being passed on

    def emit(self, kind: Kind, text: str, name: str = "") -> None:
        Part(kind, text, name).append_to(self.parts)

    def pass_on(self, kind: Kind, until: Sequence[str] = ()) -> Reading[str | None]:
        """Emit up to the first of those markers, without the white space before it. Returns it, or None at the end."""
        self.kind = kind
        while True:
            at, marker = find_first(self.unread, until)
            text = self.unread[:at].rstrip() if marker or (until and not self.ended) else self.unread
            self.emit(kind, text)
            self.unread = self.unread[at + len(marker) :] if marker else self.unread[len(text) :]
            if marker or self.ended:
                self.kind = None
                return marker
            yield

    def gather(self, *until: str) -> Reading[tuple[str, str]]:
        """The text up to the first of those markers, and that marker: empty if the reply ended first."""
        pieces = []
        while True:
            at, marker = find_first(self.unread, until)
            pieces.append(self._take(len(self.unread) if self.ended and not marker else at))
            if marker or self.ended:
                return "".join(pieces), self._take(len(marker or ""))
            yield

    def peek(self, *markers: str) -> Reading[str | None]:
        """Which of the markers comes next, after any white space."""
        while True:
            rest = self.unread.lstrip()
            if found := next((marker for marker in markers if rest.startswith(marker)), None):
                return found
            if self.ended or not any(marker.startswith(rest) for marker in markers):
                return None
            yield

    def accept(self, *markers: str) -> Reading[str | None]:
        """Like `peek`, but reads past the marker."""
        if found := (yield from self.peek(*markers)):
            self.unread = self.unread.lstrip()[len(found) :]
        return found

    def skip_space(self) -> Reading[None]:
        while not self.unread.strip() and not self.ended:
            yield
        self.unread = self.unread.lstrip()

    def advance(self, value: "JsonValue") -> Reading[str]:
        """The next characters of a JSON value; none once it is closed or the reply has ended."""
        while not (value.closed or self.unread or self.ended):
            yield
        return self._take(value.extend(self.unread))

    def _take(self, count: int) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        return text


class JsonValue:
    """Finds where an object or a list ends. A marker inside one of its strings is text."""

    def __init__(self) -> None:
        self.closed = False
        self._depth, self._quoted, self._escaped = 0, False, False

    def extend(self, text: str) -> int:
        """How many of these characters belong to it."""
        for at, character in enumerate(text):
            if self.closed:
                return at
            if self._quoted:
                self._quoted = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character == '"':
                self._quoted = True
            elif character in "{[]}":
                self._depth += 1 if character in "{[" else -1
                self.closed = self._depth <= 0
        return len(text)
