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
    attempt: int
    step: RebuildStep
    target: Geometry
    preempt: bool = False


class RebuildPhase(IntEnum):
    """Within an attempt, a replica's phase only ever rises."""

    DEFERRED = 0
    PREPARED = 1
    APPLIED = 2
    FAILED = 3
    COMMITTED = 4
    ROLLED_BACK = 5


@dataclass(frozen=True)
class RebuildAnswer:
    attempt: int
    phase: RebuildPhase
    detail: str = ""  # what it waits for, or why it failed
    moved_pages: int = 0
    moved_locked_pages: int = 0
