"""Records each generation request in the gateway's tallies, and in one log line."""

import asyncio
import logging
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from contextlib import aclosing

from cluster.errors import ApiError
from cluster.http import tolerance
from cluster.http.models import ReplyItems
from cluster.serving.messages import Delta, Ending, Usage
from cluster.tallies import BUCKET_SECONDS, HISTORY_BUCKETS, Tallies

logger = logging.getLogger("muntin")

OUTCOMES = ("stop", "length", "cancelled", "refused", "failed")
LATENCY_BOUNDS_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, float("inf"))


class TrafficMonitor:
    """Counts one gateway's requests. Every reply passes through `observe`.

    A total is named after its metric, as in `generated_tokens`. A colon adds the outcome or a histogram's part, as in
    `requests:stop`, `request_duration_seconds:sum` and `request_duration_seconds:0.25`.
    """

    def __init__(self) -> None:
        self.tallies = Tallies()
        self.in_flight = Counter[str]()

    def record_resume(self, model: str) -> None:
        self.tallies.totals[model, "resumed_streams"] += 1

    def record_refused_key(self, key: str, reason: str) -> None:
        """Count a call that was refused for its API key. `key` is the key's name, or empty if it is no known key."""
        self.tallies.totals[key, f"refused_keys:{reason}"] += 1

    async def observe(
        self, items: ReplyItems, request_id: str, model: str, ignored: Sequence[str], key: str = ""
    ) -> ReplyItems:
        """Pass a reply's items through unchanged, and record the request however it ends. `key` is the key's name."""
        arrived_at = time.time()
        outcome = "failed"
        latest: Delta | None = None
        self.in_flight[model] += 1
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

    def _record_latency(self, model: str, histogram: str, seconds: float) -> None:
        bound = LATENCY_BOUNDS_SECONDS[bisect_left(LATENCY_BOUNDS_SECONDS, seconds)]
        self.tallies.totals[model, f"{histogram}:{bound}"] += 1
        self.tallies.totals[model, f"{histogram}:sum"] += seconds

    def _record_first_token(self, model: str, first_token_at: float, arrived_at: float) -> None:
        waited = max(0.0, first_token_at - arrived_at)
        self._record_latency(model, "time_to_first_token_seconds", waited)
        sums = self.tallies.sums_at(first_token_at)
        sums[model, "requests"] += 1
        sums[model, "first_token_ms"] += round(1000 * waited)

    def _record_tokens(self, model: str, before: Usage, after: Usage, since: float) -> None:
        """Count the tokens by which a reply's running totals have grown."""
        prompt_tokens = after.prompt_tokens - before.prompt_tokens
        cached_tokens = after.cached_tokens - before.cached_tokens
        generated_tokens = after.completion_tokens - before.completion_tokens
        if prompt_tokens or cached_tokens:
            for figures in (self.tallies.totals, self.tallies.sums_at(since)):
                figures[model, "prompt_tokens"] += prompt_tokens
                figures[model, "cached_tokens"] += cached_tokens
        self.tallies.totals[model, "generated_tokens"] += generated_tokens

        # In the history they are spread over the time they took, since an unstreamed reply reports them all at its end.
        now = time.time()
        num_buckets = max(int(now // BUCKET_SECONDS) - int(since // BUCKET_SECONDS), 0) + 1
        share, remainder = divmod(generated_tokens, num_buckets)
        for age in range(min(num_buckets, HISTORY_BUCKETS)):
            self.tallies.sums_at(now - age * BUCKET_SECONDS)[model, "generated_tokens"] += share + (age < remainder)

    def _record_end(
        self, request_id: str, model: str, outcome: str, latest: Delta | None, seconds: float, ignored: Sequence[str]
    ) -> None:
        """Count the outcome and write the request's log line. `latest` is None if no reply began."""
        self.in_flight[model] -= 1
        self.tallies.totals[model, f"requests:{outcome}"] += 1
        details = ""
        if latest:
            if latest.last:
                self._record_latency(model, "request_duration_seconds", seconds)
            details = "".join(f" {key}={value}" for key, value in vars(latest.usage).items())
            details += f" replica={latest.replica}"
            if ignored_header := tolerance.header([*ignored, *latest.omitted]).get(tolerance.HEADER):
                self.tallies.totals[model, "requests_with_ignored_fields"] += 1
                details += f" ignored={ignored_header.replace(' ', '')}"
        logger.info("request id=%s model=%r outcome=%s seconds=%.3f%s", request_id, model, outcome, seconds, details)
