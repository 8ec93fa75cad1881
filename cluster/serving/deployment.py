"""The Ray Serve deployment of one model, where a request arrives from the gateway."""

import asyncio
import gc
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

from cluster.config import DeployedConfig, ModelConfig
from cluster.controller_link import ControllerLink
from cluster.errors import ApiError, cause_of, is_permanent, unavailable
from cluster.hub import ModelSource
from cluster.hub_client import unless_stalled
from cluster.serving.messages import Chat, Delta, Generation, KeepAlive
from cluster.serving.model import ServedModel
from cluster.serving.replicas import Replicas
from cluster.serving.reply import Reply
from cluster.signals import background
from workers import logs


class _LoadedTextFiles(NamedTuple):
    source: ModelSource
    model: ServedModel


class ModelDeployment:
    """Tokenises and checks a request, sends it to a group, and turns the group's tokens into text.

    Its methods return or yield an `ApiError` instead of raising it, since Serve would log an exception as a fault of
    this deployment.
    """

    async def __init__(self, config: ModelConfig, deployment: DeployedConfig) -> None:  # type: ignore[misc]
        logs.configure()
        self._config = config
        self._controller = ControllerLink(deployment)
        self._replicas = Replicas(config, self._controller)
        self._load_timeout = deployment.config.load_timeout
        self._loaded: _LoadedTextFiles | None = None
        self._may_be_outdated = False
        self._reading = background(self._read_files())
        while config.pinned and deployment.config.wait_for_pinned and await self.unavailable_reason():
            await asyncio.sleep(0.5)

    async def unavailable_reason(self) -> str | None:
        """Return the reason why the model cannot generate now, or None if it can."""
        if cause := self._replicas.unavailable_reason():
            return cause
        try:
            await self._model()
        except ApiError as error:
            return error.message
        return None

    async def generate(self, generation: Generation) -> AsyncGenerator[Delta | KeepAlive | ApiError, None]:
        """Yield the deltas of the reply. If the request is refused or fails, the last item is the error."""
        try:
            model = await self._model()
            tasks = await model.tasks(generation)
            reply = Reply(model, generation, tasks)
            async with aclosing(reply.run(self._replicas)) as items:
                async for item in items:
                    yield item
        except ApiError as error:
            if error.code == "model_unavailable":
                self._may_be_outdated = True  # A failed model's files may be replaced.
            yield error

    async def tokenize(self, prompt: str | Chat, add_special_tokens: bool) -> tuple[list[int], int] | ApiError:
        """Return the prompt's tokens and the model's context length. No group needs to be loaded."""
        try:
            model = await self._model()
            tokens = await asyncio.to_thread(model.tokenize, prompt, add_special_tokens)
            return tokens, model.max_length
        except ApiError as error:
            return error

    async def detokenize(self, tokens: list[int]) -> str | ApiError:
        try:
            model = await self._model()
            return await asyncio.to_thread(model.detokenize, tokens)
        except ApiError as error:
            return error

    async def _model(self) -> ServedModel:
        """Return the model's text side. Read its files again if the last read failed or they may have changed."""
        if self._reading.done() and (self._may_be_outdated or isinstance(self._reading.result(), ApiError)):
            self._may_be_outdated = False
            self._reading = background(self._read_files())
        model = await asyncio.shield(self._reading)
        if isinstance(model, ApiError):
            raise model
        return model

    async def _read_files(self) -> ServedModel | ApiError:
        """Ask the controller where the model's files are, and load them unless they are loaded already."""
        name = self._config.name
        try:
            source: ModelSource = await self._controller.call("source", name, self._config.fingerprint)
            if self._loaded is None or self._loaded.source != source:
                self._loaded = _LoadedTextFiles(source, await self._load_model(source))
                gc.freeze()
            return self._loaded.model
        except ApiError as error:
            return error
        except Exception as error:
            return unavailable(name, cause_of(error), retry_after=None if is_permanent(error) else 5)

    async def _load_model(self, source: ModelSource) -> ServedModel:
        """Fetch and load the tokenizer and settings. Tell the controller if they can never be used."""
        try:
            folder = await asyncio.to_thread(
                unless_stalled, source.location, self._load_timeout, source.fetch_text_files
            )
            vocabulary = source.description.vocabulary
            max_length = source.description.limited_to(self._config.max_model_len).max_length
            return await asyncio.to_thread(ServedModel, folder, vocabulary=vocabulary, max_length=max_length)
        except ValueError as error:
            if is_permanent(error):
                config = self._config
                await self._controller.call("reject_source", config.name, config.fingerprint, source, cause_of(error))
            raise
