"""Keeps one group's engine supplied with the LoRA adapters that the controller last ordered."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from cluster.adapter_state import AdapterLoad, CheckedAdapter, GroupAdapters, OrderNumber
from cluster.errors import cause_of
from cluster.signals import ChangeSignal, background
from workers.model.lora import AdapterSpec

LEAVING_CHECK_SECONDS = 0.25
"""How often the engine is asked whether a removed adapter still has requests."""

FIRST_LOAD_SECONDS = 30.0
"""The longest that a loaded group waits for its adapters before it takes requests without the rest."""

AdapterFetcher = Callable[[CheckedAdapter], Awaitable[AdapterSpec]]


class AdapterHost(Protocol):
    """A group's engine."""

    async def set_adapters(self, adapters: Sequence[AdapterSpec]) -> dict[str, str]:
        """Make these its adapters. Return, by key, why each that could not be loaded was not."""

    async def held_adapters(self) -> Collection[str]:
        """Return the keys of all that take memory."""


class AdapterSupply:
    """Fetches each adapter by itself, so that a slow or broken one holds up no other.

    An adapter is tried once for each order. The controller decides when a failed one is tried again.
    """

    def __init__(self, load: AdapterLoad, fetch: AdapterFetcher, changed: Callable[[GroupAdapters], None]) -> None:
        """`changed` is given each later `view`."""
        self._fetch = fetch
        self._changed = changed
        self._number = OrderNumber(epoch=0, serial=0)
        self._fetching: dict[str, asyncio.Task[None]] = {}
        self._fetched: dict[str, AdapterSpec] = {}
        self._told: set[str] | None = set()  # what the engine was last to hold, or None if that call has no answer
        self._loaded: set[str] = set()
        self._held: set[str] = set()  # all that may take memory in the engine
        self._has_work = asyncio.Event()
        self._views = ChangeSignal()
        self.view = GroupAdapters()
        self._adopt(load)

    def order(self, load: AdapterLoad, number: OrderNumber) -> None:
        if number > self._number:
            self._number = number
            self._adopt(load)
            self._publish(force=True)

    async def follow(self, engine: AdapterHost) -> None:
        """Keep the engine up to date for ever. If one of its calls raises, this may be called again."""
        while True:
            self._has_work.clear()
            if self._fetched.keys() != self._told:
                await self._tell(engine)
            if self._held - self._loaded:
                self._held = self._loaded | set(await engine.held_adapters())
                self._publish()
            with suppress(TimeoutError):
                async with asyncio.timeout(LEAVING_CHECK_SECONDS if self._held - self._loaded else None):
                    await self._has_work.wait()

    async def until_tried(self) -> None:
        """Wait until each adapter is ready or has failed, or for `FIRST_LOAD_SECONDS`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(FIRST_LOAD_SECONDS):
                while self.view.loading:
                    await self._views.next()

    def close(self) -> None:
        for task in self._fetching.values():
            task.cancel()

    def _adopt(self, load: AdapterLoad) -> None:
        self.view = self.view.given(load)
        for key in self._fetching.keys() - self.view.wanted:
            self._fetching.pop(key).cancel()
        self._fetched = {key: spec for key, spec in self._fetched.items() if key in self.view.wanted}
        for adapter in load.adapters:
            if adapter.key not in self._fetched and adapter.key not in self._fetching:
                self._fetching[adapter.key] = background(self._fetch_one(adapter))
        self._has_work.set()

    async def _fetch_one(self, adapter: CheckedAdapter) -> None:
        try:
            spec = await self._fetch(adapter)
        except Exception as error:
            self._publish({adapter.key: cause_of(error)})
        else:
            self._fetched[adapter.key] = spec
            self._has_work.set()
        del self._fetching[adapter.key]

    async def _tell(self, engine: AdapterHost) -> None:
        specs = dict(self._fetched)
        self._told = None
        self._held |= specs.keys()
        self._loaded &= specs.keys()
        self._publish()
        errors = await engine.set_adapters(list(specs.values()))
        self._loaded = specs.keys() - errors.keys()
        self._told = set(self._loaded)
        self._publish({key: cause for key, cause in errors.items() if self._fetched.pop(key, None)})

    def _publish(self, faults: dict[str, str] | None = None, force: bool = False) -> None:
        former = self.view
        self.view = replace(
            former,
            ready=former.wanted & self._loaded,
            faults={**former.faults, **(faults or {})},
            reserved={key: size for key, size in former.reserved.items() if key in former.wanted or key in self._held},
        )
        if force or self.view != former:
            self._views.announce()
            self._changed(self.view)
