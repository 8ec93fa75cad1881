"""The base classes and helpers that all protocols' reply writers share."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from cluster.errors import ApiError
from cluster.serving.messages import Choice, Delta, Json, PartKind, ReplyPart, TokenScore, Usage

MIN_LOGPROB = -9999.0
"""Stands in for minus infinity, which JSON cannot hold."""


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"


def sse_event(body: Json, named: bool = False) -> str:
    """Format one server-sent event. If `named`, the body's `type` is also the event's name.

    The JSON is in ASCII, so that no character of the text can pass for the end of a line. An iterator becomes a list.
    """
    data = f"data: {json.dumps(body, separators=(',', ':'), default=list)}\n\n"
    return f"event: {body['type']}\n{data}" if named else data


def finite_logprob(score: TokenScore) -> float | None:
    return None if score.logprob is None else max(score.logprob, MIN_LOGPROB)


def scored_tokens(scores: list[TokenScore]) -> Iterator[Json]:
    """Return the log-probabilities of tokens in the shape of OpenAI's chat completions.

    Each is made only as the JSON is written. Millions at once would stall the gateway in garbage collections.
    """

    def entry(score: TokenScore) -> Json:
        return {"token": score.text, "logprob": finite_logprob(score), "bytes": list(score.bytes)}

    return (entry(score) | {"top_logprobs": [entry(top) for top in score.top]} for score in scores)


class ReplyWriter(ABC):
    """Writes one reply in one protocol. Either `whole` is called once, or `events` is called for each delta."""

    id: str
    keep_alive = ": keep-alive\n\n"

    @abstractmethod
    def whole(self, delta: Delta) -> Json:
        """Return the JSON of a reply that is not streamed, all of which is in `delta`. A list may be an iterator."""

    @abstractmethod
    def events(self, delta: Delta) -> str:
        """Return the server-sent events for the next delta of a stream. There may be none."""

    @abstractmethod
    def error_event(self, error: ApiError) -> str:
        """Return the event that ends a stream with `error`."""


@dataclass
class ReplyBlock:
    """A run of text, a run of reasoning, or one tool call."""

    kind: PartKind
    name: str  # the tool, in a call
    index: int
    id: str = field(default_factory=lambda: new_id(""))
    text: str = ""


class BlockWriter(ReplyWriter):
    """Writes a reply as one series of blocks, each of which opens, grows and closes.

    Anthropic's messages and OpenAI's Responses have this form. A subclass supplies the events of each stage.
    """

    def __init__(self) -> None:
        self._blocks: list[ReplyBlock] = []
        self._begun = False

    def whole(self, delta: Delta) -> Json:
        (choice,) = delta.choices
        parts = choice.parts or [ReplyPart(PartKind.TEXT, "")]  # An empty reply still has one block.
        self._blocks = [
            ReplyBlock(kind=part.kind, name=part.name, index=index, text=part.text) for index, part in enumerate(parts)
        ]
        return self._reply(choice, delta.usage)

    def events(self, delta: Delta) -> str:
        return "".join(self._event(body) for body in self._event_bodies(delta))

    def _event_bodies(self, delta: Delta) -> Iterator[Json]:
        (choice,) = delta.choices
        blocks = self._blocks
        if not self._begun:
            self._begun = True
            yield from self._begin(delta.usage)
        parts = choice.parts
        if delta.last and not parts and not blocks:  # An empty reply still has one block.
            parts = [ReplyPart(PartKind.TEXT, "")]
        for part in parts:
            starts_block = not blocks or bool(part.name) or part.kind is not blocks[-1].kind
            if starts_block:
                if blocks:
                    yield from self._close(blocks[-1], last=None)
                blocks.append(ReplyBlock(kind=part.kind, name=part.name, index=len(blocks)))
                yield from self._open(blocks[-1])
            if part.text:
                blocks[-1].text += part.text
                yield from self._grow(blocks[-1], part.text)
        if delta.last:
            yield from self._close(blocks[-1], last=choice)
            yield from self._end(choice, delta.usage)

    def _event(self, body: Json) -> str:
        return sse_event(body, named=True)

    @abstractmethod
    def _reply(self, last: Choice, usage: Usage) -> Json:
        """Return the reply's JSON, with all blocks so far."""

    @abstractmethod
    def _begin(self, usage: Usage) -> Iterator[Json]:
        """Yield the events that begin the reply."""

    @abstractmethod
    def _open(self, block: ReplyBlock) -> Iterator[Json]:
        """Yield the events that open an empty block."""

    @abstractmethod
    def _grow(self, block: ReplyBlock, text: str) -> Iterator[Json]:
        """Yield the events that add `text` to a block."""

    @abstractmethod
    def _close(self, block: ReplyBlock, last: Choice | None) -> Iterator[Json]:
        """Yield the events that close a block. `last` is given if the reply ends with this block."""

    @abstractmethod
    def _end(self, last: Choice, usage: Usage) -> Iterator[Json]:
        """Yield the events that end the reply."""
