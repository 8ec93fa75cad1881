"""Estimates how likely a guessed token is to be right, from how earlier guesses have fared."""

_MEMORY = 0.97
"""So much of a request's record outlasts each further token."""

_MIN_CHANCE = 0.01  # of a hit, and of a miss

_BANDS = 10
_PRIOR_TOKENS = 4.0
_FADING = 0.998
"""So much of a drafter's record outlasts each step. One that was too poor to be used is thus tried again."""


class MissRecord:
    """Corrects a proposer's usual chances for one request, whose text may be easier or harder to guess than most.

    The usual chances weigh as much as a record of `prior_misses` misses.
    """

    __slots__ = ("_expected", "_misses", "_prior_misses")

    def __init__(self, prior_misses: float) -> None:
        self._prior_misses = prior_misses
        self._misses = self._expected = 0.0

    def chance(self, usual: float) -> float:
        ratio = (self._misses + self._prior_misses) / (self._expected + self._prior_misses)
        return 1 - min(1 - _MIN_CHANCE, max(_MIN_CHANCE, ratio * (1 - usual)))

    def note(self, usual: float, was_right: bool) -> None:
        self._misses = _MEMORY * self._misses + (not was_right)
        self._expected = _MEMORY * self._expected + 1 - usual

    def fade(self) -> None:
        """Forget a little in a step without a guess, so that a request which was too hard is tried again."""
        self._misses *= _MEMORY
        self._expected *= _MEMORY


class ConfidenceRecord:
    """Maps the probability that a drafter gives its own token to the chance that the target agrees."""

    def __init__(self) -> None:
        self._right = [0.0] * _BANDS
        self._tokens = [0.0] * _BANDS

    @property
    def mean(self) -> float:
        """The chance of a token that has yet to be drafted."""
        return (sum(self._right) + 0.7 * _PRIOR_TOKENS) / (sum(self._tokens) + _PRIOR_TOKENS)

    def chance(self, confidence: float) -> float:
        band = _band(confidence)
        return (self._right[band] + _PRIOR_TOKENS * (0.2 + 0.75 * confidence)) / (self._tokens[band] + _PRIOR_TOKENS)

    def note(self, confidence: float, was_right: bool) -> None:
        self._right[_band(confidence)] += was_right
        self._tokens[_band(confidence)] += 1

    def fade(self) -> None:
        self._right = [_FADING * count for count in self._right]
        self._tokens = [_FADING * count for count in self._tokens]


def _band(confidence: float) -> int:
    return min(_BANDS - 1, int(confidence * _BANDS))
