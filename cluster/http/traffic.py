"""What the gateway sees of each request: Prometheus series, a short history for the dashboard, and one log line."""

import asyncio
import logging
import time
from collections import Counter as Tally
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from cluster.errors import ApiError
from cluster.http import tolerance
from cluster.serving.messages import Delta, Ending, Usage, Waiting

logger = logging.getLogger("muntin")

BUCKET_SECONDS, BUCKETS = 5, 60
OUTCOMES = ("stop", "length", "cancelled", "refused", "failed")
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class History:
    """One model's last five minutes, as sums over short spans."""

    def __init__(self) -> None:
        self._buckets: dict[int, Tally[str]] = {}

    def at(self, moment: float) -> Tally[str]:
        index = int(moment // BUCKET_SECONDS)
        if index not in self._buckets:
            self._buckets = {other: sums for other, sums in self._buckets.items() if other > index - BUCKETS}
        return self._buckets.setdefault(index, Tally())

    def add_tokens(self, count: int, since: float, now: float) -> None:
        """A reply that is not streamed brings all its tokens at the end; they count when they were made."""
        spans = int(now // BUCKET_SECONDS) - int(since // BUCKET_SECONDS) + 1
        for back in range(min(spans, BUCKETS)):
            self.at(now - back * BUCKET_SECONDS)["generated_tokens"] += count // spans + (back < count % spans)

    def report(self, now: float) -> list[dict[str, int]]:
        """Oldest first; the last is still being filled."""
        last = int(now // BUCKET_SECONDS)
        return [dict(self._buckets.get(index, {})) for index in range(last - BUCKETS + 1, last + 1)]


class Traffic:
    def __init__(self, models: Sequence[str]) -> None:
        self.histories = {model: History() for model in models}
        self.registry = registry = CollectorRegistry()
        labels = ["model"]
        self._requests = Counter(
            "muntin_requests", "Requests that have ended.", [*labels, "outcome"], registry=registry
        )
        self._in_flight = Gauge("muntin_requests_in_flight", "Requests begun and not ended.", labels, registry=registry)
        self._prompt = Counter(
            "muntin_prompt_tokens", "Prompt tokens of requests that began a reply.", labels, registry=registry
        )
        self._cached = Counter(
            "muntin_cached_tokens", "Of those, the ones served from cache.", labels, registry=registry
        )
        self._generated = Counter("muntin_generated_tokens", "Tokens of replies.", labels, registry=registry)
        self._ignoring = Counter(
            "muntin_requests_with_ignored_fields",
            f"Requests whose reply had the header {tolerance.HEADER}.",
            labels,
            registry=registry,
        )
        self._first_token, self._duration = (
            Histogram(f"muntin_{name}_seconds", meaning, labels, registry=registry, buckets=_SECONDS)
            for name, meaning in (
                ("time_to_first_token", "From arrival to the first token, any load included."),
                ("request_duration", "From arrival to the end of a finished reply."),
            )
        )
        for model in models:  # a series that starts at 0 shows its first increase
            for series in (
                self._in_flight,
                self._prompt,
                self._cached,
                self._generated,
                self._ignoring,
                self._first_token,
                self._duration,
            ):
                series.labels(model)
            for outcome in OUTCOMES:
                self._requests.labels(model, outcome)

    async def observe(
        self, request_id: str, model: str, items: AsyncGenerator[Delta | Waiting, None], ignored: Sequence[str]
    ) -> AsyncGenerator[Delta | Waiting, None]:
        arrived, outcome, last = time.time(), "failed", None
        self._in_flight.labels(model).inc()
        try:
            async with aclosing(items):
                async for item in items:
                    if isinstance(item, Delta):
                        if last is None:
                            self._begun(model, counted_to := item.first_token_at, arrived)
                        self._count(model, last.usage if last else Usage(), item.usage, counted_to)
                        last, counted_to = item, time.time()
                    yield item
        except ApiError as error:
            outcome = "refused" if error.status < 500 else "failed"
            raise
        except (asyncio.CancelledError, GeneratorExit):
            outcome = "cancelled"
            raise
        finally:
            if last and last.last:
                outcome = "length" if any(choice.ending is Ending.LENGTH for choice in last.choices) else "stop"
            named = tolerance.header([*ignored, *last.omitted]).get(tolerance.HEADER) if last else None
            self._ended(request_id, model, outcome, last, seconds=time.time() - arrived, ignored=named)

    def _begun(self, model: str, first_token_at: float, arrived: float) -> None:
        waited = max(0.0, first_token_at - arrived)
        self._first_token.labels(model).observe(waited)
        self.histories[model].at(first_token_at).update(requests=1, first_token_ms=round(1000 * waited))

    def _count(self, model: str, before: Usage, usage: Usage, since: float) -> None:
        prompt, cached = usage.prompt_tokens - before.prompt_tokens, usage.cached_tokens - before.cached_tokens
        if prompt or cached:
            self._prompt.labels(model).inc(prompt)
            self._cached.labels(model).inc(cached)
            self.histories[model].at(since).update(prompt_tokens=prompt, cached_tokens=cached)
        self._generated.labels(model).inc(generated := usage.completion_tokens - before.completion_tokens)
        self.histories[model].add_tokens(generated, since, time.time())

    def _ended(
        self, request_id: str, model: str, outcome: str, last: Delta | None, seconds: float, ignored: str | None
    ) -> None:
        self._in_flight.labels(model).dec()
        self._requests.labels(model, outcome).inc()
        if last and last.last:
            self._duration.labels(model).observe(seconds)
        details = (
            "".join(f" {key}={value}" for key, value in (vars(last.usage) | {"replica": last.replica}).items())
            if last
            else ""
        )
        if ignored:
            self._ignoring.labels(model).inc()
            details += f" ignored={ignored.replace(' ', '')}"
        logger.info("request id=%s model=%r outcome=%s seconds=%.3f%s", request_id, model, outcome, seconds, details)
