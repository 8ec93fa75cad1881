"""Carries out the policy's moves as ordinary rebuilds: the donors shrink, and then the recipient grows."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from math import ceil

import numpy as np

from cluster.control.backoff import backoff_after
from cluster.control.elastic import rooms
from cluster.control.elastic.moves import Move, Resize, Urgency
from cluster.control.fleet import Fleet, Transit
from cluster.control.model_record import ModelRecord
from cluster.control.rebuild.driver import RebuildDriver
from cluster.control.rebuild.transaction import ModelSize
from cluster.control.runtime import ClusterRuntime
from cluster.memory_plan import MemoryPlan
from cluster.signals import background
from cluster.state import GroupState
from workers.spec import DeviceKind

STEP_BYTES = {DeviceKind.CPU: 128 << 20, DeviceKind.GPU: 8 << 30}
"""The most that one rebuild takes from a cache in use. A larger shrink has several, so that no token waits for long."""

GAVE_WAY = "it gave way to an operator's rebuild"


@dataclass(eq=False)
class _RunningMove:
    transit: Transit
    urgency: Urgency
    task: asyncio.Task[None] | None = None
    has_given_way: bool = False


class Mover:
    """While a move is under way, the ledger reserves its bytes, and nothing else is placed or moved on its devices.

    A controller that dies in a move leaves nothing reserved: each rebuild ends by the usual rule, and the rest is free.
    """

    def __init__(
        self, fleet: Fleet, driver: RebuildDriver, runtime: ClusterRuntime, changed: Callable[[], None]
    ) -> None:
        self._changed = changed
        self._fleet = fleet
        self._driver = driver
        self._runtime = runtime
        self._moves: list[_RunningMove] = []

    def begin(self, move: Move) -> asyncio.Task[None]:
        models = [self._fleet.models[resize.cache.model] for resize in move.resizes]
        transit = Transit(models=frozenset(model.name for model in models), reserved=dict(move.reserved))
        running = _RunningMove(transit, move.urgency)
        self._moves.append(running)
        self._fleet.transits.append(running.transit)
        running.task = background(self._run(move, models, running))
        return running.task

    @asynccontextmanager
    async def giving_way(self, model: ModelRecord) -> AsyncIterator[None]:
        """Stop the policy's moves on a model's devices, and any that resizes it. None begins until the block ends."""
        model.pending_rebuilds += 1
        self._fleet.nodes.forget_memos()
        try:
            for move in self._moves_beside(model):
                if move.urgency is not Urgency.ROOM or model.name in move.transit.models:
                    self._abort(move)
            if model.resize and model.resize.is_open:  # After a restart, it belongs to no move.
                model.resize.abort(GAVE_WAY)
                await self._driver.until_ended(model)
            yield
        finally:
            model.pending_rebuilds -= 1
            self._fleet.nodes.forget_memos()
            self._changed()

    async def until_still(self, model: ModelRecord) -> None:
        """Wait until no move is under way on a model's devices."""
        while tasks := [move.task for move in self._moves_beside(model) if move.task]:
            await asyncio.wait(tasks)
        for other in self._residents(model):
            if other.is_resizing:
                await self._driver.until_ended(other)

    async def run(self, move: Move) -> None:
        """Carry out a move, and stop it if the caller stops waiting."""
        task = self.begin(move)
        running = self._moves[-1]
        try:
            await asyncio.wait([task])
        finally:
            if not task.done():
                self._abort(running)

    def _residents(self, model: ModelRecord) -> list[ModelRecord]:
        devices = {device for group in self._fleet.groups(model) for device in group.spec.block}
        return rooms.models_on(self._fleet, devices)

    def _moves_beside(self, model: ModelRecord) -> list[_RunningMove]:
        names = {resident.name for resident in self._residents(model)}
        return [move for move in self._moves if move.transit.models & names]

    def _abort(self, move: _RunningMove) -> None:
        move.has_given_way = True
        for name in move.transit.models:
            if (model := self._fleet.models.get(name)) and model.resize and model.resize.is_open:
                model.resize.abort(GAVE_WAY)

    async def _run(self, move: Move, models: list[ModelRecord], running: _RunningMove) -> None:
        try:
            for model, resize in zip(models, move.resizes, strict=True):
                if not await self._resize(model, resize, running):
                    break
        finally:
            self._moves.remove(running)
            self._fleet.transits.remove(running.transit)
            self._changed()

    async def _resize(self, model: ModelRecord, resize: Resize, running: _RunningMove) -> bool:
        """Take one model to its new size, and record that. Return whether it got there."""
        fleet = self._fleet
        former = present = resize.cache.sizes.plan
        # A donor that is asked for nothing would be asked again at once, by whoever waits for the room.
        is_futile = running.urgency is Urgency.ROOM and resize.plan.bytes >= former.bytes
        error = "it can shrink no further" if is_futile else None
        for step in () if is_futile else self._steps(model, resize):
            if running.has_given_way or not self._is_as_planned(model, present):
                break
            if step.bytes > present.bytes:  # The bytes that were gathered now become its own.
                running.transit.reserved.clear()
                step = self._within_the_ledger(model, resize, step, present)
            if step.geometry != present.geometry:
                error = await self._rebuild(model, present, step, running.urgency)
                if error:
                    break
                present = step
        now = self._runtime.now()
        model.resized_at = now
        if present is not former:
            model.resize_failures = 0
            fleet.record(now, "rebalanced", model.name, f"{former.describe_resize(present)}: {resize.reason}")
        if error and error != GAVE_WAY:
            model.resize_failures += 1
            model.resize_retry_at = now + backoff_after(model.resize_failures)
            fleet.nodes.forget_memos()
            fleet.record(now, "not_rebalanced", model.name, f"not {present.describe_resize(resize.plan)}: {error}")
        return present.geometry == resize.plan.geometry

    async def _rebuild(self, model: ModelRecord, present: MemoryPlan, step: MemoryPlan, urgency: Urgency) -> str | None:
        """Run one transaction, and return why it was rolled back, if it was.

        A replica admits nothing while it waits for running requests to end, so an optional move does not wait for them.
        """
        config = self._fleet.config
        is_loading = bool(self._fleet.groups(model, GroupState.LOADING))
        transaction = self._driver.begin(
            model,
            former=present,
            target=ModelSize(keys=model.keys, memory_plan=step),
            timeout=0.0 if urgency is Urgency.OPTIONAL else config.drain_timeout,
            preempt=urgency is Urgency.ROOM,
            work_seconds=config.drain_timeout + is_loading * config.load_timeout,
            is_elastic=True,
        )
        await self._driver.until_ended(model)
        await self._driver.refresh(model)  # A group that leaves is counted at the size that it last reported.
        assert transaction.verdict
        return transaction.verdict.error

    def _is_as_planned(self, model: ModelRecord, present: MemoryPlan) -> bool:
        fleet = self._fleet
        if fleet.models.get(model.name) is not model or model.is_rebuilding or not rooms.cache_of(fleet, model):
            return False
        plan = fleet.plan_of(model)
        return plan is not None and plan.geometry == present.geometry

    def _within_the_ledger(
        self, model: ModelRecord, resize: Resize, step: MemoryPlan, present: MemoryPlan
    ) -> MemoryPlan:
        """Cut a growth down to what is free on every device now. Nothing is awaited from here until it is reserved."""
        groups = self._fleet.groups(model, GroupState.LOADING, GroupState.READY)
        free = min(
            rooms.unheld_bytes(self._fleet, device, leaving={group.spec.id})
            for group in groups
            for device in group.spec.block
        )
        if step.bytes <= free:
            return step
        path = np.array([present.geometry.pages, step.geometry.pages])
        smaller = resize.cache.sizes.within(free, path)
        return smaller if smaller.bytes <= free else present

    def _steps(self, model: ModelRecord, resize: Resize) -> list[MemoryPlan]:
        """List the plans on the way to the new one. Pools that grow do so in the last."""
        sizes = resize.cache.sizes
        cost = sizes.plan.geometry.cost
        target = np.array([resize.plan.geometry.pages])
        cut = (sizes.present - target).clip(min=0)
        engines = [group.engine for group in self._fleet.groups(model) if group.engine]
        used = max((cost.bytes([pool.cached + pool.locked for pool in each.usage]) for each in engines), default=0)
        kind = next(iter(resize.cache.devices))[1].kind
        count = ceil(min(used, cost.bytes(cut[0].tolist())) / STEP_BYTES[kind])
        between = (sizes.allowed(sizes.present - cut * step // count)[0] for step in range(1, count))
        return [*map(sizes.plan_of, between), resize.plan]
