"""The batch: what the scheduler hands to the kernels of every rank for one step. It holds no tensor.

Each running request has a slot, under which the ranks keep its page table from step to step. A batch carries only the
entries that have changed, so its size does not grow with the length of its requests.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MAX_PROMPT_LOGPROB_ROWS = 128
"""The most prompt tokens whose log-probabilities one step computes. Each takes a row of logits."""

NO_ADAPTER = -1
"""Stands in place of an adapter's slot, for a row that the base model computes alone."""


def placeholder(sampled_row: int) -> int:
    """Return what stands for a token that the last step samples from this row of its logits, until the host has it."""
    return ~sampled_row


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

    def __len__(self) -> int:
        return len(self.tokens)
