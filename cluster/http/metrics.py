"""The controller's overview as Prometheus series."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cluster.state import ModelState

COUNTED_EVENTS = ("placed", "evicted", "lost", "failed", "rebuilt", "rolled_back")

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


class Overview(Collector):
    def __init__(self, overview: dict[str, Any] | None) -> None:
        self._overview = overview

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Any] = {
            name: family(f"muntin_{name}", text, labels=labels.split())
            for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS))
            for name, (text, labels) in table.items()
        }
        for name, *labels, value in self._readings():
            families[name].add_metric(labels, value)
        yield from families.values()

    def _readings(self) -> Iterator[tuple[Any, ...]]:
        yield "controller_up", self._overview is not None
        if self._overview is None:
            return
        for node in self._overview["nodes"]:
            yield "node_memory_bytes", node["id"][:8], node["memory_bytes"]
            yield "node_host_cache_bytes", node["id"][:8], node["host_cache_bytes"]
        for device in self._overview["devices"]:
            yield "device_memory_bytes", device["id"], device["kind"], device["memory_bytes"]
            yield "device_used_bytes", device["id"], device["kind"], device["used_bytes"]
        for model in self._overview["models"]:
            name, cache = model["name"], model["cache"]
            yield from (("model_state", name, state, state == model["state"]) for state in ModelState)
            yield from (("events", name, kind, model["event_counts"].get(kind, 0)) for kind in COUNTED_EVENTS)
            yield from _host_readings(name, cache["host_cache"]) if cache["host_cache"] else ()
            yield "model_pinned", name, model["pinned"]
            yield "replicas_configured", name, model["configured_replicas"]
            yield "replicas_ready", name, len(cache["replicas"])
            for limit in ("requested", "effective") if cache["geometry"] else ():
                yield "prefill_limit_tokens", name, limit, cache[f"{limit}_prefill_tokens"]
            for replica in cache["replicas"]:
                yield "requests_running", name, replica["id"], replica["running"]
                yield "requests_waiting", name, replica["id"], replica["waiting"]
                for pool in ("full", "swa") if cache["geometry"]["num_swa_pages"] else ("full",):
                    yield from (("cache_pages", name, replica["id"], pool, *count) for count in replica[pool].items())


def _host_readings(model: str, host_cache: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    for node, on_node in groupby(host_cache["tiers"], lambda tier: tier["node"][:8]):
        tiers = list(on_node)
        yield "host_cache_bytes", model, node, host_cache["bytes"] * len(tiers)
        for field in ("used_bytes", "saved_bytes", "loaded_bytes", "failed_transfers"):
            yield f"host_cache_{field}", model, node, sum(tier[field] for tier in tiers)
