"""Runs an engine on a thread of its own, and serves it to callers on an event loop.

Only that thread touches the engine. Callers reach it through commands, which run between two steps.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from workers.engine.core import Engine
from workers.engine.grammars import GrammarMatcher
from workers.messages import FinishReason, Request, RequestOutput
from workers.rebuild import RebuildAnswer, RebuildOrder
from workers.server.outbox import Outbox
from workers.status import RankStatus

COLLECT_SECONDS = 10.0
"""The longest that `collect` waits for output."""

ABANDONED_SECONDS = 30.0
"""A client that has not collected for this long is gone, and its requests are cancelled."""

LAST_SAVES_SECONDS = 10.0
"""The longest that a drained group waits for its copies to the host tier."""

T = TypeVar("T")


@dataclass
class _Client:
    """The mailbox of one model deployment, which collects the outputs of all its requests in one call."""

    outputs: list[RequestOutput] = field(default_factory=list)
    has_outputs: asyncio.Event = field(default_factory=asyncio.Event)
    last_seen: float = field(default_factory=time.monotonic)


class EngineService:
    """The bridge between the worker actor's event loop and the engine's thread."""

    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop, chunks_per_second: float) -> None:
        self._loop = loop
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        # The engine's thread writes these.
        self._engine = engine
        self._outbox = Outbox(chunks_per_second)
        self._status = engine.status()
        # The event loop writes these.
        self._clients: dict[str, _Client] = {}
        self._owners: dict[str, _Client] = {}  # by request, until its last output has been collected
        self._idle = asyncio.Event()
        self._accepting = True
        self._last_request_ended = 0.0

    def run(self) -> None:
        """Run commands and steps in turn, on the engine's thread. This ends only by an exception."""
        while True:
            if not self._engine.busy:
                self._engine.cache.finish_transfers()
                self._status = self._engine.status()
                self._run_next_command()  # This blocks until there is one.
            while not self._commands.empty():
                self._run_next_command()
            outputs = self._outbox.pass_on(self._engine.step(), time.monotonic())
            self._status = self._engine.status()
            if outputs:
                self._loop.call_soon_threadsafe(self._deliver, outputs)

    def submit(self, client: str, request: Request) -> bool:
        """Queue a request for the engine, or return False if the group is draining."""
        if not self._accepting:
            return False
        self._owners[request.id] = self._client(client)
        self._idle.clear()

        def enqueue(matcher: GrammarMatcher | None) -> None:
            self._commands.put(partial(self._add, request, matcher))

        self._engine.grammars.when_made(request, then=enqueue)
        return True

    def cancel(self, request_id: str) -> None:
        if request_id in self._owners:
            self._end(request_id)
            self._commands.put(lambda: self._engine.scheduler.cancel(request_id))
            self._commands.put(lambda: self._outbox.forget(request_id))

    async def collect(self, client: str) -> list[RequestOutput]:
        """Wait for the new outputs of all of a client's requests. After `COLLECT_SECONDS` it returns none."""
        mailbox = self._client(client)
        try:
            await asyncio.wait_for(mailbox.has_outputs.wait(), COLLECT_SECONDS)
        except TimeoutError:
            return []
        mailbox.has_outputs.clear()
        outputs = mailbox.outputs
        mailbox.outputs = []
        for output in outputs:
            if output.finish and output.request_id in self._owners:
                self._end(output.request_id)
        return outputs

    async def drain(self, seconds: float, for_good: bool) -> None:
        """Take no more requests, and wait for those in flight.

        Any that outlast `seconds` are left for their clients to resume elsewhere or, `for_good`, are ended.
        """
        self._accepting = False
        if not await self._becomes_idle(seconds) and for_good:
            self._deliver(
                [
                    RequestOutput(request_id, tokens=[], logprobs=[], cached_tokens=0, finish=FinishReason.UNLOADED)
                    for request_id in self._owners
                ]
            )
            await self._becomes_idle(1.0)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._between_steps(self._engine.cache.finish_transfers), LAST_SAVES_SECONDS)

    async def rebuild(self, order: RebuildOrder) -> RebuildAnswer:
        return await self._between_steps(lambda: self._engine.rebuilds.obey(order))

    def status(self) -> RankStatus:
        self._drop_abandoned_clients()
        return RankStatus(
            progress=self._engine.runner.progress,
            engine=self._status,
            busy=self._engine.busy or not self._commands.empty(),
            in_flight=len(self._owners),
            last_request_ended=self._last_request_ended,
        )

    def _run_next_command(self) -> None:
        command = self._commands.get()
        command()

    def _add(self, request: Request, matcher: GrammarMatcher | None) -> None:
        if request.id in self._owners:  # Otherwise it was cancelled while its grammar compiled.
            self._engine.scheduler.add(request, matcher)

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
        if self._owners:
            await asyncio.wait([waiter := asyncio.ensure_future(self._idle.wait())], timeout=seconds)
            waiter.cancel()
        return not self._owners

    def _client(self, name: str) -> _Client:
        client = self._clients.setdefault(name, _Client())
        client.last_seen = time.monotonic()
        return client

    def _deliver(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            if client := self._owners.get(output.request_id):
                client.outputs.append(output)
                client.has_outputs.set()

    def _end(self, request_id: str) -> None:
        del self._owners[request_id]
        self._last_request_ended = time.time()
        if not self._owners:
            self._idle.set()

    def _drop_abandoned_clients(self) -> None:
        for name, client in list(self._clients.items()):
            if time.monotonic() - client.last_seen > ABANDONED_SECONDS:
                del self._clients[name]
                for request_id in [request_id for request_id, owner in self._owners.items() if owner is client]:
                    self.cancel(request_id)
