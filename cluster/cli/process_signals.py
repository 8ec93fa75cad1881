"""The launcher's signals. SIGHUP reloads the file, SIGTERM and Ctrl-C drain, and a second Ctrl-C ends at once."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

_HANDLED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

HANG_UP_SECONDS = 2.0
"""A SIGHUP that comes this soon after the terminal has closed is the terminal's. A disowned server never gets that."""


class Signals:
    """Notes what has been asked for. A signal that is to end the launcher at once raises `KeyboardInterrupt`."""

    def __init__(self) -> None:
        self.is_serving = False  # Until then there is nothing to drain.
        self.stop_wanted = False
        self.reload_wanted = False
        self._terminals = [descriptor for descriptor in range(3) if os.isatty(descriptor)]
        self._terminal_closed_at: float | None = None
        self._install()

    def look_at_terminal(self) -> None:
        if self._terminal_closed_at is None and not all(map(os.isatty, self._terminals)):
            self._terminal_closed_at = time.monotonic()

    @contextmanager
    def starting_ray(self) -> Iterator[None]:
        """Have the processes that start meanwhile inherit blocked signals, and then replace Ray's handlers.

        A shell's `kill %1` and systemd signal every process, and Ray's would end under the streams that are draining.
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGHUP))
        try:
            yield
        finally:
            self._install()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGTERM, signal.SIGHUP))

    def ignore(self) -> None:
        for number in _HANDLED:
            signal.signal(number, signal.SIG_IGN)

    def _install(self) -> None:
        for number in _HANDLED:
            signal.signal(number, self._handle)

    def _handle(self, number: int, _frame: object) -> None:
        self.look_at_terminal()
        closed_at = self._terminal_closed_at
        if number == signal.SIGHUP and (closed_at is None or time.monotonic() > closed_at + HANG_UP_SECONDS):
            self.reload_wanted = True
        elif not self.is_serving or (self.stop_wanted and number == signal.SIGINT):
            raise KeyboardInterrupt
        else:  # A second SIGTERM hurries nothing, since `timeout` and `make` send it twice.
            self.stop_wanted = True
