"""The controller's side of a live rebuild, as a pure state machine: what the replicas said, and what to do next."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cluster.config import ModelConfig
from cluster.memory_plan import MemoryPlan
from cluster.rebuild_request import RebuildStatus
from cluster.state import GroupState
from workers.rebuild import RebuildAnswer, RebuildOrder, RebuildPhase, RebuildStep

LEAST_WORK_SECONDS = 3.0
"""A shorter timeout ends only a wait for running requests: it is the way to ask for a rebuild that need not wait."""


@dataclass(frozen=True)
class Sized:
    """A model's size, and the keys that gave it: the next rebuild keeps the rule of any key that it leaves out."""

    keys: ModelConfig
    memory_plan: MemoryPlan
    live_ratio: bool = False  # the ratio was given to a rebuild, so it is not raised to the minimum


@dataclass(frozen=True)
class Verdict:
    status: RebuildStatus
    error: str | None


@dataclass
class Transaction:
    """Its verdict is stored before any order that follows from it is sent."""

    attempt: int
    token: str  # of the call that began it
    former: MemoryPlan
    target: Sized
    groups: tuple[str, ...]  # in the order in which they apply
    preempt: bool
    started_at: float
    timeout: float
    verdict: Verdict | None = None
    told_at: float | None = None  # when this controller first sent the verdict
    ended_at: float | None = None
    answers: dict[str, RebuildAnswer] = field(default_factory=dict)

    @property
    def is_open(self) -> bool:
        return self.ended_at is None

    def waits_for(self, group: str) -> str | None:
        answer = self.answers.get(group)
        return answer.detail if answer and answer.phase is RebuildPhase.DEFERRED and not self.verdict else None

    def hear(self, group: str, answer: RebuildAnswer) -> None:
        if answer.attempt == self.attempt and answer.phase >= self._phase(group):
            self.answers[group] = answer

    def abort(self, why: str, status: RebuildStatus = RebuildStatus.ROLLED_BACK) -> None:
        """Too late once there is a verdict."""
        self.verdict = self.verdict or Verdict(status, why)

    def resume(self) -> None:
        """After the controller's restart: forward if it was committed, and otherwise back."""
        self.abort("the controller restarted")
        self.told_at = None

    def advance(self, states: Mapping[str, GroupState], now: float, patience: float) -> dict[str, RebuildOrder | None]:
        """The orders to send now, given the groups that exist.

        None stands for a group that has had `patience` seconds to confirm the verdict, and must be replaced.
        """
        if not self.verdict:
            self._decide(states, now)
        if not self.verdict:
            unprepared = [group for group in self.groups if self._phase(group) < RebuildPhase.PREPARED]
            if unprepared:
                return {
                    group: self._order(RebuildStep.PREPARE) for group in unprepared if states[group] is GroupState.READY
                }
            return {
                next(group for group in self.groups if self._phase(group) < RebuildPhase.APPLIED): self._order(
                    RebuildStep.APPLY
                )
            }
        # A group that is still loading has been told nothing.
        told = (group for group in self.groups if states.get(group) not in (None, GroupState.LOADING))
        unconfirmed = [group for group in told if self._phase(group) < RebuildPhase.COMMITTED]
        if not unconfirmed:
            self.ended_at = now
        self.told_at = now if self.told_at is None else self.told_at
        order = self._order(RebuildStep.COMMIT if self.verdict.status is RebuildStatus.OK else RebuildStep.ROLL_BACK)
        return dict.fromkeys(unconfirmed, None if now > self.told_at + patience else order)

    def _decide(self, states: Mapping[str, GroupState], now: float) -> None:
        for group in self.groups:
            if self._phase(group) is RebuildPhase.FAILED:
                self.abort(f"replica {group} failed: {self.answers[group].detail}")
            elif group not in states:
                self.abort(f"replica {group} was lost")
            elif states[group] is GroupState.DRAINING:
                self.abort(f"replica {group} is being evicted or unloaded")
        if all(self._phase(group) is RebuildPhase.APPLIED for group in self.groups):
            self.verdict = self.verdict or Verdict(RebuildStatus.OK, None)
            return
        waits = "".join(f"; on {group}, {wait}" for group in self.groups if (wait := self.waits_for(group)))
        if now > self.started_at + (self.timeout if waits else max(self.timeout, LEAST_WORK_SECONDS)):
            self.abort(f"it was not done within its timeout of {self.timeout:g} s{waits}", RebuildStatus.TIMEOUT)

    def _phase(self, group: str) -> RebuildPhase:
        return self.answers[group].phase if group in self.answers else RebuildPhase.DEFERRED

    def _order(self, step: RebuildStep) -> RebuildOrder:
        return RebuildOrder(self.attempt, step, self.target.memory_plan.geometry, self.preempt)
