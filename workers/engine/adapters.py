"""Decides which LoRA adapter has which slot on the ranks. It touches no tensor."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from workers.batch import NO_ADAPTER
from workers.model.lora import ADAPTER_SLOTS, AdapterSpec


@dataclass(frozen=True)
class AdapterPlan:
    """What every rank does between two steps: load an adapter into a slot or, with None, free the slot."""

    slot: int
    adapter: AdapterSpec | None


class AdapterSlots:
    """An engine's adapters. One that is no longer wanted stays until the last request that uses it has ended.

    `on_ranks` carries out a plan on every rank, and returns their errors. `in_use` gives the slots of all requests.
    """

    def __init__(self, on_ranks: Callable[[AdapterPlan], list[str]], in_use: Callable[[], Collection[int]]) -> None:
        self._on_ranks = on_ranks
        self._in_use = in_use
        self._slots: dict[str, int] = {}  # by key
        self._leaving: set[str] = set()
        self.keys: tuple[str, ...] = ()  # of all that take memory

    def holds(self, key: str | None) -> bool:
        return key is None or key in self._slots

    def slot_of(self, key: str | None) -> int:
        if not self.holds(key):
            raise ValueError(f"no adapter with the key {key!r} is loaded")
        return NO_ADAPTER if key is None else self._slots[key]

    def set(self, adapters: Iterable[AdapterSpec]) -> dict[str, str]:
        """Make these the engine's adapters. Return, by key, why each that could not be loaded was not."""
        wanted = {adapter.key: adapter for adapter in adapters}
        self._leaving = self._slots.keys() - wanted.keys()
        self.release_unused()
        errors = {key: self._load(adapter) for key, adapter in wanted.items() if key not in self._slots}
        return {key: error for key, error in errors.items() if error}

    def release_unused(self) -> None:
        """Free the adapters that are leaving, and that no request uses."""
        if not self._leaving:
            return
        in_use = self._in_use()
        for key in [key for key in self._leaving if self._slots[key] not in in_use]:
            self._leaving.remove(key)
            self._on_ranks(AdapterPlan(self._slots.pop(key), adapter=None))
            self.keys = tuple(self._slots)

    def _load(self, adapter: AdapterSpec) -> str | None:
        slot = min(set(range(ADAPTER_SLOTS)) - set(self._slots.values()), default=None)
        if slot is None:
            return f"the engine holds {ADAPTER_SLOTS} adapters already"
        if errors := self._on_ranks(AdapterPlan(slot, adapter)):
            self._on_ranks(AdapterPlan(slot, adapter=None))  # Some ranks may have it.
            return errors[0]
        self._slots[adapter.key] = slot
        self.keys = tuple(self._slots)
        return None
