"""Writes the replies of Anthropic's messages, whole and streamed."""

from collections.abc import Iterator

from cluster.errors import ApiError
from cluster.http.protocols.anthropic_requests import MessagesBody
from cluster.http.protocols.fields import parse_arguments
from cluster.http.protocols.writers import BlockWriter, ReplyBlock, new_id, sse_event
from cluster.serving.messages import Choice, Ending, Json, PartKind, Usage

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_STOP_REASONS = {Ending.STOP: "end_turn", Ending.LENGTH: "max_tokens", Ending.CALLS: "tool_use", None: None}
_DELTA_TYPES_AND_KEYS = {
    PartKind.TEXT: ("text_delta", "text"),
    PartKind.REASONING: ("thinking_delta", "thinking"),
    PartKind.CALL: ("input_json_delta", "partial_json"),
}


def error_body(error: ApiError) -> Json:
    """Return an error in Anthropic's shape. That has no key for the wrong field, so the message names it."""
    message = error.message
    if error.field and error.field not in message:
        message = f"{error.field}: {message}"
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessagesWriter(BlockWriter):
    """Writes a reply of `/v1/messages`."""

    keep_alive = sse_event({"type": "ping"}, named=True)

    def __init__(self, body: MessagesBody) -> None:
        super().__init__()
        self.id = new_id("msg_")
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": body.model}

    def error_event(self, error: ApiError) -> str:
        return self._event(error_body(error))

    def _reply(self, last: Choice, usage: Usage) -> Json:
        content = [_content(block) for block in self._blocks]
        return self._head | {"content": content, **_ending(last), "usage": _usage(usage)}

    def _begin(self, usage: Usage) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._reply(Choice(index=0), usage)}

    def _open(self, block: ReplyBlock) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def _grow(self, block: ReplyBlock, text: str) -> Iterator[Json]:
        delta_type, key = _DELTA_TYPES_AND_KEYS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": delta_type, key: text}}

    def _close(self, block: ReplyBlock, last: Choice | None) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, last: Choice, usage: Usage) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": _ending(last), "usage": _usage(usage)}
        yield {"type": "message_stop"}


def _content(block: ReplyBlock) -> Json:
    if block.kind is PartKind.TEXT:
        return {"type": "text", "text": block.text}
    if block.kind is PartKind.REASONING:
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    arguments = parse_arguments(block.text)
    if isinstance(arguments, str):  # The protocol's `input` must be an object.
        arguments = {"INVALID_JSON": arguments}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}


def _ending(last: Choice) -> Json:
    stop_reason = "stop_sequence" if last.stop else _STOP_REASONS[last.ending]
    return {"stop_reason": stop_reason, "stop_sequence": last.stop}


def _usage(usage: Usage) -> Json:
    """Return the usage as Anthropic counts it: `input_tokens` leaves out those that were read from the cache."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
