"""What the protocols' replies have in common."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from cluster.errors import ApiError
from cluster.serving.messages import Choice, Delta, Json, Kind, Part, TokenScore, Usage

LEAST_LOGPROB = -9999.0
"""JSON has no minus infinity."""


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"


def event(body: Json, named: bool = False) -> str:
    """In ASCII, so that no character of the text can pass for the end of a line."""
    data = f"data: {json.dumps(body, separators=(',', ':'))}\n\n"
    return f"event: {body['type']}\n{data}" if named else data


def finite(score: TokenScore) -> float | None:
    return None if score.logprob is None else max(score.logprob, LEAST_LOGPROB)


def scored_tokens(scores: list[TokenScore]) -> list[Json]:
    def entry(score: TokenScore) -> Json:
        return {"token": score.text, "logprob": finite(score), "bytes": list(score.bytes)}

    return [entry(score) | {"top_logprobs": [entry(top) for top in score.top]} for score in scores]


class Writer(ABC):
    """Writes one reply: either `whole` is called once, or `events` for each delta."""

    id: str
    keep_alive = ": keep-alive\n\n"

    @abstractmethod
    def whole(self, delta: Delta) -> Json: ...

    @abstractmethod
    def events(self, delta: Delta) -> str: ...

    @abstractmethod
    def error_event(self, error: ApiError) -> str: ...


@dataclass
class Block:
    kind: Kind
    name: str
    index: int
    id: str = field(default_factory=lambda: new_id(""))
    text: str = ""


class BlockWriter(Writer):
    """For the protocols whose reply is one series of blocks, each of which opens, grows and closes."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._begun = False

    def whole(self, delta: Delta) -> Json:
        (choice,) = delta.choices
        self._blocks = [Block(p.kind, p.name, index, text=p.text) for index, p in enumerate(choice.parts)]
        self._blocks = self._blocks or [Block(Kind.TEXT, "", 0)]
        return self._reply(choice, delta.usage)

    def events(self, delta: Delta) -> str:
        return "".join(self._event(body) for body in self._bodies(delta))

    def _bodies(self, delta: Delta) -> Iterator[Json]:
        (choice,), blocks = delta.choices, self._blocks
        if not self._begun:
            self._begun = True
            yield from self._begin(delta.usage)
        for part in choice.parts or ([Part(Kind.TEXT, "")] if delta.last and not blocks else []):
            if not blocks or part.name or part.kind is not blocks[-1].kind:
                yield from self._close(blocks[-1], None) if blocks else ()
                blocks.append(Block(part.kind, part.name, len(blocks)))
                yield from self._open(blocks[-1])
            if part.text:
                blocks[-1].text += part.text
                yield from self._grow(blocks[-1], part.text)
        if delta.last:
            yield from self._close(blocks[-1], choice)
            yield from self._end(choice, delta.usage)

    def _event(self, body: Json) -> str:
        return event(body, named=True)

    @abstractmethod
    def _reply(self, last: Choice, usage: Usage) -> Json: ...

    @abstractmethod
    def _begin(self, usage: Usage) -> Iterator[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grow(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _close(self, block: Block, last: Choice | None) -> Iterator[Json]:
        """`last` is given where the reply ends with this block."""

    @abstractmethod
    def _end(self, last: Choice, usage: Usage) -> Iterator[Json]: ...
