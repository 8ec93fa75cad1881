"""The OpenAPI document. Routes read their own bodies, so FastAPI cannot write it; the bodies' own classes do."""

import asyncio
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from pydantic import TypeAdapter

from cluster.http import tolerance
from cluster.http.control import NamedModel
from cluster.http.protocols import shapes
from cluster.http.protocols.anthropic_requests import CountBody, MessagesBody
from cluster.http.protocols.fields import GenerationBody
from cluster.http.protocols.openai_requests import ChatBody, CompletionBody
from cluster.http.protocols.responses_requests import ResponsesBody
from cluster.http.protocols.token_requests import Detokenize, TokenizeChat, TokenizeText
from cluster.http.rebuild import HTTP_STATUS, CancelBody, RebuildBody
from cluster.serving.messages import Json

_SECURITY: dict[str, list[Json]] = {
    "inference": [{"apiKey": []}, {"apiKeyHeader": []}],
    "control": [{"adminKey": []}],
    "open": [],
}
_SCHEMES = {
    "apiKey": {"type": "http", "scheme": "bearer", "description": "One of MUNTIN_API_KEYS, if that is set."},
    "apiKeyHeader": {"type": "apiKey", "in": "header", "name": "x-api-key", "description": "The same key."},
    "adminKey": {"type": "http", "scheme": "bearer", "description": "MUNTIN_ADMIN_KEY, if that is set."},
}
_TEXT = {"schema": {"type": "string"}}


class Rebuild(RebuildBody, CancelBody):
    pass


@dataclass(frozen=True)
class Operation:
    """With a body it is a POST, and without one a GET."""

    path: str
    summary: str
    body: Any = None
    reply: Any = Json  # None for plain text
    other_replies: frozenset[int] = frozenset()  # statuses that may come with a reply in place of an error
    parameter: Json = field(default_factory=dict)


OPERATIONS = {
    "inference": [
        Operation("/v1/models", "Every configured model", reply=shapes.ModelList),
        Operation(
            "/v1/models/{name}",
            "One model",
            reply=shapes.ModelCard,
            parameter={"name": "name", "in": "path", "required": True},
        ),
        Operation("/v1/completions", "OpenAI's completions", CompletionBody, shapes.Completion),
        Operation("/v1/chat/completions", "OpenAI's chat completions", ChatBody, shapes.ChatCompletion),
        Operation("/v1/responses", "OpenAI's Responses, without stored state", ResponsesBody, shapes.Response),
        Operation("/v1/messages", "Anthropic's messages", MessagesBody, shapes.Message),
        Operation("/v1/messages/count_tokens", "The length of such a prompt", CountBody, shapes.TokenCount),
        Operation("/tokenize", "The tokens of a text or a chat", TokenizeText | TokenizeChat, shapes.Tokenized),
        Operation("/detokenize", "The text of tokens", Detokenize, shapes.Detokenized),
    ],
    "control": [
        Operation("/v1/cluster", "Devices, models and recent events"),
        Operation("/v1/models/load", "Load a model, and answer when done", NamedModel),
        Operation("/v1/models/unload", "Unload a model, and answer when done", NamedModel),
        Operation("/v1/cache/status", "The cache report", parameter={"name": "model", "in": "query"}),
        Operation("/v1/cache/rebuild", "Resize a model's cache", Rebuild, Json, frozenset(HTTP_STATUS.values())),
        Operation("/v1/cache/rebuild/cancel", "Roll back an uncommitted rebuild", CancelBody),
    ],
    "open": [
        Operation("/health", "Whether every pinned model can generate", None, shapes.Health, frozenset({503})),
        Operation("/metrics", "Prometheus series", reply=None),
        Operation("/openapi.json", "This document"),
    ],
}


def routes() -> APIRouter:
    router = APIRouter()

    @router.get("/openapi.json")
    async def openapi() -> Response:
        return JSONResponse(await asyncio.to_thread(document))

    return router


@cache
def document() -> Json:
    operations = [(group, operation) for group, listed in OPERATIONS.items() for operation in listed]
    types = dict.fromkeys([shapes.Error, *(shape for _, o in operations for shape in (o.body, o.reply) if shape)])
    found, definitions = TypeAdapter.json_schemas(
        [(shape, "validation", TypeAdapter(shape)) for shape in types], ref_template="#/components/schemas/{model}"
    )
    schemas = {shape: schema for (shape, _), schema in found.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Muntin", "version": "1", "description": "In a request, null counts as absent."},
        "paths": {o.path: {"post" if o.body else "get": _describe(group, o, schemas)} for group, o in operations},
        "components": {"schemas": definitions["$defs"], "securitySchemes": _SCHEMES},
    }


def _describe(group: str, operation: Operation, schemas: dict[Any, Json]) -> Json:
    def content(*options: Any) -> Json:
        listed = [schemas[option] for option in options]
        return {"application/json": {"schema": listed[0] if len(listed) == 1 else {"anyOf": listed}}}

    success = content(operation.reply) if operation.reply else {"text/plain": _TEXT}
    if isinstance(operation.body, type) and issubclass(operation.body, GenerationBody):
        success["text/event-stream"] = {}
    responses: Json = {
        str(status): {"description": "See its `status`.", "content": content(operation.reply, shapes.Error)}
        for status in sorted(operation.other_replies)
    }
    responses["200"] = {"description": operation.summary, "content": success}
    if group == "inference" and operation.body:
        responses["200"]["headers"] = {tolerance.HEADER: _TEXT | {"description": "The fields that were ignored."}}
    responses["default"] = {"description": "A refusal or a failure", "content": content(shapes.Error)}
    described = {"tags": [group], "summary": operation.summary, "security": _SECURITY[group], "responses": responses}
    if operation.body:
        described["requestBody"] = {"required": True, "content": content(operation.body)}
    return described | {"parameters": [operation.parameter | _TEXT]} if operation.parameter else described
