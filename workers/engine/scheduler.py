"""Continuous batching. There is no prefill or decode phase: computed tokens catch up with known tokens."""

from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from kvcache.cache import HybridKVCache, PrefixMatch
from kvcache.geometry import Geometry
from kvcache.sequence import PagedSequence
from workers.batch import MAX_PROMPT_LOGPROB_ROWS, Batch
from workers.engine.grammars import GrammarMatcher
from workers.messages import FinishReason, Logprobs, Request, RequestOutput

SampledToken = tuple[int | None, Logprobs | None]
"""A sampled token, or None where the scores were not finite; and its log-probabilities if they were asked for."""

NEIGHBOURS = 32
"""How many waiting requests a new one is compared with for a common prefix."""


class RequestState(PagedSequence):
    """A request inside the engine."""

    __slots__ = ("cached_tokens", "matcher", "most_tokens", "plain", "request", "stop_tokens", "unscored")

    def __init__(self, request: Request, matcher: GrammarMatcher | None = None) -> None:
        super().__init__(request.prompt, request.cache_salt)
        self.tokens.extend(request.generated)
        self.request, self.matcher = request, matcher
        self.plain = matcher is None and request.sampling.plain and not request.min_tokens
        self.stop_tokens = request.stop_tokens | request.extra_stop_tokens
        self.most_tokens = self.prompt_length + request.max_tokens
        self.cached_tokens: int | None = None  # settled when it is first admitted
        # The rows whose logits are still wanted, each to score the token after it.
        self.unscored = range((request.score_from or self.prompt_length) - 1, self.prompt_length - 1)

    def reusable(self) -> PagedSequence:
        """As much of it as the cache may serve: a row that is not computed yields no logits."""
        return PagedSequence(self.tokens[: self.unscored.start + 1], self.salt) if self.unscored else self

    def narrow(self, budget: int) -> int:
        """What is left of a step's budget for this job and those after it."""
        return min(budget, MAX_PROMPT_LOGPROB_ROWS) if self.unscored else budget


@dataclass(frozen=True)
class ScheduledStep:
    work: list[tuple[RequestState, int]]  # with the number of tokens that each computes
    sampled: list[RequestState]  # those that reach their last known token
    batch: Batch
    scored: Sequence[tuple[RequestState, range]] = ()  # the rows of the batch that score each one's prompt


class Scheduler:
    """Serves in order of arrival. When pages run out, the newest request gives its pages up and waits."""

    def __init__(self, cache: HybridKVCache) -> None:
        self.cache = cache
        self.running: dict[str, RequestState] = {}
        self.waiting: deque[RequestState] = deque()
        self._refused: tuple[RequestState, int, Geometry, int] | None = None

    def add(self, request: Request, matcher: GrammarMatcher | None = None) -> None:
        job = RequestState(request, matcher)
        for other in chain(self.running.values(), islice(reversed(self.waiting), NEIGHBOURS)):
            if other.computed < other.prompt_length and (shared := job.pages_shared_with(other, self.cache.page_size)):
                other.branches.add(shared)
        self.waiting.append(job)

    def cancel(self, request_id: str) -> None:
        if job := self.running.pop(request_id, None):
            self.cache.release(job)
        else:
            self.waiting = deque(job for job in self.waiting if job.request.id != request_id)

    def schedule(self) -> ScheduledStep | None:
        budget, page_size = self.cache.limits.effective_prefill, self.cache.page_size
        work, waiting_before = [], len(self.waiting)
        for job in list(self.running.values()):
            if not job.pages:  # preempted by an older one a moment ago, and so were all after it
                break
            count = len(job.tokens) - job.computed
            if count > 1:
                budget = job.narrow(budget)
                count = min(count, budget)
                budget -= count
            has_pages = job.computed + count <= len(job.pages) * page_size  # as in most steps, which saves a call
            if count and (has_pages or self.cache.extend(job, count) or self._preempt_for(job, count)):
                work.append((job, count))
        if len(self.waiting) == waiting_before:
            self._admit(work, budget)
        return self._step(work) if work else None

    def commit(self, step: ScheduledStep, samples: Sequence[SampledToken]) -> list[RequestOutput]:
        outputs = []
        finish: FinishReason | None
        with self.cache.committing():
            for job, count in step.work:
                self.cache.advance(job, count)
            for job, (token, logprobs) in zip(step.sampled, samples, strict=True):
                request, tokens = job.request, job.tokens
                if token is None:
                    finish = (
                        FinishReason.GRAMMAR_FAILED if job.matcher and job.matcher.failed else FinishReason.NOT_FINITE
                    )
                elif token in job.stop_tokens:
                    finish = FinishReason.STOP
                else:
                    finish = FinishReason.LENGTH if len(tokens) + 1 >= job.most_tokens else None
                new, scores = [] if token is None else [token], [logprobs] if logprobs else []
                if finish:
                    self.cache.release(self.running.pop(request.id))
                else:
                    tokens.append(new[0])
                outputs.append(RequestOutput(request.id, new, scores, job.cached_tokens or 0, finish))
        return outputs

    def preempt_newest(self) -> RequestState:
        _, job = self.running.popitem()
        self.cache.release(job)
        self.waiting.appendleft(job)
        return job

    def _preempt_for(self, job: RequestState, count: int) -> bool:
        """Make room for `job`; False if it had to go itself."""
        while self.preempt_newest() is not job:
            if self.cache.extend(job, count):
                return True
        return False

    def _admit(self, work: list[tuple[RequestState, int]], budget: int) -> None:
        while self.waiting and budget and len(self.running) < self.cache.geometry.max_running_requests:
            job = self.waiting[0]
            circumstances = job, len(self.running), self.cache.limits, self.cache.transfers_ended
            if circumstances == self._refused:  # nothing has made room since, and matching again takes long
                return
            reusable, budget = job.reusable(), job.narrow(budget)
            match = self.cache.match(reusable)
            if self._is_being_computed(reusable, match, work):
                return
            # One spare page for each running request keeps a newcomer from being preempted at once.
            count = self.cache.admit(job, match, budget, headroom=len(self.running))
            self._refused = None if count else circumstances
            if not count:
                return
            if job.cached_tokens is None:
                job.cached_tokens = min(job.computed, job.prompt_length)
            self.running[job.request.id] = self.waiting.popleft()
            work.append((job, count))
            budget -= count

    def _is_being_computed(self, job: PagedSequence, match: PrefixMatch, work: list[tuple[RequestState, int]]) -> bool:
        """Whether waiting for this step would give `job` a longer hit."""
        return any(
            job.pages_shared_with(other, self.cache.page_size) > max(match.resumable, len(other.nodes))
            for other, count in work
            if count > 1
        )

    def _step(self, work: list[tuple[RequestState, int]]) -> ScheduledStep:
        tokens, positions, tables, rows, full_pages = (array("i") for _ in range(5))
        sampled = []
        for job, count in work:
            start, stop = job.computed, job.computed + count
            if count == 1:
                tokens.append(job.tokens[start])
                positions.append(start)
                tables.append(len(full_pages))
            else:
                tokens += job.tokens[start:stop]
                positions.frombytes(np.arange(start, stop, dtype=np.int32).tobytes())
                tables += array("i", [len(full_pages)]) * count
            full_pages += job.pages
            if stop == len(job.tokens):
                sampled.append(job)
                rows.append(len(tokens) - 1)
        pages = self.cache.page_table(full_pages)
        scored = _scored_rows(work) if len(rows) < len(tokens) else ()
        if scored:
            rows = array("i", sorted(chain(rows, *(part for _, part in scored))))
        batch = Batch(np.asarray(tokens), np.asarray(positions), np.asarray(tables), pages, np.asarray(rows))
        return ScheduledStep(work, sampled, batch, scored)


def _scored_rows(work: list[tuple[RequestState, int]]) -> list[tuple[RequestState, range]]:
    scored, row = [], 0
    for job, count in work:
        start, stop = job.unscored.start - job.computed, min(job.unscored.stop - job.computed, count)
        if start < stop:
            scored.append((job, range(row + start, row + stop)))
        row += count
    return scored
