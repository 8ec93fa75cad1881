"""Prints the state of a server and of its models. A field that is read with `get` is one that an older server lacks."""

from cluster.cli.exits import printable
from cluster.cli.views import Json, purpose
from cluster.cli.views.tables import Row, ago, last_load, print_table, size

RECENT_EVENTS = 8

NAME_COLUMNS = 36
"""The models' states line up after their names, except for a name that is longer than this."""


def cluster(report: Json) -> None:
    """Print the devices, the models and the recent events, after any nodes or gateways that need attention."""
    notes = [
        f"Node {node['id'][:8]} is {node['state']}."
        for node in report["nodes"]
        if node.get("state", "ready") != "ready"
    ]
    if (gateways := report.get("gateways")) and gateways["configured"] > 1:
        notes.append(f"{gateways['ready']} of {gateways['configured']} gateways are ready.")
    if notes:
        print(*notes, sep="\n", end="\n\n")
    print_table(map(_device_row, report["devices"]), headers=("device", "memory", "models"))
    for node in report["nodes"]:
        if offloaded := node.get("offloaded_bytes"):
            memory = f"{size(offloaded)} of {size(node['memory_bytes'])}"
            print(f"Node {node['id'][:8]} keeps {memory} of host memory for what models offload.")
    print()
    longest_name = max((len(entry["name"]) for entry in report["models"]), default=0)
    for entry in report["models"]:
        model(entry, name_width=min(longest_name, NAME_COLUMNS))
    if events := report["events"][-RECENT_EVENTS:]:
        print()
        print_table(map(_event_row, events), headers=("when", "event"))


def model(report: Json, name_width: int = 0) -> None:
    """Print a line with a model's state, and below it whatever there is to say of its work and its replicas."""
    facts = [report["state"], *(key for key in ("pinned", "elastic", "added") if report.get(key))]
    facts.append(f"used {ago(report['last_used'])}" if report["last_used"] else "never used")
    print(printable(f"{report['name']:{name_width}}  {', '.join(facts)}"))
    details = [
        ("task", purpose.pooling_task(report)),
        ("speculates", purpose.speculation(report)),
        ("error", report["error"]),
        ("why", report.get("why_unloaded")),
        ("progress", report.get("progress") and progress_text(report["progress"])),
        ("requests", _requests(report)),
        ("speed", _speed(report.get("traffic") or {})),
        ("drafts", _drafts(report.get("traffic") or {})),
        ("replicas", _shortfall(report)),
        ("scaling", _scaling(report)),
        *((replica["id"], _replica(replica)) for replica in report["replicas"]),
        *(("adapter", purpose.adapter(adapter)) for adapter in report.get("adapters", ())),
    ]
    if rows := [(f"  {label:10}", text) for label, text in details if text]:
        print_table(rows)


def progress_text(progress: Json) -> str:
    """Say what a load is doing, as in `downloading, 1.2 GiB of 3.2 GiB (38%)`."""
    phase: str = progress["phase"].replace("_", " ")
    done, total = progress["done_bytes"], progress["total_bytes"]
    if not total or progress["phase"] == "warming_up":
        return phase
    return f"{phase}, {size(done)} of {size(total)} ({100 * done // total}%)"


def _requests(report: Json) -> str:
    """Count a model's requests. Some that are in flight are at no replica, as during a load."""
    replicas = [replica for replica in report["replicas"] if replica["state"] != "loading" and "running" in replica]
    counts = [f"{sum(each[key] for each in replicas):,} {key}" for key in ("running", "waiting")] if replicas else []
    if in_flight := (report.get("traffic") or {}).get("requests_in_flight"):
        counts.append(f"{in_flight:,} in flight")
    return ", ".join(counts)


def _speed(traffic: Json) -> str:
    parts = []
    if rate := traffic.get("tokens_per_second"):
        parts.append(f"{rate:,.{0 if rate >= 10 else 1}f} tokens/s")
    if seconds := traffic.get("time_to_first_token_seconds"):
        parts.append(f"first token in {_duration(seconds)}")
    if seconds := traffic.get("time_per_output_token_seconds"):
        parts.append(f"{_duration(seconds)} per output token")
    return ", ".join(parts)


def _drafts(traffic: Json) -> str:
    rate, share = traffic.get("draft_acceptance_rate"), traffic.get("drafted_output_share")
    return "" if rate is None or share is None else f"{rate:.0%} accepted, which made {share:.0%} of the output"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 0.9995 else f"{1000 * seconds:.{0 if seconds >= 0.01 else 1}f} ms"


def _shortfall(report: Json) -> str:
    if not (reason := report.get("shortfall")):
        return ""
    present = sum(replica["state"] in ("loading", "ready") for replica in report["replicas"])
    count = f"{present} of {report['configured_replicas']}"
    return count if report["error"] and report["error"] in reason else f"{count}: {reason}"


def _scaling(report: Json) -> str:
    """Say how many replicas demand asks for, if the model may have more than its `replicas`."""
    most = report.get("max_replicas")
    if not most or most == report["configured_replicas"]:
        return ""
    if not report["replicas"]:
        return f"from {report['configured_replicas']} to {most} replicas"
    return f"{report['wanted_replicas']} of at most {most} replicas wanted"


def _replica(replica: Json) -> str:
    return f"{replica['state']} on {', '.join(replica['devices'])}{last_load(replica)}"


def _device_row(device: Json) -> Row:
    memory = f"{size(device['used_bytes'])} of {size(device['memory_bytes'])}"
    if in_transit := device.get("in_transit_bytes"):
        memory += f", {size(in_transit)} in transit"
    fault = device.get("error")
    return device["id"], memory, f"unusable: {fault}" if fault else ", ".join(device["models"])


def _event_row(event: Json) -> Row:
    subject = f"{event['model']} {event['kind']}" if event["model"] else event["kind"]
    return ago(event["time"]), f"{subject}: {event['message']}"
