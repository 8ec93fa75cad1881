"""A stand-in for a GPU that computes nothing but takes its time. It needs `TRITON_INTERPRET=1`.

All the host's work is real: scheduling, page tables, the choice of graphs, the sampler and the watchdog's counter. A
launch returns after `LAUNCH_SECONDS`, and the card works through its queue by the clock. Every sampled token is 0.
"""

import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import torch
from triton.runtime.interpreter import InterpretedFunction

from workers.kernels import timeline
from workers.kernels.gpu import backend
from workers.kernels.gpu.graphs import StepGraphs

LAUNCH_SECONDS = 20e-6
"""The host's time for a launch, beyond the Python that prepares it."""


@dataclass(frozen=True)
class _Event:
    moment: float

    def query(self):
        return time.monotonic() >= self.moment

    def synchronize(self):
        while not self.query():
            time.sleep(min(1, max(0, self.moment - time.monotonic())))


class StandInCard:
    """`step_seconds` gives a step's time from its rows, and may give infinity. The model must be dense."""

    def __init__(self, step_seconds):
        self._step_seconds = step_seconds
        self._seconds_per_product = 0
        self.free_at = time.monotonic()
        self.idle_seconds = 0
        self.steps = Counter()  # by "graph" and "eager"

    @contextmanager
    def installed(self):
        """An engine on the Triton back end runs on this card meanwhile."""
        with ExitStack() as patches:
            for owner, name, replacement in (
                (InterpretedFunction, "run", lambda *arguments, **keys: self._launch(0)),
                (StepGraphs, "_forward", lambda graphs, shape: self._replay(shape.rows)),
                (backend.TritonKernels, "embed", lambda *arguments: self._embed(*arguments)),
                (backend, "functional", SimpleNamespace(linear=self._linear)),
                (timeline, "mark", lambda device: _Event(self.free_at)),
            ):
                patches.enter_context(patch.object(owner, name, replacement))
            yield self

    def _launch(self, seconds):
        now = time.monotonic() + LAUNCH_SECONDS
        while time.monotonic() < now:  # A sleep would take several times as long.
            pass
        self.idle_seconds += max(0, now - self.free_at)
        self.free_at = max(now, self.free_at) + seconds

    def _replay(self, rows):
        self.steps["graph"] += 1
        self._launch(self._step_seconds(rows))

    def _embed(self, kernels, embedding, *others):
        rows = len(kernels._device_batch.tokens)
        self._seconds_per_product = self._step_seconds(rows) / (4 * len(kernels._spec.model.layers) + 1)
        self.steps["eager"] += 1
        self._launch(0)
        return torch.empty(rows, kernels._spec.model.hidden)

    def _linear(self, rows, matrix, bias):
        self._launch(self._seconds_per_product)
        return rows.new_empty(len(rows), len(matrix))
