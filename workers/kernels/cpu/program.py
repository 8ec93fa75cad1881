"""The recorded forward pass: instructions on a tape, and between them the few operations that run in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from kvcache.dtype import DType
from kvcache.layout import Region
from kvcache.slabs import KVStorage
from workers.kernels.cpu.memory import RowBuffer
from workers.kernels.cpu.tape import INSTRUCTION, Opcode
from workers.kernels.cpu.team import ThreadTeam
from workers.kernels.host_batch import HostBatch
from workers.kernels.interface import NormWeights

Fields = dict[str, int | float | torch.Tensor | None]
"""Fields of an `INSTRUCTION`, by name. A tensor stands for its address, and None for 0."""


def norm_fields(norm: NormWeights | None) -> Fields:
    return {"weights": norm.weight, "bias": norm.bias, "epsilon": norm.epsilon} if norm else {}


def region_fields(storage: KVStorage, region: Region) -> Fields:
    """Return what a kernel needs to find a region in any page of its pool."""
    slabs = storage.pools[region.pool]
    return {
        "pool": region.pool,
        "slabs": slabs.addresses,
        "slab_pages": slabs.slab_pages,
        "page_bytes": slabs.page_elements * slabs.dtype.itemsize,
        "element_bytes": slabs.dtype.itemsize,
        "page_size": storage.layout.page_size,
        "region": region.start * slabs.dtype.itemsize,
    }


@dataclass(frozen=True)
class _TorchCall:
    """An operation that runs in PyTorch. It holds tensors, not `RowBuffer`s, so later instructions may reuse them."""

    instructions_before: int
    function: Callable[..., Any]
    inputs: list[torch.Tensor]
    target: torch.Tensor | None
    sampled: bool
    is_due: Callable[[], bool] | None = None  # by default it always is

    def __call__(self, batch: HostBatch) -> None:
        rows = len(batch.sampled if self.sampled else batch)
        if rows:
            inputs = [tensor[:rows].float() for tensor in self.inputs]
            result = self.function(batch, *inputs)
            if self.target is not None:
                self.target[:rows] = result


class _TapePosition(NamedTuple):
    """A point in the program, given by how much comes before it."""

    instructions: int
    calls: int


class RecordedPass(NamedTuple):
    """Where one forward pass lies in the program."""

    start: _TapePosition
    last_cache_write: _TapePosition
    stop: _TapePosition


class TapeProgram:
    """Collects a forward pass. After `start`, `run` replays it for any batch of up to `max_rows` rows.

    An MTP drafter's pass is then recorded behind the target's, so that the same threads run both.
    """

    def __init__(self) -> None:
        self._tape: list[Fields] = []  # keeps alive every tensor that the compiled tape points to
        self._calls: list[_TorchCall] = []
        self._pass_start = self._last_cache_write = self._position
        self.team: ThreadTeam | None = None
        self._work_in_calls = 0

    @property
    def progress(self) -> int:
        return self._work_in_calls + (self.team.progress if self.team else 0)

    @property
    def _position(self) -> _TapePosition:
        return _TapePosition(instructions=len(self._tape), calls=len(self._calls))

    def count_work(self) -> None:
        """Raise `progress`, so that a long PyTorch call is not taken for a hang."""
        self._work_in_calls += 1

    def record(
        self, opcode: Opcode, source: RowBuffer | None, target: RowBuffer, **fields: float | torch.Tensor | None
    ) -> RowBuffer:
        """Append an instruction that reads `source` and writes `target`, and return `target`."""
        if source:
            fields |= {"source": source.memory, "source_stride": source.memory.stride(0)}
        fields |= {"target": target.memory, "target_stride": target.memory.stride(0)}
        self.append({"opcode": opcode, "sampled": target.sampled, "width": target.width, **fields})
        return target

    def append(self, fields: Fields) -> None:
        """Append an instruction that has exactly these fields."""
        self._tape.append(fields)

    def record_call(
        self, function: Callable[..., torch.Tensor], inputs: list[RowBuffer], target: RowBuffer
    ) -> RowBuffer:
        """Append a PyTorch operation, and return `target`. `function` gets the batch, then the inputs in float32."""
        call = _TorchCall(
            instructions_before=len(self._tape),
            function=function,
            inputs=[buffer.rows for buffer in inputs],
            target=target.rows,
            sampled=target.sampled,
        )
        self._calls.append(call)
        return target

    def record_pause(self, function: Callable[[HostBatch], None], is_due: Callable[[], bool]) -> None:
        """Append a call that has no rows. In a pass for which it is not due, the tape runs on without a break."""
        self._calls.append(_TorchCall(len(self._tape), function, inputs=[], target=None, sampled=False, is_due=is_due))

    def record_write(self, rows: RowBuffer, target: Callable[[HostBatch], torch.Tensor]) -> None:
        """Append a copy of `rows` into memory that outlasts the pass, which `target` finds for each batch."""
        call = _TorchCall(
            instructions_before=len(self._tape),
            function=lambda batch, values: target(batch).copy_(values),
            inputs=[rows.rows],
            target=None,
            sampled=rows.sampled,
        )
        self._calls.append(call)
        if not rows.sampled:
            self.note_cache_write()

    def note_cache_write(self) -> None:
        """Note that the latest operation writes to the KV cache, or to a recurrent state.

        What follows the last such write serves only the logits, so a step that samples nothing leaves it out.
        """
        self._last_cache_write = self._position

    def pop_residual_add(self, hidden_states: RowBuffer) -> torch.Tensor | None:
        """Remove the last instruction if it is a plain addition to `hidden_states`, and return what it would add."""
        last = self._tape[-1]
        if self._calls and self._calls[-1].instructions_before == len(self._tape):
            return None  # A PyTorch call has come after it.
        if last["opcode"] != Opcode.ADD or last["target"] is not hidden_states.memory:
            return None
        if "weights" in last or last["scale"] != 1 or last["update_scale"] != 1:
            return None
        update = self._tape.pop()["source"]
        assert isinstance(update, torch.Tensor)
        return update

    def start(self, dtype: DType, threads: int, max_rows: int) -> RecordedPass:
        """End a pass: turn the instructions into flat records, and start the threads that run them."""
        tape = np.zeros(len(self._tape), INSTRUCTION)
        for instruction, fields in zip(tape, self._tape, strict=True):
            for name, value in fields.items():
                if isinstance(value, torch.Tensor):
                    instruction[name] = value.data_ptr()
                else:
                    instruction[name] = value or 0
        linears = np.flatnonzero((tape["opcode"] == Opcode.LINEAR) & (tape["kernel"] == 0))
        tape["next_linear"][linears] = np.roll(linears, -1)
        self.close()
        self.team = ThreadTeam(tape, dtype, threads, max_rows)
        recorded = RecordedPass(start=self._pass_start, last_cache_write=self._last_cache_write, stop=self._position)
        self._pass_start = self._last_cache_write = recorded.stop
        return recorded

    def run(self, recorded: RecordedPass, batch: HostBatch) -> None:
        """Replay a forward pass, in turns of a stretch of tape and a PyTorch call."""
        assert self.team
        stop = recorded.stop if len(batch.sampled) else recorded.last_cache_write
        done = recorded.start.instructions
        if done:
            self.team.plan(batch)
        for call in self._calls[recorded.start.calls : stop.calls]:
            if call.is_due and not call.is_due():
                continue
            self.team.run(batch, range(done, call.instructions_before))
            call(batch)
            done = call.instructions_before
        self.team.run(batch, range(done, stop.instructions))
        end = recorded.stop.instructions
        if stop.instructions < end and self._tape[end - 1]["opcode"] == Opcode.BARRIER:
            # Without the last barrier, the next step could overwrite what a slower rank is still adding up.
            self.team.run(batch, range(end - 1, end))

    def close(self) -> None:
        if self.team:
            self.team.close()
