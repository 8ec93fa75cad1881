"""What the controller knows and has decided about one model, including when it may next be loaded."""

import math
from dataclasses import dataclass, field

from cluster.config import ModelConfig
from cluster.control.memory_planner import MemoryPlanner
from cluster.control.rebuild.transaction import ModelSize, PortableSize, RebuildTransaction
from cluster.hub import ModelSource
from cluster.memory_plan import MemoryPlan
from cluster.state import Device, ModelFacts

FIRST_BACKOFF = 2.0
LONGEST_BACKOFF = 60.0

STEADY_SECONDS = 30.0
"""A group that was ready for this long before it crashed is not part of a crash loop."""


def backoff_after(failures: int) -> float:
    """Return the seconds to wait after that many failures in a row."""
    return min(FIRST_BACKOFF * 2.0 ** min(failures - 1, 10), LONGEST_BACKOFF) if failures else 0.0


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


@dataclass(frozen=True)
class CrashStreak:
    """How often in a row a model's groups have crashed soon after they became ready."""

    count: int = 0
    last_at: float = 0.0
    groups: frozenset[str] = frozenset()  # the other replicas at that time, whose crashes belong to the same round

    @property
    def restart_at(self) -> float:
        """When the next group may start. A first crash is made good at once."""
        return self.last_at + backoff_after(self.count - 1) if self.count > 1 else 0.0

    def after_crash(self, group: str, lifetime: float, others: frozenset[str], now: float) -> "CrashStreak":
        """Return the streak once `group` has crashed, having been ready for `lifetime` seconds."""
        if lifetime >= STEADY_SECONDS:
            return CrashStreak(count=1, last_at=now, groups=others)
        if group in self.groups:
            return self
        return CrashStreak(count=self.count + 1, last_at=now, groups=others)


@dataclass(frozen=True)
class Download:
    """A fetch of a model's weights that is under way, with the block that it is meant for."""

    node: str
    devices: tuple[Device, ...]


@dataclass(frozen=True)
class Shortlist:
    """The best nodes to evict on, by usage that was up to a heartbeat old. The latest usage decides among them."""

    nodes: tuple[str, ...]  # the best first
    devices: tuple[Device, ...]  # the block on the best node
    version: int  # of the fleet's nodes
    fresh_until: float | None = None  # None until the nodes have been asked


@dataclass
class ModelMemo:
    """What has been worked out for a model and is slow to work out again. It lasts as long as the model's source."""

    source: ModelSource | None = None
    planners: dict[Device, MemoryPlanner] = field(default_factory=dict)
    formats: list[str | None] | None = None  # of its matrices, for the reports
    idle_plan: MemoryPlan | None = None  # what the overview shows while it is unloaded
    sized_at: int | None = None  # the fleet's `capacity` when that plan was made
    no_room: tuple[int, int] | None = None  # the fleet's `capacity` and `nodes.version` when only evicting would do
    refused: int | None = None  # the fleet's `capacity` when not even evicting would do
    shortfall: tuple[tuple[int, int], str | None] | None = None  # the same two numbers, and why a replica had no room


@dataclass
class ModelRecord:
    """One configured model. Whoever changes a field that `stored.py` keeps must call `Fleet.touch`."""

    config: ModelConfig
    source: ModelSource | None = None
    wanted: bool = False  # it should have its replicas, where there is room without evicting
    unloaded: bool = False  # by an operator, and nobody has asked for it since
    why_unloaded: str | None = None  # why it is no longer wanted
    last_used: float | None = None  # the last use of groups that are gone
    failure: LoadFailure | None = None
    crashes: CrashStreak = field(default_factory=CrashStreak)
    hosts: frozenset[str] = frozenset()  # the nodes that a restarted controller must hear from to know its groups
    revision: int = 0  # rebuilds committed
    rebuilt: ModelSize | None = None  # the size that the last of those gave it
    inherited_size: PortableSize | None = None  # what `rebuilt` was before an upgrade, until a group has had it
    rebuild: RebuildTransaction | None = None  # the latest attempt
    # The rest does not outlive the controller's process.
    waiting: list[float] = field(default_factory=list)  # since when; these callers may evict
    readers: int = 0  # callers that wait only for its source
    unloads: int = 0
    fetched: set[str] = field(default_factory=set)  # nodes that checked its weights for this load
    shortlist: Shortlist | None = None
    describing: bool = False
    download: Download | None = None
    _memo: ModelMemo = field(default_factory=ModelMemo, init=False)

    def __post_init__(self) -> None:
        self.name = self.config.name
        self.fingerprint = self.config.fingerprint  # A record is replaced when this changes.

    @property
    def portable_size(self) -> PortableSize | None:
        return self.rebuilt.portable if self.rebuilt else self.inherited_size

    @property
    def facts(self) -> ModelFacts | None:
        if not self.source:
            return None
        description = self.source.description
        return ModelFacts(task=description.task, max_model_len=self.config.max_model_len or description.max_length)

    @property
    def memo(self) -> ModelMemo:
        if self._memo.source is not self.source:
            self._memo = ModelMemo(self.source)
        return self._memo

    @property
    def preparing(self) -> bool:
        return self.describing or self.download is not None

    @property
    def is_rebuilding(self) -> bool:
        return self.rebuild is not None and self.rebuild.is_open

    @property
    def lacks_room(self) -> bool:
        return self.failure is not None and not self.failure.streak

    @property
    def retry_at(self) -> float:
        """When the back-off after failed loads and after crashes ends."""
        after_failure = self.failure.retry_at if self.failure and self.failure.streak else 0.0
        return max(after_failure, self.crashes.restart_at)

    def has_just_failed(self, now: float) -> bool:
        return self.failure is not None and self.failure.streak > 0 and now < self.failure.retry_at
