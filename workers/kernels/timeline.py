"""Follows the work that the host has queued on a device, without waiting for it."""

from collections import deque
from contextlib import suppress
from itertools import count
from typing import Protocol

import torch

_KEPT_MARKS = 4096
"""More than two steps set, which is as far as the host runs ahead."""


class Mark(Protocol):
    """A point in a device's queue. A CUDA event is one."""

    def query(self) -> bool:
        """Say whether the device has finished all the work before this point."""

    def synchronize(self) -> None:
        """Wait until it has."""


class _Reached:
    """A mark on a CPU, which does its work at once."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


def mark(device: torch.device) -> Mark:
    """Return the point just after all the work that has been queued so far."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else _Reached()


class Timeline:
    """Counts the work that a device has finished. Launches would not do, since the host runs ahead and then waits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._numbers = count(1)
        self._marks: deque[tuple[int, Mark]] = deque(maxlen=_KEPT_MARKS)

    def note_work(self) -> None:
        """Count one piece of work, once the device has finished it. What a CUDA graph only captures is not work."""
        if self._device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
            self._marks.append((next(self._numbers), mark(self._device)))

    @property
    def finished(self) -> int:
        """The pieces of work that the device has finished. Any thread may read this."""
        # The device is named so that this thread opens no context on another GPU. A failed GPU raises, and it is the
        # engine's thread that reports why.
        with suppress(RuntimeError), torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            return next((number for number, each in reversed(self._marks.copy()) if each.query()), 0)
        return 0
