"""Measures where the time of a reply goes, on the deployment's clock. Only durations leave this process."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from enum import StrEnum
from time import monotonic

from workers.messages import RequestOutput, SchedulerEvent

PROGRESS_SECONDS = 1.0
"""A reply that only goes on decoding has news this often."""


class RequestPhase(StrEnum):
    """The parts of a request's time. As in vLLM, a preemption lengthens the one in which it happens."""

    LOAD = "load"  # until it is sent to a group
    QUEUE = "queue"  # until it first joins the batch
    PREFILL = "prefill"  # until its first token
    DECODE = "decode"  # until its last


PhaseSeconds = dict[RequestPhase, float]


def no_seconds() -> PhaseSeconds:
    return dict.fromkeys(RequestPhase, 0.0)


@dataclass(frozen=True)
class ReplyTiming:
    """Where a reply's time has gone since its deployment began to run it."""

    # These two are of the choice that ends last, which is the one that the client waits for.
    phase: RequestPhase = RequestPhase.LOAD
    seconds: PhaseSeconds = field(default_factory=no_seconds)
    first_token_seconds_ago: float | None = None
    # The rest are sums over all choices.
    preemptions: int = 0
    tokens: int = 0
    busy_seconds: float = 0.0  # its share of the time for which the model was at work
    decode_tokens: int = 0  # those that followed a first token
    decode_seconds: float = 0.0


class BusyClock:
    """Divides the time for which a model is at work equally among the choices that it works on.

    The shares add up to that time, whichever gateways they go to. So tokens divided by shares are its throughput.
    """

    def __init__(self) -> None:
        self._choices = 0
        self._reading = 0.0
        self._read_at = 0.0

    def read(self, now: float) -> float:
        """Return a number that grows as one choice's share does. This clock does not go back to an earlier `now`."""
        if now > self._read_at:
            self._reading += (now - self._read_at) / self._choices if self._choices else 0.0
            self._read_at = now
        return self._reading

    def join(self, now: float) -> float:
        """Count one more choice from `now` on, and return the reading."""
        reading = self.read(now)
        self._choices += 1
        return reading

    def leave(self) -> None:
        self._choices -= 1


class ReplyTimer:
    """Holds a stopwatch for each choice of a reply. `on_news` is called when `has_news` becomes true."""

    def __init__(self, on_news: Callable[[], None] = lambda: None) -> None:
        self.has_news = False
        self.first_token_at: float | None = None
        self._on_news = on_news
        self._stopwatches: list[ChoiceStopwatch] = []
        self._progress_due_at = 0.0

    def start_choice(self, busy_clock: BusyClock) -> "ChoiceStopwatch":
        self._stopwatches.append(ChoiceStopwatch(self, busy_clock))
        return self._stopwatches[-1]

    def note_change(self) -> None:
        if not self.has_news:
            self.has_news = True
            self._on_news()

    def note_tokens(self, now: float) -> None:
        if self.first_token_at is None:
            self.first_token_at = now
        if now >= self._progress_due_at:
            self.note_change()

    def take(self) -> ReplyTiming:
        """Return the timing up to now. While several choices run, the one that was sent last stands for the reply."""
        now = monotonic()
        self.has_news = False
        self._progress_due_at = now + PROGRESS_SECONDS
        choices = self._stopwatches
        if not choices:
            return ReplyTiming()
        running = [choice for choice in choices if choice.is_running]
        last = running[-1] if running else max(choices, key=lambda choice: choice.lapped_at)
        return ReplyTiming(
            phase=last.phase,
            seconds=last.seconds | {last.phase: last.seconds[last.phase] + now - last.lapped_at},
            first_token_seconds_ago=None if self.first_token_at is None else now - self.first_token_at,
            preemptions=sum(choice.preemptions for choice in choices),
            tokens=sum(choice.tokens for choice in choices),
            busy_seconds=sum(choice.busy_seconds for choice in choices),
            decode_tokens=sum(choice.decode_tokens for choice in choices),
            decode_seconds=sum(choice.seconds[RequestPhase.DECODE] for choice in choices),
        )

    def of_parts(self, tokens: int) -> ReplyTiming:
        """Return the timing of a pooling request, whose parts are its choices, once the first is done.

        It has waited for as long as that part did, and all the rest is its prefill. `tokens` are those of its inputs.
        """
        first = self._stopwatches[0]
        seconds = dict(first.seconds)
        seconds[RequestPhase.PREFILL] += monotonic() - first.lapped_at
        busy_seconds = sum(part.busy_seconds for part in self._stopwatches)
        return ReplyTiming(phase=RequestPhase.PREFILL, seconds=seconds, tokens=tokens, busy_seconds=busy_seconds)


class ChoiceStopwatch:
    """Times one choice. If it moves to another group, it goes through the phases again, and their times add up."""

    def __init__(self, timer: ReplyTimer, busy_clock: BusyClock) -> None:
        self.is_running = True
        self.phase = RequestPhase.LOAD
        self.seconds = no_seconds()  # up to `lapped_at`
        self.lapped_at = monotonic()
        self.preemptions = self.tokens = self.decode_tokens = 0
        self.busy_seconds = 0.0
        self._timer = timer
        self._busy_clock = busy_clock
        self._busy_reading: float | None = None  # None unless a group has scheduled it

    async def follow(self, outputs: AsyncGenerator[RequestOutput, None]) -> AsyncGenerator[RequestOutput, None]:
        """Time one group's outputs, and yield those that are not empty. The choice then ends, or will `start_over`."""
        self._lap(monotonic())
        self._enter(RequestPhase.QUEUE)
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    self._add(output)
                    if not output.is_empty:
                        yield output
        finally:
            self.is_running = False
            if self._busy_reading is not None:
                self._busy_reading = None
                self._busy_clock.leave()

    def start_over(self) -> None:
        """Note that the choice needs another group. A decode has ended with its last token, however long ago."""
        if self.phase is not RequestPhase.DECODE:
            self._lap(monotonic())
        self.is_running = True
        self._enter(RequestPhase.LOAD)

    def _add(self, output: RequestOutput) -> None:
        now = monotonic()
        for event, seconds_ago in output.events:
            if event is SchedulerEvent.SCHEDULED:
                self._lap(max(now - seconds_ago, self.lapped_at))
                self._enter(RequestPhase.PREFILL)
                self._busy_reading = self._busy_clock.join(self.lapped_at)
            else:
                self.preemptions += 1
                self._timer.note_change()
        if output.tokens:
            self._add_tokens(len(output.tokens), now)
        elif output.pooled is not None:
            self._add_busy_time(now)

    def _add_tokens(self, count: int, now: float) -> None:
        self._lap(now)
        self.tokens += count
        if self.phase is RequestPhase.DECODE:
            self.decode_tokens += count
        else:
            self._enter(RequestPhase.DECODE)
        self._add_busy_time(now)
        self._timer.note_tokens(now)

    def _add_busy_time(self, now: float) -> None:
        if self._busy_reading is not None:
            reading = self._busy_clock.read(now)
            self.busy_seconds += reading - self._busy_reading
            self._busy_reading = reading

    def _lap(self, moment: float) -> None:
        self.seconds[self.phase] += moment - self.lapped_at
        self.lapped_at = moment

    def _enter(self, phase: RequestPhase) -> None:
        self.phase = phase
        self._timer.note_change()
