"""The monitoring routes: `/metrics`, and the dashboard with its data."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import suppress
from importlib.resources import files
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse

from cluster.controller_link import ControllerLink
from cluster.errors import ApiError
from cluster.http import metrics, traffic_reports
from cluster.http.access import AccessPolicy
from cluster.http.models import ModelHandles
from cluster.http.traffic_view import TrafficView
from cluster.tallies import BUCKET_SECONDS, ClusterTraffic, Tallies

SCRAPE_TIMEOUT_SECONDS = 5.0

T = TypeVar("T")

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def routes(models: ModelHandles, traffic: TrafficView, access: AccessPolicy, controller: ControllerLink) -> APIRouter:
    router = APIRouter()
    # Writing the series' names once now spares the first scrape most of its time.
    metrics.write(
        models=models.names, gateways=traffic.gateways, traffic=ClusterTraffic(Tallies(), loads=[]), overview=None
    )
    assets = {file.name: file.read_bytes() for file in (files("cluster") / "dashboard").iterdir() if file.is_file()}

    async def overview() -> dict[str, Any]:
        """Fetch the controller's overview, and note its queue lengths in the histories, which have no other source."""
        report: dict[str, Any] = await controller.call("overview")
        for model in report["models"]:
            if replicas := model["cache"]["replicas"]:
                waiting = sum(replica["waiting"] for replica in replicas)
                traffic.monitor.tallies.note_peak(time.time(), (model["name"], "waiting"), waiting)
        return report

    def asset(name: str) -> Response:
        if name not in assets:
            raise ApiError(404, "no_route", "The dashboard has no such file.")
        extension = name.rpartition(".")[2]
        return Response(assets[name], media_type=_MEDIA_TYPES[extension], headers=_PAGE_HEADERS)

    @router.get("/metrics")
    async def scrape() -> Response:
        report, figures = await asyncio.gather(_if_answered(overview()), _if_answered(traffic.read(with_history=False)))
        text = metrics.write(
            models=models.names,
            gateways=traffic.gateways,
            traffic=figures,
            overview=report,
            targets=models.targets.values(),
        )
        return Response(text, media_type=metrics.MEDIA_TYPE)

    @router.get("/dashboard")
    async def dashboard_page() -> Response:
        return asset("index.html")

    @router.get("/")
    async def root() -> Response:
        return RedirectResponse("dashboard")

    @router.get("/dashboard/access")
    async def dashboard_access() -> Response:
        return JSONResponse(access.required_keys())

    @router.get("/dashboard/data")
    async def dashboard_data(request: Request) -> Response:
        access.check_control(request)
        report, memory_history = await asyncio.gather(overview(), controller.call("memory_history"))
        report["memory_history"] = memory_history
        figures = await traffic.read(with_history=True)
        now = time.time()
        report["gateways"] = traffic.count_gateways(figures)
        report["keys"] = traffic_reports.key_reports(figures.tallies.totals)
        listed = [model["name"] for model in report["models"]]  # The controller hears of a change first.
        history = figures.tallies.history([*models.names, *listed], now)
        return JSONResponse(report | {"time": now, "bucket_seconds": BUCKET_SECONDS, "history": history})

    @router.get("/dashboard/{name}")
    async def dashboard_file(name: str) -> Response:
        return asset(name)

    return router


async def _if_answered(question: Awaitable[T]) -> T | None:
    """Return the controller's answer, or None if it gives none in time for a scrape."""
    with suppress(TimeoutError, ApiError):
        return await asyncio.wait_for(question, SCRAPE_TIMEOUT_SECONDS)
    return None
