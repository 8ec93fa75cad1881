"""The `muntin` command. A subcommand's docstring is its text in `--help`.

Each subcommand imports what it needs when it runs, so that `--help` is quick.
"""

from typing import Annotated, Any

import typer

from cluster import __version__
from cluster.cli.commands import changes, local, operations
from cluster.cli.commands.key_flags import TakesKeys, TakesModelKeys

app = typer.Typer(
    epilog="`muntin COMMAND --help` describes a command's flags.\n\n"
    "Exit codes: 1 failed, 2 wrong input, 3 no server, 4 busy or stale.",
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"muntin {__version__}")
        raise typer.Exit


@app.callback()
def muntin(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Serve many language models on few devices."""


_PASS_ON_FLAGS: dict[str, Any] = {"ignore_unknown_options": True}

app.command(cls=TakesKeys, context_settings=_PASS_ON_FLAGS)(local.serve)
app.command(cls=TakesKeys, context_settings=_PASS_ON_FLAGS)(local.check)
app.command(cls=TakesKeys, context_settings=_PASS_ON_FLAGS)(local.pull)
app.command()(operations.status)
app.command()(operations.chat)
app.command(cls=TakesModelKeys, context_settings=_PASS_ON_FLAGS)(changes.add)
app.command()(changes.remove)
app.command()(changes.apply)
app.command()(changes.config)
app.command()(operations.load)
app.command()(operations.unload)
app.command()(operations.cache)
app.command()(operations.rebuild)
