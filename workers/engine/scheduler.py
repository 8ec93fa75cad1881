"""The scheduler: continuous batching with chunked prefill, prefix caching and preemption. It touches no tensor.

There is no prefill phase and no decode phase. In each step, every request's computed tokens catch up with its known
tokens: by one token if it is decoding, and by a chunk of the step's prefill budget if it is not.
"""

from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from kvcache.cache import HybridKVCache, PrefixMatch
from kvcache.geometry import Geometry
from kvcache.sequence import PagedSequence
from workers.batch import Batch
from workers.engine.grammars import GrammarMatcher
from workers.engine.request_state import RequestState
from workers.messages import Logprobs, Request, RequestOutput

PREFIX_NEIGHBOURS = 32
"""How many waiting requests a new one is compared with, to find a common prefix."""

TokenCounts = dict[RequestState, int]
"""The requests of one step, in order, with the number of tokens that each computes."""


class SampledToken(NamedTuple):
    token: int | None  # None if the logits were not finite, or the grammar allowed no token
    logprobs: Logprobs | None = None


@dataclass(frozen=True)
class ScheduledStep:
    """What the scheduler has chosen for one step. Only `batch` is sent to the other ranks."""

    token_counts: TokenCounts
    sampled_requests: list[RequestState]  # those that reach their last known token, and so get a new one
    batch: Batch
    scored: dict[RequestState, range]  # the rows of the batch that give each request's prompt log-probabilities


class _Refusal(NamedTuple):
    """The circumstances in which the cache turned a request away. Until they change, it would do so again."""

    state: RequestState
    running: int
    limits: Geometry
    transfers_ended: int


class Scheduler:
    """Serves requests in order of arrival. When pages run out, the newest request is preempted and later recomputed."""

    def __init__(self, cache: HybridKVCache) -> None:
        self.cache = cache
        self.running: dict[str, RequestState] = {}
        self.waiting: deque[RequestState] = deque()
        self._last_refusal: _Refusal | None = None

    def add(self, request: Request, matcher: GrammarMatcher | None = None) -> None:
        """Queue a request, and have any prompt that shares a prefix with it leave a resume point where they part."""
        state = RequestState(request, matcher)
        for other in chain(self.running.values(), islice(reversed(self.waiting), PREFIX_NEIGHBOURS)):
            if other.computed < other.prompt_length:
                if shared := state.pages_shared_with(other, self.cache.page_size):
                    other.branches.add(shared)
        self.waiting.append(state)

    def cancel(self, request_id: str) -> None:
        if state := self.running.pop(request_id, None):
            self.cache.release(state)
        else:
            self.waiting = deque(state for state in self.waiting if state.request.id != request_id)

    def schedule(self) -> ScheduledStep | None:
        """Choose the next step: the running requests first, and then as many waiting ones as fit."""
        budget = self.cache.limits.effective_prefill
        page_size = self.cache.page_size
        waiting_before = len(self.waiting)
        token_counts: TokenCounts = {}
        for state in list(self.running.values()):
            if not state.pages:  # An older request has just preempted it, and all those after it.
                break
            count = len(state.tokens) - state.computed
            if count > 1:
                budget = state.limit_budget(budget)
                count = min(count, budget)
                budget -= count
            has_pages = state.computed + count <= len(state.pages) * page_size  # Most steps need no new page.
            if count and (has_pages or self._extend_or_preempt(state, count)):
                token_counts[state] = count
        preempted = len(self.waiting) > waiting_before
        if not preempted:
            self._admit_waiting(token_counts, budget)
        return self._build_step(token_counts) if token_counts else None

    def commit(self, step: ScheduledStep, samples: Sequence[SampledToken]) -> list[RequestOutput]:
        """Record a step that has run: advance the KV cache, append the sampled tokens, and end finished requests."""
        outputs = []
        with self.cache.committing():
            for state, count in step.token_counts.items():
                self.cache.advance(state, count)
            for state, (token, logprobs) in zip(step.sampled_requests, samples, strict=True):
                finish = state.finish_reason(token)
                new_tokens = [] if token is None else [token]
                if finish:
                    self.cache.release(self.running.pop(state.request.id))
                else:
                    state.tokens.fromlist(new_tokens)
                output = RequestOutput(
                    request_id=state.request.id,
                    tokens=new_tokens,
                    logprobs=[logprobs] if logprobs else [],
                    cached_tokens=state.cached_tokens or 0,
                    finish=finish,
                )
                outputs.append(output)
        return outputs

    def preempt_newest(self) -> RequestState:
        """Take the pages of the newest running request, and put it at the head of the queue."""
        _, state = self.running.popitem()
        self.cache.release(state)
        self.waiting.appendleft(state)
        return state

    def _extend_or_preempt(self, state: RequestState, count: int) -> bool:
        """Get pages for `count` more tokens, preempting newer requests as needed. False means it had to go itself."""
        while not self.cache.extend(state, count):
            if self.preempt_newest() is state:
                return False
        return True

    def _admit_waiting(self, token_counts: TokenCounts, budget: int) -> None:
        """Add waiting requests to the step, in order, until the budget, the batch or the KV cache is full."""
        while self.waiting and budget and len(self.running) < self.cache.geometry.max_running_requests:
            state = self.waiting[0]
            refusal = _Refusal(
                state=state,
                running=len(self.running),
                limits=self.cache.limits,
                transfers_ended=self.cache.transfers_ended,
            )
            if refusal == self._last_refusal:  # Nothing has made room since, and matching a long prompt is slow.
                return
            prefix = state.cacheable_prefix()
            budget = state.limit_budget(budget)
            match = self.cache.match(prefix)
            if self._is_being_computed(prefix, match, token_counts):
                return
            # One spare page for each running request keeps a newcomer from being preempted at once.
            count = self.cache.admit(state, match, chunk=budget, headroom=len(self.running))
            self._last_refusal = None if count else refusal
            if not count:
                return
            if state.cached_tokens is None:
                state.cached_tokens = min(state.computed, state.prompt_length)
            self.running[state.request.id] = self.waiting.popleft()
            token_counts[state] = count
            budget -= count

    def _is_being_computed(self, prefix: PagedSequence, match: PrefixMatch, token_counts: TokenCounts) -> bool:
        """Say whether this step computes more of `prefix`, so that waiting would give a longer prefix cache hit."""
        return any(
            prefix.pages_shared_with(other, self.cache.page_size) > max(match.resumable, len(other.nodes))
            for other, count in token_counts.items()
            if count > 1
        )

    def _build_step(self, token_counts: TokenCounts) -> ScheduledStep:
        """Flatten the chosen requests into one batch, with a row for each token to compute."""
        tokens = array("i")
        positions = array("i")
        table_starts = array("i")
        full_pages = array("i")
        logit_rows = array("i")
        sampled = []
        for state, count in token_counts.items():
            start = state.computed
            stop = start + count
            if count == 1:  # This is the fast path for decode.
                tokens.append(state.tokens[start])
                positions.append(start)
                table_starts.append(len(full_pages))
            else:
                tokens += state.tokens[start:stop]
                positions.frombytes(np.arange(start, stop, dtype=np.int32).tobytes())
                table_starts += array("i", [len(full_pages)]) * count
            full_pages += state.pages
            if stop == len(state.tokens):
                sampled.append(state)
                logit_rows.append(len(tokens) - 1)
        has_prefill = len(logit_rows) < len(tokens)
        scored = _prompt_logprob_rows(token_counts) if has_prefill else {}
        if scored:
            logit_rows = array("i", sorted(chain(logit_rows, *scored.values())))
        batch = Batch(
            tokens=np.asarray(tokens),
            positions=np.asarray(positions),
            table_starts=np.asarray(table_starts),
            pages=self.cache.page_table(full_pages),
            sampled=np.asarray(logit_rows),
        )
        return ScheduledStep(token_counts=token_counts, sampled_requests=sampled, batch=batch, scored=scored)


def _prompt_logprob_rows(token_counts: TokenCounts) -> dict[RequestState, range]:
    """Find the rows of the batch whose logits give the log-probabilities that requests want of their prompts."""
    scored = {}
    first_row = 0
    for state, count in token_counts.items():
        start = state.unscored.start - state.computed
        stop = min(state.unscored.stop - state.computed, count)
        if start < stop:
            scored[state] = range(first_row + start, first_row + stop)
        first_row += count
    return scored
