"""Repetition, presence and frequency penalties, from counts of each request's tokens that stay on the device."""

from collections.abc import Mapping

import numpy as np
import torch

from workers.engine.request_state import RequestState
from workers.kernels.interface import Kernels, PenalisedRow
from workers.kernels.transfer import upload


class Penalties:
    """Counts a request's whole history once, when it takes a slot, and then only each new token."""

    def __init__(self, kernels: Kernels, slots: int, vocabulary: int, device: torch.device) -> None:
        self._kernels = kernels
        # `Kernels.penalise` describes these. A row is cleared when it is first used, so a CPU spends no memory before.
        self._counts = torch.empty(slots, vocabulary, dtype=torch.int32, device=device)

    def apply(self, logits: torch.Tensor, states: Mapping[int, RequestState]) -> None:
        """Penalise, in place, the rows of those `states` that ask for it."""
        penalised = {row: state for row, state in states.items() if state.request.sampling.penalised}
        if not penalised:
            return
        vocabulary = self._counts.shape[1]
        new_tokens = []  # as indices into the flattened counts
        for state in penalised.values():
            if not state.counted_tokens:
                self._count_prompt(state)
            new_tokens += [state.slot * vocabulary + token for token in state.tokens[state.counted_tokens :]]
            state.counted_tokens = len(state.tokens)
        indices = upload(np.array(new_tokens, np.int64), self._counts.device)
        self._counts.view(-1).index_add_(0, indices, torch.full_like(indices, 2, dtype=torch.int32))
        rows = [PenalisedRow(row, state.slot, state.request.sampling) for row, state in penalised.items()]
        self._kernels.penalise(logits, self._counts, rows)

    def _count_prompt(self, state: RequestState) -> None:
        prompt = upload(np.array(state.tokens[: state.prompt_length], np.int64), self._counts.device)
        self._counts[state.slot].zero_().index_fill_(0, prompt, 1)
        state.counted_tokens = state.prompt_length
