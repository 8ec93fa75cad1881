"""Slots that are filled inside a step: which item each holds, and which gives way. It touches no tensor.

The expert cache and HiSparse's hot buffers both claim slots between choosing their items and using them. A GPU follows
the same rules in `workers.kernels.gpu.expert_cache` and `workers.kernels.gpu.hot_buffers`.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

EMPTY = -1
"""The owner of a slot that holds nothing, and the slot of an item that has none."""

RECENT_DECAY = 0.5
LASTING_DECAY = 0.5 ** (1 / 32)
"""What one step leaves of each of an expert's two averages. `benchmarks/expert_traces.py` compares this with LRU."""

STREAMING_CHOICES = 2
"""A step streams whole layers if it has this many choices for each expert, since it then needs nearly all of them."""

Indices = NDArray[Any]


class Claim(NamedTuple):
    slots: Indices  # of each wanted item; `EMPTY` only if there are more of those than slots
    missed: Indices  # which of the wanted items must be fetched into their slots
    evicted: Indices  # the items that have lost theirs


def claim_slots(owners: Indices, worth: NDArray[np.float32], wanted: Indices) -> Claim:
    """Give a slot to each item of `wanted`, which is sorted and not empty. This updates `owners`.

    Those without one take the empty slots, and then the others that are worth least, unless those are wanted too.
    """
    places = wanted.searchsorted(owners).clip(max=len(wanted) - 1)
    is_wanted = wanted[places] == owners
    slots = np.full(len(wanted), EMPTY)
    slots[places[is_wanted]] = np.flatnonzero(is_wanted)
    missed = np.flatnonzero(slots == EMPTY)[: len(owners) - np.count_nonzero(is_wanted)]
    if not len(missed):
        return Claim(slots, missed=missed, evicted=missed)
    ranks = np.where(is_wanted, np.inf, np.where(owners == EMPTY, -np.inf, worth))
    slots[missed] = victims = ranks.argpartition(len(missed) - 1)[: len(missed)]
    evicted = owners[victims]
    owners[victims] = wanted[missed]
    return Claim(slots, missed=missed, evicted=evicted[evicted != EMPTY])


def keep_hottest(owners: Indices, heat: NDArray[np.float32], count: int) -> Indices:
    """Return the owners of `count` slots. The hottest stay, and each keeps its slot unless that is gone."""
    held = np.flatnonzero(owners != EMPTY)
    kept = held[(-heat[owners[held]]).argsort(kind="stable")[:count]]
    resized = np.full(count, EMPTY, owners.dtype)
    staying, moving = kept[kept < count], kept[kept >= count]
    resized[staying] = owners[staying]
    resized[np.flatnonzero(resized == EMPTY)[: len(moving)]] = owners[moving]
    return resized


def streamed_share(streaming_rows: int) -> float:
    """Return the share that a step which streams gives each of its experts: twice that of an average expert."""
    return 2 * STREAMING_CHOICES / streaming_rows


class ExpertTable:
    """Says which experts have the slots. An expert's number counts on through all layers.

    Its heat is the sum of two moving averages of the share of tokens that choose it, whether or not it has a slot. The
    recent one acts as LRU does, and the lasting one as LFU. The coldest expert gives way.

    A step that streams gives all its experts one modest share in the recent average, and nothing in the lasting one.
    So a long prompt passes through the coldest slots, but keeps its experts from chunk to chunk if they fit there. An
    expert that none of those many tokens chose has gone out of use, so its lasting average falls at the recent rate,
    unless that is above the modest share. Such an expert is hot, and no prompt displaces it.
    """

    def __init__(self, layers: int, experts: int, slots: int, streaming_rows: int) -> None:
        self.owners = np.full(slots, EMPTY)
        self._recent = np.zeros((layers, experts), np.float32)
        self._lasting = np.zeros((layers, experts), np.float32)
        self.streaming_rows = streaming_rows
        self.hits = 0
        self.misses = 0

    @property
    def heat(self) -> NDArray[np.float32]:
        return (self._recent + self._lasting).ravel()

    def warm(self, layers: int | slice, counts: Indices, rows: int) -> None:
        """Note how many of a step's `rows` have chosen each expert of some layers. Unless it streams, they are hits."""
        if rows >= self.streaming_rows:
            share, lasting = streamed_share(self.streaming_rows), self._lasting[layers]
            _average_in(self._recent[layers], (counts > 0) * share, RECENT_DECAY)
            lasting[(counts == 0) & (lasting < share)] *= RECENT_DECAY
            return
        _average_in(self._recent[layers], counts / rows, RECENT_DECAY)
        _average_in(self._lasting[layers], counts / rows, LASTING_DECAY)
        self.hits += int(np.count_nonzero(counts))

    def claim(self, layer: int, counts: Indices, rows: int) -> tuple[Indices, Indices]:
        """Give slots to the chosen experts of one layer. Return those to fetch, and those that were evicted."""
        self.warm(layer, counts, rows)
        wanted = layer * len(counts) + np.flatnonzero(counts)
        if not len(wanted):
            return wanted, wanted
        claim = claim_slots(self.owners, self.heat[self.owners], wanted)
        if rows < self.streaming_rows:
            self.hits -= len(claim.missed)
            self.misses += len(claim.missed)
        return wanted[claim.missed], claim.evicted


def _average_in(averages: NDArray[np.float32], shares: NDArray[Any], decay: float) -> None:
    averages[:] = decay * averages + (1 - decay) * shares.astype(np.float32)
