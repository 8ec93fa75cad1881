"""Runs an engine on a thread of its own, and serves it to callers on an event loop.

Only that thread touches the engine. Callers reach it through commands, which run between two steps.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from workers.engine.base import BaseEngine
from workers.engine.core import Engine
from workers.engine.offloading import ReadFailed
from workers.messages import FinishReason, PoolingRequest, Request, RequestOutput
from workers.model.lora import AdapterSpec
from workers.rebuild import RebuildAnswer, RebuildOrder
from workers.server.event_log import SchedulerEventLog
from workers.server.outbox import Outbox
from workers.status import RankStatus

LAST_SAVES_SECONDS = 10.0
"""The longest that a drained group waits for its copies to the host tier."""

T = TypeVar("T")


class EngineService:
    """The bridge between the worker actor's event loop and the engine's thread."""

    def __init__(self, engine: BaseEngine[Any], loop: asyncio.AbstractEventLoop, chunks_per_second: float) -> None:
        self._loop = loop
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        # The engine's thread writes these.
        self._engine = engine
        self._outbox = Outbox(chunks_per_second)
        self._event_log = SchedulerEventLog()
        engine.report_events(to=self._event_log.record)
        self._status = engine.status()
        # The event loop writes these.
        self._inboxes: dict[str, asyncio.Queue[RequestOutput]] = {}  # by request, until its last output has left
        self._idle = asyncio.Event()
        self._accepting = True
        self._last_request_ended = 0.0

    def run(self) -> None:
        """Run commands and steps in turn, on the engine's thread. This ends only by an exception."""
        while True:
            if not self._engine.busy:
                self._engine.settle()
                self._status = self._engine.status()
                self._run_next_command()  # This blocks until there is one.
            while not self._commands.empty():
                self._run_next_command()
            outputs = self._event_log.attach(self._outbox.pass_on(self._step(), time.monotonic()))
            self._status = self._engine.status()
            if outputs:
                self._loop.call_soon_threadsafe(self._deliver, outputs)

    async def generate(self, request: Request | PoolingRequest) -> AsyncGenerator[RequestOutput, None]:
        """Run a request and yield its outputs, or none if the group is draining. Closing it early cancels it."""
        if not self._accepting:
            return
        inbox = self._inboxes[request.id] = asyncio.Queue()
        self._idle.clear()

        def enqueue(add: Callable[[], None]) -> None:
            self._commands.put(partial(self._add, request, add))

        finished = False
        try:
            self._engine.prepare(request, then=enqueue)
            while not finished:
                output = await inbox.get()
                finished = output.finish is not None
                yield output
        finally:
            self._end(request.id)
            if not finished:
                self._commands.put(partial(self._cancel, request.id))

    async def drain(self, seconds: float, for_good: bool) -> None:
        """Take no more requests, and wait for those in flight.

        Any that outlast `seconds` are left for their clients to resume elsewhere or, `for_good`, are ended.
        """
        self._accepting = False
        if not await self._becomes_idle(seconds) and for_good:
            self._deliver([RequestOutput.ending(request_id, FinishReason.UNLOADED) for request_id in self._inboxes])
            await self._becomes_idle(1.0)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._between_steps(self._engine.settle), LAST_SAVES_SECONDS)

    async def rebuild(self, order: RebuildOrder) -> RebuildAnswer:
        assert isinstance(self._engine, Engine), "a pooling model has no KV cache to rebuild"
        return await self._between_steps(partial(self._engine.rebuilds.obey, order))

    async def set_adapters(self, adapters: Sequence[AdapterSpec]) -> dict[str, str]:
        return await self._between_steps(partial(self._engine.adapters.set, adapters))

    def status(self) -> RankStatus:
        return RankStatus(
            progress=self._engine.progress,
            weight_cache=self._engine.weight_cache,
            engine=self._status,
            busy=self._engine.busy or not self._commands.empty(),
            in_flight=len(self._inboxes),
            last_request_ended=self._last_request_ended,
        )

    def _step(self) -> list[RequestOutput]:
        """Run a step. If an expert cannot be read, its requests fail, and the waiting ones go to another group."""
        try:
            return self._engine.step()
        except ReadFailed as error:
            assert isinstance(self._engine, Engine)
            endings = [
                replace(RequestOutput.ending(request_id, FinishReason.READ_FAILED), cause=str(error))
                for request_id in self._engine.scheduler.running
            ]
            self._loop.call_soon_threadsafe(self._deliver, endings)
            raise

    def _run_next_command(self) -> None:
        command = self._commands.get()
        command()

    def _add(self, request: Request | PoolingRequest, add: Callable[[], None]) -> None:
        if request.id not in self._inboxes:  # It was cancelled while its grammar compiled.
            return
        if self._engine.adapters.holds(request.adapter):
            add()
        else:
            refusal = RequestOutput.ending(request.id, FinishReason.UNKNOWN_ADAPTER)
            self._loop.call_soon_threadsafe(self._deliver, [refusal])

    def _cancel(self, request_id: str) -> None:
        self._engine.cancel(request_id)
        self._outbox.forget(request_id)

    async def _between_steps(self, work: Callable[[], T]) -> T:
        """Run `work` on the engine's thread, and return its result."""
        answer: Future[T] = Future()

        def command() -> None:
            result = work()
            self._status = self._engine.status()
            answer.set_result(result)

        self._commands.put(command)
        return await asyncio.shield(asyncio.wrap_future(answer))

    async def _becomes_idle(self, seconds: float) -> bool:
        if self._inboxes:
            await asyncio.wait([waiter := asyncio.ensure_future(self._idle.wait())], timeout=seconds)
            waiter.cancel()
        return not self._inboxes

    def _deliver(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            if inbox := self._inboxes.get(output.request_id):
                inbox.put_nowait(output)

    def _end(self, request_id: str) -> None:
        del self._inboxes[request_id]
        self._last_request_ended = time.time()
        if not self._inboxes:
            self._idle.set()
