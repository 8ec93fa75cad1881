"""The messages of a live rebuild: the controller's orders, and a replica's answers."""

from dataclasses import dataclass
from enum import Enum, IntEnum

from kvcache.geometry import Geometry


class RebuildStep(Enum):
    PREPARE = "prepare"
    APPLY = "apply"
    COMMIT = "commit"
    ROLL_BACK = "roll_back"


@dataclass(frozen=True)
class RebuildOrder:
    """What the controller tells one replica to do next."""

    attempt: int
    step: RebuildStep
    target: Geometry
    preempt: bool = False
    raises_revision: bool = True  # An elastic resize does not.


class RebuildPhase(IntEnum):
    """How far a replica has come. Within an attempt, its phase only ever rises."""

    DEFERRED = 0  # running requests lock more pages than the target has
    PREPARED = 1  # they fit, and are kept from outgrowing the target
    APPLIED = 2  # the cache has the new size, and can still go back
    FAILED = 3  # memory could not be had, and the cache has its former size
    COMMITTED = 4
    ROLLED_BACK = 5


@dataclass(frozen=True)
class RebuildAnswer:
    """Where one replica stands after an order."""

    attempt: int
    phase: RebuildPhase
    detail: str = ""  # what it waits for, or why it failed
    moved_pages: int = 0
    moved_locked_pages: int = 0
