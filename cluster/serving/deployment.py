"""A model's Serve deployment: tokenise, check, send to a group, and turn its tokens into text."""

import asyncio
import gc
from collections.abc import AsyncGenerator
from contextlib import aclosing

from cluster.config import DeployedConfig, ModelConfig
from cluster.controller_link import ControllerLink
from cluster.errors import ApiError, cause_of, is_permanent, unavailable
from cluster.hub import Source
from cluster.hub_client import unless_stalled
from cluster.serving.messages import Chat, Delta, Generation, Waiting
from cluster.serving.model import ServedModel
from cluster.serving.replicas import Replicas
from cluster.serving.reply import Reply
from cluster.signals import background
from workers import logs


class ModelDeployment:
    async def __init__(self, config: ModelConfig, deployment: DeployedConfig) -> None:  # type: ignore[misc]
        logs.configure()
        self._config, self._controller = config, ControllerLink(deployment)
        self._replicas = Replicas(config, self._controller)
        self._load_timeout = deployment.config.load_timeout
        self._read: tuple[Source, ServedModel] | None = None
        self._may_be_outdated = False
        self._reading = background(self._read_files())
        while config.pinned and deployment.config.wait_for_pinned and await self.obstacle():
            await asyncio.sleep(0.5)

    async def obstacle(self) -> str | None:
        """Why the model cannot generate now."""
        if cause := self._replicas.obstacle():
            return cause
        try:
            await self._model()
        except ApiError as error:
            return error.message
        return None

    async def generate(self, generation: Generation) -> AsyncGenerator[Delta | Waiting | ApiError, None]:
        """A refusal is a result, here and below: Serve would log an exception as a fault of this deployment."""
        try:
            model = await self._model()
            reply = Reply(model, generation, await model.tasks(generation))
            async with aclosing(reply.run(self._replicas)) as items:
                async for item in items:
                    yield item
        except ApiError as error:
            self._may_be_outdated |= error.code == "model_unavailable"  # a failed model's files may be replaced
            yield error

    async def tokenize(self, prompt: str | Chat, add_special_tokens: bool) -> tuple[list[int], int] | ApiError:
        """The tokens, and the most that the model takes. It need not be loaded."""
        try:
            model = await self._model()
            return await asyncio.to_thread(model.tokenize, prompt, add_special_tokens), model.max_length
        except ApiError as error:
            return error

    async def detokenize(self, tokens: list[int]) -> str | ApiError:
        try:
            return await asyncio.to_thread((await self._model()).detokenize, tokens)
        except ApiError as error:
            return error

    async def _model(self) -> ServedModel:
        if self._reading.done() and (self._may_be_outdated or isinstance(self._reading.result(), ApiError)):
            self._may_be_outdated = False
            self._reading = background(self._read_files())
        model = await asyncio.shield(self._reading)
        if isinstance(model, ApiError):
            raise model
        return model

    async def _read_files(self) -> ServedModel | ApiError:
        name = self._config.name
        try:
            source: Source = await self._controller.call("source", name, self._config.fingerprint)
            if self._read is None or self._read[0] != source:
                self._read = source, await self._model_of(source)
                gc.freeze()
            return self._read[1]
        except ApiError as error:
            return error
        except Exception as error:
            return unavailable(name, cause_of(error), retry_after=None if is_permanent(error) else 5)

    async def _model_of(self, source: Source) -> ServedModel:
        try:
            folder = await asyncio.to_thread(
                unless_stalled, source.location, self._load_timeout, source.fetch_text_files
            )
            sizes = source.description.vocabulary, source.description.limited_to(self._config.max_model_len).max_length
            return await asyncio.to_thread(ServedModel, folder, *sizes)
        except ValueError as error:
            if is_permanent(error):
                model = self._config.name, self._config.fingerprint
                await self._controller.call("reject_source", *model, source, cause_of(error))
            raise
