"""Reads a JSON request body and validates it, without letting a large one block the event loop."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json
from starlette.requests import Request

from cluster.errors import ApiError, invalid
from cluster.http import validation_errors
from cluster.serving.limits import BODY_BYTES

MAX_FIELDS = 100
"""The most fields in one object. No object of the API has as many, and each unknown field takes time to check."""

LARGE_BODY_BYTES = 256 << 10
"""A larger body is checked on a thread, so that other calls are answered meanwhile."""

_UTF8_BOM = b"\xef\xbb\xbf"


class StrictObject(BaseModel):
    """The base of every JSON object in a request body. A null field counts as absent, and an unknown one is refused."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if len(values) > MAX_FIELDS:
            raise ValueError("the object has too many fields")
        return {key: value for key, value in values.items() if value is not None}


BodyT = TypeVar("BodyT", bound=StrictObject)
ResultT = TypeVar("ResultT")
Arguments = TypeVarTuple("Arguments")


async def read(request: Request, body_class: type[BodyT]) -> BodyT:
    """Read the request's body, and validate it as a `body_class`."""
    values = await read_object(request)
    return await offload_if_large(request, validate, values, body_class)


async def read_object(request: Request) -> dict[str, Any]:
    """Read the request's body as a JSON object, and note on the request whether it is large."""
    data = await _read_bytes(request)
    request.state.is_large = len(data) > LARGE_BODY_BYTES
    return await offload_if_large(request, _parse, data)


async def offload_if_large(
    request: Request, function: Callable[[*Arguments], ResultT], *arguments: *Arguments
) -> ResultT:
    """Call `function`: on a thread if the body that was read is large, and otherwise at once.

    Use it for all work that takes time in proportion to the body.
    """
    if request.state.is_large:
        return await asyncio.to_thread(function, *arguments)
    return function(*arguments)


def validate(values: dict[str, Any], body_class: type[BodyT]) -> BodyT:
    """Return `values` as a `body_class`, or raise a 400 that names the wrong field."""
    try:
        return body_class.model_validate(values)
    except ValidationError as error:
        raise validation_errors.explain(error, body_class) from None


async def _read_bytes(request: Request) -> bytearray:
    too_large = ApiError(413, "body_too_large", f"The body is over the limit of {BODY_BYTES} bytes.")
    declared_length = request.headers.get("content-length", "")
    if declared_length.isdecimal() and float(declared_length) > BODY_BYTES:
        raise too_large
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > BODY_BYTES:
            raise too_large
    return data


def _parse(data: bytearray) -> dict[str, Any]:
    """Parse the body as JSON whatever its content type says, because `curl -d` labels JSON as a form."""
    try:
        values = from_json(data.removeprefix(_UTF8_BOM))
    except ValueError as error:
        raise invalid(None, f"The body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(values, dict):
        raise invalid(None, "The body must be a JSON object.")
    return values
