"""Holds the calls that wait for a model. A change wakes only those that wait for that model, and every wait ends."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

from cluster.control.backoff import LoadFailure
from cluster.control.fleet import Fleet
from cluster.control.model_record import ModelRecord
from cluster.control.nodes import Nodes
from cluster.control.runtime import ClusterRuntime
from cluster.errors import ApiError, being_reconfigured, unavailable
from cluster.hub import ModelSource
from cluster.signals import ChangeSignal
from cluster.state import GroupState

RECHECK_SECONDS = 1.0
"""How often a waiting call looks at its deadline."""

SETTLE_SECONDS = 120.0
"""The longest that a call waits for the nodes' first reports, beyond `hang_timeout`."""


class Waiters:
    """Each wait returns once its condition holds, or raises the `ApiError` that the caller should get."""

    def __init__(self, fleet: Fleet, nodes: Nodes, runtime: ClusterRuntime, replan: Callable[[], None]) -> None:
        """`replan` asks for a new plan, since what is loaded and evicted depends on who is waiting."""
        self._fleet = fleet
        self._nodes = nodes
        self._runtime = runtime
        self._replan = replan
        self._model_changes: defaultdict[str, ChangeSignal] = defaultdict(ChangeSignal)
        self._settling = ChangeSignal()

    def wake(self) -> None:
        """Wake the calls that wait for a model that has changed since the last time."""
        if self._nodes.settled:
            self._settling.announce()
        while self._fleet.unannounced:
            if signal := self._model_changes.pop(self._fleet.unannounced.pop(), None):
                signal.announce()

    async def next_change(self, name: str, seconds: float) -> None:
        """Wait for the next change of a model, or for `seconds` if that is sooner."""
        await self._model_changes[name].next(seconds)

    async def until_known(self, model: ModelRecord | None = None) -> None:
        """Wait until the controller has found its nodes, and has heard from all that held a group of `model`."""
        try:
            async with asyncio.timeout(self._settle_seconds):
                while not self._nodes.settled:
                    await self._settling.next()
                while model and not self._fleet.knows(model):
                    await self.next_change(model.name, RECHECK_SECONDS)
        except TimeoutError:
            raise ApiError(503, "controller_unavailable", "Ray's nodes do not answer.", retry_after=5) from None

    async def until_described(self, model: ModelRecord) -> ModelSource:
        """Have the model described, without loading it. That ends by itself, with a failure if it stalls."""
        past_failure = self._past_failure(model)
        model.readers += 1
        try:
            while not model.source:
                self._check_failure(model, past_failure)
                self._replan()
                await self.next_change(model.name, self._fleet.config.load_timeout)
                self._check_configured(model)
        finally:
            model.readers -= 1
        return model.source

    async def until_described_or_failed(self, model: ModelRecord) -> None:
        """Wait for the outcome of the first attempt to describe the model."""
        while not model.source and not model.failure:
            await self.next_change(model.name, RECHECK_SECONDS)
            self._check_configured(model)

    async def until_loaded(self, model: ModelRecord, condition: Callable[[], bool], if_unloaded: ApiError) -> None:
        """Want the model, with the right to evict for it, until `condition` holds or the model cannot be had."""
        if model.wanted and condition():
            return
        since = self._runtime.now()
        config = self._fleet.config
        patience = 2 * config.load_timeout + config.drain_timeout  # for others to load and leave, and to load
        deadline = max(since, model.crashes.restart_at) + patience
        past_failure = self._past_failure(model)
        unloads = model.unloads
        model.waiting.append(since)
        self._replan()
        try:
            while model.unloads == unloads:
                if model.wanted and condition():
                    return
                self._check_configured(model)
                self._check_failure(model, past_failure)
                now = self._runtime.now()
                is_settling = not self._nodes.settled and now < since + self._settle_seconds
                if model.preparing or is_settling:  # A download may take any time, and fails if it stalls.
                    deadline = max(deadline, now + patience)
                if now > deadline:
                    raise unavailable(model.name, f"it was not ready within {patience:g} s")
                if model.wanted:
                    await self.next_change(model.name, RECHECK_SECONDS)
                else:
                    self._fleet.want(model)
                    self._replan()
            raise if_unloaded
        finally:
            model.waiting.remove(since)
            self._replan()  # Devices may have been promised to it.

    async def until_adapter_tried(self, base: str, name: str) -> LoadFailure | None:
        """Wait up to `load_timeout` until the base's ready groups have an adapter. Return its failure if none has."""
        deadline = self._runtime.now() + self._fleet.config.load_timeout
        while (model := self._fleet.models.get(base)) and (record := model.adapters.get(name)):
            views = [group.adapters for group in self._fleet.groups(model, GroupState.READY)]
            have_it = [record.key in view.ready for view in views]
            is_late = self._runtime.now() > deadline
            if record.failure and not any(have_it):
                if is_late or not any(record.key in view.loading for view in views):
                    return record.failure
            elif record.failure or is_late or (all(have_it) and self._fleet.knows(model)):
                break
            await self.next_change(base, RECHECK_SECONDS)
        return None

    @property
    def _settle_seconds(self) -> float:
        return SETTLE_SECONDS + self._fleet.config.hang_timeout

    def _check_configured(self, model: ModelRecord) -> None:
        if self._fleet.models.get(model.name) is not model:
            raise being_reconfigured(model.name)

    def _past_failure(self, model: ModelRecord) -> LoadFailure | None:
        """Return the model's failure if it deserves another try. A pin's lack of room is always as good as new."""
        standing = model.has_just_failed(self._runtime.now()) or (model.config.pinned and model.lacks_room)
        return None if standing else model.failure

    def _check_failure(self, model: ModelRecord, past_failure: LoadFailure | None) -> None:
        """Raise the model's failure, unless it is the one that is being tried again or the model may yet come."""
        failure = model.failure
        if failure is None or failure is past_failure or not self._fleet.knows(model):
            return
        if self._fleet.groups(model, GroupState.LOADING, GroupState.READY):
            return
        if not (model.lacks_room and self._fleet.expected):  # Otherwise a node is about to bring room.
            raise unavailable(model.name, failure.cause, failure.retry_after(self._runtime.now()))
