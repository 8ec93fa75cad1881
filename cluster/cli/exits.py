"""How a subcommand fails: one message, and an exit code that a script can act on."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import typer

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


class ExitCode(IntEnum):
    FAILED = 1
    WRONG_INPUT = 2
    NO_SERVER = 3
    BUSY = 4


class CommandError(Exception):
    """Ends a subcommand. `reply` is the server's JSON, if there is any, which `--json` prints."""

    def __init__(self, code: ExitCode, message: str, reply: Any = None) -> None:
        super().__init__(message)
        self.code = code
        self.reply = reply


def printable(text: str) -> str:
    """Replace the control characters by which a name, an error or a model's reply could drive the terminal."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def say(text: str) -> None:
    """Tell the user something on standard error, which keeps standard output for the result."""
    print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Print an expected error as a message without a traceback, and exit with its code."""
    from cluster.config import ConfigError

    try:
        yield
    except (CommandError, ConfigError) as error:
        say(str(error))
        code = error.code if isinstance(error, CommandError) else ExitCode.WRONG_INPUT
        raise typer.Exit(code) from None
