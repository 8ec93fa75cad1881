"""The controller's side of a live rebuild, as a pure state machine: what the replicas said, and what to do next.

It is a two-phase commit. All replicas prepare, then they apply one at a time, and then all commit or all roll back.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cluster.config import ModelConfig
from cluster.memory_plan import MemoryPlan
from cluster.rebuild_request import RebuildStatus
from cluster.state import GroupState
from workers.rebuild import RebuildAnswer, RebuildOrder, RebuildPhase, RebuildStep

MIN_WORK_SECONDS = 3.0
"""The least time that the work itself gets. A shorter timeout ends only the wait for running requests."""


SIZE_KEYS = ("num_tokens", "swa_num_tokens", "swa_full_tokens_ratio", "max_prefill_length")
"""The configuration keys that every stored size has."""

LATER_SIZE_KEYS = ("num_state_slots", "moe_cache_size")
"""These are stored only if set, so that a release without them can still read the sizes of other models."""


@dataclass(frozen=True)
class PortableSize:
    """A rebuilt size in an operator's terms, from which any version of the code can make its own memory plan.

    It is part of the controller's record, so a field may be added, with a default, but not changed.
    """

    keys: dict[str, int | float | None]  # the `SIZE_KEYS`, and those of the `LATER_SIZE_KEYS` that are set
    live_ratio: bool
    num_tokens: int
    swa_num_tokens: int
    swa_capacity_source: str
    max_running_requests: int
    requested_prefill_tokens: int
    effective_prefill_tokens: int
    prefill_may_grow: bool
    num_state_slots: int = 0
    expert_slots: int = 0  # if some experts have none

    @property
    def all_keys(self) -> dict[str, int | float | None]:
        """Every key that a rebuild can set, with None for those that are not set."""
        return dict.fromkeys(LATER_SIZE_KEYS) | self.keys

    def describe(self) -> str:
        """Name the sizes of the pools, for the event log."""
        experts = f", with {self.expert_slots:,} expert slots" if self.expert_slots else ""
        if self.num_state_slots:
            return f"{self.num_tokens:,} full tokens and {self.num_state_slots:,} state slots{experts}"
        return f"{self.num_tokens:,} full and {self.swa_num_tokens:,} window tokens{experts}"


@dataclass(frozen=True)
class ModelSize:
    """A model's memory plan with the keys that gave it. The next rebuild keeps any key that it does not set."""

    keys: ModelConfig
    memory_plan: MemoryPlan
    live_ratio: bool = False  # the ratio was given to a rebuild, so it is not raised to the minimum
    is_automatic: bool = False  # no operator's key is in it, so it lasts no longer than the model's replicas

    @property
    def portable(self) -> PortableSize:
        geometry = self.memory_plan.geometry
        keys = {key: getattr(self.keys, key) for key in SIZE_KEYS}
        keys |= {key: value for key in LATER_SIZE_KEYS if (value := getattr(self.keys, key))}
        return PortableSize(
            keys=keys,
            live_ratio=self.live_ratio,
            num_tokens=geometry.full_pages * geometry.page_size,
            swa_num_tokens=geometry.window_pages * geometry.page_size,
            swa_capacity_source=geometry.source,
            max_running_requests=geometry.max_running_requests,
            requested_prefill_tokens=geometry.requested_prefill,
            effective_prefill_tokens=geometry.effective_prefill,
            prefill_may_grow=geometry.prefill_may_grow,
            num_state_slots=geometry.state_slots,
            expert_slots=geometry.expert_slots if geometry.offloads_experts else 0,
        )


@dataclass(frozen=True)
class Verdict:
    status: RebuildStatus
    error: str | None


@dataclass
class RebuildTransaction:
    """One attempt at a rebuild. Its verdict must be stored before any order that follows from it is sent."""

    attempt: int
    token: str  # of the call that began it
    former: MemoryPlan
    target: ModelSize
    groups: tuple[str, ...]  # in the order in which they apply
    preempt: bool
    started_at: float
    timeout: float
    work_seconds: float = MIN_WORK_SECONDS
    is_elastic: bool = False  # the policy began it, so it sets no key and raises no revision
    purpose: str = ""  # ends its event's message
    verdict: Verdict | None = None
    is_adopted: bool = False  # the target has become the model's size
    verdict_sent_at: float | None = None  # when this controller first sent the verdict
    ended_at: float | None = None
    answers: dict[str, RebuildAnswer] = field(default_factory=dict)

    @property
    def is_open(self) -> bool:
        return self.ended_at is None

    def waits_for(self, group: str) -> str | None:
        """Say what keeps that group from being prepared, if anything does."""
        answer = self.answers.get(group)
        return answer.detail if answer and answer.phase is RebuildPhase.DEFERRED and not self.verdict else None

    def record_answer(self, group: str, answer: RebuildAnswer) -> None:
        """Take in a replica's answer. One that is late or belongs to another attempt is ignored."""
        if answer.attempt == self.attempt and answer.phase >= self._phase(group):
            self.answers[group] = answer

    def abort(self, why: str, status: RebuildStatus = RebuildStatus.ROLLED_BACK) -> None:
        """Decide to roll back, unless there is a verdict already."""
        self.verdict = self.verdict or Verdict(status, why)

    def resume(self) -> None:
        """Go on after the controller's restart: forward if the rebuild was committed, and otherwise back."""
        self.abort("the controller restarted")
        self.verdict_sent_at = None

    def advance(
        self, states: Mapping[str, GroupState], now: float, confirm_timeout: float
    ) -> dict[str, RebuildOrder | None]:
        """Return the order to send to each group now, given the states of the groups that exist.

        None stands for a group that has had `confirm_timeout` seconds to confirm the verdict, and must be replaced.
        """
        if not self.verdict:
            self._decide(states, now)
        if self.verdict:
            return self._announce(self.verdict, states, now, confirm_timeout)
        if unprepared := self._groups_not_yet(RebuildPhase.PREPARED):
            ready = [group for group in unprepared if states[group] is GroupState.READY]
            return dict.fromkeys(ready, self._order(RebuildStep.PREPARE))
        next_group = self._groups_not_yet(RebuildPhase.APPLIED)[0]
        return {next_group: self._order(RebuildStep.APPLY)}

    def _announce(
        self, verdict: Verdict, states: Mapping[str, GroupState], now: float, confirm_timeout: float
    ) -> dict[str, RebuildOrder | None]:
        """Order the commit or the rollback from those who have not confirmed it, and end once all have."""
        # A group that is still loading has been told nothing, so it has nothing to confirm.
        unconfirmed = [
            group
            for group in self._groups_not_yet(RebuildPhase.COMMITTED)
            if states.get(group) not in (None, GroupState.LOADING)
        ]
        if not unconfirmed:
            self.ended_at = now
        if self.verdict_sent_at is None:
            self.verdict_sent_at = now
        if now > self.verdict_sent_at + confirm_timeout:
            return dict.fromkeys(unconfirmed, None)
        step = RebuildStep.COMMIT if verdict.status is RebuildStatus.OK else RebuildStep.ROLL_BACK
        return dict.fromkeys(unconfirmed, self._order(step))

    def _groups_not_yet(self, phase: RebuildPhase) -> list[str]:
        """List the groups that have not reached `phase`."""
        return [group for group in self.groups if self._phase(group) < phase]

    def _decide(self, states: Mapping[str, GroupState], now: float) -> None:
        """Reach a verdict if a replica has failed or gone, if all have applied, or if time has run out."""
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
        allowed = self.timeout if waits else max(self.timeout, self.work_seconds)
        if now > self.started_at + allowed:
            self.abort(f"it was not done within its timeout of {self.timeout:g} s{waits}", RebuildStatus.TIMEOUT)

    def _phase(self, group: str) -> RebuildPhase:
        return self.answers[group].phase if group in self.answers else RebuildPhase.DEFERRED

    def _order(self, step: RebuildStep) -> RebuildOrder:
        return RebuildOrder(
            attempt=self.attempt,
            step=step,
            target=self.target.memory_plan.geometry,
            preempt=self.preempt,
            raises_revision=not self.is_elastic,
        )
