"""Runs the choices of one reply concurrently, and gathers what is new in them into deltas."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple, Protocol

from cluster.serving.choice import ChoiceBuilder
from cluster.serving.messages import Delta, Generation, KeepAlive, ReplyProgress, Usage
from cluster.serving.model import ChoiceTask, ServedModel
from cluster.serving.replicas import Whereabouts
from workers.messages import Request, RequestOutput

KEEP_ALIVE_SECONDS = 10.0
"""A streamed reply that has had nothing to send for this long yields a `KeepAlive`."""

DELTA_ENTRIES = 8192
"""A reply that is not streamed yields a delta once it has this many tokens and log-probabilities to send.

To pickle a large reply in one piece would stall the deployment, and then the gateway, for seconds.
"""


class EngineClient(Protocol):
    """Runs a request on some group, and keeps `whereabouts` up to date. `Replicas` implements it."""

    def generate(self, request: Request, whereabouts: Whereabouts) -> AsyncGenerator[RequestOutput, None]: ...


class _FirstOutput(NamedTuple):
    group: str
    received_at: float


class Reply:
    """The reply to one `Generation`, while it is being generated."""

    def __init__(self, model: ServedModel, generation: Generation, tasks: list[ChoiceTask]) -> None:
        self._generation = generation
        self._omitted = tasks[0].omitted
        self._builders = [ChoiceBuilder(index, model, task, generation.stop) for index, task in enumerate(tasks)]
        self._unfinished = {index: task.request for index, task in enumerate(tasks)}
        self._changed: set[int] = set()  # the choices that have had output since the last delta
        self._unsent_entries = 0
        self._has_news = asyncio.Event()  # set when there is a delta to yield, or an error to raise
        self._error: BaseException | None = None
        self._whereabouts = Whereabouts()
        self._first_output: _FirstOutput | None = None
        self._has_named_weights = False

    def catch_up(self, progress: ReplyProgress) -> None:
        """Take over a reply that another deployment began. Call it before `run`; it takes time for each token."""
        self._whereabouts.weights = progress.weights
        for index, choice in progress.choices.items():
            self._unfinished[index] = self._builders[index].catch_up(choice)
            if choice.finished:
                del self._unfinished[index]

    async def run(self, engines: EngineClient) -> AsyncGenerator[Delta | KeepAlive, None]:
        """Yield deltas until every choice has finished. Most replies that are not streamed are a single delta.

        Closing the generator early cancels every choice, and so does an error in one of them.
        """
        runs = [asyncio.create_task(self._run_choice(index, engines)) for index in self._unfinished]
        try:
            while self._unfinished or self._changed:
                try:
                    async with asyncio.timeout(KEEP_ALIVE_SECONDS if self._generation.stream else None):
                        await self._has_news.wait()
                except TimeoutError:
                    yield KeepAlive(replica=self._whereabouts.group, omitted=self._omitted)
                    continue
                if self._error:
                    raise self._error
                yield self._take_delta()
        finally:
            for run in runs:
                run.cancel()

    async def _run_choice(self, index: int, engines: EngineClient) -> None:
        """Feed one choice's outputs to its builder, and wake `run` when there is something to send."""
        builder = self._builders[index]
        try:
            async with aclosing(engines.generate(self._unfinished[index], self._whereabouts)) as outputs:
                async for output in outputs:
                    builder.add(output)
                    if self._first_output is None:
                        self._first_output = _FirstOutput(self._whereabouts.group or "", time.time())
                    self._changed.add(index)
                    self._unsent_entries += _count_entries(output)
                    if builder.finished:
                        del self._unfinished[index]
                    if self._generation.stream or not self._unfinished or self._unsent_entries >= DELTA_ENTRIES:
                        self._has_news.set()
                    if builder.finished:
                        return
        except BaseException as error:  # This includes a tokenizer's panic, and a cancellation that `run` did not make.
            self._error = error
            self._has_news.set()

    def _take_delta(self) -> Delta:
        """Return all that is new since the last delta, with the usage so far."""
        assert self._first_output
        choices = [self._builders[index].take() for index in sorted(self._changed)]
        self._changed.clear()
        self._unsent_entries = 0
        self._has_news.clear()
        one_per_prompt = self._builders[:: self._generation.n]  # A prompt counts once, however many choices it has.
        usage = Usage(
            prompt_tokens=sum(len(builder.task.request.prompt) for builder in one_per_prompt),
            cached_tokens=sum(builder.cached_tokens or 0 for builder in one_per_prompt),
            completion_tokens=sum(builder.completion_tokens for builder in self._builders),
            reasoning_tokens=sum(builder.reasoning_tokens for builder in self._builders),
        )
        weights = None if self._has_named_weights else self._whereabouts.weights
        self._has_named_weights = True
        return Delta(
            replica=self._first_output.group,
            first_token_at=self._first_output.received_at,
            usage=usage,
            choices=choices,
            last=not self._unfinished,
            omitted=self._omitted,
            weights=weights,
        )


def _count_entries(output: RequestOutput) -> int:
    return len(output.tokens) + sum(1 + len(each.top) for each in (*output.prompt_logprobs, *output.logprobs))
