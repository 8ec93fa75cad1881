"""Follows where one request's time goes, on the gateway's clock, from the durations that its deployments report."""

from cluster.serving.timing import PhaseSeconds, ReplyTiming, RequestPhase, no_seconds


class RequestTimeline:
    """Joins the timings of the deployments that a request has had. The time before each began to run it is load."""

    def __init__(self, arrived_at: float) -> None:
        self.arrived_at = arrived_at
        self.first_token_at: float | None = None
        self.tokens = 0
        self.preemptions = 0
        self._decode_tokens = 0
        self._decode_seconds = 0.0
        self._earlier = no_seconds()  # what came before the present deployment's timing
        self._latest: ReplyTiming | None = None
        self._known_until = arrived_at

    @property
    def seconds_per_output_token(self) -> float | None:
        """The mean time between two tokens of a choice, or None if none has had two."""
        return self._decode_seconds / self._decode_tokens if self._decode_tokens else None

    def add(self, timing: ReplyTiming, now: float) -> ReplyTiming:
        """Take in a deployment's timing, and return the one that it replaces."""
        # What no timing covers came before this deployment's, or is its delay on the way. The least such delay counts.
        uncovered = now - self.arrived_at - sum(self._earlier.values()) - sum(timing.seconds.values())
        if self._latest is None or uncovered < 0:
            self._earlier[RequestPhase.LOAD] = max(0.0, self._earlier[RequestPhase.LOAD] + uncovered)
        if self.first_token_at is None and timing.first_token_seconds_ago is not None:
            self.first_token_at = max(self.arrived_at, now - timing.first_token_seconds_ago)
        before = self._latest or ReplyTiming()
        self.tokens += timing.tokens - before.tokens
        self.preemptions += timing.preemptions - before.preemptions
        self._decode_tokens += timing.decode_tokens - before.decode_tokens
        self._decode_seconds += timing.decode_seconds - before.decode_seconds
        self._latest = timing
        self._known_until = now
        return before

    def interrupt(self, now: float) -> None:
        """Note that the deployment is lost. A decode is reported every second, so a silence after that was none."""
        if self._latest and self._latest.phase is RequestPhase.DECODE:
            now = self._known_until
        self._earlier = self.seconds(now)
        self._latest = None
        self._known_until = now

    def seconds(self, now: float) -> PhaseSeconds:
        """Return the time of each phase. The request has stayed in the phase that was last reported."""
        latest = self._latest or ReplyTiming()
        seconds = {phase: self._earlier[phase] + latest.seconds[phase] for phase in RequestPhase}
        seconds[latest.phase] += now - self._known_until
        return seconds
