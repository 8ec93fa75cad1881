"""One step as the scheduler has chosen it, and its flattening into a batch."""

from array import array
from dataclasses import dataclass
from itertools import chain

import numpy as np

from kvcache.cache import HybridKVCache
from workers.batch import NO_ADAPTER, NO_PAGE_CHANGES, Batch, PageChanges, RowStates
from workers.engine.request_state import RequestState

TokenCounts = dict[RequestState, int]
"""The requests of one step, in order, with the number of tokens that each computes."""


@dataclass(frozen=True)
class ScheduledStep:
    """What the scheduler has chosen for one step. Only `batch` is sent to the other ranks, and each must run it."""

    token_counts: TokenCounts
    sampled_requests: list[RequestState]  # those that reach their last known token, and so get a new one
    batch: Batch
    scored: dict[RequestState, range]  # the rows of the batch that give each request's prompt log-probabilities


def build_step(token_counts: TokenCounts, cache: HybridKVCache) -> ScheduledStep:
    """Flatten the chosen requests into one batch, with a row for each token to compute."""
    adapters = None
    if any(state.adapter != NO_ADAPTER for state in token_counts):
        # The rows of one adapter are made adjacent, so that its weights are read once for all of them.
        token_counts = dict(sorted(token_counts.items(), key=lambda entry: entry[0].adapter))
        adapters = np.array([state.adapter for state in token_counts], np.int32).repeat(list(token_counts.values()))
    tokens = array("i")
    positions = array("i")
    slots = array("i")
    logit_rows = array("i")
    sampled = []
    for state, count in token_counts.items():
        start = state.computed
        stop = start + count
        if count == 1:  # This is the fast path for decode.
            tokens.append(state.tokens[start])
            positions.append(start)
            slots.append(state.slot)
        else:
            tokens += state.tokens[start:stop]
            positions.frombytes(np.arange(start, stop, dtype=np.int32).tobytes())
            slots += array("i", [state.slot]) * count
        if stop == len(state.tokens):
            sampled.append(state)
            logit_rows.append(len(tokens) - 1)
    has_prefill = len(logit_rows) < len(tokens)
    scored = _prompt_logprob_rows(token_counts) if has_prefill else {}
    if scored:
        logit_rows = array("i", sorted(chain(logit_rows, *scored.values())))
    batch = Batch(
        tokens=np.asarray(tokens),
        positions=np.asarray(positions),
        slots=np.asarray(slots),
        sampled=np.asarray(logit_rows),
        page_changes=_take_page_changes(token_counts, cache),
        adapters=adapters,
        states=_plan_states(token_counts, cache) if cache.states else None,
    )
    return ScheduledStep(token_counts=token_counts, sampled_requests=sampled, batch=batch, scored=scored)


def _take_page_changes(token_counts: TokenCounts, cache: HybridKVCache) -> PageChanges:
    """Collect the pages that the ranks do not know yet, and count them as sent."""
    slots = array("i")
    indices = array("i")
    full_pages = array("i")
    for state in token_counts:
        if (first := state.sent_pages) < (stop := len(state.pages)):
            slots += array("i", [state.slot]) * (stop - first)
            indices.extend(range(first, stop))
            full_pages += state.pages[first:]
            state.sent_pages = stop
    if not slots:
        return NO_PAGE_CHANGES
    return PageChanges(slots=np.asarray(slots), indices=np.asarray(indices), ids=cache.page_table(full_pages))


def _plan_states(token_counts: TokenCounts, cache: HybridKVCache) -> RowStates:
    """Choose the step's snapshots, and give each row the slots that its recurrent state comes from and goes to."""
    sources = array("i")
    targets = array("i")
    for state, count in token_counts.items():
        for source, target, tokens in cache.plan_states(state, count):
            sources.append(source)
            sources.extend([target] * (tokens - 1))
            targets.extend([target] * tokens)
    return RowStates(sources=np.asarray(sources), targets=np.asarray(targets))


def _prompt_logprob_rows(token_counts: TokenCounts) -> dict[RequestState, range]:
    """Find the rows of the batch whose logits give the log-probabilities that requests want of their prompts."""
    scored = {}
    first_row = 0
    for state, count in token_counts.items():
        if state.unscored:
            start = state.unscored.start - state.computed
            stop = min(state.unscored.stop - state.computed, count)
            if start < stop:
                scored[state] = range(first_row + start, first_row + stop)
        first_row += count
    return scored
