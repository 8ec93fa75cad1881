"""Learns what further rows cost a decode step, and from that prices draft tokens. It touches no tensor.

While a step is bound by memory, further rows are almost free, and once it is bound by arithmetic each costs as much as
a request's own. Where that changes depends on the model, the device and the contexts, so it is measured as the engine
runs. Only the ratio between two consecutive steps of the same size of batch is used, since a machine's speed drifts.

The curve has a slope for each doubling of the rows: 0 if that is free, and 1 if it doubles the time. Each size of batch
also has an overhead for having any draft, such as a GPU's lost overlap. A Kalman filter estimates them all.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import log
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

MARGIN = 1.1
"""A draft must promise this many times what its time would otherwise yield, since both sides are estimates."""

BATCH_MARGIN = 1.4
"""The same beside other requests. Those that drafts speed up leave the rest to finish in a smaller, costlier batch."""

_MIN_SLOPE = 0.02
_SLOPE_DEVIATION = 0.3
_OVERHEAD_DEVIATION = 0.2
_NEIGHBOUR_CORRELATION = 0.7  # What holds for one doubling is likely to hold for the next.
_NOISE = 0.1  # of the logarithm of the ratio between two steps' times
_OUTLIER_DEVIATIONS = 2.5
_STEPS_PER_FADING = 64
_FADING = 0.98
"""So much of what has been learnt outlasts that many steps. A cost that has stopped all drafts is thus tried again."""

_RECENT_SHARE = 0.05

KeyT = TypeVar("KeyT", bound=Hashable)


class StepShape(NamedTuple):
    """The size of a step without prompts."""

    requests: int
    rows: int  # including the drafts'
    has_drafts: bool


@dataclass(frozen=True)
class DraftChoice(Generic[KeyT]):
    lengths: dict[KeyT, int]  # none is 0
    surplus: float  # the tokens that they should gain, beyond their price


@dataclass(frozen=True)
class Price:
    """What drafting costs in one step, counted in the tokens that the engine would make in the same time."""

    of_rows: NDArray[np.float64]  # [j]: of j draft tokens, up to as many as the step has room for
    of_step: float  # of the whole step without drafts
    of_prompt_token: float  # of a row in a step that is bound by arithmetic
    step_seconds: float  # 0 until one has been measured

    @property
    def can_pay(self) -> bool:
        """Whether any draft would be worth its rows, if it were certain to be right."""
        return bool((self.of_rows < np.arange(len(self.of_rows))).any())

    def choose(self, chances: Mapping[KeyT, Sequence[float]]) -> DraftChoice[KeyT]:
        """Choose the draft lengths that gain most. Each request's chances must never rise from token to token."""
        ranked = [(chance, key) for key, own in chances.items() for chance in own]
        ranked.sort(key=lambda entry: -entry[0])
        gain = best_surplus = 0.0
        best_count = 0
        for count, ((chance, _), price) in enumerate(zip(ranked, self.of_rows[1:].tolist(), strict=False), start=1):
            gain += chance
            if gain - price > best_surplus:
                best_surplus = gain - price
                best_count = count
        lengths: dict[KeyT, int] = {}
        for _, key in ranked[:best_count]:
            lengths[key] = lengths.get(key, 0) + 1
        return DraftChoice(lengths=lengths, surplus=best_surplus)


class StepCosts:
    """The cost of decode steps of up to `max_rows` rows. At first it assumes that `free_rows` cost little more than 1.

    A draft token is priced as `rows_per_draft` rows, which is more than 1 where some must be computed twice.
    """

    def __init__(self, max_rows: int, free_rows: int, rows_per_draft: float = 1.0) -> None:
        self._max_rows = max_rows
        self._rows_per_draft = rows_per_draft
        self._octaves = np.arange(max_rows.bit_length() + 1)
        # The first guess is hopeful, since a cost is learnt only by trying.
        slopes = np.interp(self._octaves - np.log2(free_rows), [-1, 0, 1], [0.05, 0.4, 0.7])
        self._prior = np.concatenate([slopes, np.zeros_like(slopes)])
        likeness = _NEIGHBOUR_CORRELATION ** np.abs(self._octaves[:, None] - self._octaves)
        self._prior_covariance = np.kron(np.diag([_SLOPE_DEVIATION**2, _OVERHEAD_DEVIATION**2]), likeness)
        self._estimate = self._prior.copy()
        self._covariance = self._prior_covariance.copy()
        self._curves: dict[tuple[int, int], tuple[NDArray[np.float64], float]] = {}  # for the present estimate
        self._previous: tuple[StepShape, float] | None = None
        self._steps = 0
        self._step_seconds = 0.0  # of the latest steps, had they had no drafts
        self._recent_tokens = self._recent_time = 1.0  # of one request, with such a step as the unit of time

    def price(self, requests: int, rows: int) -> Price:
        """Price the drafts of a step that has so many requests and rows without them."""
        extra_time, prompt_token_time = self._curve(requests, rows)
        # Time is worth what the engine has lately made of it, and never less than it makes without drafts.
        margin = MARGIN if requests == 1 else BATCH_MARGIN
        of_step = margin * requests * max(1.0, self._recent_tokens / self._recent_time)
        return Price(
            of_rows=of_step * extra_time,
            of_step=of_step,
            of_prompt_token=of_step * prompt_token_time,
            step_seconds=self._step_seconds,
        )

    def record(self, shape: StepShape, *, tokens: int, seconds: float, drafting_seconds: float) -> None:
        """Learn from a step that has directly followed the last one, and took `seconds` beside its drafter's passes."""
        if self._previous and self._previous[0].requests == shape.requests and self._previous[0] != shape:
            self._learn(self._terms(shape) - self._terms(self._previous[0]), log(seconds / self._previous[1]))
        self._previous = shape, seconds
        extra_time, _ = self._curve(shape.requests, shape.requests)
        drafts = round((shape.rows - shape.requests) / self._rows_per_draft)
        time = 1 + float(extra_time[min(drafts, len(extra_time) - 1)])
        self._step_seconds = seconds / time
        time += drafting_seconds / self._step_seconds
        self._recent_tokens += _RECENT_SHARE * (tokens / shape.requests - self._recent_tokens)
        self._recent_time += _RECENT_SHARE * (time - self._recent_time)
        self._steps += 1
        if self._steps % _STEPS_PER_FADING == 0:
            self._fade()

    def interrupt(self) -> None:
        """Note a step that cannot be compared with the next, such as one with a prompt."""
        self._previous = None

    def _curve(self, requests: int, rows: int) -> tuple[NDArray[np.float64], float]:
        """Return, as shares of a step's time, what each number of draft tokens adds, and what a prompt token takes."""
        if (requests, rows) not in self._curves:
            slopes, overheads = np.split(self._estimate, 2)
            doublings = np.concatenate([[0], slopes[:-1].clip(min=_MIN_SLOPE).cumsum()])
            all_rows = rows + self._rows_per_draft * np.arange(max(0, self._max_rows - rows) + 1)
            times = np.exp2(np.interp(np.log2(all_rows), self._octaves, doublings))
            times /= times[0]
            prompt_token_time = times[-1] / all_rows[-1]
            times[1:] *= np.exp2(max(0, overheads[requests.bit_length() - 1]))
            self._curves[requests, rows] = times - 1, prompt_token_time
        return self._curves[requests, rows]

    def _terms(self, shape: StepShape) -> NDArray[np.float64]:
        """Return how much of each slope and overhead is in the binary logarithm of a step's time."""
        overheads = np.zeros(len(self._octaves))
        overheads[shape.requests.bit_length() - 1] = shape.has_drafts
        return np.concatenate([(np.log2(shape.rows) - self._octaves).clip(0, 1), overheads])

    def _learn(self, terms: NDArray[np.float64], log_ratio: float) -> None:
        spread = self._covariance @ terms
        variance = terms @ spread + _NOISE**2
        limit = _OUTLIER_DEVIATIONS * variance**0.5  # Another process may have taken the cores.
        surprise = min(max(log_ratio / log(2) - terms @ self._estimate, -limit), limit)
        self._estimate += spread * (surprise / variance)
        self._covariance -= np.outer(spread, spread / variance)
        self._curves.clear()

    def _fade(self) -> None:
        self._estimate = self._prior + _FADING * (self._estimate - self._prior)
        self._covariance = self._prior_covariance + _FADING**2 * (self._covariance - self._prior_covariance)
        self._curves.clear()
