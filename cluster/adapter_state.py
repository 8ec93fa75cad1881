"""The records about LoRA adapters that the controller and the node agents exchange.

An adapter goes by its key here, which names its weights. Only the controller and the deployments know its name.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

from cluster.hub import AdapterSource
from kvcache.dtype import DType


@dataclass(frozen=True, eq=False)
class CheckedAdapter:
    """One fixed version of an adapter that suits its base model, with its size there."""

    location: str
    source: AdapterSource
    key: str
    rank: int  # the highest of any layer
    bytes: Mapping[DType, int]  # of its matrices on the fullest of the model's devices, by the model's type


@dataclass(frozen=True)
class AdapterLoad:
    """The adapters that a group is to hold, and what they take of each of its devices."""

    adapters: tuple[CheckedAdapter, ...] = ()
    sizes: Mapping[str, int] = field(default_factory=dict, hash=False)  # by key
    working_bytes: int = 0

    @property
    def bytes(self) -> int:
        return sum(self.sizes.values()) + self.working_bytes

    def narrowed_to(self, keys: Collection[str]) -> "AdapterLoad":
        """Return a load with only those adapters, for a group that has their working memory already."""
        return AdapterLoad(
            adapters=tuple(adapter for adapter in self.adapters if adapter.key in keys),
            sizes={key: size for key, size in self.sizes.items() if key in keys},
        )


class OrderNumber(NamedTuple):
    """Puts the orders for a group's adapters in sequence, so that one that is late or repeated is ignored."""

    epoch: int  # of the controller
    serial: int


@dataclass(frozen=True)
class GroupAdapters:
    """A group's adapters, as its node reports them."""

    wanted: frozenset[str] = frozenset()  # the keys of its latest load
    ready: frozenset[str] = frozenset()  # of those, the ones that take requests
    faults: Mapping[str, str] = field(default_factory=dict, hash=False)  # why each of these could not be loaded
    reserved: Mapping[str, int] = field(default_factory=dict, hash=False)  # the wanted, and those still in use
    working_bytes: int = 0  # It never falls, since a rank keeps the graphs and the buffers that it has made.

    @cached_property
    def bytes(self) -> int:
        return sum(self.reserved.values()) + self.working_bytes

    @property
    def loading(self) -> frozenset[str]:
        """The wanted ones that are neither ready nor have failed."""
        return self.wanted - self.ready - self.faults.keys()

    def given(self, load: AdapterLoad) -> Self:
        """Return the state just after an order for `load`. What it leaves out has its memory until the node says."""
        return replace(
            self,
            wanted=frozenset(load.sizes),
            ready=self.ready.intersection(load.sizes),
            faults={},
            reserved={**self.reserved, **load.sizes},
            working_bytes=max(self.working_bytes, load.working_bytes),
        )
