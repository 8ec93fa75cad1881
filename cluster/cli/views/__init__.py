"""Prints the server's reports: through a view for people, or as JSON for scripts."""

import json
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]
View = Callable[[Json], None]


def show(report: Json, view: View, as_json: bool) -> None:
    if as_json:
        print_json(report)
    else:
        view(report)


def print_json(report: Json) -> None:
    print(json.dumps(report), flush=True)
