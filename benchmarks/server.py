"""Plain `serve run`, kept to loopback, for the length of a benchmark."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import yaml

from benchmarks.client import call
from cluster import local_ray

SHIPPED = Path(__file__).parents[1] / "deploy" / "serve.yaml"
URL = "http://127.0.0.1:8000"
SPARE_SECONDS = 10
"""Long enough for the node to warm new spare workers after a load."""


def without_speculation(args: dict) -> dict:
    """Turn speculation off for each model that does not set it, since replies to random prompts repeat themselves."""
    return args | {"models": [{"speculative_config": "off"} | model for model in args["models"]]}


@contextmanager
def serving(args: dict | None = None, **env: str) -> Iterator[psutil.Process]:
    """The shipped configuration, or the same with other `args`. Enters once `/health` answers."""
    config = yaml.safe_load(SHIPPED.read_text())
    config["applications"][0]["args"] = without_speculation(args or config["applications"][0]["args"])
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "serve.yaml")).write_text(yaml.safe_dump(config))
        env = os.environ | local_ray.environment(Path(folder)) | env
        command = [Path(sys.executable).with_name("serve"), "run", "--address=local", file]
        with (log := Path(folder, "log")).open("w") as output:
            server = psutil.Popen(command, env=env, stdout=output, stderr=subprocess.STDOUT)
        try:
            deadline = time.monotonic() + 300
            while not _is_healthy():
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start:\n{log.read_text()}")
                time.sleep(0.2)
            yield server
        finally:
            stop(server)


def stop(server: psutil.Process) -> None:
    """Interrupt a server, and kill whatever is left of it after 30 s."""
    with suppress(psutil.NoSuchProcess):
        family = [server, *server.children(recursive=True)]
        server.send_signal(signal.SIGINT)
        for process in psutil.wait_procs(family, timeout=30)[1]:
            process.kill()


def _is_healthy() -> bool:
    try:
        return bool(call(f"{URL}/health"))
    except OSError:
        return False
