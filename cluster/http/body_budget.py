"""Limits the memory that a gateway gives to the bodies of open requests, and the share of it that one key can take."""

from collections.abc import Hashable

from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.errors import ApiError
from cluster.lanes import HEAVY_BYTES
from cluster.quota import Quota

SCOPE_KEY = "muntin.body_lease"

MIN_CHARGE_BYTES = 4 << 10
"""Even an empty body is charged this, for the rest of its request."""


class BodyLease:
    """One request's part of the budget. It lasts until the reply ends, since the request is kept to be resumed."""

    def __init__(self, budget: Quota) -> None:
        self._budget = budget
        self._holder: Hashable = None
        self._bytes = 0

    def grow_to(self, size: int, tenant: str) -> None:
        """Hold `size` bytes in all, or raise a 429 and hold none.

        A key's large bodies count apart from its small ones, so that they cannot shut those out.
        """
        size = max(size, MIN_CHARGE_BYTES)
        if size <= self._bytes:
            return
        self.release()
        holder = (tenant, size > HEAVY_BYTES)
        if not self._budget.is_fair(holder, size):
            message = "The server holds as many request bodies as it can, or as this key's share allows."
            raise ApiError(429, "bodies_in_flight", message, retry_after=1)
        self._budget.take(holder, size)
        self._holder = holder
        self._bytes = size

    def release(self) -> None:
        self._budget.give_back(self._holder, self._bytes)
        self._bytes = 0


class BodyLeases:
    """The middleware that gives each request a lease on `budget`, and takes it back however the request ends."""

    def __init__(self, app: ASGIApp, budget: Quota) -> None:
        self._app = app
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        lease = scope[SCOPE_KEY] = BodyLease(self._budget)
        try:
            await self._app(scope, receive, send)
        finally:
            lease.release()
