"""Brings each group's LoRA adapters in line with the configuration: checks their files, makes room, and gives orders.

An adapter that fails does so alone. Its base and the other adapters go on serving, and it is tried again later.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from cluster.adapter_state import AdapterLoad
from cluster.control.adapter_record import AdapterRecord
from cluster.control.adapter_room import (
    awaits_leavers,
    must_shrink,
    pending_adapters,
    refused_adapters,
    shortage_for_adapters,
)
from cluster.control.backoff import LoadFailure, backoff_after
from cluster.control.elastic import rooms
from cluster.control.elastic.mover import Mover
from cluster.control.fleet import Fleet
from cluster.control.ledger import Ledger
from cluster.control.model_record import ModelRecord
from cluster.control.nodes import Nodes
from cluster.control.orders import AdapterOrder
from cluster.control.rebuild.transaction import RebuildTransaction
from cluster.control.runtime import ClusterRuntime
from cluster.errors import cause_of, is_permanent
from cluster.signals import background
from cluster.state import Group, GroupState

FIRST_CHECK_SECONDS = 30.0
"""The longest that a model's load waits to learn the sizes of its adapters. A later one is added while it runs."""


class AdapterKeeper:
    """Part of each pass of the `Reconciler`. `shrink` begins a model's rebuild, or returns why it cannot."""

    def __init__(
        self,
        fleet: Fleet,
        nodes: Nodes,
        runtime: ClusterRuntime,
        mover: Mover,
        shrink: Callable[[ModelRecord], str | None],
        changed: Callable[[], None],
    ) -> None:
        self._fleet = fleet
        self._nodes = nodes
        self._runtime = runtime
        self._mover = mover
        self._shrink = shrink
        self._changed = changed
        self._shrinks: dict[str, RebuildTransaction] = {}  # by model, until their outcome has been seen

    def reconcile(self, now: float) -> float:
        """Take the steps that are due, and return the time at which another may be, even if nothing changes."""
        fleet = self._fleet
        holders = {group.spec.model for group in fleet.all_groups() if group.adapters.wanted} | self._shrinks.keys()
        due = math.inf
        for model in fleet.models.values():
            if not model.source or not (model.adapters or model.name in holders):
                continue
            groups = fleet.groups(model, GroupState.LOADING, GroupState.READY)
            for record in model.adapters.values():
                self._review(model, record, groups, now)
            self._note_failed_shrink(model, groups)
            if groups and self._nodes.settled and fleet.knows(model):
                may_grow = True
                if pending_adapters(model, groups):
                    if fleet.is_in_transit([device for group in groups for device in group.spec.block]):
                        may_grow = False
                    elif not model.is_rebuilding:
                        self.make_room(model)
                        may_grow = model.is_rebuilding or not must_shrink(fleet, model)
                        if may_grow and not model.is_rebuilding:
                            self._shrink_neighbours(model, now)
                self._supply(model, may_grow)
            for record in model.adapters.values():
                times = (record.awaited_until, record.failure.retry_at if record.failure else 0.0)
                due = min([due, *(time for time in times if time > now)])
        return due

    def make_room(self, model: ModelRecord) -> bool:
        """Set aside the adapters that cannot fit, and shrink the KV cache for the rest. Say if either was done."""
        refused = refused_adapters(self._fleet, model)
        self._set_aside(model, refused, permanent=True)
        if not must_shrink(self._fleet, model) or awaits_leavers(self._fleet, model):
            return bool(refused)
        if error := self._shrink(model):
            return self._give_up_shrinking(model, error) or bool(refused)
        assert model.rebuild
        self._shrinks[model.name] = model.rebuild
        return True

    def _shrink_neighbours(self, model: ModelRecord, now: float) -> None:
        shortage = shortage_for_adapters(self._fleet, model)
        move = rooms.room_for(self._fleet, model, shortage, f"for the adapters of {model.name!r}", now)
        if move.resizes:
            self._mover.begin(move)

    def _review(self, model: ModelRecord, record: AdapterRecord, groups: Sequence[Group], now: float) -> None:
        """Clear a failure that is over, and read the adapter's files if that is due.

        They are read at once when a group cannot load them, since they may merely have been replaced.
        """
        if record.failure and groups and all(record.key in group.adapters.ready for group in groups):
            record.failure = None
            record.has_room = True
            self._fleet.record(now, "adapter_ready", model.name, f"{record.config.name!r} has been loaded after all")
            self._fleet.touch(model)
        if record.failure:
            is_due = model.wanted and now >= record.failure.retry_at
        else:
            is_due = not record.checked or _fault(record, groups) is not None
        if is_due and not record.is_checking:
            record.is_checking = True
            if not record.checked and not record.failure:
                record.awaited_until = now + FIRST_CHECK_SECONDS
            background(self._check(model, record))

    async def _check(self, model: ModelRecord, record: AdapterRecord) -> None:
        try:
            if not model.source:
                return
            seconds = self._fleet.config.load_timeout
            checked = await self._runtime.check_adapter(record.config, model.config, model.source.description, seconds)
        except Exception as error:
            self._fail(model, record, cause_of(error), permanent=is_permanent(error))
        else:
            fault = _fault(record, self._fleet.groups(model, GroupState.LOADING, GroupState.READY))
            if not record.checked or (checked.key, checked.source) != (record.key, record.checked.source):
                record.checked = checked
                record.needs_reload = True  # The same weights may have moved, to another commit or behind a link.
                record.failure = None
            elif fault:
                record.needs_reload = True
                self._fail(model, record, fault, permanent=True)
            elif record.failure:
                self._fail(model, record, record.failure.cause, permanent=record.failure.permanent)
            record.has_room = True
            self._fleet.resized()
        finally:
            record.is_checking = False
            record.awaited_until = 0.0
            self._fleet.touch(model)
            self._changed()

    def _supply(self, model: ModelRecord, may_grow: bool) -> None:
        """Order each group's adapters. One that may not grow yet, or lacks the memory, is only told what to drop."""
        ledger = Ledger(self._fleet, model)
        load = ledger.adapter_load()
        reloads = {record.key for record in model.adapters.values() if record.needs_reload}
        for record in model.adapters.values():
            record.needs_reload = False
        for group in self._fleet.groups(model, GroupState.LOADING, GroupState.READY):
            must_reload = not reloads.isdisjoint(group.adapters.faults)
            if _has(group, load) and not must_reload:
                continue
            fits = may_grow and ledger.has_room_for(group, replace(group, adapters=group.adapters.given(load)))
            order = load if fits else load.narrowed_to(group.adapters.wanted)
            if must_reload or not _has(group, order):
                self._nodes.order(AdapterOrder(spec=group.spec, load=order, number=self._nodes.next_number()))

    def _note_failed_shrink(self, model: ModelRecord, groups: Sequence[Group]) -> None:
        transaction = self._shrinks.get(model.name)
        if transaction and not (transaction.is_open and transaction is model.rebuild):
            del self._shrinks[model.name]
            if groups and transaction is model.rebuild and transaction.verdict and transaction.verdict.error:
                self._give_up_shrinking(model, transaction.verdict.error)

    def _give_up_shrinking(self, model: ModelRecord, error: str) -> bool:
        names = pending_adapters(model, self._fleet.groups(model, GroupState.LOADING, GroupState.READY))
        cause = f"the KV cache of model {model.name!r} could not be shrunk to make room for it: {error}"
        self._set_aside(model, dict.fromkeys(names, cause), permanent=False)
        return bool(names)

    def _set_aside(self, model: ModelRecord, causes: Mapping[str, str], permanent: bool) -> None:
        """Take adapters out of the memory plan until their next check."""
        for name, cause in causes.items():
            model.adapters[name].has_room = False
            self._fail(model, model.adapters[name], cause, permanent)
        if causes:
            self._fleet.resized()

    def _fail(self, model: ModelRecord, record: AdapterRecord, cause: str, permanent: bool) -> None:
        now = self._runtime.now()
        former = record.failure
        is_configured = model.adapters.get(record.config.name) is record
        if is_configured and (former is None or former.cause != cause):
            self._fleet.record(now, "adapter_failed", model.name, f"{record.config.name!r}: {cause}")
        streak = 1 + (former.streak if former else 0)
        record.failure = LoadFailure(cause, retry_at=now + backoff_after(streak), streak=streak, permanent=permanent)
        self._fleet.touch(model)


def _fault(record: AdapterRecord, groups: Sequence[Group]) -> str | None:
    """Return why one of the groups could not load the adapter."""
    key = record.key
    return next((group.adapters.faults[key] for group in groups if key and key in group.adapters.faults), None)


def _has(group: Group, load: AdapterLoad) -> bool:
    return group.adapters.wanted == load.sizes.keys() and group.adapters.working_bytes >= load.working_bytes
