"""Stores what the controller has decided, so that it survives a restart and an upgrade. `stored.py` has the format.

What is running, the agents report again.
"""

import logging
import pickle
from collections.abc import Callable
from typing import TypeVar

from cluster.adapter_state import CheckedAdapter
from cluster.catalogue import Catalogue
from cluster.config import AdapterConfig, DeployedConfig
from cluster.control.adapter_record import AdapterRecord
from cluster.control.fleet import Fleet
from cluster.control.model_record import ModelRecord
from cluster.control.runtime import ClusterRuntime
from cluster.control.stored import StoredCatalogue, StoredEntry, StoredEpoch, StoredEvents, StoredModel
from cluster.errors import cause_of
from cluster.hub import ModelSource
from cluster.identity import ActorNames

logger = logging.getLogger("muntin")

EntryT = TypeVar("EntryT", bound=StoredEntry)
T = TypeVar("T")

_CATALOGUE = "catalogue"
_EPOCH = "epoch"
_EVENTS = "events"


class Store:
    """Saves and loads the fleet. Each model has an entry of its own, which is written only when it has changed.

    Beside the record lies each model's description and its checked adapters, as pickles that only this version of the
    code reads. With them a restarted controller needs no hub, and keeps to the versions that the running groups have.
    """

    def __init__(self, runtime: ClusterRuntime, identity: ActorNames) -> None:
        self._runtime = runtime
        self._identity = identity
        self._catalogue: Catalogue | None = None  # as stored
        self._sources: dict[str, ModelSource | None] = {}  # as stored, for each model that has an entry
        self._adapters: dict[str, dict[AdapterConfig, CheckedAdapter]] = {}  # as stored, by model
        self._events_recorded = -1
        self._unreadable: list[str] = []

    def next_epoch(self) -> int:
        """Return a number that is larger than that of any earlier controller."""
        last = self._read(_EPOCH, StoredEpoch, lambda entry: entry.epoch) or 0
        epoch = max(last + 1, int(self._runtime.now()))
        self._write(_EPOCH, StoredEpoch(epoch=epoch))
        return epoch

    def load(self, deployment: DeployedConfig) -> tuple[Catalogue, Fleet]:
        """Return what was stored, or else what `deployment` starts with. A newer deployment replaces the stored one."""
        now = self._runtime.now()
        if found := self._read(_CATALOGUE, StoredCatalogue, lambda entry: (entry.restore(), entry.code)):
            catalogue, code = found
            models = [model for name in catalogue.models if (model := self._load_model(name))]
            if deployment.built_at > catalogue.built_at:
                catalogue = catalogue.redeployed(deployment).stamped(now)
            fleet = Fleet(catalogue.config, models)
            fleet.events.extend(self._read(_EVENTS, StoredEvents, lambda entry: entry.events) or ())
            if code == self._identity.version:
                fleet.record(now, "restarted", None, "the controller has restarted")
            else:
                fleet.record(now, "upgraded", None, "another version of Muntin has taken over")
        else:
            catalogue = Catalogue.of(deployment)
            fleet = Fleet(catalogue.config)
        for message in self._unreadable:
            fleet.record(now, "warning", None, message)
        return catalogue, fleet

    def save(self, catalogue: Catalogue, fleet: Fleet) -> None:
        """Write what has changed since the last call."""
        if catalogue is not self._catalogue:
            self._write(_CATALOGUE, StoredCatalogue.of(catalogue, self._identity.version))
            for name in self._sources.keys() - fleet.models.keys():
                self._erase_model(name)
            self._catalogue = catalogue
        for name in fleet.unsaved & fleet.models.keys():
            self._save_model(fleet.models[name])
        fleet.unsaved.clear()
        if fleet.events_recorded != self._events_recorded:
            self._write(_EVENTS, StoredEvents(events=list(fleet.events)))
            self._events_recorded = fleet.events_recorded

    def erase(self) -> None:
        for key in (_CATALOGUE, _EPOCH, _EVENTS):
            self._write(key, None)
        for name in list(self._sources):
            self._erase_model(name)

    def _load_model(self, name: str) -> ModelRecord | None:
        self._sources[name] = None
        model = self._read(_model_key(name), StoredModel, lambda entry: entry.restore(self._identity.version))
        if model and (data := self._runtime.read(self._source_key(name))):
            fingerprint, source = pickle.loads(data)
            self._sources[name] = source
            model.source = source if fingerprint == model.fingerprint else None
        if model and model.source and (data := self._runtime.read(self._adapters_key(name))):
            self._adapters[name] = pickle.loads(data)
            stored = self._adapters[name].items()
            model.adapters = {entry.name: AdapterRecord(entry, checked=checked) for entry, checked in stored}
        return model

    def _save_model(self, model: ModelRecord) -> None:
        checked = {record.config: record.checked for record in model.adapters.values() if record.checked}
        if checked != self._adapters.get(model.name, {}):
            self._runtime.write(self._adapters_key(model.name), pickle.dumps(checked) if checked else None)
            self._adapters[model.name] = checked
        if model.source is not self._sources.get(model.name):
            data = pickle.dumps((model.fingerprint, model.source)) if model.source else None
            self._runtime.write(self._source_key(model.name), data)
        self._sources[model.name] = model.source
        self._write(_model_key(model.name), StoredModel.of(model, self._identity.version))

    def _erase_model(self, name: str) -> None:
        self._write(_model_key(name), None)
        self._runtime.write(self._source_key(name), None)
        self._runtime.write(self._adapters_key(name), None)
        self._adapters.pop(name, None)
        del self._sources[name]

    def _adapters_key(self, name: str) -> str:
        return f"{self._identity.controller}|adapters|{name}|"

    def _source_key(self, name: str) -> str:
        return f"{self._identity.controller}|source|{name}|"

    def _read(self, key: str, entry_class: type[EntryT], restore: Callable[[EntryT], T]) -> T | None:
        """Read one entry. One that a later version wrote may be unreadable, and then the log keeps its text."""
        data = self._runtime.read(f"{self._identity.record}|{key}")
        if data is None:
            return None
        try:
            return restore(entry_class.model_validate_json(data))
        except ValueError as error:
            self._unreadable.append(f"this version cannot read the stored entry {key!r}: {cause_of(error)}")
            logger.warning("The stored entry %r is replaced. It was: %s", key, data.decode())
            return None

    def _write(self, key: str, entry: StoredEntry | None) -> None:
        self._runtime.write(f"{self._identity.record}|{key}", entry.model_dump_json().encode() if entry else None)


def _model_key(name: str) -> str:
    return f"model|{name}|"
