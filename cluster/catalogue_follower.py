"""Keeps a gateway or a model deployment up to date with the controller's catalogue."""

import asyncio
import logging
import secrets
from collections.abc import Callable

from ray.exceptions import RayError

from cluster.catalogue import Catalogue
from cluster.config import DeployedConfig
from cluster.controller_link import ControllerLink
from cluster.errors import ApiError
from cluster.signals import background

logger = logging.getLogger("muntin")


class CatalogueFollower:
    """Long-polls the controller. Each poll also tells it that the last change has been adopted here."""

    def __init__(self, controller: ControllerLink) -> None:
        self._controller = controller
        self._id = secrets.token_hex(8)
        self._seen: float | None = None

    async def first(self, deployment: DeployedConfig) -> Catalogue:
        """Return the catalogue to start with. The deployed configuration will not do: it may lack a `keys_file`."""
        if self._controller.is_superseded:  # Serve is about to end this replica.
            return Catalogue.of(deployment)
        return await self._next()

    def follow(self, adopt: Callable[[Catalogue], None]) -> None:
        """Call `adopt` after each later change."""
        background(self._keep_following(adopt))

    async def _keep_following(self, adopt: Callable[[Catalogue], None]) -> None:
        while True:
            try:
                adopt(await self._next())
            except (ApiError, RayError):  # The known models go on serving.
                await asyncio.sleep(1)
            except Exception:
                logger.exception("Following the configuration failed, and will be tried again.")
                self._seen = None
                await asyncio.sleep(1)

    async def _next(self) -> Catalogue:
        catalogue: Catalogue | None = None
        while catalogue is None:
            catalogue = await self._controller.call("watch_catalogue", self._id, self._seen)
        self._seen = catalogue.changed_at
        return catalogue
