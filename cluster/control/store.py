"""Stores what the controller has decided, so that it survives a restart. What is running, the agents report again."""

import pickle
from dataclasses import dataclass, replace

from cluster.config import DeployedConfig
from cluster.control.fleet import Event, Fleet, ModelRecord
from cluster.controller_record import ControllerRecord


@dataclass(frozen=True)
class _Record:
    deployment: DeployedConfig
    models: list[ModelRecord]
    events: list[Event]


class Store:
    """Saves and loads the fleet. The key holds the code's version, so only the code that wrote a record reads it."""

    def __init__(self, controller: str) -> None:
        self._record = ControllerRecord(controller)
        self._written = b""

    def load(self) -> tuple[DeployedConfig, Fleet] | None:
        data = self._record.read()
        if not data:
            return None
        record: _Record = pickle.loads(data)
        fleet = Fleet(record.deployment.config)
        fleet.models = {model.name: model for model in record.models}
        fleet.events.extend(record.events)
        return record.deployment, fleet

    def save(self, deployment: DeployedConfig, fleet: Fleet) -> None:
        models = [replace(model, waiting=[], fetched=set(), preparing=False) for model in fleet.models.values()]
        data = pickle.dumps(_Record(deployment, models, list(fleet.events)))
        if data != self._written:
            self._record.write(data)
            self._written = data

    def erase(self) -> None:
        self._record.erase()
