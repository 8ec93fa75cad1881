"""All that the controller needs of the world. `ray_runtime.py` provides it on Ray, and the tests simulate it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from cluster.adapter_state import CheckedAdapter
from cluster.config import AdapterConfig, ModelConfig
from cluster.hub import ModelSource
from cluster.node.devices import DeviceSettings
from cluster.state import AgentSettings
from workers.model.description import ModelDescription


class ActorGone(Exception):
    """The actor has died, or could never start."""


class NoAnswer(Exception):
    """A call or its answer was lost. The actor may have carried it out."""


@dataclass(frozen=True)
class Census:
    """The living nodes that have a CPU or a GPU."""

    has_gpus: Mapping[str, bool]  # by node
    can_grow_gpus: bool  # the autoscaler has a type of node with GPUs


class ClusterRuntime(Protocol):
    """The controller waits only through asyncio, so an event loop with a virtual clock can run it."""

    def now(self) -> float:
        """Return the time in seconds since the epoch."""

    async def census(self) -> Census: ...

    async def is_deployed(self) -> bool:
        """Say whether the Serve application still exists."""

    async def agent(self, node: str, settings: AgentSettings, devices: DeviceSettings) -> tuple[Any, bool]:
        """Return a handle on the node's agent for these devices, and whether it had to be started."""

    async def call(self, actor: Any, method: str, *arguments: object) -> Any:
        """Call an actor, and wait without limit. Raises `ActorGone`, `NoAnswer`, or whatever the method raised."""

    def kill(self, actor: Any) -> None:
        """Have an actor ended. Its process and its workers may live on for a while."""

    def forget_node(self, node: str) -> None:
        """Erase what the agents of a node have stored."""

    def request_resources(self, bundles: list[dict[str, float]]) -> None: ...

    async def describe(self, model: ModelConfig, seconds: float) -> ModelSource:
        """Read a model's description, and give up once nothing has arrived for `seconds`."""

    async def check_files(
        self, models: Sequence[ModelConfig], keys_file: Path | None, seconds: float
    ) -> dict[str, ModelSource]:
        """Check new files, and return each model's source or raise an `ApiError`. A hub may stall for `seconds`."""

    async def check_adapter(
        self, adapter: AdapterConfig, model: ModelConfig, description: ModelDescription, seconds: float
    ) -> CheckedAdapter:
        """Read an adapter and check it against its base, and give up once nothing has arrived for `seconds`."""

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, data: bytes | None) -> None:
        """Store `data` so that it outlives the controller's process. None erases it."""

    def settle_heap(self) -> None:
        """Keep the garbage collector's pauses short, given that most of what exists now will stay."""

    def exit(self) -> None:
        """End the controller for good."""
