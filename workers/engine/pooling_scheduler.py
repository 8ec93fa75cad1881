"""Packs whole inputs of many requests into a step, without padding. It touches no tensor.

Tenants take turns at filling a step first. A tenant's turns alternate between its oldest requests, so that none is
starved, and its shortest, so that a search query does not wait for a corpus that is being indexed.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workers.batch import NO_ADAPTER, NO_PAGE_CHANGES, Batch
from workers.messages import FinishReason, PoolingRequest, RequestOutput, SchedulerEvent
from workers.model.pooling import Pooler, PoolingMode


@dataclass(eq=False)
class PoolingJob:
    """A pooling request while it is inside the engine."""

    request: PoolingRequest
    adapter: int  # its slot
    tokens_left: int
    scheduled: int = 0  # how many of its inputs have been in a step
    results: list[NDArray[np.float32]] = field(default_factory=list)  # from each of those steps


@dataclass
class _TenantJobs:
    jobs: dict[str, PoolingJob] = field(default_factory=dict)  # in order of arrival
    serves_shortest: bool = True  # in its next turn

    def in_turn(self) -> list[PoolingJob]:
        jobs = list(self.jobs.values())
        if self.serves_shortest:
            jobs.sort(key=lambda job: job.request.total_tokens or job.tokens_left)
        return jobs


class PoolingStep(NamedTuple):
    inputs: dict[PoolingJob, range]  # those of each request, in the order of the batch
    batch: Batch  # its `sampled` rows are the tokens that are pooled
    pooled_counts: NDArray[np.int32]  # [inputs] how many of those rows each input has


class PoolingScheduler:
    """Fills each step with up to `max_tokens` tokens of `max_inputs` inputs. A longer input has a step to itself."""

    def __init__(self, pooler: Pooler, max_tokens: int, max_inputs: int) -> None:
        self._pooler = pooler
        self._max_tokens = max_tokens
        self._max_inputs = max_inputs
        self.jobs: dict[str, PoolingJob] = {}
        self.running = 0  # the requests of which some inputs are done; the others are waiting
        self.on_event: Callable[[str, SchedulerEvent], None] = lambda request_id, event: None
        self._tenants: OrderedDict[str, _TenantJobs] = OrderedDict()  # it is the turn of the first

    def add(self, request: PoolingRequest, adapter: int = NO_ADAPTER) -> None:
        """Queue a request. It replaces any that has the same id."""
        self.cancel(request.id)
        job = self.jobs[request.id] = PoolingJob(request, adapter, tokens_left=sum(map(len, request.inputs)))
        self._tenants.setdefault(request.tenant, _TenantJobs()).jobs[request.id] = job

    def cancel(self, request_id: str) -> None:
        if job := self.jobs.pop(request_id, None):
            self.running -= job.scheduled > 0
            tenant = self._tenants[job.request.tenant]
            del tenant.jobs[request_id]
            if not tenant.jobs:
                del self._tenants[job.request.tenant]

    def schedule(self) -> PoolingStep | None:
        """Choose the next step, which must be committed before another is chosen."""
        if not self.jobs:
            return None
        chosen = dict(sorted(self._fill_step(), key=lambda entry: entry[0].adapter))
        name, first = next(iter(self._tenants.items()))
        first.serves_shortest = not first.serves_shortest
        self._tenants.move_to_end(name)
        return _build_step(chosen, self._pooler)

    def commit(self, step: PoolingStep, vectors: NDArray[np.float32]) -> list[RequestOutput]:
        """Hand a step's results to its requests, and return the outputs of those that are complete."""
        outputs = []
        first_row = 0
        for job, inputs in step.inputs.items():
            job.results.append(vectors[first_row : first_row + len(inputs)])
            first_row += len(inputs)
            if not job.tokens_left:
                self.cancel(job.request.id)
                pooled = np.concatenate(job.results)
                finish = FinishReason.STOP if np.isfinite(pooled).all() else FinishReason.NOT_FINITE
                outputs.append(RequestOutput.ending(job.request.id, finish, pooled=pooled))
        return outputs

    def _fill_step(self) -> Iterator[tuple[PoolingJob, range]]:
        """Take the next inputs of each request in turn, until one does not fit."""
        tokens = count = 0
        for job in chain.from_iterable(tenant.in_turn() for tenant in self._tenants.values()):
            inputs = job.request.inputs
            first = job.scheduled
            while job.tokens_left and count < self._max_inputs:
                length = len(inputs[job.scheduled])
                if count and tokens + length > self._max_tokens:
                    break
                tokens += length
                count += 1
                job.tokens_left -= length
                job.scheduled += 1
            if job.scheduled > first:
                if not first:
                    self.running += 1
                    self.on_event(job.request.id, SchedulerEvent.SCHEDULED)
                yield job, range(first, job.scheduled)
            if job.tokens_left:
                return


def _build_step(chosen: dict[PoolingJob, range], pooler: Pooler) -> PoolingStep:
    """Flatten the chosen inputs into one batch, with a row for each token."""
    entries = [(job, index) for job, inputs in chosen.items() for index in inputs]
    lengths = np.array([len(job.request.inputs[index]) for job, index in entries], np.int32)
    slots = np.repeat(np.arange(len(entries), dtype=np.int32), lengths)
    positions = (np.arange(len(slots)) - (lengths.cumsum() - lengths)[slots]).astype(np.int32)

    first_pooled = np.minimum([job.request.unpooled for job, _ in entries], lengths - 1)
    if pooler.modes == (PoolingMode.FIRST_TOKEN,):
        is_pooled = positions == first_pooled[slots]
    elif pooler.modes == (PoolingMode.LAST_TOKEN,):
        is_pooled = positions == lengths[slots] - 1
    else:
        is_pooled = positions >= first_pooled[slots]

    token_types = (
        job.request.token_types[index] if job.request.token_types else repeat(0, len(job.request.inputs[index]))
        for job, index in entries
    )
    has_adapters = any(job.adapter != NO_ADAPTER for job in chosen)
    batch = Batch(
        tokens=np.fromiter(chain.from_iterable(job.request.inputs[index] for job, index in entries), np.int32),
        positions=positions,
        slots=slots,
        sampled=np.flatnonzero(is_pooled).astype(np.int32),
        page_changes=NO_PAGE_CHANGES,
        token_types=np.fromiter(chain.from_iterable(token_types), np.int32),
        adapters=np.array([job.adapter for job, _ in entries], np.int32)[slots] if has_adapters else None,
    )
    return PoolingStep(chosen, batch, pooled_counts=np.bincount(slots[is_pooled]).astype(np.int32))
