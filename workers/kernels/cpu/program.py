"""A step as it was recorded: instructions on a tape, and between them the few operations that run in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from kvcache.dtype import DType
from workers.batch import Batch
from workers.kernels.cpu import attention, moe
from workers.kernels.cpu.memory import Buffer
from workers.kernels.cpu.tape import INSTRUCTION, Code
from workers.kernels.cpu.team import Team

Fields = dict[str, int | float | torch.Tensor | None]


@dataclass(frozen=True)
class _Call:
    """It holds memory and not `Buffer`s, so that later instructions may reuse those."""

    function: Callable[..., torch.Tensor]
    inputs: list[torch.Tensor]
    target: torch.Tensor
    sampled: bool

    def __call__(self, batch: Batch) -> None:
        if rows := len(batch.sampled if self.sampled else batch):
            self.target[:rows] = self.function(batch, *(each[:rows].float() for each in self.inputs))


class Program:
    def __init__(self) -> None:
        self._tape: list[Fields] = []  # keeps alive every tensor that the compiled tape points to
        self._calls: list[tuple[int, _Call]] = []  # each with the number of instructions before it
        self._storing = 0, 0  # the instructions and the calls up to the last that writes to the cache
        self._team: Team | None = None
        self._work_in_calls = 0

    @property
    def progress(self) -> int:
        return self._work_in_calls + (self._team.tasks_done if self._team else 0)

    def count_work(self) -> None:
        """For a long call to show that it is not hung."""
        self._work_in_calls += 1

    def record(
        self, code: Code, source: Buffer | None, target: Buffer, **fields: float | torch.Tensor | None
    ) -> Buffer:
        for role, buffer in (("source", source), ("target", target)):
            if buffer:
                fields |= {role: buffer.memory, f"{role}_stride": buffer.memory.stride(0)}
        self.append({"code": code, "sampled": target.sampled, "width": target.width, **fields})
        return target

    def append(self, fields: Fields) -> None:
        self._tape.append(fields)

    def call(self, function: Callable[..., torch.Tensor], inputs: list[Buffer], target: Buffer) -> Buffer:
        """`function` gets the batch, and the inputs' rows in float32."""
        call = _Call(function, [each.rows for each in inputs], target.rows, target.sampled)
        self._calls.append((len(self._tape), call))
        return target

    def note_cache_write(self) -> None:
        """What follows the last of these serves only the logits, so a step that samples nothing leaves it out."""
        self._storing = len(self._tape), len(self._calls)

    def take_back_sum(self, hidden_states: Buffer) -> torch.Tensor | None:
        """Drop the last instruction if it is a plain sum into `hidden_states`, and return what it would add."""
        last, called_since = self._tape[-1], self._calls and self._calls[-1][0] == len(self._tape)
        if called_since or last["code"] != Code.ADD or last["target"] is not hidden_states.memory:
            return None
        if "weights" in last or (last["scale"], last["update_scale"]) != (1, 1):
            return None
        update = self._tape.pop()["source"]
        assert isinstance(update, torch.Tensor)
        return update

    def start(self, dtype: DType, threads: int) -> None:
        tape = np.zeros(len(self._tape), INSTRUCTION)
        for instruction, fields in zip(tape, self._tape, strict=True):
            for name, value in fields.items():
                instruction[name] = value.data_ptr() if isinstance(value, torch.Tensor) else value or 0
        for_attention = attention.scratch_bytes(int(tape["head_dim"].max()), int(tape["group"].max()))
        for_experts = moe.scratch_bytes(int(tape["depth"].max(initial=0, where=tape["bits"] > 0)))
        self._team = Team(tape, dtype, threads, max(for_attention, for_experts))

    def run(self, batch: Batch) -> None:
        assert self._team
        done, end = 0, len(self._tape)
        instructions, calls = (end, len(self._calls)) if len(batch.sampled) else self._storing
        for before, call in self._calls[:calls]:
            self._team.run(batch, range(done, before))
            call(batch)
            done = before
        self._team.run(batch, range(done, instructions))
        if instructions < end and self._tape[-1]["code"] == Code.MEET:
            self._team.run(batch, range(end - 1, end))  # or the next step could overwrite what a slower rank is adding

    def close(self) -> None:
        if self._team:
            self._team.close()
