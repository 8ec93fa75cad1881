"""Changes the configuration of a running server. A change is checked whole first, and a refused one changes nothing."""

import asyncio
from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path

from cluster.catalogue import Catalogue
from cluster.config import ClusterConfig, DeployedConfig, ModelConfig
from cluster.control import config_reports, forecast
from cluster.control.fleet import Fleet
from cluster.control.followers import Followers
from cluster.control.nodes import Nodes
from cluster.control.runtime import ClusterRuntime
from cluster.control.waiters import Waiters
from cluster.errors import ApiError, rejected
from cluster.hub import ModelSource

POLL_SECONDS = 0.1


class CatalogueEditor:
    """Makes each change to the catalogue and the fleet together. `commit` stores them, and asks for a new plan."""

    def __init__(
        self,
        followers: Followers,
        fleet: Fleet,
        nodes: Nodes,
        waiters: Waiters,
        runtime: ClusterRuntime,
        commit: Callable[[], None],
    ) -> None:
        self._followers = followers
        self._fleet = fleet
        self._nodes = nodes
        self._waiters = waiters
        self._runtime = runtime
        self._commit = commit
        self._file_numbers = count(1)  # in the order in which the files came
        self._file_in_force = 0

    @property
    def catalogue(self) -> Catalogue:
        return self._followers.catalogue

    def redeploy(self, deployment: DeployedConfig) -> None:
        """Adopt what Serve has deployed. It is too late to refuse it, so a wrong model shows as failed."""
        self._file_in_force = next(self._file_numbers)
        self._fleet.record(self._runtime.now(), "configured", None, "a new configuration was deployed")
        self._adopt(self.catalogue.redeployed(deployment))

    async def add(self, model: ModelConfig, token: str, ignore_room: bool) -> None:
        if token not in self.catalogue.tokens:
            catalogue, sources = await self._check(lambda present: present.with_model(model), ignore_room)
            self._fleet.record(self._runtime.now(), "added", model.name, f"from {model.model}")
            self._adopt(catalogue, sources, token)
        await self._followers.until_adopted()

    async def remove(self, name: str, token: str, patience: float) -> None:
        """Remove a model, and wait up to `patience` seconds for its groups to finish their requests."""
        await self._waiters.until_known(self._fleet.models.get(name))
        leaving = {group.spec.id for group in self._fleet.nodes.groups_of(name)}
        if token not in self.catalogue.tokens:
            catalogue = self.catalogue.without_model(name)
            self._fleet.record(self._runtime.now(), "removed", name, "by an operator")
            self._adopt(catalogue, token=token)
        await self._followers.until_adopted()
        deadline = self._runtime.now() + patience
        while leaving and self._runtime.now() < deadline:
            await asyncio.sleep(POLL_SECONDS)
            leaving &= {group.spec.id for group in self._fleet.nodes.groups_of(name)}

    async def apply(self, config: ClusterConfig, ignore_room: bool) -> config_reports.Json:
        """Put `config` in place of the last file, and return what that has changed."""
        number = next(self._file_numbers)
        catalogue, sources = await self._check(lambda present: present.applied(config), ignore_room, config.keys_path)
        if number < self._file_in_force:
            raise ApiError(409, "superseded", "A later file took effect while this one was being checked.")
        self._file_in_force = number
        report = config_reports.changes(self.catalogue, catalogue)
        if catalogue != self.catalogue:
            self._fleet.record(self._runtime.now(), "configured", None, f"applied: {report['summary']}")
            self._adopt(catalogue, sources)
        await self._followers.until_adopted()
        return report

    async def _check(
        self, change: Callable[[Catalogue], Catalogue], ignore_room: bool, keys_file: Path | None = None
    ) -> tuple[Catalogue, dict[str, ModelSource]]:
        """Return the changed catalogue with the sources of its new models, or raise the refusal.

        Reading files takes seconds, in which other changes may come. So `change` is made anew after that.
        """
        config = change(self.catalogue).config
        new_models = [model for model in config.models if self._needs_check(model)]
        sources: dict[str, ModelSource] = {}
        if new_models or keys_file:
            sources = await self._runtime.check_files(new_models, keys_file, config.load_timeout)
        await self._waiters.until_known()
        catalogue = change(self.catalogue)
        sources = {model.name: sources[model.name] for model in new_models if catalogue.models.get(model.name) == model}
        if causes := forecast.obstacles(self._fleet, catalogue.config, sources, ignore_room):
            raise rejected(causes)
        return catalogue, sources

    def _needs_check(self, keys: ModelConfig) -> bool:
        """Say whether an entry has changed, other than in ways that leave its files known to be good."""
        model = self._fleet.models.get(keys.name)
        return model is None or not (model.config == keys or (model.fingerprint == keys.fingerprint and model.source))

    def _adopt(
        self, catalogue: Catalogue, sources: Mapping[str, ModelSource] | None = None, token: str | None = None
    ) -> None:
        self._followers.publish(catalogue.stamped(self._runtime.now(), token))
        self._fleet.configure(catalogue.config)
        self._fleet.added = catalogue.added
        for name, source in (sources or {}).items():
            model = self._fleet.models[name]
            model.source = model.source or source
        self._nodes.configure()
        self._commit()
