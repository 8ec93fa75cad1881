"""Prints a model's KV cache: as a server has it, or as `muntin check` foresees it."""

from cluster.cli.tasks import POOLING_TASKS
from cluster.cli.views import Json, offload, purpose
from cluster.cli.views.tables import BLANK_ROW, Row, last_load, print_table, size

_PREFILL_LIMIT_REASONS = {
    "swa_pool": "the window pool lowers it from {requested_prefill_tokens:,}",
    "requested_and_swa_pool": "max_prefill_length, and all that the window pool allows",
    "requested_limit": "max_prefill_length",
}

_POOL_LABELS = {"full": "  full pages", "swa": "  window pages", "state": "  state slots"}


def cache(report: Json) -> None:
    """Print a model's KV cache report, with the plan or the outcome of a rebuild if it has one."""
    rows: list[Row] = [
        ("model", report["model"]),
        ("state", f"{report['state']}, at revision {report['revision']}"),
    ]
    if task := purpose.pooling_task(report):
        rows.append(("task", task))
    if report.get("weight_formats"):  # An older server gives no such field.
        rows.append(("weights", _weights(report)))
    if adapter_bytes := report.get("adapter_bytes"):
        rows.append(("adapters", f"{size(adapter_bytes)}, with their working memory"))
    rows += offload.size_rows(report) + _size_rows(report) + _speculation_rows(report)
    for replica in report["replicas"]:
        rows += _replica_rows(replica)
    if report["host_cache"]:
        rows += [_host_tier_row(report, tier) for tier in report["host_cache"]["tiers"]]
    if drift := report["config_drift"]:
        edits = [f"remove {key}" if value is None else f"{key}: {value}" for key, value in drift.items()]
        rows.append(("to keep it", ", ".join(edits)))
    if plan := report.get("plan"):
        rows += [BLANK_ROW, ("dry run", "nothing has changed; it would become")]
        rows += offload.planned_rows(report) + _size_rows(plan) + _speculation_rows(plan)
        evicted = plan["evicted_tokens"]
        snapshots = plan.get("evicted_snapshots")
        rows.append(("evicting", _contents(plan, full=evicted["full"], window=evicted["swa"], snapshots=snapshots)))
    elif "status" in report:
        outcome = f"{report['status']}: {report['error']}" if report["error"] else report["status"]
        rows.append(("rebuild", outcome))
    print_table(rows)


def preview(checked: Json) -> None:
    """Print what `muntin check` found for each model."""
    rows: list[Row] = []
    for report in checked["models"]:
        if rows:
            rows.append(BLANK_ROW)
        rows.append(("model", report["model"]))
        if task := purpose.pooling_task(report):
            rows.append(("task", task))
        if report["geometry"]:
            rest = "working memory" if task else "the cache"
            others = ["adapters"] * bool(report["adapter_bytes"]) + ["the drafter"] * bool(report["drafter"])
            rest = f"{', '.join(others)} and {rest}" if others else rest
            rows.append(("weights", f"{_weights(report)}; with {rest}, {size(report['device_bytes'])} of each device"))
            rows += offload.size_rows(report) + _size_rows(report) + _speculation_rows(report)
        rows += [("adapter", purpose.adapter(adapter)) for adapter in report["adapters"]]
        rows += [("note", note) for note in report["notes"]]
        if report["error"]:
            rows.append(("error", report["error"]))
    print_table(rows)


def _weights(report: Json) -> str:
    return f"{size(report['weight_bytes'])} in {', '.join(report['weight_formats'])}"


def _speculation_rows(report: Json) -> list[Row]:
    rows: list[Row] = [("speculation", text)] if (text := purpose.speculation(report)) else []
    if drafter := report.get("drafter"):
        parts = {"weights": "weight_bytes", "working memory": "working_bytes", "cache": "cache_bytes"}
        sizes = [f"{size(drafter[key])} of {label}" for label, key in parts.items() if drafter[key]]
        rows.append(("drafter", ", ".join(sizes)))
    return rows


def _size_rows(report: Json) -> list[Row]:
    """Return the rows on the sizes of the pools and of the batch, from a cache report or a dry run's plan."""
    geometry = report["geometry"]
    if not geometry:
        return [("geometry", "none: the model cannot be placed")]
    if pooling := POOLING_TASKS.get(report.get("task") or ""):
        return [
            ("cache", f"none: {pooling.noun} has no KV cache"),
            ("batch", "{max_running_requests:,} inputs, {requested_prefill_tokens:,} tokens".format(**report)),
        ]
    window = "{swa_num_tokens:,} tokens in {num_swa_pages:,} pages, ratio {swa_full_tokens_ratio:.3g}".format(
        **geometry
    )
    reason = _PREFILL_LIMIT_REASONS[report["prefill_limiting_reason"]].format(**report)
    if report.get("prefill_may_grow") and report["prefill_limiting_reason"] == "requested_limit":
        reason = "the default, which may grow"
    of_dtype = f" of {report['kv_cache_dtype']}" if report.get("kv_cache_dtype") else ""
    rows: list[Row] = [
        ("cache", f"{size(geometry['bytes'])}{of_dtype}, in pages of {geometry['page_size']} tokens"),
        ("full pool", f"{geometry['num_tokens']:,} tokens"),
        ("window pool", f"{window} ({report['swa_capacity_source']})" if geometry["num_swa_pages"] else "none"),
    ]
    if slots := geometry.get("num_state_slots"):
        rows.append(("state pool", f"{slots:,} slots of {size(geometry['state_slot_bytes'])}"))
    if "elastic" in report:
        rows.append(("elastic", "yes: the sizes follow demand" if report["elastic"] else "no: the sizes are fixed"))
    running = report["max_running_requests"]
    rows += [
        ("batch", f"{running} request{'s' * (running != 1)}"),
        ("prefill limit", f"{report['effective_prefill_tokens']:,} tokens: {reason}"),
    ]
    if host_cache := report.get("host_cache"):
        rows.append(("host cache", f"{size(host_cache['bytes'])} for each replica"))
    return rows


def _replica_rows(replica: Json) -> list[Row]:
    rows: list[Row] = [
        (replica["id"], f"{replica['running']} running, {replica['waiting']} waiting{last_load(replica)}")
    ]
    for pool, label in _POOL_LABELS.items():
        pages = replica.get(pool, {})
        if any(pages.values()):
            rows.append((label, "{locked:,} locked, {cached:,} cached, {free:,} free".format(**pages)))
        if (demand := replica.get("demand")) and demand["prompt_tokens"] and demand[pool]:
            rows += _demand_rows(demand[pool], prompt_tokens=demand["prompt_tokens"])
    rows += offload.traffic_rows(replica)
    if replica["waits_for"]:
        rows.append(("  waits for", replica["waits_for"]))
    return rows


def _demand_rows(pool: Json, prompt_tokens: int) -> list[Row]:
    """Return what requests have asked of one pool since its replica started, and what a larger one would have saved."""
    preemptions = pool["preemptions"]
    totals = [
        f"{pool['hit_tokens']:,} of {prompt_tokens:,} prompt tokens hit",
        f"{pool['evicted_pages']:,} evicted",
        f"{preemptions:,} preemption{'s' * (preemptions != 1)}",
    ]
    rows: list[Row] = [("    so far", ", ".join(totals))]
    savings, most = [], 0
    for step in pool["would_save"]:
        if step["tokens"] > most:  # A size that saves no more than a smaller one is left out.
            most = step["tokens"]
            savings.append(f"{most:,} tokens with {size(step['more_bytes'])} more")
    if savings:
        rows.append(("    would save", ", ".join(savings)))
    return rows


def _contents(report: Json, full: int, window: int, snapshots: int | None) -> str:
    """Put an amount of each pool into words. The report's geometry says whether the model has a state pool."""
    if snapshots or (report["geometry"] or {}).get("num_state_slots"):
        return f"{full:,} full tokens and {snapshots:,} snapshot{'s' * (snapshots != 1)}"
    return f"{full:,} full and {window:,} window tokens"


def _host_tier_row(report: Json, tier: Json) -> Row:
    held = _contents(report, full=tier["num_tokens"], window=tier["swa_num_tokens"], snapshots=tier.get("snapshots"))
    return f"host tier on {tier['node'][:8]}", f"{size(tier['used_bytes'])}: {held}"
