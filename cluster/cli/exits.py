"""How a subcommand fails: one message, and an exit code that a script can act on."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import typer


class Exit(IntEnum):
    FAILED = 1
    WRONG_INPUT = 2
    NO_SERVER = 3
    BUSY = 4


class CommandError(Exception):
    def __init__(self, code: Exit, message: str, reply: Any = None) -> None:
        super().__init__(message)
        self.code, self.reply = code, reply


def printable(text: str) -> str:
    """Without the control characters by which a name, an error or a model's reply could drive the terminal."""
    return "".join("\ufffd" if (ord(c) < 32 or 127 <= ord(c) < 160) and c not in "\n\t" else c for c in text)


@contextmanager
def reporting() -> Iterator[None]:
    from cluster.config import ConfigError

    try:
        yield
    except (CommandError, ConfigError) as error:
        print(printable(str(error)), file=sys.stderr)
        raise typer.Exit(error.code if isinstance(error, CommandError) else Exit.WRONG_INPUT) from None
