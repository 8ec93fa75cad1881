"""All that the controller knows: the models as configured and wished for, and the nodes as last reported.

It changes only through the methods here, each given the time. Nothing here waits, or touches Ray.
"""

import logging
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from cluster.config import ClusterConfig, ModelConfig
from cluster.control.memory_planner import weight_bytes
from cluster.control.placement import Resident
from cluster.control.rebuild.transaction import ModelSize, RebuildTransaction
from cluster.hub import ModelSource
from cluster.state import Device, EndedGroup, Group, GroupSpec, GroupState, ModelState, NodeReport, Route, Routes
from workers.spec import DeviceKind

logger = logging.getLogger("muntin")

FIRST_BACKOFF = 2.0
LONGEST_BACKOFF = 60.0
EVENTS_KEPT = 200


@dataclass(frozen=True)
class Event:
    time: float
    kind: str
    model: str | None
    message: str


@dataclass(frozen=True)
class LoadFailure:
    """Why a model could not be loaded, and when that may be tried again."""

    cause: str
    retry_at: float
    streak: int  # failures in a row; 0 where there was merely no room, which costs nothing to check again
    permanent: bool = False  # it lasts until someone mends the files or the configuration

    def retry_after(self, now: float) -> int | None:
        """Return the seconds that a client should wait before it asks again, or None if that would be in vain."""
        return None if self.permanent else max(2, math.ceil(self.retry_at - now))


@dataclass
class ModelRecord:
    """All that the controller knows and has decided about one configured model."""

    config: ModelConfig
    source: ModelSource | None = None
    wanted: bool = False  # it should have its replicas, where there is room without evicting
    last_used: float | None = None  # the last use of groups that are gone
    failure: LoadFailure | None = None
    revision: int = 0  # rebuilds committed
    rebuilt: ModelSize | None = None  # the size that the last of those gave it
    rebuild: RebuildTransaction | None = None  # the latest attempt
    # The rest does not outlive the controller's process.
    waiting: list[float] = field(default_factory=list)  # since when each caller has waited; they may evict
    fetched: set[str] = field(default_factory=set)  # nodes whose copy of the weights was checked for this load
    preparing: bool = False  # being described or fetched

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def is_rebuilding(self) -> bool:
        return self.rebuild is not None and self.rebuild.is_open

    @property
    def lacks_room(self) -> bool:
        return self.failure is not None and not self.failure.streak

    def backing_off(self, now: float) -> bool:
        return self.failure is not None and self.failure.streak > 0 and now < self.failure.retry_at


class Fleet:
    """The controller's state: the configuration, each model's record, each node's last report, and the events."""

    def __init__(self, config: ClusterConfig) -> None:
        self.config = config
        self.models: dict[str, ModelRecord] = {}
        self.nodes: dict[str, NodeReport] = {}
        self.events: deque[Event] = deque(maxlen=EVENTS_KEPT)
        self.event_counts: defaultdict[str | None, Counter[str]] = defaultdict(Counter)  # by model and kind
        self.can_grow_gpus = False  # whether Ray's autoscaler has a type of node with GPUs
        self._gpu_nodes: set[str] = set()
        self.configure(config)

    def configure(self, config: ClusterConfig) -> None:
        """Adopt a new configuration. A model keeps its record if its running groups could serve its new keys."""
        former = self.models
        self.config = config
        self.models = {}
        for keys in config.models:
            model = former.get(keys.name) or ModelRecord(keys)
            if model.config.fingerprint != keys.fingerprint:
                model = ModelRecord(keys, wanted=model.wanted, last_used=model.last_used)
            model.config = keys
            if model.lacks_room:
                model.failure = None
            model.wanted |= keys.pinned
            self.models[keys.name] = model

    def all_groups(self) -> Iterator[Group]:
        return (group for node in self.nodes.values() for group in node.groups)

    def groups(self, model: ModelRecord, *states: GroupState) -> list[Group]:
        """List the groups of the model's present configuration that are in one of `states`, or in any state."""
        fingerprint = model.config.fingerprint
        return [g for g in self.all_groups() if g.spec.fingerprint == fingerprint and (not states or g.state in states)]

    def bytes_of(self, group: Group) -> int:
        """Return what a group takes of each of its devices.

        During a rebuild that is the larger of the two sizes, so that a rollback always has its memory.
        """
        model = self._model_of(group)
        if model and model.rebuild and model.is_rebuilding:
            return max(model.rebuild.former.bytes, model.rebuild.target.memory_plan.bytes)
        if model and model.rebuilt and group.state is not GroupState.DRAINING:
            return model.rebuilt.memory_plan.bytes
        return group.memory_plan.bytes

    def host_bytes(self, node: NodeReport) -> int:
        """Return what host tiers may take of a node's memory. They outlive groups, so each counts wherever it fits."""
        total = 0
        for model in (model for model in self.models.values() if model.config.host_cache):
            config = model.config
            kind = self.kind_for(model)
            blocks = sum(device.kind is kind for device in node.devices) // config.tensor_parallel_size
            total += (config.host_cache or 0) * min(config.replicas, blocks)
        return total

    def set_aside(self, node: NodeReport, device: Device) -> int:
        """Return what a CPU device gives up for host tiers. The node's CPU devices cover any shortfall evenly."""
        if device.kind is not DeviceKind.CPU or not (wanted := self.host_bytes(node)):
            return 0
        cpus = [each.memory for each in node.devices if each.kind is DeviceKind.CPU]
        outside_devices = max(0, node.memory - sum(cpus))
        shortfall = max(0, wanted - outside_devices)
        return min(device.memory, shortfall // len(cpus))

    def kind_for(self, model: ModelRecord) -> DeviceKind:
        """Return the kind of device that the model runs on. `auto` means a GPU if the cluster has or can get one."""
        if model.config.device != "auto":
            return DeviceKind(model.config.device)
        return DeviceKind.GPU if self._gpu_nodes or self.can_grow_gpus else DeviceKind.CPU

    def state(self, model: ModelRecord) -> ModelState:
        states = {group.state for group in self.groups(model)}
        if GroupState.READY in states:
            return ModelState.READY
        if GroupState.LOADING in states or (model.wanted and not model.failure):
            return ModelState.LOADING
        if states:
            return ModelState.DRAINING
        return ModelState.FAILED if model.failure else ModelState.UNLOADED

    def last_used(self, model: ModelRecord, now: float) -> float | None:
        uses = [now if group.in_flight else group.last_used for group in self.groups(model)]
        return max(filter(None, [model.last_used, *uses]), default=None)

    def routes(self, model: ModelRecord) -> Routes:
        ready = self.groups(model, GroupState.READY)
        routes = tuple(
            Route(
                group=group.spec.id, leader=group.leader, capacity=group.spec.memory_plan.geometry.max_running_requests
            )
            for group in ready
        )
        state = self.state(model)
        cause = model.failure.cause if model.failure and state is ModelState.FAILED else f"it is {state}"
        return Routes(ready=routes, cause=cause)

    def record(self, now: float, kind: str, model: str | None, message: str) -> None:
        """Add an event to the history that operators see, and log it."""
        self.events.append(Event(now, kind, model, message))
        self.event_counts[model][kind] += 1
        level = logging.WARNING if kind in ("failed", "lost", "rolled_back", "warning") else logging.INFO
        logger.log(level, "%s%s: %s", f"{model!r} " if model else "", kind, message)

    def note_fetch(self, model: ModelRecord, node: str, source: ModelSource) -> None:
        """Record that a node has the model's weights. They may hold an untied head that was not counted before."""
        if model.source is None or model.is_rebuilding:  # the fetch is repeated, from the cache
            return
        if model.rebuilt and source.description != model.source.description:
            plan = model.rebuilt.memory_plan
            plan = replace(plan, weight_bytes=weight_bytes(model.config, source.description, plan.dtype))
            model.rebuilt = replace(model.rebuilt, memory_plan=plan)
        model.source = source
        model.fetched.add(node)

    def forget_source(self, model: ModelRecord) -> None:
        """Have the model described again, unless it is running: whoever mends its files may change any of them."""
        if not self.groups(model):
            model.source = None

    def fail(self, model: ModelRecord, cause: str, now: float, permanent: bool = False) -> None:
        """Record a failed attempt to load, so that the next one waits with exponential back-off."""
        streak = 1 + (model.failure.streak if model.failure else 0)
        backoff = min(FIRST_BACKOFF * 2 ** min(streak - 1, 10), LONGEST_BACKOFF)
        self._give_up(model, LoadFailure(cause, retry_at=now + backoff, streak=streak, permanent=permanent), now)

    def refuse(self, model: ModelRecord, cause: str, now: float, permanent: bool = False) -> None:
        """Record that no block has room for the model. This causes no back-off."""
        self._give_up(model, LoadFailure(cause, retry_at=now, streak=0, permanent=permanent), now)

    def placed(self, spec: GroupSpec, victims: Sequence[Resident], why: str, now: float) -> None:
        """Record that a node has taken on `spec`, and is draining `victims` for it."""
        self.record(now, "placed", spec.model, f"{spec.id} on {why}")
        if model := self.models.get(spec.model):
            model.fetched.clear()  # files can change between two loads
            if model.lacks_room:
                model.failure = None
        for victim in victims:
            self.record(now, "evicted", victim.model, f"{victim.group} makes room for {spec.model}")
            if (owner := self.models.get(victim.model)) and not owner.waiting:
                owner.wanted = bool(self.groups(owner, GroupState.LOADING, GroupState.READY))

    def update_node(self, report: NodeReport, now: float) -> None:
        """Take in a node's report, unless it is out of date, and record what has changed since the last one."""
        former = self.nodes.get(report.node)
        if former and former.serial >= report.serial:
            return
        self.nodes[report.node] = report
        if any(device.kind is DeviceKind.GPU for device in report.devices):
            self._gpu_nodes.add(report.node)
        states = {group.spec.id: group.state for group in former.groups} if former else {}
        for group in report.groups:
            if group.state is GroupState.READY and (model := self._model_of(group)):
                if states.get(group.spec.id) is GroupState.LOADING:
                    model.failure = None
                    self.record(now, "ready", model.name, f"{group.spec.id} is ready")
        known = {ending.group.spec.id for ending in former.endings} if former else set()
        for ending in report.endings:
            if ending.group.spec.id not in known:
                self._ended(ending, now)

    def lose_node(self, node: str, cause: str, now: float) -> None:
        report = self.nodes.pop(node, None)
        self._gpu_nodes.discard(node)
        for group in report.groups if report else ():
            self._note_use(group)
            self.record(now, "lost", group.spec.model, f"{group.spec.id} is lost: {cause}")

    def _give_up(self, model: ModelRecord, failure: LoadFailure, now: float) -> None:
        if model.failure is None or model.failure.cause != failure.cause:
            self.record(now, "failed", model.name, failure.cause)
        model.failure = failure
        model.fetched.clear()
        model.wanted = model.config.pinned or bool(self.groups(model, GroupState.LOADING, GroupState.READY))

    def _ended(self, ending: EndedGroup, now: float) -> None:
        """Record a group's end. If it failed to load, the models that were evicted for it are brought back."""
        group = ending.group
        self._note_use(group)
        if ending.failure is None:
            self.record(now, "stopped", group.spec.model, f"{group.spec.id} has stopped")
        elif group.loaded_at:
            self.record(now, "lost", group.spec.model, f"{group.spec.id} is lost: {ending.failure}")
        else:
            if model := self._model_of(group):
                self.fail(model, ending.failure, now, permanent=ending.permanent)
            for name in self.models.keys() & group.spec.displaced:
                self.models[name].wanted = True
                self.record(now, "restored", name, f"brought back, since {group.spec.model} failed to load")

    def _note_use(self, group: Group) -> None:
        if group.last_used and (model := self.models.get(group.spec.model)):
            model.last_used = max(model.last_used or 0, group.last_used)

    def _model_of(self, group: Group) -> ModelRecord | None:
        model = self.models.get(group.spec.model)
        return model if model and model.config.fingerprint == group.spec.fingerprint else None
