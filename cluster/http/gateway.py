"""The Ray Serve ingress: one FastAPI application in front of every model's deployment.

Each module of routes returns an `APIRouter`, and `create_app` joins them. `inference.py` has the path of a generation
request. A route refuses a request by raising `ApiError`, which is answered here in the caller's protocol.
"""

import gc
from collections.abc import Collection
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from ray.serve.handle import DeploymentHandle
from starlette.exceptions import HTTPException

from cluster.config import DeployedConfig
from cluster.controller_link import ControllerLink
from cluster.errors import ApiError
from cluster.http import control, inference, model_cards, observation, openapi, rebuild, tokenization
from cluster.http.access import AccessPolicy
from cluster.http.cors import InferenceCors
from cluster.http.models import ModelHandles
from cluster.http.protocols import anthropic_replies, openai_replies
from cluster.http.traffic import TrafficMonitor
from workers import logs


class Gateway:
    """The Serve deployment that receives every HTTP request. `handles` has each model's deployment, by model name."""

    def __init__(self, deployment: DeployedConfig, handles: dict[str, DeploymentHandle[Any]]) -> None:
        logs.configure()
        self._models = ModelHandles(deployment.config, handles)
        self._controller = ControllerLink(deployment)
        self._allowed_origins = deployment.config.allowed_origins

    def __serve_build_asgi_app__(self) -> FastAPI:
        """Build the application. Serve calls this once, inside the replica."""
        app = create_app(self._models, self._controller, self._allowed_origins)
        gc.freeze()  # Later garbage collections skip all that start-up has allocated.
        return app


def create_app(
    models: ModelHandles, controller: ControllerLink, allowed_origins: Collection[str] | None = None
) -> FastAPI:
    """Return the application with all its routes. It needs no running Ray, so tests can pass stand-ins."""
    access = AccessPolicy(allowed_origins)
    traffic = TrafficMonitor(models.names)

    inference_routers = [
        model_cards.routes(models, access),
        inference.routes(models, access, traffic),
        tokenization.routes(models, access),
    ]
    control_router = control.routes(models, access, controller)

    app = FastAPI(openapi_url=None, exception_handlers={ApiError: _handle_api_error, HTTPException: _handle_no_route})
    app.add_middleware(
        InferenceCors,
        origins=access.origins,
        inference_routes=[route for router in inference_routers for route in router.routes],
        control_routes=control_router.routes,
    )
    for router in inference_routers:
        app.include_router(router)
    app.include_router(control_router)
    app.include_router(rebuild.routes(models, access, controller))
    app.include_router(observation.routes(traffic, access, controller))
    app.include_router(openapi.routes())
    return app


async def _handle_api_error(request: Request, error: ApiError) -> Response:
    """Answer with the error, in Anthropic's shape for Anthropic's clients and in OpenAI's for all others."""
    headers = {}
    if error.retry_after:
        headers["retry-after"] = str(error.retry_after)
    elif error.status == 503:
        headers["x-should-retry"] = "false"  # The official clients would otherwise retry any 5xx.
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"

    if "/v1/messages" in request.scope["path"] or "anthropic-version" in request.headers:
        body = anthropic_replies.error_body(error)
    else:
        body = openai_replies.error_body(error)
    return JSONResponse(body, status_code=error.status, headers=headers)


async def _handle_no_route(request: Request, error: HTTPException) -> Response:
    """Give Starlette's own 404 and 405 the shape of every other error."""
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
    response = await _handle_api_error(request, ApiError(error.status_code, "no_route", message))
    response.headers.update(error.headers or {})
    return response
