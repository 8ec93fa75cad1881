"""Decides which version of the code runs an application, when replicas of several are alive: the last deployed."""

from contextlib import suppress

import ray

from cluster.controller_record import ControllerRecord
from cluster.identity import NAMESPACE, ActorNames


def claim(identity: ActorNames, built_at: float) -> bool:
    """End the actors of the application's other versions. Return False, and end none, if one was deployed later."""
    own_record = _built_at_record(identity)
    if built_at > _read(own_record):
        own_record.write(repr(built_at).encode())
    # A version writes its record before it starts an actor, and the actors are listed before the records are read. So
    # no actor is ended whose version's record was missed.
    named = ray.util.list_named_actors(all_namespaces=True)
    actors = [a["name"] for a in named if a["namespace"] == NAMESPACE and identity.is_superseded(a["name"])]
    records = [ControllerRecord(key) for key in ControllerRecord.keys(_built_at_prefix(identity))]
    others = [record for record in records if record != own_record]
    if any(_read(record) > built_at for record in others):
        return False

    # Controllers go first, or they would bring their agents back.
    for name in sorted(actors, key=lambda name: not name.endswith("|controller")):
        with suppress(ValueError):  # Another replica was quicker.
            ray.kill(ray.get_actor(name, NAMESPACE))
        for key in ControllerRecord.keys(name):
            ControllerRecord(key).erase()
    for record in others:
        record.erase()
    return True


def _built_at_prefix(identity: ActorNames) -> str:
    return f"{identity.app}|built_at|"


def _built_at_record(identity: ActorNames) -> ControllerRecord:
    return ControllerRecord(f"{_built_at_prefix(identity)}{identity.version}")


def _read(record: ControllerRecord) -> float:
    return float(record.read() or 0)
