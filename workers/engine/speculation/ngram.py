"""The n-gram proposer, also called prompt lookup: a reply that has begun to repeat a text will probably go on.

That text is the request's prediction, its prompt or its reply so far, and never another request's. Each request has a
cursor in one of them. The cursor moves on for as long as it is right, so a search is needed only after a miss.
"""

from array import array
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from workers.engine.request_state import RequestState
from workers.engine.speculation.acceptance import MissRecord
from workers.engine.speculation.proposer import DraftLimits, Guess, Proposer
from workers.engine.speculation.step_costs import Price

LONGEST_SEARCH = 16
"""A search compares up to this many of the request's last tokens."""

SEARCHES_PER_STEP = 4
"""Requests take turns at these, so that a large batch spends no more on searching than a small one."""

MIN_CHANCE = 0.03

_BANDS = 4
"""A request keeps separate records for matches of 1, 2 to 3, 4 to 7, and more tokens."""

_PREDICTION_MATCH = 8
"""The start of a prediction is trusted as much as a match of this many tokens."""


class NgramProposer(Proposer):
    def __init__(self) -> None:
        self._cursors: dict[RequestState, _MatchCursor] = {}
        self._steps = 0

    def propose(self, limits: DraftLimits, price: Price) -> dict[RequestState, Guess]:
        self._steps += 1
        lost = []
        for state in limits:
            cursor = self._cursors.get(state) or self._cursors.setdefault(state, _MatchCursor(state))
            cursor.catch_up()
            if not cursor.matched:
                lost.append(cursor)
        for cursor in sorted(lost, key=attrgetter("searched_at"))[:SEARCHES_PER_STEP]:
            cursor.search()
            cursor.searched_at = self._steps
        cursors = self._cursors
        return {state: cursors[state].guess(limit) for state, limit in limits.items() if cursors[state].matched}

    def release(self, state: RequestState) -> None:
        self._cursors.pop(state, None)


class _MatchCursor:
    """The place in a text that one request seems to be repeating."""

    def __init__(self, state: RequestState) -> None:
        self.searched_at = 0
        self._tokens = state.tokens
        self._prediction = array("i", state.request.prediction)
        self._records = [MissRecord(prior_misses=1) for _ in range(_BANDS)]
        self._seen = state.prompt_length  # how many of the request's tokens it has followed
        self._source = self._prediction
        self._next = 0  # the index in `_source` of the token that should follow those
        self.matched = _PREDICTION_MATCH if self._prediction else 0  # the tokens before it that agree; 0 if it is lost

    def catch_up(self) -> None:
        """Compare the request's new tokens with the source. That teaches as much whether or not they were drafted."""
        known = len(self._tokens) - (self._tokens[-1] < 0)
        for position in range(self._seen, known):
            if not self.matched:
                break
            was_right = self._tokens[position] == self._source[self._next]
            self._record_of(self.matched).note(_usual_chance(self.matched), was_right)
            self._next += was_right
            self.matched = self.matched + 1 if was_right and self._next < len(self._source) else 0
        self._seen = known

    def search(self) -> None:
        """Move to the longest match of the request's last tokens.

        Among equals it takes the nearest to its old place, where an edited text goes on, or else the latest.
        """
        tail = self._tokens[max(0, self._seen - LONGEST_SEARCH) : self._seen]
        former = self._source
        former_next = self._next
        for source, length in (self._prediction, len(self._prediction)), (self._tokens, self._seen):
            matched, places = _longest_matches(np.frombuffer(source, np.int32, length), tail) if length else (0, None)
            if places is not None and matched > self.matched:
                self.matched = matched
                self._source = source
                self._next = int(places[np.abs(places - former_next).argmin() if source is former else -1])

    def guess(self, limit: int) -> Guess:
        pending = len(self._tokens) - self._seen  # A placeholder's token is guessed too, but is no part of the draft.
        wanted = pending + limit
        if self._source is self._tokens:  # A match that runs into the reply's end is a loop, which goes on.
            period = self._source[self._next : min(self._seen, self._next + wanted)].tolist()
            tokens = (period * -(-wanted // len(period)))[:wanted]
        else:
            tokens = self._source[self._next : self._next + wanted].tolist()
        chances = []
        chance = 1.0
        for matched in range(self.matched, self.matched + len(tokens)):
            chance *= self._record_of(matched).chance(_usual_chance(matched))
            if chance < MIN_CHANCE:
                break
            chances.append(chance)
        return Guess(tokens=tokens[pending : len(chances)], chances=chances[pending:])

    def _record_of(self, matched: int) -> MissRecord:
        return self._records[min(matched.bit_length(), _BANDS) - 1]


def _usual_chance(matched: int) -> float:
    """Return the chance that a match of this length goes on for one more token."""
    return matched / (matched + 3)


def _longest_matches(text: NDArray[np.int32], tail: "array[int]") -> tuple[int, NDArray[np.intp]]:
    """Return how many of the last tokens of `tail` are found in `text`, and the index of the token after each find."""
    places = np.flatnonzero(text[:-1] == tail[-1]) + 1
    matched = min(1, len(places))
    while 0 < matched < len(tail):
        longer = places[(places > matched) & (text.take(places - matched - 1, mode="clip") == tail[-matched - 1])]
        if not len(longer):
            break
        places = longer
        matched += 1
    return matched, places
