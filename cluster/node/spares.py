"""Worker processes started ahead of need: importing torch and reading the kernels takes longer than loading weights."""

from typing import Any

import ray

from kvcache.dtype import DType
from workers.server import actor


class Spares:
    def __init__(self, node_id: str, dtype: DType | None, worker: type) -> None:
        self._node_id, self._dtype, self._worker = node_id, dtype, worker
        self._waiting: list[Any] = []

    def keep(self, count: int) -> None:
        while len(self._waiting) < count:
            self._waiting.append(actor.spawn(self._node_id, self._worker))
            self._waiting[-1].warm_up.remote(self._dtype)
        while len(self._waiting) > count:
            ray.kill(self._waiting.pop())

    async def take(self) -> tuple[Any, int]:
        """A worker and its process id. The caller must kill it."""
        while self._waiting:
            spare = self._waiting.pop(0)
            try:
                return spare, await spare.warm_up.remote(None)
            except ray.exceptions.RayError:  # it died while it waited
                ray.kill(spare)
        worker = actor.spawn(self._node_id, self._worker)
        return worker, await worker.warm_up.remote(None)
