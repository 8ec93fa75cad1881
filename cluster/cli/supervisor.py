"""What `muntin serve` does once its server is ready: it applies its file again on SIGHUP, and drains before it ends."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from cluster.catalogue import Catalogue
from cluster.cli.exits import printable
from cluster.cli.process_signals import Signals
from cluster.config import ConfigError
from cluster.serve_file import ServeFile

POLL_SECONDS = 0.1

ASK_SECONDS = 10.0
"""How long a shutdown waits for the controller to tell the `drain_timeout` that is in force."""

LOG_SECONDS = 1.0
"""The time that Ray gets to forward the log lines of the last requests."""


class Supervisor:
    """`read_again` returns the file as it is now. It is None if the server was started without one."""

    def __init__(
        self, file: ServeFile, controller: Any, signals: Signals, read_again: Callable[[], ServeFile] | None
    ) -> None:
        self._file = file
        self._controller = controller
        self._signals = signals
        self._read_again = read_again

    def run(self) -> None:
        """Return when the server has been told to stop, and its open requests have ended or had their time."""
        while not self._signals.stop_wanted:
            if self._signals.reload_wanted:
                self._signals.reload_wanted = False
                self._reload()
            self._signals.look_at_terminal()
            time.sleep(POLL_SECONDS)
        with suppress(RayError):  # Ray is gone, and its streams with it.
            self._drain()

    def _reload(self) -> None:
        if self._read_again is None:
            return _say(
                "SIGHUP: this server was started without a file. Change it with `muntin apply` or `muntin add`."
            )
        try:
            file = self._read_again()
            if file.serve_keys != self._file.serve_keys:
                raise ConfigError(
                    "A running server cannot change its address or Serve's own keys; restart it for that."
                )
            applying = self._controller.call.remote("apply", file.config, False)
            while not _is_done(applying):
                if self._signals.stop_wanted:
                    return
            _say(f"SIGHUP: the file is applied: {ray.get(applying)['summary']}.")
        except Exception as error:  # Whatever is wrong with the file, the server must go on.
            cause = getattr(error, "cause", None) or error  # Ray wraps the controller's refusal.
            _say(f"SIGHUP: the file is refused, and the server goes on as it was.\n{cause}")

    def _drain(self) -> None:
        closing = self._controller.call.remote("close_gateways", self._file.config.gateways)
        catalogue = Catalogue(self._file.config, built_at=0, own_deployments=frozenset())
        with suppress(GetTimeoutError):  # The controller is restarting, so the file's `drain_timeout` must do.
            catalogue = ray.get(self._controller.call.remote("catalogue"), timeout=ASK_SECONDS)
        seconds = catalogue.config.drain_timeout
        deadline = time.monotonic() + seconds
        _say(f"Stopping. Open requests have {seconds:g} s to finish; Ctrl-C ends them now.")
        while not _is_done(closing):
            if time.monotonic() > deadline:
                _say("The requests that are still open have outlasted drain_timeout, and are cut off.")
                break
        time.sleep(LOG_SECONDS)
        if catalogue.added:
            keys = [catalogue.models[name].as_written() for name in sorted(catalogue.added)]
            _say(f"These models were added at run time, and the next start will not have them: {keys}")
        if catalogue.added_adapters:
            listed = [catalogue.adapters[name] for name in sorted(catalogue.added_adapters)]
            keys = [each.entry.as_written() | {"base_model": each.base} for each in listed]
            _say(f"These adapters were added at run time, and the next start will not have them: {keys}")


def _is_done(call: Any) -> bool:
    return bool(ray.wait([call], timeout=POLL_SECONDS)[0])


def _say(text: str) -> None:
    with suppress(OSError):  # The terminal has been closed.
        print(printable(text), flush=True)
