"""The routes that generate text. All four protocols take one path, which reads from top to bottom here.

A protocol supplies two classes from `protocols/`: a body, which translates its JSON into a `Generation`, and a writer,
which turns the reply's `Delta`s into its JSON or its server-sent events.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import NamedTuple, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from cluster.errors import ApiError
from cluster.http import bodies, tolerance
from cluster.http.access import AccessPolicy
from cluster.http.models import ModelHandles, ReplyItems
from cluster.http.protocols.anthropic_replies import MessagesWriter
from cluster.http.protocols.anthropic_requests import MessagesBody
from cluster.http.protocols.fields import GenerationBody
from cluster.http.protocols.openai_replies import ChatWriter, CompletionWriter
from cluster.http.protocols.openai_requests import ChatBody, CompletionBody
from cluster.http.protocols.responses_replies import ResponsesWriter
from cluster.http.protocols.responses_requests import ResponsesBody
from cluster.http.protocols.writers import ReplyWriter
from cluster.http.traffic import TrafficMonitor
from cluster.lanes import HEAVY_BYTES, Lanes
from cluster.serving.messages import Delta, Generation, Json, KeepAlive

BodyT = TypeVar("BodyT", bound=GenerationBody)

JSON_BYTES_PER_SCORE = 64
"""About what one log-probability takes in a reply."""


class _Interpreted(NamedTuple):
    body: GenerationBody
    ignored: list[str]  # the paths of the fields that were ignored
    generation: Generation
    writer: ReplyWriter


def routes(models: ModelHandles, access: AccessPolicy, traffic: TrafficMonitor) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, CompletionBody, CompletionWriter)

    @router.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await generate(request, ChatBody, ChatWriter)

    @router.post("/v1/responses")
    async def responses(request: Request) -> Response:
        return await generate(request, ResponsesBody, ResponsesWriter)

    @router.post("/v1/messages")
    async def messages(request: Request) -> Response:
        return await generate(request, MessagesBody, MessagesWriter)

    async def generate(
        request: Request, body_class: type[BodyT], writer_class: Callable[[BodyT], ReplyWriter]
    ) -> Response:
        # Check the key, the body and the model's name. Translate the body into the request that all protocols share.
        caller = access.admit(request)
        tenant = caller.tenant

        def interpret(values: Json) -> _Interpreted:
            body = bodies.validate(values, body_class)
            ignored = tolerance.remove_ignored(body)
            models.check_name(body.model, caller)
            return _Interpreted(
                body=body, ignored=ignored, generation=body.generation(tenant), writer=writer_class(body)
            )

        (body, ignored, generation, writer), body_bytes = await bodies.read_with(request, tenant, interpret)

        # These are generators: the request leaves for the model's deployment when the first item is asked for.
        target = models.target_of(body.model)
        items = models.generate(target, generation, access.sender(caller, body_bytes))
        items = traffic.observe(items, request_id=writer.id, target=target, ignored=ignored, key=caller.name)
        with body.translating_errors():
            write_whole = partial(_write_whole, writer=writer, lanes=request.app.state.lanes, tenant=tenant)
            return await _respond(items, body, writer, ignored, write_whole)

    return router


async def _respond(
    items: ReplyItems,
    body: GenerationBody,
    writer: ReplyWriter,
    ignored: list[str],
    write_whole: Callable[[Delta], Awaitable[bytes]],
) -> Response:
    """Return the whole reply as JSON, or start to stream it.

    Nothing is sent before the first item arrives, so a request that the deployment refuses gets an HTTP error status.
    """
    first = await anext(items)
    headers = tolerance.header([*ignored, *first.omitted])
    if first.replica:
        headers["x-muntin-replica"] = first.replica

    if isinstance(first, Delta) and not body.stream:  # The first item is the whole reply.
        await items.aclose()
        return Response(await write_whole(first), media_type="application/json", headers=headers)

    headers["cache-control"] = "no-cache"
    headers["x-accel-buffering"] = "no"
    events = _stream_events(first, rest=items, body=body, writer=writer)
    return _EventStreamResponse(events, items, headers)


async def _write_whole(reply: Delta, writer: ReplyWriter, lanes: Lanes, tenant: str) -> bytes:
    """Return a reply's JSON. Millions of log-probabilities take seconds to write, so a large reply goes to a thread."""

    def write() -> bytes:
        return to_json(writer.whole(reply))

    scores = sum(len(choice.scores) * (1 + len(choice.scores[-1].top)) for choice in reply.choices if choice.scores)
    size = scores * JSON_BYTES_PER_SCORE
    return await lanes.run(write, caller=tenant, body_bytes=size) if size > HEAVY_BYTES else write()


async def _stream_events(
    first: Delta | KeepAlive, rest: ReplyItems, body: GenerationBody, writer: ReplyWriter
) -> AsyncGenerator[str, None]:
    """Yield the server-sent events of each item. The status has been sent, so an error becomes the last event."""
    item: Delta | KeepAlive | None = first
    try:
        with body.translating_errors():
            while item:
                events = writer.events(item) if isinstance(item, Delta) else ""
                yield events or writer.keep_alive
                item = await anext(rest, None)
    except ApiError as error:
        yield writer.error_event(error)


class _EventStreamResponse(StreamingResponse):
    """Streams `events`, then closes `items`, which cancels the request if it is still running.

    The generator of events cannot do that itself, because a client may disconnect before it has started. The server
    cancels this call when the client disconnects, so Starlette need not watch for that.
    """

    def __init__(self, events: AsyncGenerator[str, None], items: ReplyItems, headers: dict[str, str]) -> None:
        super().__init__(events, media_type="text/event-stream", headers=headers)
        self._items = items

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._items):
            await self.stream_response(send)
