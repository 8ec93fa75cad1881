"""Runs the choices of one reply concurrently, and gathers what is new in them into deltas."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Protocol

from cluster.serving.choice import ChoiceBuilder
from cluster.serving.messages import Delta, Generation, KeepAlive, ReplyProgress, Usage
from cluster.serving.model import ChoiceTask, ServedModel
from cluster.serving.replicas import Whereabouts
from cluster.serving.timing import ReplyTimer, ReplyTiming
from workers.messages import Request, RequestOutput

KEEP_ALIVE_SECONDS = 10.0
"""A streamed reply that has had nothing to send for this long yields a `KeepAlive`."""

TIMING_DELAY_SECONDS = 0.1
"""News of a reply's timing waits this long for a delta to carry it, so that a quick reply needs no further message.

It then leaves by itself, since the gateway hears nothing more once it has cancelled a request.
"""

DELTA_ENTRIES = 8192
"""A reply that is not streamed yields a delta once it has this many tokens and log-probabilities to send.

To pickle a large reply in one piece would stall the deployment, and then the gateway, for seconds.
"""


class EngineClient(Protocol):
    """Runs a request on some group, and keeps `whereabouts` up to date. `Replicas` implements it."""

    def generate(self, request: Request, whereabouts: Whereabouts) -> AsyncGenerator[RequestOutput, None]: ...


class Reply:
    """The reply to one `Generation`, while it is being generated. `ignored` names the fields that had no effect."""

    def __init__(
        self,
        model: ServedModel,
        generation: Generation,
        tasks: list[ChoiceTask],
        adapter: str | None = None,
        ignored: tuple[str, ...] = (),
    ) -> None:
        self._generation = generation
        self._omitted = tasks[0].omitted + ignored
        self._builders = [ChoiceBuilder(index, model, task, generation.stop) for index, task in enumerate(tasks)]
        self._unfinished = {index: task.request for index, task in enumerate(tasks)}
        self._changed: set[int] = set()  # the choices that have had output since the last delta
        self._unsent_entries = 0
        self._has_delta = False
        self._has_news = asyncio.Event()  # set when there is a delta or a timing to yield, or an error to raise
        self._error: BaseException | None = None
        self._timer = ReplyTimer(on_news=self._send_timing_soon)
        self._timing_alarm: asyncio.TimerHandle | None = None
        self._whereabouts = Whereabouts(timer=self._timer, adapter=adapter)
        self._first_group: str | None = None
        self._has_named_weights = False

    def catch_up(self, progress: ReplyProgress) -> None:
        """Take over a reply that another deployment began. Call it before `run`; it takes time for each token."""
        self._whereabouts.weights = progress.weights
        self._whereabouts.adapter_key = progress.adapter_key
        for index, choice in progress.choices.items():
            self._unfinished[index] = self._builders[index].catch_up(choice)
            if choice.finished:
                del self._unfinished[index]

    async def run(self, engines: EngineClient) -> AsyncGenerator[Delta | KeepAlive | ReplyTiming, None]:
        """Yield deltas until every choice has finished. Most replies that are not streamed are a single delta.

        Closing the generator early cancels every choice, and so does an error in one of them.
        """
        runs = [asyncio.create_task(self._run_choice(index, engines)) for index in self._unfinished]
        keep_alive_at = self._next_keep_alive()
        try:
            while self._unfinished or self._changed:
                item = await self._next_item(keep_alive_at)
                yield item
                if not isinstance(item, ReplyTiming):  # That does not reach the client.
                    keep_alive_at = self._next_keep_alive()
        finally:
            for run in runs:
                run.cancel()

    def _next_keep_alive(self) -> float | None:
        return asyncio.get_running_loop().time() + KEEP_ALIVE_SECONDS if self._generation.stream else None

    async def _next_item(self, keep_alive_at: float | None) -> Delta | KeepAlive | ReplyTiming:
        try:
            async with asyncio.timeout_at(keep_alive_at):
                await self._has_news.wait()
        except TimeoutError:
            return KeepAlive(replica=self._whereabouts.group, omitted=self._omitted)
        if self._error:
            raise self._error
        item = self._take_delta() if self._has_delta else self._take_timing()
        if not self._timer.has_news:  # Otherwise the delta has not carried the timing, which is the next item.
            self._has_news.clear()
        return item

    async def _run_choice(self, index: int, engines: EngineClient) -> None:
        """Feed one choice's outputs to its builder, and wake `run` when there is something to send."""
        builder = self._builders[index]
        try:
            async with aclosing(engines.generate(self._unfinished[index], self._whereabouts)) as outputs:
                async for output in outputs:
                    builder.add(output)
                    if self._first_group is None:
                        self._first_group = self._whereabouts.group or ""
                    self._changed.add(index)
                    self._unsent_entries += _count_entries(output)
                    if builder.finished:
                        del self._unfinished[index]
                    if self._generation.stream or not self._unfinished or self._unsent_entries >= DELTA_ENTRIES:
                        self._has_delta = True
                        self._has_news.set()
                    if builder.finished:
                        return
        except BaseException as error:  # This includes a tokenizer's panic, and a cancellation that `run` did not make.
            self._error = error
            self._has_news.set()

    def _send_timing_soon(self) -> None:
        self._timing_alarm = asyncio.get_running_loop().call_later(TIMING_DELAY_SECONDS, self._has_news.set)

    def _take_timing(self) -> ReplyTiming:
        if self._timing_alarm:
            self._timing_alarm.cancel()
        return self._timer.take()

    def _take_delta(self) -> Delta:
        """Return all that is new since the last delta, with the usage so far."""
        assert self._first_group is not None
        choices = [self._builders[index].take() for index in sorted(self._changed)]
        self._changed.clear()
        self._unsent_entries = 0
        self._has_delta = False
        one_per_prompt = self._builders[:: self._generation.n]  # A prompt counts once, however many choices it has.
        usage = Usage(
            prompt_tokens=sum(len(builder.task.request.prompt) for builder in one_per_prompt),
            cached_tokens=sum(builder.cached_tokens or 0 for builder in one_per_prompt),
            completion_tokens=sum(builder.completion_tokens for builder in self._builders),
            reasoning_tokens=sum(builder.reasoning_tokens for builder in self._builders),
            accepted_drafts=sum(builder.accepted_drafts for builder in self._builders),
            rejected_drafts=sum(builder.rejected_drafts for builder in self._builders),
        )
        weights = None if self._has_named_weights else self._whereabouts.weights
        self._has_named_weights = True
        last = not self._unfinished
        carries_timing = last or (self._generation.stream and self._timer.has_news)
        return Delta(
            replica=self._first_group,
            usage=usage,
            choices=choices,
            last=last,
            omitted=self._omitted,
            weights=weights,
            adapter_key=self._whereabouts.adapter_key if weights else None,
            timing=self._take_timing() if carries_timing else None,
        )


def _count_entries(output: RequestOutput) -> int:
    return len(output.tokens) + sum(1 + len(each.top) for each in (*output.prompt_logprobs, *output.logprobs))
