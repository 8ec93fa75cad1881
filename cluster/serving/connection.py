"""A deployment's connection to one group: sends requests to its rank 0, and brings their tokens back."""

import asyncio
import logging
from array import array
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace

from ray.exceptions import RayError

from cluster.signals import background
from cluster.state import Route
from workers.messages import PoolingRequest, Request, RequestOutput
from workers.model.weights_identity import WeightsIdentity
from workers.rpc.client import PeerLost, RpcClient
from workers.server.actor import Entrance

logger = logging.getLogger("muntin")

ENTRANCE_SECONDS = 10.0
"""How long rank 0 may take to say where it listens."""


class NotTaken(Exception):
    """The group did not accept the request: it is draining, or was gone before the request was sent."""


class GroupLost(Exception):
    """The group died, fell silent or was stopped, with the request unfinished."""


class GroupConnection:
    """Streams requests from one group. All of them share one TCP connection, which is opened again if it breaks."""

    _weights: WeightsIdentity

    def __init__(self, route: Route) -> None:
        self.route = route
        self.in_flight = 0
        self.unreachable: str | None = None  # why the last try failed, if the group answered Ray but not its port
        self._client: RpcClient | None = None
        self._connecting: asyncio.Task[None] | None = None

    @contextmanager
    def place(self) -> Iterator[None]:
        """Count a request against this group from the moment that the router has chosen it."""
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    async def open(self) -> WeightsIdentity:
        """Connect if need be, and return the identity of the group's weights. Raise `NotTaken` if it cannot."""
        if not self._is_open():
            await asyncio.shield(self.start_connecting())
            if not self._is_open():
                raise NotTaken
        return self._weights

    def start_connecting(self) -> asyncio.Task[None]:
        """Return the attempt to connect that is under way, or else a new one."""
        if self._connecting is None or self._connecting.done():
            self._connecting = background(self._connect())
        return self._connecting

    async def stream(self, request: Request | PoolingRequest) -> AsyncGenerator[RequestOutput, None]:
        """Send the request and yield its outputs. Call `open` first. Closing the generator early cancels it."""
        assert self._client
        if isinstance(request, Request):
            request = replace(request, prompt=array("i", request.prompt))  # The engine then copies it in one piece.
        try:
            async with aclosing(self._client.stream(request)) as outputs:
                async for output in outputs:
                    yield output
                    if output.finish:
                        return
        except PeerLost as error:
            raise GroupLost from error
        raise NotTaken  # A draining group ends the call without any output.

    def _is_open(self) -> bool:
        return self._client is not None and self._client.usable

    async def _connect(self) -> None:
        try:
            entrance: Entrance = await asyncio.wait_for(self.route.leader.entrance.remote(), ENTRANCE_SECONDS)
            self._weights = entrance.weights
            self._client = await RpcClient.connect(entrance.endpoint)
            self.unreachable = None
        except PeerLost as error:
            self.unreachable = f"group {self.route.group} answers Ray, but {error}"
            logger.warning("The %s.", self.unreachable)
        except (RayError, TimeoutError):  # Its node agent will report it.
            self.unreachable = None
