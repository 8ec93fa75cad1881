"""The inference routes."""

import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from datetime import UTC, datetime
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from cluster.errors import ApiError
from cluster.http import bodies, tolerance
from cluster.http.access import Access
from cluster.http.models import Models
from cluster.http.protocols.anthropic_replies import MessagesWriter
from cluster.http.protocols.anthropic_requests import CountBody, MessagesBody
from cluster.http.protocols.fields import GenerationBody, ModelBody
from cluster.http.protocols.openai_replies import ChatWriter, CompletionWriter
from cluster.http.protocols.openai_requests import ChatBody, CompletionBody
from cluster.http.protocols.responses_replies import ResponsesWriter
from cluster.http.protocols.responses_requests import ResponsesBody
from cluster.http.protocols.token_requests import Detokenize, TokenizeChat, TokenizeText
from cluster.http.protocols.writers import Writer
from cluster.http.traffic import Traffic
from cluster.serving.messages import Delta, Json, Waiting

Items = AsyncGenerator[Delta | Waiting, None]
M = TypeVar("M", bound=ModelBody)
G = TypeVar("G", bound=GenerationBody)


def routes(models: Models, access: Access, traffic: Traffic) -> APIRouter:
    router, started = APIRouter(), int(time.time())

    def card(request: Request, name: str) -> Json:
        if "anthropic-version" in request.headers:
            created = datetime.fromtimestamp(started, UTC).isoformat()
            return {"id": name, "type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
        return {"id": name, "object": "model", "created": started, "owned_by": "muntin"}

    @router.get("/v1/models")
    async def list_models(request: Request) -> Response:
        access.tenant(request)
        cards = [card(request, name) for name in models.names]
        return JSONResponse({"object": "list", "data": cards, "has_more": False})

    @router.get("/v1/models/{name:path}")
    async def get_model(request: Request, name: str) -> Response:
        access.tenant(request)
        return JSONResponse(card(request, models.check(name)))

    async def generate(request: Request, shape: type[G], writer_for: Callable[[G], Writer]) -> Response:
        tenant = access.tenant(request)
        body, ignored = await _read(request, shape)
        name = models.check(body.model)
        generation, writer = await bodies.work_on(request, lambda: (body.generation(tenant), writer_for(body)))
        items = traffic.observe(writer.id, name, models.generate(name, generation), ignored)
        with _in_its_own_words(body):
            return await _respond(items, body, writer, ignored)

    @router.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await generate(request, CompletionBody, CompletionWriter)

    @router.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(request, ChatBody, ChatWriter)

    @router.post("/v1/responses")
    async def respond(request: Request) -> Response:
        return await generate(request, ResponsesBody, ResponsesWriter)

    @router.post("/v1/messages")
    async def message(request: Request) -> Response:
        return await generate(request, MessagesBody, MessagesWriter)

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        access.tenant(request)
        body, ignored = await _read(request, CountBody)
        with _in_its_own_words(body):
            tokens, _ = await models.tokenize(body.model, await bodies.work_on(request, body.chat))
        return JSONResponse({"input_tokens": len(tokens)}, headers=tolerance.header(ignored))

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        access.tenant(request)
        values = await bodies.read_object(request)
        body: TokenizeText | TokenizeChat
        if values.get("messages") is None:
            body, ignored = await _validate(request, values, TokenizeText)
        else:
            body, ignored = await _validate(request, values, TokenizeChat)
        prompt = body.prompt if isinstance(body, TokenizeText) else await bodies.work_on(request, body.chat)
        tokens, most = await models.tokenize(body.model, prompt, body.add_special_tokens)
        reply = {"count": len(tokens), "max_model_len": most, "tokens": tokens}
        return JSONResponse(reply, headers=tolerance.header(ignored))

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        access.tenant(request)
        body, ignored = await _read(request, Detokenize)
        text = await models.detokenize(body.model, body.tokens)
        return JSONResponse({"prompt": text}, headers=tolerance.header(ignored))

    return router


async def _read(request: Request, shape: type[M]) -> tuple[M, list[str]]:
    """The body, and the paths of what is ignored in it."""
    return await _validate(request, await bodies.read_object(request), shape)


async def _validate(request: Request, values: Json, shape: type[M]) -> tuple[M, list[str]]:
    body = await bodies.work_on(request, lambda: bodies.validate(values, shape))
    return body, await bodies.work_on(request, lambda: tolerance.remove_ignored(body))


@contextmanager
def _in_its_own_words(body: ModelBody) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise body.in_own_words(error) from None


async def _respond(items: Items, body: GenerationBody, writer: Writer, ignored: list[str]) -> Response:
    """The status waits for the first item, so whatever is wrong with a request is said before any stream starts."""
    first = await anext(items)
    headers = tolerance.header([*ignored, *first.omitted])
    if first.replica:
        headers["x-muntin-replica"] = first.replica
    if isinstance(first, Delta) and not body.stream:
        await items.aclose()
        return JSONResponse(writer.whole(first), headers=headers)
    headers |= {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return _Stream(_events(first, items, body, writer), items, headers)


async def _events(first: Delta | Waiting, rest: Items, body: ModelBody, writer: Writer) -> AsyncGenerator[str, None]:
    item: Delta | Waiting | None = first
    try:
        with _in_its_own_words(body):
            while item:
                yield (isinstance(item, Delta) and writer.events(item)) or writer.keep_alive
                item = await anext(rest, None)
    except ApiError as error:
        yield writer.error_event(error)


class _Stream(StreamingResponse):
    """Ends its request however it ends itself: a client may be gone before the first event is asked for."""

    def __init__(self, events: AsyncGenerator[str, None], items: Items, headers: dict[str, str]) -> None:
        super().__init__(events, media_type="text/event-stream", headers=headers)
        self._items = items

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._items):
            await super().__call__(scope, receive, send)
