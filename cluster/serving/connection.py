"""A deployment's connection to one group: submits requests to its leader, and brings their tokens back."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Awaitable

from ray.exceptions import RayError

from cluster.signals import background
from cluster.state import Route
from workers.messages import Request, RequestOutput


class NotTaken(Exception):
    """The group did not accept the request: it is draining, or was gone before the request reached it."""


class GroupLost(Exception):
    """The group died, or was stopped, with the request unfinished."""


class GroupConnection:
    """Streams requests from one group. A single `collect` call at a time brings back the outputs of all of them."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self._client_id = secrets.token_hex(8)
        # The outputs of each request in flight, by its id. None in a queue means that the group is lost.
        self._inboxes: dict[str, asyncio.Queue[RequestOutput | None]] = {}
        self._collecting: asyncio.Task[None] | None = None

    @property
    def in_flight(self) -> int:
        return len(self._inboxes)

    async def stream(self, request: Request) -> AsyncGenerator[RequestOutput, None]:
        """Submit the request and yield its outputs. Closing the generator early cancels the request."""
        inbox: asyncio.Queue[RequestOutput | None] = asyncio.Queue()
        self._inboxes[request.id] = inbox
        accepted = self.route.leader.submit.remote(self._client_id, request)
        finished = False
        try:
            if self._collecting is None or self._collecting.done():
                self._collecting = background(self._collect())
            try:
                if not await accepted:
                    raise NotTaken
            except RayError as error:
                raise NotTaken from error
            while not finished:
                output = await inbox.get()
                if output is None:
                    raise GroupLost
                finished = output.finish is not None
                yield output
        finally:
            del self._inboxes[request.id]
            if not finished:
                background(self._cancel(request.id, accepted))

    async def _cancel(self, request_id: str, accepted: Awaitable[bool]) -> None:
        """Cancel a request once its submission is answered. Sent at once, it could overtake a long prompt."""
        await asyncio.gather(accepted, return_exceptions=True)
        self.route.leader.cancel.remote(request_id)

    async def _collect(self) -> None:
        """Deliver the group's outputs to their inboxes, for as long as any request is in flight."""
        try:
            while self._inboxes:
                for output in await self.route.leader.collect.remote(self._client_id):
                    if inbox := self._inboxes.get(output.request_id):
                        inbox.put_nowait(output)
        except RayError:
            for inbox in self._inboxes.values():
                inbox.put_nowait(None)
