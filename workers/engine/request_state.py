"""A request while it is inside the engine."""

from typing import NamedTuple

from kvcache.geometry import Geometry
from kvcache.sequence import PagedSequence
from workers.batch import MAX_PROMPT_LOGPROB_ROWS, NO_ADAPTER
from workers.engine.grammars import GrammarMatcher
from workers.messages import FinishReason, Request


class CacheRoom(NamedTuple):
    """What can make room in the KV cache. A request that was turned away would be again, until one of these changes."""

    releases: int
    limits: Geometry
    transfers_ended: int
    state_slots: int  # that may be locked, counted up to `SLOTS_TO_RESUME`


class RequestState(PagedSequence):
    """A request with its tokens so far, its KV cache pages, and its place in its grammar.

    From the launch of a step that samples for it until that step's commit, its last token is a placeholder.
    """

    __slots__ = (
        "adapter",
        "cached_tokens",
        "counted_tokens",
        "ended",
        "is_decoding",
        "matcher",
        "max_length",
        "overtakers",
        "plain",
        "refused_at",
        "request",
        "stop_tokens",
        "uncached",
        "unscored",
    )

    def __init__(self, request: Request, matcher: GrammarMatcher | None = None, adapter: int = NO_ADAPTER) -> None:
        # An adapter changes every KV entry. Its pages are under a pair, which no request's own salt can equal.
        salt = (request.cache_salt, request.adapter) if request.adapter else request.cache_salt
        super().__init__(request.prompt, salt)
        self.tokens.extend(request.generated)
        self.request = request
        self.matcher = matcher
        self.adapter = adapter  # its slot
        # A plain request is sampled straight from its logits, and reports nothing about them.
        self.plain = matcher is None and request.sampling.plain and not request.min_tokens
        self.stop_tokens = request.stop_tokens | request.extra_stop_tokens
        self.max_length = self.prompt_length + request.max_tokens
        self.is_decoding = False  # whether it has been sampled for since it was last admitted
        self.counted_tokens = 0  # how many of its tokens the counts for penalties cover, which are kept under its slot
        self.ended = False  # A step that was launched before it finished or was cancelled may still hold it.
        self.cached_tokens: int | None = None  # the prefix cache hit, which is settled at its first admission
        self.uncached = len(self.tokens)  # while it waits, an estimate of the tokens that it has to compute
        self.overtakers = 0  # the requests that have passed it at the head of the queue
        self.refused_at: CacheRoom | None = None
        # The prompt positions whose logits are still wanted, each for the log-probability of the token after it.
        first_scored = request.score_from or self.prompt_length
        self.unscored = range(first_scored - 1, self.prompt_length - 1)

    def cacheable_prefix(self) -> PagedSequence:
        """Return as much of the request as the prefix cache may serve. A cached position yields no logits."""
        if not self.unscored:
            return self
        return PagedSequence(self.tokens[: self.unscored.start + 1], self.salt)

    def limit_budget(self, budget: int) -> int:
        """Return what one half of a step's prefill budget allows this request and those after it."""
        return min(budget, MAX_PROMPT_LOGPROB_ROWS // 2) if self.unscored else budget

    def finish_reason(self, token: int | None) -> FinishReason | None:
        """Say why the request ends if `token` fills its placeholder, or return None if it goes on."""
        if token is None:
            grammar_failed = self.matcher is not None and self.matcher.failed
            return FinishReason.GRAMMAR_FAILED if grammar_failed else FinishReason.NOT_FINITE
        if token in self.stop_tokens:
            return FinishReason.STOP
        return FinishReason.LENGTH if len(self.tokens) >= self.max_length else None
