"""Records each inference request in the gateway's tallies, and in one log line."""

import asyncio
import logging
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from time import monotonic

from cluster.errors import ApiError
from cluster.http import tolerance
from cluster.http.models import CallTarget, PooledItems, ReplyItems, TimedReplyItems
from cluster.http.timeline import RequestTimeline
from cluster.http.traffic_reports import adapter_figure, key_figure
from cluster.serving.messages import Delta, Ending, Interruption, Usage
from cluster.serving.pooling_messages import PooledPart
from cluster.serving.timing import ReplyTiming, RequestPhase
from cluster.tallies import BUCKET_SECONDS, HISTORY_BUCKETS, Tallies

logger = logging.getLogger("muntin")

OUTCOMES = ("stop", "length", "cancelled", "refused", "failed")
LATENCY_BOUNDS_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, float("inf"))
TOKEN_BOUNDS_SECONDS = (0.002, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)
"""From a small model on a GPU to a full batch on a CPU. They lie close, since this figure varies little."""

PHASE_HISTOGRAMS = {phase: f"request_{phase}_time_seconds" for phase in RequestPhase}
HISTOGRAM_BOUNDS: dict[str, Sequence[float]] = {
    "time_to_first_token_seconds": LATENCY_BOUNDS_SECONDS,
    "request_duration_seconds": LATENCY_BOUNDS_SECONDS,
    **dict.fromkeys(PHASE_HISTOGRAMS.values(), LATENCY_BOUNDS_SECONDS),
    "request_time_per_output_token_seconds": (*TOKEN_BOUNDS_SECONDS, float("inf")),
}


@dataclass
class _OpenRequest:
    id: str
    target: CallTarget
    key: str
    ignored: Sequence[str]
    timeline: RequestTimeline
    generates: bool = True  # otherwise it has no first token and no decode
    latest: Delta | None = None  # None until its reply begins
    counted_until: float = 0.0  # the time of day up to which its tokens are in the history

    @property
    def model(self) -> str:
        return self.target.model


class TrafficMonitor:
    """Counts one gateway's requests. Every reply passes through `observe` or `observe_pooling`.

    A total is named after its metric, as in `generated_tokens`. A colon adds the outcome or a histogram's part, as in
    `requests:stop`, `request_duration_seconds:sum` and `request_duration_seconds:0.25`.
    """

    def __init__(self) -> None:
        self.tallies = Tallies()
        self.in_flight = Counter[str]()
        self.keys_file_ok: bool | None = None  # whether the keys file was accepted when last read; None without one

    def record_resume(self, model: str) -> None:
        self.tallies.totals[model, "resumed_streams"] += 1

    def record_refused_key(self, key: str, reason: str) -> None:
        """Count a call that was refused for its API key. `key` is the key's name, or empty if it is no known key."""
        self.tallies.totals[key, f"refused_keys:{reason}"] += 1

    async def observe(
        self, items: TimedReplyItems, request_id: str, target: CallTarget, ignored: Sequence[str], key: str = ""
    ) -> ReplyItems:
        """Pass on the items that are for the client, and record the request however it ends. `key` is a key's name."""
        timeline = RequestTimeline(arrived_at=monotonic())
        request = _OpenRequest(id=request_id, target=target, key=key, ignored=ignored, timeline=timeline)
        with self._counting(request):
            async with aclosing(items):
                async for item in items:
                    if isinstance(item, Delta):
                        self._record_delta(request, item)
                        yield item
                    elif isinstance(item, ReplyTiming):
                        self._record_timing(request, item)
                    elif isinstance(item, Interruption):
                        timeline.interrupt(monotonic())
                    else:
                        yield item

    async def observe_pooling(
        self, items: PooledItems, request_id: str, target: CallTarget, ignored: Sequence[str], key: str = ""
    ) -> AsyncGenerator[PooledPart, None]:
        """Do the same for an embedder or a reranker. Its inputs are prompt tokens, counted as they are done."""
        timeline = RequestTimeline(arrived_at=monotonic())
        request = _OpenRequest(request_id, target, key=key, ignored=ignored, timeline=timeline, generates=False)
        with self._counting(request):
            async with aclosing(items):
                async for item in items:
                    if isinstance(item, Interruption):
                        timeline.interrupt(monotonic())
                    else:
                        self._record_part(request, item)
                        yield item

    @contextmanager
    def _counting(self, request: _OpenRequest) -> Iterator[None]:
        """Count a request as in flight, and then by its outcome."""
        outcome = "failed"
        self.in_flight[request.model] += 1
        try:
            yield
        except ApiError as error:
            outcome = "refused" if error.status < 500 else "failed"
            raise
        except (asyncio.CancelledError, GeneratorExit):
            outcome = "cancelled"
            raise
        finally:
            latest = request.latest
            if latest and latest.last:  # A finished reply is not cancelled by closing its generator.
                was_cut_short = any(choice.ending is Ending.LENGTH for choice in latest.choices)
                outcome = "length" if was_cut_short else "stop"
            self._record_end(request, outcome)

    def _record_latency(self, model: str, histogram: str, seconds: float) -> None:
        bounds = HISTOGRAM_BOUNDS[histogram]
        self.tallies.totals[model, f"{histogram}:{bounds[bisect_left(bounds, seconds)]}"] += 1
        self.tallies.totals[model, f"{histogram}:sum"] += seconds

    def _record_for_key(self, request: _OpenRequest, metric: str, count: int, outcome: str = "") -> None:
        self.tallies.totals[request.key, key_figure(metric, request.model, outcome)] += count

    def _record_delta(self, request: _OpenRequest, delta: Delta) -> None:
        if delta.timing:
            self._record_timing(request, delta.timing)
        if request.latest is None:
            self._record_first_token(request)
        self._record_tokens(request, before=request.latest.usage if request.latest else Usage(), after=delta.usage)
        request.latest = delta

    def _record_part(self, request: _OpenRequest, part: PooledPart) -> None:
        self._record_timing(request, part.timing)
        request.counted_until = time.time()
        if request.latest is None:
            self.tallies.sums_at(request.counted_until)[request.model, "requests"] += 1
        before = request.latest.usage if request.latest else Usage()
        usage = Usage(prompt_tokens=before.prompt_tokens + part.tokens)
        self._record_tokens(request, before=before, after=usage)
        request.latest = Delta(replica=part.replica, usage=usage, choices=[], last=part.last)

    def _record_timing(self, request: _OpenRequest, timing: ReplyTiming) -> None:
        """Count what a reply's timing has grown by. This keeps a model's speed up to date during a long reply."""
        model = request.model
        before = request.timeline.add(timing, monotonic())
        if timing.preemptions > before.preemptions:
            self.tallies.totals[model, "preemptions"] += timing.preemptions - before.preemptions
        if timing.tokens > before.tokens:
            sums = self.tallies.sums_at(time.time())
            sums[model, "busy_tokens"] += timing.tokens - before.tokens
            sums[model, "busy_ms"] += 1000 * (timing.busy_seconds - before.busy_seconds)
            sums[model, "decode_tokens"] += timing.decode_tokens - before.decode_tokens
            sums[model, "decode_ms"] += 1000 * (timing.decode_seconds - before.decode_seconds)

    def _record_first_token(self, request: _OpenRequest) -> None:
        now = monotonic()
        first_token_at = request.timeline.first_token_at or now  # A prompt's log-probabilities come before any token.
        waited = first_token_at - request.timeline.arrived_at
        self._record_latency(request.model, "time_to_first_token_seconds", waited)
        request.counted_until = time.time() - (now - first_token_at)
        sums = self.tallies.sums_at(request.counted_until)
        sums[request.model, "requests"] += 1
        sums[request.model, "first_token_ms"] += round(1000 * waited)

    def _record_tokens(self, request: _OpenRequest, before: Usage, after: Usage) -> None:
        """Count the tokens by which a reply's running totals have grown."""
        model = request.model
        since = request.counted_until
        prompt_tokens = after.prompt_tokens - before.prompt_tokens
        cached_tokens = after.cached_tokens - before.cached_tokens
        generated_tokens = after.completion_tokens - before.completion_tokens
        if prompt_tokens or cached_tokens:
            for metric, count in (("prompt_tokens", prompt_tokens), ("cached_tokens", cached_tokens)):
                self.tallies.totals[model, metric] += count
                self.tallies.sums_at(since)[model, metric] += count
                self._record_for_key(request, metric, count)
        now = request.counted_until = time.time()
        self._record_output(model, "generated_tokens", generated_tokens, since=since, now=now)
        self._record_for_key(request, "generated_tokens", generated_tokens)
        accepted_drafts = after.accepted_drafts - before.accepted_drafts
        if drafts := accepted_drafts + after.rejected_drafts - before.rejected_drafts:
            self._record_output(model, "draft_tokens", drafts, since=since, now=now)
            self._record_output(model, "accepted_draft_tokens", accepted_drafts, since=since, now=now)

    def _record_output(self, model: str, metric: str, count: int, since: float, now: float) -> None:
        """Count tokens. The history spreads them over their time, since an unstreamed reply reports all at its end."""
        self.tallies.totals[model, metric] += count
        num_buckets = max(int(now // BUCKET_SECONDS) - int(since // BUCKET_SECONDS), 0) + 1
        share, remainder = divmod(count, num_buckets)
        for age in range(min(num_buckets, HISTORY_BUCKETS)):
            self.tallies.sums_at(now - age * BUCKET_SECONDS)[model, metric] += share + (age < remainder)

    def _record_end(self, request: _OpenRequest, outcome: str) -> None:
        """Count the outcome, and write the request's log line. Only a finished reply enters the histograms."""
        model, timeline, latest = request.model, request.timeline, request.latest
        now = monotonic()
        seconds = now - timeline.arrived_at
        by_phase = timeline.seconds(now)
        per_token = timeline.seconds_per_output_token
        self.in_flight[model] -= 1
        self.tallies.totals[model, f"requests:{outcome}"] += 1
        self._record_for_key(request, "requests", 1, outcome)
        if adapter := request.target.adapter:
            self.tallies.totals[model, adapter_figure(adapter, outcome)] += 1
        if not request.generates:
            del by_phase[RequestPhase.DECODE]
        if latest is None and timeline.tokens:  # An unstreamed reply has no usage before its end.
            self.tallies.totals[model, "generated_tokens"] += timeline.tokens
            self._record_for_key(request, "generated_tokens", timeline.tokens)
        if latest and latest.last:
            self._record_latency(model, "request_duration_seconds", seconds)
            for phase, phase_seconds in by_phase.items():
                self._record_latency(model, PHASE_HISTOGRAMS[phase], phase_seconds)
            if per_token is not None:
                self._record_latency(model, "request_time_per_output_token_seconds", per_token)

        details = ""
        if latest:
            usage = vars(latest.usage) if request.generates else {"prompt_tokens": latest.usage.prompt_tokens}
            details = "".join(f" {name}={value}" for name, value in usage.items())
            details += f" replica={latest.replica}"
        details += "".join(f" {phase}={value:.3f}" for phase, value in by_phase.items())
        if per_token is not None:
            details += f" per_token={per_token:.4f}"
        if request.generates:
            details += f" preemptions={timeline.preemptions}"
        if adapter:
            details += f" adapter={adapter!r}"
        if request.key:
            details += f" key={request.key!r}"
        if latest and (ignored_header := tolerance.header([*request.ignored, *latest.omitted]).get(tolerance.HEADER)):
            self.tallies.totals[model, "requests_with_ignored_fields"] += 1
            details += f" ignored={ignored_header.replace(' ', '')}"
        logger.info("request id=%s model=%r outcome=%s seconds=%.3f%s", request.id, model, outcome, seconds, details)
