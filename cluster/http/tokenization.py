"""The routes that use a model's tokenizer and chat template without generating."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from cluster.http import bodies, tolerance
from cluster.http.access import AccessPolicy
from cluster.http.models import ModelHandles
from cluster.http.protocols.anthropic_requests import CountBody
from cluster.http.protocols.token_requests import Detokenize, TokenizeChat, TokenizeText
from cluster.serving.messages import Chat, Json


def routes(models: ModelHandles, access: AccessPolicy) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        caller = access.admit(request)
        (body, ignored, chat), body_bytes = await bodies.read_with(request, caller.tenant, _interpret_count)
        name = models.check_name(body.model, caller)
        sender = access.sender(caller, body_bytes)
        with body.translating_errors():
            tokenized = await models.tokenize(name, chat, add_special_tokens=False, sender=sender)
        return JSONResponse({"input_tokens": len(tokenized.tokens)}, headers=tolerance.header(ignored))

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        caller = access.admit(request)
        (body, ignored, prompt), body_bytes = await bodies.read_with(request, caller.tenant, _interpret_tokenize)
        name = models.check_name(body.model, caller)
        sender = access.sender(caller, body_bytes)
        tokenized = await models.tokenize(name, prompt, add_special_tokens=body.add_special_tokens, sender=sender)
        reply = {"count": len(tokenized.tokens), "max_model_len": tokenized.max_model_len, "tokens": tokenized.tokens}
        return JSONResponse(reply, headers=tolerance.header(ignored))

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        caller = access.admit(request)
        (body, ignored), body_bytes = await bodies.read_with(request, caller.tenant, _interpret_detokenize)
        name = models.check_name(body.model, caller)
        text = await models.detokenize(name, body.tokens, access.sender(caller, body_bytes))
        return JSONResponse({"prompt": text}, headers=tolerance.header(ignored))

    return router


def _interpret_count(values: Json) -> tuple[CountBody, list[str], Chat]:
    body = bodies.validate(values, CountBody)
    ignored = tolerance.remove_ignored(body)
    with body.translating_errors():
        return body, ignored, body.chat()


def _interpret_tokenize(values: Json) -> tuple[TokenizeText | TokenizeChat, list[str], str | Chat]:
    if values.get("messages") is None:
        text_body = bodies.validate(values, TokenizeText)
        return text_body, tolerance.remove_ignored(text_body), text_body.prompt
    chat_body = bodies.validate(values, TokenizeChat)
    return chat_body, tolerance.remove_ignored(chat_body), chat_body.chat()


def _interpret_detokenize(values: Json) -> tuple[Detokenize, list[str]]:
    body = bodies.validate(values, Detokenize)
    return body, tolerance.remove_ignored(body)
