"""The routes that list the models and adapters that a key may use, for OpenAI's clients and for Anthropic's."""

import asyncio
import time
from contextlib import suppress
from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from ray.exceptions import RayError

from cluster.controller_link import ControllerLink
from cluster.errors import ApiError
from cluster.http.access import AccessPolicy
from cluster.http.keyring import Caller
from cluster.http.models import CallTarget, ModelHandles
from cluster.serving.messages import Json
from cluster.signals import background
from cluster.state import ModelFacts

FACTS_SECONDS = 0.5
"""How long a question to the controller holds up listings. After that they give what is known."""


class KnownFacts:
    """What the controller last said of each model's files. Concurrent listings share one question."""

    def __init__(self, controller: ControllerLink) -> None:
        self._controller = controller
        self._facts: dict[str, ModelFacts] = {}
        self._asking: asyncio.Task[None] | None = None
        self._overdue_at = 0.0

    async def read(self) -> dict[str, ModelFacts]:
        if self._asking is None or self._asking.done():
            self._asking = background(self._ask())
            self._overdue_at = time.monotonic() + FACTS_SECONDS
        await asyncio.wait([self._asking], timeout=max(self._overdue_at - time.monotonic(), 0))
        return self._facts

    async def _ask(self) -> None:
        with suppress(ApiError, RayError):
            self._facts = await self._controller.call("model_facts")


def routes(models: ModelHandles, access: AccessPolicy, controller: ControllerLink) -> APIRouter:
    router = APIRouter()
    started_at = int(time.time())
    known_facts = KnownFacts(controller)

    def card(request: Request, caller: Caller, target: CallTarget, facts: ModelFacts | None) -> Json:
        name = target.name
        details: Json = {"task": facts and facts.task, "max_model_len": facts and facts.max_model_len}
        if target.adapter:  # A key learns nothing of a model that it may not use, not even its name.
            details["parent"] = target.model if caller.may_use(target.model) else None
        if "anthropic-version" in request.headers:
            created = datetime.fromtimestamp(started_at, UTC).isoformat()
            own = {"type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
            return {"id": name, **own, **details}
        return {"id": name, "object": "model", "created": started_at, "owned_by": "muntin", **details}

    @router.get("/v1/models")
    async def list_models(request: Request) -> Response:
        caller = access.check_inference(request)
        facts = await known_facts.read()
        allowed = [target for name, target in models.targets.items() if caller.may_use(name)]
        cards = [card(request, caller, target, facts.get(target.model)) for target in allowed]
        return JSONResponse({"object": "list", "data": cards, "has_more": False})

    @router.get("/v1/models/{name:path}")
    async def get_model(request: Request, name: str) -> Response:
        caller = access.check_inference(request)
        target = models.target_of(models.check_name(name, caller))
        facts = await known_facts.read()
        return JSONResponse(card(request, caller, target, facts.get(target.model)))

    return router
