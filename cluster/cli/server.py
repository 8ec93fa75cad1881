"""Calling a running Muntin."""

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

from cluster.cli.exits import CommandError, Exit

Json = dict[str, Any]


@dataclass(frozen=True)
class Server:
    url: str
    key: str

    @classmethod
    def for_control(cls, url: str) -> Self:
        return cls(url, _checked("MUNTIN_ADMIN_KEY"))

    @classmethod
    def for_inference(cls, url: str) -> Self:
        return cls(url, _checked("MUNTIN_API_KEYS").split(",")[0].strip())

    def call(self, path: str, body: Json | None = None, query: Json | None = None) -> Json:
        with self._open(f"{path}?{urlencode(query)}" if query else path, body) as response:
            reply: Json = json.load(response)
        return reply

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        with self._open(path, body | {"stream": True}) as response:
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if "error" in chunk:
                        raise CommandError(Exit.FAILED, chunk["error"]["message"], chunk)
                    yield chunk
        raise CommandError(Exit.FAILED, "The reply was cut off.")

    @contextmanager
    def _open(self, path: str, body: Json | None) -> Iterator[HTTPResponse]:
        base = self.url if self.url.startswith(("http://", "https://")) else f"http://{self.url}"
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        try:
            data = None if body is None else json.dumps(body).encode()
            with urlopen(Request(base.rstrip("/") + path, data, headers)) as response:
                yield response
        except HTTPError as error:
            raise _refusal(error) from None
        except (OSError, HTTPException, ValueError) as error:
            raise CommandError(
                Exit.NO_SERVER, f"No Muntin answers at {base}: {getattr(error, 'reason', error)}"
            ) from None


def _checked(variable: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise CommandError(Exit.WRONG_INPUT, f"{variable} must hold printable ASCII only.")
    return value


def _refusal(error: HTTPError) -> CommandError:
    code = Exit.BUSY if error.code in (409, 429) else Exit.WRONG_INPUT if error.code < 500 else Exit.FAILED
    try:
        reply = json.load(error)
        message = f"{reply['status']}: {reply['error']}" if "status" in reply else reply["error"]["message"]
    except (ValueError, KeyError, TypeError):
        return CommandError(
            Exit.NO_SERVER, f"{error.url} answered {error.code} {error.reason}, and not as Muntin does."
        )
    return CommandError(code, message, reply)
