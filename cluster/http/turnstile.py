"""A request router for Serve's proxy, which lets each route's requests through to the gateway a few at a time.

Serve would hand over a whole burst at once, and the gateway would take seconds to reach a `/health` behind it. Serve
sends this file to the proxy by value, so it imports nothing of Muntin's.
"""

import asyncio
from collections import defaultdict
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

MAX_PASSING_PER_ROUTE = 4
"""Requests of one route that may be on their way. A place is freed once the gateway has taken one, not answered it."""

PATIENCE_SECONDS = 1.0
"""A place is also freed after this long, because Serve reports nothing of a request cancelled before it is routed."""

YIELDED_TURNS = 128
"""Event-loop turns that a queued request yields, so that new connections are accepted first.

The loop accepts one connection a turn, and a health probe's may be behind hundreds. Yielding helps only with
`RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP=0`.
"""


class Turnstile(RequestRouter):
    """Makes a request wait for a place in its route's lane. It leaves the choice of replica to Serve."""

    def initialize_state(self, **_: Any) -> None:
        # One lane for each route's pattern.
        self._lanes = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(MAX_PASSING_PER_ROUTE))
        # For each request on its way: its lane, and the timer that frees its place.
        self._passing: dict[str, tuple[asyncio.Semaphore, asyncio.TimerHandle]] = {}

    @property
    def target_num_routing_tasks(self) -> int:
        """One task for each waiting request, so that a full lane holds up no other."""
        return len(self._pending_requests_by_id)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request:
            # Without this, Serve retries a gateway that does not answer with no pause.
            pending_request.routing_context.should_backoff = True
            await self._enter(pending_request.metadata.internal_request_id, pending_request.metadata.route)
        return [list(self.curr_replicas.values())]  # The candidates may have changed during the wait.

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: object) -> None:
        self._leave(pending_request.metadata.internal_request_id)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._leave(internal_request_id)

    async def _enter(self, request_id: str, route: str) -> None:
        """Wait for a place in the route's lane, and take it."""
        self._leave(request_id)  # It may be on its second try.
        lane = self._lanes[route]
        had_to_queue = lane.locked()
        await lane.acquire()
        timer = asyncio.get_running_loop().call_later(PATIENCE_SECONDS, self._leave, request_id)
        self._passing[request_id] = (lane, timer)
        if had_to_queue:
            for _ in range(YIELDED_TURNS):
                await asyncio.sleep(0)

    def _leave(self, request_id: str) -> None:
        """Free the request's place, if it has one."""
        if request_id in self._passing:
            lane, timer = self._passing.pop(request_id)
            timer.cancel()
            lane.release()
