"""What the subcommands that call a server share: their options, and how they report a reply or a failure."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from cluster.cli import views
from cluster.cli.exits import CommandError, ExitCode, reporting_errors
from cluster.cli.server import ServerClient

DEFAULT_URL = "http://127.0.0.1:8000"

Model = Annotated[str, typer.Argument(metavar="NAME", help="The model's name.")]
Url = Annotated[str, typer.Option(envvar="MUNTIN_URL", help="The server's address.")]
AdminKey = Annotated[
    str | None,
    typer.Option("--admin-key", "--api-key", metavar="KEY", help="The admin key. By default MUNTIN_ADMIN_KEY."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


@contextmanager
def controlling(url: str, admin_key: str | None, as_json: bool) -> Iterator[ServerClient]:
    """Yield a client for the control routes, and report the errors of the block."""
    with reporting_server_errors(url, as_json):
        yield ServerClient.for_control(url, admin_key)


@contextmanager
def reporting_server_errors(url: str, as_json: bool) -> Iterator[None]:
    """Report errors as `reporting_errors` does. A reply of the wrong shape means that another server has the URL."""
    with reporting_errors():
        try:
            yield
        except (LookupError, TypeError, AttributeError):
            raise CommandError(ExitCode.NO_SERVER, f"{url} answers, but not as Muntin does.") from None
        except CommandError as failure:
            if as_json and failure.reply:
                views.print_json(failure.reply)
            raise
