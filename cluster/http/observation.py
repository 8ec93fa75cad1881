"""The monitoring routes: `/metrics`, and the dashboard with its data."""

import asyncio
import time
from contextlib import suppress
from importlib.resources import files
from typing import Any

import prometheus_client
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse

from cluster.controller_link import ControllerLink
from cluster.errors import ApiError
from cluster.http.access import AccessPolicy
from cluster.http.metrics import OverviewCollector
from cluster.http.traffic import BUCKET_SECONDS, TrafficMonitor

SCRAPE_TIMEOUT_SECONDS = 5.0

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def routes(traffic: TrafficMonitor, access: AccessPolicy, controller: ControllerLink) -> APIRouter:
    router = APIRouter()
    prometheus_client.disable_created_metrics()
    assets = {file.name: file.read_bytes() for file in (files("cluster") / "dashboard").iterdir() if file.is_file()}

    async def overview() -> dict[str, Any]:
        """Fetch the controller's overview, and note its queue lengths in the histories, which have no other source."""
        report: dict[str, Any] = await controller.call("overview")
        for model in report["models"]:
            if history := traffic.histories.get(model["name"]):
                waiting = sum(replica["waiting"] for replica in model["cache"]["replicas"])
                bucket = history.bucket_at(time.time())
                bucket["waiting"] = max(bucket["waiting"], waiting)
        return report

    def asset(name: str) -> Response:
        if name not in assets:
            raise ApiError(404, "no_route", "The dashboard has no such file.")
        extension = name.rpartition(".")[2]
        return Response(assets[name], media_type=_MEDIA_TYPES[extension], headers=_PAGE_HEADERS)

    @router.get("/metrics")
    async def metrics() -> Response:
        report = None
        with suppress(TimeoutError, ApiError):
            report = await asyncio.wait_for(overview(), SCRAPE_TIMEOUT_SECONDS)
        request_series = prometheus_client.generate_latest(traffic.registry)
        cluster_series = prometheus_client.generate_latest(OverviewCollector(report))
        return Response(request_series + cluster_series, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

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
        report = await overview()
        now = time.time()
        histories = {name: history.report(now) for name, history in traffic.histories.items()}
        return JSONResponse(report | {"time": now, "bucket_seconds": BUCKET_SECONDS, "history": histories})

    @router.get("/dashboard/{name}")
    async def dashboard_file(name: str) -> Response:
        return asset(name)

    return router
