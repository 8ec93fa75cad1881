"""Words what a model keeps off its devices: the experts that have no slot, and HiSparse's compressed entries.

An older server gives none of these fields.
"""

from cluster.cli.views import Json
from cluster.cli.views.tables import Row, size

_TRAFFIC_LABELS = {"moe_cache": "  expert slots", "hisparse": "  hot buffers"}


def size_rows(report: Json) -> list[Row]:
    """Return the rows on the expert slots, the hot buffers, and the host memory behind them."""
    rows: list[Row] = []
    if experts := report.get("moe_cache"):
        slots = _slots(experts["slots"], experts)
        rows.append(("expert slots", f"{slots}, which are {size(experts['bytes'])} of the weights"))
    if hisparse := report.get("hisparse"):
        entries = f"{hisparse['device_buffer_size']:,} entries for each request"
        rows.append(("hot buffers", f"{entries}, in {size(hisparse['bytes'])} of the working memory"))
    if host_memory := _host_memory(report):
        rows.append(("host memory", host_memory))
    return rows


def planned_rows(report: Json) -> list[Row]:
    """Return the row on the expert slots that a dry run's plan has."""
    if not (experts := report.get("moe_cache")):
        return []
    return [("expert slots", _slots(report["plan"]["geometry"]["moe_cache_size"], experts))]


def traffic_rows(replica: Json) -> list[Row]:
    """Return what a replica's expert slots and hot buffers have served since it started."""
    rows: list[Row] = []
    for cache, label in _TRAFFIC_LABELS.items():
        if totals := replica.get(cache):
            rate = "" if totals["hit_rate"] is None else f" ({totals['hit_rate']:.1%})"
            hits = f"{totals['hits']:,} of {totals['hits'] + totals['misses']:,} lookups hit{rate}"
            rows.append((label, f"{hits}, {size(totals['fetched_bytes'])} fetched"))
    return rows


def _slots(count: int, experts: Json) -> str:
    if count == experts["experts"]:
        return f"all {count:,} experts"
    return f"{count:,} of {experts['experts']:,} experts"


def _host_memory(report: Json) -> str:
    """Say what one rank offloads. `muntin check` knows the number of ranks, so it also gives a replica's total."""
    contents = {"experts": report.get("moe_cache"), "compressed entries": report.get("hisparse")}
    amounts = {name: part["host_bytes"] for name, part in contents.items() if part and part["host_bytes"]}
    if not amounts:
        return ""
    text = " and ".join(f"{size(amount)} of {name}" for name, amount in amounts.items()) + " for each rank"
    if (total := report.get("offloaded_bytes", 0)) > max(amounts.values()):
        text += f"; {size(total)} for each replica"
    return text
