"""A refusal that a client should see, and how to find the cause of an error that crossed processes."""

from dataclasses import dataclass

from kvcache.sizing import SizingError
from workers.model.description import ModelError


@dataclass
class ApiError(Exception):
    status: int
    code: str
    message: str
    field: str | None = None
    retry_after: int | None = None  # seconds; a 503 without it is not worth retrying

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return ApiError, (self.status, self.code, self.message, self.field, self.retry_after)


class HubUnavailable(ModelError):
    """A model's files did not arrive, through no fault of theirs. A later try may succeed."""


def invalid(field: str | None, message: str, code: str = "invalid_request") -> ApiError:
    return ApiError(400, code, message, field)


def unavailable(model: str, cause: str, retry_after: int | None = 5) -> ApiError:
    return ApiError(503, "model_unavailable", f"Model {model!r} is unavailable: {cause}", "model", retry_after)


def cause_of(error: BaseException) -> str:
    """One line about `error`, without the traceback that Ray wraps around a remote one."""
    error = _unwrapped(error)
    text = " ".join(str(error).split())
    return text if isinstance(error, ValueError) and text else f"{type(error).__name__}: {text}".removesuffix(": ")


def is_permanent(error: BaseException) -> bool:
    """Whether a load that met `error` will meet it again, until someone mends the model's files or its settings."""
    error = _unwrapped(error)
    return isinstance(error, ModelError | SizingError) and not isinstance(error, HubUnavailable)


def _unwrapped(error: BaseException) -> BaseException:
    inner = getattr(error, "cause", None)
    return inner if isinstance(inner, BaseException) else error
