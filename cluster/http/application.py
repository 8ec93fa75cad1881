"""The gateway's FastAPI application. It needs no running Ray, so tests can give it stand-ins.

Each module of routes returns an `APIRouter`, and they are joined here. `inference.py` has the path of a generation
request. A route refuses a request by raising `ApiError`, which is answered in the caller's protocol.
"""

from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from cluster.config import ClusterConfig
from cluster.controller_link import ControllerLink
from cluster.errors import ApiError
from cluster.http import changes, control, inference, model_cards, observation, openapi, pooling, rebuild, tokenization
from cluster.http.access import AccessPolicy, RequestRelease
from cluster.http.body_budget import BodyLeases
from cluster.http.cors import InferenceCors
from cluster.http.deployment_link import DeploymentLink
from cluster.http.door import Door, DoorKeeper
from cluster.http.error_replies import handle_api_error, handle_no_route
from cluster.http.models import ModelHandles
from cluster.http.traffic_view import TrafficView
from cluster.key_limits import KeyRefused
from cluster.lanes import Lanes


class GatewayApplication:
    """Builds `asgi`, and passes each later configuration on to the parts that depend on it."""

    def __init__(
        self,
        config: ClusterConfig,
        links: Mapping[str, DeploymentLink],
        controller: ControllerLink,
        traffic: TrafficView,
    ) -> None:
        self.door = Door()
        access = self.access = AccessPolicy(config, traffic.monitor)
        models = self._models = ModelHandles(config, links, on_resume=traffic.monitor.record_resume)

        inference_routers = [
            model_cards.routes(models, access, controller),
            inference.routes(models, access, traffic.monitor),
            pooling.routes(models, access, traffic.monitor),
            tokenization.routes(models, access),
        ]
        inference_routes = [route for router in inference_routers for route in router.routes]
        control_router = control.routes(models, access, controller, traffic)

        async def handle_refused_key(request: Request, error: KeyRefused) -> Response:
            traffic.monitor.record_refused_key(error.key_name, error.reason)
            return await handle_api_error(request, error)

        app = self.asgi = FastAPI(
            openapi_url=None,
            exception_handlers={
                ApiError: handle_api_error,
                KeyRefused: handle_refused_key,
                HTTPException: handle_no_route,
            },
        )
        app.state.lanes = Lanes()  # for large bodies
        app.add_middleware(RequestRelease)
        app.add_middleware(BodyLeases, budget=traffic.body_budget)
        app.add_middleware(DoorKeeper, door=self.door, routes=inference_routes)
        app.add_middleware(
            InferenceCors,
            origins=lambda: access.origins,
            inference_routes=inference_routes,
            control_routes=control_router.routes,
        )
        for router in inference_routers:
            app.include_router(router)
        app.include_router(control_router)
        app.include_router(changes.routes(access, controller))
        app.include_router(rebuild.routes(models, access, controller))
        app.include_router(observation.routes(models, traffic, access, controller))
        app.include_router(openapi.routes())

    def configure(self, config: ClusterConfig) -> None:
        self.access.configure(config)
        self._models.configure(config)
