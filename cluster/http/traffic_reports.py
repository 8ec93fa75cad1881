"""Reads the gateways' tallies for people: each model's present speed, and what each API key has used."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from cluster.http.report_shapes import KeyReport, ModelTraffic
from cluster.tallies import BUCKET_SECONDS, ClusterTraffic, Figures

RECENT_BUCKETS = 60 // BUCKET_SECONDS
"""A model's speed is taken over this many full buckets of the history, and the one that is being filled."""


class KeyUsage(NamedTuple):
    """One total of what an API key has used of a model."""

    key: str  # its name, which is empty on a server without keys
    model: str
    metric: str
    outcome: str  # empty unless the metric is `requests`
    value: float


def key_figure(metric: str, model: str, outcome: str) -> str:
    """Return the name that such a total has in the tallies, beside the key's."""
    return f"key:{metric}:{outcome}:{model}"  # Only the model's name may have a colon.


def adapter_figure(adapter: str, outcome: str) -> str:
    """Return the name that the count of an adapter's requests has in the tallies, beside its base model's."""
    return f"adapter:{outcome}:{adapter}"


def key_usage(totals: Figures) -> Iterator[KeyUsage]:
    for (key, figure), value in totals.items():
        if figure.startswith("key:"):
            _, metric, outcome, model = figure.split(":", 3)
            yield KeyUsage(key=key, model=model, metric=metric, outcome=outcome, value=value)


def key_refusals(totals: Figures) -> Iterator[tuple[str, str, float]]:
    """Yield a key's name, a reason, and how often the key was refused for it. A key that is not known has no name."""
    for (key, figure), value in totals.items():
        if figure.startswith("refused_keys:"):
            yield key, figure.partition(":")[2], value


def key_reports(totals: Figures) -> list[KeyReport]:
    """Return the totals of each named key that has been used, over all models, including removed ones."""
    by_key = defaultdict[str, Counter[str]](Counter)
    for usage in key_usage(totals):
        by_key[usage.key][usage.metric] += int(usage.value)
    for key, _, value in key_refusals(totals):
        by_key[key]["refused"] += int(value)
    return [
        KeyReport(
            name=key,
            requests=sums["requests"],
            prompt_tokens=sums["prompt_tokens"],
            generated_tokens=sums["generated_tokens"],
            refused=sums["refused"],
        )
        for key, sums in sorted(by_key.items())
        if key
    ]


def model_traffic(traffic: ClusterTraffic, models: list[str], now: float) -> dict[str, ModelTraffic]:
    """Return each model's open requests, and its speed over about the last minute."""
    oldest = int(now // BUCKET_SECONDS) - RECENT_BUCKETS
    recent = defaultdict[tuple[str, str], float](float)
    for index, figures in traffic.tallies.sums.items():
        if index >= oldest:
            for model_and_figure, value in figures.items():
                recent[model_and_figure] += value

    def ratio(model: str, amount: str, per: str, scale: float = 1) -> float | None:
        divisor = recent.get((model, per))
        return round(scale * recent[model, amount] / divisor, 6) if divisor and (model, amount) in recent else None

    in_flight = traffic.requests_in_flight
    return {
        model: ModelTraffic(
            requests_in_flight=in_flight[model],
            tokens_per_second=ratio(model, "busy_tokens", per="busy_ms", scale=1000),
            time_to_first_token_seconds=ratio(model, "first_token_ms", per="requests", scale=0.001),
            time_per_output_token_seconds=ratio(model, "decode_ms", per="decode_tokens", scale=0.001),
            draft_acceptance_rate=ratio(model, "accepted_draft_tokens", per="draft_tokens"),
            drafted_output_share=ratio(model, "accepted_draft_tokens", per="generated_tokens"),
        )
        for model in models
    }
