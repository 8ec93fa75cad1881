"""Downloads and checks models and their adapters without Ray, for `muntin pull` and before `muntin serve` starts."""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cluster import hub
from cluster.cli import views
from cluster.cli.exits import CommandError, ExitCode, printable, say
from cluster.config import AdapterConfig, ClusterConfig, ModelConfig
from cluster.control.file_checks import resolve, unless_files_stall
from cluster.hub_client import unless_stalled
from cluster.serving.text_files import check_text_files
from workers.model.description import ModelDescription, ModelError
from workers.model.lora import AdapterSpec


@dataclass(frozen=True)
class PulledModel:
    source: hub.ModelSource
    can_chat: bool
    adapter_folders: dict[str, Path]  # by name


def pull(model: ModelConfig, stall_seconds: float) -> PulledModel:
    """Fetch and check all of a model's files, and those of its drafter and adapters. A fault raises `CommandError`."""
    try:
        source = unless_files_stall(model, stall_seconds, lambda: resolve(model).fetch())
        with ProcessPoolExecutor(1) as checker:  # The launcher lives on, and should not hold on to transformers.
            template_error = checker.submit(check_text_files, source).result()
    except ValueError as error:
        raise CommandError(ExitCode.FAILED, f"model {model.name!r}: {error}") from None
    if template_error:
        say(f"Warning: {model.name} will refuse chats, since {template_error}")
    return PulledModel(
        source=source,
        can_chat=source.has_chat_template and not template_error and not source.description.pooler,
        adapter_folders=_pull_adapters(model, source.description, stall_seconds),
    )


def pull_all(config: ClusterConfig, as_json: bool) -> None:
    """Pull every model, and print where each is. One that fails does not hold up the others, and is raised last."""
    reports = []
    for model in config.models:
        if not as_json:
            say(f"Fetching {model.name}")
        report: views.Json = {"model": model.name, "path": None, "commit": None, "adapters": [], "error": None}
        try:
            pulled = pull(model, config.load_timeout)
        except CommandError as error:
            report["error"] = str(error)
        else:
            report |= {"path": str(pulled.source.path), "commit": pulled.source.commit}
            report["adapters"] = [{"name": name, "path": str(path)} for name, path in pulled.adapter_folders.items()]
            paths = {model.name: pulled.source.path} | pulled.adapter_folders
            if drafter := pulled.source.drafter:
                report["drafter"] = {"path": str(drafter.path), "commit": drafter.commit}
                paths[f"The drafter of {model.name}"] = drafter.path
            if not as_json:
                for name, path in paths.items():
                    print(printable(f"{name} is checked, and is at {path}"), flush=True)
        reports.append(report)
    if as_json:
        views.print_json({"models": reports})
    if errors := [report["error"] for report in reports if report["error"]]:
        raise CommandError(ExitCode.FAILED, "\n".join(errors))


def _pull_adapters(model: ModelConfig, base: ModelDescription, stall_seconds: float) -> dict[str, Path]:
    """Return each adapter's folder. One that fails does not hold up the others, and is raised last."""
    folders, faults = {}, []
    for adapter in model.adapters:
        try:
            spec = unless_stalled(adapter.location, stall_seconds, partial(_download_adapter, adapter, base))
            folders[adapter.name] = spec.file.parent
        except ModelError as error:
            faults.append(f"model {model.name!r}, adapter {adapter.name!r}: {error}")
    if faults:
        raise CommandError(ExitCode.FAILED, "\n".join(faults))
    return folders


def _download_adapter(adapter: AdapterConfig, base: ModelDescription) -> AdapterSpec:
    return hub.resolve_adapter(adapter.location, adapter.model_revision, base).fetch()
