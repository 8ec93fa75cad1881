"""Keeps colour codes out of a redirected log. Ray has no switch for those in its tracebacks."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")


def without_colour(text: str) -> str:
    return _COLOUR_CODE.sub("", text)


class _ColourlessStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(without_colour(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def only_where_wanted() -> Iterator[None]:
    """Take the colour out of standard output and standard error, unless they are terminals and NO_COLOR is not set."""

    def filtered(stream: TextIO) -> Any:
        return stream if stream.isatty() and not os.environ.get("NO_COLOR") else _ColourlessStream(stream)

    with redirect_stdout(filtered(sys.stdout)), redirect_stderr(filtered(sys.stderr)):
        yield
