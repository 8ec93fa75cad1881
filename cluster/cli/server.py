"""A small HTTP client for the subcommands that call a running server."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from typing import Any, Self
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from cluster.cli.exits import CommandError, ExitCode

Json = dict[str, Any]


@dataclass(frozen=True)
class ServerClient:
    """Calls one server with one key. Every failure is raised as a `CommandError`."""

    url: str
    key: str

    @classmethod
    def for_control(cls, url: str) -> Self:
        """Return a client with the admin key from the environment."""
        return cls(url, _read_key_variable("MUNTIN_ADMIN_KEY"))

    @classmethod
    def for_inference(cls, url: str) -> Self:
        """Return a client with the first API key from the environment."""
        return cls(url, _read_key_variable("MUNTIN_API_KEYS").split(",")[0].strip())

    def call(self, path: str, body: Json | None = None, query: Json | None = None) -> Json:
        """POST `body`, or GET if there is none, and return the reply's JSON."""
        if query:
            path = f"{path}?{urlencode(query)}"
        with self._open(path, body) as response:
            reply: Json = json.load(response)
        return reply

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        """POST `body` as a streamed request, and yield each chunk."""
        with self._open(path, body | {"stream": True}) as response:
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if "error" in chunk:
                        raise CommandError(ExitCode.FAILED, chunk["error"]["message"], chunk)
                    yield chunk
        raise CommandError(ExitCode.FAILED, "The reply was cut off.")

    @contextmanager
    def _open(self, path: str, body: Json | None) -> Iterator[HTTPResponse]:
        base = self.url if self.url.startswith(("http://", "https://")) else f"http://{self.url}"
        headers = {"Content-Type": "application/json"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        try:
            data = None if body is None else json.dumps(body).encode()
            with urlopen(Request(base.rstrip("/") + path, data=data, headers=headers)) as response:
                yield response
        except HTTPError as error:
            raise _command_error_for(error) from None
        except (OSError, HTTPException, ValueError) as error:
            reason = getattr(error, "reason", error)
            raise CommandError(ExitCode.NO_SERVER, f"No Muntin answers at {base}: {reason}") from None


def _read_key_variable(variable: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise CommandError(ExitCode.WRONG_INPUT, f"{variable} must hold printable ASCII only.")
    return value


def _command_error_for(error: HTTPError) -> CommandError:
    """Translate an HTTP error, whose body is an error in OpenAI's shape or the report of a rebuild."""
    try:
        reply = json.load(error)
        message = f"{reply['status']}: {reply['error']}" if "status" in reply else reply["error"]["message"]
    except (ValueError, KeyError, TypeError):
        return CommandError(
            ExitCode.NO_SERVER, f"{error.url} answered {error.code} {error.reason}, and not as Muntin does."
        )
    return CommandError(_exit_code_for(error.code), message, reply)


def _exit_code_for(status: int) -> ExitCode:
    if status in (409, 429):
        return ExitCode.BUSY
    return ExitCode.WRONG_INPUT if status < 500 else ExitCode.FAILED
