"""Prints a server's configuration, and what a change has done to it."""

import typer
import yaml

from cluster.cli.exits import printable
from cluster.cli.views import Json
from cluster.cli.views.tables import print_table
from cluster.serve_file import DEFAULT_ADDRESS


def added(report: Json) -> None:
    outlook = "It is pinned, and `muntin status` shows its load." if report["pinned"] else "It loads on first use."
    print(printable(f"Added {report['name']}. {outlook}"))


def added_adapter(report: Json) -> None:
    print(printable(f"Added {report['name']} to {report['base_model']}. Clients send its name as the model."))


def removed(report: Json) -> None:
    print(printable(f"Removed {report['id']}."))


def applied(report: Json) -> None:
    """Print a row for each model, adapter and cluster key that a file has changed, and for what it has left alone."""

    def subjects(verb: str) -> list[str]:
        adapters = report.get("adapters", {}).get(verb, ())  # An older server gives no such field.
        return [*report[verb], *(f"adapter {name}" for name in adapters)]

    rows = [(verb, name) for verb in ("added", "changed", "removed") for name in subjects(verb)]
    rows += [("set", key) for key in report["keys"]]
    if not rows:
        summary = report["summary"]  # The file may still have taken over a model that was added.
        print(printable(f"{summary[0].upper()}{summary[1:]}."))
    rows += [("kept", f"{name}, which was added at run time") for name in subjects("kept")]
    if rows:
        print_table(rows)


def config_file(report: Json) -> None:
    """Print the live configuration as a file of the short form. It is UTF-8 in any locale, as YAML must be."""
    keys = {key: value for key, value in report.items() if value not in (None, DEFAULT_ADDRESS.get(key))}
    keys["models"] = keys.pop("models")
    typer.echo("# Muntin's own keys. Serve's, such as TLS, route_prefix and runtime_env, are not here.")
    typer.echo(yaml.safe_dump(keys, sort_keys=False, allow_unicode=True, encoding="utf-8"), nl=False)
