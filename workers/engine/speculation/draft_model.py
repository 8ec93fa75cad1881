"""The proposer that runs a small model with the target's tokenizer. It has its own KV cache, with prefix caching.

The draft model runs whole on rank 0. It computes a request's tokens only when a draft is wanted, so it costs no time
while the batch is too large for drafts, and catches up afterwards. Its guesses never enter its prefix cache.
"""

from array import array
from dataclasses import replace

import numpy as np

from kvcache.cache import HybridKVCache
from kvcache.geometry import Geometry
from kvcache.sequence import PagedSequence
from kvcache.states import StateSegment
from workers.batch import Batch
from workers.distributed.channel import PlanChannel, Rendezvous
from workers.engine.model_runner import ModelRunner
from workers.engine.rebuild_participant import ResizePlan
from workers.engine.request_state import RequestState
from workers.engine.scheduled_step import row_states, take_page_changes
from workers.engine.speculation.model_proposer import DrafterLogits, ModelProposer
from workers.engine.speculation.proposer import Guess
from workers.engine.speculation.step_costs import Price
from workers.model.sharding import Shard
from workers.spec import EngineSpec
from workers.speculation import drafter_geometry

EXPECTED_REPLY = 128
"""Catching up is weighed against this many more tokens, or as many as the reply has already, within its limit."""


class _DrafterSequence(PagedSequence):
    """A request as the draft model knows it."""

    __slots__ = ("guessed",)

    def __init__(self, salt: str) -> None:
        super().__init__((), salt)
        self.guessed: list[int] = []  # the tokens after `computed` whose entries are in its pages, but may be wrong


class DraftModelProposer(ModelProposer):
    def __init__(self, target: EngineSpec) -> None:
        drafter = target.speculation.drafter
        assert drafter
        self._model = drafter.model.limited_to(min(drafter.model.max_length, target.model.max_length))
        self._dtype = target.dtype
        geometry = drafter_geometry(self._model, target.geometry, self._dtype)
        spec = replace(
            target, folder=drafter.folder, model=self._model, geometry=geometry, seats=target.seats[:1], host_tier=None
        )
        self.runner = ModelRunner(spec, PlanChannel(Shard(), Rendezvous()))
        self.cache = HybridKVCache(geometry)
        self._sequences: dict[RequestState, _DrafterSequence] = {}
        self._free_slots = list(reversed(range(geometry.max_running_requests)))
        target_bytes = Shard(tp_size=len(target.seats)).weight_bytes(target.model, self._dtype)
        super().__init__(self.runner.kernels, pass_share=Shard().weight_bytes(self._model, self._dtype) / target_bytes)

    @property
    def progress(self) -> int:
        return self.runner.progress

    def release(self, state: RequestState) -> None:
        super().release(state)
        self._drop(state)

    def resize(self, geometry: Geometry) -> str | None:
        """Resize the draft model's KV cache. Its requests let go of their pages, and find them again as a prefix."""
        for state in list(self._sequences):
            self._drop(state)
        own = drafter_geometry(self._model, geometry, self._dtype)
        self.cache.limits = own
        return self.runner.resize(ResizePlan(own, self.cache.resize(own, sequences=[]).moves))

    def close(self) -> None:
        self.runner.close()

    def _first_pass(self, states: list[RequestState], price: Price, surplus: float) -> DrafterLogits:
        """Compute each request's new tokens. One that is far behind gets a chunk in each step, and no draft yet."""
        sequences = {state: sequence for state in states if (sequence := self._update(state))}
        budget = self.cache.geometry.effective_prefill
        counts = {}
        for state in sorted(sequences, key=lambda state: len(state.tokens) - sequences[state].computed):
            missing = len(state.tokens) - sequences[state].computed
            cost = (missing - 1) * self._pass_share * price.of_prompt_token
            if budget and cost <= surplus * _expected_tokens(state):
                if self.cache.extend(sequences[state], count := min(missing, budget)):
                    counts[state] = count
                    budget -= count
                else:
                    self._drop(state)
        if not counts:
            return DrafterLogits(states=[])

        chunks = {}
        segments = []
        for state, count in counts.items():
            sequence = sequences[state]
            chunks[sequence] = sequence.tokens[sequence.computed : sequence.computed + count].tolist()
            segments += self.cache.plan_states(sequence, count) if self.cache.states else []
        logits = self.runner.run(self._batch(chunks, segments))
        with self.cache.committing():
            for sequence, chunk in chunks.items():
                self.cache.advance(sequence, len(chunk))
        ready = [state for state in counts if sequences[state].computed == len(state.tokens)]
        return DrafterLogits(ready, logits if ready else None, is_typical=max(counts.values()) <= 2)

    def _next_pass(self, guesses: dict[RequestState, Guess]) -> DrafterLogits:
        states = []
        chunks = {}
        segments = []
        for state, guess in guesses.items():
            sequence = self._sequences[state]
            fits_model = sequence.computed + len(guess.tokens) <= self._model.max_length
            if fits_model and self.cache.reserve_draft(sequence, len(guess.tokens)):
                states.append(state)
                chunks[sequence] = guess.tokens[-1:]
                if self.cache.states:
                    segments.append(self.cache.states.plan_guess(sequence, is_first=not sequence.guessed))
        if not states:
            return DrafterLogits(states=[])
        logits = self.runner.run(self._batch(chunks, segments))
        for sequence, chunk in chunks.items():
            sequence.guessed += chunk
        return DrafterLogits(states, logits)

    def _update(self, state: RequestState) -> _DrafterSequence | None:
        """Give the draft model a request's new tokens, and keep what it has guessed right. None means no room."""
        if len(state.tokens) > self._model.max_length:
            self._drop(state)
            return None
        if (sequence := self._sequences.get(state)) is None:
            return self._admit(state)
        self._copy_tokens(state, sequence)
        if sequence.guessed:
            true_tokens = sequence.tokens[sequence.computed : -1]  # The last token must run, to yield logits.
            right = 0
            while (
                right < min(len(true_tokens), len(sequence.guessed)) and true_tokens[right] == sequence.guessed[right]
            ):
                right += 1
            self.cache.settle_draft(sequence, right)
            sequence.guessed = []
        return sequence

    def _admit(self, state: RequestState) -> _DrafterSequence | None:
        if not self._free_slots:
            return None
        sequence = _DrafterSequence(state.request.cache_salt)
        self._copy_tokens(state, sequence)
        sequence.prompt_length = state.prompt_length
        if not self.cache.admit(sequence, self.cache.match(sequence), chunk=1):
            return None
        sequence.slot = self._free_slots.pop()
        self._sequences[state] = sequence
        return sequence

    def _drop(self, state: RequestState) -> None:
        if sequence := self._sequences.pop(state, None):
            self.cache.release(sequence)
            self._free_slots.append(sequence.slot)

    def _copy_tokens(self, state: RequestState, sequence: _DrafterSequence) -> None:
        """Append the tokens that a sequence lacks. The target's vocabulary may be padded further than the drafter's."""
        new_tokens = np.minimum(state.tokens[len(sequence.tokens) :], self._model.vocabulary - 1, dtype=np.int32)
        sequence.tokens.frombytes(new_tokens.tobytes())

    def _batch(self, chunks: dict[_DrafterSequence, list[int]], segments: list[StateSegment]) -> Batch:
        """Flatten each sequence's next tokens. It gets logits if they reach the end of its known ones."""
        tokens, positions, slots, sampled = (array("i") for _ in range(4))
        for sequence, chunk in chunks.items():
            start = sequence.computed + len(sequence.guessed)
            tokens.extend(chunk)
            positions.extend(range(start, start + len(chunk)))
            slots.extend([sequence.slot] * len(chunk))
            if start + len(chunk) >= len(sequence.tokens):
                sampled.append(len(tokens) - 1)
        return Batch(
            tokens=np.asarray(tokens),
            positions=np.asarray(positions),
            slots=np.asarray(slots),
            sampled=np.asarray(sampled),
            page_changes=take_page_changes(chunks, self.cache),
            states=row_states(segments) if self.cache.states else None,
        )


def _expected_tokens(state: RequestState) -> int:
    return min(state.max_length - len(state.tokens), max(EXPECTED_REPLY, len(state.tokens) - state.prompt_length))
