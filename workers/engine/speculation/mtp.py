"""The proposers for multi-token prediction (MTP), which draft from the target's hidden states and use its KV cache.

They can draft only for the requests that the last step has sampled for, since only its hidden states are kept.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from kvcache.cache import HybridKVCache
from workers.batch import NO_PAGE_CHANGES, Batch, placeholder
from workers.engine.model_runner import ModelRunner
from workers.engine.mtp_runner import DrafterPass
from workers.engine.request_state import RequestState
from workers.engine.scheduled_step import ScheduledStep, take_page_changes
from workers.engine.speculation.model_proposer import DrafterLogits, ModelProposer
from workers.engine.speculation.proposer import DraftLimits, Guess
from workers.engine.speculation.step_costs import Price
from workers.kernels.transfer import upload
from workers.messages import SampledToken
from workers.model.description import ModelDescription
from workers.model.sharding import Shard
from workers.spec import EngineSpec


class _DrafterInput(NamedTuple):
    token: int
    position: int


class _MTPProposer(ModelProposer):
    """Keeps track of each request's latest hidden state. `drafter` is all that one pass reads."""

    def __init__(self, spec: EngineSpec, drafter: ModelDescription, runner: ModelRunner, cache: HybridKVCache) -> None:
        drafter_bytes, target_bytes = (Shard().weight_bytes(model, spec.dtype) for model in (drafter, spec.model))
        super().__init__(runner.kernels, pass_share=drafter_bytes / target_bytes)
        self._runner = runner
        self._cache = cache
        self._sources: dict[RequestState, int] = {}  # by request, its row among the hidden states of the last pass
        self._source_count = 0

    def release(self, state: RequestState) -> None:
        super().release(state)
        self._sources.pop(state, None)

    def _run(self, inputs: dict[RequestState, _DrafterInput]) -> DrafterLogits:
        """Run one row for each request, from its latest hidden state."""
        states = list(inputs)
        if not states:
            return DrafterLogits(states=[])
        batch = Batch(
            tokens=np.array([each.token for each in inputs.values()], np.int32),
            positions=np.array([each.position for each in inputs.values()], np.int32),
            slots=np.array([state.slot for state in states], np.int32),
            sampled=np.arange(len(states), dtype=np.int32),
            page_changes=take_page_changes(states, self._cache),
        )
        return DrafterLogits(states, self._launch(batch, [self._sources[state] for state in states], sampled=states))

    def _launch(self, batch: Batch, sources: Sequence[int], sampled: list[RequestState]) -> torch.Tensor:
        plan = DrafterPass(batch, sources=np.array(sources, np.int32), source_count=self._source_count)
        self._sources = {state: row for row, state in enumerate(sampled)}
        self._source_count = len(sampled)
        return self._runner.draft(plan)


class AssistantProposer(_MTPProposer):
    """Drafts with Gemma 4's assistant. It writes no KV cache, so all its passes see the same entries of the target."""

    def __init__(self, spec: EngineSpec, runner: ModelRunner, cache: HybridKVCache) -> None:
        assert spec.speculation.drafter
        super().__init__(spec, spec.speculation.drafter.model, runner, cache)

    def follow(self, step: ScheduledStep, samples: Callable[[], Sequence[SampledToken]]) -> None:
        last_rows = {state: rows[-1] for state, rows in _kept_rows(step) if _is_sampled(state, rows)}
        places = np.searchsorted(step.batch.sampled, list(last_rows.values()))
        self._sources = dict(zip(last_rows, places.tolist(), strict=True))
        self._source_count = len(step.batch.sampled)

    def _first_pass(self, states: list[RequestState], price: Price, surplus: float) -> DrafterLogits:
        known = [state for state in states if state in self._sources]
        return self._run({state: _DrafterInput(state.tokens[-1], state.computed - 1) for state in known})

    def _next_pass(self, guesses: dict[RequestState, Guess]) -> DrafterLogits:
        return self._run({state: _DrafterInput(each.tokens[-1], state.computed - 1) for state, each in guesses.items()})


class MTPLayerProposer(_MTPProposer):
    """Drafts with DeepSeek-V4's MTP layer, whose entry for a position is made from the token after it.

    The layer follows every step, while the step's pages are still its requests' own. That pass gives each draft's first
    token too. Later passes write beyond the computed positions, where the pass after the next step overwrites them.

    A prompt that parts from a cached prefix exactly at a page's end inherits one entry made from another token. That
    can only cost a little acceptance, while the entry is in the window.
    """

    def __init__(self, spec: EngineSpec, runner: ModelRunner, cache: HybridKVCache) -> None:
        super().__init__(spec, replace(spec.model, layers=(), head=None), runner, cache)
        self._first_logits: torch.Tensor | None = None  # by the rows of `_sources`

    def propose(self, limits: DraftLimits, price: Price) -> dict[RequestState, Guess]:
        guesses = super().propose(limits, price)
        for state in guesses:  # The speculator reserves pages again, for as much of a guess as it makes a draft.
            self._cache.trim(state, len(state.tokens) - state.computed)
        return guesses

    def follow(self, step: ScheduledStep, samples: Callable[[], Sequence[SampledToken]]) -> None:
        """Write the layer's entries for the step's rows. Logits are computed only while drafts are likely to follow."""
        wants_logits = self.needs_last_tokens or step.has_prompts
        new_tokens = dict(zip(step.sampled_requests, self._new_tokens(step, samples), strict=True))
        tokens, positions, slots, sources = (array("i") for _ in range(4))
        last_rows = {}
        for state, rows in _kept_rows(step):
            start = state.computed
            tokens += state.tokens[start + 1 : start + 1 + len(rows)]
            positions.extend(range(start, start + len(rows)))
            slots.extend([state.slot] * len(rows))
            sources.extend(rows)
            if state in new_tokens:
                tokens.append(new_tokens[state])
                if wants_logits:
                    last_rows[state] = len(tokens) - 1
        if not tokens:
            return
        batch = Batch(
            tokens=np.asarray(tokens),
            positions=np.asarray(positions),
            slots=np.asarray(slots),
            sampled=np.array(list(last_rows.values()), np.int32),
            page_changes=NO_PAGE_CHANGES,
        )
        self._source_count = len(step.batch)
        self._first_logits = self._launch(batch, sources, sampled=list(last_rows))

    def _new_tokens(self, step: ScheduledStep, samples: Callable[[], Sequence[SampledToken]]) -> list[int]:
        """Return the step's samples, or placeholders where the device can fill those in and the host need not wait."""
        if self._kernels.is_asynchronous and not step.drafts:
            return [placeholder(row) for row in range(len(step.sampled_requests))]
        return [token or 0 for token, _ in samples()]  # A request without a token has failed, and is about to end.

    def _first_pass(self, states: list[RequestState], price: Price, surplus: float) -> DrafterLogits:
        known = [state for state in states if state in self._sources]
        logits = self._first_logits
        if logits is None or not known:
            return DrafterLogits(states=[])
        # A back end samples only from a tensor that it has laid out itself.
        logits[: len(known)] = logits.index_select(0, upload([self._sources[state] for state in known], logits.device))
        return DrafterLogits(known, logits[: len(known)], is_typical=False)

    def _next_pass(self, guesses: dict[RequestState, Guess]) -> DrafterLogits:
        inputs = {}
        for state, guess in guesses.items():
            if self._cache.extend(state, len(guess.tokens)):
                inputs[state] = _DrafterInput(guess.tokens[-1], state.computed + len(guess.tokens) - 1)
        return self._run(inputs)


def _kept_rows(step: ScheduledStep) -> Iterator[tuple[RequestState, range]]:
    """Yield the rows of a verified step's batch, without those of rejected tokens and of requests that have ended."""
    first_row = 0
    for state, count in step.token_counts.items():
        draft = step.drafts.get(state)
        if not state.ended:
            yield state, range(first_row, first_row + count + (len(draft.accepted) if draft else 0))
        first_row += count + (len(draft.tokens) if draft else 0)


def _is_sampled(state: RequestState, rows: range) -> bool:
    return state.computed + len(rows) == len(state.tokens)
