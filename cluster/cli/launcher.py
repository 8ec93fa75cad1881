"""`muntin serve`: runs a Serve config on a Ray cluster of its own, which ends when this process does."""

import os
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from cluster import local_ray
from cluster.cli import local_serve, server_keys
from cluster.cli.colours import without_colour
from cluster.cli.example_request import example_request
from cluster.cli.exits import CommandError, ExitCode
from cluster.cli.process_signals import Signals
from cluster.cli.pulling import pull
from cluster.cli.views import Json
from cluster.config import ConfigError
from cluster.keys_file import read_keys
from cluster.serve_file import ServeFile

POLL_SECONDS = 0.25
DISCONNECT_SECONDS = 0.5


def launch(file: ServeFile, read_again: Callable[[], ServeFile] | None = None, api_key: str | None = None) -> None:
    """Download the pinned models, start Ray, deploy, and serve until told to stop. SIGHUP applies `read_again()`.

    `api_key` is one that was given as a flag, which the example request is to send.
    """
    _check_port(file.http["host"], file.http["port"])
    if file.config.keys_path:
        read_keys(file.config.keys_path)
    signals = Signals()
    with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory(prefix="muntin-") as home:
        chat_models = _download_first(file, is_from_flags=read_again is None)
        key_option = server_keys.curl_option(api_key, Path(home), has_keys_file=bool(file.config.keys_file))
        os.environ.update(local_ray.THRIFTY | os.environ | local_ray.environment(Path(home)))
        try:
            local_serve.deploy(file, signals)
            controller, models = _wait_until_ready(file)
            example = example_request(file.url, models, chat_models, key_option)
            signals.is_serving = True
            print(f"\nMuntin is ready, and its dashboard is at {file.url}/dashboard. Try:\n\n{example}\n", flush=True)
            from cluster.cli.supervisor import Supervisor  # It imports Ray, which reads the environment above.

            Supervisor(file, controller, signals, read_again).run()
        finally:
            signals.ignore()
            _shut_down()


def _download_first(file: ServeFile, is_from_flags: bool) -> set[str]:
    """Download and check the pinned models, or the one that was typed, and return the names of those that can chat.

    Doing so before Ray starts lets the user see the progress bars, and learn of a fault without waiting for Ray.
    """
    chat_models = set()
    for model in file.config.models:
        if model.pinned or is_from_flags:
            print(f"Fetching {model.name}", flush=True)
            if pull(model, file.config.load_timeout).can_chat:
                chat_models.add(model.name)
    return chat_models


def _check_port(host: Any, port: Any) -> None:
    try:
        address = (host, int(port))
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server(address, family=family).close()
    except (OSError, OverflowError, TypeError, ValueError) as error:
        raise ConfigError(f"http_options: cannot listen on host {host!r}, port {port!r}: {error}") from None


def _wait_until_ready(file: ServeFile) -> tuple[Any, list[Json]]:
    """Wait until the pinned models and their adapters are ready. Return the controller, and its model reports."""
    import ray
    from ray import serve

    from cluster.identity import NAMESPACE, ActorNames, code_version

    name = file.application.get("name", "default")
    while (status := serve.status().applications.get(name)) is None or status.status != "RUNNING":
        if status and status.status == "DEPLOY_FAILED":
            raise CommandError(ExitCode.FAILED, without_colour(status.message))
        time.sleep(POLL_SECONDS)
    controller: Any = ray.get_actor(ActorNames(name, code_version()).controller, NAMESPACE)
    print("Loading. The first start on a machine also compiles the CPU kernels.", flush=True)
    while True:
        report = ray.get(controller.call.remote("cluster"))
        pinned = [model for model in report["models"] if model["pinned"]]
        awaited = {f"model {model['name']!r}": model for model in pinned}
        awaited |= {f"adapter {adapter['name']!r}": adapter for model in pinned for adapter in model["adapters"]}
        if failures := [f"{label}: {each['error']}" for label, each in awaited.items() if each["error"]]:
            raise CommandError(ExitCode.FAILED, "\n".join(failures))
        if all(each["state"] == "ready" for each in awaited.values()):
            return controller, report["models"]
        time.sleep(POLL_SECONDS)


def _shut_down() -> None:
    """Stop Ray and kill every process started from this one."""
    children = psutil.Process().children(recursive=True)

    def kill() -> None:
        for process in children:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    # This process leaves Ray first. Ray would then wait a second for each of its own, since they ignore SIGTERM.
    killer = threading.Timer(DISCONNECT_SECONDS, kill)
    killer.start()
    if "ray" in sys.modules:
        sys.modules["ray"].shutdown()
    killer.join()
    psutil.wait_procs(children, timeout=5)
