"""The status that a running rank reports to its node agent."""

from dataclasses import dataclass

from kvcache.cache import PoolUsage
from kvcache.geometry import Geometry


@dataclass(frozen=True)
class EngineStatus:
    """A snapshot of an engine, taken between two steps."""

    geometry: Geometry
    revision: int
    running: int
    waiting: int
    usage: tuple[PoolUsage, ...]  # by pool


@dataclass(frozen=True)
class RankStatus:
    progress: int  # rises while the rank is at work
    error: str | None = None
    # The rest comes from rank 0 alone.
    engine: EngineStatus | None = None
    busy: bool = False  # the engine has work
    in_flight: int = 0  # also counts requests whose last output has not left yet
    last_request_ended: float = 0.0
