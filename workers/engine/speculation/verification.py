"""Verifies drafts. Every row is sampled just as it would be without them, and a draft token stays if it equals that.

Penalties and grammars depend on the tokens before, so such a request is sampled one row at a time, and only while its
draft holds. Neither ever sees a rejected token, and so nothing has to be rolled back.
"""

from itertools import accumulate, islice

import torch

from workers.engine.request_state import RequestState
from workers.engine.sampler import Sampler
from workers.engine.scheduled_step import Draft, ScheduledStep
from workers.kernels.transfer import upload
from workers.messages import SampledToken


def verify(step: ScheduledStep, logits: torch.Tensor, sampler: Sampler) -> list[SampledToken]:
    """Append each request's accepted draft tokens to it, and return the sample that follows them.

    `logits` has a row for each sampled request's last token and for each of its draft tokens, and is overwritten.
    """
    drafts = {state: step.drafts.get(state) or Draft([]) for state in step.sampled_requests}
    first_rows = dict(
        zip(drafts, accumulate((1 + len(each.tokens) for each in drafts.values()), initial=0), strict=False)
    )
    # A back end samples only from a tensor that it has laid out itself, so each round's rows are copied back into it.
    kept_logits = logits.clone() if any(map(_depends_on_history, step.drafts)) else None
    last_samples: dict[RequestState, SampledToken] = {}
    while unsettled := [state for state in drafts if state not in last_samples]:
        counts = {state: 1 if _depends_on_history(state) else 1 + len(drafts[state].tokens) for state in unsettled}
        places = [(state, offset) for state, count in counts.items() for offset in range(count)]
        if kept_logits is not None:
            rows = [first_rows[state] + len(drafts[state].accepted) + offset for state, offset in places]
            logits[: len(rows)] = kept_logits.index_select(0, upload(rows, logits.device))
        pending = sampler.start(
            logits[: len(places)],
            states=[state for state, _ in places],
            positions=[len(state.tokens) + offset for state, offset in places],
        )
        samples = iter(pending.wait())
        for state, count in counts.items():
            if last := _accept(state, drafts[state], list(islice(samples, count))):
                last_samples[state] = last
    return [last_samples[state] for state in drafts]


def _accept(state: RequestState, draft: Draft, samples: list[SampledToken]) -> SampledToken | None:
    """Accept further draft tokens while they equal `samples`. Return the first sample that is not one, if any."""
    for sample in samples:
        token, _ = sample
        index = len(draft.accepted)
        if state.ended or index == len(draft.tokens) or token != draft.tokens[index]:
            return sample
        state.tokens.append(draft.tokens[index])
        draft.accepted.append(sample)
    return None


def _depends_on_history(state: RequestState) -> bool:
    return state.matcher is not None or state.request.sampling.penalised
