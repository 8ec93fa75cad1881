"""`muntin serve` from any folder of source, on a free port, and what its processes use."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from benchmarks.server import stop, without_speculation

START_SECONDS = 600

_ROLES = {
    ":gateway": "gateway",
    "ray::ProxyActor": "Serve's proxy",
    "ray::ServeReplica": "model deployments",
    "ray::Worker": "workers",
    "ray::Controller": "controller",
    "ray::NodeAgent": "node agent",
    "ray::ServeController": "Serve's controller",
}
"""What a process is, by the first of these that its title holds."""


@dataclass(frozen=True)
class LaunchedServer:
    launcher: psutil.Process
    port: int

    def processes(self) -> list[psutil.Process]:
        try:
            return [self.launcher, *self.launcher.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def cpu_seconds(self) -> Counter[str]:
        """Return the CPU time so far of the processes that are alive, by their role."""
        seconds = Counter[str]()
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                seconds[_role(process)] += times.user + times.system
        return seconds

    def pss_bytes(self) -> Counter[str]:
        """Return the memory by role, where a page that several processes share is divided among them."""
        sizes = Counter[str]()
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                sizes[_role(process)] += process.memory_full_info().pss
        return sizes

    def rss_bytes(self) -> int:
        """Return the summed resident memory. It is quick to read, but counts a shared page in each process."""
        total = 0
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total

    def settle(self) -> None:
        """Wait, for a minute at most, until memory stops growing. A spare worker warms up after each load."""
        for _ in range(30):
            before = self.rss_bytes()
            time.sleep(2)
            if self.rss_bytes() - before < 2 << 20:
                return

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop every process for a moment, so that something else can be measured alone."""
        processes = self.processes()
        try:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            yield
        finally:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    def kill(self) -> None:
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _role(process: psutil.Process) -> str:
    title = "".join(process.cmdline()[:1])
    return next((role for part, role in _ROLES.items() if part in title), "the rest of Ray")


@contextmanager
def launched(source: Path, args: dict, **env: str) -> Iterator[LaunchedServer]:
    """Serve the source's own `deploy/serve.yaml` with other `args`. Enter once the server is ready and has settled."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = yaml.safe_load((source / "deploy" / "serve.yaml").read_text())
    can_speculate = (source / "cluster" / "speculative_config.py").exists()  # An older source would refuse the key.
    config["applications"][0]["args"] = without_speculation(args) if can_speculate else args
    inherited = {name: value for name, value in os.environ.items() if not name.endswith(("_API_KEYS", "_ADMIN_KEY"))}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "serve.yaml")
        file.write_text(yaml.safe_dump(config))
        log = Path(folder, "log")
        with log.open("w") as output:
            launcher = psutil.Popen(
                [Path(sys.executable).with_name("muntin"), "serve", file, "--port", str(port)],
                cwd=source,
                env=inherited | {"PYTHONPATH": str(source)} | env,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        try:
            deadline = time.monotonic() + START_SECONDS
            while "Muntin is ready" not in log.read_text():
                if launcher.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("the server did not start")
                time.sleep(0.2)
            server = LaunchedServer(launcher, port)
            server.settle()
            yield server
        except Exception as error:
            error.add_note(f"The server's log ends:\n{log.read_text()[-4000:]}")
            raise
        finally:
            stop(launcher)
