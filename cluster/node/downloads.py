"""Fetches the files of models and adapters to a node, and follows how far each download has come."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from pathlib import Path

from cluster.adapter_state import CheckedAdapter
from cluster.hub import ModelSource
from cluster.hub_client import unless_stalled
from cluster.state import download_key
from workers.model.lora import AdapterSpec
from workers.status import ByteCount

PROGRESS_SECONDS = 0.25


class Downloads:
    def __init__(self) -> None:
        self._under_way: dict[ModelSource, asyncio.Task[ModelSource]] = {}
        self._fetched: set[tuple[Path | None, ...]] = set()
        # Adapters have threads of their own, so that many stalled ones hold up no model.
        self._adapter_threads = ThreadPoolExecutor(max_workers=16, thread_name_prefix="adapters")
        self.progress: dict[str, ByteCount] = {}  # by `download_key`, of those that lack some bytes

    def has_fetched(self, source: ModelSource) -> bool:
        return _paths_of(source) in self._fetched

    async def fetch(self, source: ModelSource, stall_seconds: float) -> ModelSource:
        """Do what `ModelSource.fetch` does. A call that is repeated joins the download that is under way."""
        task = self._under_way.get(source)
        if task is None:
            task = self._under_way[source] = asyncio.create_task(self._fetch(source, stall_seconds), context=Context())
            task.add_done_callback(lambda _: self._under_way.pop(source))
        return await asyncio.shield(task)

    async def fetch_adapter(self, adapter: CheckedAdapter, stall_seconds: float) -> AdapterSpec:
        return await asyncio.get_running_loop().run_in_executor(
            self._adapter_threads, unless_stalled, adapter.location, stall_seconds, adapter.source.fetch
        )

    async def _fetch(self, source: ModelSource, stall_seconds: float) -> ModelSource:
        follower = asyncio.create_task(self._follow(source))
        drafter = source.drafter.location if source.drafter else None
        try:
            fetched = await asyncio.to_thread(unless_stalled, source.location, stall_seconds, source.fetch, drafter)
        finally:
            follower.cancel()
            self.progress.pop(download_key(source), None)
        self._fetched.add(_paths_of(fetched))
        return fetched

    async def _follow(self, source: ModelSource) -> None:
        key = download_key(source)
        while True:
            with suppress(OSError):
                count = await asyncio.to_thread(source.download_progress)
                if count and (count[0] < count[1] or key in self.progress):
                    self.progress[key] = ByteCount(*count)
            await asyncio.sleep(PROGRESS_SECONDS)


def _paths_of(source: ModelSource) -> tuple[Path | None, ...]:
    return source.path, source.tokenizer_path, source.drafter.path if source.drafter else None
