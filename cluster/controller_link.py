"""Connects a Serve deployment to the controller actor. It starts one if there is none, and restarts one that hangs."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from ray.core.generated.gcs_pb2 import ActorTableData  # type: ignore[attr-defined]
from ray.exceptions import ActorDiedError, RayError, RayTaskError

from cluster import versions
from cluster.config import DeployedConfig
from cluster.controller_actor import ControllerActor
from cluster.errors import ApiError
from cluster.identity import NAMESPACE, ON_THE_HEAD, ActorNames, code_version
from cluster.signals import background
from workers.server.actor import OFTEN_CALLED

logger = logging.getLogger("muntin")

ATTEMPTS = 3

PING_AFTER_SECONDS = 5.0
"""While a call waits, the controller is pinged this often."""

SILENT_SECONDS = 25
"""A controller that leaves a ping unanswered for this long is restarted."""

STARTING_SECONDS = 120
"""How long a ping waits for a controller that Ray is starting. That time does not count as silence."""


class ControllerLink:
    """A Serve deployment's handle on the controller."""

    _configured: Any  # resolves once the controller has this deployment's configuration

    def __init__(self, deployment: DeployedConfig) -> None:
        self._deployment = deployment
        self._identity = ActorNames(serve.get_replica_context().app_name, code_version())
        self._controller: Any = None  # None if a later deployment runs another version of the code
        self._checking: asyncio.Task[bool] | None = None
        self._connect()

    @property
    def is_superseded(self) -> bool:
        """Whether a later deployment runs another version of the code, so that every call fails."""
        return self._controller is None

    async def call(self, method: str, *arguments: object) -> Any:
        """Call a method of `Controller` or `ControllerActor`, waiting through any restart of it."""
        for _ in range(ATTEMPTS):
            try:
                if self._controller is not None:
                    await self._result(self._configured)
                    return await self._result(self._controller.call.remote(method, *arguments))
            except RayTaskError as error:
                if not isinstance(error.cause, ApiError):  # in case it was `configure` that failed
                    self._configured = self._controller.call.remote("configure", self._deployment)
                raise error.cause if isinstance(error.cause, ApiError) else error from None
            except ActorDiedError:  # it was ending just as the application came back, or someone killed it for good
                await asyncio.sleep(1)
                await asyncio.to_thread(self._connect)
        raise ApiError(503, "controller_unavailable", "The controller is not running.", retry_after=5)

    async def _result(self, reference: Any) -> Any:
        """Wait for a call's result for as long as the controller shows signs of life."""
        answer = asyncio.ensure_future(reference)
        silences = 0
        try:
            while silences < ATTEMPTS:
                if (await asyncio.wait([answer], timeout=PING_AFTER_SECONDS))[0]:
                    return answer.result()
                if self._checking is None or self._checking.done():
                    self._checking = background(self._is_silent())
                silences += await asyncio.shield(self._checking)
        finally:
            answer.cancel()
        raise ApiError(503, "controller_unavailable", "The controller does not answer.", retry_after=5)

    async def _is_silent(self) -> bool:
        """Ping the controller, and restart it if it does not answer. Ray then repeats the calls that it had."""
        controller = self._controller
        if controller is None:
            return False
        pong = asyncio.ensure_future(controller.ping.remote())
        silent_seconds = 0
        # The seconds are counted one by one, so that a process which was itself paused does not blame the controller.
        for _ in range(STARTING_SECONDS):
            if (await asyncio.wait([pong], timeout=1))[0]:
                with suppress(RayError):  # The call that is waiting meets the same error.
                    pong.result()
                return False
            is_running = controller._get_local_state() == ActorTableData.ALIVE
            silent_seconds = silent_seconds + 1 if is_running else 0
            if silent_seconds == SILENT_SECONDS:
                logger.error("The controller has not answered for %d s, so it is restarted.", SILENT_SECONDS)
                await asyncio.to_thread(ray.kill, controller, no_restart=False)
                break
        pong.cancel()
        return True

    def _connect(self) -> None:
        if not versions.claim(self._identity, self._deployment.built_at):
            logger.warning("Another version of Muntin was deployed later, so this replica leaves its controller alone.")
            self._controller = None
            return
        actor: Any = ray.remote(ControllerActor)
        controller = actor.options(
            num_cpus=0,
            max_restarts=-1,
            max_task_retries=-1,
            name=self._identity.controller,
            namespace=NAMESPACE,
            lifetime="detached",
            get_if_exists=True,
            resources=ON_THE_HEAD,
            **OFTEN_CALLED,
        ).remote(self._identity, self._deployment)
        self._configured = controller.call.remote("configure", self._deployment)
        self._controller = controller
