"""One reply: its choices run side by side, and what is new in them leaves together."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Protocol

from cluster.serving.choice import ChoiceBuilder
from cluster.serving.messages import Delta, Generation, Usage, Waiting
from cluster.serving.model import ServedModel, Task
from workers.messages import Request, RequestOutput

KEEP_ALIVE_SECONDS = 10.0


class Engines(Protocol):
    def generate(self, request: Request, placed: Callable[[str], None]) -> AsyncGenerator[RequestOutput, None]: ...


class Reply:
    def __init__(self, model: ServedModel, generation: Generation, tasks: list[Task]) -> None:
        self._generation, self._omitted = generation, tasks[0].omitted
        self._builders = [ChoiceBuilder(index, model, task, generation.stop) for index, task in enumerate(tasks)]
        self._unfinished, self._changed = len(tasks), set[int]()
        self._has_news = asyncio.Event()
        self._error: Exception | None = None
        self._placed_on: str | None = None
        self._begun: tuple[str, float] | None = None  # by which group, and when

    async def run(self, engines: Engines) -> AsyncGenerator[Delta | Waiting, None]:
        """Closing the generator early cancels every choice, and so does an error in one."""
        runs = [asyncio.create_task(self._run_choice(index, engines)) for index in range(len(self._builders))]
        try:
            while self._unfinished or self._changed:
                try:
                    async with asyncio.timeout(KEEP_ALIVE_SECONDS if self._generation.stream else None):
                        await self._has_news.wait()
                except TimeoutError:
                    yield Waiting(self._placed_on, self._omitted)
                    continue
                if self._error:
                    raise self._error
                yield self._take()
        finally:
            for run in runs:
                run.cancel()

    async def _run_choice(self, index: int, engines: Engines) -> None:
        builder, group = self._builders[index], ""

        def placed(on: str) -> None:
            nonlocal group
            group = self._placed_on = on

        try:
            async with aclosing(engines.generate(builder.task.request, placed)) as outputs:
                async for output in outputs:
                    builder.add(output)
                    self._begun = self._begun or (group, time.time())
                    self._changed.add(index)
                    self._unfinished -= builder.finished
                    if self._generation.stream or not self._unfinished:
                        self._has_news.set()
                    if builder.finished:
                        return
        except Exception as error:
            self._error = error
            self._has_news.set()

    def _take(self) -> Delta:
        assert self._begun
        choices = [self._builders[index].take() for index in sorted(self._changed)]
        self._changed.clear()
        self._has_news.clear()
        firsts = self._builders[:: self._generation.n]  # a prompt counts once
        usage = Usage(
            sum(len(builder.task.request.prompt) for builder in firsts),
            sum(builder.cached_tokens or 0 for builder in firsts),
            sum(builder.completion_tokens for builder in self._builders),
            sum(builder.reasoning_tokens for builder in self._builders),
        )
        return Delta(*self._begun, usage, choices, last=not self._unfinished, omitted=self._omitted)
