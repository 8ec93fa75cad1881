"""Divides a device between its models with knowledge of every request to come. It shares no code with the policy.

Each second it searches all divisions for the one that saves the most tokens over a horizon, and resizes at once and at
no cost. Inside each cache, eviction stays LRU.
"""

from bisect import bisect_right

import numpy as np

from benchmarks.bursts.trace import PAGE, Turn
from kvcache.sequence import PagedSequence
from tests.support.serving_world import ServingReplica

UNIT_PAGES = 8

FAR_HORIZONS = 6
"""A request counts for less the further off it is, by a factor of e for each horizon, and not at all beyond these."""

SERVED_SECONDS = 2
"""A request that was sent longer ago is taken to have left its pages in the cache."""


class Future:
    """One model's requests, each with the pages that an LRU cache needs to keep its chat until it comes."""

    def __init__(self, turns: list[Turn]) -> None:
        self._turns = turns
        self._times = [turn.time for turn in turns]
        self._pages_needed = np.zeros(len(turns), int)
        self._tokens = np.array([turn.known_tokens for turn in turns], float)
        latest: list[Turn] = []  # of each chat, oldest first
        for index, turn in enumerate(turns):
            if turn.previous:
                place = len(latest) - 1 - latest[::-1].index(turn.previous)
                self._pages_needed[index] = 1 + sum(each.kept_tokens for each in latest[place:]) // PAGE
                del latest[place]
            latest.append(turn)

    def savings(self, replica: ServingReplica, now: float, horizon: float, units: int) -> np.ndarray:
        """Return the tokens that each size, in units, will save. A chat that has been evicted is past saving."""
        first, last = (bisect_right(self._times, now + ahead) for ahead in (0, FAR_HORIZONS * horizon))
        tokens = self._tokens[first:last].copy()
        for index, turn in enumerate(self._turns[first:last]):
            if turn.previous and turn.previous.time < now - SERVED_SECONDS:
                tokens[index] = replica.scheduler.cache.match(PagedSequence(turn.prompt)).resumable * PAGE
        tokens *= np.exp((now - np.array(self._times[first:last])) / horizon)
        needed = -(-self._pages_needed[first:last] // UNIT_PAGES)
        return np.bincount(needed, tokens, minlength=units + 1)[: units + 1].cumsum()


def best_division(savings: list[np.ndarray], least_units: list[int]) -> list[int]:
    """Divide all units so that the savings add up to the most, by dynamic programming."""
    units = len(savings[0]) - 1
    taken = np.arange(units + 1)
    left = taken[:, None] - taken  # [total, this model's part]
    best = np.where(taken == 0, 0.0, -np.inf)
    choices = []
    for saving, least in zip(savings, least_units, strict=True):
        value = saving + 1e-6 * np.sqrt(taken)  # What nobody needs is shared evenly.
        table = np.where((left >= 0) & (taken >= least), best[left.clip(min=0)] + value, -np.inf)
        best = table.max(axis=1)
        choices.append(table.argmax(axis=1))
    division = []
    for choice in reversed(choices):
        division.append(int(choice[units]))
        units -= division[-1]
    return division[::-1]
