"""Runs the choices of one reply concurrently, and gathers what is new in them into deltas."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import NamedTuple, Protocol

from cluster.serving.choice import ChoiceBuilder
from cluster.serving.messages import Delta, Generation, KeepAlive, Usage
from cluster.serving.model import ChoiceTask, ServedModel
from workers.messages import Request, RequestOutput

KEEP_ALIVE_SECONDS = 10.0
"""A streamed reply that has had nothing to send for this long yields a `KeepAlive`."""


class EngineClient(Protocol):
    """Runs a request on some group, and calls `placed` with that group's name. `Replicas` implements it."""

    def generate(self, request: Request, placed: Callable[[str], None]) -> AsyncGenerator[RequestOutput, None]: ...


class _FirstOutput(NamedTuple):
    group: str
    received_at: float


class Reply:
    """The reply to one `Generation`, while it is being generated."""

    def __init__(self, model: ServedModel, generation: Generation, tasks: list[ChoiceTask]) -> None:
        self._generation = generation
        self._omitted = tasks[0].omitted
        self._builders = [ChoiceBuilder(index, model, task, generation.stop) for index, task in enumerate(tasks)]
        self._unfinished = len(tasks)
        self._changed: set[int] = set()  # the choices that have had output since the last delta
        self._has_news = asyncio.Event()  # set when there is a delta to yield, or an error to raise
        self._error: Exception | None = None
        self._placed_on: str | None = None  # the last group to which a choice was sent
        self._first_output: _FirstOutput | None = None

    async def run(self, engines: EngineClient) -> AsyncGenerator[Delta | KeepAlive, None]:
        """Yield deltas until every choice has finished. A reply that is not streamed is a single delta.

        Closing the generator early cancels every choice, and so does an error in one of them.
        """
        runs = [asyncio.create_task(self._run_choice(index, engines)) for index in range(len(self._builders))]
        try:
            while self._unfinished or self._changed:
                try:
                    async with asyncio.timeout(KEEP_ALIVE_SECONDS if self._generation.stream else None):
                        await self._has_news.wait()
                except TimeoutError:
                    yield KeepAlive(replica=self._placed_on, omitted=self._omitted)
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
        group = ""

        def placed(chosen_group: str) -> None:
            nonlocal group
            group = chosen_group
            self._placed_on = chosen_group

        try:
            async with aclosing(engines.generate(builder.task.request, placed)) as outputs:
                async for output in outputs:
                    builder.add(output)
                    if self._first_output is None:
                        self._first_output = _FirstOutput(group, time.time())
                    self._changed.add(index)
                    if builder.finished:
                        self._unfinished -= 1
                    if self._generation.stream or not self._unfinished:
                        self._has_news.set()
                    if builder.finished:
                        return
        except Exception as error:
            self._error = error
            self._has_news.set()

    def _take_delta(self) -> Delta:
        """Return all that is new since the last delta, with the usage so far."""
        assert self._first_output
        choices = [self._builders[index].take() for index in sorted(self._changed)]
        self._changed.clear()
        self._has_news.clear()
        one_per_prompt = self._builders[:: self._generation.n]  # A prompt counts once, however many choices it has.
        usage = Usage(
            prompt_tokens=sum(len(builder.task.request.prompt) for builder in one_per_prompt),
            cached_tokens=sum(builder.cached_tokens or 0 for builder in one_per_prompt),
            completion_tokens=sum(builder.completion_tokens for builder in self._builders),
            reasoning_tokens=sum(builder.reasoning_tokens for builder in self._builders),
        )
        return Delta(
            replica=self._first_output.group,
            first_token_at=self._first_output.received_at,
            usage=usage,
            choices=choices,
            last=not self._unfinished,
            omitted=self._omitted,
        )
