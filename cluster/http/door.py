"""Lets a server that is shutting down refuse new inference calls, and learn when the open ones have ended."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.errors import ApiError
from cluster.http.error_replies import handle_api_error
from cluster.signals import ChangeSignal


class Door:
    """Counts the open calls, each from its first byte to the last of its reply."""

    def __init__(self) -> None:
        self.is_closed = False
        self._open_calls = 0
        self._call_ended = ChangeSignal()

    @contextmanager
    def admit(self) -> Iterator[None]:
        self._open_calls += 1
        try:
            yield
        finally:
            self._open_calls -= 1
            if self.is_closed:
                self._call_ended.announce()

    async def close(self) -> None:
        """Admit no more calls, and return once none is open."""
        self.is_closed = True
        while self._open_calls:
            await self._call_ended.next()


class DoorKeeper:
    """The middleware that takes calls through `door`. Once that is closed, it refuses `routes` and fails `/health`.

    The control routes and the metrics stay open, so that an operator can watch the last requests end.
    """

    def __init__(self, app: ASGIApp, door: Door, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._door = door
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif self._door.is_closed and (refusal := await self._refusal(Request(scope, receive))):
            await refusal(scope, receive, send)
        elif self._is_inference(scope):
            with self._door.admit():
                await self._app(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _is_inference(self, scope: Scope) -> bool:
        return any(route.matches(scope)[0] is Match.FULL for route in self._routes)

    async def _refusal(self, request: Request) -> Response | None:
        if self._is_inference(request.scope):
            error = ApiError(503, "shutting_down", "The server is shutting down.", retry_after=5)
            return await handle_api_error(request, error)
        if request.scope["path"].removeprefix(request.scope["root_path"]) == "/health":
            return JSONResponse({"status": "unavailable", "cause": "the server is shutting down"}, status_code=503)
        return None
