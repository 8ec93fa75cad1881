"""The controller's only contact with Ray. `runtime.py` says what each method does."""

import asyncio
import gc
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray import serve
from ray.autoscaler.sdk import request_resources
from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster import hub
from cluster.adapter_state import CheckedAdapter
from cluster.config import AdapterConfig, ModelConfig
from cluster.control import file_checks
from cluster.control.autoscaler_config import autoscaler_offers_gpus
from cluster.control.runtime import ActorGone, Census, NoAnswer
from cluster.controller_record import ControllerRecord
from cluster.errors import ApiError, cause_of
from cluster.identity import NAMESPACE, ON_THE_HEAD, ActorNames
from cluster.node.agent import NodeAgent
from cluster.node.devices import DeviceSettings
from cluster.state import AgentSettings
from workers.model.description import ModelDescription
from workers.server.actor import OFTEN_CALLED

HEAD_SECONDS = 60.0
"""The longest wait for an answer from Ray's head."""

YOUNG_OBJECTS = 50_000
"""The allocations between two garbage collections. It is more than one overview of a large cluster makes."""

T = TypeVar("T")


class RayRuntime:
    def __init__(self, identity: ActorNames) -> None:
        self._identity = identity
        self._agent_class: Any = ray.remote(NodeAgent)
        # The hub has threads of its own, so that a stalled hub holds up no call to Ray.
        self._hub_threads = ThreadPoolExecutor(max_workers=8, thread_name_prefix="describe")
        self._adapter_threads = ThreadPoolExecutor(max_workers=8, thread_name_prefix="adapters")

    def now(self) -> float:
        return time.time()

    async def census(self) -> Census:
        return await _ask_head(_census)

    async def is_deployed(self) -> bool:
        return await _ask_head(partial(_is_deployed, self._identity.app))

    async def agent(self, node: str, settings: AgentSettings, devices: DeviceSettings) -> tuple[Any, bool]:
        return await _ask_head(partial(self._agent, node, settings, devices))

    async def call(self, actor: Any, method: str, *arguments: object) -> Any:
        try:
            return await getattr(actor, method).remote(*arguments)
        except (ActorDiedError, ActorUnschedulableError) as error:
            raise ActorGone(str(error)) from error
        except RayTaskError:
            raise
        except RayError as error:
            raise NoAnswer from error

    def kill(self, actor: Any) -> None:
        ray.kill(actor)

    def forget_node(self, node: str) -> None:
        ControllerRecord(self._fence_key(node)).erase()

    def request_resources(self, bundles: list[dict[str, float]]) -> None:
        request_resources(bundles=bundles)

    async def describe(self, model: ModelConfig, seconds: float) -> hub.ModelSource:
        work = partial(file_checks.unless_files_stall, model, seconds, partial(file_checks.resolve, model))
        return await asyncio.get_running_loop().run_in_executor(self._hub_threads, work)

    async def check_files(
        self, models: Sequence[ModelConfig], keys_file: Path | None, seconds: float
    ) -> dict[str, hub.ModelSource]:
        # Each check gets a new process, so that a large tokenizer takes no time or memory from one that serves.
        task: Any = ray.remote(num_cpus=0, resources=ON_THE_HEAD, max_calls=1, max_retries=1)(file_checks.check)
        try:
            outcome: dict[str, hub.ModelSource] | ApiError = await task.remote(models, keys_file, seconds)
        except RayError as error:
            raise ApiError(500, "internal_error", f"The files could not be checked: {cause_of(error)}") from None
        if isinstance(outcome, ApiError):
            raise outcome
        return outcome

    async def check_adapter(
        self, adapter: AdapterConfig, model: ModelConfig, description: ModelDescription, seconds: float
    ) -> CheckedAdapter:
        work = partial(file_checks.check_adapter, adapter, model, description, seconds)
        return await asyncio.get_running_loop().run_in_executor(self._adapter_threads, work)

    def read(self, key: str) -> bytes | None:
        return ControllerRecord(key).read()

    def write(self, key: str, data: bytes | None) -> None:
        if data is None:
            ControllerRecord(key).erase()
        else:
            ControllerRecord(key).write(data)

    @staticmethod
    def settle_heap() -> None:
        gc.freeze()  # A full collection would take half a second to walk the descriptions of 500 models.
        gc.set_threshold(YOUNG_OBJECTS)

    def exit(self) -> None:
        ray.kill(ray.get_runtime_context().current_actor)

    def _fence_key(self, node: str) -> str:
        """This key holds no version, since an agent must also end what another version left."""
        return f"processes|{node}|{self._identity.app}|"

    def _agent(self, node: str, settings: AgentSettings, devices: DeviceSettings) -> tuple[Any, bool]:
        name = self._identity.agent(node, f"{devices.cpu_devices}x{devices.cpu_device_memory}")
        with suppress(ValueError):
            return ray.get_actor(name, NAMESPACE), False
        agent = self._agent_class.options(
            name=name,
            namespace=NAMESPACE,
            lifetime="detached",
            get_if_exists=True,
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            **OFTEN_CALLED,
        )
        controller = self._identity.controller
        return agent.remote(settings, devices, controller=controller, fence_key=self._fence_key(node)), True


async def _ask_head(question: Callable[[], T]) -> T:
    return await asyncio.wait_for(asyncio.to_thread(question), HEAD_SECONDS)


def _census() -> Census:
    alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    has_gpus = {node: bool(has.get("GPU")) for node, has in alive.items() if has.get("CPU") or has.get("GPU")}
    return Census(has_gpus=has_gpus, can_grow_gpus=autoscaler_offers_gpus())


def _is_deployed(app: str) -> bool:
    """Say whether the application exists. `serve.status` is slow, so it is asked only if no replica is to be seen."""
    names = (actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True))
    return any(name.startswith(f"SERVE_REPLICA::{app}#") for name in names) or app in serve.status().applications
