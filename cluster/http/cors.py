"""CORS: lets web pages of other origins call the inference routes, and no other routes."""

from collections.abc import Callable, Collection, Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.http import tolerance

_READABLE_HEADERS = (tolerance.HEADER, "x-muntin-replica", "x-should-retry", "retry-after")


class InferenceCors:
    """Applies Starlette's CORS middleware to the inference routes only. `origins` may change at any time."""

    def __init__(
        self,
        app: ASGIApp,
        origins: Callable[[], Collection[str]],
        inference_routes: Sequence[BaseRoute],
        control_routes: Sequence[BaseRoute],
    ) -> None:
        self._app = app
        self._inference_routes = inference_routes
        self._control_routes = control_routes
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from_a_page = scope["type"] == "http" and any(name == b"origin" for name, _ in scope["headers"])
        app = self._with_cors() if from_a_page and self._is_inference(scope) else self._app
        await app(scope, receive, send)

    def _with_cors(self) -> ASGIApp:
        return CORSMiddleware(
            self._app,
            allow_origins=self._origins(),
            allow_methods=("GET", "POST"),
            allow_headers=("*",),  # The official clients send many headers of their own.
            allow_private_network=True,
            expose_headers=_READABLE_HEADERS,
        )

    def _is_inference(self, scope: Scope) -> bool:
        """Go by the method too, since `POST /v1/models` is a control route. A preflight names its call's method."""
        if scope["method"] == "OPTIONS":
            scope = {**scope, "method": Headers(scope=scope).get("access-control-request-method")}
        # `/v1/models/load` is a control route, although it also reads as the card of a model named `load`.
        is_control = any(route.matches(scope)[0] is not Match.NONE for route in self._control_routes)
        return not is_control and any(route.matches(scope)[0] is Match.FULL for route in self._inference_routes)
