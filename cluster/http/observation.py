"""The routes through which operators watch: `/metrics`, and the dashboard with its data."""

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
from cluster.http.access import Access
from cluster.http.metrics import Overview
from cluster.http.traffic import BUCKET_SECONDS, Traffic

SCRAPE_SECONDS = 5.0

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def routes(traffic: Traffic, access: Access, controller: ControllerLink) -> APIRouter:
    router = APIRouter()
    prometheus_client.disable_created_metrics()
    assets = {file.name: file.read_bytes() for file in (files("cluster") / "dashboard").iterdir() if file.is_file()}

    async def overview() -> dict[str, Any]:
        report: dict[str, Any] = await controller.call("overview")
        for model in report["models"]:
            if history := traffic.histories.get(model["name"]):  # the queue is known only when someone looks
                sums = history.at(time.time())
                sums["waiting"] = max(
                    sums["waiting"], sum(replica["waiting"] for replica in model["cache"]["replicas"])
                )
        return report

    def asset(name: str) -> Response:
        if name not in assets:
            raise ApiError(404, "no_route", "The dashboard has no such file.")
        return Response(assets[name], media_type=_TYPES[name.rpartition(".")[2]], headers=_PAGE_HEADERS)

    @router.get("/metrics")
    async def metrics() -> Response:
        report = None
        with suppress(TimeoutError, ApiError):
            report = await asyncio.wait_for(overview(), SCRAPE_SECONDS)
        text = b"".join(map(prometheus_client.generate_latest, (traffic.registry, Overview(report))))
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    @router.get("/dashboard")
    async def page() -> Response:
        return asset("index.html")

    @router.get("/")
    async def root() -> Response:
        return RedirectResponse("dashboard")

    @router.get("/dashboard/access")
    async def what_is_needed() -> Response:
        return JSONResponse(access.needs())

    @router.get("/dashboard/data")
    async def data(request: Request) -> Response:
        access.check_control(request)
        report, now = await overview(), time.time()
        history = {name: history.report(now) for name, history in traffic.histories.items()}
        return JSONResponse(report | {"time": now, "bucket_seconds": BUCKET_SECONDS, "history": history})

    @router.get("/dashboard/{name}")
    async def file(name: str) -> Response:
        return asset(name)

    return router
