"""The thread team that replays a tape. `interpreter` is the compiled loop that each of its threads runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvcache.dtype import DType
from workers.kernels.cpu import (
    attention,
    attention_plan,
    delta_rule,
    format_kernels,
    interpreter,
    uncached_attention,
    wide_linear,
)
from workers.kernels.cpu.tape import STEP, Opcode
from workers.kernels.host_batch import HostBatch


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

    def __init__(self, tape: NDArray[np.void], dtype: DType, threads: int, max_rows: int) -> None:
        self._tape = tape
        self._counters = _aligned_zeros(interpreter.counters_size(threads) * 8, np.int64)
        self._counters_address = self._counters.ctypes.data
        self._by_thread = self._counters[interpreter.THREADS :].reshape(threads, -1)

        layers = tape[tape["opcode"] == Opcode.ATTEND]
        head_dim = int(layers["head_dim"].max(initial=0))
        heads_per_kv_head = int(layers["heads_per_kv_head"].max(initial=0))
        kv_heads = layers["kv_heads"].tolist() or [1]
        partial_floats = attention.partial_floats(head_dim, heads_per_kv_head)
        split_items = attention_plan.max_split_items(threads, kv_heads=min(kv_heads))
        self._plan_arrays = {
            "requests": np.zeros(max_rows + 1, np.int64),
            "spans": np.zeros(max_rows + 1, np.int64),
            "members": np.zeros(max_rows, np.int64),
            "items": np.zeros((max_rows + split_items, attention_plan.ITEM_SIZE), np.int64),
            "partials": _aligned_zeros(4 * split_items * max(kv_heads) * partial_floats, np.float32),
        }
        self._steps = np.zeros(1, STEP)
        self._step = self._steps[0]  # a view
        for name, array in self._plan_arrays.items():
            self._step[name] = array.ctypes.data
        self._step["kv_heads"] = min(kv_heads)
        self._step["page_size"] = layers["page_size"].max(initial=0)
        uncached_layers = tape[tape["opcode"] == Opcode.ATTEND_UNCACHED]
        self._step["uncached"] = len(uncached_layers) > 0
        self._step["partial_floats"] = partial_floats
        self._step["threads"] = threads

        # Each thread has its own scratch space, whose element type tells the kernels the model's dtype.
        scratch_bytes = max(
            attention.scratch_bytes(head_dim, heads_per_kv_head),
            uncached_attention.scratch_bytes(int(uncached_layers["head_dim"].max(initial=0))),
            delta_rule.SCRATCH_BYTES,
            format_kernels.SCRATCH_BYTES,
            wide_linear.SUMS_BYTES,
        )
        element = np.uint16 if dtype is DType.BFLOAT16 else np.float32
        self._scratch = [_aligned_zeros(scratch_bytes, element) for _ in range(threads)]
        self._helpers = [
            Thread(target=self._work, args=(thread,), name="kernels", daemon=True) for thread in range(1, threads)
        ]
        for helper in self._helpers:
            helper.start()

    @property
    def progress(self) -> int:
        """A counter that rises with each task."""
        return sum(self._by_thread[:, interpreter.CLAIMED].tolist())

    def time_shares(self) -> dict[tuple[Opcode, bool], float]:
        """Return the share of the team's time on the tape that each kind of instruction has had since the last call.

        A kind is an opcode, and whether it runs over the sampled rows only. The rest of the time went to waiting.
        """
        spent = self._by_thread[:, interpreter.TICKS :].mean(axis=0) / max(1, self._counters[interpreter.TAPE_TICKS])
        self._by_thread[:, interpreter.TICKS :] = self._counters[interpreter.TAPE_TICKS] = 0
        return {(opcode, sampled): spent[2 * opcode + sampled] for opcode in Opcode for sampled in (False, True)}

    def run(self, batch: HostBatch, instructions: range) -> None:
        """Run a stretch of the tape over `batch`, and return when it is done."""
        if instructions:
            self._run(batch, instructions)

    def plan(self, batch: HostBatch) -> None:
        """Divide a batch's attention among the threads. A stretch that begins the tape does that by itself."""
        self._run(batch, range(0))

    def close(self) -> None:
        interpreter.dismiss(self._counters_address)
        for helper in self._helpers:
            helper.join()

    def _run(self, batch: HostBatch, instructions: range) -> None:
        step = self._step
        step["rows"] = len(batch)
        step["sampled_rows"] = len(batch.sampled)
        step["tokens"] = batch.tokens.ctypes.data
        step["positions"] = batch.positions.ctypes.data
        step["table_starts"] = batch.table_starts.ctypes.data
        step["pages"] = batch.pages.ctypes.data
        step["page_columns"] = batch.pages.shape[1]
        step["sampled"] = batch.sampled.ctypes.data
        if batch.token_types is not None:
            step["token_types"] = batch.token_types.ctypes.data
        if batch.states:
            step["state_sources"] = batch.states.sources.ctypes.data
            step["state_targets"] = batch.states.targets.ctypes.data
        step["start"] = instructions.start
        step["stop"] = instructions.stop
        self._work(thread=0)

    def _work(self, thread: int) -> None:
        interpreter.work(self._tape, self._steps, self._counters_address, self._scratch[thread], thread)
