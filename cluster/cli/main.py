"""The subcommands and their options. A command's docstring is its text in `--help`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cluster.cli.exits import CommandError, ExitCode, reporting_errors
from cluster.local_ray import IMPORT_TIME

if TYPE_CHECKING:
    from cluster.serve_file import ServeFile

app = typer.Typer(
    help="Serve many language models on few devices.",
    epilog="Exit codes: 1 failed, 2 wrong input, 3 no server, 4 busy or stale.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_TAKES_CONFIG_KEYS: dict[str, Any] = {
    "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True},
    "epilog": "After a model, any configuration key is a flag: --tensor-parallel-size 2 --swa-full-tokens-ratio 0.3",
}
DEFAULT_URL = "http://127.0.0.1:8000"

Target = Annotated[str, typer.Argument(help="A Serve config file, or a model's hub id, folder or GGUF file.")]
Model = Annotated[str, typer.Argument(help="The model's name.")]
OnlyModel = Annotated[str | None, typer.Argument(help="The model's name, if there are several.")]
Url = Annotated[
    str, typer.Option(envvar="MUNTIN_URL", help="The server. Keys are read from the same variables as its own.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the reply as JSON.")]
OptionalInt = Annotated[int | None, typer.Option()]


@app.command(**_TAKES_CONFIG_KEYS)
def serve(
    context: typer.Context,
    target: Target,
    host: Annotated[str | None, typer.Option(help="By default the file's, or 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default the file's, or 8000.")] = None,
) -> None:
    """Serve on a Ray of its own, until Ctrl-C."""
    os.environ.update(IMPORT_TIME)
    from cluster.cli import launcher, targets

    def read() -> "ServeFile":
        file = targets.read(target, context.args)
        if host:
            file.http["host"] = host
        if port:
            file.http["port"] = port
        return file

    with reporting_errors():
        launcher.launch(read(), read_again=read if targets.is_config_file(target) else None)


@app.command(**_TAKES_CONFIG_KEYS)
def check(
    context: typer.Context,
    target: Target,
    gpus: Annotated[int | None, typer.Option(min=0, max=64, help="Assume this many GPUs, not this machine's.")] = None,
    gpu_memory: Annotated[str | None, typer.Option(help="Of each of those; by default 80GiB.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check each model's files and print what it would get, downloading no weights."""
    os.environ.update(IMPORT_TIME)
    from cluster.cli import preview, show, targets

    with reporting_errors():
        file = targets.read(target, context.args)
        reports = preview.cache_reports(file.config, gpus, gpu_memory)
        show.reply({"models": reports}, show.preview, as_json)
        if failed := [repr(report["model"]) for report in reports if report["error"]]:
            raise CommandError(ExitCode.FAILED, f"These could not be served: {', '.join(failed)}")


@app.command()
def status(url: Url = DEFAULT_URL, as_json: AsJson = False) -> None:
    """Show devices, models and recent events."""
    _call_and_show(url, "/v1/cluster", view="cluster", as_json=as_json)


@app.command()
def load(model: Model, url: Url = DEFAULT_URL, as_json: AsJson = False) -> None:
    """Load a model, evicting others if need be, and show its progress."""
    from cluster.cli import load_progress, show
    from cluster.cli.server import ServerClient

    with _reporting_server_errors(url, as_json):
        server = ServerClient.for_control(url)
        with nullcontext() if as_json else load_progress.following(server, model):
            reply = server.call("/v1/models/load", body={"model": model})
        show.reply(reply, show.model, as_json)


@app.command()
def unload(model: Model, url: Url = DEFAULT_URL, as_json: AsJson = False) -> None:
    """Unload a model once its running requests have finished."""
    _call_and_show(url, "/v1/models/unload", view="model", as_json=as_json, body={"model": model})


@app.command()
def cache(model: OnlyModel = None, url: Url = DEFAULT_URL, as_json: AsJson = False) -> None:
    """Show a model's KV cache."""
    query = {"model": model} if model else None
    _call_and_show(url, "/v1/cache/status", view="cache", as_json=as_json, query=query)


@app.command()
def rebuild(
    context: typer.Context,
    model: OnlyModel = None,
    num_tokens: OptionalInt = None,
    num_pages: OptionalInt = None,
    swa_num_tokens: OptionalInt = None,
    num_swa_pages: OptionalInt = None,
    swa_full_tokens_ratio: Annotated[float | None, typer.Option()] = None,
    max_prefill_length: OptionalInt = None,
    mode: Annotated[str, typer.Option(help="wait, preempt or if_idle.")] = "wait",
    timeout: Annotated[float, typer.Option(help="Seconds.")] = 300,
    if_revision: OptionalInt = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan and change nothing.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Roll back the rebuild that is under way.")] = False,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Resize a model's KV cache while it serves."""
    # The other options have the names of the request's fields.
    fields = {name: value for name, value in context.params.items() if name not in ("cancel", "url", "as_json")}
    if not cancel:
        return _call_and_show(url, "/v1/cache/rebuild", view="cache", as_json=as_json, body=fields)
    for option in context.command.params:
        is_changed = fields.get(option.name or "", option.default) != option.default
        if is_changed and option.name != "model":
            raise typer.BadParameter(f"it does not go with {option.opts[0]}", param_hint="--cancel")
    _call_and_show(url, "/v1/cache/rebuild/cancel", view="cache", as_json=as_json, body={"model": model})


@app.command()
def chat(
    model: OnlyModel = None,
    message: Annotated[
        str | None, typer.Option("--message", "-m", help="Send this alone; else read lines until EOF.")
    ] = None,
    max_tokens: OptionalInt = None,
    temperature: Annotated[float, typer.Option()] = 0.7,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Talk to a model; by default the first."""
    from cluster.cli.conversation import converse
    from cluster.cli.server import ServerClient

    with _reporting_server_errors(url, as_json):
        server = ServerClient.for_inference(url)
        options = {"max_tokens": max_tokens, "temperature": temperature}
        converse(server, model=model, message=message, options=options, as_json=as_json)


def _call_and_show(
    url: str,
    path: str,
    view: str,
    as_json: bool,
    body: dict[str, Any] | None = None,
    query: dict[str, Any] | None = None,
) -> None:
    """Call a control route and print its reply. `view` names the function in `show` that prints it for people."""
    from cluster.cli import show
    from cluster.cli.server import ServerClient

    with _reporting_server_errors(url, as_json):
        reply = ServerClient.for_control(url).call(path, body=body, query=query)
        show.reply(reply, getattr(show, view), as_json)


@contextmanager
def _reporting_server_errors(url: str, as_json: bool) -> Iterator[None]:
    """Report errors as `reporting_errors` does. A reply of the wrong shape means that another server has the URL."""
    from cluster.cli import show

    with reporting_errors():
        try:
            yield
        except (LookupError, TypeError):
            raise CommandError(ExitCode.NO_SERVER, f"{url} answers, but not as Muntin does.") from None
        except CommandError as failure:
            if as_json and failure.reply:
                show.as_json(failure.reply)
            raise
