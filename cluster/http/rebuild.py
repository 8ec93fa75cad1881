"""The routes of a live rebuild, which resizes a model's KV cache and expert slots while it serves."""

import secrets
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from cluster.controller_link import ControllerLink
from cluster.errors import ApiError
from cluster.http import bodies
from cluster.http.access import AccessPolicy
from cluster.http.models import ModelHandles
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


class RebuildBody(bodies.StrictObject):
    """The sizes to change, and how to go about it. Each description is also that field's error message.

    The ranges of the sizes depend on the model and its devices, so the controller checks those.
    """

    num_tokens: int | None = Field(None, description=f"{_TOKENS}, at least max_model_len")
    num_pages: int | None = Field(None, description="a whole number of pages that hold at least max_model_len")
    swa_num_tokens: int | None = Field(None, description=f"{_TOKENS}, from the floor to the full pool")
    num_swa_pages: int | None = Field(None, description="a whole number, from the floor to the full pool")
    swa_full_tokens_ratio: float | None = Field(None, description="a number in (0, 1]")
    num_state_slots: int | None = Field(None, description="a whole number above max_running_requests")
    moe_cache_size: int | None = Field(None, description="a whole number, from the experts of one layer to all")
    max_prefill_length: int | None = Field(None, ge=1, lt=2**31, description="a whole number from 1")
    elastic: bool | None = Field(None, description="true or false")
    mode: Literal["wait", "preempt", "if_idle"] = Field("wait", description="wait, preempt or if_idle")
    timeout: float = Field(300, gt=0, le=86_400, description="a number of seconds above 0, up to 86400")
    dry_run: bool = Field(False, description="true or false")
    if_revision: int | None = Field(None, description="a whole number")


class CancelBody(bodies.StrictObject):
    """The model whose rebuild to cancel. It may be left out if only one model is configured."""

    model: str | None = None


def routes(models: ModelHandles, access: AccessPolicy, controller: ControllerLink) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/cache/rebuild")
    async def rebuild(request: Request) -> Response:
        access.check_control(request)
        values, _ = await bodies.read_with(request, bodies.OPERATOR, interpret=dict)
        name = models.check_name_or_only(values.pop("model", None))
        try:
            body = bodies.validate(values, RebuildBody)
        except ApiError as error:
            # A wrong field gets the same shape of reply as a size that the controller rejects.
            report = await controller.call("cache", name)
            return _reply(report | {"status": RebuildStatus.REJECTED, "error": error.message})
        rebuild_request = RebuildRequest(model=name, token=secrets.token_hex(8), **body.model_dump())
        return _reply(await controller.call("rebuild", rebuild_request))

    @router.post("/v1/cache/rebuild/cancel")
    async def cancel(request: Request) -> Response:
        access.check_control(request)
        body = await bodies.read(request, CancelBody)
        name = models.check_name_or_only(body.model)
        return JSONResponse(await controller.call("cancel_rebuild", name))

    return router


def _reply(report: dict[str, Any]) -> Response:
    return JSONResponse(report, status_code=HTTP_STATUS[report["status"]])
