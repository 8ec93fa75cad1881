"""Packs LoRA adapters, records their instructions, and plans each step for them. `lora` has the kernels and formats."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from workers.batch import NO_ADAPTER
from workers.kernels.cpu import lora
from workers.kernels.cpu.memory import RowBuffer, RowBufferPool, round_up
from workers.kernels.cpu.products import LoRADelta, PackedMatrix
from workers.kernels.cpu.program import Fields, TapeProgram
from workers.kernels.cpu.simd import LANES
from workers.kernels.cpu.tape import Opcode
from workers.kernels.cpu.tile import COLUMNS, ROWS
from workers.kernels.host_batch import HostBatch
from workers.kernels.interface import LoRAWeights
from workers.model.lora import ADAPTER_SLOTS


class CpuLoRATable:
    """This back end's `LoRATable`. The updates to a gate take whole panels, and come before the others."""

    def __init__(self, matrix: PackedMatrix) -> None:
        self.words = torch.zeros(1 + ADAPTER_SLOTS, dtype=torch.int64)
        self._gate_outputs = matrix.outputs if matrix.gate or matrix.parts[0].gated else 0
        self.gate_columns = round_up(self._gate_outputs, COLUMNS)
        self.columns = self.gate_columns + round_up(matrix.outputs, COLUMNS)

    def column_of(self, output: int) -> int:
        return output if output < self._gate_outputs else output - self._gate_outputs + self.gate_columns

    def point(self, slot: int, address: int) -> None:
        words = self.words.numpy()
        words[1 + slot] = address
        words[0] = np.count_nonzero(words[1:])


class _PackedEntry(NamedTuple):
    """One adapter's updates to one matrix."""

    words: NDArray[np.int64]
    weights: torch.Tensor  # what the words point to


class CpuAdapters:
    """Holds one rank's adapters, and all that the tape's LoRA instructions point to."""

    def __init__(
        self, program: TapeProgram, buffers: RowBufferPool, dtype: torch.dtype, operand_dtype: torch.dtype
    ) -> None:
        self._program = program
        self._buffers = buffers
        self._dtype = dtype
        self._entries: dict[int, dict[CpuLoRATable, _PackedEntry]] = {}  # by slot
        self._latents = torch.zeros(buffers.max_rows, 0, dtype=operand_dtype)
        # The plans for all rows, and for the sampled ones.
        self._plans = torch.zeros(2, lora.RUNS + lora.RUN_SIZE * buffers.max_rows, dtype=torch.int64)
        self._plan_words = self._plans.numpy()

    def record(self, rows: RowBuffer, table: CpuLoRATable) -> LoRADelta:
        """Record the updates of a linear layer whose input is `rows`, which are operands."""
        fields: Fields = {"lora": table.words, "lora_plan": self._plans[int(rows.sampled)]}
        delta = self._buffers.take(table.columns, torch.float32, rows.sampled)
        self._program.record(Opcode.LORA_SHRINK, source=rows, target=delta, depth=round_up(rows.width, LANES), **fields)
        self._program.record(Opcode.LORA_EXPAND, source=None, target=delta, panels=table.columns // COLUMNS, **fields)
        return LoRADelta(delta, gate_columns=table.gate_columns, fields=fields)

    def set(self, slot: int, updates: Sequence[LoRAWeights]) -> None:
        for table in self._entries.pop(slot, {}):
            table.point(slot, address=0)
        by_table = defaultdict(list)
        for update in updates:
            by_table[update.table].append(update)
        entries = {table: _pack(table, its_updates, self._dtype) for table, its_updates in by_table.items()}
        self._widen_latents(max((entry.words[lora.RANK] for entry in entries.values()), default=0))
        self._entries[slot] = entries
        for table, entry in entries.items():
            table.point(slot, entry.words.ctypes.data)

    def plan(self, batch: HostBatch) -> None:
        """Tell the tape's instructions which rows of the next run have which adapter."""
        if batch.adapters is None:
            self._plan_words[:, lora.RUN_COUNT] = 0
            return
        for plan, slots in zip(self._plan_words, (batch.adapters, batch.adapters[batch.sampled]), strict=True):
            runs = _runs(slots)
            plan[lora.RUN_COUNT] = len(runs)
            plan[lora.FIRST_ADAPTED_ROW] = np.count_nonzero(slots == NO_ADAPTER)
            plan[lora.RUNS : lora.RUNS + lora.RUN_SIZE * len(runs)] = np.ravel(runs)

    def _widen_latents(self, rank: int) -> None:
        if rank > self._latents.shape[1]:
            self._latents = self._latents.new_zeros(len(self._latents), round_up(rank, COLUMNS))
            self._plan_words[:, lora.LATENTS] = self._latents.data_ptr()
            self._plan_words[:, lora.LATENT_STRIDE] = self._latents.stride(0)


def _runs(slots: NDArray[np.int32]) -> list[tuple[int, int, int]]:
    """Cut the rows that have an adapter into tiles, each as its first row, its number of rows and its slot."""
    starts = np.flatnonzero(np.diff(slots, prepend=NO_ADAPTER)).tolist()
    return [
        (row, min(ROWS, stop - row), int(slots[start]))
        for start, stop in pairwise([*starts, len(slots)])
        for row in range(start, stop, ROWS)
    ]


def _pack(table: CpuLoRATable, updates: Sequence[LoRAWeights], dtype: torch.dtype) -> _PackedEntry:
    """Lay out all A and then each B, in the order in which the kernels read them."""
    a = torch.cat(
        [functional.pad(each.a.to(dtype), (0, -each.a.shape[1] % LANES, 0, len(each.a) % 2)) for each in updates]
    )
    pieces = [a.unflatten(0, (-1, 2)).unflatten(2, (-1, LANES)).transpose(1, 2)]
    columns = [table.column_of(update.first_output) for update in updates]
    pieces += [_in_panels(update.b.to(dtype), column) for update, column in zip(updates, columns, strict=True)]
    weights = torch.cat([piece.flatten() for piece in pieces])

    words = np.zeros(lora.UPDATES + lora.UPDATE_SIZE * len(updates), np.int64)
    words[[lora.A, lora.RANK, lora.UPDATE_COUNT]] = weights.data_ptr(), len(a), len(updates)
    address = weights.data_ptr() + a.nbytes
    first_latent = 0
    for fields, b, column in zip(words[lora.UPDATES :].reshape(len(updates), -1), pieces[1:], columns, strict=True):
        fields[lora.B] = address
        fields[lora.FIRST_PANEL] = column // COLUMNS
        fields[lora.STOP_PANEL] = column // COLUMNS + len(b)
        fields[lora.FIRST_LATENT] = first_latent
        fields[lora.UPDATE_RANK] = b[0].numel() // COLUMNS
        address += b.nbytes
        first_latent += fields[lora.UPDATE_RANK]
    return _PackedEntry(words, weights)


def _in_panels(b: torch.Tensor, first_column: int) -> torch.Tensor:
    """Turn [outputs, rank] into [panel, word, column, element], with zeros for the columns of other updates."""
    before = first_column % COLUMNS
    padded = functional.pad(b, (0, b.shape[1] % 2, before, -(before + len(b)) % COLUMNS))
    return padded.unflatten(1, (-1, 4 // b.element_size())).unflatten(0, (-1, COLUMNS)).transpose(1, 2)
