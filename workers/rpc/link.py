"""One authenticated TCP connection, which carries batches of pickled messages and notices a silent peer."""

import asyncio
import hmac
import logging
import os
import pickle
import ssl
import struct
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, cast

logger = logging.getLogger("muntin")

HEARTBEAT_SECONDS = 1.0

SILENT_HEARTBEATS = 10
"""A peer that sends nothing for this many heartbeats is lost.

Heartbeats are counted instead of seconds, so that a process which was itself paused does not blame its peer.
"""

_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Endpoint:
    """Where a server listens, and the secrets with which each side opens a connection."""

    host: str
    port: int
    client_secret: bytes = field(repr=False)
    server_secret: bytes = field(repr=False)


class Verb(IntEnum):
    """What a message says about the call whose number it carries."""

    CALL = 0
    CANCEL = 1
    ITEM = 2
    END = 3
    FAIL = 4
    LEAVING = 5  # about no call: the server finishes those that it has, and new ones should go to its successor


class Link(asyncio.Protocol, ABC):
    """What both ends of a connection share. All that is sent in one turn of the event loop leaves as one frame.

    Each end begins by sending its secret, and unpickles nothing until it has seen the other's.
    """

    _transport: asyncio.Transport
    _heartbeat: asyncio.TimerHandle

    def __init__(self, expected_secret: bytes) -> None:
        self._loop = asyncio.get_running_loop()
        self._expected_secret = expected_secret
        self._trusted = False
        self._incoming = bytearray()
        self._outgoing: list[tuple[int, int, Any]] = []
        self._silent_heartbeats = 0

    def send(self, verb: Verb, call: int = 0, payload: object = None) -> None:
        if not self._outgoing:
            self._loop.call_soon(self._flush)
        self._outgoing.append((verb.value, call, payload))

    def close(self) -> None:
        """Send what is waiting, and then close the connection."""
        self._flush()
        self._transport.close()

    @abstractmethod
    def _peer_trusted(self) -> None:
        """React to the arrival of the peer's secret."""

    @abstractmethod
    def _received(self, verb: int, call: int, payload: Any) -> None:
        """Handle one message."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._heartbeat = self._loop.call_later(HEARTBEAT_SECONDS, self._beat)

    def connection_lost(self, error: Exception | None) -> None:
        self._heartbeat.cancel()

    def data_received(self, data: bytes) -> None:
        self._incoming += data
        if not (self._trusted or self._check_secret()):
            return
        self._silent_heartbeats = 0
        while len(self._incoming) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._incoming)[0]
            if len(self._incoming) < end:
                return
            messages = pickle.loads(memoryview(self._incoming)[_LENGTH.size : end])
            del self._incoming[:end]
            for verb, call, payload in messages:
                self._received(verb, call, payload)

    def _check_secret(self) -> bool:
        """Take the peer's secret from the start of the stream. A wrong one ends the connection."""
        length = len(self._expected_secret)
        if len(self._incoming) < length:
            return False
        if not hmac.compare_digest(self._incoming[:length], self._expected_secret):
            self._transport.abort()
            return False
        del self._incoming[:length]
        self._trusted = True
        self._peer_trusted()
        return True

    def _flush(self) -> None:
        messages = self._outgoing
        self._outgoing = []
        if self._trusted and not self._transport.is_closing():
            try:
                frame = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            except Exception:  # To drop the frame and go on would leave its calls waiting for ever.
                logger.exception("A message could not be sent, so its connection is closed.")
                self._transport.abort()
            else:
                self._transport.writelines((_LENGTH.pack(len(frame)), frame))

    def _beat(self) -> None:
        self._silent_heartbeats += 1
        if self._silent_heartbeats > SILENT_HEARTBEATS:
            self._transport.abort()
            return
        self._flush()
        self._heartbeat = self._loop.call_later(HEARTBEAT_SECONDS, self._beat)


def tls_context(server_side: bool) -> ssl.SSLContext | None:
    """Return a context with Ray's certificates if Ray encrypts its own traffic, and otherwise None."""
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(os.environ["RAY_TLS_CA_CERT"])
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    return context
