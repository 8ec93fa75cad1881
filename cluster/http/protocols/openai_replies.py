"""Writes the replies of OpenAI's completions and chat completions, whole and streamed."""

import time
from abc import abstractmethod
from collections import Counter

from cluster.errors import ApiError
from cluster.http.protocols.openai_requests import ChoicesBody
from cluster.http.protocols.writers import ReplyWriter, finite_logprob, new_id, scored_tokens, sse_event
from cluster.serving.messages import Choice, Delta, Json, PartKind, ReplyPart, TokenScore, Usage


def error_body(error: ApiError) -> Json:
    """Return an error in OpenAI's shape."""
    if error.status >= 500:
        kind = "server_error"
    elif error.status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error"
    return {"error": {"message": error.message, "type": kind, "param": error.field, "code": error.code}}


class ChoicesWriter(ReplyWriter):
    """Writes a reply as a list of choices. A subclass says what a choice holds."""

    id_prefix: str
    whole_object: str  # the `object` field of a whole reply
    chunk_object: str  # the `object` field of a streamed chunk

    def __init__(self, body: ChoicesBody) -> None:
        self._body = body
        self.id = new_id(self.id_prefix)
        self._head = {"id": self.id, "created": int(time.time()), "model": body.model}

    def whole(self, delta: Delta) -> Json:
        choices = [self._choice(choice) for choice in delta.choices]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": _usage(delta.usage)}

    def events(self, delta: Delta) -> str:
        options = self._body.stream_options
        head = self._head | {"object": self.chunk_object}
        if options.include_usage:
            head["usage"] = _usage(delta.usage) if options.continuous_usage_stats else None
        text = "".join(sse_event(head | {"choices": [self._choice(choice)]}) for choice in delta.choices)
        if delta.last:
            if options.include_usage:
                text += sse_event(head | {"choices": [], "usage": _usage(delta.usage)})
            text += "data: [DONE]\n\n"
        return text

    def error_event(self, error: ApiError) -> str:
        return sse_event(error_body(error))

    def _choice(self, choice: Choice) -> Json:
        logprobs = self._logprobs(choice) if choice.scores else None
        written = {"index": choice.index, **self._content(choice), "logprobs": logprobs, "finish_reason": choice.ending}
        stop_reason = choice.stop or choice.stop_token
        if stop_reason is not None:
            written["stop_reason"] = stop_reason
        if self._body.return_token_ids:
            written["token_ids"] = choice.tokens
        return written

    @abstractmethod
    def _content(self, choice: Choice) -> Json:
        """Return the fields of a choice that hold what was generated."""

    @abstractmethod
    def _logprobs(self, choice: Choice) -> Json:
        """Return the `logprobs` field of a choice that has scores."""


class CompletionWriter(ChoicesWriter):
    """Writes a reply of `/v1/completions`."""

    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: ChoicesBody) -> None:
        super().__init__(body)
        self._text_offsets = Counter[int]()  # the characters so far, by choice

    def _content(self, choice: Choice) -> Json:
        return {"text": choice.text()}

    def _logprobs(self, choice: Choice) -> Json:
        scores = choice.scores
        offsets = []
        for score in scores:
            offsets.append(self._text_offsets[choice.index])
            if score.shown:
                self._text_offsets[choice.index] += _count_characters_begun(score.bytes)
        return {
            "tokens": [score.text for score in scores],
            "token_logprobs": [finite_logprob(score) for score in scores],
            "top_logprobs": (_top_logprobs(score) for score in scores),
            "text_offset": offsets,
        }


class ChatWriter(ChoicesWriter):
    """Writes a reply of `/v1/chat/completions`."""

    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChoicesBody) -> None:
        super().__init__(body)
        self._calls_begun: dict[int, int] = {}  # by choice; a choice is absent until its first chunk

    def _content(self, choice: Choice) -> Json:
        message: Json = {}
        if choice.index not in self._calls_begun:  # Only a choice's first chunk names the role.
            message["role"] = "assistant"
            self._calls_begun[choice.index] = 0
        calls = [self._call(choice.index, part) for part in choice.parts if part.kind is PartKind.CALL]
        empty_content = None if calls and not self._body.stream else ""
        message["content"] = choice.text() or empty_content
        if reasoning := choice.text(PartKind.REASONING):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return {"delta": message} if self._body.stream else {"message": message}

    def _call(self, choice_index: int, part: ReplyPart) -> Json:
        """Return one entry of `tool_calls`. A part with a name begins a call, and one without continues the last."""
        call: Json
        if part.name:
            self._calls_begun[choice_index] += 1
            call = {"id": new_id("call_"), "type": "function", "function": {"name": part.name, "arguments": part.text}}
        else:
            call = {"function": {"arguments": part.text}}
        if self._body.stream:
            return {"index": self._calls_begun[choice_index] - 1} | call
        return call

    def _logprobs(self, choice: Choice) -> Json:
        return {"content": scored_tokens(choice.scores)}


def _count_characters_begun(utf8: bytes) -> int:
    """Count the bytes that are not continuation bytes. A token may hold only part of a character."""
    return sum(byte & 0xC0 != 0x80 for byte in utf8)


def _top_logprobs(score: TokenScore) -> Json | None:
    """Return the chosen token and its alternatives by their text. Of alternatives with one text, the likeliest wins."""
    if score.logprob is None:
        return None
    return {candidate.text: finite_logprob(candidate) for candidate in (score, *reversed(score.top))}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_drafts,
            "rejected_prediction_tokens": usage.rejected_drafts,
        },
    }
