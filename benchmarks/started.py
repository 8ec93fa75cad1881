"""Runs any server from its command line, for as long as the load generator measures it."""

import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import urlopen

import psutil

from benchmarks.server import stop

START_SECONDS = 900


@contextmanager
def started(command: str, url: str, poll_seconds: float = 0.1) -> Iterator[psutil.Popen]:
    """Start a server without a shell, and enter once it is ready at `url`. Afterwards, end all of its processes."""
    address = urlsplit(url)
    with suppress(OSError), socket.create_connection((address.hostname, address.port or address.scheme), timeout=5):
        raise SystemExit(f"something already listens at {url}, so `{command}` would not be what is measured")
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            server = psutil.Popen(shlex.split(command) or [""], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        except (OSError, ValueError) as error:
            raise SystemExit(f"`{command}` cannot be run: {error}") from None
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _is_ready(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"`{command}` did not come to answer at {url}. It wrote:\n{log.read()[-2000:]}")
                time.sleep(poll_seconds)
            yield server
        finally:
            stop(server)


def _is_ready(url: str) -> bool:
    """Ask `/health`. A server that does not have that route is ready once it answers at all."""
    try:
        with urlopen(f"{url}/health", timeout=5):
            return True
    except HTTPError as error:
        return error.code < 500
    except OSError:
        return False
