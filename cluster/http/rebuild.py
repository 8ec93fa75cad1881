"""The routes of a live rebuild."""

import secrets
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from cluster.controller_link import ControllerLink
from cluster.errors import ApiError
from cluster.http import bodies
from cluster.http.access import Access
from cluster.http.models import Models
from cluster.rebuild_request import RebuildRequest, RebuildStatus

HTTP_STATUS = {
    RebuildStatus.OK: 200,
    RebuildStatus.DRY_RUN: 200,
    RebuildStatus.BUSY: 409,
    RebuildStatus.STALE: 409,
    RebuildStatus.REJECTED: 422,
    RebuildStatus.ROLLED_BACK: 503,
    RebuildStatus.TIMEOUT: 504,
}

_TOKENS = "a multiple of the page size"


class RebuildBody(bodies.Body):
    """The ranges of sizes depend on the model and its devices, so the controller checks them."""

    num_tokens: int | None = Field(None, description=f"{_TOKENS}, at least max_model_len")
    num_pages: int | None = Field(None, description="a whole number of pages that hold at least max_model_len")
    swa_num_tokens: int | None = Field(None, description=f"{_TOKENS}, from the floor to the full pool")
    num_swa_pages: int | None = Field(None, description="a whole number, from the floor to the full pool")
    swa_full_tokens_ratio: float | None = Field(None, description="a number in (0, 1]")
    max_prefill_length: int | None = Field(None, ge=1, lt=2**31, description="a whole number from 1")
    mode: Literal["wait", "preempt", "if_idle"] = Field("wait", description="wait, preempt or if_idle")
    timeout: float = Field(300, gt=0, le=86_400, description="a number of seconds above 0, up to 86400")
    dry_run: bool = Field(False, description="true or false")
    if_revision: int | None = Field(None, description="a whole number")


class CancelBody(bodies.Body):
    model: str | None = None


def routes(models: Models, access: Access, controller: ControllerLink) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/cache/rebuild")
    async def rebuild(request: Request) -> Response:
        access.check_control(request)
        values = await bodies.read_object(request)
        name = models.check_or_only(values.pop("model", None))
        try:
            body = bodies.validate(values, RebuildBody)
        except ApiError as error:
            return _reply(
                await controller.call("cache", name) | {"status": RebuildStatus.REJECTED, "error": error.message}
            )
        return _reply(await controller.call("rebuild", RebuildRequest(name, secrets.token_hex(8), **body.model_dump())))

    @router.post("/v1/cache/rebuild/cancel")
    async def cancel(request: Request) -> Response:
        access.check_control(request)
        name = models.check_or_only((await bodies.read(request, CancelBody)).model)
        return JSONResponse(await controller.call("cancel_rebuild", name))

    return router


def _reply(report: dict[str, Any]) -> Response:
    return JSONResponse(report, HTTP_STATUS[report["status"]])
