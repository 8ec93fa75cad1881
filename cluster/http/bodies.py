"""Reads a JSON request body and validates it, without letting a large one hold up other requests."""

import asyncio
import io
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from cluster.errors import ApiError, invalid
from cluster.http import validation_errors
from cluster.http.body_budget import SCOPE_KEY, BodyLease
from cluster.lanes import Lanes
from cluster.serving import limits
from cluster.serving.messages import Json

MAX_FIELDS = 100
"""The most fields in one object. No object of the API has as many, and each unknown field takes time to check."""

LARGE_BODY_BYTES = 256 << 10
"""A larger body has its values counted and is parsed on a thread, so that other calls go on."""

PARSED_BYTES_PER_VALUE = 40
"""About what a number takes in memory once it is parsed. A token id may take two bytes of the body."""

OPERATOR = "operator"
"""The tenant of the control routes."""

_SLICE_BYTES = 64 << 10
"""Values are counted a slice at a time, so that the event loop gets the GIL in between."""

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


async def read(request: Request, body_class: type[BodyT]) -> BodyT:
    """Read the body of a control call, and validate it as a `body_class`."""
    body, _ = await read_with(request, OPERATOR, partial(validate, body_class=body_class))
    return body


async def read_with(request: Request, tenant: str, interpret: Callable[[Json], ResultT]) -> tuple[ResultT, int]:
    """Read the request's JSON object. Return what `interpret` makes of it, and the body's length in bytes.

    `interpret` should do all the work that takes time in proportion to the body, since it may run on a thread.
    """
    lease: BodyLease = request.scope[SCOPE_KEY]
    data = await _receive(request, lease, tenant)
    size = len(data)
    if size <= LARGE_BODY_BYTES:
        lease.grow_to(_count_values(data) * PARSED_BYTES_PER_VALUE, tenant)
        return interpret(_parse(data)), size
    lanes: Lanes = request.app.state.lanes
    values = await lanes.run(partial(_count_values, data), caller=tenant, body_bytes=_SLICE_BYTES)
    lease.grow_to(values * PARSED_BYTES_PER_VALUE, tenant)
    return await lanes.run(lambda: interpret(_parse(data)), caller=tenant, body_bytes=size), size


def validate(values: dict[str, Any], body_class: type[BodyT]) -> BodyT:
    """Return `values` as a `body_class`, or raise a 400 that names the wrong field."""
    try:
        return body_class.model_validate(values)
    except ValidationError as error:
        raise validation_errors.explain(error, body_class) from None


async def _receive(request: Request, lease: BodyLease, tenant: str) -> bytes:
    """Return the body, having charged each byte to `lease` before keeping it."""
    declared = request.headers.get("content-length", "")
    declared_size = int(min(float(declared), limits.BODY_BYTES + 1)) if declared.isdecimal() else 0
    _check_size(declared_size)
    body = io.BytesIO()  # Unlike a join of the chunks, this never copies the whole body at once.
    size = 0
    refusal: ApiError | None = None
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            # A refused body is still read to its end, because many clients see no answer until they have sent it all.
            async for chunk in request.stream():
                size += len(chunk)
                _check_size(size)
                if not refusal:
                    try:
                        lease.grow_to(max(size, declared_size), tenant)
                        body.write(chunk)
                    except ApiError as error:
                        refusal = error
                        body.close()
    except TimeoutError:
        raise ApiError(408, "body_too_slow", f"The body did not arrive within {limits.BODY_SECONDS} s.") from None
    except ClientDisconnect:
        raise invalid(None, "The connection was closed before the body had arrived.") from None
    if refusal:
        raise refusal
    return body.getvalue()


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise ApiError(413, "body_too_large", f"The body is over the limit of {limits.BODY_BYTES} bytes.")


def _count_values(data: bytes) -> int:
    """Return about how many values a JSON text has, without parsing it. Raise a 413 if there are too many."""
    most_others = limits.BODY_STRINGS_AND_CONTAINERS
    values = others = 0
    in_string = False
    escape = b""  # a backslash that ended the last slice
    for start in range(0, len(data), _SLICE_BYTES):
        text = (escape + data[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        pieces = text.replace(b'\\"', b"").split(b'"')
        structure = b"".join(pieces[in_string::2])  # all that is outside the strings
        quotes = len(pieces) - 1
        values += structure.count(b",")
        others += structure.count(b"[") + structure.count(b"{") + (quotes + in_string) // 2
        in_string ^= quotes % 2 == 1
        if others > most_others or values > limits.BODY_VALUES:
            break
    if others > most_others:
        raise ApiError(413, "body_too_large", f"The body has over {most_others} strings, lists and objects.")
    if values > limits.BODY_VALUES:
        raise ApiError(413, "body_too_large", f"The body has over {limits.BODY_VALUES} values.")
    return values + others


def _parse(data: bytes) -> dict[str, Any]:
    """Parse the body as JSON whatever its content type says, because `curl -d` labels JSON as a form."""
    try:
        values = from_json(data.removeprefix(_UTF8_BOM))
    except ValueError as error:
        raise invalid(None, f"The body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(values, dict):
        raise invalid(None, "The body must be a JSON object.")
    return values
