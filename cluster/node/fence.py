"""Ends what an earlier agent left on this node, so that its memory is never given out twice.

`ray.kill` declares an actor dead at once. But a stopped process lives on for seconds after that, and its workers for
longer. So each agent lists its processes in Ray's key-value store, and the next one ends them before it reports.
"""

import json
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

from cluster.controller_record import ControllerRecord

EXIT_SECONDS = 30.0
"""How long a killed process may take to give back its memory."""


class Fence:
    """The stored list of the processes that hold one application's memory on one node."""

    def __init__(self, key: str) -> None:
        self._record = ControllerRecord(key)

    def end_predecessors(self) -> None:
        """Kill the listed processes and wait until they are gone. Raises `TimeoutError` if one stays."""
        processes = []
        for pid, started_at in json.loads(self._record.read() or "[]"):
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                if abs(_started_at(process) - started_at) < 1.5:  # Otherwise its id has been reused.
                    process.kill()
                    processes.append(process)
        deadline = time.monotonic() + EXIT_SECONDS
        while left := [process.pid for process in processes if holds_memory(process)]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the processes {left} of this node's former agent do not end")
            time.sleep(0.01)

    def enrol(self, workers: Iterable[psutil.Process]) -> None:
        """List this process and `workers`, in place of the former list. A worker must be listed before it loads."""
        entries = []
        for process in (psutil.Process(), *workers):
            with suppress(psutil.NoSuchProcess):
                entries.append((process.pid, _started_at(process)))
        self._record.write(json.dumps(entries).encode())


def holds_memory(process: psutil.Process) -> bool:
    """Say whether a process may still hold memory, on the host or on a GPU.

    Linux shows a process as a zombie once its main thread has exited. But it is the last thread to exit that unmaps the
    memory and closes the GPU's driver, which can take seconds. A zombie's main thread is counted until it is reaped.
    """
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False


def _started_at(process: psutil.Process) -> float:
    """Return the seconds from boot to the process's start, which do not change when the clock is set."""
    return psutil.Process(process.pid).create_time() - psutil.boot_time()
