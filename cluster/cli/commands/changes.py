"""The subcommands that change a running server's configuration, and the one that prints it."""

import os
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from cluster.cli.commands.calling import DEFAULT_URL, AdminKey, AsJson, Url, controlling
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
    base_model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Add MODEL as a LoRA adapter of this model, with --name and --model-revision as its only keys. "
            "By default it is a model of its own.",
        ),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="With --base-model, take the place of an adapter that has the same name.")
    ] = False,
    ignore_room: IgnoreRoom = False,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Add a model or an adapter to a running server.

    The server checks its files first. A model is loaded on first use, or at once with --pinned. An adapter joins its
    base model, which is not reloaded. To keep either beyond a restart, save the output of `muntin config`.
    """
    from cluster.cli import flags, targets
    from cluster.cli.views import changes

    if replace and base_model is None:
        raise typer.BadParameter("it goes with --base-model", param_hint="--replace")
    if ignore_room and base_model is not None:
        raise typer.BadParameter("it does not go with --base-model", param_hint="--ignore-room")
    with controlling(url, admin_key, as_json) as server:
        line = flags.parse(words)
        if base_model is None:
            model = targets.model_to_add(line)
            _say_that_it_waits(f"Checking {model.name}", as_json)
            report = server.call("/v1/models", body=model.as_written(), query=_room_query(ignore_room))
            show(report, changes.added, as_json)
        else:
            adapter = targets.adapter_to_add(line)
            _say_that_it_waits(f"Checking {adapter.name}", as_json)
            body = adapter.as_written() | {"base_model": base_model, "replace": replace}
            show(server.call("/v1/adapters", body=body), changes.added_adapter, as_json)


def remove(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name of a model or of an adapter.")],
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Remove a model or an adapter from a running server.

    Running requests get time to finish, and the files stay on disk. A model's adapters go with it.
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

    The file has the models and adapters that were added, and the sizes that were rebuilt. `muntin serve`, `check` and
    `apply` read it.
    """
    from cluster.cli.views import changes

    with controlling(url, admin_key, as_json) as server:
        show(server.call("/v1/config", query={"with_address": "true"}), changes.config_file, as_json)


def _room_query(ignore_room: bool) -> dict[str, str]:
    return {"ignore_room": "true"} if ignore_room else {}


def _say_that_it_waits(text: str, as_json: bool) -> None:
    if not as_json:
        say(text)
