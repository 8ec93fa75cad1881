"""Changes the configuration of a running server. A change is checked whole first, and a refused one changes nothing."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path

from cluster.catalogue import Catalogue
from cluster.config import AdapterConfig, ClusterConfig, DeployedConfig, ModelConfig
from cluster.control import config_reports, forecast
from cluster.control.adapter_checks import AdapterChecker, adapters_rejected
from cluster.control.adapter_record import AdapterRecord
from cluster.control.backoff import LoadFailure
from cluster.control.fleet import Fleet
from cluster.control.followers import Followers
from cluster.control.nodes import Nodes
from cluster.control.runtime import ClusterRuntime
from cluster.control.waiters import Waiters
from cluster.errors import ApiError, rejected, unavailable
from cluster.hub import ModelSource

POLL_SECONDS = 0.1


@dataclass(frozen=True)
class _Change:
    """A changed catalogue, with what its check has found of the new models and of all adapters."""

    catalogue: Catalogue
    sources: Mapping[str, ModelSource] = field(default_factory=dict)
    adapters: forecast.AdapterRecords = field(default_factory=dict)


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
        self._adapters = AdapterChecker(fleet, runtime)
        self._file_numbers = count(1)  # in the order in which the files came
        self._file_in_force = 0

    @property
    def catalogue(self) -> Catalogue:
        return self._followers.catalogue

    def redeploy(self, deployment: DeployedConfig) -> None:
        """Adopt what Serve has deployed. It is too late to refuse it, so a wrong model shows as failed."""
        self._file_in_force = next(self._file_numbers)
        self._fleet.record(self._runtime.now(), "configured", None, "a new configuration was deployed")
        self._adopt(_Change(self.catalogue.redeployed(deployment)))

    async def add(self, model: ModelConfig, token: str, ignore_room: bool) -> None:
        if token not in self.catalogue.tokens:
            change = await self._check(lambda present: present.with_model(model), ignore_room)
            self._fleet.record(self._runtime.now(), "added", model.name, f"from {model.model}")
            self._adopt(change, token)
        await self._followers.until_adopted()

    async def remove(self, name: str, token: str, patience: float) -> None:
        """Remove a model, and wait up to `patience` seconds for its groups to finish their requests."""
        await self._waiters.until_known(self._fleet.models.get(name))
        leaving = {group.spec.id for group in self._fleet.nodes.groups_of(name)}
        if token not in self.catalogue.tokens:
            catalogue = self.catalogue.without_model(name)
            self._fleet.record(self._runtime.now(), "removed", name, "by an operator")
            self._adopt(_Change(catalogue), token)
        await self._followers.until_adopted()
        deadline = self._runtime.now() + patience
        while leaving and self._runtime.now() < deadline:
            await asyncio.sleep(POLL_SECONDS)
            leaving &= {group.spec.id for group in self._fleet.nodes.groups_of(name)}

    async def add_adapter(self, adapter: AdapterConfig, base: str | None, may_replace: bool, token: str) -> None:
        """Add or replace an adapter, and wait until the ready groups serve it. If they cannot, the change is undone."""
        name = adapter.name
        before = self.catalogue
        if token in self.catalogue.tokens:  # What the name stood for until then is no longer known.
            may_undo, former = not may_replace, None
        else:
            base_name = base or await self._find_base(adapter)
            edit = partial(Catalogue.with_adapter, base=base_name, adapter=adapter, may_replace=may_replace)
            change = await self._check(edit, again=[name])
            before = self.catalogue
            may_undo, former = True, self._fleet.models[base_name].adapters.get(name)
            self._adopt(change, token)
        listed = self.catalogue.adapters.get(name)
        failure = await self._await_trial(listed.base, name, may_undo) if listed else None
        if failure and may_undo and self.catalogue.adapters.get(name) == listed:
            self._adopt(self._undoing(name, former, was_added=name in before.added_adapters))
        await self._followers.until_adopted()
        if failure:
            raise adapters_rejected({name: failure.cause}) if failure.permanent else unavailable(name, failure.cause)

    async def remove_adapter(self, name: str, token: str) -> None:
        """Remove an adapter. Its running requests finish, and its memory is free once they have."""
        if token not in self.catalogue.tokens:
            self._adopt(_Change(self.catalogue.without_adapter(name)), token)
        await self._followers.until_adopted()

    async def apply(self, config: ClusterConfig, ignore_room: bool) -> config_reports.Json:
        """Put `config` in place of the last file, and return what that has changed."""
        number = next(self._file_numbers)
        change = await self._check(lambda present: present.applied(config), ignore_room, config.keys_path)
        if number < self._file_in_force:
            raise ApiError(409, "superseded", "A later file took effect while this one was being checked.")
        self._file_in_force = number
        report = config_reports.changes(self.catalogue, change.catalogue)
        if change.catalogue != self.catalogue:
            self._fleet.record(self._runtime.now(), "configured", None, f"applied: {report['summary']}")
            self._adopt(change)
        await self._followers.until_adopted()
        return report

    async def _await_trial(self, base: str, name: str, may_undo: bool) -> LoadFailure | None:
        """Wait until a new adapter has been tried, and return its failure if no ready group could load it."""
        record = self._fleet.models[base].adapters[name]
        record.is_on_trial = may_undo
        try:
            return await self._waiters.until_adapter_tried(base, name)
        finally:
            record.is_on_trial = False

    def _undoing(self, name: str, former: AdapterRecord | None, was_added: bool) -> _Change:
        """Return the change that gives an adapter's name back to its former record, or to none."""
        if former is None:
            return _Change(self.catalogue.without_adapter(name))
        base = self.catalogue.adapters[name].base
        catalogue = self.catalogue.with_adapter(base, former.config, may_replace=True)
        if not was_added:
            catalogue = replace(catalogue, added_adapters=catalogue.added_adapters - {name})
        return _Change(catalogue, adapters={base: self._fleet.models[base].adapters | {name: former}})

    async def _find_base(self, adapter: AdapterConfig) -> str:
        if listed := self.catalogue.adapters.get(adapter.name):
            return listed.base
        for model in list(self._fleet.models.values()):
            await self._waiters.until_described_or_failed(model)
        return await self._adapters.find_base(adapter)

    async def _check(
        self,
        change: Callable[[Catalogue], Catalogue],
        ignore_room: bool = False,
        keys_file: Path | None = None,
        again: Collection[str] = (),
    ) -> _Change:
        """Check a change, or raise the refusal. The adapters named in `again` are read even if their entries stay.

        Reading files takes seconds, in which other changes may come. So `change` is made anew after that.
        """
        config = change(self.catalogue).config
        new_models = [model for model in config.models if self._needs_check(model)]
        sources: dict[str, ModelSource] = {}
        if new_models or keys_file:
            sources = await self._runtime.check_files(new_models, keys_file, config.load_timeout)
        checked = await self._adapters.check_files(config, sources, again)
        await self._waiters.until_known()
        catalogue = change(self.catalogue)
        fingerprints = {model.fingerprint for model in catalogue.config.models if model.name in sources}
        sources = {model.name: sources[model.name] for model in new_models if model.fingerprint in fingerprints}
        adapters = self._adapters.records_under(catalogue.config, checked)
        if not ignore_room:
            self._adapters.check_room(catalogue.config, adapters)
        if causes := forecast.obstacles(self._fleet, catalogue.config, sources, adapters, ignore_room):
            raise rejected(causes)
        return _Change(catalogue, sources, adapters)

    def _needs_check(self, keys: ModelConfig) -> bool:
        """Say whether an entry has changed, other than in ways that leave its files known to be good."""
        model = self._fleet.models.get(keys.name)
        if model is None or model.config.speculative_config != keys.speculative_config:  # An embedder may have none.
            return True
        return not (model.config == keys or (model.fingerprint == keys.fingerprint and model.source))

    def _adopt(self, change: _Change, token: str | None = None) -> None:
        fleet = self._fleet
        catalogue = change.catalogue
        before = {
            name: (model.name, record) for model in fleet.models.values() for name, record in model.adapters.items()
        }
        self._followers.publish(catalogue.stamped(self._runtime.now(), token))
        fleet.configure(catalogue.config)
        fleet.added = catalogue.added
        fleet.added_adapters = catalogue.added_adapters
        for name, source in change.sources.items():
            model = fleet.models[name]
            model.source = model.source or source
        for name, records in change.adapters.items():
            if records:
                fleet.models[name].adapters = records
                fleet.touch(fleet.models[name])
        self._record_adapter_changes(before)
        self._nodes.configure()
        self._commit()

    def _record_adapter_changes(self, before: Mapping[str, tuple[str, AdapterRecord]]) -> None:
        """`before` has the base and the record of each adapter that there was."""
        now = self._runtime.now()
        listed = self.catalogue.adapters
        for name, (base, _) in before.items():
            if name not in listed or listed[name].base != base:
                self._fleet.record(now, "adapter_removed", base, f"{name!r} takes no more requests")
        for name, (base, entry) in listed.items():
            former_base, former = before.get(name, (None, None))
            key = self._fleet.models[base].adapters[name].key
            if former is None or former_base != base:
                self._fleet.record(now, "adapter_added", base, f"{name!r} from {entry.model}")
            elif former.config != entry or key not in (None, former.key):
                self._fleet.record(now, "adapter_replaced", base, f"{name!r} from {entry.model}")
