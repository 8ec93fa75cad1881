"""What the proposers that run a model share: one pass for each draft token, for as long as another pass should pay.

The drafter samples with the request's own settings and noise. Where its distribution is near the target's, the two
then pick the same token, at any temperature.
"""

import logging
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch

from workers.engine.request_state import RequestState
from workers.engine.speculation.acceptance import ConfidenceRecord, MissRecord
from workers.engine.speculation.ngram import NgramProposer
from workers.engine.speculation.proposer import DraftLimits, Guess, Proposer
from workers.engine.speculation.step_costs import Price
from workers.kernels.interface import Kernels
from workers.kernels.noise import NOT_FINITE

TRUSTED_LOOKUP = 3.0
"""An n-gram guess that should gain this many tokens is taken in place of the drafter's, since it costs no pass."""

_RECENT_SHARE = 0.1
_MAX_SURPRISE = 2.0
_RETURN_SHARE = 0.002
"""In each step, the cost of a pass moves this far back to its first estimate, so that a slow spell is forgotten."""


class DrafterLogits(NamedTuple):
    """The result of one pass. A request that could not take part, for lack of pages for instance, is left out."""

    states: list[RequestState]
    logits: torch.Tensor | None = None  # [states, vocabulary], as the drafter's kernels laid them out
    is_typical: bool = True  # if not, it did other work too, and its time says nothing of the next pass's


@dataclass(slots=True)
class _History:
    """One request's record, and its latest guess until the true tokens are known."""

    misses: MissRecord = field(default_factory=lambda: MissRecord(prior_misses=4))
    position: int = 0
    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)


class ModelProposer(Proposer, ABC):
    """Drafts with a model that `kernels` run. `pass_share` first estimates a pass's time over a target step's."""

    def __init__(self, kernels: Kernels, pass_share: float) -> None:
        self._kernels = kernels
        self._first_pass_share = self._pass_share = pass_share
        self._lookup = NgramProposer()
        self._records = {is_sampled: ConfidenceRecord() for is_sampled in (False, True)}
        self._histories: dict[RequestState, _History] = {}

    @abstractmethod
    def _first_pass(self, states: list[RequestState], price: Price, surplus: float) -> DrafterLogits:
        """Compute the logits for the token after each request's last. Each should gain `surplus` tokens by it."""

    @abstractmethod
    def _next_pass(self, guesses: dict[RequestState, Guess]) -> DrafterLogits:
        """Compute the logits for the token after each guess's last. These requests were all in the pass before."""

    def propose(self, limits: DraftLimits, price: Price) -> dict[RequestState, Guess]:
        self._pass_share += _RETURN_SHARE * (self._first_pass_share - self._pass_share)
        for record in self._records.values():
            record.fade()
        for state in limits:
            self._learn(state)
        looked_up = self._lookup.propose(limits, price)
        guesses = {state: guess for state, guess in looked_up.items() if sum(guess.chances) >= TRUSTED_LOOKUP}
        states, surplus = self._worth_a_pass([state for state in limits if state not in guesses], guesses, price)
        self.needs_last_tokens = bool(states)
        if states and all(state.tokens[-1] >= 0 for state in states):
            self._draft(states, surplus, guesses, limits, price)
        return looked_up | guesses

    def release(self, state: RequestState) -> None:
        self._lookup.release(state)
        self._histories.pop(state, None)

    def _draft(
        self,
        states: list[RequestState],
        surplus: float,
        guesses: dict[RequestState, Guess],
        limits: DraftLimits,
        price: Price,
    ) -> None:
        """Add the drafter's guesses to `guesses`."""
        is_first = True
        while states:
            started = time.perf_counter()
            if is_first:
                result = self._first_pass(states, price, surplus / len(states))
            else:
                result = self._next_pass({state: guesses[state] for state in states})
            lengthened = self._sample(result, guesses)
            self._note_pass(time.perf_counter() - started, price, is_typical=result.is_typical and bool(lengthened))
            unfinished = [state for state in lengthened if len(guesses[state].tokens) < limits[state]]
            states, surplus = self._worth_a_pass(unfinished, guesses, price)
            is_first = False

    def _worth_a_pass(
        self, states: list[RequestState], guesses: dict[RequestState, Guess], price: Price
    ) -> tuple[list[RequestState], float]:
        """Return those requests whose next token should be verified, and their surplus, if that pays for the pass."""
        if not states:
            return [], 0.0
        chances = {state: guess.chances for state, guess in guesses.items()}
        longer = {}
        for state in states:
            earlier = chances.get(state, [])
            chance = self._histories[state].misses.chance(self._record_of(state).mean)
            longer[state] = [*earlier, chance * (earlier[-1] if earlier else 1)]
        choice = price.choose(chances | longer)
        surplus = choice.surplus - price.choose(chances).surplus - self._pass_share * price.of_step
        if surplus <= 0:
            return [], 0.0
        return [state for state in states if choice.lengths.get(state) == len(longer[state])], surplus

    def _sample(self, result: DrafterLogits, guesses: dict[RequestState, Guess]) -> list[RequestState]:
        """Append a token to each request's guess. Return the requests whose guess may go on."""
        states, logits, _ = result
        if logits is None:
            return []
        own = [guesses.get(state) or Guess() for state in states]
        positions = [len(state.tokens) + len(guess.tokens) for state, guess in zip(states, own, strict=True)]
        tokens = self._kernels.sample(logits, [state.request.sampling for state in states], positions)
        confidences = logits.softmax(-1).gather(1, tokens.clamp(min=0).long()[:, None])[:, 0]
        lengthened = []
        for state, guess, token, confidence in zip(states, own, tokens.tolist(), confidences.tolist(), strict=True):
            if token == NOT_FINITE:
                self._record_of(state).note(confidence=0, was_right=False)
                _warn_of_overflow()
                continue
            history = self._histories[state]
            if not guess.tokens:
                history.position, history.tokens, history.confidences = len(state.tokens), [], []
            history.tokens.append(token)
            history.confidences.append(confidence)
            chance = history.misses.chance(self._record_of(state).chance(confidence))
            guess.chances.append(chance * (guess.chances[-1] if guess.chances else 1))
            guess.tokens.append(token)
            guesses[state] = guess
            if token not in state.stop_tokens:
                lengthened.append(state)
        return lengthened

    def _learn(self, state: RequestState) -> None:
        """Compare a request's latest guess with its true tokens, up to the first miss."""
        history = self._histories.get(state) or self._histories.setdefault(state, _History())
        if not history.tokens:
            history.misses.fade()
        record = self._record_of(state)
        true_tokens = state.tokens[history.position : history.position + len(history.tokens)]
        for guessed, confidence, true in zip(history.tokens, history.confidences, true_tokens, strict=False):
            if true < 0:  # a placeholder
                break
            history.misses.note(record.chance(confidence), guessed == true)
            record.note(confidence, guessed == true)
            if guessed != true:
                break
        history.tokens = []

    def _note_pass(self, seconds: float, price: Price, is_typical: bool) -> None:
        self.device_seconds += seconds
        if is_typical and price.step_seconds:
            share = min(seconds / price.step_seconds, _MAX_SURPRISE * self._pass_share)
            self._pass_share += _RECENT_SHARE * (share - self._pass_share)

    def _record_of(self, state: RequestState) -> ConfidenceRecord:
        return self._records[state.request.sampling.temperature > 0]


@cache
def _warn_of_overflow() -> None:
    """Warn once in a process."""
    logging.getLogger("muntin").warning("The drafter's logits were not finite. It may need a wider dtype.")
