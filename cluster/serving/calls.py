"""The calls that a gateway makes to a model's deployment. Each is answered by a stream, which may end in an error."""

from dataclasses import dataclass
from typing import NamedTuple

from cluster.serving.messages import Chat, Generation, ReplyProgress
from cluster.serving.pooling_messages import PoolingProgress, PoolingQuery


class Sender(NamedTuple):
    """Who sent a request, and how large it was. These decide its turn and its share of the queue."""

    tenant: str = ""  # stands for the API key's holder
    body_bytes: int = 0
    has_rivals: bool = False  # whether there are other API keys
    key_name: str = ""
    max_requests: int | None = None  # the key's limit, if other gateways may send its requests too


class GenerateCall(NamedTuple):
    """Answered by the reply's deltas and keep-alives."""

    generation: Generation
    progress: ReplyProgress | None = None  # given if another deployment has had the request


class PoolCall(NamedTuple):
    """Answered by the `PooledPart`s of the reply."""

    query: PoolingQuery
    progress: PoolingProgress | None = None  # given if another deployment has had the request


class TokenizeCall(NamedTuple):
    """Answered by a `TokenizedPrompt`."""

    prompt: str | Chat
    add_special_tokens: bool


class TokenizedPrompt(NamedTuple):
    tokens: list[int]
    max_model_len: int


class DetokenizeCall(NamedTuple):
    """Answered by the text."""

    tokens: list[int]


@dataclass(frozen=True)
class HealthCall:
    """Answered by the reason why the model cannot serve now, or by None."""


class ModelCall(NamedTuple):
    model: str
    call: GenerateCall | PoolCall | TokenizeCall | DetokenizeCall | HealthCall
    sender: Sender = Sender()
    adapter: str | None = None  # the name of one of the model's
