"""The control routes, which pass an operator's calls on to the controller, and `/health`."""

import asyncio
import time

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from cluster.controller_link import ControllerLink
from cluster.http import bodies, traffic_reports
from cluster.http.access import AccessPolicy
from cluster.http.models import ModelHandles
from cluster.http.traffic_view import TrafficView

TOKENIZER_SECONDS = 60.0


class NamedModel(bodies.StrictObject):
    """The model to load or unload."""

    model: str


def routes(models: ModelHandles, access: AccessPolicy, controller: ControllerLink, traffic: TrafficView) -> APIRouter:
    router = APIRouter()

    async def read_model_name(request: Request) -> str:
        body = await bodies.read(request, NamedModel)
        return models.check_base_name(body.model)

    @router.get("/health")
    async def health() -> Response:
        if reasons := await models.pinned_unavailable_reasons():
            cause = "; ".join(f"model {name!r}: {reason}" for name, reason in reasons.items())
            return JSONResponse({"status": "unavailable", "cause": cause}, status_code=503)
        return JSONResponse({"status": "ok"})

    @router.get("/v1/cluster")
    async def cluster(request: Request) -> Response:
        access.check_control(request)
        report = await controller.call("cluster")
        figures = await traffic.read(with_history=True)
        by_model = traffic_reports.model_traffic(figures, [model["name"] for model in report["models"]], time.time())
        for model in report["models"]:
            model["traffic"] = by_model[model["name"]]
        return JSONResponse(report | {"gateways": traffic.count_gateways(figures)})

    @router.post("/v1/models/load")
    async def load(request: Request) -> Response:
        access.check_control(request)
        name = await read_model_name(request)
        # Asking the model's deployment makes it read the tokenizer while the weights are being loaded.
        report, _ = await asyncio.gather(
            controller.call("load", name),
            models.unavailable_reason(name, timeout=TOKENIZER_SECONDS),
        )
        return JSONResponse(report)

    @router.post("/v1/models/unload")
    async def unload(request: Request) -> Response:
        access.check_control(request)
        name = await read_model_name(request)
        return JSONResponse(await controller.call("unload", name))

    @router.get("/v1/cache/status")
    async def cache_status(request: Request, model: str | None = None) -> Response:
        access.check_control(request)
        name = models.check_name_or_only(model)
        return JSONResponse(await controller.call("cache", name))

    return router
