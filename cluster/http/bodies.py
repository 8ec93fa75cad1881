"""Reading a JSON request body, and saying which field is wrong."""

import asyncio
import re
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json
from starlette.requests import Request

from cluster.errors import ApiError, invalid
from cluster.serving.limits import BODY_BYTES

MOST_FIELDS = 100
"""More than any object of the API has. Each unknown one costs time of its own."""

LARGE_BYTES = 256 << 10
"""A larger body is checked on a thread, so that other calls are answered meanwhile."""

_LABEL = re.compile(r"^[A-Z]|\[|^(constrained-)?(str|int)$")


class Body(BaseModel):
    """A field that is null counts as absent. One that is unknown is refused, unless the body is `Tolerant`."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if len(values) > MOST_FIELDS:
            raise ValueError("the object has too many fields")
        return {key: value for key, value in values.items() if value is not None}


B = TypeVar("B", bound=Body)
T = TypeVar("T")


async def read(request: Request, shape: type[B]) -> B:
    values = await read_object(request)
    return await work_on(request, lambda: validate(values, shape))


async def read_object(request: Request) -> dict[str, Any]:
    data = await _read_bytes(request)
    request.state.is_large = len(data) > LARGE_BYTES
    return await work_on(request, lambda: _parse(data))


async def work_on(request: Request, work: Callable[[], T]) -> T:
    """For whatever takes time in proportion to the body that was read."""
    return await asyncio.to_thread(work) if request.state.is_large else work()


def validate(values: dict[str, Any], shape: type[B]) -> B:
    try:
        return shape.model_validate(values)
    except ValidationError as error:
        raise _explain(error, shape) from None


async def _read_bytes(request: Request) -> bytearray:
    too_large = ApiError(413, "body_too_large", f"The body is over the limit of {BODY_BYTES} bytes.")
    if (length := request.headers.get("content-length", "")).isdecimal() and float(length) > BODY_BYTES:
        raise too_large
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > BODY_BYTES:
            raise too_large
    return data


def _parse(data: bytearray) -> dict[str, Any]:
    """Whatever the content type says: `curl -d` calls JSON a form."""
    try:
        values = from_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise invalid(None, f"The body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(values, dict):
        raise invalid(None, "The body must be a JSON object.")
    return values


def _explain(error: ValidationError, shape: type[Body]) -> ApiError:
    details, alike = _cause(error.errors(include_url=False))
    field = ".".join(_path(details)) or None
    if details["type"] == "extra_forbidden":
        return invalid(field, f"{field} is not supported.", "unsupported_parameter")
    if field in shape.model_fields and (allowed := shape.model_fields[field].description):
        return invalid(field, f"{field} must be {allowed}.")
    if details["type"] == "literal_error":
        expected = " or ".join(dict.fromkeys(each["ctx"]["expected"] for each in alike))
        return invalid(field, f"{field} must be {expected}, not {str(details['input'])[:40]!r}.")
    message = details["msg"].removeprefix("Value error, ")
    return invalid(field, f"{field}: {message}." if field else f"{message}.")


def _cause(errors: list[ErrorDetails]) -> tuple[ErrorDetails, list[ErrorDetails]]:
    """The error that says most, and all of its kind about the same field.

    A union reports every branch. One whose `type` does not match says nothing else, and nothing at all beside one whose
    `type` does. Of the rest, the one that got furthest is meant.
    """
    mismatched = {error["loc"][:-1] for error in errors if _is_mismatch(error)}

    def in_a_wrong_branch(error: ErrorDetails) -> bool:
        return any(error["loc"][:end] in mismatched for end in range(len(error["loc"]) + 1 - 2 * _is_mismatch(error)))

    errors = [error for error in errors if not in_a_wrong_branch(error)]
    matching = [_path(error) for error in errors if not _is_mismatch(error) and error["type"] != "literal_error"]

    def rank(error: ErrorDetails) -> tuple[bool, bool, int, bool]:
        path = _path(error)
        beside_a_match = _is_mismatch(error) and any(other[: len(path) - 1] == path[:-1] for other in matching)
        of_another_kind = _is_mismatch(error) or error["type"].endswith("_type")
        return not beside_a_match, error["type"] == "too_long", len(path), not of_another_kind

    cause = max(errors, key=rank)
    return cause, [error for error in errors if (error["type"], _path(error)) == (cause["type"], _path(cause))]


def _is_mismatch(error: ErrorDetails) -> bool:
    return error["loc"][-1:] == ("type",) and error["type"] in ("literal_error", "string_pattern_mismatch", "missing")


def _path(error: ErrorDetails) -> list[str]:
    """Without the labels of a union's branches."""
    parts = [str(part)[:100] for part in error["loc"]]
    unknown = [parts.pop()] if error["type"] == "extra_forbidden" else []
    return [part for part in parts if not _LABEL.search(part)] + unknown
