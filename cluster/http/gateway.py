"""The Ray Serve ingress: one FastAPI application in front of every model's deployment.

Each module of routes returns an `APIRouter`, and `create_app` joins them. `inference.py` has the path of a generation
request. A route refuses a request by raising `ApiError`, which is answered here in the caller's protocol.
"""

import asyncio
import gc
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import ray
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle
from starlette.exceptions import HTTPException

from cluster.config import ClusterConfig, DeployedConfig
from cluster.controller_link import ControllerLink
from cluster.errors import ApiError
from cluster.http import control, inference, model_cards, observation, openapi, rebuild, tokenization
from cluster.http.access import AccessPolicy
from cluster.http.body_budget import BodyLeases
from cluster.http.cors import InferenceCors
from cluster.http.deployment_link import DeploymentLink, DeploymentLinks
from cluster.http.listener import Listener, options_from_serve, route_prefix_from_serve
from cluster.http.models import ModelHandles
from cluster.http.protocols import anthropic_replies, openai_replies
from cluster.http.traffic_view import TrafficView
from cluster.identity import ON_THE_HEAD
from cluster.lanes import Lanes
from cluster.signals import background
from workers import logs

UNREADY_SECONDS = 3.0
"""How long one of several gateways fails `/-/healthz` before it stops accepting, so that a load balancer can notice."""

FOLLOW_SECONDS = 4.0
"""How often a gateway looks for changes that Serve makes without replacing it at once."""

ASK_HEAD_SECONDS = 120.0


class Gateway:
    """The Serve deployment that receives every HTTP request. `handles` has the model deployments, by their names."""

    async def __init__(  # type: ignore[misc]
        self, deployment: DeployedConfig, handles: dict[str, DeploymentHandle[Any]]
    ) -> None:
        logs.configure()
        config = deployment.config
        self._deployment = deployment
        self._listener: Listener | None = None
        if config.gateways > 1:
            await _check_keys_against_head()
        self._controller = ControllerLink(deployment)
        self._traffic = TrafficView(config.gateways, self._controller)
        self._links = DeploymentLinks(config, handles)
        self._app = create_app(config, self._links.by_model, self._controller, self._traffic)
        gc.freeze()  # Later garbage collections skip all that start-up has allocated.

        if options := await options_from_serve():
            listener = Listener(self._app, options)
            await listener.start()
            self._listener = listener
            self._following_serve = background(self._follow_serve(listener))
        background(self._follow_controller())
        self._traffic.start()

    def __serve_build_asgi_app__(self) -> FastAPI:
        """Return the application, for the requests that come through Serve's proxy."""
        return self._app

    async def __del__(self) -> None:
        """Finish the open requests. Serve awaits this before it ends a replica."""
        self._traffic.is_ready = False
        if self._listener:
            self._following_serve.cancel()
            if self._deployment.config.gateways > 1:
                self._listener.is_leaving = True
                await asyncio.sleep(UNREADY_SECONDS)
            await self._listener.stop()
        await self._traffic.stop()

    async def _follow_serve(self, listener: Listener) -> None:
        """Adopt a changed `route_prefix`, for which Serve restarts no replica."""
        while True:
            await asyncio.sleep(FOLLOW_SECONDS)
            with suppress(TimeoutError, RayError):
                listener.route_prefix = await route_prefix_from_serve() or listener.route_prefix

    async def _follow_controller(self) -> None:
        """Follow models to other deployments, and have the controller hold a lone gateway's port.

        With several gateways it must not hold the port, since the head may have none to accept from it.
        """
        is_alone = self._deployment.config.gateways == 1
        while True:
            with suppress(ApiError, RayError):
                if self._listener and not self._listener.is_leaving:
                    name = self._listener.socket_name if is_alone else None
                    await self._controller.call("hold_socket", name, self._deployment.built_at)
                self._links.follow(await self._controller.call("pinned"))
            await asyncio.sleep(FOLLOW_SECONDS)


async def _check_keys_against_head() -> None:
    """Refuse to start on a node that lacks a key which the head has, since this gateway would admit anyone."""

    def required_keys() -> dict[str, bool]:
        return AccessPolicy().required_keys()

    task: Any = ray.remote(num_cpus=0, resources=ON_THE_HEAD, max_calls=1)(required_keys)
    on_head = await asyncio.wait_for(task.remote(), ASK_HEAD_SECONDS)
    for key, variable in {"api_key": "MUNTIN_API_KEYS", "admin_key": "MUNTIN_ADMIN_KEY"}.items():
        if on_head[key] and not required_keys()[key]:
            node = ray.util.get_node_ip_address()
            raise RuntimeError(
                f"{variable} is set on the head, but not on node {node}. With several gateways, set it on every node."
            )


def create_app(
    config: ClusterConfig, links: Mapping[str, DeploymentLink], controller: ControllerLink, traffic: TrafficView
) -> FastAPI:
    """Return the application with all its routes. It needs no running Ray, so tests can pass stand-ins."""
    access = AccessPolicy(config.allowed_origins)
    models = ModelHandles(config, links, on_resume=traffic.monitor.record_resume)

    inference_routers = [
        model_cards.routes(models, access),
        inference.routes(models, access, traffic.monitor),
        tokenization.routes(models, access),
    ]
    control_router = control.routes(models, access, controller, traffic)

    app = FastAPI(openapi_url=None, exception_handlers={ApiError: _handle_api_error, HTTPException: _handle_no_route})
    app.state.lanes = Lanes()  # for large bodies
    app.add_middleware(BodyLeases, budget=traffic.body_budget)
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
    app.include_router(observation.routes(models.names, traffic, access, controller))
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
