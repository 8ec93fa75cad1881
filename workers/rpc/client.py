"""The side that makes calls. Every call ends: with its last item, with `CallFailed` or with `PeerLost`."""

import asyncio
import itertools
from collections.abc import AsyncGenerator
from typing import Any, Self

from workers.rpc.link import HEARTBEAT_SECONDS, SILENT_HEARTBEATS, Endpoint, Link, Verb, tls_context


class PeerLost(Exception):
    """The server cannot be reached, has closed the connection, or has fallen silent."""


class CallFailed(Exception):
    """The server's handler raised an exception, which is in the server's log."""


class RpcClient(Link):
    """A connection to one server. Once it is no longer `usable`, it never is again."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(expected_secret=endpoint.server_secret)
        self.usable = False  # whether new calls should be made here
        self._own_secret = endpoint.client_secret
        self._settled = asyncio.Event()  # set once the connection is trusted or lost
        self._lost = False
        self._numbers = itertools.count(1)
        self._inboxes: dict[int, asyncio.Queue[tuple[int, Any] | None]] = {}  # by call; None says that the peer is lost

    @classmethod
    async def connect(cls, endpoint: Endpoint) -> Self:
        """Return a connection to a server that has answered, or raise `PeerLost`."""
        try:
            async with asyncio.timeout(SILENT_HEARTBEATS * HEARTBEAT_SECONDS):
                _, client = await asyncio.get_running_loop().create_connection(
                    lambda: cls(endpoint), endpoint.host, endpoint.port, ssl=tls_context(server_side=False)
                )
        except OSError as error:
            raise PeerLost(f"{endpoint.host}:{endpoint.port} cannot be reached: {error!r}") from error
        await client._settled.wait()
        if not client.usable:
            raise PeerLost(f"{endpoint.host}:{endpoint.port} did not answer")
        return client

    async def stream(self, message: object) -> AsyncGenerator[Any, None]:
        """Send `message` to the server's handler, and yield its items. Closing the generator early cancels it."""
        if self._lost:
            raise PeerLost
        call = next(self._numbers)
        inbox = self._inboxes[call] = asyncio.Queue()
        self.send(Verb.CALL, call, message)
        try:
            while answer := await inbox.get():
                verb, payload = answer
                if verb == Verb.END:
                    return
                if verb == Verb.FAIL:
                    raise CallFailed(payload)
                yield payload
            raise PeerLost
        finally:
            if self._inboxes.pop(call, None):
                self.send(Verb.CANCEL, call)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._transport.write(self._own_secret)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self.usable = False
        self._lost = True
        self._settled.set()
        for inbox in self._inboxes.values():
            inbox.put_nowait(None)

    def _peer_trusted(self) -> None:
        self.usable = True
        self._settled.set()

    def _received(self, verb: int, call: int, payload: Any) -> None:
        if verb == Verb.LEAVING:
            self.usable = False
        elif inbox := self._inboxes.get(call):
            inbox.put_nowait((verb, payload))
            if verb != Verb.ITEM:
                del self._inboxes[call]
