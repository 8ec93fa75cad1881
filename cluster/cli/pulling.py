"""Downloads and checks models without Ray, for `muntin pull` and before `muntin serve` starts."""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

from cluster import hub
from cluster.cli import views
from cluster.cli.exits import CommandError, ExitCode, printable, say
from cluster.config import ClusterConfig, ModelConfig
from cluster.hub_client import unless_stalled
from cluster.serving.text_files import check_text_files


@dataclass(frozen=True)
class PulledModel:
    source: hub.ModelSource
    can_chat: bool


def pull(model: ModelConfig, stall_seconds: float) -> PulledModel:
    """Fetch all of a model's files, and check its tensors and its tokenizer. A fault raises `CommandError`."""
    try:
        source = unless_stalled(model.location, stall_seconds, partial(_download, model))
        with ProcessPoolExecutor(1) as checker:  # The launcher lives on, and should not hold on to transformers.
            template_error = checker.submit(check_text_files, source).result()
    except ValueError as error:
        raise CommandError(ExitCode.FAILED, f"model {model.name!r}: {error}") from None
    if template_error:
        say(f"Warning: {model.name} will refuse chats, since {template_error}")
    return PulledModel(source=source, can_chat=source.has_chat_template and not template_error)


def pull_all(config: ClusterConfig, as_json: bool) -> None:
    """Pull every model, and print where each is. One that fails does not hold up the others, and is raised last."""
    reports = []
    for model in config.models:
        if not as_json:
            say(f"Fetching {model.name}")
        report: views.Json = {"model": model.name, "path": None, "commit": None, "error": None}
        try:
            source = pull(model, config.load_timeout).source
        except CommandError as error:
            report["error"] = str(error)
        else:
            report |= {"path": str(source.path), "commit": source.commit}
            if not as_json:
                print(printable(f"{model.name} is checked, and is at {source.path}"), flush=True)
        reports.append(report)
    if as_json:
        views.print_json({"models": reports})
    if errors := [report["error"] for report in reports if report["error"]]:
        raise CommandError(ExitCode.FAILED, "\n".join(errors))


def _download(model: ModelConfig) -> hub.ModelSource:
    return hub.resolve(model.location, model.model_revision, model.tokenizer_location).fetch()
