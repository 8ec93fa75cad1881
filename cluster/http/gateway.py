"""The Serve ingress."""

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
from cluster.http import control, inference, observation, openapi, rebuild
from cluster.http.access import Access
from cluster.http.cors import InferenceCors
from cluster.http.models import Models
from cluster.http.protocols import anthropic_replies, openai_replies
from cluster.http.traffic import Traffic
from workers import logs


class Gateway:
    def __init__(self, deployment: DeployedConfig, handles: dict[str, DeploymentHandle[Any]]) -> None:
        logs.configure()
        self._models, self._controller = Models(deployment.config, handles), ControllerLink(deployment)
        self._allowed_origins = deployment.config.allowed_origins

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = application(self._models, self._controller, self._allowed_origins)
        gc.freeze()
        return app


def application(models: Models, controller: ControllerLink, allowed_origins: Collection[str] | None = None) -> FastAPI:
    access, traffic = Access(allowed_origins), Traffic(models.names)
    app = FastAPI(openapi_url=None, exception_handlers={ApiError: _refuse, HTTPException: _no_route})
    inference_routes, control_routes = (
        inference.routes(models, access, traffic),
        control.routes(models, access, controller),
    )
    app.add_middleware(
        InferenceCors, origins=access.origins, inference=inference_routes.routes, control=control_routes.routes
    )
    app.include_router(inference_routes)
    app.include_router(control_routes)
    app.include_router(rebuild.routes(models, access, controller))
    app.include_router(observation.routes(traffic, access, controller))
    app.include_router(openapi.routes())
    return app


async def _refuse(request: Request, error: ApiError) -> Response:
    headers = {"retry-after": str(error.retry_after)} if error.retry_after else {}
    if error.status == 503 and not error.retry_after:
        headers["x-should-retry"] = "false"  # the official clients would otherwise retry any 5xx
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    anthropic = "/v1/messages" in request.scope["path"] or "anthropic-version" in request.headers
    return JSONResponse((anthropic_replies if anthropic else openai_replies).error_body(error), error.status, headers)


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
    response = await _refuse(request, ApiError(error.status_code, "no_route", message))
    response.headers.update(error.headers or {})
    return response
