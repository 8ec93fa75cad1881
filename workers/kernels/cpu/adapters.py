"""Packs LoRA adapters, records their instructions, and plans each step for them. `lora` has the kernels and formats."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from kvcache.slabs import allocate
from workers.batch import NO_ADAPTER
from workers.kernels.cpu import lora
from workers.kernels.cpu.memory import RowBuffer, round_up
from workers.kernels.cpu.products import PackedMatrix
from workers.kernels.cpu.program import Fields, TapeProgram
from workers.kernels.cpu.simd import LANES
from workers.kernels.cpu.tape import Opcode
from workers.kernels.cpu.tile import COLUMNS, ROWS
from workers.kernels.host_batch import HostBatch
from workers.kernels.interface import LoRAWeights
from workers.model.lora import ADAPTER_SLOTS

_LINE_WORDS = 8
"""An entry's fields take whole cache lines, so that its matrices are aligned."""


class CpuLoRATable:
    """This back end's `LoRATable`. Its columns are the matrix's outputs, with the padding of the panels among them."""

    def __init__(self, matrix: PackedMatrix) -> None:
        self.words = torch.zeros(1 + ADAPTER_SLOTS, dtype=torch.int64)
        self._stretches: list[tuple[int, int]] = []  # each as its outputs, and its columns
        for panels in matrix.in_order:
            sides = 2 if panels.gated else 1
            self._stretches += [(panels.outputs, panels.count * COLUMNS // sides)] * sides

    def column_of(self, output: int) -> int:
        first_column = 0
        for outputs, columns in self._stretches:
            if output < outputs:
                break
            output -= outputs
            first_column += columns
        return first_column + output

    def point(self, slot: int, address: int) -> None:
        words = self.words.numpy()
        words[1 + slot] = address
        words[0] = np.count_nonzero(words[1:])


class _PackedAdapter(NamedTuple):
    """One adapter's entries. They lie in one piece in the order of the layers, for huge pages and for prefetching."""

    memory: torch.Tensor
    tables: list[CpuLoRATable]  # those that point into it


class CpuAdapters:
    """Holds one rank's adapters, and all that the tape's LoRA instructions point to."""

    def __init__(self, program: TapeProgram, max_rows: int, dtype: torch.dtype, operand_dtype: torch.dtype) -> None:
        self._program = program
        self._dtype = dtype
        self._vector_length = 4 * LANES // operand_dtype.itemsize  # in operands
        self._adapters: dict[int, _PackedAdapter] = {}  # by slot
        self._latents = torch.zeros(max_rows, 0, dtype=operand_dtype)
        # The plans for all rows, and for the sampled ones.
        self._plans = torch.zeros(2, lora.RUNS + lora.RUN_SIZE * max_rows, dtype=torch.int64)
        self._plan_words = self._plans.numpy()
        self._run_of_row = np.zeros((2, max_rows), np.int64)
        self._plan_words[:, lora.RUN_OF_ROW] = [each.ctypes.data for each in self._run_of_row]

    def record_shrink(self, rows: RowBuffer, table: CpuLoRATable) -> Fields:
        """Record the first half of a layer's updates, and return the fields with which its products do the second."""
        fields: Fields = {"lora": table.words, "lora_plan": self._plans[int(rows.sampled)]}
        depth = round_up(rows.width, self._vector_length)
        self._program.record(Opcode.LORA_SHRINK, source=rows, target=rows, depth=depth, **fields)  # It has no target.
        return fields

    def set(self, slot: int, updates: Sequence[LoRAWeights]) -> None:
        if former := self._adapters.pop(slot, None):
            for table in former.tables:
                table.point(slot, address=0)
        by_table = defaultdict(list)
        for update in updates:
            by_table[update.table].append(update)
        if not by_table:
            return
        entries = [_pack(table, own, self._dtype, self._vector_length) for table, own in by_table.items()]
        self._widen_latents(max(int(entry[lora.RANK]) for entry in entries))
        memory = torch.cat(entries, out=allocate(sum(map(len, entries)), torch.int64, torch.device("cpu")))
        self._adapters[slot] = _PackedAdapter(memory, tables=list(by_table))
        for table, entry in zip(by_table, memory.split(list(map(len, entries))), strict=True):
            table.point(slot, entry.data_ptr())

    def plan(self, batch: HostBatch) -> None:
        """Tell the tape's instructions which rows of the next run have which adapter."""
        if batch.adapters is None:
            self._plan_words[:, lora.RUN_COUNT] = 0
            return
        for index, slots in enumerate((batch.adapters, batch.adapters[batch.sampled])):
            begins_run = np.diff(slots, prepend=NO_ADAPTER) != 0
            begins_run[::ROWS] = slots[::ROWS] != NO_ADAPTER  # So runs keep to the tiles of a linear layer.
            starts = np.flatnonzero(begins_run)
            runs = np.column_stack([starts, np.append(starts, len(slots))[1:], slots[starts]])
            plan = self._plan_words[index]
            plan[lora.RUN_COUNT] = len(runs)
            plan[lora.FIRST_ADAPTED_ROW] = np.count_nonzero(slots == NO_ADAPTER)
            plan[lora.RUNS : lora.RUNS + runs.size] = runs.ravel()
            self._run_of_row[index, : len(slots)] = begins_run.cumsum() - 1

    def _widen_latents(self, rank: int) -> None:
        if rank > self._latents.shape[1]:
            self._latents = self._latents.new_zeros(len(self._latents), round_up(rank, COLUMNS))
            self._plan_words[:, lora.LATENTS] = self._latents.data_ptr()
            self._plan_words[:, lora.LATENT_STRIDE] = self._latents.stride(0)


def _pack(table: CpuLoRATable, updates: Sequence[LoRAWeights], dtype: torch.dtype, vector: int) -> torch.Tensor:
    """Return one adapter's entry for one matrix, in 64-bit words: its fields, all A, and then each B."""
    a = torch.cat(
        [functional.pad(each.a.to(dtype), (0, -each.a.shape[1] % vector, 0, len(each.a) % 2)) for each in updates]
    )
    pieces = [a.unflatten(0, (-1, 2)).unflatten(2, (-1, vector)).transpose(1, 2)]
    columns = [table.column_of(update.first_output) for update in updates]
    pieces += [_in_strips(update.b.to(dtype), column) for update, column in zip(updates, columns, strict=True)]

    words = np.zeros(round_up(lora.UPDATES + lora.UPDATE_SIZE * len(updates), _LINE_WORDS), np.int64)
    words[[lora.A, lora.RANK, lora.UPDATE_COUNT]] = words.nbytes, len(a), len(updates)
    offset = words.nbytes + a.nbytes
    first_latent = 0
    for index, (b, column) in enumerate(zip(pieces[1:], columns, strict=True)):
        fields = words[lora.UPDATES + index * lora.UPDATE_SIZE :]
        fields[lora.B] = offset
        fields[lora.FIRST_STRIP] = column // LANES
        fields[lora.STOP_STRIP] = column // LANES + len(b)
        fields[lora.FIRST_LATENT] = first_latent
        fields[lora.UPDATE_RANK] = b[0].numel() // LANES
        offset += b.nbytes
        first_latent += fields[lora.UPDATE_RANK]
    return torch.cat([torch.from_numpy(words), *(piece.flatten().view(torch.int64) for piece in pieces)])


def _in_strips(b: torch.Tensor, first_column: int) -> torch.Tensor:
    """Turn [outputs, rank] into [strip, word, column, element], with zeros for the columns of other updates."""
    before = first_column % LANES
    padded = functional.pad(b, (0, b.shape[1] % 2, before, -(before + len(b)) % LANES))
    return padded.unflatten(1, (-1, 4 // b.element_size())).unflatten(0, (-1, LANES)).transpose(1, 2)
