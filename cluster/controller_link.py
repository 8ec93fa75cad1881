"""Connects a Serve deployment to the controller actor, and starts that actor if there is none."""

import asyncio
from typing import Any

import ray
from ray import serve
from ray.exceptions import ActorDiedError, RayTaskError

from cluster.config import DeployedConfig
from cluster.controller_record import ControllerRecord
from cluster.errors import ApiError
from cluster.identity import NAMESPACE, ON_THE_HEAD, ActorNames, code_version
from workers.server.actor import OFTEN_CALLED

ATTEMPTS = 3


class ControllerActor:
    """Hosts the `Controller`. It imports the control plane in its own process, so that its callers need not."""

    def __init__(self, identity: ActorNames, deployment: DeployedConfig) -> None:
        from cluster.control.controller import Controller

        self._controller = Controller(identity, deployment)

    async def call(self, method: str, *arguments: object) -> Any:
        return await getattr(self._controller, method)(*arguments)


class ControllerLink:
    """A Serve deployment's handle on the controller."""

    _controller: Any
    _configured: Any  # resolves once the controller has this deployment's configuration

    def __init__(self, deployment: DeployedConfig) -> None:
        self._deployment = deployment
        self._identity = ActorNames(serve.get_replica_context().app_name, code_version())
        self._end_superseded_actors()
        self._connect()

    async def call(self, method: str, *arguments: object) -> Any:
        """Call a method of `cluster.control.controller.Controller`, waiting through any restart of it."""
        for _ in range(ATTEMPTS):
            try:
                await self._configured
                return await self._controller.call.remote(method, *arguments)
            except RayTaskError as error:
                if not isinstance(error.cause, ApiError):  # in case it was `configure` that failed
                    self._configured = self._controller.call.remote("configure", self._deployment)
                raise error.cause if isinstance(error.cause, ApiError) else error from None
            except ActorDiedError:  # it was ending just as the application came back, or someone killed it for good
                await asyncio.sleep(1)
                if not await asyncio.to_thread(self._other_versions):
                    await asyncio.to_thread(self._connect)
        raise ApiError(503, "controller_unavailable", "The controller is not running.", retry_after=5)

    def _connect(self) -> None:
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
        self._controller = controller
        self._configured = controller.call.remote("configure", self._deployment)

    def _other_versions(self) -> list[str]:
        named = ray.util.list_named_actors(all_namespaces=True)
        return [a["name"] for a in named if a["namespace"] == NAMESPACE and self._identity.is_superseded(a["name"])]

    def _end_superseded_actors(self) -> None:
        """End the actors that run other code. Controllers go first, or they would bring their agents back."""
        for name in sorted(self._other_versions(), key=lambda name: not name.endswith("|controller")):
            ControllerRecord(name).erase()
            try:
                ray.kill(ray.get_actor(name, NAMESPACE))
            except ValueError:  # another replica was quicker
                continue
