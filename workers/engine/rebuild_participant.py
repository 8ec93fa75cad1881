"""One replica's part in a live rebuild. `docs/rebuild.md` describes the whole transaction.

Orders may be lost, late or repeated: each is safe to obey twice, and one for an older or finished attempt is ignored.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from kvcache.geometry import Geometry
from kvcache.pools import Moves
from workers.engine.scheduler import Scheduler
from workers.rebuild import RebuildAnswer, RebuildOrder, RebuildPhase, RebuildStep


@dataclass(frozen=True)
class ResizePlan:
    """What every rank does to its KV storage and its expert slots: move these pages, and then take this size."""

    geometry: Geometry
    moves: tuple[Moves, ...]  # by pool


class AllocationFailed(Exception):
    """A rank could not get memory. Every rank has made its moves, and can be resized again."""


class RebuildParticipant:
    """Takes one engine through a rebuild: prepare, apply, and then commit or roll back."""

    def __init__(self, scheduler: Scheduler, resize_ranks: Callable[[ResizePlan], None], revision: int) -> None:
        self.revision = revision
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._resize_ranks = resize_ranks
        self._former = self._cache.geometry
        self._answer = RebuildAnswer(attempt=0, phase=RebuildPhase.ROLLED_BACK)

    def obey(self, order: RebuildOrder) -> RebuildAnswer:
        """Carry out an order between two steps, and say which phase this replica is now in.

        An exception from here means that the group cannot go on.
        """
        if order.attempt > self._answer.attempt:
            self._begin(order)
        if order.attempt == self._answer.attempt and self._answer.phase < RebuildPhase.COMMITTED:
            if order.step is RebuildStep.ROLL_BACK:
                self._resize(self._former)
                self._finish(RebuildPhase.ROLLED_BACK)
            elif self._answer.phase is RebuildPhase.DEFERRED:
                self._prepare(order.preempt)
            elif self._answer.phase is RebuildPhase.PREPARED and order.step is RebuildStep.APPLY:
                self._apply(order.target)
            elif self._answer.phase is RebuildPhase.APPLIED and order.step is RebuildStep.COMMIT:
                self.revision += order.raises_revision
                self._finish(RebuildPhase.COMMITTED)
        return self._answer

    def _begin(self, order: RebuildOrder) -> None:
        assert self._answer.phase >= RebuildPhase.COMMITTED, "an attempt began before this replica confirmed the last"
        self._former = self._cache.geometry
        self._answer = RebuildAnswer(attempt=order.attempt, phase=RebuildPhase.DEFERRED)
        # Running requests are held within both geometries until the end, so they fit whichever way the attempt goes.
        self._cache.limits = self._former.narrowed_to(order.target)

    def _prepare(self, preempt: bool) -> None:
        """Become prepared if the locked pages fit the target. Otherwise preempt requests, or defer until they end."""
        while preempt and self._cache.excess():
            self._cache.finish_transfers()  # The pages of transfers are no reason to preempt.
            if self._cache.excess():
                self._scheduler.preempt_newest()
        excess = self._cache.excess()
        self._answer = replace(
            self._answer, phase=RebuildPhase.DEFERRED if excess else RebuildPhase.PREPARED, detail=excess or ""
        )

    def _apply(self, target: Geometry) -> None:
        try:
            self._resize(target)
            self._answer = replace(self._answer, phase=RebuildPhase.APPLIED)
        except AllocationFailed as error:
            self._resize(self._former)  # This cannot wait: the next step must not get a page that has no memory.
            self._answer = replace(self._answer, phase=RebuildPhase.FAILED, detail=str(error))

    def _resize(self, geometry: Geometry) -> None:
        if geometry != self._cache.geometry:
            relocation = self._cache.resize(geometry, self._scheduler.running.values())
            self._resize_ranks(ResizePlan(geometry, relocation.moves))
            self._answer = replace(
                self._answer, moved_pages=sum(map(len, relocation.moves)), moved_locked_pages=relocation.locked_pages
            )

    def _finish(self, phase: RebuildPhase) -> None:
        self._cache.limits = self._cache.geometry
        self._answer = replace(self._answer, phase=phase)
