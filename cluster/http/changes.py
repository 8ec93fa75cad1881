"""The control routes that change a running server's configuration, and the one that reads it."""

import secrets
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from cluster.config import ConfigError, parse, parse_model
from cluster.controller_link import ControllerLink
from cluster.errors import invalid
from cluster.http import bodies
from cluster.http.access import AccessPolicy
from cluster.http.listener import address_from_serve
from cluster.serving.messages import Json

T = TypeVar("T")

MAX_MESSAGE_CHARACTERS = 4000
"""A refusal quotes the wrong values, which may be as long as a body."""


def routes(access: AccessPolicy, controller: ControllerLink) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/models")
    async def add_model(request: Request) -> Response:
        access.check_control(request)
        ignore_room = _switch(request, "ignore_room")
        model = await _read_keys(request, parse_model)
        report = await controller.call("add_model", model, secrets.token_hex(8), ignore_room)
        return JSONResponse(report, status_code=201)

    @router.delete("/v1/models/{name:path}")
    async def remove_model(request: Request, name: str) -> Response:
        access.check_control(request)
        await controller.call("remove_model", name, secrets.token_hex(8))
        return JSONResponse({"id": name, "object": "model", "deleted": True})

    @router.put("/v1/config")
    async def apply_config(request: Request) -> Response:
        access.check_control(request)
        ignore_room = _switch(request, "ignore_room")
        config = await _read_keys(request, parse)
        return JSONResponse(await controller.call("apply", config, ignore_room))

    @router.get("/v1/config")
    async def live_config(request: Request) -> Response:
        access.check_control(request)
        address = await address_from_serve() if _switch(request, "with_address") else {}
        return JSONResponse(address | await controller.call("live_config"))

    return router


async def _read_keys(request: Request, parser: Callable[[Any], T]) -> T:
    def interpret(values: Json) -> T:
        try:
            return parser(values)
        except ConfigError as error:
            raise invalid(None, str(error)[:MAX_MESSAGE_CHARACTERS]) from None

    keys, _ = await bodies.read_with(request, bodies.OPERATOR, interpret)
    return keys


def _switch(request: Request, name: str) -> bool:
    value = request.query_params.get(name, "false").lower()
    if value not in ("true", "false"):
        raise invalid(name, f"{name} must be true or false.")
    return value == "true"
