"""The plan of one step. It is all that a rank is told, and it holds no tensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

MAX_PROMPT_LOGPROB_ROWS = 128
"""The most prompt tokens whose log-probabilities one step computes. Each takes a row of logits."""


@dataclass(frozen=True)
class Batch:
    """One row per token to compute. A request's rows are adjacent and in order of position."""

    tokens: NDArray[np.int32]  # [rows]
    positions: NDArray[np.int32]  # [rows]
    tables: NDArray[np.int32]  # [rows] the column of `pages` where the row's request begins
    pages: NDArray[np.int32]  # [pool, columns] page ids; window ids mean nothing behind a request's window
    sampled: NDArray[np.int32]  # the rows that need logits

    def __len__(self) -> int:
        return len(self.tokens)

    def requests(self) -> Iterator[slice]:
        """The rows of each request."""
        edges = [0, *(np.flatnonzero(np.diff(self.tables)) + 1).tolist(), len(self)]
        return (slice(start, stop) for start, stop in pairwise(edges))

    def split(self, most_rows: int) -> Iterator["Batch"]:
        """Smaller batches that, run in order, do the same."""
        if len(self) <= most_rows:
            yield self
            return
        for start in range(0, len(self), most_rows):
            rows = slice(start, start + most_rows)
            sampled = self.sampled[(self.sampled >= rows.start) & (self.sampled < rows.stop)] - start
            yield Batch(self.tokens[rows], self.positions[rows], self.tables[rows], self.pages, sampled)
