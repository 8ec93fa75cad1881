"""A keep-alive HTTP connection that takes very little CPU, for load that shares its cores with the server."""

import asyncio
import json
import time
from dataclasses import dataclass, field

import httptools

from benchmarks.client import BadReply


@dataclass
class Response:
    sent: float
    status: int = 0
    pieces: list[bytes] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)  # when each read from the socket brought some of the body
    seconds: float = 0.0

    @property
    def body(self) -> bytes:
        return b"".join(self.pieces)


def encode(path: str, body: dict | bytes | None = None, key: str = "") -> bytes:
    """Return a whole request, which can be sent many times. It is a POST if it has a body."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body or b""
    lines = [f"{'POST' if data else 'GET'} {path} HTTP/1.1", "Host: localhost"]
    if data:
        lines += ["Content-Type: application/json", f"Content-Length: {len(data)}"]
    if key:
        lines.append(f"Authorization: Bearer {key}")
    return "\r\n".join([*lines, "", ""]).encode() + data


class KeptConnection(asyncio.Protocol):
    """Sends one request at a time to a port of this machine. The `on_` methods are the parser's callbacks."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._response = Response(sent=0.0)
        self._done: asyncio.Future[None] | None = None

    @classmethod
    async def open(cls, port: int) -> "KeptConnection":
        _, connection = await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port)
        return connection

    def __enter__(self) -> "KeptConnection":
        return self

    def __exit__(self, *_: object) -> None:
        self._transport.abort()

    async def send(self, request: bytes) -> Response:
        """Return the whole response, even one that comes before the request is all sent."""
        if self._transport.is_closing():
            raise ConnectionResetError("the server closed the connection")
        self._response = Response(sent=time.perf_counter())
        self._done = asyncio.get_running_loop().create_future()
        self._transport.write(request)
        await self._done
        return self._response

    async def expect_ok(self, request: bytes) -> Response:
        response = await self.send(request)
        if response.status != 200:
            raise BadReply(f"status {response.status}: {response.body[:500]!r}")
        return response

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        if self._done and not self._done.done():
            self._done.set_exception(ConnectionResetError("the server closed the connection"))

    def data_received(self, data: bytes) -> None:
        pieces_before = len(self._response.pieces)
        self._parser.feed_data(data)
        if len(self._response.pieces) > pieces_before:
            self._response.arrivals.append(time.perf_counter())

    def on_body(self, piece: bytes) -> None:
        self._response.pieces.append(piece)

    def on_message_complete(self) -> None:
        self._response.status = self._parser.get_status_code()
        self._response.seconds = time.perf_counter() - self._response.sent
        if self._done and not self._done.done():
            self._done.set_result(None)


async def ask_once(port: int, request: bytes) -> Response:
    """Send a request that must succeed, on a connection of its own."""
    with await KeptConnection.open(port) as connection:
        return await connection.expect_ok(request)
