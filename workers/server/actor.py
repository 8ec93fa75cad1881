"""The worker actor: a process that waits as a spare, becomes one rank of one group, and ends with that group.

torch is imported inside it only, so that those who hold its handle need not.
"""

import asyncio
import gc
import logging
import os
from concurrent.futures import Future
from threading import Thread
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvcache.dtype import DType
from workers import cpu_info, logs
from workers.distributed.channel import PlanChannel, Rendezvous
from workers.messages import Request, RequestOutput
from workers.model.sharding import Shard
from workers.rebuild import RebuildAnswer, RebuildOrder
from workers.spec import DeviceKind, EngineSpec
from workers.status import RankStatus

if TYPE_CHECKING:
    from workers.engine.model_runner import ModelRunner
    from workers.server.service import EngineService

logger = logging.getLogger("muntin")

CHUNKS_PER_CORE = 20
MOST_CHUNKS = 400
"""Streamed chunks a second: what a core can spare, and what one Serve process can carry."""

OFTEN_CALLED: dict[str, Any] = {"max_concurrency": 10_000, "enable_task_events": False}
"""Options for an actor that is polled. Ray's head would otherwise keep a record of every call."""


class Worker:
    _service: "EngineService"

    def __init__(self) -> None:
        logs.configure()
        self._runner: ModelRunner | None = None
        self._leads = False
        self._error: str | None = None

    async def warm_up(self, dtype: DType | None) -> int:
        """Do what needs no model: the imports and, given a type, the CPU kernels. Returns the process id."""
        import workers.server.service  # noqa: F401
        from workers.kernels.selection import warm_up

        if dtype:
            warm_up(dtype)
        return os.getpid()

    async def bear_name(self) -> None:
        """Never returns, so that Ray's dashboard shows the name of this task on the actor.

        The actor's own name is fixed when it is made, before a spare knows its model.
        """
        await asyncio.Event().wait()

    async def start(self, spec: EngineSpec, rank: int, rendezvous: Rendezvous) -> None:
        """Returns once this rank's shard is loaded."""
        loaded: Future[None] = Future()
        arguments = spec, Shard(rank, len(spec.seats)), rendezvous, asyncio.get_running_loop(), loaded
        Thread(target=self._serve, args=arguments, name="engine", daemon=True).start()
        await asyncio.wrap_future(loaded)

    async def status(self) -> RankStatus:
        if self._leads and not self._error:
            return self._service.status()
        return RankStatus(self._runner.progress if self._runner else 0, self._error)

    async def submit(self, client: str, request: Request) -> bool:
        return self._service.submit(client, request)

    async def cancel(self, request_id: str) -> None:
        self._service.cancel(request_id)

    async def collect(self, client: str) -> list[RequestOutput]:
        return await self._service.collect(client)

    async def drain(self, seconds: float, for_good: bool) -> None:
        await self._service.drain(seconds, for_good)

    async def rebuild(self, order: RebuildOrder) -> RebuildAnswer:
        return await self._service.rebuild(order)

    def _serve(
        self,
        spec: EngineSpec,
        shard: Shard,
        rendezvous: Rendezvous,
        loop: asyncio.AbstractEventLoop,
        loaded: Future[None],
    ) -> None:
        from workers.engine.core import Engine
        from workers.engine.model_runner import ModelRunner
        from workers.server.service import EngineService

        try:
            if shard.rank:
                self._runner = ModelRunner(spec, PlanChannel(shard, rendezvous))
                run = self._runner.follow
            else:
                on_cpu = spec.seats[0].kind is DeviceKind.CPU
                pace = min(CHUNKS_PER_CORE * len(cpu_info.usable_cores()), MOST_CHUNKS) if on_cpu else MOST_CHUNKS
                self._service, self._leads = EngineService(Engine(spec, rendezvous), loop, pace), True
                run = self._service.run
            gc.freeze()  # a full collection would otherwise walk all of torch between two steps
            loaded.set_result(None)
            run()
            self._error = "it lost rank 0"
        except Exception as error:
            if not loaded.done():
                loaded.set_exception(error)
                return
            logger.exception("Rank %d stopped.", shard.rank)
            self._error = f"{type(error).__name__}: {error}"


def spawn(node_id: str, worker: type = Worker) -> Any:
    """A worker on that node, which dies with the caller. It asks Ray for nothing: the node agent holds the claims."""
    here = NodeAffinitySchedulingStrategy(node_id, soft=False)
    actor: Any = ray.remote(worker).options(num_cpus=0, num_gpus=0, scheduling_strategy=here, **OFTEN_CALLED)
    return actor.remote()
