"""The threads that run one tape."""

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
from workers.kernels.cpu.tape import MOST_ROWS, STEP


def _aligned(size: int, dtype: type[np.generic]) -> NDArray[Any]:
    memory = np.zeros(size + 128, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Lend the team's cores to PyTorch. Its threads spin there a while afterwards, which only long work repays."""
    if count == (former := torch.get_num_threads()):
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(former)


class Team:
    """The calling thread leads, and `threads - 1` helpers sleep between steps."""

    def __init__(self, tape: NDArray[np.void], dtype: DType, threads: int, scratch_bytes: int) -> None:
        self._steps = np.zeros(1, STEP)
        self._spans = np.zeros(MOST_ROWS + 1, np.int64)
        self._firsts = np.zeros(len(tape) + 1, np.int64)
        self._counters = _aligned(4 * interpreter.LINE * 8, np.int64)
        self._shared = tape, self._steps, self._firsts.ctypes.data, self._counters.ctypes.data
        # The scratch space's type tells the kernels the model's.
        element = np.uint16 if dtype is DType.BFLOAT16 else np.float32
        self._scratch, *others = (_aligned(scratch_bytes, element) for _ in range(threads))
        self._helpers = [Thread(target=self._help, args=(scratch,), name="kernels", daemon=True) for scratch in others]
        for helper in self._helpers:
            helper.start()

    @property
    def tasks_done(self) -> int:
        return int(self._counters[interpreter.DONE])

    def run(self, batch: Batch, instructions: range) -> None:
        if not instructions:
            return
        inputs = (array.ctypes.data for array in (batch.tokens, batch.positions, batch.tables, batch.pages))
        sampled, spans, threads = batch.sampled.ctypes.data, self._spans.ctypes.data, 1 + len(self._helpers)
        rows, part = (len(batch), len(batch.sampled)), (instructions.start, instructions.stop)
        self._steps[0] = *rows, *inputs, batch.pages.shape[1], sampled, spans, 0, threads, *part
        interpreter.work(*self._shared, self._scratch, True)

    def close(self) -> None:
        interpreter.dismiss(self._counters.ctypes.data)
        for helper in self._helpers:
            helper.join()

    def _help(self, scratch: NDArray[Any]) -> None:
        interpreter.work(*self._shared, scratch, False)
