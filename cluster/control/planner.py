"""Decides the controller's next action, as a pure function of the fleet and the time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from cluster.control import host_memory
from cluster.control.device_shares import planner_for
from cluster.control.elastic import rooms
from cluster.control.elastic.moves import Move, Resize
from cluster.control.fleet import Fleet
from cluster.control.ledger import Fit, Ledger
from cluster.control.model_record import Clearing, ModelRecord, Shortlist
from cluster.control.occupancy import Displace
from cluster.control.placement import Placement
from cluster.memory_plan import MemoryPlan
from cluster.state import Device, Group, GroupSpec, GroupState, Leave, NodeDevice, NodeReport, NodeState

TURN_SECONDS = 5.0
"""A model in steady use keeps a contested block this long after loading, so that one swap serves many requests."""

PAUSE_SECONDS = 0.3
"""A model that has gone unused for this long gives up the rest of its turn."""

FAILURES_TO_LOSE_PRECEDENCE = 2

SHORTLIST_NODES = 8

FETCHES_TO_STAY = 2
"""Once this many nodes have fetched a model for one load, a change in usage alone sends it to no further node."""


@dataclass(frozen=True)
class Describe:
    """Read a model's `config.json`."""

    model: ModelRecord


@dataclass(frozen=True)
class RefreshUsage:
    """Ask the shortlisted nodes for their usage. Last use decides who is evicted, so it must be that of this moment."""

    model: ModelRecord
    shortlist: Shortlist


@dataclass(frozen=True)
class Fetch:
    """Bring a model's weights to a node and check them, before anything is evicted for it."""

    model: ModelRecord
    node: str
    devices: tuple[Device, ...] = field(default=(), compare=False)  # the block that it is likely to get


@dataclass(frozen=True)
class MakeRoom:
    """Shrink elastic caches, so that a replica fits on its block."""

    model: ModelRecord
    clearing: Clearing
    move: Move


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
        devices = tuple(slot.device for slot in self.placement.slots)
        return GroupSpec(
            id=group,
            model=model.name,
            fingerprint=model.fingerprint,
            source=model.source.limited_to(model.config.max_model_len),
            memory_plan=self.memory_plan,
            node=self.placement.node,
            devices=devices,
            revision=model.revision,
            after=self.after,
            displaced=tuple(victim.model for victim in self.placement.victims),
            host_cache=model.config.host_cache or 0,
            adapters=planner_for(model, devices[0]).adapter_load(self.memory_plan, model.planned_adapters),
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


Action = Describe | RefreshUsage | Fetch | MakeRoom | StartGroup | StopGroup | Refuse | Shelve


@dataclass
class Reservations:
    """What the more urgent models of one plan have laid claim to."""

    promised: set[NodeDevice] = field(default_factory=set)  # no later model may have these
    avoided: set[NodeDevice] = field(default_factory=set)  # a later model takes these only to evict fewer groups
    turns: set[str] = field(default_factory=set)  # the nodes where a model waits for a busy group's turn to end


def plan(fleet: Fleet, now: float, reserved: Reservations | None = None) -> Iterator[Action]:
    """Yield the actions that are due, most urgent first, with at most one step towards a replica of each model.

    Each action is worked out when it is asked for, from the fleet as it is then. So carry one out before the next.
    """
    reserved = reserved or Reservations()
    running: defaultdict[str, list[Group]] = defaultdict(list)  # by fingerprint
    for group in fleet.all_groups():
        if group.state is not GroupState.DRAINING:
            running[group.spec.fingerprint].append(group)
    short = []
    all_described = True
    for model in fleet.models.values():
        groups = running.pop(model.fingerprint, [])
        if groups and (not model.wanted or len(groups) > model.replicas):
            yield from _surplus(model, groups)
        if not model.source:
            all_described &= model.failure is not None
            # Even unwanted models are described, once: pinned ones are sized around them, and faults show early.
            is_due = model.wanted or model.readers or not model.failure
            if is_due and not model.preparing and now >= model.retry_at:
                yield Describe(model)
        elif model.adapters and model.awaits_adapters(now):
            all_described = False
        elif model.wanted and len(groups) < model.replicas and now >= model.retry_at:
            # A replica that is due during a rebuild waits, and then starts at the size that results.
            if not model.is_rebuilding and fleet.knows(model):
                short.append(model)
    for groups in running.values():
        yield from (_outdated(fleet, group) for group in groups)
    if short:
        reserved.promised |= fleet.contested
        reserved.avoided |= _lagging_devices(fleet)
    for model in sorted(short, key=lambda model: _urgency(fleet, model)):
        # A pinned model is sized around the others, so it waits until they are all described.
        if model.wanted and (all_described or not model.config.pinned):
            if action := _grow(fleet, model, reserved, now):
                yield action


def _urgency(fleet: Fleet, model: ModelRecord) -> tuple[bool, bool, bool, int, float]:
    """Sort pinned models first, those with the most devices ahead, and then whoever has waited longest."""
    pinned = model.config.pinned
    waiting_since = min(model.waiting, default=0.0)
    return (
        _is_extra(fleet, model),
        not pinned,
        not model.waiting,
        -model.config.tensor_parallel_size * pinned,
        waiting_since,
    )


def _is_extra(fleet: Fleet, model: ModelRecord) -> bool:
    """Say whether the model's next replica is beyond its `replicas`. Such a one comes last, and evicts nobody."""
    return len(fleet.groups(model, GroupState.LOADING, GroupState.READY)) >= model.config.replicas


def _outdated(fleet: Fleet, group: Group) -> StopGroup:
    """Stop a group whose keys no model has. If its model is still there, late requests resume on the new groups."""
    if group.spec.model in fleet.models:
        return StopGroup(group, "its configuration has changed")
    return StopGroup(group, "its model was removed", Leave.FOR_GOOD)


def _surplus(model: ModelRecord, groups: Sequence[Group]) -> list[StopGroup]:
    """Stop the groups that are no longer wanted, or those beyond the wanted number that were used longest ago."""
    if not model.wanted:
        if model.unloaded:
            return [StopGroup(group, "it was unloaded", Leave.FOR_GOOD) for group in groups]
        return [StopGroup(group, model.why_unloaded or "it was unloaded") for group in groups]
    by_use = sorted(groups, key=lambda group: -group.last_used)
    why = "fewer replicas are configured" if len(groups) > model.config.most_replicas else "fewer replicas are needed"
    return [StopGroup(group, why) for group in by_use[model.replicas :]]


def _grow(fleet: Fleet, model: ModelRecord, reserved: Reservations, now: float) -> Action | None:
    """Return the next action towards one more replica, and reserve the devices that it has to wait for."""
    download = model.download
    if download and download.node not in fleet.troubled:
        _reserve_for_download(model, {(download.node, device) for device in download.devices}, reserved)
        return None
    shortlist = model.shortlist
    if shortlist and shortlist.fresh_until is None:
        reserved.promised |= {(shortlist.nodes[0], device) for device in shortlist.devices}
        return None
    clearing = model.clearing
    if clearing and clearing.kept_until is None:
        reserved.promised |= {(clearing.node, device) for device in clearing.devices}
        return None
    # A pin that keeps failing to load would otherwise evict its neighbour at every try.
    failing = model.failure is not None and model.failure.streak >= FAILURES_TO_LOSE_PRECEDENCE
    may_evict = (bool(model.waiting) or (model.config.pinned and not failing)) and not _is_extra(fleet, model)
    ledger = Ledger(fleet, model)
    if _still_lacks_room(fleet, model, ledger, may_evict):
        return None
    blocks: list[Placement] = []
    at_once = False
    if clearing and clearing.kept_until and now < clearing.kept_until and (node := fleet.nodes.get(clearing.node)):
        elsewhere = {(node.node, device) for device in node.devices if device not in clearing.devices}
        blocks, at_once = _best_blocks(fleet, ledger, may_evict, reserved.promised | elsewhere, among=[node])
    is_cleared = bool(blocks)
    if not blocks and shortlist and shortlist.fresh_until and now < shortlist.fresh_until:
        nodes = {*shortlist.nodes, *(node.node for node in fleet.nodes.changed_since(shortlist.version))}
        among = [node for node in fleet.nodes.values() if node.node in nodes]
        blocks, at_once = _candidates(fleet, ledger, may_evict, reserved, among)
    is_fresh = bool(blocks)
    if not blocks:
        blocks, at_once = _candidates(fleet, ledger, may_evict, reserved, among=None)
    if not blocks:
        return _without_a_block(fleet, model, ledger, may_evict, reserved)
    placement = blocks[0]
    fetched = [each for each in blocks if each.node in model.fetched and len(each.victims) == len(placement.victims)]
    if fetched and len(model.fetched) >= FETCHES_TO_STAY:
        placement = fetched[0]
    if placement.victims and not is_fresh:
        reserved.promised |= _devices_of(placement)
        best = dict.fromkeys(each.node for each in (placement, *fetched, *blocks[:SHORTLIST_NODES]))
        devices = tuple(slot.device for slot in placement.slots)
        return RefreshUsage(model, Shortlist(nodes=tuple(best), devices=devices, version=fleet.nodes.version))
    victims = {victim.group for victim in placement.victims}
    if any(_has_its_turn(group, now) for group in fleet.nodes[placement.node].groups if group.spec.id in victims):
        reserved.promised |= _devices_of(placement)
        reserved.turns.add(placement.node)
        return None
    if placement.node not in model.fetched:
        _reserve_for_download(model, _devices_of(placement), reserved)
        is_under_way = download is not None and download.node == placement.node
        return None if is_under_way else Fetch(model, placement.node, tuple(slot.device for slot in placement.slots))
    if fleet.is_in_transit(_devices_of(placement)):
        reserved.promised |= _devices_of(placement)
        return None
    fit = ledger.fit(placement, has_made_room=is_cleared)
    shrinks_its_own = (
        bool(fleet.groups(model, GroupState.LOADING, GroupState.READY)) and fit.plan != ledger.expected_plan()
    )
    if victims or fit.shortage or shrinks_its_own:
        reserved.promised |= _devices_of(placement)
    if fit.shortage or shrinks_its_own:
        return _make_room(fleet, model, placement, fit, shrinks_its_own, now)
    after = () if at_once else (*victims, *_draining_on(fleet, placement, fit.plan))
    return StartGroup(model=model, placement=placement, memory_plan=fit.plan, after=after)


def _make_room(
    fleet: Fleet, model: ModelRecord, placement: Placement, fit: Fit, shrinks_its_own: bool, now: float
) -> MakeRoom | None:
    """Shrink the caches that stay on the block, and the model's other replicas if the new one must be smaller."""
    victims = {victim.model for victim in placement.victims}
    move = rooms.room_for(fleet, model, fit.shortage, f"for a replica of {model.name!r}", now, spared=victims)
    if shrinks_its_own and (own := rooms.cache_of(fleet, model, for_a_load=True)):
        if fleet.is_in_transit(own.devices):
            return None
        plan = replace(own.sizes.plan, geometry=fit.plan.geometry)
        move = replace(move, resizes=[*move.resizes, Resize(own, plan, "its next replica has room for no more")])
    clearing = Clearing(placement.node, tuple(slot.device for slot in placement.slots))
    return MakeRoom(model, clearing, move) if move.resizes else None


def _candidates(
    fleet: Fleet, ledger: Ledger, may_evict: bool, reserved: Reservations, among: list[NodeReport] | None
) -> tuple[list[Placement], bool]:
    """Return what `_best_blocks` does, but without the avoided devices unless that would evict more groups."""
    blocks, at_once = _best_blocks(fleet, ledger, may_evict, reserved.promised, among)
    if blocks and not reserved.avoided.isdisjoint(_devices_of(blocks[0])):
        others, others_at_once = _best_blocks(fleet, ledger, may_evict, reserved.promised | reserved.avoided, among)
        if others and len(others[0].victims) <= len(blocks[0].victims):
            return others, others_at_once
    return blocks, at_once


def _best_blocks(
    fleet: Fleet, ledger: Ledger, may_evict: bool, barred: set[NodeDevice], among: list[NodeReport] | None
) -> tuple[list[Placement], bool]:
    """Return the best block, followed by other nodes' if it has victims, and whether no group has to leave first."""
    if placement := ledger.place(Displace.NOBODY, barred, among):
        return [placement], True
    if placement := ledger.place(Displace.LEAVING, barred, _with_draining_groups(fleet, among)):
        return [placement], False
    if fleet.config.elastic_cache and (placement := ledger.place(Displace.SHRINKING, barred, among)):
        return [placement], False
    return ledger.rank(barred, among) if may_evict else [], False


def _with_draining_groups(fleet: Fleet, among: list[NodeReport] | None) -> list[NodeReport]:
    nodes = fleet.nodes.values() if among is None else among
    return [node for node in nodes if any(group.state is GroupState.DRAINING for group in node.groups)]


def _reserve_for_download(model: ModelRecord, devices: set[NodeDevice], reserved: Reservations) -> None:
    """A download may take long, so only a pinned model's holds up anybody."""
    if model.config.pinned:
        reserved.promised |= devices
    else:
        reserved.avoided |= devices


def _still_lacks_room(fleet: Fleet, model: ModelRecord, ledger: Ledger, may_evict: bool) -> bool:
    """Say whether a model that found no block would find none now, by looking only at what has changed since."""
    memo = model.memo
    if may_evict:
        return model.config.pinned and model.lacks_room and memo.refused == fleet.capacity
    if memo.no_room is None or not fleet.groups(model, GroupState.LOADING, GroupState.READY):
        return False
    capacity, version = memo.no_room
    memo.no_room = None
    if capacity != fleet.capacity or ledger.place(Displace.SHRINKING, among=fleet.nodes.changed_since(version)):
        return False
    memo.no_room = fleet.capacity, fleet.nodes.version
    return True


def _without_a_block(
    fleet: Fleet, model: ModelRecord, ledger: Ledger, may_evict: bool, reserved: Reservations
) -> Refuse | Shelve | None:
    """Decide whether a model that cannot start now waits or gives up. It never gives up while a node is expected."""
    has_replicas = bool(fleet.groups(model, GroupState.LOADING, GroupState.READY))
    if not may_evict:
        if has_replicas and not (reserved.promised and ledger.place(Displace.SHRINKING)):
            model.memo.no_room = fleet.capacity, fleet.nodes.version
        return None if has_replicas or model.config.pinned or fleet.expected else Shelve(model)
    if later := ledger.place(Displace.ANY):
        reserved.promised |= _devices_of(later)
        return None
    if fleet.expected or (has_replicas and not model.config.pinned):
        return None
    if any(other.config.pinned and other.may_shrink_soon for other in fleet.models.values()):
        return None
    model.memo.refused = fleet.capacity
    cause = ledger.obstacle()
    if model.config.pinned and model.failure and model.failure.cause == cause:  # It has been told this already.
        return None
    return Refuse(model, cause, permanent=ledger.is_hopeless())


def _lagging_devices(fleet: Fleet) -> set[NodeDevice]:
    lagging = (node for node, state in fleet.troubled.items() if state is NodeState.LAGGING)
    return {(node, device) for node in lagging for device in fleet.nodes[node].devices}


def _draining_on(fleet: Fleet, placement: Placement, plan: MemoryPlan) -> list[str]:
    """List the groups that are still leaving the chosen block, or host memory that the plan may need."""
    devices = {slot.device for slot in placement.slots}
    holders = host_memory.holders(fleet, placement.node) if host_memory.is_contested(fleet, placement, plan) else set()
    return [
        group.spec.id
        for group in fleet.nodes[placement.node].groups
        if group.state is GroupState.DRAINING and (devices.intersection(group.spec.devices) or group.spec.id in holders)
    ]


def _has_its_turn(group: Group, now: float) -> bool:
    """Say whether a group was loaded so recently, and is so busy, that it may not be evicted yet."""
    return now < group.loaded_at + TURN_SECONDS and (bool(group.in_flight) or now < group.last_used + PAUSE_SECONDS)


def _devices_of(placement: Placement) -> set[NodeDevice]:
    return {(placement.node, slot.device) for slot in placement.slots}
