"""The routes that use a model's tokenizer and chat template without generating."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from cluster.http import bodies, tolerance
from cluster.http.access import AccessPolicy
from cluster.http.models import ModelHandles
from cluster.http.protocols.anthropic_requests import CountBody
from cluster.http.protocols.token_requests import Detokenize, TokenizeChat, TokenizeText
from cluster.serving.messages import Chat


def routes(models: ModelHandles, access: AccessPolicy) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        access.check_inference(request)
        body = await bodies.read(request, CountBody)
        ignored = await bodies.offload_if_large(request, tolerance.remove_ignored, body)
        with body.translating_errors():
            chat = await bodies.offload_if_large(request, body.chat)
            tokenized = await models.tokenize(body.model, chat)
        return JSONResponse({"input_tokens": len(tokenized.tokens)}, headers=tolerance.header(ignored))

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        access.check_inference(request)
        values = await bodies.read_object(request)
        body: TokenizeText | TokenizeChat
        if values.get("messages") is None:
            body = await bodies.offload_if_large(request, bodies.validate, values, TokenizeText)
        else:
            body = await bodies.offload_if_large(request, bodies.validate, values, TokenizeChat)
        ignored = await bodies.offload_if_large(request, tolerance.remove_ignored, body)
        prompt: str | Chat
        if isinstance(body, TokenizeText):
            prompt = body.prompt
        else:
            prompt = await bodies.offload_if_large(request, body.chat)
        tokenized = await models.tokenize(body.model, prompt, add_special_tokens=body.add_special_tokens)
        reply = {"count": len(tokenized.tokens), "max_model_len": tokenized.max_model_len, "tokens": tokenized.tokens}
        return JSONResponse(reply, headers=tolerance.header(ignored))

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        access.check_inference(request)
        body = await bodies.read(request, Detokenize)
        ignored = await bodies.offload_if_large(request, tolerance.remove_ignored, body)
        text = await models.detokenize(body.model, body.tokens)
        return JSONResponse({"prompt": text}, headers=tolerance.header(ignored))

    return router
