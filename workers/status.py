"""The status that a running rank reports to its node agent."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from kvcache.cache import PoolUsage
from kvcache.geometry import Geometry


class CacheOutcome(StrEnum):
    """What the weight cache did for a load. A group's outcome is the last of these that any of its ranks had."""

    OFF = "off"  # it is turned off, or has nothing to offer this model on this device
    HIT = "hit"
    MISS = "miss"  # the weights were packed, and are now kept
    UNAVAILABLE = "unavailable"  # they were packed, and could not be kept


class ByteCount(NamedTuple):
    """How far a download or a load has come."""

    done: int
    total: int


class LoadMeter:
    """Counts the weights that a rank has loaded, for another thread to read."""

    def __init__(self) -> None:
        self.count = ByteCount(done=0, total=0)

    def begin(self, total: int) -> None:
        self.count = ByteCount(done=0, total=total)

    def reach(self, share: float) -> None:
        """Note that this share is done. A further pass over the same weights does not set the count back."""
        done, total = self.count
        self.count = ByteCount(done=max(done, round(min(share, 1.0) * total)), total=total)


@dataclass(frozen=True)
class PoolDemand:
    """What requests have asked of one pool since the engine started."""

    hit_tokens: int
    evicted_pages: int
    preemptions: int
    new_pages: int  # that requests have left in it
    reusable_tokens: Mapping[int, int]  # prompt tokens that had been computed before, by the pages that keep them


@dataclass(frozen=True)
class CacheDemand:
    """How much KV cache an engine could use: totals since it started, and what its present requests need."""

    requests: int  # that have left pages in the cache
    prompt_tokens: int
    running_pages: int  # the full pages that the running requests hold, or will soon take
    queued_pages: int  # the same for the waiting requests that would run if the full pool were larger
    longest_pages: int  # what the running requests would hold if each reached its `max_tokens`
    pools: tuple[PoolDemand, ...]


@dataclass(frozen=True)
class SlotTraffic:
    """What rank 0's expert slots or hot buffers have served since the engine started.

    Steps that stream whole layers, as prefill does, count only in `fetched_bytes`.
    """

    hits: int = 0
    misses: int = 0
    fetched_bytes: int = 0


@dataclass(frozen=True)
class EngineStatus:
    """A snapshot of an engine, taken between two steps."""

    geometry: Geometry
    revision: int
    running: int
    waiting: int
    usage: tuple[PoolUsage, ...]  # by pool
    adapters: tuple[str, ...] = ()  # the keys of those that it holds, including removed ones that still have requests
    demand: CacheDemand | None = None  # None without a KV cache
    expert_traffic: SlotTraffic | None = None
    hisparse_traffic: SlotTraffic | None = None


@dataclass(frozen=True)
class RankStatus:
    progress: int  # rises while the rank is at work
    error: str | None = None
    loaded: ByteCount | None = None  # of its shard; rank 0 leaves it out once it serves
    # The rest comes from rank 0 alone.
    weight_cache: CacheOutcome = CacheOutcome.OFF
    engine: EngineStatus | None = None
    busy: bool = False  # the engine has work
    in_flight: int = 0  # also counts requests whose last output has not left yet
    last_request_ended: float = 0.0
