"""Keeps LoRA adapters on the device: each in one allocation of its own size, and for each matrix a table of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import gcd

import numpy as np
import torch

from workers.kernels.gpu.chip import Chip
from workers.kernels.gpu.device_batch import AdapterTiles
from workers.kernels.gpu.lora import DeviceUpdates, UpdateEntry, add_updates
from workers.kernels.interface import LoRAWeights

_ALIGNMENT = 8
"""Factors start at multiples of this many elements, which allows loads of 16 bytes."""


@dataclass(eq=False)
class TritonLoRATable:
    """The updates to one matrix. It takes nothing of the device while there are none."""

    inputs: int
    outputs: int
    by_slot: dict[int, list[UpdateEntry]] = field(default_factory=dict)
    on_device: DeviceUpdates | None = None


class DeviceAdapters:
    """Owns the adapters' factors, and keeps the matrices' tables pointing at them.

    It calls `progressed` after each table, so that the watchdog does not take the compiler for a hang.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device, chip: Chip, progressed: Callable[[], None]) -> None:
        self._dtype = dtype
        self._device = device
        self._chip = chip
        self._progressed = progressed
        self._tables: list[TritonLoRATable] = []
        self._factors: dict[int, torch.Tensor] = {}  # by slot

    def new_table(self, inputs: int, outputs: int) -> TritonLoRATable:
        self._tables.append(TritonLoRATable(inputs=inputs, outputs=outputs))
        return self._tables[-1]

    def free(self, slot: int) -> None:
        """Release an adapter. No queued step or CUDA graph may use any adapter, since the tables move."""
        self._factors.pop(slot, None)
        self._publish([table for table in self._tables if table.by_slot.pop(slot, None)])

    def load(self, slot: int, updates: Sequence[LoRAWeights]) -> None:
        """Copy an adapter into a free slot, on the same condition as `free`."""
        updates = [update for update in updates if update.a.numel() and update.b.numel()]  # A shard may be empty.
        addresses = self._upload(slot, [factor for update in updates for factor in (update.a, update.b.T)])
        for update, a, b in zip(updates, addresses[::2], addresses[1::2], strict=True):
            entry = UpdateEntry(rank=len(update.a), a=a, b=b, first_output=update.first_output, outputs=len(update.b))
            update.table.by_slot.setdefault(slot, []).append(entry)
        self._publish([table for table in self._tables if slot in table.by_slot])

    def _upload(self, slot: int, factors: list[torch.Tensor]) -> list[int]:
        """Put the factors on the device in one piece, and return their addresses."""
        *starts, total = accumulate((each.numel() + -each.numel() % _ALIGNMENT for each in factors), initial=0)
        joined = torch.empty(total, dtype=self._dtype)
        for start, factor in zip(starts, factors, strict=True):
            joined[start : start + factor.numel()].view(factor.shape).copy_(factor)
        self._factors[slot] = joined.to(self._device)
        return [self._factors[slot].data_ptr() + start * self._dtype.itemsize for start in starts]

    def _publish(self, tables: list[TritonLoRATable]) -> None:
        """Bring changed tables to the device, and compile their kernels, so that no request waits for that."""
        for table in tables:
            table.on_device = None  # first, so that the new table can take its memory
            if table.by_slot:
                table.on_device = _device_updates(table.by_slot, self._device)
                self._launch_without_work(table.on_device, inputs=table.inputs, outputs=table.outputs)
                self._progressed()

    def _launch_without_work(self, updates: DeviceUpdates, inputs: int, outputs: int) -> None:
        zeros = torch.zeros(1, 3, dtype=torch.int32, device=self._device)
        rows, result = (zeros.new_empty(1, width, dtype=self._dtype) for width in (inputs, outputs))
        add_updates(result, rows, updates, AdapterTiles(tiles=zeros, live=zeros), self._chip)


def _device_updates(by_slot: dict[int, list[UpdateEntry]], device: torch.device) -> DeviceUpdates:
    entries = np.zeros((max(by_slot) + 1, max(map(len, by_slot.values())), len(UpdateEntry._fields)), np.int64)
    for slot, parts in by_slot.items():
        entries[slot, : len(parts)] = parts
    every = [entry for parts in by_slot.values() for entry in parts]
    return DeviceUpdates(
        entries=torch.tensor(entries, device=device),
        max_rank=max(entry.rank for entry in every),
        max_outputs=max(entry.outputs for entry in every),
        alignment=gcd(_ALIGNMENT, *(gcd(entry.first_output, entry.outputs) for entry in every)),
    )
