"""Stops or kills a cluster's processes for the length of a `with` block."""

import os
import signal
from contextlib import contextmanager, suppress

import psutil

from tests.support.client import wait_for

_NOT_RUNNING = {psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD}


def _has_stopped(pid):
    """A signal stops the threads one by one, and until its own turn a server's thread still accepts connections."""
    with suppress(psutil.NoSuchProcess):
        for thread in psutil.Process(pid).threads():
            with suppress(psutil.NoSuchProcess):
                if psutil.Process(thread.id).status() not in _NOT_RUNNING:
                    return False
    return True


@contextmanager
def signalled(name, *pids):
    """Send a signal. A process that was stopped, and is still there at the end, is continued."""
    for pid in pids:
        os.kill(pid, getattr(signal, name))
    try:
        if name == "SIGSTOP":
            wait_for(lambda: all(map(_has_stopped, pids)))
        yield
    finally:
        for pid in pids if name == "SIGSTOP" else ():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
