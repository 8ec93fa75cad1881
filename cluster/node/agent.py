"""The node agent: the actor that starts, watches and stops the groups of one node.

It owns those groups, so they survive the controller and the Serve deployments, and end when the agent does.
Each order returns at once with a report that already shows it, and is safe to repeat.
"""

import asyncio
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import ray
from ray.exceptions import RayError

from cluster.errors import cause_of, is_permanent
from cluster.hub import ModelSource
from cluster.hub_client import unless_stalled
from cluster.node.claims import Claims
from cluster.node.devices import DeviceSettings, discover, node_memory
from cluster.node.group import RunningGroup, Timeouts
from cluster.node.spares import Spares
from cluster.node.tiers import Tiers
from cluster.signals import ChangeSignal, background
from cluster.state import EndedGroup, GroupSpec, GroupState, Leave, NodeReport
from workers.server.actor import Worker
from workers.spec import DeviceKind, EngineSpec

REPORT_SECONDS = 2.0
TAKEN_SECONDS = 15.0
"""How long a device that another job holds is left alone before it is tried again."""

ORPHAN_CHECK_SECONDS = 10.0


@dataclass(frozen=True)
class AgentSettings:
    """The settings that can change without restarting the node's groups."""

    timeouts: Timeouts
    spares: int
    tiers: Mapping[str, int] = field(default_factory=dict)  # how many host tiers each fingerprint may have


class NodeAgent:
    def __init__(self, settings: AgentSettings, devices: DeviceSettings, worker: type = Worker) -> None:
        self._node_id = ray.get_runtime_context().get_node_id()
        node = next(node for node in ray.nodes() if node["NodeID"] == self._node_id)
        self._settings = settings
        self._hardware = discover(node["Resources"], devices)
        self._claims = Claims(self._node_id, self._hardware)
        self._claiming = asyncio.Lock()
        cpu_dtypes = (device.fastest_dtype for device in self._hardware.devices if device.kind is DeviceKind.CPU)
        self._spares = Spares(self._node_id, next(cpu_dtypes, None), worker)
        self._tiers = Tiers()
        self._memory = node_memory()
        self._fetched: set[Path] = set()
        self._groups: dict[str, RunningGroup] = {}
        self._endings: list[tuple[int, EndedGroup]] = []  # with the serial of the last report that lacked each
        self._serial = 0  # of the latest report
        self._changed_at = 0  # the serial of the last report before the latest change
        self._changes = ChangeSignal()
        self._following: asyncio.Task[None] | None = None
        background(self._keep_trying_taken_devices())

    async def configure(self, settings: AgentSettings) -> NodeReport:
        self._settings = settings
        self._tiers.keep(settings.tiers)
        self._replenish()
        async with self._claiming:  # a restarted controller must see a group whose claim was under way
            return self._report()

    async def watch(self, seen: int) -> NodeReport:
        """Wait for a change since report number `seen`, or for `REPORT_SECONDS`, and return a new report."""
        self._endings = [(serial, ending) for serial, ending in self._endings if serial >= seen]
        if self._changed_at < seen:
            await self._changes.next(REPORT_SECONDS)
        return self._report()

    async def refresh(self) -> NodeReport:
        await asyncio.gather(*(group.refresh() for group in self._groups.values()))
        return self._report()

    async def fetch(self, source: ModelSource) -> ModelSource:
        """Bring the model's files to this node, check them, and return the source as its weights describe it."""
        seconds = self._settings.timeouts.load
        source = await asyncio.to_thread(unless_stalled, source.location, seconds, source.fetch)
        self._fetched.add(source.path)
        return source

    async def start(self, spec: GroupSpec, victims: tuple[str, ...]) -> NodeReport:
        """Claim the block, evict `victims`, and load once `spec.after` are gone. A failed claim evicts nothing."""
        async with self._claiming:
            try:
                if spec.id not in self._groups and await self._claims.take(spec.devices):
                    group = self._groups[spec.id] = RunningGroup(spec, lambda: self._settings.timeouts, self._changed)
                    for victim in self._groups.keys() & victims:
                        self._groups[victim].stop(Leave.DRAIN)
                    background(self._host(group))
            finally:
                self._release_claims()
        return self._report()

    async def stop(self, group: str, leave: Leave) -> NodeReport:
        if group in self._groups:
            self._groups[group].stop(leave)
        return self._report()

    async def follow(self, controller: str, namespace: str) -> None:
        """End this process, and so its workers, once that controller is gone for good."""
        self._following = self._following or background(self._follow(controller, namespace))

    async def _follow(self, controller: str, namespace: str) -> None:
        missed = 0
        while missed < 2:
            await asyncio.sleep(ORPHAN_CHECK_SECONDS)
            try:
                await asyncio.to_thread(ray.get_actor, controller, namespace)
                missed = 0
            except ValueError:
                missed += 1
        os._exit(0)

    async def _keep_trying_taken_devices(self) -> None:
        while True:
            await asyncio.sleep(TAKEN_SECONDS)
            if self._claims.taken:
                async with self._claiming:
                    with suppress(RayError):
                        await self._claims.take(self._claims.taken)
                    self._release_claims()

    async def _host(self, group: RunningGroup) -> None:
        """See a group through its life, and then release its devices and its host tier."""
        failure = await group.live(lambda: self._prepare(group.view.spec), self._spares)
        async with self._claiming:
            del self._groups[group.view.spec.id]
            self._tiers.give_back(group.view.spec.id, reusable=not group.has_processes)
            self._release_claims()
        ending = (
            EndedGroup(group.view, failure=cause_of(failure), permanent=is_permanent(failure))
            if failure
            else EndedGroup(group.view, failure=None)
        )
        self._endings.append((self._serial, ending))
        self._changed()

    async def _prepare(self, spec: GroupSpec) -> EngineSpec:
        """Wait until the group may load, and return what its ranks need to start."""
        while self._groups.keys() & spec.after:
            await self._changes.next()
        if spec.source.path not in self._fetched:
            await self.fetch(spec.source)
        return EngineSpec(
            folder=spec.source.path,
            model=spec.source.description,
            dtype=spec.memory_plan.dtype,
            geometry=spec.memory_plan.geometry,
            seats=tuple(self._hardware.seats[device] for device in spec.devices),
            revision=spec.revision,
            host_tier=await self._tier_for(spec) if spec.host_cache else None,
        )

    async def _tier_for(self, spec: GroupSpec) -> Path:
        while not (tier := self._tiers.take(spec)):  # a group of the same model is still draining
            await self._changes.next(1.0)
        return tier

    def _release_claims(self) -> None:
        self._claims.keep_only({device for group in self._groups.values() for device in group.view.spec.devices})

    def _replenish(self) -> None:
        """Top up the spare workers, except during a load, from which a starting process would take the CPU."""
        if not any(group.view.state is GroupState.LOADING for group in self._groups.values()):
            self._spares.keep(min(self._settings.spares, len(self._hardware.devices)))

    def _changed(self) -> None:
        self._changed_at = self._serial
        self._changes.announce()
        asyncio.get_running_loop().call_later(0.5, self._replenish)  # after the first tokens

    def _report(self) -> NodeReport:
        self._serial += 1
        return NodeReport(
            node=self._node_id,
            serial=self._serial,
            devices=self._hardware.devices,
            cpus_per_device=self._hardware.cpus_per_device,
            taken=self._claims.taken,
            groups=tuple(group.view for group in self._groups.values()),
            endings=tuple(ending for _, ending in self._endings),
            memory=self._memory,
            tiers=self._tiers.report(),
        )
