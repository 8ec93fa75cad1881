"""`muntin serve` in a process of its own."""

import os
import subprocess
from contextlib import contextmanager

import yaml

from tests.support.client import wait_for
from tests.support.ray_cluster import ROOT, kill_family, program, serve_config

FAULTS = ROOT / "tests/support/faults/sitecustomize.py"
SPY = """
import os, sys
def note(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        with open(os.environ["HOSTS_FILE"], "a") as file:
            print(host, file=file)
        if host not in (None, "", "localhost", "127.0.0.1", "::1", "0.0.0.0", os.uname().nodename):
            raise OSError("beyond loopback")
sys.addaudithook(note)
"""


@contextmanager
def launched(folder, args, port, stdin=None, **env):
    """Run `muntin serve`, and yield its process and a function that reads its log.

    It has a home of its own, and each of its Python processes notes, and refuses, hosts beyond this machine.
    With `TEST_GATE`, replies are held while that file exists, as `faults/sitecustomize.py` describes.
    """
    (folder / "serve.yaml").write_text(yaml.safe_dump(serve_config(args, port)))
    (folder / "sitecustomize.py").write_text(SPY + (FAULTS.read_text() if "TEST_GATE" in env else ""))
    (folder / "home").mkdir(exist_ok=True)
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    env |= {
        "HOME": str(folder / "home"),
        "XDG_CACHE_HOME": cache,
        "PYTHONPATH": f"{folder}:{ROOT}",
        "TEST_FAULTS": str(folder),
        "HOSTS_FILE": str(folder / "hosts"),
    }
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "PYTHON"))}
    with (folder / "log").open("w") as log:
        command = [program("muntin"), "serve", folder / "serve.yaml"]
        process = subprocess.Popen(
            command, env=inherited | env, stdin=stdin, stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield process, (folder / "log").read_text
    finally:
        kill_family(process)


def wait_until_ready(process, log):
    """Wait for the launcher's last words on starting, the example request. Fail with its log if it ends instead."""
    wait_for(lambda: "  curl" in log() or process.poll() is not None)
    assert process.poll() is None, log()
