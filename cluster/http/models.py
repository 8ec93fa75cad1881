"""The gateway's calls to the models' Serve deployments."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from cluster.config import ClusterConfig
from cluster.errors import ApiError, invalid, unavailable
from cluster.serving import limits
from cluster.serving.messages import Chat, Delta, Generation, KeepAlive
from cluster.signals import background

logger = logging.getLogger("muntin")

HEALTH_TIMEOUT_SECONDS = 5.0
BUSY_HEALTH_TIMEOUT_SECONDS = 0.1
"""How long `/health` waits for deployments that were healthy when last asked. Under load, its call may be queued."""

ReplyItems = AsyncGenerator[Delta | KeepAlive, None]
"""One request's reply: its deltas, with a `KeepAlive` whenever a stream has had nothing to send for a while."""


class TokenizedPrompt(NamedTuple):
    tokens: list[int]
    max_model_len: int


class ModelHandles:
    """Calls each model's deployment by name, limits its queue, and turns Ray's faults into `ApiError`s."""

    def __init__(self, config: ClusterConfig, handles: Mapping[str, DeploymentHandle[Any]]) -> None:
        self.names = [model.name for model in config.models]
        self._pinned = [model.name for model in config.models if model.pinned]
        self._handles = dict(handles)
        self._stream_handles = {
            name: handle.options(method_name="generate", stream=True) for name, handle in handles.items()
        }
        self._queue_limits = {model.name: model.replicas * limits.QUEUE_PER_REPLICA for model in config.models}
        self._queued = Counter[str]()
        self._health_check: asyncio.Task[dict[str, str]] | None = None
        self._were_healthy = False

    def check_name(self, name: str) -> str:
        """Return `name` if it is a configured model's, or raise a 404."""
        if name not in self._stream_handles:
            known = ", ".join(map(repr, self.names))
            message = f"There is no model {name[:200]!r}. The models are {known}."
            raise ApiError(404, "model_not_found", message, field="model")
        return name

    def check_name_or_only(self, name: object) -> str:
        """Check a name as `check_name` does, but let it be left out if only one model is configured."""
        if name is None and len(self.names) == 1:
            return self.names[0]
        if not isinstance(name, str):
            raise invalid("model", f"model must be one of {', '.join(map(repr, self.names))}.")
        return self.check_name(name)

    async def generate(self, name: str, generation: Generation) -> ReplyItems:
        """Send a request to the model's deployment, and yield its reply. Closing the generator early cancels it."""
        with self._place_in_queue(name, count=generation.choices), _ray_faults_as_api_errors(name):
            items: Any = self._stream_handles[name].remote(generation)
            finished = False
            try:
                async for item in items:
                    if isinstance(item, ApiError):  # The deployment sends a refusal as a value.
                        finished = True
                        raise item
                    finished = isinstance(item, Delta) and item.last
                    yield item
                    if finished:
                        return
            finally:
                if not finished:
                    items.cancel()

    async def tokenize(self, name: str, prompt: str | Chat, add_special_tokens: bool = False) -> TokenizedPrompt:
        tokens, max_model_len = await self._call(name, "tokenize", prompt, add_special_tokens)
        return TokenizedPrompt(tokens, max_model_len)

    async def detokenize(self, name: str, tokens: list[int]) -> str:
        return str(await self._call(name, "detokenize", tokens))

    async def unavailable_reason(self, name: str, timeout: float = HEALTH_TIMEOUT_SECONDS) -> str | None:
        """Return why the model cannot generate now, or None. Asking starts a deployment that has scaled to zero."""
        try:
            cause: str | None = await asyncio.wait_for(self._handles[name].unavailable_reason.remote(), timeout)
        except (TimeoutError, RayActorError, RayServeException):
            return "its Serve deployment is not answering"
        return cause

    async def pinned_unavailable_reasons(self) -> dict[str, str]:
        """Say why each pinned model that cannot serve is unavailable. Concurrent callers share one check.

        If all were healthy at the last check and this one is slow, they are taken to be healthy still.
        """
        if self._health_check is None or self._health_check.done():
            self._health_check = background(self._check_pinned())
        timeout = BUSY_HEALTH_TIMEOUT_SECONDS if self._were_healthy else None
        done, _ = await asyncio.wait([self._health_check], timeout=timeout)
        return done.pop().result() if done else {}

    async def _check_pinned(self) -> dict[str, str]:
        causes = await asyncio.gather(*map(self.unavailable_reason, self._pinned))
        self._were_healthy = not any(causes)
        return {name: cause for name, cause in zip(self._pinned, causes, strict=True) if cause}

    async def _call(self, name: str, method: str, *arguments: object) -> Any:
        self.check_name(name)
        with self._place_in_queue(name, count=1), _ray_faults_as_api_errors(name):
            result = await getattr(self._handles[name], method).remote(*arguments)
        if isinstance(result, ApiError):
            raise result
        return result

    @contextmanager
    def _place_in_queue(self, name: str, count: int) -> Iterator[None]:
        """Hold `count` places in the model's queue, or raise a 429 if it has no room for them."""
        limit = self._queue_limits[name]
        if self._queued[name] + count > limit:
            raise ApiError(429, "queue_full", f"Model {name!r} has no room in its queue of {limit}.", retry_after=1)
        self._queued[name] += count
        try:
            yield
        finally:
            self._queued[name] -= count


@contextmanager
def _ray_faults_as_api_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (RayActorError, RayServeException) as error:
        raise unavailable(name, "its Serve deployment stopped") from error
    except RayTaskError as error:
        logger.error("The deployment of model %r failed on a request.", name, exc_info=error)
        raise ApiError(500, "internal_error", "The request failed; the server's log has the cause.") from error
