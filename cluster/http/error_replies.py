"""Turns an error into a response, in the protocol of the client that called."""

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from cluster.errors import ApiError
from cluster.http.protocols import anthropic_replies, openai_replies


async def handle_api_error(request: Request, error: ApiError) -> Response:
    """Answer with the error, in Anthropic's shape for Anthropic's clients and in OpenAI's for all others."""
    headers = {}
    if error.retry_after:
        headers["retry-after"] = str(error.retry_after)
    elif error.status == 503:
        headers["x-should-retry"] = "false"  # The official clients would otherwise retry any 5xx.
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"

    if "/v1/messages" in request.scope["path"] or "anthropic-version" in request.headers:
        body = anthropic_replies.error_body(error)
    else:
        body = openai_replies.error_body(error)
    return JSONResponse(body, status_code=error.status, headers=headers)


async def handle_no_route(request: Request, error: HTTPException) -> Response:
    """Give Starlette's own 404 and 405 the shape of every other error."""
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
    response = await handle_api_error(request, ApiError(error.status_code, "no_route", message))
    response.headers.update(error.headers or {})
    return response
