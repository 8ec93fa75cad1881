"""The batch: what the scheduler hands to the kernels of every rank for one step. It holds no tensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

MAX_PROMPT_LOGPROB_ROWS = 128
"""The most prompt tokens whose log-probabilities one step computes. Each takes a row of logits."""


@dataclass(frozen=True)
class Batch:
    """One row for each token to compute, prefill and decode alike. A request's rows are adjacent and in order."""

    tokens: NDArray[np.int32]  # [rows]
    positions: NDArray[np.int32]  # [rows]
    table_starts: NDArray[np.int32]  # [rows] the column of `pages` where the row's request begins
    pages: NDArray[np.int32]  # [pool, columns] the page tables, end to end; ids behind a window are meaningless
    sampled: NDArray[np.int32]  # the rows that need logits

    def __len__(self) -> int:
        return len(self.tokens)

    def requests(self) -> Iterator[slice]:
        """Yield the rows of each request."""
        edges = [0, *(np.flatnonzero(np.diff(self.table_starts)) + 1).tolist(), len(self)]
        return (slice(start, stop) for start, stop in pairwise(edges))

    def split(self, max_rows: int) -> Iterator["Batch"]:
        """Yield smaller batches that do the same work when they are run in order."""
        if len(self) <= max_rows:
            yield self
            return
        for start in range(0, len(self), max_rows):
            rows = slice(start, start + max_rows)
            sampled = self.sampled[(self.sampled >= rows.start) & (self.sampled < rows.stop)] - start
            yield Batch(
                tokens=self.tokens[rows],
                positions=self.positions[rows],
                table_starts=self.table_starts[rows],
                pages=self.pages,
                sampled=sampled,
            )
