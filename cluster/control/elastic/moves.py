"""What the policy is given, and what it decides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from cluster.control.elastic.curve import Curve
from cluster.control.elastic.history import DemandHistory
from cluster.control.elastic.sizes import ElasticSizes
from cluster.memory_plan import MemoryPlan
from cluster.state import NodeDevice
from kvcache.geometry import Geometry


@dataclass(frozen=True, eq=False)
class ElasticCache:
    """One model as the policy sees it. All its replicas have one size."""

    model: str
    devices: frozenset[NodeDevice]
    sizes: ElasticSizes
    most_bytes: int  # by its `memory_ratio`
    first_geometry: Geometry  # with which it was loaded
    history: DemandHistory
    resized_at: float  # or loaded
    longest_pages: int  # the full pages that its running requests would take if each reached its `max_tokens`
    is_untried: bool  # it gave up bytes before it had seen enough prompts to tell whether they come back
    _curves: dict[float, Curve] = field(default_factory=dict, init=False)

    @property
    def spare_bytes(self) -> int:
        return max(0, self.sizes.plan.bytes - self.sizes.least.bytes)

    @cached_property
    def changed_at(self) -> float:
        return self.history.changed_at()

    def curve(self, start: float) -> Curve:
        if start not in self._curves:
            self._curves[start] = Curve(self.sizes, self.history, start, self.is_untried)
        return self._curves[start]


@dataclass(frozen=True)
class Resize:
    cache: ElasticCache
    plan: MemoryPlan
    reason: str  # with its figures, for the event


class Urgency(Enum):
    """What a move does about a donor whose running requests lock more than its new size."""

    OPTIONAL = auto()  # it gives up
    QUEUE = auto()  # it waits for them to end
    ROOM = auto()  # it preempts them, since a load, a rebuild or an adapter waits


@dataclass(frozen=True)
class Move:
    """Resizes to carry out in order, of which all but the last shrink."""

    resizes: Sequence[Resize]
    reserved: Mapping[NodeDevice, int]  # the bytes that the ledger reserves meanwhile
    urgency: Urgency = Urgency.OPTIONAL
