"""The log-probabilities of prompts. They leave with each step, so a long prompt holds no more than a chunk's."""

import numpy as np
import torch

from workers.engine.scheduler import ScheduledStep
from workers.messages import Logprobs, RequestOutput


def score_prompts(step: ScheduledStep, logits: torch.Tensor) -> tuple[list[RequestOutput], torch.Tensor]:
    """The scores that this step yields, and the rows of `logits` that are left to draw from."""
    if not step.scored:
        return [], logits
    outputs, drawn = [], np.ones(len(logits), bool)
    for job, rows in step.scored:
        first = int(np.searchsorted(step.batch.sampled, rows.start))
        own = slice(first, first + len(rows))
        done, job.unscored = job.unscored[: len(rows)], job.unscored[len(rows) :]
        tokens = job.tokens[done.start + 1 : done.stop + 1].tolist()
        scores = _report(logits[own].log_softmax(-1), tokens, job.request.sampling.logprobs or 0)
        outputs.append(RequestOutput(job.request.id, [], [], job.cached_tokens or 0, None, scores))
        drawn[own] = False
    count = len(step.sampled)
    logits[:count] = logits[np.flatnonzero(drawn)]  # in place: a back end draws only from rows laid out as its own
    return outputs, logits[:count]


def _report(logprobs: torch.Tensor, tokens: list[int], count: int) -> tuple[Logprobs, ...]:
    chosen = logprobs[range(len(tokens)), tokens].tolist()
    values, best = (part.tolist() for part in logprobs.topk(min(count, logprobs.shape[1])))
    return tuple(Logprobs(c, tuple(zip(b, v, strict=True))) for c, b, v in zip(chosen, best, values, strict=True))
