"""The controller's next move, as a pure function of the fleet and the time."""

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
    model: ModelRecord


@dataclass(frozen=True)
class Fetch:
    model: ModelRecord
    node: str


@dataclass(frozen=True)
class StartGroup:
    model: ModelRecord
    placement: Placement
    memory_plan: MemoryPlan
    after: tuple[str, ...] = ()  # groups that must be gone first

    def spec(self, group: str) -> GroupSpec:
        model, placement = self.model, self.placement
        assert model.source
        devices, displaced = tuple(slot.device for slot in placement.slots), tuple(v.model for v in placement.victims)
        source = replace(model.source, description=model.source.description.limited_to(model.config.max_model_len))
        identity = group, model.name, model.config.fingerprint, source
        place = self.memory_plan, placement.node, devices
        return GroupSpec(*identity, *place, model.revision, self.after, displaced, model.config.host_cache or 0)


@dataclass(frozen=True)
class StopGroup:
    group: Group
    why: str
    leave: Leave = Leave.DRAIN


@dataclass(frozen=True)
class Refuse:
    model: ModelRecord
    cause: str
    permanent: bool = False  # no device could hold it, even alone


@dataclass(frozen=True)
class Shelve:
    """Nobody waits for this model, and it could only come back by evicting another."""

    model: ModelRecord


Action = Describe | Fetch | StartGroup | StopGroup | Refuse | Shelve


def plan(fleet: Fleet, now: float) -> Iterator[Action]:
    """What is to be done, most urgent first. Each action assumes the present fleet: carry out one and plan again."""
    yield from _surplus(fleet)
    for model in fleet.models.values():
        # Even unwanted models are described, once: pinned ones are sized around them, and their faults show early.
        if not (model.source or model.preparing or model.backing_off(now)) and (model.wanted or not model.failure):
            yield Describe(model)
    promised: set[NodeDevice] = set()
    for model in sorted(fleet.models.values(), key=_urgency):
        replicas = len(fleet.groups(model, GroupState.LOADING, GroupState.READY))
        if model.wanted and model.source and replicas < model.config.replicas and not model.backing_off(now):
            # A replica that would start during a rebuild starts at its outcome.
            if action := not model.is_rebuilding and _grow(fleet, model, replicas, promised, now):
                yield action


def _urgency(model: ModelRecord) -> tuple[bool, bool, int, float]:
    """Pins first, the widest of them first; then whoever has waited longest."""
    pinned = model.config.pinned
    return not pinned, not model.waiting, -model.config.tensor_parallel_size * pinned, min(model.waiting, default=0.0)


def _surplus(fleet: Fleet) -> Iterator[StopGroup]:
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
    """The next step towards one more replica. Devices that it has to wait for are added to `promised`."""
    if model.config.pinned and any(not other.source and not other.failure for other in fleet.models.values()):
        return None
    # A pin that keeps failing to load would otherwise evict its neighbour at every try.
    failing = model.failure is not None and model.failure.streak >= FAILURES_TO_LOSE_PRECEDENCE
    ledger, insistent = Ledger(fleet, model), bool(model.waiting) or (model.config.pinned and not failing)
    at_once = ledger.place(lambda _: False, count_leaving=True, barred=promised)
    placement = at_once or ledger.place(lambda group: insistent and group.state is GroupState.READY, barred=promised)
    if placement:
        victims = {victim.group for victim in placement.victims}
        if model.preparing or any(_has_its_turn(g, now) for g in fleet.all_groups() if g.spec.id in victims):
            # A download may take long, and holds up only those who have no right to evict.
            if not model.preparing or model.config.pinned:
                promised |= _seats(placement)
            return None
        if placement.node not in model.fetched:
            return Fetch(model, placement.node)
        on_block = (
            g for g in fleet.nodes[placement.node].groups if any(s.device in g.spec.devices for s in placement.slots)
        )
        leaving = () if at_once else (*victims, *(g.spec.id for g in on_block if g.state is GroupState.DRAINING))
        return StartGroup(model, placement, ledger.plan_at(placement), leaving)
    if not insistent:
        return None if replicas or model.config.pinned else Shelve(model)
    if later := ledger.place(lambda _: True):
        promised |= _seats(later)
        return None
    if replicas and not model.config.pinned:
        return None
    cause = ledger.obstacle()
    is_news = not model.failure or model.failure.cause != cause
    return Refuse(model, cause, ledger.misfit() is not None) if is_news or not model.config.pinned else None


def _has_its_turn(group: Group, now: float) -> bool:
    return now < group.loaded_at + TURN_SECONDS and (bool(group.in_flight) or now < group.last_used + PAUSE_SECONDS)


def _seats(placement: Placement) -> set[NodeDevice]:
    return {(placement.node, slot.device) for slot in placement.slots}
