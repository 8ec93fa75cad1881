"""The batch: what the scheduler hands to the kernels of every rank for one step. It holds no tensor.

Each running request has a slot, under which the ranks keep its page table from step to step. A batch carries only the
entries that have changed, so its size does not grow with the length of its requests.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from kvcache.states import NO_STATE as NO_STATE

MAX_PROMPT_LOGPROB_ROWS = 128
"""The most prompt tokens whose log-probabilities one step computes. Each takes a row of logits."""

NO_ADAPTER = -1
"""Stands in place of an adapter's slot, for a row that the base model computes alone."""


def placeholder(sampled_row: int) -> int:
    """Return what stands for a token that the last step samples from this row of its logits, until the host has it."""
    return ~sampled_row


def equal_runs(by_row: NDArray[np.int32]) -> list[slice]:
    """List the runs of adjacent rows that have the same value."""
    edges = [0, *(np.flatnonzero(np.diff(by_row)) + 1).tolist(), len(by_row)]
    return [slice(start, stop) for start, stop in pairwise(edges)]


@dataclass(frozen=True)
class PageChanges:
    """New entries for the ranks' page tables. An id behind a request's sliding window is meaningless."""

    slots: NDArray[np.int32]  # [changes]
    indices: NDArray[np.int32]  # [changes] the page's place in its request
    ids: NDArray[np.int32]  # [pool, changes]

    def __len__(self) -> int:
        return len(self.slots)


NO_PAGE_CHANGES = PageChanges(
    slots=np.zeros(0, np.int32), indices=np.zeros(0, np.int32), ids=np.zeros((1, 0), np.int32)
)


@dataclass(frozen=True)
class RowStates:
    """The state slots of each row, in a model with recurrent layers.

    A row updates the state that is in its source, and leaves the result in its target. A request's later rows each
    read the target of the row before, so a change of target leaves a snapshot behind, and nothing is ever copied. Its
    first row reads zeros if the source is `NO_STATE`. No request writes a slot that another reads or writes.
    """

    sources: NDArray[np.int32]  # [rows]
    targets: NDArray[np.int32]  # [rows]

    def __getitem__(self, rows: slice) -> "RowStates":
        return RowStates(sources=self.sources[rows], targets=self.targets[rows])

    def segments(self) -> list[slice]:
        """List the runs of rows that have one target. A kernel need read and write a state only once for each."""
        return equal_runs(self.targets)


@dataclass(frozen=True)
class Batch:
    """One row for each token to compute, prefill and decode alike. A request's rows are adjacent and in order.

    A pooling model's batch holds whole inputs. Each has a slot for this step alone, and no pages.
    """

    tokens: NDArray[np.int32]  # [rows] ids or, for an asynchronous back end, also placeholders
    positions: NDArray[np.int32]  # [rows]
    slots: NDArray[np.int32]  # [rows] the slot of the row's request
    sampled: NDArray[np.int32]  # the rows that need logits, or that are pooled
    page_changes: PageChanges
    token_types: NDArray[np.int32] | None = None  # [rows] for a pooling model
    adapters: NDArray[np.int32] | None = None  # [rows] LoRA slots in rising order; None if all would be `NO_ADAPTER`
    states: RowStates | None = None  # for a model with recurrent layers

    def __len__(self) -> int:
        return len(self.tokens)
