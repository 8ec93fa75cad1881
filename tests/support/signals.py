"""Stops or kills a cluster's processes for the length of a `with` block."""

import os
import signal
from contextlib import contextmanager, suppress


@contextmanager
def signalled(name, *pids):
    """Send a signal. A process that was stopped, and is still there at the end, is continued."""
    for pid in pids:
        os.kill(pid, getattr(signal, name))
    try:
        yield
    finally:
        for pid in pids if name == "SIGSTOP" else ():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
