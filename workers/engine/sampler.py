"""From a step's logits to its tokens: penalties, grammars, the draw and log-probabilities.

On a GPU only the draw waits for the device, so everything else is sent or fetched around it.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from workers.engine.scheduler import RequestState, SampledToken
from workers.kernels.interface import Kernels
from workers.kernels.transfer import download, upload
from workers.messages import Logprobs


def sample(logits: torch.Tensor, jobs: Sequence[RequestState], kernels: Kernels) -> list[SampledToken]:
    """`logits` is [jobs, vocabulary] in float32, and is overwritten."""
    samplings = [job.request.sampling for job in jobs]
    special = [(row, job) for row, job in enumerate(jobs) if not job.plain]
    reports = {}
    for row, job in special:
        if (count := samplings[row].logprobs) is not None:
            logprobs = logits[row].log_softmax(-1)
            reports[row] = [download(part) for part in (logprobs, *logprobs.topk(min(count, len(logprobs))))]
        _adjust(logits[row], job)
    samples: list[SampledToken] = [
        (token, None) for token in kernels.sample(logits, samplings, [len(job.tokens) for job in jobs])
    ]
    for row, job in special:
        if (token := samples[row][0]) is None:
            continue
        if job.matcher:
            job.matcher.advance(token)
        if row in reports:
            logprobs, values, best = reports[row]
            top = tuple(zip(best.tolist(), values.tolist(), strict=True))
            samples[row] = token, Logprobs(logprobs[token].item(), top)
    return samples


def _adjust(logits: torch.Tensor, job: RequestState) -> None:
    sampling, send = job.request.sampling, partial(upload, device=logits.device)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = send(np.unique(job.tokens))
        scores = logits[seen]
        logits[seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        tokens, counts = np.unique(job.tokens[job.prompt_length :], return_counts=True)
        penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
        logits[send(tokens)] -= send(penalties.astype(np.float32))
    if bias := sampling.logit_bias:
        logits[send(np.array(list(bias)))] += send(np.array(list(bias.values()), np.float32))
    if (forbidden := _forbidden(job, len(logits))) is not None:
        logits.masked_fill_(send(forbidden), -torch.inf)


def _forbidden(job: RequestState, vocabulary: int) -> NDArray[np.bool_] | None:
    """The tokens that the grammar or `min_tokens` rules out. A grammar that can only end does so."""
    by_grammar = job.matcher.forbidden(vocabulary) if job.matcher else None
    if len(job.tokens) - job.prompt_length >= job.request.min_tokens:
        return by_grammar
    forbidden = np.zeros(vocabulary, bool) if by_grammar is None else by_grammar.copy()
    forbidden[[token for token in job.stop_tokens if 0 <= token < vocabulary]] = True
    return by_grammar if forbidden.all() else forbidden
