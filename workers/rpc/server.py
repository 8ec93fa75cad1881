"""The side that answers calls. Each call runs one async generator, whose items are sent as it yields them."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from contextvars import Context
from functools import partial
from typing import Any

from workers.rpc.link import Endpoint, Link, Verb, tls_context

logger = logging.getLogger("muntin")

SECRET_BYTES = 32

LEAVING_SECONDS = 0.5
"""How long a server that is leaving waits for calls that were sent before its callers knew."""

Handler = Callable[[Any], AsyncGenerator[Any, None]]


class RpcServer:
    """Runs `handler` for each call. The handler is cancelled if its caller cancels, disconnects or falls silent."""

    endpoint: Endpoint
    _listener: asyncio.Server

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._links: set[_ServerLink] = set()

    async def listen(self, host: str) -> Endpoint:
        """Listen on a free port of `host`. Whoever holds the endpoint may call, so pass it on only through Ray."""
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: _ServerLink(self._handler, self.endpoint, self._links),
            host=host,
            port=0,
            ssl=tls_context(server_side=True),
            start_serving=False,
        )
        self.endpoint = Endpoint(
            host=host,
            port=self._listener.sockets[0].getsockname()[1],
            client_secret=secrets.token_bytes(SECRET_BYTES),
            server_secret=secrets.token_bytes(SECRET_BYTES),
        )
        await self._listener.start_serving()
        return self.endpoint

    async def leave(self) -> None:
        """Tell the callers to take new calls elsewhere, finish those in flight, and close every connection."""
        self._listener.close()
        for link in self._links:
            link.send(Verb.LEAVING)
        await asyncio.sleep(LEAVING_SECONDS)
        while calls := [task for link in self._links for task in link.calls.values()]:
            await asyncio.wait(calls)
        for link in list(self._links):
            link.close()


class _ServerLink(Link):
    """The server's end of one connection. It is among `open_links` from the peer's secret until it is lost."""

    def __init__(self, handler: Handler, endpoint: Endpoint, open_links: set["_ServerLink"]) -> None:
        super().__init__(expected_secret=endpoint.client_secret)
        self._handler = handler
        self._own_secret = endpoint.server_secret
        self._open_links = open_links
        self.calls: dict[int, asyncio.Task[None]] = {}

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._open_links.discard(self)
        for task in self.calls.values():
            task.cancel()

    def _peer_trusted(self) -> None:
        self._transport.write(self._own_secret)
        self._open_links.add(self)

    def _received(self, verb: int, call: int, payload: Any) -> None:
        if verb == Verb.CALL:
            # With a context of its own, the call is not taken for part of the Ray call that began to listen.
            task = self._loop.create_task(self._answer(call, payload), context=Context())
            task.add_done_callback(partial(self._forget, call))
            self.calls[call] = task
        elif call in self.calls:
            self.calls[call].cancel()

    async def _answer(self, call: int, message: object) -> None:
        try:
            async with aclosing(self._handler(message)) as items:
                async for item in items:
                    self.send(Verb.ITEM, call, item)
        except BaseException as error:  # A Rust library's panic is no `Exception`, and its caller must be told too.
            self.send(Verb.FAIL, call, type(error).__name__)
            if isinstance(error, asyncio.CancelledError):
                raise
            logger.exception("A call failed.")
        else:
            self.send(Verb.END, call)

    def _forget(self, call: int, _: asyncio.Task[None]) -> None:
        del self.calls[call]
