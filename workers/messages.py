"""The requests that go into an engine, and the outputs that come out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Sampling:
    """The sampling parameters of one request."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one

    @property
    def penalised(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def plain(self) -> bool:
        """Whether the logits are sampled as they are, and nothing is reported of them."""
        return not (self.penalised or self.logit_bias or self.logprobs is not None)


@dataclass(frozen=True, slots=True)
class Request:
    """One sequence to generate, in token ids."""

    id: str
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_tokens: frozenset[int] = frozenset()
    cache_salt: str = ""
    generated: Sequence[int] = ()  # the reply so far, when it was begun by another group
    grammar: str | None = None  # in llguidance's Lark; the reply follows it, and then ends with a stop token
    score_from: int | None = None  # report log-probabilities of the prompt's tokens from this position, 1 or more
    extra_stop_tokens: frozenset[int] = frozenset()  # these end the reply too, but no grammar ends with them
    min_tokens: int = 0  # no stop token is sampled before the reply is this long, unless its grammar allows no other
    tenant: str = ""  # who sent it; tenants take turns in the queue
    adapter: str | None = None  # the `key` of a LoRA adapter that the engine holds
    prediction: Sequence[int] = ()  # what the client expects the reply to be; it serves only as a source of drafts


@dataclass(frozen=True, slots=True)
class PoolingRequest:
    """Some inputs to embed or to score, in token ids. A reranker's input is a query and a document together."""

    id: str
    inputs: Sequence[Sequence[int]]  # each with its special tokens
    token_types: Sequence[Sequence[int]] | None = None  # one for each token; by default all are 0
    unpooled: int = 0  # how many first tokens of each input are a prompt that pooling leaves out
    tenant: str = ""
    adapter: str | None = None
    total_tokens: int = 0  # of the client's whole request, if this is one part of it; shorter requests go first


class FinishReason(Enum):
    STOP = "stop"
    LENGTH = "length"
    NOT_FINITE = "not_finite"  # the model's logits overflowed
    GRAMMAR_FAILED = "grammar_failed"  # it allows no token here, or has grown too complex to follow
    UNLOADED = "unloaded"  # the model was unloaded, and the request outlasted the drain
    READ_FAILED = "read_failed"  # an expert could not be read; the output has the cause, and its group stops
    UNKNOWN_ADAPTER = "unknown_adapter"  # the engine does not hold the request's adapter, and has computed nothing


class SchedulerEvent(Enum):
    """What the scheduler does to a request that its outputs do not show."""

    SCHEDULED = "scheduled"  # it has joined the batch for the first time
    PREEMPTED = "preempted"


class PastEvent(NamedTuple):
    """An event with its age when it left the engine. A time of day would mean nothing on another machine."""

    event: SchedulerEvent
    seconds_ago: float


@dataclass(frozen=True)
class Logprobs:
    """The log-probabilities at one position, from the model's own distribution before penalties and temperature."""

    chosen: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens, each with its log-probability


SampledToken = tuple[int | None, Logprobs | None]
"""A plain tuple, since each step makes hundreds. The token is None if the logits were not finite or all forbidden."""


@dataclass(slots=True)
class RequestOutput:
    """A request's new tokens or, before the first of them, the log-probabilities of more of its prompt.

    A served engine adds `events`, and sends an otherwise empty output if it has no other to carry them.
    """

    request_id: str
    tokens: list[int]
    logprobs: list[Logprobs]
    cached_tokens: int
    finish: FinishReason | None
    prompt_logprobs: tuple[Logprobs, ...] = ()
    events: tuple[PastEvent, ...] = ()
    pooled: NDArray[np.float32] | None = None  # a pooling request's whole result: [inputs, dimensions]
    accepted_drafts: int = 0  # how many of `tokens` were drafted
    rejected_drafts: int = 0  # the draft tokens that were computed in vain
    cause: str = ""  # of `READ_FAILED`

    @classmethod
    def ending(
        cls, request_id: str, finish: FinishReason, pooled: NDArray[np.float32] | None = None
    ) -> "RequestOutput":
        """Return a last output that has no tokens."""
        return cls(request_id, tokens=[], logprobs=[], cached_tokens=0, finish=finish, pooled=pooled)

    @property
    def is_empty(self) -> bool:
        return not (self.tokens or self.prompt_logprobs or self.finish)

    def __reduce__(self) -> tuple[type["RequestOutput"], tuple[object, ...]]:
        """Pickle in half the time of the default. Streaming does so under the same GIL as the engine."""
        fields = self.request_id, self.tokens, self.logprobs, self.cached_tokens, self.finish, self.prompt_logprobs
        return RequestOutput, (
            *fields,
            self.events,
            self.pooled,
            self.accepted_drafts,
            self.rejected_drafts,
            self.cause,
        )

    def merge_into(self, outputs: dict[str, "RequestOutput"]) -> None:
        """Append this to the same request's output in `outputs`, or enter it there if it is the first."""
        if (earlier := outputs.setdefault(self.request_id, self)) is not self:
            earlier.tokens += self.tokens
            earlier.logprobs += self.logprobs
            earlier.prompt_logprobs += self.prompt_logprobs
            earlier.finish = self.finish
            earlier.accepted_drafts += self.accepted_drafts
            earlier.rejected_drafts += self.rejected_drafts
