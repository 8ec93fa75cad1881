"""The subcommands that look at a running server, and use the models that it has."""

from contextlib import nullcontext
from typing import Annotated, Any

import typer

from cluster.cli.commands.calling import DEFAULT_URL, AdminKey, AsJson, Model, Url, controlling, reporting_server_errors
from cluster.cli.conversation import converse
from cluster.cli.server import ServerClient
from cluster.cli.views import show

OnlyModel = Annotated[str | None, typer.Argument(metavar="NAME", help="The model's name. By default the only one.")]

_NOT_FIELDS_OF_A_REBUILD = ("cancel", "url", "admin_key", "as_json")


def status(url: Url = DEFAULT_URL, admin_key: AdminKey = None, as_json: AsJson = False) -> None:
    """Show devices, models, queues, speed and events."""
    from cluster.cli.views.status import cluster

    with controlling(url, admin_key, as_json) as server:
        show(server.call("/v1/cluster"), cluster, as_json)


def load(name: Model, url: Url = DEFAULT_URL, admin_key: AdminKey = None, as_json: AsJson = False) -> None:
    """Load a model, evicting others if need be."""
    from cluster.cli import load_progress
    from cluster.cli.views.status import model

    with controlling(url, admin_key, as_json) as server:
        with nullcontext() if as_json else load_progress.following(server, name):
            report = server.call("/v1/models/load", body={"model": name})
        show(report, model, as_json)


def unload(name: Model, url: Url = DEFAULT_URL, admin_key: AdminKey = None, as_json: AsJson = False) -> None:
    """Unload a model once its running requests have finished."""
    from cluster.cli.views.status import model

    with controlling(url, admin_key, as_json) as server:
        show(server.call("/v1/models/unload", body={"model": name}), model, as_json)


def cache(model: OnlyModel = None, url: Url = DEFAULT_URL, admin_key: AdminKey = None, as_json: AsJson = False) -> None:
    """Show a model's KV cache and expert slots."""
    from cluster.cli.views.cache import cache as view

    with controlling(url, admin_key, as_json) as server:
        show(server.call("/v1/cache/status", query={"model": model} if model else None), view, as_json)


def _read_tokens(text: str) -> int:
    from cluster.config import expand_multiplier

    try:
        return int(expand_multiplier(text))
    except ValueError:
        raise typer.BadParameter(f"{text!r} is no number of tokens, such as 4096 or 4K") from None


def _new_size(what: str, **keywords: Any) -> Any:
    return typer.Option(metavar="N", help=f"{what} By default it keeps the rule that set it.", **keywords)


def rebuild(
    context: typer.Context,
    model: OnlyModel = None,
    num_tokens: Annotated[
        int | None,
        _new_size("The full pool's size in tokens. The cache then stops following demand.", parser=_read_tokens),
    ] = None,
    num_pages: Annotated[int | None, _new_size("The same in pages.")] = None,
    swa_num_tokens: Annotated[int | None, _new_size("The window pool's size in tokens.", parser=_read_tokens)] = None,
    num_swa_pages: Annotated[int | None, _new_size("The window pool's size in pages.")] = None,
    swa_full_tokens_ratio: Annotated[float | None, _new_size("The window pool's size over the full pool's.")] = None,
    num_state_slots: Annotated[int | None, _new_size("The state pool's size in slots.")] = None,
    moe_cache_size: Annotated[
        int | None, _new_size("The expert slots of a MoE model on each device, which share memory with the pools.")
    ] = None,
    max_prefill_length: Annotated[
        int | None, _new_size("The most prompt tokens in one step.", parser=_read_tokens)
    ] = None,
    elastic: Annotated[
        bool | None,
        typer.Option(
            "--elastic/--no-elastic",
            help="Let the present sizes follow demand, or fix them. Neither goes with a size. By default a cache "
            "follows demand until its full pool is given a size.",
        ),
    ] = None,
    mode: Annotated[
        str,
        typer.Option(
            help="If running requests hold too many pages, `wait` lets them finish and `preempt` queues the newest "
            "again. `if_idle` refuses while any request is in flight."
        ),
    ] = "wait",
    timeout: Annotated[float, typer.Option(help="The seconds after which the rebuild is given up.")] = 300,
    if_revision: Annotated[
        int | None, typer.Option(help="Refuse unless the cache is at this revision. By default any will do.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan and change nothing.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Roll back the rebuild that is under way.")] = False,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Resize a model's KV cache or expert slots while it serves."""
    from cluster.cli.views.cache import cache as view

    path = "/v1/cache/rebuild"
    fields = {name: value for name, value in context.params.items() if name not in _NOT_FIELDS_OF_A_REBUILD}
    if cancel:
        for option in context.command.params:
            is_changed = fields.get(option.name or "", option.default) != option.default
            if is_changed and option.name != "model":
                flag = " or ".join([option.opts[0], *option.secondary_opts])
                raise typer.BadParameter(f"it does not go with {flag}", param_hint="--cancel")
        path, fields = f"{path}/cancel", {"model": model}
    # An older server refuses a field that it does not know, even if that is null.
    given = {name: value for name, value in fields.items() if value is not None}
    with controlling(url, admin_key, as_json) as server:
        show(server.call(path, body=given), view, as_json)


def chat(
    model: Annotated[
        str | None, typer.Argument(metavar="NAME", help="The model's name. By default the first that generates.")
    ] = None,
    message: Annotated[
        str | None,
        typer.Option("--message", "-m", help="Send only this. By default each line of input is a turn, until /bye."),
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(help="The most tokens in a reply. By default the server decides.")
    ] = None,
    temperature: Annotated[float, typer.Option(help="How random the reply is. 0 takes the likeliest tokens.")] = 0.7,
    url: Url = DEFAULT_URL,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="An API key. By default the first in MUNTIN_API_KEYS.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Talk to a model."""
    with reporting_server_errors(url, as_json):
        server = ServerClient.for_inference(url, api_key)
        options = {"max_tokens": max_tokens, "temperature": temperature}
        converse(server, model=model, message=message, options=options, as_json=as_json)
