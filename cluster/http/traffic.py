"""Records each generation request as Prometheus series, in a short history for the dashboard, and in one log line."""

import asyncio
import logging
import time
from collections import Counter as Tally
from collections.abc import Sequence
from contextlib import aclosing

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from cluster.errors import ApiError
from cluster.http import tolerance
from cluster.http.models import ReplyItems
from cluster.serving.messages import Delta, Ending, Usage

logger = logging.getLogger("muntin")

BUCKET_SECONDS = 5
HISTORY_BUCKETS = 60
OUTCOMES = ("stop", "length", "cancelled", "refused", "failed")
_LATENCY_BOUNDS_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class TrafficHistory:
    """One model's last five minutes, as sums over buckets of `BUCKET_SECONDS`."""

    def __init__(self) -> None:
        self._buckets: dict[int, Tally[str]] = {}

    def bucket_at(self, moment: float) -> Tally[str]:
        """Return the sums of the bucket that holds `moment`. Opening a new bucket drops those that are too old."""
        index = int(moment // BUCKET_SECONDS)
        if index not in self._buckets:
            self._buckets = {other: sums for other, sums in self._buckets.items() if other > index - HISTORY_BUCKETS}
        return self._buckets.setdefault(index, Tally())

    def add_tokens(self, count: int, since: float, now: float) -> None:
        """Spread generated tokens evenly over the time they took. An unstreamed reply reports them all at its end."""
        num_buckets = int(now // BUCKET_SECONDS) - int(since // BUCKET_SECONDS) + 1
        for age in range(min(num_buckets, HISTORY_BUCKETS)):
            share, remainder = divmod(count, num_buckets)
            if age < remainder:
                share += 1
            self.bucket_at(now - age * BUCKET_SECONDS)["generated_tokens"] += share

    def report(self, now: float) -> list[dict[str, int]]:
        """Return the sums of every bucket, oldest first. The last is still being filled."""
        last = int(now // BUCKET_SECONDS)
        return [dict(self._buckets.get(index, {})) for index in range(last - HISTORY_BUCKETS + 1, last + 1)]


class TrafficMonitor:
    """Owns the gateway's request metrics and each model's history. Every reply passes through `observe`."""

    def __init__(self, models: Sequence[str]) -> None:
        self.histories = {model: TrafficHistory() for model in models}
        self.registry = CollectorRegistry()

        def counter(name: str, help_text: str) -> Counter:
            return Counter(name, help_text, ["model"], registry=self.registry)

        def histogram(name: str, help_text: str) -> Histogram:
            return Histogram(name, help_text, ["model"], registry=self.registry, buckets=_LATENCY_BOUNDS_SECONDS)

        self._requests = Counter(
            "muntin_requests", "Requests that have ended.", ["model", "outcome"], registry=self.registry
        )
        self._in_flight = Gauge(
            "muntin_requests_in_flight", "Requests begun and not ended.", ["model"], registry=self.registry
        )
        self._prompt_tokens = counter("muntin_prompt_tokens", "Prompt tokens of requests that began a reply.")
        self._cached_tokens = counter("muntin_cached_tokens", "Of those, the ones served from cache.")
        self._generated_tokens = counter("muntin_generated_tokens", "Tokens of replies.")
        self._with_ignored_fields = counter(
            "muntin_requests_with_ignored_fields", f"Requests whose reply had the header {tolerance.HEADER}."
        )
        self._time_to_first_token = histogram(
            "muntin_time_to_first_token_seconds", "From arrival to the first token, any load included."
        )
        self._duration = histogram("muntin_request_duration_seconds", "From arrival to the end of a finished reply.")
        for model in models:
            self._start_series_at_zero(model)

    async def observe(self, items: ReplyItems, request_id: str, model: str, ignored: Sequence[str]) -> ReplyItems:
        """Pass a reply's items through unchanged, and record the request however it ends."""
        arrived_at = time.time()
        outcome = "failed"
        latest: Delta | None = None
        self._in_flight.labels(model).inc()
        try:
            async with aclosing(items):
                async for item in items:
                    if isinstance(item, Delta):
                        if latest is None:
                            self._record_first_token(model, first_token_at=item.first_token_at, arrived_at=arrived_at)
                            counted_until = item.first_token_at
                        before = latest.usage if latest else Usage()
                        self._record_tokens(model, before=before, after=item.usage, since=counted_until)
                        latest = item
                        counted_until = time.time()
                    yield item
        except ApiError as error:
            outcome = "refused" if error.status < 500 else "failed"
            raise
        except (asyncio.CancelledError, GeneratorExit):
            outcome = "cancelled"
            raise
        finally:
            if latest and latest.last:  # A finished reply is not cancelled by closing its generator.
                was_cut_short = any(choice.ending is Ending.LENGTH for choice in latest.choices)
                outcome = "length" if was_cut_short else "stop"
            self._record_end(
                request_id=request_id,
                model=model,
                outcome=outcome,
                latest=latest,
                seconds=time.time() - arrived_at,
                ignored=ignored,
            )

    def _start_series_at_zero(self, model: str) -> None:
        """Create a model's series before its first request. Prometheus would miss the first increase otherwise."""
        for metric in (
            self._in_flight,
            self._prompt_tokens,
            self._cached_tokens,
            self._generated_tokens,
            self._with_ignored_fields,
            self._time_to_first_token,
            self._duration,
        ):
            metric.labels(model)
        for outcome in OUTCOMES:
            self._requests.labels(model, outcome)

    def _record_first_token(self, model: str, first_token_at: float, arrived_at: float) -> None:
        waited = max(0.0, first_token_at - arrived_at)
        self._time_to_first_token.labels(model).observe(waited)
        self.histories[model].bucket_at(first_token_at).update(requests=1, first_token_ms=round(1000 * waited))

    def _record_tokens(self, model: str, before: Usage, after: Usage, since: float) -> None:
        """Count the tokens by which a reply's running totals have grown."""
        history = self.histories[model]
        prompt_tokens = after.prompt_tokens - before.prompt_tokens
        cached_tokens = after.cached_tokens - before.cached_tokens
        generated_tokens = after.completion_tokens - before.completion_tokens
        if prompt_tokens or cached_tokens:
            self._prompt_tokens.labels(model).inc(prompt_tokens)
            self._cached_tokens.labels(model).inc(cached_tokens)
            history.bucket_at(since).update(prompt_tokens=prompt_tokens, cached_tokens=cached_tokens)
        self._generated_tokens.labels(model).inc(generated_tokens)
        history.add_tokens(generated_tokens, since=since, now=time.time())

    def _record_end(
        self, request_id: str, model: str, outcome: str, latest: Delta | None, seconds: float, ignored: Sequence[str]
    ) -> None:
        """Count the outcome and write the request's log line. `latest` is None if no reply began."""
        self._in_flight.labels(model).dec()
        self._requests.labels(model, outcome).inc()
        details = ""
        if latest:
            if latest.last:
                self._duration.labels(model).observe(seconds)
            details = "".join(f" {key}={value}" for key, value in vars(latest.usage).items())
            details += f" replica={latest.replica}"
            if ignored_header := tolerance.header([*ignored, *latest.omitted]).get(tolerance.HEADER):
                self._with_ignored_fields.labels(model).inc()
                details += f" ignored={ignored_header.replace(' ', '')}"
        logger.info("request id=%s model=%r outcome=%s seconds=%.3f%s", request_id, model, outcome, seconds, details)
