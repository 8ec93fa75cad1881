"""The log-probabilities of prompt tokens. They leave with each step, so a long prompt holds only one chunk's."""

import numpy as np
import torch

from workers.engine.scheduled_step import ScheduledStep
from workers.messages import Logprobs, RequestOutput


def score_prompts(step: ScheduledStep, logits: torch.Tensor) -> tuple[list[RequestOutput], torch.Tensor]:
    """Return the prompt log-probabilities that this step yields, and the rows of `logits` that are left to sample."""
    if not step.scored:
        return [], logits
    outputs = []
    to_sample = np.ones(len(logits), bool)
    for state, rows in step.scored.items():
        first = int(np.searchsorted(step.batch.sampled, rows.start))
        own_logits = slice(first, first + len(rows))
        to_sample[own_logits] = False
        positions = state.unscored[: len(rows)]
        state.unscored = state.unscored[len(rows) :]
        next_tokens = state.tokens[positions.start + 1 : positions.stop + 1].tolist()
        output = RequestOutput(
            request_id=state.request.id,
            tokens=[],
            logprobs=[],
            cached_tokens=state.cached_tokens or 0,
            finish=None,
            prompt_logprobs=_logprobs(logits[own_logits], next_tokens, top_count=state.request.sampling.logprobs or 0),
        )
        outputs.append(output)
    # The rows are compacted in place, since a back end samples only from a tensor that it has laid out itself.
    count = len(step.sampled_requests)
    logits[:count] = logits[np.flatnonzero(to_sample)]
    return outputs, logits[:count]


def _logprobs(logits: torch.Tensor, tokens: list[int], top_count: int) -> tuple[Logprobs, ...]:
    logprobs = logits.log_softmax(-1)
    chosen = logprobs[range(len(tokens)), tokens].tolist()
    top = logprobs.topk(min(top_count, logprobs.shape[1]))
    return tuple(
        Logprobs(chosen=value, top=tuple(zip(top_tokens, top_values, strict=True)))
        for value, top_tokens, top_values in zip(chosen, top.indices.tolist(), top.values.tolist(), strict=True)
    )
