"""Page tables in the host's memory, and a batch as the CPU and reference back ends read it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from workers.batch import Batch, RowStates, equal_runs
from workers.kernels.row_store import RowStore


@dataclass(frozen=True)
class HostBatch:
    """A `Batch` together with the whole page tables."""

    tokens: NDArray[np.int32]  # [rows]
    positions: NDArray[np.int32]  # [rows]
    table_starts: NDArray[np.int32]  # [rows] the column of `pages` where the row's request begins
    pages: NDArray[np.int32]  # [pool, columns] the page tables of all slots, end to end
    sampled: NDArray[np.int32]  # the rows that need logits
    table_width: int = 1  # the columns of one slot
    token_types: NDArray[np.int32] | None = None  # this and the rest are as in `Batch`
    adapters: NDArray[np.int32] | None = None
    states: RowStates | None = None
    whole: "HostBatch | None" = None  # the batch that this one was split from
    first_row: int = 0  # in `whole`

    def __len__(self) -> int:
        return len(self.tokens)

    def requests(self) -> list[slice]:
        """List the rows of each request."""
        return equal_runs(self.table_starts)

    def slot_of(self, row: int) -> int:
        """Return the slot of a row's request."""
        return int(self.table_starts[row]) // self.table_width

    def split(self, max_rows: int) -> Iterator["HostBatch"]:
        """Yield smaller batches that do the same work when they are run in order. That needs a KV cache."""
        for start in range(0, len(self), max_rows):
            rows = slice(start, start + max_rows)
            yield replace(
                self,
                tokens=self.tokens[rows],
                positions=self.positions[rows],
                table_starts=self.table_starts[rows],
                sampled=self.sampled[(self.sampled >= rows.start) & (self.sampled < rows.stop)] - start,
                adapters=None if self.adapters is None else self.adapters[rows],
                states=self.states[rows] if self.states else None,
                whole=self,
                first_row=start,
            )

    def share_of(self, store: RowStore, sampled: bool) -> torch.Tensor:
        """Return this batch's part of a store that holds all rows of the whole batch, or all its sampled ones."""
        whole = self.whole or self
        if not sampled:
            return store.rows(len(whole))[self.first_row :][: len(self)]
        return store.rows(len(whole.sampled))[int(whole.sampled.searchsorted(self.first_row)) :][: len(self.sampled)]


class HostPageTables:
    """One rank's copy of every slot's page table. It grows with the number of slots and with the longest request."""

    def __init__(self, pools: int) -> None:
        self._ids = np.zeros((pools, 0, 1), np.int32)  # [pool, slot, index]

    def apply(self, batch: Batch) -> HostBatch:
        """Take over the batch's page changes. The result is valid until the next call."""
        if changes := batch.page_changes:
            self._make_room(slot=int(changes.slots.max()), index=int(changes.indices.max()))
            self._ids[:, changes.slots, changes.indices] = changes.ids
        pools, slots, width = self._ids.shape
        return HostBatch(
            tokens=batch.tokens,
            positions=batch.positions,
            table_starts=batch.slots * width,
            pages=self._ids.reshape(pools, slots * width),
            sampled=batch.sampled,
            table_width=width,
            token_types=batch.token_types,
            adapters=batch.adapters,
            states=batch.states,
        )

    def _make_room(self, slot: int, index: int) -> None:
        _, slots, width = self._ids.shape
        if slot >= slots or index >= width:
            more_slots = max(0, (1 << slot.bit_length()) - slots)
            more_width = max(0, (1 << index.bit_length()) - width)
            self._ids = np.pad(self._ids, [(0, 0), (0, more_slots), (0, more_width)])
