"""Answers an operator's rebuild: checks the request, has the elastic policy give way, and opens the transaction."""

import asyncio
import secrets
from dataclasses import replace

from cluster.control import reports
from cluster.control.elastic import rooms
from cluster.control.elastic.mover import Mover
from cluster.control.fleet import Fleet
from cluster.control.ledger import Ledger
from cluster.control.model_record import ModelRecord
from cluster.control.rebuild.driver import POLL_SECONDS, RebuildDriver
from cluster.control.rebuild.target import NoPlace, plan_rebuild
from cluster.control.rebuild.transaction import MIN_WORK_SECONDS, ModelSize, RebuildTransaction
from cluster.control.runtime import ClusterRuntime
from cluster.rebuild_request import RebuildRequest, RebuildStatus
from cluster.state import GroupState, NodeDevice

REPORT_ATTEMPTS = 5


class _Answered(Exception):
    """The request changes nothing, and gets these fields beside the cache report."""

    def __init__(self, status: RebuildStatus, error: str | None, **fields: object) -> None:
        self.fields = {"status": status, "error": error, **fields}


class RebuildCoordinator:
    def __init__(self, fleet: Fleet, driver: RebuildDriver, mover: Mover, runtime: ClusterRuntime) -> None:
        self._fleet = fleet
        self._driver = driver
        self._mover = mover
        self._runtime = runtime

    async def request(self, model: ModelRecord, request: RebuildRequest) -> reports.Json:
        """Run a rebuild to its end, and return the cache report with its status."""
        try:
            if not _began(model, request):
                await self._driver.refresh(model)
                await self._await_node(model, request)
            if request.dry_run:
                self._plan(model, request)
            if not _began(model, request):
                await self._begin_in_time(model, request)
        except _Answered as answer:
            return reports.cache_report(self._fleet, model) | answer.fields
        return await self._outcome(model)

    def shrink(self, model: ModelRecord) -> str | None:
        """Begin a rebuild that sets no key, so that a default KV cache makes way for adapters. Return any refusal."""
        request = RebuildRequest(model=model.name, token=secrets.token_hex(8), timeout=self._fleet.config.load_timeout)
        try:
            transaction = self._begin(model, request)
        except _Answered as answer:
            return str(answer.fields["error"])
        transaction.target = replace(transaction.target, is_automatic=model.portable_size is None)
        transaction.purpose = ", to make room for adapters" if transaction.target.is_automatic else ""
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
            before = (model.revision, model.is_rebuilding, model.elastic_plan)
            await self._driver.refresh(model)
            if (model.revision, model.is_rebuilding, model.elastic_plan) == before:
                break
        return reports.cache_report(self._fleet, model)

    async def _await_node(self, model: ModelRecord, request: RebuildRequest) -> None:
        """Wait while it is too early to reject a rebuild, because a node that is about to report may bring room."""
        deadline = self._runtime.now() + request.timeout
        while self._fleet.expected and not request.dry_run and not model.is_rebuilding:
            try:
                plan_rebuild(self._fleet, model, request)
                return
            except ValueError as error:
                if not isinstance(error, NoPlace):
                    return
            if self._runtime.now() >= deadline:
                raise _Answered(RebuildStatus.TIMEOUT, "the time limit passed before a node had room for the model")
            await asyncio.sleep(POLL_SECONDS)

    async def _begin_in_time(self, model: ModelRecord, request: RebuildRequest) -> None:
        """Open the transaction, once automatic resizes have given way and elastic neighbours have made any room."""
        started_at = self._runtime.now()
        try:
            async with asyncio.timeout(max(request.timeout, MIN_WORK_SECONDS)), self._mover.giving_way(model):
                while not _began(model, request) and self._shortage(model, request):
                    await self._mover.until_still(model)
                    if not _began(model, request) and (shortage := self._shortage(model, request)):
                        why = f"for a rebuild of {model.name!r}"
                        await self._mover.run(rooms.room_for(self._fleet, model, shortage, why, self._runtime.now()))
                        await asyncio.sleep(POLL_SECONDS)
                if not _began(model, request):
                    self._begin(model, request).started_at = started_at
        except TimeoutError:
            error = "the time limit passed while the caches on its devices were being resized"
            raise _Answered(RebuildStatus.TIMEOUT, error) from None

    def _shortage(self, model: ModelRecord, request: RebuildRequest) -> dict[NodeDevice, int]:
        _, target = self._plan(model, request)
        return Ledger(self._fleet, model).shortage(target.memory_plan.bytes)

    def _plan(self, model: ModelRecord, request: RebuildRequest) -> tuple[ModelSize, ModelSize]:
        """Return the present size and the target, or raise the answer to a request that changes nothing."""
        if model.rebuild and model.rebuild.is_open:
            raise _Answered(RebuildStatus.BUSY, "another rebuild of this model is under way")
        if request.if_revision not in (None, model.revision):
            raise _Answered(RebuildStatus.STALE, f"if_revision is {request.if_revision}, not {model.revision}")
        try:
            present, target = plan_rebuild(self._fleet, model, request)
        except ValueError as error:
            raise _Answered(RebuildStatus.REJECTED, str(error)) from None
        groups = self._fleet.groups(model, GroupState.LOADING, GroupState.READY)
        if request.dry_run:
            raise _Answered(RebuildStatus.DRY_RUN, None, plan=reports.plan_report(target.memory_plan, groups))
        if request.mode == "if_idle" and (running := sum(group.in_flight for group in groups)):
            raise _Answered(RebuildStatus.BUSY, f"mode is if_idle, and {running} requests are in flight")
        return present, target

    def _begin(self, model: ModelRecord, request: RebuildRequest) -> RebuildTransaction:
        present, target = self._plan(model, request)
        if Ledger(self._fleet, model).shortage(target.memory_plan.bytes):
            raise _Answered(RebuildStatus.REJECTED, "other models hold the memory that it needs")
        transaction = self._driver.begin(
            model,
            former=present.memory_plan,
            target=target,
            timeout=request.timeout,
            token=request.token,
            preempt=request.mode == "preempt",
        )
        transaction.purpose = ", and follows demand from here" if request.elastic else ""
        return transaction

    async def _outcome(self, model: ModelRecord) -> reports.Json:
        transaction = model.rebuild
        assert transaction
        if transaction.is_open:
            await self._driver.until_ended(model)
        assert transaction.verdict
        return await self.report(model) | {"status": transaction.verdict.status, "error": transaction.verdict.error}


def _began(model: ModelRecord, request: RebuildRequest) -> bool:
    """Say whether this request began the model's latest rebuild. Ray repeats a call after the controller's restart."""
    return model.rebuild is not None and model.rebuild.token == request.token
