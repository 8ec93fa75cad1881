"""The control routes, and `/health`."""

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from cluster.controller_link import ControllerLink
from cluster.http import bodies
from cluster.http.access import Access
from cluster.http.models import Models

DEPLOYMENT_START_SECONDS = 60.0


class NamedModel(bodies.Body):
    model: str


def routes(models: Models, access: Access, controller: ControllerLink) -> APIRouter:
    router = APIRouter()

    async def named_model(request: Request) -> str:
        access.check_control(request)
        return models.check((await bodies.read(request, NamedModel)).model)

    @router.get("/health")
    async def health() -> Response:
        if causes := await models.pinned_obstacles():
            cause = "; ".join(f"model {name!r}: {cause}" for name, cause in causes.items())
            return JSONResponse({"status": "unavailable", "cause": cause}, 503)
        return JSONResponse({"status": "ok"})

    @router.get("/v1/cluster")
    async def cluster(request: Request) -> Response:
        access.check_control(request)
        return JSONResponse(await controller.call("cluster"))

    @router.post("/v1/models/load")
    async def load(request: Request) -> Response:
        name = await named_model(request)
        report, _ = await asyncio.gather(controller.call("load", name), models.obstacle(name, DEPLOYMENT_START_SECONDS))
        return JSONResponse(report)

    @router.post("/v1/models/unload")
    async def unload(request: Request) -> Response:
        return JSONResponse(await controller.call("unload", await named_model(request)))

    @router.get("/v1/cache/status")
    async def cache_status(request: Request, model: str | None = None) -> Response:
        access.check_control(request)
        return JSONResponse(await controller.call("cache", models.check_or_only(model)))

    return router
