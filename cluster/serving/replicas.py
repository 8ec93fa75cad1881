"""One model's groups as its deployment sees them: a request's way to one, and on to another if that one is lost."""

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
from cluster.serving.connection import Connection, GroupLost, NotTaken
from cluster.serving.router import Candidate, ReplicaRouter
from cluster.signals import background
from cluster.state import SHUN_SECONDS, Routes
from workers.messages import FinishReason, Request, RequestOutput

SUSPECT_AFTER = 2
"""Groups lost under a request with no token in between. It then runs apart from other suspects, to find the cause."""

GUILTY_AFTER = 3

_OUTLASTED = "it was unloaded, and this request outlasted drain_timeout"


class Replicas:
    def __init__(self, config: ModelConfig, controller: ControllerLink) -> None:
        self._model, self._controller = (config.name, config.fingerprint), controller
        self._router = ReplicaRouter()
        self._connections: dict[str, Connection] = {}
        self._shunned_until: dict[str, float] = {}
        self._cause = Routes().cause
        self._acquiring: asyncio.Task[ApiError | None] | None = None
        self._trial = asyncio.Lock()
        background(self._watch())

    def obstacle(self) -> str | None:
        """Why a request could not start now."""
        if self._usable():
            return None
        return "its groups are being replaced" if self._connections else self._cause

    async def generate(self, request: Request, placed: Callable[[str], None]) -> AsyncGenerator[RequestOutput, None]:
        """`placed` hears of each group that it goes to. A draw depends on seed and position, so a move is unseen."""
        generated: list[int] = []
        scored = losses = 0
        while losses < GUILTY_AFTER:
            async with AsyncExitStack() as trial:
                if losses >= SUSPECT_AFTER:
                    await trial.enter_async_context(self._trial)
                connection = await self._choose(request)
                placed(connection.route.group)
                score_from = request.score_from and request.score_from + scored
                attempt = replace(request, id=secrets.token_hex(8), generated=tuple(generated), score_from=score_from)
                try:
                    async with aclosing(connection.stream(attempt)) as outputs:
                        async for output in outputs:
                            if output.finish is FinishReason.UNLOADED:
                                raise unavailable(self._model[0], _OUTLASTED)
                            generated += output.tokens
                            scored += len(output.prompt_logprobs)
                            losses = 0
                            await trial.aclose()
                            yield output
                    return
                except (NotTaken, GroupLost) as error:
                    self._shunned_until[connection.route.group] = time.monotonic() + SHUN_SECONDS
                    losses += isinstance(error, GroupLost)
        raise ApiError(500, "request_kills_groups", f"{losses} groups in a row died while running this request.")

    def _usable(self) -> list[Connection]:
        now = time.monotonic()
        return [
            connection for group, connection in self._connections.items() if self._shunned_until.get(group, 0) < now
        ]

    async def _choose(self, request: Request) -> Connection:
        while not (usable := self._usable()):
            if self._acquiring is None or self._acquiring.done():
                self._acquiring = background(self._acquire())
            # All who wait share one load, which none of them can cancel.
            done, _ = await asyncio.wait([self._acquiring], timeout=1.0)
            if done and (refusal := done.pop().result()):
                raise refusal
        candidates = [Candidate(each.route.group, each.in_flight, each.route.capacity) for each in usable]
        return self._connections[self._router.choose(candidates, request.prompt, request.cache_salt)]

    async def _acquire(self) -> ApiError | None:
        try:
            self._update(await self._controller.call("acquire", *self._model, frozenset(self._connections)))
        except ApiError as refusal:
            return refusal
        return None

    async def _watch(self) -> None:
        seen = None
        while True:
            try:
                routes: Routes = await self._controller.call("watch", *self._model, seen)
            except (ApiError, RayError):  # the groups that are known go on serving
                await asyncio.sleep(1)
            else:
                self._update(routes)
                seen = routes.summary

    def _update(self, routes: Routes) -> None:
        """Streams on a group that is no longer listed run on: it may only be draining."""
        self._connections = {r.group: self._connections.get(r.group) or Connection(r) for r in routes.ready}
        self._shunned_until = {group: until for group, until in self._shunned_until.items() if until > time.monotonic()}
        self._cause = routes.cause
