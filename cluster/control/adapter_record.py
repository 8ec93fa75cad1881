"""What the controller knows and has decided about one LoRA adapter."""

from dataclasses import dataclass

from cluster.adapter_state import CheckedAdapter
from cluster.config import AdapterConfig
from cluster.control.backoff import LoadFailure


@dataclass
class AdapterRecord:
    """One configured adapter. Only `checked` outlives the controller's process."""

    config: AdapterConfig
    checked: CheckedAdapter | None = None
    failure: LoadFailure | None = None  # It stands while the adapter is tried again.
    has_room: bool = True
    is_checking: bool = False
    awaited_until: float = 0.0  # how long a load of the base waits for its first check
    needs_reload: bool = False  # the groups that could not load it are to try again
    is_on_trial: bool = False  # If it fails, the call that added it undoes that, so requests wait for the outcome.

    @property
    def key(self) -> str | None:
        return self.checked.key if self.checked else None

    @property
    def planned(self) -> CheckedAdapter | None:
        """The version that its base's groups are to hold, if any."""
        return self.checked if self.has_room else None
