"""Words a model's task, speculation and adapters, for the views of a running server and for that of `muntin check`."""

from cluster.cli.tasks import POOLING_TASKS
from cluster.cli.views import Json
from cluster.cli.views.tables import size


def pooling_task(report: Json) -> str:
    """Describe an embedder or a reranker, as in `embed, 384 dimensions, ...`. Any other model gets an empty text."""
    if report.get("task") not in POOLING_TASKS:
        return ""
    parts = [report["task"]]
    if dimensions := report.get("dimensions"):
        parts.append(f"{dimensions:,} dimensions")
    if longest := report.get("max_model_len"):
        parts.append(f"inputs of up to {longest:,} tokens")
    return ", ".join(parts)


def speculation(report: Json) -> str:
    """Describe a model's speculation, as in `ngram, up to 15 tokens`. It is empty if the report has none."""
    if not (keys := report.get("speculation")):
        return ""
    if keys["method"] == "off":
        return "off"
    drafter = f" with {keys['model']}" if keys["model"] else ""
    count = keys["num_speculative_tokens"]
    return f"{keys['method']}{drafter}, up to {count} token{'s' * (count != 1)}"


def adapter(report: Json) -> str:
    """Describe an adapter, as in `sql: ready, rank 8, 2 MiB`. `muntin check` gives a state only to one that fails."""
    facts = [
        report.get("state", report["error"] and "failed"),
        report.get("added") and "added",
        report["rank"] and f"rank {report['rank']}",
        report["bytes"] and size(report["bytes"]),
    ]
    return ": ".join(filter(None, [report["name"], ", ".join(filter(None, facts)), report["error"]]))
