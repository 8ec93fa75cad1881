"""The routes that list the models that a key may use, for OpenAI's clients and for Anthropic's."""

import time
from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from cluster.http.access import AccessPolicy
from cluster.http.models import ModelHandles
from cluster.serving.messages import Json


def routes(models: ModelHandles, access: AccessPolicy) -> APIRouter:
    router = APIRouter()
    started_at = int(time.time())

    def card(request: Request, name: str) -> Json:
        if "anthropic-version" in request.headers:
            created = datetime.fromtimestamp(started_at, UTC).isoformat()
            return {"id": name, "type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
        return {"id": name, "object": "model", "created": started_at, "owned_by": "muntin"}

    @router.get("/v1/models")
    async def list_models(request: Request) -> Response:
        caller = access.check_inference(request)
        cards = [card(request, name) for name in models.names if caller.may_use(name)]
        return JSONResponse({"object": "list", "data": cards, "has_more": False})

    @router.get("/v1/models/{name:path}")
    async def get_model(request: Request, name: str) -> Response:
        caller = access.check_inference(request)
        return JSONResponse(card(request, models.check_name(name, caller)))

    return router
