"""Stores what the controller has decided, so that it survives a restart. What is running, the agents report again."""

import pickle
from typing import Any

from cluster.config import DeployedConfig
from cluster.control.fleet import Fleet
from cluster.control.model_record import ModelRecord
from cluster.control.runtime import ClusterRuntime

_DEPLOYMENT = ""  # Without this record the others count for nothing, so it is written last.
_EPOCH = "|epoch"
_EVENTS = "|events"


class Store:
    """Saves and loads the fleet. Each model has a record of its own, which is written only when it has changed."""

    def __init__(self, runtime: ClusterRuntime) -> None:
        self._runtime = runtime
        self._deployment: DeployedConfig | None = None  # as stored
        self._events_recorded = -1

    def next_epoch(self) -> int:
        """Return a number that is larger than that of any earlier controller."""
        epoch = max((self._read(_EPOCH) or 0) + 1, int(self._runtime.now()))
        self._write(_EPOCH, epoch)
        return epoch

    def load(self) -> tuple[DeployedConfig, Fleet] | None:
        deployment: DeployedConfig | None = self._read(_DEPLOYMENT)
        if deployment is None:
            return None
        self._deployment = deployment
        stored = (self._read(_key(model.name)) for model in deployment.config.models)
        fleet = Fleet(deployment.config, [ModelRecord(**fields) for fields in stored if fields])
        fleet.events.extend(self._read(_EVENTS) or ())
        return deployment, fleet

    def save(self, deployment: DeployedConfig, fleet: Fleet) -> None:
        """Write what has changed since the last call."""
        for name in fleet.unsaved & fleet.models.keys():
            self._write(_key(name), fleet.models[name].stored_fields)
        fleet.unsaved.clear()
        if fleet.events_recorded != self._events_recorded:
            self._write(_EVENTS, list(fleet.events))
            self._events_recorded = fleet.events_recorded
        if deployment is not self._deployment:
            self._write(_DEPLOYMENT, deployment)
            for name in self._stored_models() - fleet.models.keys():
                self._runtime.write(_key(name), None)
            self._deployment = deployment

    def erase(self) -> None:
        for key in (_DEPLOYMENT, _EPOCH, _EVENTS, *map(_key, self._stored_models())):
            self._runtime.write(key, None)

    def _stored_models(self) -> set[str]:
        return {model.name for model in self._deployment.config.models} if self._deployment else set()

    def _read(self, key: str) -> Any:
        data = self._runtime.read(key)
        return pickle.loads(data) if data else None

    def _write(self, key: str, value: object) -> None:
        self._runtime.write(key, pickle.dumps(value))


def _key(model: str) -> str:
    return f"|model|{model}|"
