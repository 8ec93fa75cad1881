"""Works out whether a configuration's models would have room, by running the planner on a fleet that is not real."""

import math
from collections.abc import Mapping
from dataclasses import replace

from cluster.config import ClusterConfig
from cluster.control import planner
from cluster.control.fleet import Fleet
from cluster.control.ledger import Ledger
from cluster.control.model_record import LoadFailure, ModelRecord
from cluster.control.occupancy import Displace
from cluster.hub import ModelSource
from cluster.state import Group, GroupState


def place_pins(fleet: Fleet) -> None:
    """Place the pinned models of a fleet that has no other groups, and whose models are described or have failed."""
    while action := next(planner.plan(fleet, now=0), None):
        match action:
            case planner.Fetch(model, node):
                model.fetched.add(node)
            case planner.Refuse(model, cause):
                model.failure = LoadFailure(cause, retry_at=0, streak=0)
            case planner.StartGroup(_, placement):
                report = fleet.nodes[placement.node]
                group = Group(action.spec(f"{report.node}-{len(report.groups)}"), GroupState.LOADING)
                fleet.nodes[report.node] = replace(report, groups=(*report.groups, group))
            case _:
                raise AssertionError(f"only pins are wanted, and no other group runs, yet the plan is {action}")


def obstacles(
    present: Fleet, config: ClusterConfig, sources: Mapping[str, ModelSource], ignore_room: bool
) -> dict[str, str]:
    """Say why a model that `config` adds or changes would get no replica, or if pinned not all of them.

    `sources` describes the models with new files. With `ignore_room`, only a model that no device could hold
    even alone is named.
    """
    fleet = _fleet_under(present, config, sources)
    place_pins(fleet)
    causes = {}
    for name, model in fleet.models.items():
        is_unchanged = name in present.models and present.models[name].config == model.config
        if is_unchanged or not model.source or len(fleet.groups(model)) == model.config.replicas:
            continue
        ledger = Ledger(fleet, model)
        lacks_room = model.config.pinned or not ledger.place(Displace.ANY)
        if ledger.misfit() or (lacks_room and not ignore_room):
            causes[name] = ledger.obstacle()
    return causes


def _fleet_under(present: Fleet, config: ClusterConfig, sources: Mapping[str, ModelSource]) -> Fleet:
    """Return the fleet that `config` would give, with only the groups that could not be evicted."""
    fleet = Fleet(config)
    fleet.gpu_nodes = present.gpu_nodes
    fleet.can_grow_gpus = present.can_grow_gpus
    staying: set[str] = set()
    for name, model in fleet.models.items():
        former: ModelRecord | None = present.models.get(name)
        model.source = sources.get(name)
        if former and former.fingerprint == model.fingerprint:
            model.source = former.source
            model.rebuilt = former.rebuilt
            if model.config.pinned:
                groups = present.groups(former, GroupState.LOADING, GroupState.READY)
                staying |= {group.spec.id for group in groups[: model.config.replicas]}
        if model.source is None:
            model.failure = LoadFailure("it is not described", retry_at=math.inf, streak=1)
    for node in present.nodes.values():
        fleet.nodes[node.node] = replace(node, groups=tuple(group for group in node.groups if group.spec.id in staying))
    return fleet
