"""The life of one group on its node: load, serve under watch, drain, and leave nothing behind."""

import asyncio
import math
import os
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psutil
import ray
from ray.exceptions import RayError

from cluster.node.adapters import AdapterFetcher, AdapterSupply
from cluster.node.fence import EXIT_SECONDS, holds_memory
from cluster.node.spares import Spares
from cluster.node.watchdog import Watchdog
from cluster.signals import background
from cluster.state import Group, GroupSpec, GroupState, Leave, Timeouts
from workers.distributed.channel import Rendezvous
from workers.model.lora import AdapterSpec
from workers.spec import EngineSpec
from workers.status import ByteCount, RankStatus

CHECK_SECONDS = 1.0
PROGRESS_SECONDS = 0.25
GRACE_SECONDS = 5.0
WIND_UP_SECONDS = 20.0
"""What a draining group gets beyond `drain_timeout`, for its last outputs and its copies to the host tier."""


class GroupFailed(ValueError):
    """A group cannot go on. The message says which rank failed, and how."""


class RunningGroup:
    """The worker actors of one replica. `view` is what the controller is told about them."""

    def __init__(
        self,
        spec: GroupSpec,
        timeouts: Callable[[], Timeouts],
        changed: Callable[[], None],
        enrol: Callable[[], None],
        fetch_adapter: AdapterFetcher,
    ) -> None:
        """`enrol` is called once `processes` is complete, and before any of them loads."""
        self.view = Group.starting(spec)
        self.adapters = AdapterSupply(spec.adapters, fetch_adapter, changed=lambda view: self._update(adapters=view))
        self._timeouts = timeouts
        self._changed = changed
        self._enrol = enrol
        self._workers: list[Any] = []
        self.processes: list[psutil.Process] = []
        self._rendezvous = Rendezvous()
        self._told_to_stop = asyncio.Event()
        self._hurried = asyncio.Event()
        self._for_good = False

    @property
    def has_processes(self) -> bool:
        return any(map(holds_memory, self.processes))

    def stop(self, leave: Leave) -> None:
        """Begin to drain the group. It is safe to call this again."""
        self._for_good |= leave is Leave.FOR_GOOD
        if leave is Leave.AT_ONCE:
            self._hurried.set()
        self._told_to_stop.set()
        self._update(state=GroupState.DRAINING)

    async def live(self, prepare: Callable[[], Awaitable[EngineSpec]], spares: Spares) -> BaseException | None:
        """Load, serve and drain. Return once the workers' processes are gone, with the error if the group failed."""
        serving = asyncio.create_task(self._serve(prepare, spares))
        tasks = [serving, asyncio.create_task(self._leave()), asyncio.create_task(self._hurried.wait())]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        failure = serving.exception() if serving.done() else None
        for task in tasks:
            task.cancel()
        self.adapters.close()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._kill(grace=0 if failure or self._hurried.is_set() else GRACE_SECONDS)
        return failure

    async def refresh(self) -> None:
        """Bring `view` up to date now, rather than at the next check."""
        if self.view.leader:
            with suppress(GroupFailed):
                await self._status(0)

    async def set_adapters(self, adapters: Sequence[AdapterSpec]) -> dict[str, str]:
        errors: dict[str, str] = await self._workers[0].set_adapters.remote(adapters)
        return errors

    async def held_adapters(self) -> Collection[str]:
        status: RankStatus = await self._workers[0].status.remote()
        return status.engine.adapters if status.engine else self.view.adapters.reserved

    async def _serve(self, prepare: Callable[[], Awaitable[EngineSpec]], spares: Spares) -> None:
        spec = await prepare()
        started = time.monotonic()
        try:
            async with asyncio.timeout(self._timeouts().load):
                await asyncio.gather(*(self._enlist(spares) for _ in spec.seats))
                self._enrol()
                await self._load(spec)
                while not self.view.engine:  # a ready group has a status to report
                    if (status := await self._status(0)) and status.error:
                        raise GroupFailed(f"rank 0 failed: {status.error}")
        except TimeoutError:
            raise GroupFailed(f"it did not load within load_timeout, {self._timeouts().load:g} s") from None
        tasks = [background(self._supply_adapters()), background(self._become_ready(started))]
        try:
            await self._watch()
        finally:
            for task in tasks:
                task.cancel()

    async def _supply_adapters(self) -> None:
        while True:
            with suppress(RayError):  # If a rank has died, `_watch` finds that out.
                await self.adapters.follow(self)
            await asyncio.sleep(CHECK_SECONDS)

    async def _become_ready(self, started: float) -> None:
        await self.adapters.until_tried()
        now = time.time()
        self._update(
            state=GroupState.READY,
            leader=self._workers[0],
            loaded_at=now,
            last_used=now,
            loaded=None,
            load_seconds=time.monotonic() - started,
        )

    async def _load(self, spec: EngineSpec) -> None:
        follower = asyncio.create_task(self._follow_load())
        try:
            await asyncio.gather(*(self._start(spec, rank) for rank in range(len(spec.seats))))
        finally:
            follower.cancel()

    async def _follow_load(self) -> None:
        """Keep the count of loaded bytes fresh. It travels with heartbeats, so it wakes nobody."""
        counts: dict[int, ByteCount] = {}
        with suppress(GroupFailed):  # The load itself reports a rank's death.
            while True:
                await asyncio.sleep(PROGRESS_SECONDS)
                statuses = await asyncio.gather(*map(self._status, range(len(self._workers))))
                for rank, status in enumerate(statuses):
                    if status and status.loaded and status.loaded.total:
                        counts[rank] = status.loaded
                if len(counts) == len(statuses):
                    self.view = replace(self.view, loaded=ByteCount(*map(sum, zip(*counts.values(), strict=True))))

    async def _watch(self) -> None:
        """Poll every rank until one fails or the group hangs, and then raise `GroupFailed`."""
        watchdog = Watchdog()
        while True:
            pace = asyncio.sleep(CHECK_SECONDS)
            *statuses, _ = await asyncio.gather(*(self._status(rank) for rank in range(len(self._workers))), pace)
            patience = max(2, math.ceil(self._timeouts().hang / CHECK_SECONDS))
            if cause := watchdog.verdict(statuses, patience):
                raise GroupFailed(cause)

    async def _enlist(self, spares: Spares) -> None:
        worker, pid = await spares.take(self._timeouts().hang)
        self._workers.append(worker)
        self.processes.append(psutil.Process(pid))
        self._update(pids=(*self.view.pids, pid))

    async def _start(self, spec: EngineSpec, rank: int) -> None:
        worker = self._workers[rank]
        name = f"{self.view.spec.model} {self.view.spec.id} rank {rank}"
        worker.bear_name.options(name=name, enable_task_events=True).remote()
        await worker.start.remote(spec, rank, self._rendezvous)

    async def _leave(self) -> None:
        await self._told_to_stop.wait()
        if self.view.leader:
            seconds = self._timeouts().drain
            with suppress(RayError, TimeoutError):
                drained = self.view.leader.drain.remote(seconds, self._for_good)
                await asyncio.wait_for(drained, seconds + WIND_UP_SECONDS)
                await self.refresh()  # also lets the last outputs leave before the kill

    async def _status(self, rank: int) -> RankStatus | None:
        """Ask one rank for its status, or return None if it does not answer in time."""
        try:
            status: RankStatus = await asyncio.wait_for(self._workers[rank].status.remote(), CHECK_SECONDS)
        except (TimeoutError, ray.exceptions.ActorUnavailableError):
            return None
        except RayError as error:
            raise GroupFailed(f"rank {rank} (process {self.view.pids[rank]}) died") from error
        if status.engine:
            last_used = max(self.view.last_used, status.last_request_ended)
            self.view = replace(
                self.view,
                engine=status.engine,
                in_flight=status.in_flight,
                last_used=last_used,
                weight_cache=status.weight_cache,
            )
        return status

    async def _kill(self, grace: float) -> None:
        """End the workers through Ray, and after `grace` seconds by a signal.

        Ray's kill is a message, which a stopped process never reads. But Ray logs a crash if the signal comes first.
        """
        for worker in self._workers:
            ray.kill(worker)
        await self._exited(grace)
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        with suppress(FileNotFoundError):
            os.unlink(self._rendezvous.path)
        await self._exited(EXIT_SECONDS)

    async def _exited(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.has_processes and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    def _update(self, **changes: Any) -> None:
        if self._told_to_stop.is_set():
            changes["state"] = GroupState.DRAINING
        self.view = replace(self.view, **changes)
        self._changed()
