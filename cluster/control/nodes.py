"""The controller's link to the node agents: keeps one on every node with a device, sends orders, and takes reports."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import ray
from ray.autoscaler.sdk import request_resources
from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.config import ClusterConfig
from cluster.control.fleet import Fleet
from cluster.hub import ModelSource
from cluster.identity import NAMESPACE, ActorNames
from cluster.node.agent import AgentSettings, NodeAgent
from cluster.node.devices import DeviceSettings
from cluster.node.group import Timeouts
from cluster.signals import background
from cluster.state import GroupSpec, Leave, NodeReport
from workers.server.actor import OFTEN_CALLED

ORDER_SECONDS = 60.0
REFRESH_SECONDS = 3.0
GREETING_SECONDS = 60.0
"""How long placement waits for a node's first report before going on without it."""


class NodeLost(Exception):
    """A node's agent has gone."""


class Nodes:
    def __init__(self, identity: ActorNames, fleet: Fleet, changed: Callable[[], None]) -> None:
        self._identity = identity
        self._fleet = fleet
        self._changed = changed
        self._agents: dict[str, tuple[str, Any]] = {}  # by node: the actor's name and handle
        self._expected_until: dict[str, float] = {}
        self._settings: AgentSettings | None = None
        self._demand: list[dict[str, float]] | None = None
        self._surveying = asyncio.Lock()
        self.surveyed = False

    @property
    def settled(self) -> bool:
        """Whether every node has reported, so that a missing group or device is really missing."""
        awaited = (until for node, until in self._expected_until.items() if node not in self._fleet.nodes)
        return self.surveyed and all(until < time.monotonic() for until in awaited)

    async def survey(self) -> None:
        """Start and drop agents to match Ray's list of nodes and the configuration."""
        async with self._surveying:
            config = self._fleet.config
            nodes = await asyncio.to_thread(ray.nodes)
            self._fleet.can_grow_gpus = await asyncio.to_thread(_autoscaler_offers_gpus)
            devices = DeviceSettings(config.cpu_devices, config.cpu_device_memory)
            names = {
                node["NodeID"]: self._identity.agent(
                    node["NodeID"], f"{devices.cpu_devices}x{devices.cpu_device_memory}"
                )
                for node in nodes
                if node["Alive"] and (node["Resources"].get("CPU") or node["Resources"].get("GPU"))
            }
            for node, (name, _) in list(self._agents.items()):
                if names.get(node) != name:
                    self._drop(node, "its node's devices were reconfigured" if node in names else "its node is gone")
            former = self._settings
            self._settings = _agent_settings(config)
            if former != self._settings:
                for _, agent in self._agents.values():
                    agent.configure.remote(self._settings)
            self._expected_until = {node: until for node, until in self._expected_until.items() if node in names}
            for node in names.keys() - self._agents.keys():
                self._expected_until.setdefault(node, time.monotonic() + GREETING_SECONDS)
                agent = await asyncio.to_thread(self._agent_on, node, names[node], devices)
                self._agents[node] = names[node], agent
                background(self._listen(node, agent))
            self.surveyed = True
        self._changed()

    async def refresh(self, nodes: Iterable[str]) -> None:
        await asyncio.gather(*(self._order(node, REFRESH_SECONDS, "refresh") for node in set(nodes)))

    async def start(self, spec: GroupSpec, victims: tuple[str, ...]) -> bool:
        return await self._order(spec.node, ORDER_SECONDS, "start", spec, victims)

    async def stop(self, spec: GroupSpec, leave: Leave) -> bool:
        return await self._order(spec.node, ORDER_SECONDS, "stop", spec.id, leave)

    async def fetch(self, node: str, source: ModelSource) -> ModelSource:
        """Have a node download a model, and wait for as long as its agent answers. The agent detects a stall."""
        if node not in self._agents:
            raise NodeLost
        fetching: asyncio.Future[ModelSource] = asyncio.ensure_future(self._agents[node][1].fetch.remote(source))
        while not (await asyncio.wait([fetching], timeout=self._fleet.config.load_timeout))[0]:
            if not await self._order(node, ORDER_SECONDS, "refresh") and not fetching.done():
                fetching.cancel()
                raise TimeoutError("the node that was to fetch its files does not answer")
        try:
            return fetching.result()
        except RayActorError as error:
            raise NodeLost from error

    def demand(self, bundles: list[dict[str, float]]) -> None:
        """Ask Ray's autoscaler for a cluster that could hold all of `bundles` at once."""
        if bundles != self._demand and (bundles or self._demand):
            request_resources(bundles=bundles)
        self._demand = bundles

    def dismiss(self) -> None:
        self.demand([])
        for node in list(self._agents):
            self._drop(node, "the application was deleted")

    def _agent_on(self, node: str, name: str, devices: DeviceSettings) -> Any:
        here = NodeAffinitySchedulingStrategy(node, soft=False)
        agent = ray.remote(NodeAgent).options(
            name=name,
            namespace=NAMESPACE,
            lifetime="detached",
            get_if_exists=True,
            num_cpus=0,
            scheduling_strategy=here,
            **OFTEN_CALLED,
        )
        return agent.remote(self._settings, devices)

    async def _listen(self, node: str, agent: Any) -> None:
        """Take an agent's reports as they come, until it dies or is replaced."""
        agent.follow.remote(self._identity.controller, NAMESPACE)
        seen = 0
        while self._is_current(node, agent):
            try:
                report = await (agent.watch.remote(seen) if seen else agent.configure.remote(self._settings))
            except (ActorDiedError, ActorUnschedulableError):
                if self._is_current(node, agent):
                    self._drop(node, "its node agent died")
            except RayError:
                await asyncio.sleep(1)
            else:
                self._accept(agent, report)
                seen = report.serial

    async def _order(self, node: str, seconds: float, method: str, *arguments: object) -> bool:
        """Call an agent, and return False if it did not answer in time. If it is dead, `_listen` finds out."""
        if node not in self._agents:
            return False
        with suppress(RayActorError, TimeoutError):
            _, agent = self._agents[node]
            self._accept(agent, await asyncio.wait_for(getattr(agent, method).remote(*arguments), seconds))
            return True
        return False

    def _accept(self, agent: Any, report: NodeReport) -> None:
        if self._is_current(report.node, agent):
            self._expected_until.pop(report.node, None)
            self._fleet.update_node(report, time.time())
            self._changed()

    def _is_current(self, node: str, agent: Any) -> bool:
        return node in self._agents and self._agents[node][1] is agent

    def _drop(self, node: str, cause: str) -> None:
        ray.kill(self._agents.pop(node)[1])
        self._expected_until.setdefault(node, time.monotonic() + GREETING_SECONDS)  # until a survey finds it gone
        self._fleet.lose_node(node, cause, time.time())
        self._changed()


def _autoscaler_offers_gpus() -> bool:
    """Say whether the autoscaler can add a node with GPUs. Ray has no public way to ask."""
    config = ray._private.state.state.get_cluster_config()
    node_types = config.node_group_configs if config else []
    return any(node_type.resources.get("GPU") and node_type.max_count for node_type in node_types)


def _agent_settings(config: ClusterConfig) -> AgentSettings:
    spares = max(model.tensor_parallel_size for model in config.models)
    tiers = {model.fingerprint: model.replicas for model in config.models if model.host_cache}
    timeouts = Timeouts(load=config.load_timeout, drain=config.drain_timeout, hang=config.hang_timeout)
    return AgentSettings(timeouts=timeouts, spares=spares, tiers=tiers)
