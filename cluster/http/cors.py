"""CORS: lets web pages of other origins call the inference routes, and no other routes."""

from collections.abc import Collection, Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.http import tolerance

_READABLE_HEADERS = (tolerance.HEADER, "x-muntin-replica", "x-should-retry", "retry-after")


class InferenceCors:
    """Applies Starlette's CORS middleware to the inference routes only."""

    def __init__(
        self,
        app: ASGIApp,
        origins: Collection[str],
        inference_routes: Sequence[BaseRoute],
        control_routes: Sequence[BaseRoute],
    ) -> None:
        self._app = app
        self._inference_routes = inference_routes
        self._control_routes = control_routes
        self._with_cors = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),  # The official clients send many headers of their own.
            allow_private_network=True,
            expose_headers=_READABLE_HEADERS,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from_a_page = scope["type"] == "http" and any(name == b"origin" for name, _ in scope["headers"])
        if from_a_page and self._is_inference(scope):
            await self._with_cors(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _is_inference(self, scope: Scope) -> bool:
        # `/v1/models/load` is a control route, although it also reads as the card of a model named `load`.
        return _is_among(self._inference_routes, scope) and not _is_among(self._control_routes, scope)


def _is_among(routes: Sequence[BaseRoute], scope: Scope) -> bool:
    """Return whether the request's path matches one of `routes`, whatever its method."""
    return any(route.matches(scope)[0] is not Match.NONE for route in routes)
