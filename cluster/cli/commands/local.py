"""The subcommands that work on this machine, and need no running server."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from cluster.cli.commands.calling import AsJson
from cluster.cli.exits import CommandError, ExitCode, reporting_errors
from cluster.local_ray import IMPORT_TIME

if TYPE_CHECKING:
    from cluster.serve_file import ServeFile

Target = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE|MODEL",
        help="A config file, or one model: a hub id, a folder or a GGUF file, with any of the keys below. "
        "--model MODEL works too.",
    ),
]


def serve(
    words: Target,
    host: Annotated[
        str | None,
        typer.Option(help="The address to listen on, or 0.0.0.0 for all. By default the file's, or 127.0.0.1."),
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The port to listen on. By default the file's, or 8000.")
    ] = None,
) -> None:
    """Serve a model or a config file until Ctrl-C.

    It starts a Ray of its own. SIGHUP applies the file again. SIGTERM and Ctrl-C let the open requests finish, and a
    second Ctrl-C ends them.
    """
    os.environ.update(IMPORT_TIME)
    from cluster.cli import colours, flags, launcher, server_keys, targets

    def read() -> "ServeFile":
        file = targets.config_for(line)
        if host:
            file.http["host"] = host
        if port:
            file.http["port"] = port
        return file

    with colours.only_where_wanted(), reporting_errors():
        line = flags.parse(words)
        server_keys.add_to_environment(line.api_keys)
        launcher.launch(
            read(),
            read_again=read if targets.is_config_file(line.target) else None,
            api_key=next(iter(line.api_keys), None),
        )


def check(
    words: Target,
    gpus: Annotated[
        int | None, typer.Option(min=0, max=64, help="Assume this many GPUs. By default, this machine's are used.")
    ] = None,
    gpu_memory: Annotated[str | None, typer.Option(help="The memory of each assumed GPU. By default 80GiB.")] = None,
    host_memory: Annotated[
        str | None,
        typer.Option(
            help="The main memory beside the assumed GPUs. By default, what models offload to it is not checked."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check models, and show the memory that each would get.

    It reads their settings, tokenizers and tensor headers, and downloads no weights but those of adapters.
    """
    os.environ.update(IMPORT_TIME)
    from cluster.cli import flags, preview, targets, views
    from cluster.cli.views import cache

    with reporting_errors():
        file = targets.config_for(flags.parse(words))
        reports = preview.cache_reports(file.config, gpus=gpus, gpu_memory=gpu_memory, host_memory=host_memory)
        views.show({"models": reports}, cache.preview, as_json)
        failed = [repr(report["model"]) for report in reports if report["error"]]
        failed += [repr(adapter["name"]) for report in reports for adapter in report["adapters"] if adapter["error"]]
        if failed:
            raise CommandError(ExitCode.FAILED, f"These could not be served: {', '.join(failed)}")


def pull(words: Target, as_json: AsJson = False) -> None:
    """Download and check models, so that they load offline.

    Given a file, it fetches all its models, pinned or not, with their adapters. It starts no Ray. The files go to the
    hub's cache on this machine, which HF_HOME names.
    """
    os.environ.update(IMPORT_TIME)
    from cluster.cli import flags, pulling, targets

    with reporting_errors():
        pulling.pull_all(targets.config_for(flags.parse(words)).config, as_json)
