"""`muntin serve`: a Serve config on a Ray of its own, which ends when this process does."""

import json
import os
import shlex
import signal
import socket
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import yaml

from cluster import hub, local_ray
from cluster.cli.exits import CommandError, Exit
from cluster.cli.text_files import check_text_files
from cluster.config import ConfigError, ModelConfig
from cluster.hub_client import unless_stalled
from cluster.serve_file import ServeFile

POLL_SECONDS = 0.25


def launch(file: ServeFile) -> None:
    """Returns after Ctrl-C."""
    _check_port(file.http["host"], file.http["port"])
    for entry, model in zip(file.application["args"]["models"], file.config.models, strict=True):
        entry.update(name=model.name, model=model.location)  # while `~` still means the user's home
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory(prefix="muntin-") as home:
        example = _example(file, _download_pinned(file))
        os.environ.update(local_ray.THRIFTY | os.environ | local_ray.environment(Path(home)))
        try:
            _deploy(file, Path(home) / "serve.yaml")
            _wait_until_ready(file)
            print(f"\nMuntin is ready, and its dashboard is at {_url(file)}/dashboard. Try:\n\n{example}\n", flush=True)
            while True:
                signal.pause()
        finally:
            _shut_down()


def _download_pinned(file: ServeFile) -> set[str]:
    """Here, where progress bars can be seen, and where a fault costs no start of Ray. Returns those that can chat."""
    chatting = set()
    for model in (model for model in file.config.models if model.pinned):
        print(f"Fetching {model.name}", flush=True)
        try:
            source = unless_stalled(model.location, file.config.load_timeout, partial(_download, model))
            with ProcessPoolExecutor(1) as checker:  # this process stays, and should not hold on to transformers
                template_error = checker.submit(check_text_files, source).result()
        except ValueError as error:
            raise CommandError(Exit.FAILED, f"model {model.name!r}: {error}") from None
        if template_error:
            print(f"Warning: {model.name} will refuse chats, since {template_error}", flush=True)
        elif source.has_chat_template:
            chatting.add(model.name)
    return chatting


def _download(model: ModelConfig) -> hub.Source:
    return hub.resolve(model.location, model.model_revision).fetch()


def _check_port(host: Any, port: Any) -> None:
    try:
        socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError, TypeError, ValueError) as error:
        raise ConfigError(f"http_options: cannot listen on host {host!r}, port {port!r}: {error}") from None


def _deploy(file: ServeFile, copy: Path) -> None:
    import ray
    from ray import serve
    from ray.serve import scripts
    from ray.serve.schema import ServeDeploySchema

    schema = ServeDeploySchema.model_validate(file.document)
    copy.write_text(yaml.safe_dump(file.document))
    print("Starting Ray", flush=True)
    ray.init(address="local", namespace="serve", include_dashboard=False)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has put its own there
    serve.start(  # as `serve run` is about to, which cannot be told to log less
        proxy_location=schema.proxy_location,
        http_options=schema.http_options.model_dump(),
        grpc_options=schema.grpc_options.model_dump(),
        logging_config=schema.logging_config or {"log_level": "WARNING"},
        controller_options=schema.controller_options,
        tracing_config=schema.tracing_config,
    )
    scripts.run.main([str(copy), "--non-blocking"], standalone_mode=False)


def _wait_until_ready(file: ServeFile) -> None:
    import ray
    from ray import serve

    from cluster.identity import NAMESPACE, Identity, code_version

    name = file.application.get("name", "default")
    while (status := serve.status().applications.get(name)) is None or status.status != "RUNNING":
        if status and status.status == "DEPLOY_FAILED":
            raise CommandError(Exit.FAILED, status.message)
        time.sleep(POLL_SECONDS)
    controller: Any = ray.get_actor(Identity(name, code_version()).controller, NAMESPACE)
    print("Loading. The first start on a machine also compiles the CPU kernels.", flush=True)
    while True:
        pinned = [model for model in ray.get(controller.call.remote("cluster"))["models"] if model["pinned"]]
        if failures := [f"model {model['name']!r}: {model['error']}" for model in pinned if model["error"]]:
            raise CommandError(Exit.FAILED, "\n".join(failures))
        if all(model["state"] == "ready" for model in pinned):
            return
        time.sleep(POLL_SECONDS)


def _url(file: ServeFile) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(file.http["host"], file.http["host"])
    prefix = (file.application.get("route_prefix") or "").rstrip("/")
    return f"http://{f'[{host}]' if ':' in host else host}:{file.http['port']}{prefix}"


def _example(file: ServeFile, chatting: set[str]) -> str:
    model = max(file.config.models, key=lambda model: (model.name in chatting, model.pinned))
    chats = model.name in chatting
    question = {"messages": [{"role": "user", "content": "Hello!"}]} if chats else {"prompt": "Once upon a time"}
    url = f"{_url(file)}/v1/{'chat/' * chats}completions"
    body = json.dumps({"model": model.name, **question, "max_tokens": 32})
    key = ' -H "Authorization: Bearer ${MUNTIN_API_KEYS%%,*}"' if os.environ.get("MUNTIN_API_KEYS") else ""
    return f"  curl {shlex.quote(url)} -H 'Content-Type: application/json'{key} -d {shlex.quote(body)}"


def _shut_down() -> None:
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.SIG_IGN)
    started = psutil.Process().children(recursive=True)
    if "ray" in sys.modules:
        sys.modules["ray"].shutdown()
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(started, timeout=5)
