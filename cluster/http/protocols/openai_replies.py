"""OpenAI's completions and chat completions, whole and streamed."""

import time
from abc import abstractmethod
from collections import Counter

from cluster.errors import ApiError
from cluster.http.protocols.openai_requests import ChoicesBody
from cluster.http.protocols.writers import Writer, event, finite, new_id, scored_tokens
from cluster.serving.messages import Choice, Delta, Json, Kind, Part, Usage


def error_body(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else "rate_limit_error" if error.status == 429 else None
    return {
        "error": {
            "message": error.message,
            "type": kind or "invalid_request_error",
            "param": error.field,
            "code": error.code,
        }
    }


class ChoicesWriter(Writer):
    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: ChoicesBody) -> None:
        self._body = body
        self.id = new_id(self.prefix)
        self._head = {"id": self.id, "created": int(time.time()), "model": body.model}

    def whole(self, delta: Delta) -> Json:
        choices = [self._choice(choice) for choice in delta.choices]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": _usage(delta.usage)}

    def events(self, delta: Delta) -> str:
        options, head = self._body.stream_options, self._head | {"object": self.chunk_object}
        if options.include_usage:
            head["usage"] = _usage(delta.usage) if options.continuous_usage_stats else None
        text = "".join(event(head | {"choices": [self._choice(choice)]}) for choice in delta.choices)
        if delta.last and options.include_usage:
            text += event(head | {"choices": [], "usage": _usage(delta.usage)})
        return text + "data: [DONE]\n\n" if delta.last else text

    def error_event(self, error: ApiError) -> str:
        return event(error_body(error))

    def _choice(self, choice: Choice) -> Json:
        logprobs = self._logprobs(choice) if choice.scores else None
        written = {"index": choice.index, **self._content(choice), "logprobs": logprobs, "finish_reason": choice.ending}
        if (reason := choice.stop or choice.stop_token) is not None:
            written["stop_reason"] = reason
        return written | {"token_ids": choice.tokens} if self._body.return_token_ids else written

    @abstractmethod
    def _content(self, choice: Choice) -> Json: ...

    @abstractmethod
    def _logprobs(self, choice: Choice) -> Json: ...


class CompletionWriter(ChoicesWriter):
    prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: ChoicesBody) -> None:
        super().__init__(body)
        self._offsets = Counter[int]()

    def _content(self, choice: Choice) -> Json:
        return {"text": choice.text()}

    def _logprobs(self, choice: Choice) -> Json:
        offsets, scores = [], choice.scores
        for score in scores:
            offsets.append(self._offsets[choice.index])
            if score.shown:
                self._offsets[choice.index] += sum(byte & 0xC0 != 0x80 for byte in score.bytes)  # characters begun
        return {
            "tokens": [score.text for score in scores],
            "token_logprobs": [finite(score) for score in scores],
            "top_logprobs": [
                None if score.logprob is None else {each.text: finite(each) for each in (score, *reversed(score.top))}
                for score in scores
            ],
            "text_offset": offsets,
        }


class ChatWriter(ChoicesWriter):
    prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChoicesBody) -> None:
        super().__init__(body)
        self._calls: dict[int, int] = {}  # how many each choice has begun, once it has been written to

    def _content(self, choice: Choice) -> Json:
        message: Json = {} if choice.index in self._calls else {"role": "assistant"}
        self._calls.setdefault(choice.index, 0)
        calls = [self._call(choice.index, part) for part in choice.parts if part.kind is Kind.CALL]
        message["content"] = choice.text() or (None if calls and not self._body.stream else "")
        optional = {"reasoning_content": choice.text(Kind.REASONING), "tool_calls": calls}
        return {"delta" if self._body.stream else "message": message | {k: v for k, v in optional.items() if v}}

    def _call(self, choice: int, part: Part) -> Json:
        call: Json = {"function": {"arguments": part.text}}
        if part.name:
            self._calls[choice] += 1
            call = {"id": new_id("call_"), "type": "function", "function": {"name": part.name, "arguments": part.text}}
        return {"index": self._calls[choice] - 1} | call if self._body.stream else call

    def _logprobs(self, choice: Choice) -> Json:
        return {"content": scored_tokens(choice.scores)}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
