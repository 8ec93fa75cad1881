"""Runs the inputs of one request to an embedder or a reranker, in parts that are spread over its replicas.

All parts are sent at once. So a group that drains, or an adapter that leaves, sees the whole request through.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing

import numpy as np
from numpy.typing import NDArray

from cluster.errors import ApiError
from cluster.serving.pooling_messages import PooledPart, PoolingQuery, RerankQuery
from cluster.serving.pooling_model import CheckedInputs, ServedPoolingModel
from cluster.serving.replicas import Replicas, Whereabouts
from workers.messages import FinishReason

PART_TOKENS = 2048
"""A part ends with the input that brings it to this many tokens. It is what a lost group costs, and what is routed."""


class PoolingReply:
    """The reply to one request, while it is being computed. Its parts share `whereabouts`, and so their weights."""

    def __init__(
        self,
        model: ServedPoolingModel,
        query: PoolingQuery,
        inputs: CheckedInputs,
        whereabouts: Whereabouts,
        tenant: str,
    ) -> None:
        self._model = model
        self._query = query
        self._inputs = inputs
        self._whereabouts = whereabouts
        self._tenant = tenant

    async def run(self, replicas: Replicas, first_input: int) -> AsyncGenerator[PooledPart, None]:
        """Yield the parts from `first_input` on, in order. Closing the generator early cancels the rest."""
        lengths = self._inputs.lengths
        whereabouts = self._whereabouts
        in_flight = deque(
            (part, asyncio.create_task(self._compute(part, replicas)))
            for part in split_into_parts(lengths, first_input)
        )
        tokens_done = 0
        try:
            while in_flight:
                part, computing = in_flight.popleft()
                pooled = await computing
                tokens = sum(lengths[part])
                tokens_done += tokens
                yield PooledPart(
                    rows=self._model.finish(pooled, self._query),
                    tokens=tokens,
                    last=part.stop == len(lengths),
                    replica=whereabouts.group or "",
                    weights=whereabouts.weights,
                    adapter_key=whereabouts.adapter_key,
                    timing=whereabouts.timer.of_parts(tokens_done),
                )
        finally:
            for _, computing in in_flight:
                computing.cancel()  # This also keeps asyncio from logging the error of one that has failed too.

    async def _compute(self, part: slice, replicas: Replicas) -> NDArray[np.float32]:
        request = self._inputs.request(part, self._tenant)
        async with aclosing(replicas.generate(request, self._whereabouts)) as outputs:
            (output,) = [output async for output in outputs]
        assert output.pooled is not None
        if output.finish is FinishReason.NOT_FINITE:
            index = part.start + int(np.isfinite(output.pooled).all(axis=1).argmin())
            subject = "document" if isinstance(self._query, RerankQuery) else "input"
            message = f"The model's result for {subject} {index} is not finite; try it with a wider dtype."
            raise ApiError(500, "scores_not_finite", message)
        return output.pooled


def split_into_parts(lengths: Sequence[int], start: int) -> Iterator[slice]:
    """Divide the inputs from `start` on into runs of about `PART_TOKENS` tokens."""
    tokens = 0
    for end in range(start + 1, len(lengths) + 1):
        tokens += lengths[end - 1]
        if tokens >= PART_TOKENS or end == len(lengths):
            yield slice(start, end)
            start, tokens = end, 0
