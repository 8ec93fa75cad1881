"""Sends a request to one of a model's groups, and moves it to another if that group is lost."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace

from ray.exceptions import RayError

from cluster.config import ModelConfig
from cluster.controller_link import ControllerLink
from cluster.errors import ApiError, unavailable
from cluster.serving.connection import GroupConnection, GroupLost, NotTaken
from cluster.serving.router import ReplicaCandidate, ReplicaRouter
from cluster.signals import background
from cluster.state import SHUN_SECONDS, Routes
from workers.messages import FinishReason, Request, RequestOutput

SUSPECT_AFTER_LOSSES = 2
"""A request is suspected of killing groups once this many have died under it, with no output in between.

Suspects run one at a time until their next output, so that the one at fault takes no other suspect with it.
"""

MAX_LOSSES = 3
"""A request fails once this many groups have died under it, with no output in between."""

_OUTLASTED = "it was unloaded, and this request outlasted drain_timeout"


class Replicas:
    """A deployment's view of its model's ready groups, which it keeps up to date by long-polling the controller."""

    def __init__(self, config: ModelConfig, controller: ControllerLink) -> None:
        self._name = config.name
        self._fingerprint = config.fingerprint
        self._controller = controller
        self._router = ReplicaRouter()
        self._connections: dict[str, GroupConnection] = {}  # by group
        self._shunned_until: dict[str, float] = {}  # groups to avoid because they have just failed a request
        self._cause = Routes().cause  # why there is no group, when there is none
        self._acquiring: asyncio.Task[ApiError | None] | None = None
        self._suspect_lock = asyncio.Lock()
        background(self._watch())

    def unavailable_reason(self) -> str | None:
        """Return the reason why a request could not start now, or None if it could."""
        if self._usable():
            return None
        return "its groups are being replaced" if self._connections else self._cause

    async def generate(self, request: Request, placed: Callable[[str], None]) -> AsyncGenerator[RequestOutput, None]:
        """Yield the request's outputs, and call `placed` with each group that it is sent to.

        If its group is lost, the request continues on another from the tokens that it has so far. The client does not
        see the move, because a sampled token depends on the seed and the position.
        """
        generated: list[int] = []
        scored_prompt_tokens = 0
        losses = 0
        while losses < MAX_LOSSES:
            async with AsyncExitStack() as isolation:
                if losses >= SUSPECT_AFTER_LOSSES:
                    await isolation.enter_async_context(self._suspect_lock)
                connection = await self._choose(request)
                placed(connection.route.group)
                score_from = request.score_from
                if score_from:
                    score_from += scored_prompt_tokens
                attempt = replace(request, id=secrets.token_hex(8), generated=tuple(generated), score_from=score_from)
                try:
                    async with aclosing(connection.stream(attempt)) as outputs:
                        async for output in outputs:
                            if output.finish is FinishReason.UNLOADED:
                                raise unavailable(self._name, _OUTLASTED)
                            generated += output.tokens
                            scored_prompt_tokens += len(output.prompt_logprobs)
                            losses = 0
                            await isolation.aclose()  # An output clears a suspect, so the next one may run.
                            yield output
                    return
                except (NotTaken, GroupLost) as error:
                    self._shunned_until[connection.route.group] = time.monotonic() + SHUN_SECONDS
                    if isinstance(error, GroupLost):
                        losses += 1
        raise ApiError(500, "request_kills_groups", f"{losses} groups in a row died while running this request.")

    def _usable(self) -> list[GroupConnection]:
        """Return the connections to the groups that are not being avoided."""
        now = time.monotonic()
        return [
            connection for group, connection in self._connections.items() if self._shunned_until.get(group, 0) < now
        ]

    async def _choose(self, request: Request) -> GroupConnection:
        """Pick a group for the request. If none is usable, wait for the controller to provide one."""
        while not (usable := self._usable()):
            if self._acquiring is None or self._acquiring.done():
                self._acquiring = background(self._acquire())
            # All waiting requests share one load, which none of them can cancel.
            done, _ = await asyncio.wait([self._acquiring], timeout=1.0)
            if done and (refusal := done.pop().result()):
                raise refusal
        candidates = [
            ReplicaCandidate(group=each.route.group, in_flight=each.in_flight, capacity=each.route.capacity)
            for each in usable
        ]
        group = self._router.choose(candidates, request.prompt, request.cache_salt)
        return self._connections[group]

    async def _acquire(self) -> ApiError | None:
        """Ask the controller for a group other than the known ones, which may load the model. Return any refusal."""
        excluded = frozenset(self._connections)
        try:
            self._update(await self._controller.call("acquire", self._name, self._fingerprint, excluded))
        except ApiError as refusal:
            return refusal
        return None

    async def _watch(self) -> None:
        """Follow the controller's changes to the model's routes, for as long as the deployment lives."""
        seen = None
        while True:
            try:
                routes: Routes = await self._controller.call("watch", self._name, self._fingerprint, seen)
            except (ApiError, RayError):  # The known groups go on serving.
                await asyncio.sleep(1)
            else:
                self._update(routes)
                seen = routes.summary

    def _update(self, routes: Routes) -> None:
        """Adopt new routes. Streams on a group that is no longer listed continue, since it may only be draining."""
        self._connections = {
            route.group: self._connections.get(route.group) or GroupConnection(route) for route in routes.ready
        }
        self._shunned_until = {group: until for group, until in self._shunned_until.items() if until > time.monotonic()}
        self._cause = routes.cause
