"""Decides how many replicas a model has beyond `replicas`, as a pure function of its queue and the time."""

from dataclasses import dataclass, replace
from statistics import fmean

from cluster.config import ModelConfig
from cluster.control.elastic.history import DemandHistory

QUEUE_SAMPLES = 3
"""A replica is added once this many samples in a row have found requests queueing on all that there are."""

QUIET_SECONDS = 45.0
QUIET_LOAD = 0.5
"""One goes after this long without a queue, if the rest would then have this share of the load that made them queue."""


@dataclass(frozen=True)
class Scaling:
    """A model's further replicas, and what is remembered of the queue that asked for them."""

    extra: int = 0
    saturated_at: float = 0.0  # the requests that each replica was running while they queued
    changed_at: float = 0.0
    is_queueing: bool = False  # there was a lasting queue, and it has not been quiet since


def rescale(
    scaling: Scaling, config: ModelConfig, history: DemandHistory, placed: int, now: float
) -> tuple[Scaling, str]:
    """Return the next state of a model that has `placed` groups loading or ready, and the reason for any change."""
    wanted = min(config.replicas + scaling.extra, config.most_replicas)
    recent = history.newest(QUEUE_SAMPLES)
    if recent and all(sample.is_queueing and sample.replicas == placed for sample in recent):
        running = fmean(sample.running for sample in recent)
        scaling = replace(scaling, saturated_at=running / placed, is_queueing=True)
        if placed < wanted or wanted == config.most_replicas:
            return scaling, ""
        counts = f"{recent[0].waiting:,} wait and {recent[0].running:,} run"
        reason = f"requests have queued for {now - recent[-1].time:.0f} s; {counts}"
        return replace(scaling, extra=wanted + 1 - config.replicas, changed_at=now), reason
    if not (scaling.extra or scaling.is_queueing) or now < scaling.changed_at + QUIET_SECONDS:
        return scaling, ""
    samples = history.last(QUIET_SECONDS)
    if not history.reaches_back(QUIET_SECONDS) or any(sample.is_queueing for sample in samples):
        return scaling, ""
    load = fmean(sample.running + sample.waiting for sample in samples)
    enough = (count for count in range(config.replicas, wanted) if load <= QUIET_LOAD * scaling.saturated_at * count)
    count = max(config.replicas, min(placed, next(enough, wanted)))
    if count >= wanted:
        return replace(scaling, is_queueing=False), ""
    reason = f"nothing has queued for {QUIET_SECONDS:g} s, with {load:.1f} requests in flight on average"
    return replace(scaling, extra=count - config.replicas, changed_at=now, is_queueing=False), reason
