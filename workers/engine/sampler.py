"""The sampler: turns a step's logits into tokens, with penalties, grammar masks and log-probabilities.

On a GPU only `Kernels.sample` waits for the device, so everything else is uploaded before it or read after it.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from workers.engine.request_state import RequestState
from workers.engine.scheduler import SampledToken
from workers.kernels.interface import Kernels
from workers.kernels.transfer import download, upload
from workers.messages import Logprobs


class _PendingLogprobs:
    """One row's log-probabilities on their way to the host. They can be read once the step's tokens have arrived."""

    def __init__(self, logits: torch.Tensor, top_count: int) -> None:
        logprobs = logits.log_softmax(-1)
        top = logprobs.topk(min(top_count, len(logprobs)))
        self._all = download(logprobs)
        self._top_values = download(top.values)
        self._top_tokens = download(top.indices)

    def read(self, token: int) -> Logprobs:
        top = tuple(zip(self._top_tokens.tolist(), self._top_values.tolist(), strict=True))
        return Logprobs(chosen=self._all[token].item(), top=top)


def sample(logits: torch.Tensor, states: Sequence[RequestState], kernels: Kernels) -> list[SampledToken]:
    """Sample the next token of each request. `logits` is [requests, vocabulary] in float32, and is overwritten."""
    processed = {row: state for row, state in enumerate(states) if not state.plain}
    pending = {}
    for row, state in processed.items():
        if (top_count := state.request.sampling.logprobs) is not None:
            pending[row] = _PendingLogprobs(logits[row], top_count)
        _process_logits(logits[row], state)

    samplings = [state.request.sampling for state in states]
    positions = [len(state.tokens) for state in states]
    samples = [SampledToken(token) for token in kernels.sample(logits, samplings, positions)]

    for row, state in processed.items():
        token = samples[row].token
        if token is None:
            continue
        if state.matcher:
            state.matcher.advance(token)
        if row in pending:
            samples[row] = SampledToken(token, pending[row].read(token))
    return samples


def _process_logits(logits: torch.Tensor, state: RequestState) -> None:
    """Apply the request's penalties, logit bias and token mask to its row, in place."""
    sampling = state.request.sampling
    to_device = partial(upload, device=logits.device)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = to_device(np.unique(state.tokens))
        scores = logits[seen]
        logits[seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        tokens, counts = np.unique(state.tokens[state.prompt_length :], return_counts=True)
        penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
        logits[to_device(tokens)] -= to_device(penalties.astype(np.float32))
    if bias := sampling.logit_bias:
        logits[to_device(np.array(list(bias)))] += to_device(np.array(list(bias.values()), np.float32))
    if (forbidden := _forbidden_tokens(state, vocabulary=len(logits))) is not None:
        logits.masked_fill_(to_device(forbidden), -torch.inf)


def _forbidden_tokens(state: RequestState, vocabulary: int) -> NDArray[np.bool_] | None:
    """Return a mask of the tokens that the grammar or `min_tokens` rules out. A grammar that can only end does so."""
    by_grammar = state.matcher.forbidden(vocabulary) if state.matcher else None
    if len(state.tokens) - state.prompt_length >= state.request.min_tokens:
        return by_grammar
    forbidden = np.zeros(vocabulary, bool) if by_grammar is None else by_grammar.copy()
    forbidden[[token for token in state.stop_tokens if 0 <= token < vocabulary]] = True
    return by_grammar if forbidden.all() else forbidden
