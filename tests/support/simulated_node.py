"""A machine and its node agent without Ray or workers. It keeps its own account of memory, to check the ledger by."""

import asyncio
from dataclasses import replace

from cluster.node.adapters import AdapterSupply
from cluster.node.reporter import Reporter
from cluster.state import EndedGroup, Group, GroupState, Leave, NodeReport
from kvcache.cache import PoolUsage
from workers.model.description import ModelError
from workers.rebuild import RebuildAnswer, RebuildPhase, RebuildStep
from workers.status import EngineStatus

AGENT_START_SECONDS = 2.0


class Machine:
    def __init__(self, world, name, devices):
        self.world = world
        self.name = name
        self.devices = devices
        self.agent = None
        self.holders = {}  # the replicas that have memory, by id, whichever agent started them
        self.latency = 0.001
        self.loss = 0.0  # the share of answers that are lost
        self.memory = 1 << 40
        self.free_memory = None  # a function, if the host's is known
        self.claims_fail = False
        self.lacks = set()  # the adapters' locations that it cannot read
        self.start_seconds = AGENT_START_SECONDS

    def hold(self, replica):
        """Give a replica its memory, and note a violation if another has it."""
        self.holders[replica.spec.id] = replica
        for device in replica.spec.devices:
            here = [each for each in self.holders.values() if device in each.spec.devices]
            names = [each.spec.model for each in here]
            if sum(each.bytes for each in here) > device.memory:
                self.world.violations.append(f"{self.name}/{device.name} is overfilled by {names}")
            if len(here) > 1 and any(len(each.spec.devices) > 1 for each in here):
                self.world.violations.append(f"{self.name}/{device.name} is shared by {names}")


class Replica:
    """A group, with its side of a rebuild, and the real `AdapterSupply`."""

    def __init__(self, agent, spec):
        self.agent = agent
        self.view = Group.starting(spec)
        self.spec = self.view.spec
        self.supply = AdapterSupply(spec.adapters, self._fetch_adapter, self._show_adapters)
        self.adapters = {}  # those in its engine, by key
        self.adapters_in_use = set()
        self._kept_adapters = set()
        self.geometry = self._former = spec.memory_plan.geometry
        self.revision = spec.revision
        self.leaving = asyncio.Event()
        self.failure = None
        self._answer = RebuildAnswer(0, RebuildPhase.COMMITTED)

    @property
    def bytes(self):
        matrices = sum(adapter.bytes[self.spec.memory_plan.dtype] for adapter in self.adapters.values())
        plan = replace(self.spec.memory_plan, geometry=self.geometry)
        return plan.bytes_with(matrices + self.view.adapters.working_bytes)

    @property
    def bytes_of_failed_adapters(self):
        """The memory that stays reserved for their next try."""
        return sum(self.view.adapters.reserved[key] for key in self.view.adapters.faults)

    async def set_adapters(self, adapters):
        world = self.agent.world
        await asyncio.sleep(world.adapter_seconds)
        self._kept_adapters = {adapter.key for adapter in adapters}
        held = await self.held_adapters()
        errors = {each.key: error for each in adapters if each.key not in held and (error := world.fault_of(each))}
        self.adapters |= {adapter.key: adapter for adapter in adapters if adapter.key not in errors}
        self.agent.machine.hold(self)
        return errors

    async def held_adapters(self):
        staying = self._kept_adapters | self.adapters_in_use
        self.adapters = {key: adapter for key, adapter in self.adapters.items() if key in staying}
        return set(self.adapters)

    async def _fetch_adapter(self, adapter):
        world = self.agent.world
        await asyncio.sleep(world.stalls.get(adapter.location, world.adapter_seconds))
        if adapter.location in self.agent.machine.lacks:
            raise ModelError(f"{adapter.location} is not on this node")
        return adapter

    def _show_adapters(self, view):
        self.view = replace(self.view, adapters=view)
        self.agent.changed()

    def use(self, in_flight):
        self.show(in_flight=in_flight, last_used=self.agent.world.now())

    def show(self, **fields):
        locked = fields.get("in_flight", 0)
        usage = tuple(PoolUsage(free=pages - locked, cached=0, locked=locked) for pages in self.geometry.pages)
        engine = EngineStatus(self.geometry, self.revision, running=locked, waiting=0, usage=usage)
        self.view = replace(self.view, engine=engine, **fields)

    def poll(self):
        return self.view

    def crash(self, cause="rank 0 died"):
        self.failure = cause
        self.leaving.set()

    async def rebuild(self, order):
        if order.attempt > self._answer.attempt:
            self._former = self.geometry
            self._answer = RebuildAnswer(order.attempt, RebuildPhase.DEFERRED)
        phase = self._answer.phase
        if order.attempt == self._answer.attempt and phase < RebuildPhase.COMMITTED:
            if order.step is RebuildStep.ROLL_BACK:
                phase, self.geometry = RebuildPhase.ROLLED_BACK, self._former
            elif phase is RebuildPhase.DEFERRED:
                phase = RebuildPhase.PREPARED
            elif (phase, order.step) == (RebuildPhase.PREPARED, RebuildStep.APPLY):
                phase, self.geometry = RebuildPhase.APPLIED, order.target
            elif (phase, order.step) == (RebuildPhase.APPLIED, RebuildStep.COMMIT):
                phase = RebuildPhase.COMMITTED
                self.revision += order.raises_revision
            self._answer = RebuildAnswer(order.attempt, phase)
            self.agent.machine.hold(self)
            self.show()
        return self._answer


class SimulatedAgent:
    """It has the real agent's calls and its real `Reporter`. A killed agent's memory is held until the next starts."""

    def __init__(self, machine):
        self.machine = machine
        self.world = machine.world
        self.replicas = {}
        self.running = asyncio.Event()  # clear while the process is starting or stopped
        self.death = asyncio.get_running_loop().create_future()
        self.was_stopped = False
        self.has_started = False
        self._started = set()
        self._epoch = 0
        self._fetching = None
        self._taken = frozenset()
        self._reporter = Reporter(self._snapshot)
        self.world.loop.spawn(self, self._boot())

    def freeze(self):
        self.was_stopped = True
        self.running.clear()

    def die(self):
        if not self.death.done():
            self.death.set_result(None)
            self.world.loop.end(self)

    async def ping(self):
        pass

    async def configure(self, settings, epoch):
        self._epoch = max(self._epoch, epoch)
        return self._reporter.report()

    async def watch(self, seen, heartbeat):
        await self._reporter.wait(seen, heartbeat)
        await self.running.wait()
        return self._reporter.news(seen)

    async def refresh(self, seen):
        return self._reporter.news(seen)

    async def fetch(self, source):
        if self._fetching is None or self._fetching.done():
            self._fetching = asyncio.create_task(asyncio.sleep(self.world.fetch_seconds))
        await self._fetching
        return source

    async def start(self, spec, victims, epoch):
        if epoch >= self._epoch and spec.id not in self._started:
            self._started.add(spec.id)
            if self.machine.claims_fail:
                self._taken |= set(spec.devices)
                self.world.loop.spawn(self, self._retry_claims())
            else:
                self.replicas[spec.id] = replica = self.world.replica_class(self, spec)
                self.world.starts.append((self.world.now(), replica.spec))
                self.world.loop.spawn(self, self._host(replica))
                for victim in victims:
                    await self.stop(victim, Leave.DRAIN)
            self._reporter.changed()
        return self._reporter.report()

    async def stop(self, group, leave):
        if replica := self.replicas.get(group):
            replica.view = replace(replica.view, state=GroupState.DRAINING)
            replica.leaving.set()
            self._reporter.changed()
        return self._reporter.report()

    async def set_adapters(self, group, load, number):
        if group in self.replicas and number.epoch >= self._epoch:
            self.replicas[group].supply.order(load, number)
        return self._reporter.report()

    def changed(self):
        self._reporter.changed()

    async def _boot(self):
        await asyncio.sleep(self.machine.start_seconds)
        self.machine.holders.clear()
        self.has_started = True
        if not self.was_stopped:
            self.running.set()

    async def _retry_claims(self):
        await asyncio.sleep(15)
        self._taken = frozenset()
        self._reporter.changed()

    async def _host(self, replica):
        loading = asyncio.create_task(self._load(replica))
        await replica.leaving.wait()
        loading.cancel()
        replica.supply.close()
        await asyncio.sleep(0 if replica.failure else self.world.drain_seconds)
        await self.running.wait()
        del self.replicas[replica.spec.id]
        self.machine.holders.pop(replica.spec.id, None)
        self._reporter.ended(EndedGroup(replica.view, replica.failure))

    async def _load(self, replica):
        while self.replicas.keys() & replica.spec.after:
            await self._reporter.changes.next()
        self.machine.hold(replica)
        await asyncio.sleep(self.world.load_seconds)
        await self.running.wait()
        if replica.spec.model in self.world.unloadable:
            replica.crash("out of memory")
            return
        await asyncio.gather(replica.supply.follow(replica), self._become_ready(replica))

    async def _become_ready(self, replica):
        await replica.supply.until_tried()
        if not replica.leaving.is_set():
            now = self.world.now()
            leader = self.machine.name, replica.spec.id
            replica.show(state=GroupState.READY, leader=leader, loaded_at=now, last_used=now, pids=(1,))
            self._reporter.changed()

    def _snapshot(self):
        machine = self.machine
        groups = tuple(replica.poll() for replica in self.replicas.values())
        memory = {"memory": machine.memory, "free_memory": machine.free_memory and machine.free_memory()}
        return NodeReport(machine.name, 0, machine.devices, taken=self._taken, groups=groups, **memory)
