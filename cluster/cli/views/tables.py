"""What the views share: aligned columns, and the wording of sizes and times."""

import os
import sys
import time
from collections.abc import Iterable

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from cluster.cli.exits import printable
from cluster.cli.views import Json

Row = tuple[str, ...]

BLANK_ROW = ("", "")


def print_table(rows: Iterable[Row], headers: Row = ()) -> None:
    """Print aligned columns without trailing spaces. A table without headers has two: labels and values."""
    columns = [Column(header, overflow="fold") for header in headers or BLANK_ROW]
    table = Table(*columns, box=None, pad_edge=False, show_header=bool(headers))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    has_width = sys.stdout.isatty() or "COLUMNS" in os.environ
    console = Console() if has_width else Console(width=10_000)  # A pipe gets each row on one line.
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def size(num_bytes: int) -> str:
    if 0 < num_bytes < 2**20:
        return f"{max(1, num_bytes / 2**10):.0f} KiB"
    if num_bytes >= 2**40:
        return f"{num_bytes / 2**40:.2f} TiB"
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.0f} MiB"


def ago(moment: float) -> str:
    """Say how long ago `moment` was, in the largest unit that fits."""
    seconds = max(0, time.time() - moment)
    for unit, unit_seconds in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= unit_seconds:
            return f"{seconds // unit_seconds:.0f} {unit} ago"
    return f"{int(seconds)} s ago"


def last_load(replica: Json) -> str:
    """Return how a replica was loaded, as the end of a line."""
    if replica.get("load_seconds") is None:
        return ""
    cached = "" if replica["weight_cache"] == "off" else f" (weight cache {replica['weight_cache']})"
    return f", loaded in {replica['load_seconds']:.1f} s{cached}"
