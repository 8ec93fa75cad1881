"""Prints the server's reports as tables for people, or as JSON for scripts."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from cluster.cli.exits import printable

Json = dict[str, Any]
Row = tuple[str, ...]

RECENT_EVENTS = 8

_BLANK_ROW = ("", "")
_MODEL_COLUMNS = ("model", "state", "last used", "replicas")
_PREFILL_LIMIT_REASONS = {
    "swa_pool": "the window pool lowers it from {requested_prefill_tokens:,}",
    "requested_and_swa_pool": "max_prefill_length, and all that the window pool allows",
    "requested_limit": "max_prefill_length",
}


def reply(body: Json, view: Callable[[Json], None], json_wanted: bool) -> None:
    """Print a report as JSON, or through `view`, which is one of the functions below."""
    if json_wanted:
        as_json(body)
    else:
        view(body)


def as_json(body: Json) -> None:
    print(json.dumps(body), flush=True)


def cluster(report: Json) -> None:
    """Print the devices, the models and the recent events, after any nodes or gateways that need attention."""
    notes = [
        f"Node {node['id'][:8]} is {node['state']}."
        for node in report["nodes"]
        if node.get("state", "ready") != "ready"
    ]
    if (gateways := report.get("gateways")) and gateways["configured"] > 1:  # An older server gives neither field.
        notes.append(f"{gateways['ready']} of {gateways['configured']} gateways are ready.")
    if notes:
        print(*notes, sep="\n", end="\n\n")
    _print_table(map(_device_row, report["devices"]), headers=("device", "memory", "models"))
    print()
    _print_table(map(_model_row, report["models"]), headers=_MODEL_COLUMNS)
    if events := report["events"][-RECENT_EVENTS:]:
        print()
        _print_table(map(_event_row, events), headers=("when", "event", "model", ""))


def model(report: Json) -> None:
    """Print one model's state and replicas."""
    _print_table([_model_row(report)], headers=_MODEL_COLUMNS)


def cache(report: Json) -> None:
    """Print a model's KV cache report, with the plan or the outcome of a rebuild if it has one."""
    rows: list[Row] = [
        ("model", report["model"]),
        ("state", f"{report['state']}, at revision {report['revision']}"),
    ]
    if report.get("weight_formats"):  # An older server gives no such field.
        rows.append(("weights", _weights(report)))
    rows += _size_rows(report)
    for replica in report["replicas"]:
        rows += _replica_rows(replica)
    if report["host_cache"]:
        rows += [_host_tier_row(tier) for tier in report["host_cache"]["tiers"]]
    if drift := report["config_drift"]:
        edits = [f"remove {key}" if value is None else f"{key}: {value}" for key, value in drift.items()]
        rows.append(("to keep it", ", ".join(edits)))
    if plan := report.get("plan"):
        rows += [_BLANK_ROW, ("dry run", "nothing has changed; it would become")]
        rows += _size_rows(plan)
        rows.append(("evicting", "{full:,} full and {swa:,} window tokens".format(**plan["evicted_tokens"])))
    elif "status" in report:
        outcome = f"{report['status']}: {report['error']}" if report["error"] else report["status"]
        rows.append(("rebuild", outcome))
    _print_table(rows)


def preview(checked: Json) -> None:
    """Print what `muntin check` found for each model."""
    rows: list[Row] = []
    for report in checked["models"]:
        if rows:
            rows.append(_BLANK_ROW)
        rows.append(("model", report["model"]))
        if report["geometry"]:
            device_size = _size(report["device_bytes"])
            rows.append(("weights", f"{_weights(report)}; with the cache, {device_size} of each device"))
            rows += _size_rows(report)
        if report["error"]:
            rows.append(("error", report["error"]))
    _print_table(rows)


def progress_text(progress: Json) -> str:
    """Say what a load is doing, as in `downloading, 1.2 GiB of 3.2 GiB (38%)`."""
    phase: str = progress["phase"].replace("_", " ")
    done, total = progress["done_bytes"], progress["total_bytes"]
    if not total or progress["phase"] == "warming_up":
        return phase
    return f"{phase}, {_size(done)} of {_size(total)} ({100 * done // total}%)"


def _weights(report: Json) -> str:
    return f"{_size(report['weight_bytes'])} in {', '.join(report['weight_formats'])}"


def _last_load(replica: Json) -> str:
    """Return how a replica was loaded, as the end of a line."""
    if replica.get("load_seconds") is None:
        return ""
    cached = "" if replica["weight_cache"] == "off" else f" (weight cache {replica['weight_cache']})"
    return f", loaded in {replica['load_seconds']:.1f} s{cached}"


def _device_row(device: Json) -> Row:
    memory = f"{_size(device['used_bytes'])} of {_size(device['memory_bytes'])}"
    fault = device.get("error")  # An older server gives no such field.
    return device["id"], memory, f"unusable: {fault}" if fault else ", ".join(device["models"])


def _event_row(event: Json) -> Row:
    return _ago(event["time"]), event["kind"], event["model"] or "", event["message"]


def _model_row(report: Json) -> Row:
    state = f"{report['state']}, pinned" if report["pinned"] else report["state"]
    last_used = _ago(report["last_used"]) if report["last_used"] else "never"
    lines = [
        f"{replica['id']} {replica['state']} on {', '.join(replica['devices'])}{_last_load(replica)}"
        for replica in report["replicas"]
    ]
    if progress := report.get("progress"):  # An older server gives no such field.
        lines.append(progress_text(progress))
    if report["error"]:
        lines.append(report["error"])
    return report["name"], state, last_used, "\n".join(lines)


def _size_rows(report: Json) -> list[Row]:
    """Return the rows on the sizes of the pools and of the batch, from a cache report or a dry run's plan."""
    geometry = report["geometry"]
    if not geometry:
        return [("geometry", "none: the model cannot be placed")]
    window = "{swa_num_tokens:,} tokens, ratio {swa_full_tokens_ratio:.3g}".format(**geometry)
    reason = _PREFILL_LIMIT_REASONS[report["prefill_limiting_reason"]].format(**report)
    if report.get("prefill_may_grow") and report["prefill_limiting_reason"] == "requested_limit":
        reason = "the default, which may grow"
    of_dtype = f" of {report['kv_cache_dtype']}" if report.get("kv_cache_dtype") else ""
    rows: list[Row] = [
        ("cache", f"{_size(geometry['bytes'])}{of_dtype}, in pages of {geometry['page_size']} tokens"),
        ("full pool", f"{geometry['num_tokens']:,} tokens"),
        ("window pool", f"{window} ({report['swa_capacity_source']})" if geometry["num_swa_pages"] else "none"),
        ("batch", f"{report['max_running_requests']} requests"),
        ("prefill limit", f"{report['effective_prefill_tokens']:,} tokens: {reason}"),
    ]
    if host_cache := report.get("host_cache"):
        rows.append(("host cache", f"{_size(host_cache['bytes'])} for each replica"))
    return rows


def _replica_rows(replica: Json) -> list[Row]:
    rows: list[Row] = [
        (replica["id"], f"{replica['running']} running, {replica['waiting']} waiting{_last_load(replica)}")
    ]
    for label, pages in (("  full pages", replica["full"]), ("  window pages", replica["swa"])):
        if any(pages.values()):
            rows.append((label, "{locked:,} locked, {cached:,} cached, {free:,} free".format(**pages)))
    if replica["waits_for"]:
        rows.append(("  waits for", replica["waits_for"]))
    return rows


def _host_tier_row(tier: Json) -> Row:
    held = "{num_tokens:,} full and {swa_num_tokens:,} window tokens".format(**tier)
    return f"host tier on {tier['node'][:8]}", f"{_size(tier['used_bytes'])}: {held}"


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.0f} MiB"


def _ago(moment: float) -> str:
    """Say how long ago `moment` was, in the largest unit that fits."""
    seconds = max(0, time.time() - moment)
    for unit, unit_seconds in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= unit_seconds:
            return f"{seconds // unit_seconds:.0f} {unit} ago"
    return f"{int(seconds)} s ago"


def _print_table(rows: Iterable[Row], headers: Row = ()) -> None:
    """Print aligned columns without trailing spaces. A table without headers has two: labels and values."""
    columns = [Column(header, overflow="fold") for header in headers or _BLANK_ROW]
    table = Table(*columns, box=None, pad_edge=False, show_header=bool(headers))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console() if sys.stdout.isatty() else Console(width=10_000)  # A pipe gets each row on one line.
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
