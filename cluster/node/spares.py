"""Worker processes started ahead of need: importing torch and reading the kernels takes longer than loading weights."""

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
        self._waiting: list[Any] = []  # actor handles, oldest first

    def keep(self, count: int) -> None:
        """Start or kill spares until there are `count`, without waiting for them."""
        while len(self._waiting) < count:
            spare = actor.spawn(self._node_id, self._worker_class)
            spare.warm_up.remote(self._dtype)
            self._waiting.append(spare)
        while len(self._waiting) > count:
            ray.kill(self._waiting.pop())

    async def take(self) -> tuple[Any, int]:
        """Return the oldest spare, or else a new worker, and its process id. The caller must kill it."""
        while self._waiting:
            spare = self._waiting.pop(0)
            try:
                return spare, await spare.warm_up.remote(None)
            except ray.exceptions.RayError:  # it died while it waited
                ray.kill(spare)
        worker = actor.spawn(self._node_id, self._worker_class)
        return worker, await worker.warm_up.remote(None)
