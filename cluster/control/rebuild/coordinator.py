"""Runs rebuilds: checks a request, carries its transaction's orders to the replicas, and commits the result."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from cluster.control import reports
from cluster.control.backoff import CrashStreak
from cluster.control.fleet import Fleet
from cluster.control.model_record import ModelRecord
from cluster.control.nodes import Nodes
from cluster.control.orders import StopOrder
from cluster.control.rebuild.target import NoPlace, plan_rebuild
from cluster.control.rebuild.transaction import RebuildTransaction
from cluster.control.runtime import ClusterRuntime
from cluster.rebuild_request import RebuildRequest, RebuildStatus
from cluster.signals import background
from cluster.state import Group, GroupState, Leave
from workers.rebuild import RebuildOrder, RebuildPhase

logger = logging.getLogger("muntin")

POLL_SECONDS = 0.05

RESEND_SECONDS = 15.0
"""An order that a replica has not answered in this time is sent again, which is harmless."""

REFRESH_SECONDS = 2.0
REPORT_ATTEMPTS = 5


class RebuildCoordinator:
    """Drives at most one rebuild for each model, and resumes those that were open when the controller restarted."""

    def __init__(
        self,
        fleet: Fleet,
        nodes: Nodes,
        runtime: ClusterRuntime,
        save: Callable[[], None],
        changed: Callable[[], None],
    ) -> None:
        self._fleet = fleet
        self._nodes = nodes
        self._runtime = runtime
        self._save = save
        self._changed = changed
        self._drivers: dict[str, asyncio.Task[None]] = {}  # by model
        for model in fleet.models.values():
            if model.rebuild and model.rebuild.is_open:
                model.rebuild.resume()
                self._drivers[model.name] = background(self._drive(model, model.rebuild))

    async def request(self, model: ModelRecord, request: RebuildRequest) -> reports.Json:
        """Run a rebuild to its end, and return the cache report with its status."""
        if not _began(model, request):
            await self._refresh(model)
            deadline = self._runtime.now() + request.timeout
            while self._awaits_node(model, request):
                if self._runtime.now() >= deadline:
                    error = "the time limit passed before a node had room for the model"
                    return reports.cache_report(self._fleet, model) | {"status": RebuildStatus.TIMEOUT, "error": error}
                await asyncio.sleep(POLL_SECONDS)
        # Nothing is awaited between reading the ledger and opening the transaction, so no bytes are promised twice.
        if not _began(model, request) and (answer := self._begin(model, request)):
            return reports.cache_report(self._fleet, model) | answer
        return await self._outcome(model)

    def shrink(self, model: ModelRecord) -> str | None:
        """Begin a rebuild that sets no key, so that a default KV cache makes way for adapters. Return any refusal."""
        request = RebuildRequest(model=model.name, token=secrets.token_hex(8), timeout=self._fleet.config.load_timeout)
        if answer := self._begin(model, request):
            return str(answer["error"])
        assert model.rebuild
        model.rebuild.target = replace(model.rebuild.target, is_automatic=model.portable_size is None)
        return None

    async def cancel(self, model: ModelRecord) -> reports.Json | None:
        """Roll back the rebuild that is under way and return its outcome, or return None if there is none."""
        if not model.rebuild or not model.rebuild.is_open:
            return None
        model.rebuild.abort("it was cancelled")
        return await self._outcome(model)

    async def report(self, model: ModelRecord) -> reports.Json:
        """Return the cache report. If a rebuild ends while the replicas are asked, they are asked again."""
        for _ in range(REPORT_ATTEMPTS):
            before = (model.revision, model.is_rebuilding)
            await self._refresh(model)
            if (model.revision, model.is_rebuilding) == before:
                break
        return reports.cache_report(self._fleet, model)

    def _awaits_node(self, model: ModelRecord, request: RebuildRequest) -> bool:
        """Say whether it is too early to reject a rebuild, because a node that is about to report may bring room."""
        if request.dry_run or model.is_rebuilding or not self._fleet.expected:
            return False
        try:
            plan_rebuild(self._fleet, model, request)
        except ValueError as error:
            return isinstance(error, NoPlace)
        return False

    def _begin(self, model: ModelRecord, request: RebuildRequest) -> reports.Json | None:
        """Start the transaction and return None, or return the answer to a request that changes nothing."""
        if model.is_rebuilding:
            return {"status": RebuildStatus.BUSY, "error": "another rebuild of this model is under way"}
        if request.if_revision not in (None, model.revision):
            return {
                "status": RebuildStatus.STALE,
                "error": f"if_revision is {request.if_revision}, not {model.revision}",
            }
        try:
            present, target = plan_rebuild(self._fleet, model, request)
        except ValueError as error:
            return {"status": RebuildStatus.REJECTED, "error": str(error)}
        groups = self._fleet.groups(model, GroupState.LOADING, GroupState.READY)
        if request.dry_run:
            return {
                "status": RebuildStatus.DRY_RUN,
                "error": None,
                "plan": reports.plan_report(target.memory_plan.geometry, groups),
            }
        if request.mode == "if_idle" and (running := sum(group.in_flight for group in groups)):
            return {"status": RebuildStatus.BUSY, "error": f"mode is if_idle, and {running} requests are in flight"}
        model.rebuild = RebuildTransaction(
            attempt=model.rebuild.attempt + 1 if model.rebuild else 1,
            token=request.token,
            former=present.memory_plan,
            target=target,
            groups=tuple(sorted(group.spec.id for group in groups)),
            preempt=request.mode == "preempt",
            started_at=self._runtime.now(),
            timeout=request.timeout,
        )
        self._fleet.resized()
        self._fleet.touch(model)
        self._drivers[model.name] = background(self._drive(model, model.rebuild))
        return None

    async def _outcome(self, model: ModelRecord) -> reports.Json:
        transaction = model.rebuild
        if driver := self._drivers.get(model.name):
            await asyncio.shield(driver)  # The rebuild goes on if its caller goes away.
        assert transaction and transaction.verdict
        return await self.report(model) | {"status": transaction.verdict.status, "error": transaction.verdict.error}

    async def _drive(self, model: ModelRecord, transaction: RebuildTransaction) -> None:
        while not self._fleet.knows(model):  # Each of its nodes reports, or is fenced.
            await asyncio.sleep(POLL_SECONDS)
        sending: dict[str, asyncio.Task[None]] = {}
        while transaction.is_open:
            try:
                await self._advance(model, transaction, sending)
            except Exception:
                logger.exception("A step of a rebuild failed, and will be tried again.")
                await asyncio.sleep(1)
        for task in sending.values():
            task.cancel()
        self._changed()

    async def _advance(
        self, model: ModelRecord, transaction: RebuildTransaction, sending: dict[str, asyncio.Task[None]]
    ) -> None:
        """Take one step: let the transaction decide, store the decision, send its orders, and wait for news."""
        named = self._fleet.nodes.groups_of(model.name)
        groups = {group.spec.id: group for group in named if group.spec.id in transaction.groups}
        states = {name: group.state for name, group in groups.items()}
        now = self._runtime.now()
        orders = transaction.advance(states, now, confirm_timeout=self._fleet.config.drain_timeout)
        apply_verdict(self._fleet, model, now)
        # This save is the commit. A controller that restarts before it rolls back, and one that restarts after it goes
        # forward. No order that follows from the verdict leaves until it is stored.
        self._save()
        for name, order in orders.items():
            if order is None:  # The replica has not confirmed the verdict in time, so it is replaced.
                self._nodes.order(StopOrder(groups[name].spec, Leave.AT_ONCE))
            elif name not in sending or sending[name].done():
                sending[name] = background(self._send(transaction, groups[name], order))
        if transaction.is_open:
            unanswered = [task for task in sending.values() if not task.done()]
            tick = background(asyncio.sleep(POLL_SECONDS))
            await asyncio.wait([tick, *unanswered], return_when=asyncio.FIRST_COMPLETED)

    async def _send(self, transaction: RebuildTransaction, group: Group, order: RebuildOrder) -> None:
        """Send one order and pass its answer to the transaction. Without news, pause so that polling is paced.

        A group that does not answer is left to its node agent, or to a deadline.
        """
        with suppress(Exception):
            if group.leader:
                answer = await asyncio.wait_for(self._runtime.call(group.leader, "rebuild", order), RESEND_SECONDS)
                transaction.record_answer(group.spec.id, answer)
                if answer.phase is not RebuildPhase.DEFERRED:
                    return
        await asyncio.sleep(POLL_SECONDS)

    async def _refresh(self, model: ModelRecord) -> None:
        await self._nodes.refresh({group.spec.node for group in self._fleet.groups(model)}, REFRESH_SECONDS)


def _began(model: ModelRecord, request: RebuildRequest) -> bool:
    """Say whether this request began the model's latest rebuild. Ray repeats a call after the controller's restart."""
    return model.rebuild is not None and model.rebuild.token == request.token


def apply_verdict(fleet: Fleet, model: ModelRecord, now: float) -> None:
    """Give the model its new size and revision once its rebuild has succeeded, and log how the rebuild ends."""
    transaction = model.rebuild
    if transaction is None or transaction.verdict is None:
        return
    if transaction.verdict.status is RebuildStatus.OK and not transaction.is_adopted:
        transaction.is_adopted = True
        model.rebuilt = transaction.target
        model.inherited_size = None
        model.revision += 1
        model.crashes = CrashStreak()  # The former size may have been their cause.
    fleet.touch(model)
    if transaction.is_open:
        return
    fleet.resized()
    size = transaction.target.portable
    sizes = f"{size.describe()}, prefill limit {size.effective_prefill_tokens:,}"
    if transaction.verdict.error:
        fleet.record(now, "rolled_back", model.name, f"not to {sizes}: {transaction.verdict.error}")
    else:
        why = ", to make room for adapters" if transaction.target.is_automatic else ""
        fleet.record(now, "rebuilt", model.name, f"revision {model.revision}: {sizes}{why}")
