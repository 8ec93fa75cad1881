"""Exports the controller's overview of the cluster as Prometheus series. `traffic.py` has those of requests."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cluster.serving.messages import Json
from cluster.state import ModelState

COUNTED_EVENTS = ("placed", "evicted", "lost", "failed", "rebuilt", "rolled_back")

# For each metric: its help text, and the names of its labels.
_GAUGES = {
    "controller_up": ("Whether the controller answered. If not, the series below are missing.", ""),
    "device_memory_bytes": ("A device's memory.", "device kind"),
    "device_used_bytes": ("What the ledger has given out of it.", "device kind"),
    "model_state": ("1 for the state that a model is in.", "model state"),
    "model_pinned": ("Whether a model is pinned.", "model"),
    "replicas_configured": ("Groups that a model should have while it is loaded.", "model"),
    "replicas_ready": ("Groups that take requests.", "model"),
    "prefill_limit_tokens": ("Most prompt tokens in one step.", "model limit"),
    "requests_running": ("Requests in a group's batch.", "model replica"),
    "requests_waiting": ("Requests queued in a group.", "model replica"),
    "cache_pages": ("Pages of a pool.", "model replica pool state"),
    "node_memory_bytes": ("A node's host memory.", "node"),
    "node_host_cache_bytes": ("What the ledger sets aside of it for host tiers.", "node"),
    "host_cache_bytes": ("The size of a model's host tiers.", "model node"),
    "host_cache_used_bytes": ("What they hold.", "model node"),
}
_COUNTERS = {
    "events": ("The controller's events since it started.", "model kind"),
    "host_cache_saved_bytes": ("Copied to a model's host tiers.", "model node"),
    "host_cache_loaded_bytes": ("Brought back from them.", "model node"),
    "host_cache_failed_transfers": ("Copies that failed, and were taken as misses.", "model node"),
}


class _Reading(NamedTuple):
    metric: str
    labels: list[str]  # the values, in the order of the names above
    value: float


class OverviewCollector(Collector):
    """Holds one scrape's overview, which is None if the controller did not answer."""

    def __init__(self, overview: Json | None) -> None:
        self._overview = overview

    def collect(self) -> Iterator[Metric]:
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for name, (help_text, labels) in _GAUGES.items():
            families[name] = GaugeMetricFamily(f"muntin_{name}", help_text, labels=labels.split())
        for name, (help_text, labels) in _COUNTERS.items():
            families[name] = CounterMetricFamily(f"muntin_{name}", help_text, labels=labels.split())
        for reading in self._readings():
            families[reading.metric].add_metric(reading.labels, reading.value)
        yield from families.values()

    def _readings(self) -> Iterator[_Reading]:
        yield _Reading("controller_up", [], self._overview is not None)
        if self._overview is None:
            return
        for node in self._overview["nodes"]:
            labels = [node["id"][:8]]
            yield _Reading("node_memory_bytes", labels, node["memory_bytes"])
            yield _Reading("node_host_cache_bytes", labels, node["host_cache_bytes"])
        for device in self._overview["devices"]:
            labels = [device["id"], device["kind"]]
            yield _Reading("device_memory_bytes", labels, device["memory_bytes"])
            yield _Reading("device_used_bytes", labels, device["used_bytes"])
        for model in self._overview["models"]:
            yield from _model_readings(model)


def _model_readings(model: Json) -> Iterator[_Reading]:
    name = model["name"]
    cache = model["cache"]
    for state in ModelState:
        yield _Reading("model_state", [name, state], state == model["state"])
    for kind in COUNTED_EVENTS:
        yield _Reading("events", [name, kind], model["event_counts"].get(kind, 0))
    yield _Reading("model_pinned", [name], model["pinned"])
    yield _Reading("replicas_configured", [name], model["configured_replicas"])
    yield _Reading("replicas_ready", [name], len(cache["replicas"]))
    if cache["geometry"]:
        yield _Reading("prefill_limit_tokens", [name, "requested"], cache["requested_prefill_tokens"])
        yield _Reading("prefill_limit_tokens", [name, "effective"], cache["effective_prefill_tokens"])
    for replica in cache["replicas"]:
        yield from _replica_readings(name, replica, cache["geometry"])
    if cache["host_cache"]:
        yield from _host_cache_readings(name, cache["host_cache"])


def _replica_readings(model: str, replica: Json, geometry: Json) -> Iterator[_Reading]:
    labels = [model, replica["id"]]
    yield _Reading("requests_running", labels, replica["running"])
    yield _Reading("requests_waiting", labels, replica["waiting"])
    pools = ("full", "swa") if geometry["num_swa_pages"] else ("full",)
    for pool in pools:
        for state, pages in replica[pool].items():
            yield _Reading("cache_pages", [*labels, pool, state], pages)


def _host_cache_readings(model: str, host_cache: Json) -> Iterator[_Reading]:
    """Sum a model's host tiers on each node."""
    for node, on_node in groupby(host_cache["tiers"], key=lambda tier: tier["node"][:8]):
        tiers = list(on_node)
        yield _Reading("host_cache_bytes", [model, node], host_cache["bytes"] * len(tiers))
        for field in ("used_bytes", "saved_bytes", "loaded_bytes", "failed_transfers"):
            yield _Reading(f"host_cache_{field}", [model, node], sum(tier[field] for tier in tiers))
