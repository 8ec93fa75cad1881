"""The controller: answers the gateway and the model deployments, and runs the loops that reconcile the cluster."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress

import ray
from ray import serve

from cluster.config import DeployedConfig
from cluster.control import reports
from cluster.control.fleet import Fleet, ModelRecord
from cluster.control.nodes import Nodes
from cluster.control.rebuild.coordinator import RebuildCoordinator
from cluster.control.reconciler import Reconciler
from cluster.control.store import Store
from cluster.errors import ApiError, unavailable
from cluster.hub import ModelSource
from cluster.identity import ActorNames
from cluster.rebuild_request import RebuildRequest
from cluster.signals import ChangeSignal, background
from cluster.state import SHUN_SECONDS, GroupState, Routes
from workers import logs

logger = logging.getLogger("muntin")

SURVEY_SECONDS = 2.0
WAITING_TICK_SECONDS = 0.1
"""Turns and back-offs end by the clock, so the plan is made this often while anyone waits."""

WATCH_SECONDS = 30.0


class Controller:
    """The cluster's one controller. Every method is safe to repeat, since Ray calls it again after a restart."""

    def __init__(self, identity: ActorNames, deployment: DeployedConfig) -> None:
        logs.configure()
        self._identity = identity
        self._store = Store(identity.controller)
        stored = self._store.load()
        self._deployment, self._fleet = stored or (deployment, Fleet(deployment.config))
        if stored:
            self._fleet.record(time.time(), "restarted", None, "the controller has restarted")
        self._changes = ChangeSignal()
        self._stale = asyncio.Event()
        self._nodes = Nodes(identity, self._fleet, self._changed)
        self._reconciler = Reconciler(self._fleet, self._nodes, save=self._save, changed=self._changed)
        self._ledger_lock = asyncio.Lock()
        self._rebuilds = RebuildCoordinator(
            self._fleet, self._nodes, ledger_lock=self._ledger_lock, save=self._save, changed=self._changed
        )
        self._loops = [background(self._keep_reconciling()), background(self._keep_surveying())]

    async def configure(self, deployment: DeployedConfig) -> None:
        """Adopt a deployment's configuration if it is newer than the present one."""
        if deployment.built_at > self._deployment.built_at:
            self._deployment = deployment
            self._fleet.configure(deployment.config)
            self._fleet.record(time.time(), "configured", None, "a new configuration was deployed")
            self._nodes.surveyed = False
            self._save()
            await self._nodes.survey()

    async def source(self, name: str, fingerprint: str) -> ModelSource:
        """Return where a model's files are, describing it first if need be. Raises if they cannot be read."""
        model = self._model(name, fingerprint)
        if not model.source:
            await self._wait_for(model, lambda: model.source is not None)
        assert model.source
        return model.source

    async def reject_source(self, name: str, fingerprint: str, source: ModelSource, cause: str) -> None:
        """Record that a deployment cannot use a source's tokenizer or settings, so the next try reads them anew."""
        model = self._model(name, fingerprint)
        if model.source == source and not model.preparing and not self._fleet.groups(model):
            self._fleet.forget_source(model)
            self._fleet.fail(model, cause, time.time(), permanent=True)
            self._changed()

    async def acquire(self, name: str, fingerprint: str, excluded: frozenset[str]) -> Routes:
        """Load the model if need be, and return once it has a group other than the `excluded` ones."""
        model = self._model(name, fingerprint)
        shunned_until = time.monotonic() + SHUN_SECONDS

        def usable() -> bool:
            ready = self._fleet.routes(model).ready
            return any(route.group not in excluded or time.monotonic() > shunned_until for route in ready)

        await self._wait_for(model, usable)
        return self._fleet.routes(model)

    async def watch(self, name: str, fingerprint: str, seen: tuple[frozenset[str], str] | None) -> Routes:
        """Return the model's routes once their summary differs from `seen`, or after `WATCH_SECONDS`."""
        await self._wait_for_nodes()
        deadline = time.monotonic() + WATCH_SECONDS
        while True:
            routes = self._fleet.routes(self._model(name, fingerprint))
            if routes.summary != seen or time.monotonic() > deadline:
                return routes
            await self._changes.next(WATCH_SECONDS)

    async def load(self, name: str) -> reports.Json:
        model = self._model(name)
        fleet = self._fleet

        def loaded() -> bool:
            ready = fleet.groups(model, GroupState.READY)
            return bool(ready) and not model.preparing and not fleet.groups(model, GroupState.LOADING)

        await self._wait_for(model, loaded)
        return reports.model_report(fleet, model, time.time())

    async def unload(self, name: str) -> reports.Json:
        model = self._model(name)
        if model.config.pinned:
            raise ApiError(
                409, "model_pinned", f"Model {name!r} is pinned; deploy it with pinned: false first.", "model"
            )
        await self._wait_for_nodes()
        model.wanted = False
        leaving = {group.spec.id for group in self._fleet.groups(model)}
        self._changed()
        while any(group.spec.id in leaving for group in self._fleet.groups(model)) and not model.wanted:
            await self._changes.next()
        return reports.model_report(self._fleet, model, time.time())

    async def cluster(self) -> reports.Json:
        await self._wait_for_nodes()
        await self._nodes.refresh(group.spec.node for group in self._fleet.all_groups())
        return reports.cluster_report(self._fleet, time.time()) | {"controller": {"pid": os.getpid()}}

    async def overview(self) -> reports.Json:
        await self._wait_for_nodes()
        await self._nodes.refresh(group.spec.node for group in self._fleet.all_groups())
        return reports.overview(self._fleet, time.time())

    async def cache(self, name: str) -> reports.Json:
        model = self._model(name)
        await self._wait_for_nodes()
        return await self._rebuilds.report(model)

    async def rebuild(self, request: RebuildRequest) -> reports.Json:
        model = self._model(request.model)
        await self._wait_for_nodes()
        while not model.source and not model.failure:
            await self._changes.next(1.0)
        return await self._rebuilds.request(model, request)

    async def cancel_rebuild(self, name: str) -> reports.Json:
        if outcome := await self._rebuilds.cancel(self._model(name)):
            return outcome
        raise ApiError(409, "no_rebuild", f"No rebuild of model {name!r} is under way.", "model")

    def _model(self, name: str, fingerprint: str | None = None) -> ModelRecord:
        model = self._fleet.models.get(name)
        if model is None or fingerprint not in (None, model.config.fingerprint):
            raise unavailable(name, "its configuration is being changed", retry_after=2)
        return model

    async def _wait_for(self, model: ModelRecord, condition: Callable[[], bool]) -> None:
        """Want the model, with the right to evict for it, until `condition` holds or the model cannot be had."""
        await self._wait_for_nodes()
        since = time.time()
        config = self._fleet.config
        patience = 2 * config.load_timeout + config.drain_timeout  # for others to load and leave, and to load
        deadline = since + patience
        # A pin's lack of room is checked at every turn, so it is as good as new. Any other failure gets another try.
        standing = model.backing_off(since) or (model.config.pinned and model.lacks_room)
        past_failure = None if standing else model.failure
        model.waiting.append(since)
        try:
            while not condition():
                self._model(model.name, model.config.fingerprint)
                failure = model.failure
                if failure and failure is not past_failure and not self._fleet.groups(model):
                    raise unavailable(model.name, failure.cause, failure.retry_after(time.time()))
                if model.preparing:  # a download may take any time, and fails by itself if it stalls
                    deadline = time.time() + patience
                if time.time() > deadline:
                    raise unavailable(model.name, f"it was not ready within {patience:g} s")
                if not model.wanted:
                    model.wanted = True
                    self._stale.set()
                await self._changes.next(1.0)
        finally:
            model.waiting.remove(since)

    async def _wait_for_nodes(self) -> None:
        """Wait until every node has reported, so that a missing group or device is really missing."""
        while not self._nodes.settled:
            await self._changes.next(1.0)

    def _changed(self) -> None:
        self._stale.set()
        self._changes.announce()

    def _save(self) -> None:
        self._store.save(self._deployment, self._fleet)

    async def _keep_reconciling(self) -> None:
        while True:
            self._stale.clear()
            try:
                async with self._ledger_lock:
                    await self._reconciler.reconcile()
            except Exception:
                logger.exception("Reconciling failed, and will be tried again.")
                await asyncio.sleep(1)
            awaited = any(model.waiting for model in self._fleet.models.values())
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stale.wait(), WAITING_TICK_SECONDS if awaited else SURVEY_SECONDS)

    async def _keep_surveying(self) -> None:
        """Follow Ray's list of nodes until the application is deleted, and then end all of Muntin's actors."""
        unlisted = 0
        while unlisted < 2:
            try:
                await self._nodes.survey()
                await asyncio.sleep(SURVEY_SECONDS)
                unlisted = 0 if await asyncio.to_thread(_is_deployed, self._identity.app) else unlisted + 1
            except Exception:
                logger.exception("Surveying the cluster failed, and will be tried again.")
                await asyncio.sleep(SURVEY_SECONDS)
        self._loops[0].cancel()
        self._nodes.dismiss()
        self._store.erase()
        ray.kill(ray.get_runtime_context().current_actor)


def _is_deployed(app: str) -> bool:
    """Say whether the application exists. `serve.status` is slow, so it is asked only if no replica is to be seen."""
    names = (actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True))
    return any(name.startswith(f"SERVE_REPLICA::{app}#") for name in names) or app in serve.status().applications
