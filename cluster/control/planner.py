"""Decides the controller's next action, as a pure function of the fleet and the time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from cluster.control.fleet import Fleet, ModelRecord
from cluster.control.ledger import Ledger, NodeDevice
from cluster.control.placement import Placement
from cluster.memory_plan import MemoryPlan
from cluster.state import Group, GroupSpec, GroupState, Leave

TURN_SECONDS = 5.0
"""A model in steady use keeps a contested block this long after loading, so that one swap serves many requests."""

PAUSE_SECONDS = 0.3
"""A model that has gone unused for this long gives up the rest of its turn."""

FAILURES_TO_LOSE_PRECEDENCE = 2


@dataclass(frozen=True)
class Describe:
    """Read a model's `config.json`."""

    model: ModelRecord


@dataclass(frozen=True)
class Fetch:
    """Bring a model's weights to a node and check them, before anything is evicted for it."""

    model: ModelRecord
    node: str


@dataclass(frozen=True)
class StartGroup:
    """Start one replica on a block, evicting the placement's victims."""

    model: ModelRecord
    placement: Placement
    memory_plan: MemoryPlan
    after: tuple[str, ...] = ()  # groups that must be gone first

    def spec(self, group: str) -> GroupSpec:
        model = self.model
        assert model.source
        description = model.source.description.limited_to(model.config.max_model_len)
        return GroupSpec(
            id=group,
            model=model.name,
            fingerprint=model.config.fingerprint,
            source=replace(model.source, description=description),
            memory_plan=self.memory_plan,
            node=self.placement.node,
            devices=tuple(slot.device for slot in self.placement.slots),
            revision=model.revision,
            after=self.after,
            displaced=tuple(victim.model for victim in self.placement.victims),
            host_cache=model.config.host_cache or 0,
        )


@dataclass(frozen=True)
class StopGroup:
    """Drain and end one replica."""

    group: Group
    why: str
    leave: Leave = Leave.DRAIN


@dataclass(frozen=True)
class Refuse:
    """Tell those who wait for a model that no block can be had."""

    model: ModelRecord
    cause: str
    permanent: bool = False  # no device could hold it, even alone


@dataclass(frozen=True)
class Shelve:
    """Stop wanting a model that nobody waits for, and that could only come back by evicting another."""

    model: ModelRecord


Action = Describe | Fetch | StartGroup | StopGroup | Refuse | Shelve


def plan(fleet: Fleet, now: float) -> Iterator[Action]:
    """Yield the actions that are due, most urgent first. Each assumes the present fleet, so do one and plan again."""
    yield from _surplus(fleet)
    for model in fleet.models.values():
        # Even unwanted models are described, once: pinned ones are sized around them, and their faults show early.
        if not (model.source or model.preparing or model.backing_off(now)) and (model.wanted or not model.failure):
            yield Describe(model)
    promised: set[NodeDevice] = set()
    for model in sorted(fleet.models.values(), key=_urgency):
        replicas = len(fleet.groups(model, GroupState.LOADING, GroupState.READY))
        if model.wanted and model.source and replicas < model.config.replicas and not model.backing_off(now):
            # A replica that is due during a rebuild waits, and then starts at the size that results.
            if not model.is_rebuilding and (action := _grow(fleet, model, replicas, promised, now)):
                yield action


def _urgency(model: ModelRecord) -> tuple[bool, bool, int, float]:
    """Sort pinned models first, those with the most devices ahead, and then whoever has waited longest."""
    pinned = model.config.pinned
    return not pinned, not model.waiting, -model.config.tensor_parallel_size * pinned, min(model.waiting, default=0.0)


def _surplus(fleet: Fleet) -> Iterator[StopGroup]:
    """Stop the groups that are no longer wanted or no longer configured."""
    kept: set[str] = set()
    for model in fleet.models.values():
        groups = sorted(fleet.groups(model, GroupState.LOADING, GroupState.READY), key=lambda group: -group.last_used)
        kept |= {group.spec.id for group in groups}
        if not model.wanted:
            yield from (StopGroup(group, "it was unloaded", Leave.FOR_GOOD) for group in groups)
        yield from (StopGroup(group, "fewer replicas are configured") for group in groups[model.config.replicas :])
    for group in fleet.all_groups():
        if group.spec.id not in kept and group.state is not GroupState.DRAINING:
            yield StopGroup(group, "its configuration has changed", Leave.FOR_GOOD)


def _grow(fleet: Fleet, model: ModelRecord, replicas: int, promised: set[NodeDevice], now: float) -> Action | None:
    """Return the next action towards one more replica. Devices that it has to wait for are added to `promised`."""
    if model.config.pinned and any(not other.source and not other.failure for other in fleet.models.values()):
        # A pinned model is sized around the others, so it waits until they are all described.
        return None
    # A pin that keeps failing to load would otherwise evict its neighbour at every try.
    failing = model.failure is not None and model.failure.streak >= FAILURES_TO_LOSE_PRECEDENCE
    may_evict = bool(model.waiting) or (model.config.pinned and not failing)
    ledger = Ledger(fleet, model)
    at_once = ledger.place(lambda _: False, count_leaving=True, barred=promised)
    placement = at_once or ledger.place(lambda group: may_evict and group.state is GroupState.READY, barred=promised)
    if placement:
        victims = {victim.group for victim in placement.victims}
        victim_is_busy = any(_has_its_turn(group, now) for group in fleet.all_groups() if group.spec.id in victims)
        if model.preparing or victim_is_busy:
            # A download may take long, and holds up only those who have no right to evict.
            if not model.preparing or model.config.pinned:
                promised |= _devices_of(placement)
            return None
        if placement.node not in model.fetched:
            return Fetch(model, placement.node)
        after = () if at_once else (*victims, *_draining_on(fleet, placement))
        return StartGroup(model=model, placement=placement, memory_plan=ledger.plan_at(placement), after=after)
    if not may_evict:
        return None if replicas or model.config.pinned else Shelve(model)
    if later := ledger.place(lambda _: True):
        promised |= _devices_of(later)
        return None
    if replicas and not model.config.pinned:
        return None
    cause = ledger.obstacle()
    if model.config.pinned and model.failure and model.failure.cause == cause:  # It has been told this already.
        return None
    return Refuse(model, cause, permanent=ledger.misfit() is not None)


def _draining_on(fleet: Fleet, placement: Placement) -> list[str]:
    """List the groups that are still leaving the chosen block."""
    devices = {slot.device for slot in placement.slots}
    return [
        group.spec.id
        for group in fleet.nodes[placement.node].groups
        if group.state is GroupState.DRAINING and devices.intersection(group.spec.devices)
    ]


def _has_its_turn(group: Group, now: float) -> bool:
    """Say whether a group was loaded so recently, and is so busy, that it may not be evicted yet."""
    return now < group.loaded_at + TURN_SECONDS and (bool(group.in_flight) or now < group.last_used + PAUSE_SECONDS)


def _devices_of(placement: Placement) -> set[NodeDevice]:
    return {(placement.node, slot.device) for slot in placement.slots}
