"""The error that a client sees, and helpers to find the cause of an error that crossed processes."""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass

from kvcache.sizing import SizingError
from workers.model.description import ModelError
from workers.model.pooling import ModelTask

_ROUTES_OF_TASK = {
    ModelTask.GENERATE: "generates text; call it on /v1/chat/completions or /v1/completions",
    ModelTask.EMBED: "is an embedding model; call it on /v1/embeddings",
    ModelTask.RERANK: "is a reranker; call it on /v1/rerank",
}


@dataclass
class ApiError(Exception):
    """A refusal or a failure, which the gateway sends to the client in the client's protocol."""

    status: int  # HTTP
    code: str
    message: str
    field: str | None = None  # the path of the request's field that is wrong
    retry_after: int | None = None  # seconds; a 503 without it is not worth retrying

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), astuple(self)


class Reconfigured(ApiError):
    """A call met a change of its model's keys. The gateway repeats it, so a client sees this only if that lasts."""


class HubUnavailable(ModelError):
    """A model's files did not arrive, through no fault of theirs. A later try may succeed."""


def invalid(field: str | None, message: str, code: str = "invalid_request") -> ApiError:
    """Return a 400 about `field`, or about the whole body if that is None."""
    return ApiError(400, code, message, field)


def unavailable(model: str, cause: str, retry_after: int | None = 5) -> ApiError:
    """Return a 503 for a model that cannot serve. A `retry_after` of None tells clients not to retry."""
    message = f"Model {model!r} is unavailable: {cause}"
    return ApiError(503, "model_unavailable", message, field="model", retry_after=retry_after)


def being_reconfigured(model: str) -> Reconfigured:
    return Reconfigured(**vars(unavailable(model, "its configuration is being changed", retry_after=2)))


def no_such_model(name: str, known: Iterable[str]) -> ApiError:
    message = f"There is no model {name[:200]!r}. The models are {', '.join(map(repr, known))}."
    return ApiError(404, "model_not_found", message, field="model")


def removed(name: str) -> ApiError:
    """Return the 404 for a model that went during a call. It lists no others, which the key might not be allowed."""
    return ApiError(404, "model_not_found", f"Model {name!r} has been removed.", field="model")


def wrong_route(name: str, task: ModelTask) -> ApiError:
    """Return the 400 for a model with this task that was called for another."""
    return invalid("model", f"Model {name!r} {_ROUTES_OF_TASK[task]}.", "wrong_route")


def rejected(causes: Mapping[str, str]) -> ApiError:
    """Return the 422 for a change that names models which could not be served, with a line for each."""
    lines = [f"model {name!r}: {cause}" for name, cause in causes.items()]
    return ApiError(422, "model_rejected", "\n".join(lines), field="model")


def cause_of(error: BaseException) -> str:
    """Describe `error` in one line, without the traceback that Ray wraps around a remote one."""
    error = _unwrapped(error)
    # A file's name need not be UTF-8, and neither Ray nor JSON can carry what Python then makes of it.
    text = " ".join(str(error).split()).encode(errors="backslashreplace").decode()
    if not text:
        return type(error).__name__
    return text if isinstance(error, ValueError) else f"{type(error).__name__}: {text}"


def is_permanent(error: BaseException) -> bool:
    """Return whether a load that met `error` will meet it again, until the model's files or settings are mended."""
    error = _unwrapped(error)
    return isinstance(error, ModelError | SizingError) and not isinstance(error, HubUnavailable)


def _unwrapped(error: BaseException) -> BaseException:
    """Return the remote exception inside a Ray task's error, or else `error` itself."""
    inner = getattr(error, "cause", None)
    return inner if isinstance(inner, BaseException) else error
