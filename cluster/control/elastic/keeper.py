"""Closes the loop: samples every model's demand, and acts on what the policy and the scaling rule decide."""

import asyncio
from collections.abc import Callable
from functools import cache

from cluster.control.elastic import policy, rooms
from cluster.control.elastic.history import DemandHistory
from cluster.control.elastic.mover import Mover
from cluster.control.elastic.moves import ElasticCache
from cluster.control.elastic.scaling import Scaling, rescale
from cluster.control.fleet import Fleet
from cluster.control.model_record import ModelRecord
from cluster.control.nodes import Nodes
from cluster.control.runtime import ClusterRuntime
from cluster.state import GroupState

TICK_SECONDS = 2.0

ACTIVE_SECONDS = 15.0
"""A model that has had no request for this long asks for nothing."""

REFRESH_NODES = 8
REFRESH_SECONDS = 1.0
"""Each tick asks this many nodes with active models for their usage. That of any others is a heartbeat old."""


class ElasticKeeper:
    def __init__(
        self, fleet: Fleet, nodes: Nodes, runtime: ClusterRuntime, mover: Mover, changed: Callable[[], None]
    ) -> None:
        self._fleet = fleet
        self._nodes = nodes
        self._runtime = runtime
        self._mover = mover
        self._changed = changed

    async def tick(self) -> None:
        fleet = self._fleet
        if not self._nodes.settled:
            return
        hosts = {node for model in self._active_models() for node in model.hosts}
        await self._nodes.refresh(self._nodes.least_refreshed(REFRESH_NODES, among=hosts), REFRESH_SECONDS)
        now = self._runtime.now()
        known = [model for model in fleet.models.values() if fleet.knows(model)]
        has_more_room = [self._sample(model, now) for model in known]
        if any(has_more_room):
            self._retry_short_models()
        for model in known:
            self._rescale(model, now)
        if fleet.config.elastic_cache:
            for node in list(fleet.nodes.values()):
                if move := rooms.give_back_to_host(fleet, node, now):
                    self._mover.begin(move)
            await self._rebalance(now)

    def _active_models(self) -> list[ModelRecord]:
        """List the loaded models that have been in use lately, and that demand could change anything for."""
        fleet = self._fleet
        now = self._runtime.now()
        return [
            model
            for model in fleet.models.values()
            if model.hosts and (rooms.is_elastic(fleet, model) or model.config.most_replicas > 1)
            if (fleet.last_used(model, now) or 0) > now - ACTIVE_SECONDS
        ]

    def _sample(self, model: ModelRecord, now: float) -> bool:
        """Extend a model's history, and say whether it could now give up more of its cache than before."""
        before = model.demand.running_pages
        if groups := self._fleet.groups(model, GroupState.READY) if model.hosts else []:
            model.demand.sample(groups, now)
        elif model.demand.newest(1):
            model.demand = DemandHistory()
        may_retry = 0 < model.resize_retry_at <= now
        if may_retry:
            model.resize_retry_at = 0.0
        return may_retry or (model.demand.running_pages < before and rooms.is_elastic(self._fleet, model))

    def _retry_short_models(self) -> None:
        """Have the planner look again at the models that found no room. Usage alone would cause no plan."""
        fleet = self._fleet
        fleet.nodes.forget_memos()
        for model in fleet.models.values():
            if model.wanted and len(fleet.groups(model, GroupState.LOADING, GroupState.READY)) < model.replicas:
                model.memo.no_room = model.memo.refused = model.memo.shortfall = None
                self._changed()

    def _rescale(self, model: ModelRecord, now: float) -> None:
        fleet = self._fleet
        former, before = model.scaling, model.replicas
        reason = ""
        if not model.wanted or model.config.most_replicas == 1:
            model.scaling = Scaling()
        else:
            placed = len(fleet.groups(model, GroupState.LOADING, GroupState.READY))
            model.scaling, reason = rescale(former, model.config, model.demand, placed, now)
        if reason:
            kind = "scaled_up" if model.replicas > before else "scaled_down"
            fleet.record(now, kind, model.name, f"from {before} to {model.replicas} replicas: {reason}")
        if (model.scaling.extra, model.scaling.is_queueing) != (former.extra, former.is_queueing):
            fleet.touch(model)
            self._changed()

    async def _rebalance(self, now: float) -> None:
        """Offer each active model a move. Each takes a few milliseconds, so calls run in between."""
        fleet = self._fleet

        @cache
        def cache_of(name: str, capacity: int, version: int) -> ElasticCache | None:
            """Neighbours share their curves for as long as no size and no group changes."""
            return rooms.cache_of(fleet, fleet.models[name])

        for model in self._active_models():
            await asyncio.sleep(0)
            state = fleet.capacity, fleet.nodes.version
            if fleet.models.get(model.name) is not model or not (own := cache_of(model.name, *state)):
                continue
            residents = rooms.models_on(fleet, own.devices)
            if any(self._is_unsettled(each) for each in residents):
                continue
            neighbours = [other for each in residents if each is not model and (other := cache_of(each.name, *state))]
            if fleet.is_in_transit(own.devices):
                continue
            if move := policy.propose(own, neighbours, rooms.free_for_growth(fleet, own.devices), now):
                for resize in move.resizes:
                    resize.cache.history.moved_at = now
                    if resize.cache is not own:
                        resize.cache.history.gave_at = now
                self._mover.begin(move)

    def _is_unsettled(self, model: ModelRecord) -> bool:
        """Say whether something else is about to change what a model takes, so that its devices are left alone."""
        return model.is_rebuilding or bool(self._fleet.groups(model, GroupState.LOADING))
