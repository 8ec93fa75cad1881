"""The subcommands that change a running server's configuration, and the one that prints it."""

import os
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from cluster.cli.commands.calling import DEFAULT_URL, AdminKey, AsJson, Model, Url, controlling
from cluster.cli.exits import reporting_errors, say
from cluster.cli.views import show
from cluster.local_ray import IMPORT_TIME

IgnoreRoom = Annotated[
    bool, typer.Option("--ignore-room", help="Accept a model that has no room yet, on a cluster that will grow.")
]


def add(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL",
            help="A hub id, or a folder or GGUF file that the server can read, with any of the keys below.",
        ),
    ],
    ignore_room: IgnoreRoom = False,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Add a model to a running server.

    The server checks its files first. It is loaded on first use, or at once with --pinned. To keep it beyond a
    restart, save the output of `muntin config`.
    """
    from cluster.cli import flags, targets
    from cluster.cli.views import changes

    with controlling(url, admin_key, as_json) as server:
        model = targets.model_to_add(flags.parse(words))
        _say_that_it_waits(f"Checking {model.name}", as_json)
        report = server.call("/v1/models", body=model.as_written(), query=_room_query(ignore_room))
        show(report, changes.added, as_json)


def remove(name: Model, url: Url = DEFAULT_URL, admin_key: AdminKey = None, as_json: AsJson = False) -> None:
    """Remove a model from a running server.

    Its running requests get drain_timeout to finish. Its files stay on disk.
    """
    from cluster.cli.views import changes

    with controlling(url, admin_key, as_json) as server:
        report = server.call(f"/v1/models/{quote(os.fsencode(name), safe='')}", method="DELETE")
        show(report, changes.removed, as_json)


def apply(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A config file, as `muntin serve` takes it.")],
    ignore_room: IgnoreRoom = False,
    url: Annotated[
        str | None, typer.Option(envvar="MUNTIN_URL", help="The server's address. By default the one in the file.")
    ] = None,
    admin_key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Apply a config file to a running server.

    Models whose keys are the same are not disturbed, and models that were added at run time stay. Paths in the file
    are the server's. If anything in the file is refused, nothing changes.
    """
    os.environ.update(IMPORT_TIME)
    from cluster import serve_file
    from cluster.cli.views import changes

    with reporting_errors():
        checked = serve_file.read(Path(os.path.expanduser(file)))
    with controlling(url or checked.url, admin_key, as_json) as server:
        _say_that_it_waits(f"Applying {file} to {server.url}", as_json)
        report = server.call(
            "/v1/config", method="PUT", body=checked.config.as_written(), query=_room_query(ignore_room)
        )
        show(report, changes.applied, as_json)


def config(url: Url = DEFAULT_URL, admin_key: AdminKey = None, as_json: AsJson = False) -> None:
    """Print a server's live configuration as a file.

    The file has the models that were added and the sizes that were rebuilt. `muntin serve`, `check` and `apply` read
    it.
    """
    from cluster.cli.views import changes

    with controlling(url, admin_key, as_json) as server:
        show(server.call("/v1/config", query={"with_address": "true"}), changes.config_file, as_json)


def _room_query(ignore_room: bool) -> dict[str, str]:
    return {"ignore_room": "true"} if ignore_room else {}


def _say_that_it_waits(text: str, as_json: bool) -> None:
    if not as_json:
        say(text)
