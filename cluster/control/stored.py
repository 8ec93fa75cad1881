"""The format of the controller's record: JSON entries that every later version of Muntin must be able to read.

A field may be added, with a default. Any other change needs a new `FORMAT`, and a migration from this one.
`tests/control/record-1*.json` are samples, and `docs/changes.md` describes it.
"""

from dataclasses import dataclass, field, fields
from typing import Any, Final, Literal, Self

from pydantic import BaseModel, TypeAdapter

from cluster.catalogue import Catalogue
from cluster.config import parse, parse_model
from cluster.control.backoff import CrashStreak, LoadFailure
from cluster.control.elastic.scaling import Scaling
from cluster.control.fleet import Event
from cluster.control.model_record import ModelRecord
from cluster.control.rebuild.transaction import ModelSize, PortableSize, RebuildTransaction
from cluster.memory_plan import MemoryPlan

FORMAT: Final = "muntin-record-1"


class StoredEntry(BaseModel):
    format: Literal["muntin-record-1"] = FORMAT


class StoredEpoch(StoredEntry):
    epoch: int


class StoredEvents(StoredEntry):
    events: list[Event]


class StoredCatalogue(StoredEntry):
    code: str  # the version that wrote it
    config: dict[str, Any]  # as a file would have it
    added: list[str]
    own_deployments: list[str]
    built_at: float
    changed_at: float
    tokens: list[str]
    added_adapters: list[str] = []

    @classmethod
    def of(cls, catalogue: Catalogue, code: str) -> Self:
        return cls(
            code=code,
            config=catalogue.config.as_written(),
            added=sorted(catalogue.added),
            own_deployments=sorted(catalogue.own_deployments),
            built_at=catalogue.built_at,
            changed_at=catalogue.changed_at,
            tokens=list(catalogue.tokens),
            added_adapters=sorted(catalogue.added_adapters),
        )

    def restore(self) -> Catalogue:
        return Catalogue(
            config=parse(self.config),
            added=frozenset(self.added),
            own_deployments=frozenset(self.own_deployments),
            built_at=self.built_at,
            changed_at=self.changed_at,
            tokens=tuple(self.tokens),
            added_adapters=frozenset(self.added_adapters),
        )


@dataclass(frozen=True)
class _RunningState:
    """The fields of a `ModelRecord` about its groups. An upgrade ends those, so this is no part of the format."""

    failure: LoadFailure | None
    crashes: CrashStreak
    hosts: frozenset[str]
    rebuilt: ModelSize | None
    rebuild: RebuildTransaction | None
    resize: RebuildTransaction | None = None
    elastic_plan: MemoryPlan | None = None
    first_plan: MemoryPlan | None = None
    scaling: Scaling = field(default_factory=Scaling)


_RUNNING_STATE = TypeAdapter(_RunningState)


class StoredModel(StoredEntry):
    keys: dict[str, Any]  # as a file would have them
    wanted: bool
    unloaded: bool
    why_unloaded: str | None
    last_used: float | None
    revision: int
    size: PortableSize | None
    code: str
    running: Any  # only the version in `code` reads this

    @classmethod
    def of(cls, model: ModelRecord, code: str) -> Self:
        running = _RunningState(**{each.name: getattr(model, each.name) for each in fields(_RunningState)})
        return cls(
            keys=model.config.as_written(),
            wanted=model.wanted,
            unloaded=model.unloaded,
            why_unloaded=model.why_unloaded,
            last_used=model.last_used,
            revision=model.revision,
            size=model.portable_size,
            code=code,
            running=_RUNNING_STATE.dump_python(running, mode="json"),
        )

    def restore(self, code: str) -> ModelRecord:
        running = vars(_RUNNING_STATE.validate_python(self.running)) if code == self.code else {}
        return ModelRecord(
            config=parse_model(self.keys),
            wanted=self.wanted,
            unloaded=self.unloaded,
            why_unloaded=self.why_unloaded,
            last_used=self.last_used,
            revision=self.revision,
            inherited_size=None if running.get("rebuilt") else self.size,
            **running,
        )
