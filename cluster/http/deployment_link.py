"""A gateway's connections to the model deployments. Serve says where one listens, whenever it is replaced."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from cluster.catalogue import Catalogue
from cluster.identity import code_version
from cluster.serving.calls import ModelCall
from cluster.signals import background
from workers.rpc.client import PeerLost, RpcClient

ASK_SECONDS = 5.0
RETRY_SECONDS = 0.1


class DeploymentLink:
    """Carries all of a gateway's calls to one deployment."""

    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle = handle
        self._client: RpcClient | None = None
        self._attempt: asyncio.Task[None] | None = None

    async def connect(self, seconds: float) -> bool:
        """Return whether calls can be made, after waiting up to `seconds` for that."""
        if not self._is_open():
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while not self._is_open():
                        if self._attempt is None or self._attempt.done():
                            self._attempt = background(self._try_to_connect())
                        await asyncio.shield(self._attempt)
        return self._is_open()

    def stream(self, call: ModelCall) -> AsyncGenerator[Any, None]:
        """Make a call, straight after `connect` has returned True. It raises `PeerLost` if the deployment is lost."""
        assert self._client
        return self._client.stream(call)

    def _is_open(self) -> bool:
        return self._client is not None and self._client.usable

    async def _try_to_connect(self) -> None:
        try:
            asking = self._handle.endpoint.remote(code_version())
            try:
                endpoint = await asyncio.wait_for(asking, ASK_SECONDS)
            finally:
                asking.cancel()
            if endpoint:
                self._client = await RpcClient.connect(endpoint)
                return
        except (TimeoutError, PeerLost, RayError, RayServeException):  # Serve is replacing the replica, or soon will.
            pass
        await asyncio.sleep(RETRY_SECONDS)


class DeploymentLinks:
    """Keeps `by_model` pointing at each model's deployment. `handles` has those that were deployed, by their names."""

    def __init__(self, handles: Mapping[str, DeploymentHandle[Any]]) -> None:
        self.by_model: dict[str, DeploymentLink] = {}
        self._app = serve.get_replica_context().app_name
        self._links = {name: DeploymentLink(handle) for name, handle in handles.items()}
        for link in self._links.values():
            background(link.connect(ASK_SECONDS))  # The first request would otherwise wait for this.

    def follow(self, catalogue: Catalogue) -> None:
        models = catalogue.models
        for model in models:
            name = catalogue.deployment_of(model)
            if name not in self._links:  # It belongs to a later deployment of the application.
                self._links[name] = DeploymentLink(serve.get_deployment_handle(name, self._app, _check_exists=False))
            self.by_model[model] = self._links[name]
        for model in self.by_model.keys() - models.keys():
            del self.by_model[model]
