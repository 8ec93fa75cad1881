"""Letting the pages of other origins call the inference routes, and no others."""

from collections.abc import Collection, Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.http import tolerance

_READABLE_HEADERS = (tolerance.HEADER, "x-muntin-replica", "x-should-retry", "retry-after")


class InferenceCors:
    def __init__(
        self, app: ASGIApp, origins: Collection[str], inference: Sequence[BaseRoute], control: Sequence[BaseRoute]
    ) -> None:
        self._app, self._inference, self._control = app, inference, control
        self._with_cors = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),  # the official clients send many of their own
            allow_private_network=True,
            expose_headers=_READABLE_HEADERS,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from_a_page = scope["type"] == "http" and any(name == b"origin" for name, _ in scope["headers"])
        # `/v1/models/load` is a control route, although it also reads as the card of a model named `load`.
        is_open = from_a_page and _is_among(self._inference, scope) and not _is_among(self._control, scope)
        await (self._with_cors if is_open else self._app)(scope, receive, send)


def _is_among(routes: Sequence[BaseRoute], scope: Scope) -> bool:
    """By its path, whatever its method."""
    return any(route.matches(scope)[0] is not Match.NONE for route in routes)
