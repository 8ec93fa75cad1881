"""The control routes that change a running server's configuration, and the one that reads it."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import Field

from cluster.config import AdapterConfig, ConfigError, parse, parse_adapter, parse_model
from cluster.controller_link import ControllerLink
from cluster.errors import invalid
from cluster.http import bodies
from cluster.http.access import AccessPolicy
from cluster.http.listener import address_from_serve
from cluster.serving.messages import Json

T = TypeVar("T")

MAX_MESSAGE_CHARACTERS = 4000
"""A refusal quotes the wrong values, which may be as long as a body."""


class NewAdapter(bodies.StrictObject):
    """A LoRA adapter to add while its base model serves. Each description is also that field's error message."""

    model: str = Field(description="a hub id or a folder, with a PEFT LoRA adapter")
    name: str | None = Field(None, description="one line of text")
    model_revision: str | None = Field(None, description="a branch, tag or commit, as text")
    base_model: str | None = Field(None, description="the name of a model")
    replace: bool = Field(False, description="true or false")


class VllmAdapterName(bodies.StrictObject):
    """An adapter to remove, in vLLM's words."""

    lora_name: str = Field(description="one line of text")
    lora_int_id: int | None = Field(None, description="a whole number, which is ignored")


class VllmNewAdapter(bodies.StrictObject):
    """An adapter to add, in vLLM's words."""

    lora_name: str = Field(description="one line of text")
    lora_path: str = Field(description="a hub id or a folder, with a PEFT LoRA adapter")
    load_inplace: bool = Field(False, description="true or false")
    base_model: str | None = Field(None, description="the name of a model")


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

    @router.post("/v1/adapters")
    async def add_adapter(request: Request) -> Response:
        access.check_control(request)
        body = await bodies.read(request, NewAdapter)
        adapter = _parse(parse_adapter, body.model_dump(include=set(AdapterConfig.model_fields)))
        report = await controller.call("add_adapter", adapter, body.base_model, body.replace, secrets.token_hex(8))
        return JSONResponse(report, status_code=201)

    @router.delete("/v1/adapters/{name:path}")
    async def remove_adapter(request: Request, name: str) -> Response:
        access.check_control(request)
        await controller.call("remove_adapter", name, secrets.token_hex(8))
        return JSONResponse({"id": name, "object": "model", "deleted": True})

    @router.post("/v1/load_lora_adapter")
    async def load_lora_adapter(request: Request) -> Response:
        access.check_control(request)
        body = await bodies.read(request, VllmNewAdapter)
        adapter = _parse(parse_adapter, {"name": body.lora_name, "model": body.lora_path})
        await controller.call("add_adapter", adapter, body.base_model, body.load_inplace, secrets.token_hex(8))
        return PlainTextResponse(f"Success: added adapter {adapter.name!r}.")

    @router.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter(request: Request) -> Response:
        access.check_control(request)
        body = await bodies.read(request, VllmAdapterName)
        await controller.call("remove_adapter", body.lora_name, secrets.token_hex(8))
        return PlainTextResponse(f"Success: removed adapter {body.lora_name!r}.")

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
    keys, _ = await bodies.read_with(request, bodies.OPERATOR, partial(_parse, parser))
    return keys


def _parse(parser: Callable[[Any], T], values: Json) -> T:
    try:
        return parser(values)
    except ConfigError as error:
        raise invalid(None, str(error)[:MAX_MESSAGE_CHARACTERS]) from None


def _switch(request: Request, name: str) -> bool:
    value = request.query_params.get(name, "false").lower()
    if value not in ("true", "false"):
        raise invalid(name, f"{name} must be true or false.")
    return value == "true"
