"""The thread team that replays a tape. `interpreter` is the compiled loop that each of its threads runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvcache.dtype import DType
from workers.batch import Batch
from workers.kernels.cpu import interpreter
from workers.kernels.cpu.sync import COUNTER_STRIDE
from workers.kernels.cpu.tape import MAX_ROWS, STEP


def _aligned_zeros(size_bytes: int, dtype: type[np.generic]) -> NDArray[Any]:
    """Return zeroed memory that starts on a cache line."""
    memory = np.zeros(size_bytes + 128, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size_bytes].view(dtype)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Lend the team's cores to PyTorch. Its threads spin there a while afterwards, which only long work repays."""
    former = torch.get_num_threads()
    if count == former:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(former)


class ThreadTeam:
    """Runs one tape on several threads. The calling thread leads, and `threads - 1` helpers sleep between steps."""

    def __init__(self, tape: NDArray[np.void], dtype: DType, threads: int, scratch_bytes: int) -> None:
        self._tape = tape
        self._spans = np.zeros(MAX_ROWS + 1, np.int64)
        self._first_tasks = np.zeros(len(tape) + 1, np.int64)
        self._counters = _aligned_zeros(4 * COUNTER_STRIDE * 8, np.int64)
        self._first_tasks_address = self._first_tasks.ctypes.data
        self._counters_address = self._counters.ctypes.data

        self._steps = np.zeros(1, STEP)
        self._step = self._steps[0]  # a view
        self._step["spans"] = self._spans.ctypes.data
        self._step["threads"] = threads

        # Each thread has its own scratch space, whose element type tells the kernels the model's dtype.
        element = np.uint16 if dtype is DType.BFLOAT16 else np.float32
        self._scratch = _aligned_zeros(scratch_bytes, element)
        self._helpers = [
            Thread(target=self._work, args=(_aligned_zeros(scratch_bytes, element), False), name="kernels", daemon=True)
            for _ in range(threads - 1)
        ]
        for helper in self._helpers:
            helper.start()

    @property
    def tasks_done(self) -> int:
        return int(self._counters[interpreter.DONE])

    def run(self, batch: Batch, instructions: range) -> None:
        """Run a stretch of the tape over `batch`, and return when it is done."""
        if not instructions:
            return
        step = self._step
        step["rows"] = len(batch)
        step["sampled_rows"] = len(batch.sampled)
        step["tokens"] = batch.tokens.ctypes.data
        step["positions"] = batch.positions.ctypes.data
        step["table_starts"] = batch.table_starts.ctypes.data
        step["pages"] = batch.pages.ctypes.data
        step["page_columns"] = batch.pages.shape[1]
        step["sampled"] = batch.sampled.ctypes.data
        step["start"] = instructions.start
        step["stop"] = instructions.stop
        self._work(self._scratch, leads=True)

    def close(self) -> None:
        interpreter.dismiss(self._counters_address)
        for helper in self._helpers:
            helper.join()

    def _work(self, scratch: NDArray[Any], leads: bool) -> None:
        interpreter.work(self._tape, self._steps, self._first_tasks_address, self._counters_address, scratch, leads)
