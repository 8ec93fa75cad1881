"""Worker processes started ahead of need: importing torch and reading the kernels takes longer than loading weights."""

import asyncio
from typing import Any

import ray

from kvcache.dtype import DType
from workers.server import actor


class Spares:
    """One node's idle workers. Each has loaded the CPU kernels for `dtype`, if one is given, or is loading them."""

    def __init__(self, node_id: str, dtype: DType | None, worker: type) -> None:
        self._node_id = node_id
        self._dtype = dtype
        self._worker_class = worker
        self._waiting: list[tuple[Any, Any]] = []  # each actor's handle and its warm-up's result, oldest first

    def keep(self, count: int) -> None:
        """Start or kill spares until there are `count`, without waiting for them."""
        while len(self._waiting) < count:
            spare = actor.spawn(self._node_id, self._worker_class)
            self._waiting.append((spare, spare.warm_up.remote(self._dtype).future()))
        while len(self._waiting) > count:
            ray.kill(self._waiting.pop()[0])

    async def take(self, patience: float) -> tuple[Any, int]:
        """Return the oldest spare, or else a new worker, and its process id. The caller must kill it.

        A spare that is warm gets `patience` seconds to answer. The caller limits the wait for any other.
        """
        while self._waiting:
            spare, warmed = self._waiting.pop(0)
            try:
                return spare, await _pid_of(spare, patience if warmed.done() else None)
            except (ray.exceptions.RayError, TimeoutError):  # It died or hung while it waited.
                continue
        worker = actor.spawn(self._node_id, self._worker_class)
        return worker, await _pid_of(worker, None)


async def _pid_of(worker: Any, seconds: float | None) -> int:
    """Ask a worker for its process id. If none comes, or the load is cancelled, the worker is killed."""
    try:
        pid: int = await asyncio.wait_for(worker.warm_up.remote(None), seconds)
    except BaseException:
        ray.kill(worker)
        raise
    return pid
