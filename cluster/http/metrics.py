"""Writes `/metrics`: the gateways' traffic and the controller's overview of the cluster, in Prometheus's text format.

The lines are written directly. With a hundred models, prometheus-client would block the gateway for nearly 0.1 s.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, groupby
from typing import NamedTuple, get_args

from cluster.http import tolerance
from cluster.http.models import CallTarget
from cluster.http.report_shapes import AdapterReport
from cluster.http.traffic import HISTOGRAM_BOUNDS, OUTCOMES
from cluster.http.traffic_reports import adapter_figure, key_refusals, key_usage
from cluster.serving.messages import Json
from cluster.state import ModelState, NodeState
from cluster.tallies import ClusterTraffic, Figures

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

COUNTED_EVENTS = (
    "placed",
    "evicted",
    "lost",
    "failed",
    "rebuilt",
    "rolled_back",
    "backoff",
    "idle",
    "added",
    "removed",
    "adapter_failed",
    "rebalanced",
    "not_rebalanced",
    "scaled_up",
    "scaled_down",
    "needs_nodes",
)

ADAPTER_STATES = get_args(AdapterReport.__annotations__["state"])

# For each metric: its help text, and the names of its labels.
_GAUGES = {
    "requests_in_flight": ("Requests begun and not ended.", "model"),
    "body_bytes_in_flight": ("What the bodies of open requests take of the gateways' budgets.", ""),
    "gateways_ready": ("Gateways that take requests.", ""),
    "gateways_configured": ("Gateways that there should be.", ""),
    "keys_file_refused": ("Whether a gateway has refused the keys file as it is now, and keeps the last keys.", ""),
    "controller_up": ("Whether the controller answered. If not, the series of devices and replicas are missing.", ""),
    "device_memory_bytes": ("A device's memory.", "device kind"),
    "device_used_bytes": ("What the ledger has given out of it.", "device kind"),
    "device_model_bytes": ("Of that, what one model has.", "device kind model"),
    "device_in_transit_bytes": ("Of that, what is reserved for a move between models.", "device kind"),
    "model_state": ("1 for the state that a model is in.", "model state"),
    "model_pinned": ("Whether a model is pinned.", "model"),
    "model_progress_done_bytes": ("What a model's download or load has done, while it is under way.", "model phase"),
    "model_progress_total_bytes": ("What it has to do in all.", "model phase"),
    "model_weight_bytes": ("What a model's weights take of each of its devices.", "model formats"),
    "model_adapter_bytes": ("What its adapters take of each.", "model"),
    "adapter_state": ("1 for the state that an adapter is in.", "model adapter state"),
    "cache_bytes": ("What its KV cache takes of each.", "model dtype"),
    "cache_elastic": ("Whether its KV cache follows demand.", "model"),
    "state_slot_bytes": ("What one slot of its state pool takes of each.", "model"),
    "replica_load_seconds": ("How long a group took to load.", "model replica weight_cache"),
    "replicas_configured": ("Groups that a model should have while it is loaded.", "model"),
    "replicas_max": ("The most groups that a queue can give it.", "model"),
    "replicas_wanted": ("Groups that demand asks for now, between those two.", "model"),
    "replicas_ready": ("Groups that take requests.", "model"),
    "prefill_limit_tokens": ("Most prompt tokens in one step.", "model limit"),
    "requests_running": ("Requests in a group's batch.", "model replica"),
    "requests_waiting": ("Requests queued in a group.", "model replica"),
    "cache_pages": ("Pages of a pool, or slots of a state pool.", "model replica pool state"),
    "cache_would_save_tokens": (
        "Of a group's prompt tokens so far, those that a pool would miss at its present size, but not at factor times.",
        "model replica pool factor",
    ),
    "node_state": ("1 for the state that a node's agent is in.", "node state"),
    "node_memory_bytes": ("A node's host memory.", "node"),
    "node_host_cache_bytes": ("What the ledger sets aside of it for host tiers.", "node"),
    "host_cache_bytes": ("The size of a model's host tiers.", "model node"),
    "host_cache_used_bytes": ("What they hold.", "model node"),
    "host_cache_snapshots": ("The snapshots of recurrent state among that.", "model node"),
}
_TRAFFIC_COUNTERS = {
    "prompt_tokens": ("Prompt tokens of requests that began a reply.", "model"),
    "cached_tokens": ("Of those, the ones served from cache.", "model"),
    "generated_tokens": ("Tokens of replies.", "model"),
    "draft_tokens": ("Tokens that speculation guessed, and the model checked.", "model"),
    "accepted_draft_tokens": ("Of those, the ones that became part of a reply.", "model"),
    "requests_with_ignored_fields": (f"Requests whose reply had the header {tolerance.HEADER}.", "model"),
    "resumed_streams": ("Requests that continued on another deployment after theirs was lost.", "model"),
    "preemptions": ("Times that a running request gave up its KV cache pages, to be computed again.", "model"),
}
_COUNTERS = _TRAFFIC_COUNTERS | {
    "requests": ("Requests that have ended.", "model outcome"),
    "adapter_requests": ("Of a model's requests, those for one of its adapters.", "model adapter outcome"),
    "key_requests": ("Requests that have ended, by the name of their API key.", "key model outcome"),
    "key_prompt_tokens": ("Prompt tokens of a key's requests that began a reply.", "key model"),
    "key_cached_tokens": ("Of those, the ones served from cache.", "key model"),
    "key_generated_tokens": ("Tokens of a key's replies.", "key model"),
    "refused_keys": ("Calls that were refused for their API key.", "key reason"),
    "events": ("The controller's events since it started.", "model kind"),
    "agents_fenced": ("Node agents that were replaced because they fell silent.", ""),
    "cache_prompt_tokens": ("Prompt tokens that a group has looked up in its KV cache.", "model replica"),
    "cache_hit_tokens": ("Of those, the ones that a pool had.", "model replica pool"),
    "cache_evicted_pages": ("Cached pages, or snapshots, that a pool has evicted.", "model replica pool"),
    "cache_preemptions": ("Preemptions because a pool was full.", "model replica pool"),
    "host_cache_saved_bytes": ("Copied to a model's host tiers.", "model node"),
    "host_cache_loaded_bytes": ("Brought back from them.", "model node"),
    "host_cache_failed_transfers": ("Copies that failed, and were taken as misses.", "model node"),
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": ("From arrival to the first token, any load included.", "model"),
    "request_duration_seconds": ("From arrival to the end of a finished reply.", "model"),
    "request_load_time_seconds": ("Of that, the wait for a deployment, a tokenizer and a group.", "model"),
    "request_queue_time_seconds": ("Of that, the wait for a place in the batch.", "model"),
    "request_prefill_time_seconds": ("Of that, the time from joining the batch to the first token.", "model"),
    "request_decode_time_seconds": ("Of that, the time from the first token to the last.", "model"),
    "request_time_per_output_token_seconds": ("A finished reply's mean time between two tokens.", "model"),
}
_METRICS = _GAUGES | _COUNTERS | _HISTOGRAMS

_POOL_SIZES = {"full": "num_pages", "swa": "num_swa_pages", "state": "num_state_slots"}

_SAVING_FACTORS = ("2", "4", "8")
"""The multiples of a pool's size that a cache report's `would_save` lists, in its order."""

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class _Reading(NamedTuple):
    metric: str
    labels: Sequence[str]  # the values, in the order of the names above
    value: float


def write(
    models: list[str],
    gateways: int,
    traffic: ClusterTraffic | None,
    overview: Json | None,
    targets: Iterable[CallTarget] = (),
) -> str:
    """Return the text of one scrape. `traffic` and `overview` are None where the controller did not answer."""
    lines: dict[str, list[str]] = {}
    for kind, metrics in {"gauge": _GAUGES, "counter": _COUNTERS, "histogram": _HISTOGRAMS}.items():
        for metric, (help_text, _) in metrics.items():
            lines[metric] = [f"# HELP {_full_name(metric)} {help_text}\n# TYPE {_full_name(metric)} {kind}\n"]
    readings: list[Iterable[_Reading]] = [
        [_Reading("gateways_configured", [], gateways), _Reading("controller_up", [], overview is not None)],
        _traffic_readings(models, traffic) if traffic else (),
        _adapter_readings(targets, traffic) if traffic else (),
        _key_readings(models, traffic) if traffic else (),
        _overview_readings(overview) if overview else (),
    ]
    for source in readings:
        for metric, labels, value in source:
            lines[metric].append(f"{_series(metric, *labels)} {float(value)}\n")
    if traffic:
        for metric in _HISTOGRAMS:
            lines[metric] += _histograms(metric, models, traffic.tallies.totals)
    return "".join(map("".join, lines.values()))


def _full_name(metric: str) -> str:
    return f"muntin_{metric}_total" if metric in _COUNTERS else f"muntin_{metric}"


@lru_cache(maxsize=1 << 16)
def _series(metric: str, *labels: str) -> str:
    """Return a series' name with its labels."""
    named = zip(_METRICS[metric][1].split(), labels, strict=True)
    pairs = ",".join(f'{name}="{value.translate(_ESCAPES)}"' for name, value in sorted(named))
    return f"{_full_name(metric)}{{{pairs}}}" if pairs else _full_name(metric)


def _histograms(metric: str, models: list[str], totals: Figures) -> Iterator[str]:
    """Yield the lines of each model's histogram in one piece, since histograms are most of a scrape."""
    name = _full_name(metric)
    bounds = HISTOGRAM_BOUNDS[metric]
    figures = [f"{metric}:{bound}" for bound in bounds]
    labels = [str(float(bound)).replace("inf", "+Inf") for bound in bounds]
    template = "".join(f'{name}_bucket{{le="{label}",model="MODEL"}} %d.0\n' for label in labels)
    template += f'{name}_count{{model="MODEL"}} %d.0\n{name}_sum{{model="MODEL"}} %r\n'
    empty = template % (*[0] * len(bounds), 0, 0.0)
    for model in models:
        text = empty
        if (total := totals.get((model, f"{metric}:sum"))) is not None:
            counts = list(accumulate([totals.get((model, figure), 0) for figure in figures]))
            text = template % (*counts, counts[-1], float(total))
        yield text.replace("MODEL", model.translate(_ESCAPES))


def _traffic_readings(models: list[str], traffic: ClusterTraffic) -> Iterator[_Reading]:
    """Give every model all its series from the start. Prometheus would miss the first increase otherwise."""
    totals = traffic.tallies.totals
    in_flight = traffic.requests_in_flight
    yield _Reading("gateways_ready", [], traffic.gateways_ready)
    yield _Reading("body_bytes_in_flight", [], sum(load.body_bytes for load in traffic.loads))
    for model in models:
        yield _Reading("requests_in_flight", [model], in_flight[model])
        for outcome in OUTCOMES:
            yield _Reading("requests", [model, outcome], totals.get((model, f"requests:{outcome}"), 0))
        for metric in _TRAFFIC_COUNTERS:
            yield _Reading(metric, [model], totals.get((model, metric), 0))


def _adapter_readings(targets: Iterable[CallTarget], traffic: ClusterTraffic) -> Iterator[_Reading]:
    for model, adapter in targets:
        if adapter:
            for outcome in OUTCOMES:
                count = traffic.tallies.totals.get((model, adapter_figure(adapter, outcome)), 0)
                yield _Reading("adapter_requests", [model, adapter, outcome], count)


def _key_readings(models: list[str], traffic: ClusterTraffic) -> Iterator[_Reading]:
    """Give a key series only for what it has used, since every key with every model would be too many."""
    totals = traffic.tallies.totals
    listed = set(models)
    yield _Reading("keys_file_refused", [], traffic.keys_file_ok is False)
    for usage in key_usage(totals):
        if usage.model in listed:
            labels = [usage.key, usage.model, usage.outcome] if usage.outcome else [usage.key, usage.model]
            yield _Reading(f"key_{usage.metric}", labels, usage.value)
    refusals = {("", "missing"): 0.0, ("", "unknown"): 0.0}
    refusals |= {(key, reason): count for key, reason, count in key_refusals(totals)}
    for key_and_reason, count in refusals.items():
        yield _Reading("refused_keys", key_and_reason, count)


def _overview_readings(overview: Json) -> Iterator[_Reading]:
    yield _Reading("agents_fenced", [], overview["event_counts"].get("silent", 0))
    for node in overview["nodes"]:
        labels = [node["id"][:8]]
        for state in NodeState:
            yield _Reading("node_state", [*labels, state], state == node["state"])
        yield _Reading("node_memory_bytes", labels, node["memory_bytes"])
        yield _Reading("node_host_cache_bytes", labels, node["host_cache_bytes"])
    yield from _device_readings(overview["devices"], overview["groups"])
    for model in overview["models"]:
        yield from _model_readings(model)


def _device_readings(devices: list[Json], groups: list[Json]) -> Iterator[_Reading]:
    """Sum a model's groups on each device, since one may still drain where the next loads."""
    shares = {device["id"]: Counter[str]() for device in devices}
    for group in groups:
        for device_id in group["devices"]:
            shares[device_id][group["model"]] += group["bytes"]
    for device in devices:
        labels = [device["id"], device["kind"]]
        for field in ("memory_bytes", "used_bytes", "in_transit_bytes"):
            yield _Reading(f"device_{field}", labels, device[field])
        for model, share in shares[device["id"]].items():
            yield _Reading("device_model_bytes", [*labels, model], share)


def _model_readings(model: Json) -> Iterator[_Reading]:
    name = model["name"]
    cache = model["cache"]
    for state in ModelState:
        yield _Reading("model_state", [name, state], state == model["state"])
    for kind in COUNTED_EVENTS:
        yield _Reading("events", [name, kind], model["event_counts"].get(kind, 0))
    yield _Reading("model_pinned", [name], model["pinned"])
    yield _Reading("replicas_configured", [name], model["configured_replicas"])
    yield _Reading("replicas_max", [name], model["max_replicas"])
    yield _Reading("replicas_wanted", [name], model["wanted_replicas"])
    yield _Reading("replicas_ready", [name], len(cache["replicas"]))
    if progress := model["progress"]:
        yield _Reading("model_progress_done_bytes", [name, progress["phase"]], progress["done_bytes"])
        yield _Reading("model_progress_total_bytes", [name, progress["phase"]], progress["total_bytes"])
    if cache["weight_formats"]:
        yield _Reading("model_weight_bytes", [name, ",".join(cache["weight_formats"])], cache["weight_bytes"])
    if model["adapters"] and cache["adapter_bytes"] is not None:
        yield _Reading("model_adapter_bytes", [name], cache["adapter_bytes"])
    for adapter in model["adapters"]:
        for adapter_state in ADAPTER_STATES:
            yield _Reading("adapter_state", [name, adapter["name"], adapter_state], adapter_state == adapter["state"])
    if cache["weight_formats"] and cache["kv_cache_dtype"]:  # A pooling model has no KV cache.
        yield _Reading("cache_bytes", [name, cache["kv_cache_dtype"]], cache["geometry"]["bytes"])
        yield _Reading("cache_elastic", [name], cache["elastic"])
    slot_bytes = cache["geometry"]["state_slot_bytes"] if cache["geometry"] else 0
    if slot_bytes:
        yield _Reading("state_slot_bytes", [name], slot_bytes)
    if cache["geometry"]:
        yield _Reading("prefill_limit_tokens", [name, "requested"], cache["requested_prefill_tokens"])
        yield _Reading("prefill_limit_tokens", [name, "effective"], cache["effective_prefill_tokens"])
    for replica in cache["replicas"]:
        yield from _replica_readings(name, replica, cache["geometry"])
    if cache["host_cache"]:
        yield from _host_cache_readings(name, cache["host_cache"], has_state_pool=bool(slot_bytes))


def _replica_readings(model: str, replica: Json, geometry: Json) -> Iterator[_Reading]:
    labels = [model, replica["id"]]
    yield _Reading("requests_running", labels, replica["running"])
    yield _Reading("requests_waiting", labels, replica["waiting"])
    yield _Reading("replica_load_seconds", [*labels, replica["weight_cache"]], replica["load_seconds"])
    for pool, size_field in _POOL_SIZES.items():
        if geometry[size_field]:
            for state, pages in replica[pool].items():
                yield _Reading("cache_pages", [*labels, pool, state], pages)
    if demand := replica["demand"]:
        yield from _demand_readings(labels, demand)


def _demand_readings(labels: list[str], demand: Json) -> Iterator[_Reading]:
    yield _Reading("cache_prompt_tokens", labels, demand["prompt_tokens"])
    for pool in _POOL_SIZES:
        if totals := demand[pool]:
            for field in ("hit_tokens", "evicted_pages", "preemptions"):
                yield _Reading(f"cache_{field}", [*labels, pool], totals[field])
            for factor, saving in zip(_SAVING_FACTORS, totals["would_save"], strict=True):
                yield _Reading("cache_would_save_tokens", [*labels, pool, factor], saving["tokens"])


def _host_cache_readings(model: str, host_cache: Json, has_state_pool: bool) -> Iterator[_Reading]:
    """Sum a model's host tiers on each node."""
    fields = ["used_bytes", "saved_bytes", "loaded_bytes", "failed_transfers"] + ["snapshots"] * has_state_pool
    for node, on_node in groupby(host_cache["tiers"], key=lambda tier: tier["node"][:8]):
        tiers = list(on_node)
        yield _Reading("host_cache_bytes", [model, node], host_cache["bytes"] * len(tiers))
        for field in fields:
            yield _Reading(f"host_cache_{field}", [model, node], sum(tier[field] for tier in tiers))
