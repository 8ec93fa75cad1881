"""Anthropic's messages, whole and streamed."""

from collections.abc import Iterator

from cluster.errors import ApiError
from cluster.http.protocols.anthropic_requests import MessagesBody
from cluster.http.protocols.fields import arguments_of
from cluster.http.protocols.writers import Block, BlockWriter, event, new_id
from cluster.serving.messages import Choice, Ending, Json, Kind, Usage

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_REASONS = {Ending.STOP: "end_turn", Ending.LENGTH: "max_tokens", Ending.CALLS: "tool_use", None: None}
_DELTAS = {
    Kind.TEXT: ("text_delta", "text"),
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}


def error_body(error: ApiError) -> Json:
    """It has no place for the field but the message."""
    named = not error.field or error.field in error.message
    message = error.message if named else f"{error.field}: {error.message}"
    return {"type": "error", "error": {"type": _ERRORS.get(error.status, "invalid_request_error"), "message": message}}


class MessagesWriter(BlockWriter):
    keep_alive = event({"type": "ping"}, named=True)

    def __init__(self, body: MessagesBody) -> None:
        super().__init__()
        self.id = new_id("msg_")
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": body.model}

    def error_event(self, error: ApiError) -> str:
        return self._event(error_body(error))

    def _reply(self, last: Choice, usage: Usage) -> Json:
        return self._head | {"content": [*map(_content, self._blocks)], **_ending(last), "usage": _usage(usage)}

    def _begin(self, usage: Usage) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._reply(Choice(0), usage)}

    def _open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def _grow(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def _close(self, block: Block, last: Choice | None) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, last: Choice, usage: Usage) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": _ending(last), "usage": _usage(usage)}
        yield {"type": "message_stop"}


def _content(block: Block) -> Json:
    if block.kind is Kind.TEXT:
        return {"type": "text", "text": block.text}
    if block.kind is Kind.REASONING:
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    arguments = arguments_of(block.text)
    arguments = {"INVALID_JSON": arguments} if isinstance(arguments, str) else arguments
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}


def _ending(last: Choice) -> Json:
    return {"stop_reason": "stop_sequence" if last.stop else _REASONS[last.ending], "stop_sequence": last.stop}


def _usage(usage: Usage) -> Json:
    """Its `input_tokens` leaves out those that were read from the cache."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
