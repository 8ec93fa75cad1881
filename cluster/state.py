"""The records that node agents, the controller and the Serve deployments exchange."""

from dataclasses import dataclass, replace
from enum import IntEnum, StrEnum
from typing import Any

from cluster.hub import ModelSource
from cluster.memory_plan import MemoryPlan
from kvcache.dtype import DType
from kvcache.host_tier import TierUsage
from workers.spec import DeviceKind
from workers.status import EngineStatus

SHUN_SECONDS = 5.0
"""How long a group that failed a request is avoided. By then the controller has dropped it, unless it is well."""


@dataclass(frozen=True)
class Device:
    """A GPU, or a slice of a node's cores and memory."""

    kind: DeviceKind
    index: int  # among the node's devices of this kind
    memory: int
    fastest_dtype: DType
    product: str = ""

    @property
    def name(self) -> str:
        return f"{self.kind}{self.index}"


@dataclass(frozen=True)
class GroupSpec:
    """All that a node needs to start one replica of a model on a block of its devices."""

    id: str
    model: str
    fingerprint: str  # of the model's configuration
    source: ModelSource
    memory_plan: MemoryPlan
    node: str
    devices: tuple[Device, ...]
    revision: int = 0  # the rebuilds that had led to `memory_plan` when the group started
    after: tuple[str, ...] = ()  # groups that must be gone before this one loads
    displaced: tuple[str, ...] = ()  # the models that were evicted for it
    host_cache: int = 0  # bytes


class ModelState(StrEnum):
    UNLOADED = "unloaded"
    LOADING = "loading"
    READY = "ready"
    DRAINING = "draining"
    FAILED = "failed"


class GroupState(StrEnum):
    LOADING = "loading"
    READY = "ready"
    DRAINING = "draining"


class Leave(IntEnum):
    """What becomes of a stopping group's requests."""

    DRAIN = 0  # they finish; any that outlast `drain_timeout` resume on another group
    FOR_GOOD = 1  # they finish; any that outlast it are failed
    AT_ONCE = 2  # they resume on another group


@dataclass(frozen=True)
class Group:
    """One replica of a model, as its node last reported it."""

    spec: GroupSpec
    state: GroupState
    loaded_at: float = 0.0
    last_used: float = 0.0  # the later of `loaded_at` and the end of its latest request
    in_flight: int = 0
    pids: tuple[int, ...] = ()
    leader: Any = None  # rank 0's actor handle
    engine: EngineStatus | None = None

    @property
    def memory_plan(self) -> MemoryPlan:
        """The plan that it started with, at the size that its engine last reported."""
        plan = self.spec.memory_plan
        return replace(plan, geometry=self.engine.geometry) if self.engine else plan


@dataclass(frozen=True)
class EndedGroup:
    """A group that is gone."""

    group: Group  # as it was last seen
    failure: str | None
    permanent: bool = False  # the failure lies in the model, so another load would meet it too


@dataclass(frozen=True)
class Tier:
    """One replica's host tier, which stays on its node when the group goes."""

    fingerprint: str  # of its model's configuration
    group: str | None  # that is using it
    usage: TierUsage


@dataclass(frozen=True)
class NodeReport:
    """The whole state of one node, as its agent tells it to the controller."""

    node: str
    serial: int  # a later report has a larger one
    devices: tuple[Device, ...]
    cpus_per_device: float = 1.0  # what a claim on a CPU device takes of Ray's CPUs
    taken: frozenset[Device] = frozenset()  # by another Ray job
    groups: tuple[Group, ...] = ()
    endings: tuple[EndedGroup, ...] = ()  # repeated until the controller has seen them
    memory: int = 0  # of the host, CPU devices included
    tiers: tuple[Tier, ...] = ()


@dataclass(frozen=True)
class Route:
    """A ready group, as a model's deployment needs to know it."""

    group: str
    leader: Any
    capacity: int  # requests that it runs at once


@dataclass(frozen=True)
class Routes:
    """Where one model's requests can go."""

    ready: tuple[Route, ...] = ()
    cause: str = "it is not loaded yet"  # why there are none

    @property
    def summary(self) -> tuple[frozenset[str], str]:
        return frozenset(route.group for route in self.ready), self.cause
