"""Carries out the planner's actions, one at a time, until the fleet is as it should be."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from ray.exceptions import RayTaskError

from cluster import hub
from cluster.control import planner, reports
from cluster.control.fleet import Fleet, ModelRecord
from cluster.control.nodes import NodeLost, Nodes
from cluster.control.planner import Action, Describe, Fetch, Refuse, Shelve, StartGroup, StopGroup
from cluster.errors import cause_of, is_permanent
from cluster.hub_client import unless_stalled
from cluster.signals import background
from cluster.state import GroupSpec
from workers.spec import DeviceKind

logger = logging.getLogger("muntin")


class Reconciler:
    def __init__(self, fleet: Fleet, nodes: Nodes, save: Callable[[], None], changed: Callable[[], None]) -> None:
        self._fleet = fleet
        self._nodes = nodes
        self._save = save
        self._changed = changed

    async def reconcile(self) -> None:
        """Plan and act in turn, and return when nothing is left to do but wait."""
        fresh: set[str] = set()
        while action := next(filter(self._can_act, planner.plan(self._fleet, time.time())), None):
            if isinstance(action, StartGroup) and action.placement.victims and action.placement.node not in fresh:
                # Last use decides who goes, so it must be that of this moment.
                fresh.add(action.placement.node)
                await self._nodes.refresh([action.placement.node])
                continue
            done = await self._carry_out(action)
            self._changed()
            if not done:
                await asyncio.sleep(1)
                break
        if self._nodes.settled:
            self._nodes.demand(self._unmet_demand())
        self._save()

    def _can_act(self, action: Action) -> bool:
        return isinstance(action, Describe) or self._nodes.settled

    async def _carry_out(self, action: Action) -> bool:
        """Carry out one action, and return False if a node did not answer."""
        match action:
            case Describe(model):
                self._prepare(model, self._describe(model))
            case Fetch(model, node):
                self._prepare(model, self._fetch(model, node))
            case Refuse(model, cause, permanent):
                self._fleet.refuse(model, cause, time.time(), permanent=permanent)
            case Shelve(model):
                model.wanted = False
            case StopGroup(group, why, leave):
                self._fleet.record(time.time(), "draining", group.spec.model, f"{group.spec.id} is draining: {why}")
                self._save()
                return await self._nodes.stop(group.spec, leave)
            case StartGroup():
                return await self._start(action)
        return True

    async def _start(self, start: StartGroup) -> bool:
        spec = start.spec(f"g-{secrets.token_hex(4)}")
        victims = start.placement.victims
        self._save()
        try:
            answered = await self._nodes.start(spec, tuple(victim.group for victim in victims))
        except RayTaskError as error:
            self._fleet.fail(start.model, cause_of(error), time.time())
            return True
        if any(group.spec.id == spec.id for group in self._fleet.all_groups()):
            self._fleet.placed(spec, victims, reports.explain(start.placement), time.time())
            self._log_cache(start.model, spec)
        return answered

    def _log_cache(self, model: ModelRecord, spec: GroupSpec) -> None:
        report = reports.cache_report(self._fleet, model)
        if not report["geometry"]:
            return
        logger.info("Cache of %r (%s): %s", model.name, spec.memory_plan.dtype, reports.cache_line(report))
        if model.config.swa_full_tokens_ratio and not model.rebuilt and report["swa_capacity_source"] == "derived":
            message = (
                f"swa_full_tokens_ratio {model.config.swa_full_tokens_ratio} is below the window pool's minimum, "
                f"and was raised to {report['geometry']['swa_full_tokens_ratio']:.4g}"
            )
            self._fleet.record(time.time(), "warning", model.name, message)

    def _prepare(self, model: ModelRecord, work: Coroutine[Any, Any, None]) -> None:
        """Run slow work on a model's files in the background, so that it holds up no other model."""

        async def run() -> None:
            try:
                await work
            except NodeLost:  # no fault of the model's
                await asyncio.sleep(1)
            except Exception as error:
                self._fleet.forget_source(model)
                self._fleet.fail(model, cause_of(error), time.time(), permanent=is_permanent(error))
            finally:
                model.preparing = False
                self._changed()

        model.preparing = True
        background(run())

    async def _describe(self, model: ModelRecord) -> None:
        location = model.config.location
        seconds = self._fleet.config.load_timeout
        resolve = partial(hub.resolve, location, model.config.model_revision)
        model.source = await asyncio.to_thread(unless_stalled, location, seconds, resolve)

    async def _fetch(self, model: ModelRecord, node: str) -> None:
        assert model.source
        self._fleet.note_fetch(model, node, await self._nodes.fetch(node, model.source))

    def _unmet_demand(self) -> list[dict[str, float]]:
        """Return what to ask of Ray's autoscaler while a pinned group has no room.

        That is a bundle for every pinned group, since the autoscaler counts in totals.
        """
        pinned = [model for model in self._fleet.models.values() if model.config.pinned]
        if not any(model.lacks_room for model in pinned):
            return []
        return [self._bundle(model) for model in pinned for _ in range(model.config.replicas)]

    def _bundle(self, model: ModelRecord) -> dict[str, float]:
        tp_size = model.config.tensor_parallel_size
        if self._fleet.kind_for(model) is DeviceKind.GPU:
            return {"GPU": tp_size}
        cpus_per_device = max((node.cpus_per_device for node in self._fleet.nodes.values()), default=1)
        return {"CPU": max(1, int(tp_size * cpus_per_device))}
