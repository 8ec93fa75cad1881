"""The routes by which the server describes itself: its version, and the OpenAPI document.

The document is built from the classes of bodies and replies. FastAPI cannot generate it, because the routes read their
own bodies. A test checks that it lists every route.
"""

import asyncio
from dataclasses import dataclass
from functools import cache
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from pydantic import TypeAdapter
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from cluster import __version__
from cluster.config import ClusterConfig, ModelConfig
from cluster.http import report_shapes, tolerance
from cluster.http.changes import NewAdapter, VllmAdapterName, VllmNewAdapter
from cluster.http.control import NamedModel
from cluster.http.pooling import RERANK_PATHS
from cluster.http.protocols import shapes
from cluster.http.protocols.anthropic_requests import CountBody, MessagesBody
from cluster.http.protocols.fields import GenerationBody
from cluster.http.protocols.openai_requests import ChatBody, CompletionBody
from cluster.http.protocols.pooling_requests import EmbeddingsBody, RerankBody
from cluster.http.protocols.responses_requests import ResponsesBody
from cluster.http.protocols.token_requests import Detokenize, TokenizeChat, TokenizeText
from cluster.http.rebuild import HTTP_STATUS, CancelBody, RebuildBody
from cluster.serving.messages import Json

_SECURITY: dict[str, list[Json]] = {
    "inference": [{"apiKey": []}, {"apiKeyHeader": []}],
    "control": [{"adminKey": []}],
    "open": [],
}
_SECURITY_SCHEMES = {
    "apiKey": {"type": "http", "scheme": "bearer", "description": "One of MUNTIN_API_KEYS, if that is set."},
    "apiKeyHeader": {"type": "apiKey", "in": "header", "name": "x-api-key", "description": "The same key."},
    "adminKey": {"type": "http", "scheme": "bearer", "description": "MUNTIN_ADMIN_KEY, if that is set."},
}
_STRING = {"schema": {"type": "string"}}
_NAME = {"name": "name", "in": "path", "required": True} | _STRING
_SWITCH = {"in": "query", "schema": {"type": "boolean"}}
_IGNORE_ROOM = {"name": "ignore_room", "description": "Accept a model that has no room yet."} | _SWITCH


class Rebuild(RebuildBody, CancelBody):
    """The new sizes of a model's KV cache, and how to change to them."""


class VersionReply(TypedDict):
    version: str


@dataclass(frozen=True)
class ApiOperation:
    """One route, as the document lists it. Unless it has a `method`, it is a POST with a body and a GET without."""

    path: str
    summary: str
    body: Any = None
    reply: Any = Json  # None for plain text
    other_replies: frozenset[int] = frozenset()  # statuses that may come with a reply in place of an error
    parameters: tuple[Json, ...] = ()
    method: str | None = None
    status: int = 200


OPERATIONS = {
    "inference": [
        ApiOperation("/v1/models", "Every configured model and adapter", reply=shapes.ModelList),
        ApiOperation(
            "/v1/models/{name}",
            "One model",
            reply=shapes.ModelCard,
            parameters=(_NAME,),
        ),
        ApiOperation("/v1/completions", "OpenAI's completions", body=CompletionBody, reply=shapes.Completion),
        ApiOperation("/v1/chat/completions", "OpenAI's chat completions", body=ChatBody, reply=shapes.ChatCompletion),
        ApiOperation(
            "/v1/responses", "OpenAI's Responses, without stored state", body=ResponsesBody, reply=shapes.Response
        ),
        ApiOperation("/v1/messages", "Anthropic's messages", body=MessagesBody, reply=shapes.Message),
        ApiOperation(
            "/v1/messages/count_tokens", "The length of such a prompt", body=CountBody, reply=shapes.TokenCount
        ),
        ApiOperation("/v1/embeddings", "OpenAI's embeddings", body=EmbeddingsBody, reply=shapes.EmbeddingList),
        *(
            ApiOperation(path, "Documents in order of relevance to a query", body=RerankBody, reply=shapes.Ranking)
            for path in RERANK_PATHS
        ),
        ApiOperation(
            "/tokenize", "The tokens of a text or a chat", body=TokenizeText | TokenizeChat, reply=shapes.Tokenized
        ),
        ApiOperation("/detokenize", "The text of tokens", body=Detokenize, reply=shapes.Detokenized),
    ],
    "control": [
        ApiOperation("/v1/cluster", "Devices, models and recent events", reply=report_shapes.ClusterReport),
        ApiOperation(
            "/v1/models",
            "Check a model and add it",
            body=ModelConfig,
            reply=report_shapes.ModelReport,
            parameters=(_IGNORE_ROOM,),
            status=201,
        ),
        ApiOperation(
            "/v1/models/{name}",
            "Remove a model, and answer when it has drained",
            reply=report_shapes.ModelDeleted,
            parameters=(_NAME,),
            method="delete",
        ),
        ApiOperation(
            "/v1/adapters",
            "Check a LoRA adapter and add it",
            body=NewAdapter,
            reply=report_shapes.AddedAdapter,
            status=201,
        ),
        ApiOperation(
            "/v1/adapters/{name}",
            "Remove an adapter",
            reply=report_shapes.ModelDeleted,
            parameters=(_NAME,),
            method="delete",
        ),
        ApiOperation("/v1/load_lora_adapter", "Add an adapter, as vLLM does", body=VllmNewAdapter, reply=None),
        ApiOperation("/v1/unload_lora_adapter", "Remove an adapter, as vLLM does", body=VllmAdapterName, reply=None),
        ApiOperation(
            "/v1/config",
            "The live configuration",
            parameters=({"name": "with_address", "description": "Add `host` and `port`."} | _SWITCH,),
        ),
        ApiOperation(
            "/v1/config",
            "Check a configuration and apply it",
            body=ClusterConfig,
            reply=report_shapes.AppliedChanges,
            parameters=(_IGNORE_ROOM,),
            method="put",
        ),
        ApiOperation(
            "/v1/models/load", "Load a model, and answer when done", body=NamedModel, reply=report_shapes.ModelReport
        ),
        ApiOperation(
            "/v1/models/unload",
            "Unload a model, and answer when done",
            body=NamedModel,
            reply=report_shapes.ModelReport,
        ),
        ApiOperation(
            "/v1/cache/status",
            "The cache report",
            parameters=({"name": "model", "in": "query"} | _STRING,),
            reply=report_shapes.CacheReport,
        ),
        ApiOperation(
            "/v1/cache/rebuild", "Resize a model's cache", body=Rebuild, other_replies=frozenset(HTTP_STATUS.values())
        ),
        ApiOperation("/v1/cache/rebuild/cancel", "Roll back an uncommitted rebuild", body=CancelBody),
    ],
    "open": [
        ApiOperation(
            "/health", "Whether every pinned model can serve", reply=shapes.Health, other_replies=frozenset({503})
        ),
        ApiOperation("/metrics", "Prometheus series", reply=None),
        ApiOperation("/openapi.json", "This document"),
        ApiOperation("/version", "Muntin's version", reply=VersionReply),
    ],
}


def routes() -> APIRouter:
    router = APIRouter()

    @router.get("/version")
    async def version() -> Response:
        return JSONResponse(VersionReply(version=__version__))

    @router.get("/openapi.json")
    async def openapi() -> Response:
        return JSONResponse(await asyncio.to_thread(document))

    return router


@cache
def document() -> Json:
    """Return the OpenAPI document. It is built on first use."""
    json_schemas, definitions = TypeAdapter.json_schemas(
        [(shape, "validation", TypeAdapter(shape)) for shape in _all_shapes()],
        ref_template="#/components/schemas/{model}",
    )
    schemas = {shape: schema for (shape, _mode), schema in json_schemas.items()}
    paths: dict[str, Json] = {}
    for group, operations in OPERATIONS.items():
        for operation in operations:
            method = operation.method or ("post" if operation.body else "get")
            paths.setdefault(operation.path, {})[method] = _describe(group, operation, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Muntin", "version": "1", "description": "In a request, null counts as absent."},
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": _SECURITY_SCHEMES},
    }


def _all_shapes() -> list[Any]:
    """Return the type of every body and reply, each once."""
    used: list[Any] = [shapes.Error]
    for operations in OPERATIONS.values():
        for operation in operations:
            used += [operation.body, operation.reply]
    return [shape for shape in dict.fromkeys(used) if shape]


def _describe(group: str, operation: ApiOperation, schemas: dict[Any, Json]) -> Json:
    """Return the document's entry for one operation. `schemas` has the JSON schema of each body and reply."""

    def content(*options: Any) -> Json:
        listed = [schemas[option] for option in options]
        return {"application/json": {"schema": listed[0] if len(listed) == 1 else {"anyOf": listed}}}

    success = content(operation.reply) if operation.reply else {"text/plain": _STRING}
    if isinstance(operation.body, type) and issubclass(operation.body, GenerationBody):
        success["text/event-stream"] = {}

    responses: Json = {
        str(status): {"description": "See its `status`.", "content": content(operation.reply, shapes.Error)}
        for status in sorted(operation.other_replies)
    }
    responses[str(operation.status)] = {"description": operation.summary, "content": success}
    if group == "inference" and operation.body:
        responses["200"]["headers"] = {tolerance.HEADER: _STRING | {"description": "The fields that were ignored."}}
    responses["default"] = {"description": "A refusal or a failure", "content": content(shapes.Error)}

    entry: Json = {"tags": [group], "summary": operation.summary, "security": _SECURITY[group], "responses": responses}
    if operation.body:
        entry["requestBody"] = {"required": True, "content": content(operation.body)}
    if operation.parameters:
        entry["parameters"] = list(operation.parameters)
    return entry
