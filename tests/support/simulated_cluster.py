"""The real controller on simulated nodes. It runs on `virtual_time`'s loop, and every message is pickled."""

import asyncio
import pickle
import random
from collections import Counter
from dataclasses import dataclass

from cluster.adapter_state import CheckedAdapter
from cluster.config import DeployedConfig, parse
from cluster.control.controller import Controller
from cluster.control.runtime import ActorGone, Census, NoAnswer
from cluster.errors import rejected
from cluster.identity import ActorNames
from cluster.state import Device, GroupState
from kvcache.dtype import DType
from tests.support.fleet import EMBEDDER, GIB, SOURCE
from tests.support.simulated_node import Machine, Replica, SimulatedAgent
from workers.model.description import ModelError
from workers.spec import DeviceKind

CONTROLLER = "controller"
EPOCH = 1_800_000_000.0


@dataclass(frozen=True)
class AdapterFiles:
    key: str
    bytes: int = 1 << 20
    base: str | None = None  # the only model that it suits
    fault: str | None = None  # that only an engine finds
    folder: str = "v1"  # that its location is a link to


class SimulatedRuntime:
    """One controller process's `ClusterRuntime`. Once that process has crashed, it has no effect on the world."""

    def __init__(self, world):
        self._world = world
        self.crashed = False

    def now(self):
        return self._world.now()

    async def census(self):
        machines = self._world.machines.items()
        return Census({name: machine.devices[0].kind is DeviceKind.GPU for name, machine in machines}, False)

    async def is_deployed(self):
        return self._world.is_deployed

    async def agent(self, node, settings, devices):
        await asyncio.sleep(0.005)
        machine = self._world.machines.get(node)
        if machine is None:
            raise ActorGone("the node is gone")
        is_new = machine.agent is None or machine.agent.death.done()
        if is_new:
            machine.agent = SimulatedAgent(machine)
        return machine.agent, is_new

    async def call(self, actor, method, *arguments):
        world = self._world
        world.calls[method] += 1
        target = actor if isinstance(actor, SimulatedAgent) else world.replica(*actor)
        agent = getattr(target, "agent", target)
        if target is None or agent.death.done():
            raise ActorGone
        serving = world.loop.spawn(agent, self._serve(agent, target, method, pickle.dumps(arguments)))
        await asyncio.wait([serving])
        if serving.cancelled():
            raise ActorGone
        if world.random.random() < agent.machine.loss:
            if world.random.random() < 0.2:
                await asyncio.Event().wait()
            raise NoAnswer
        return pickle.loads(serving.result())

    async def _serve(self, agent, target, method, arguments):
        await asyncio.sleep(agent.machine.latency * self._world.random.uniform(0.5, 1.5))
        if target is agent:
            await agent.running.wait()
        elif target.spec.id not in agent.replicas:  # It has ended while the call was on its way.
            raise ActorGone
        answer = pickle.dumps(await getattr(target, method)(*pickle.loads(arguments)))
        await asyncio.sleep(agent.machine.latency * self._world.random.uniform(0.5, 1.5))
        return answer

    def kill(self, actor):
        if not self.crashed and not actor.death.done():
            self._world.killed.append(actor)
            actor.die()

    def forget_node(self, node):
        pass

    def request_resources(self, bundles):
        if not self.crashed:
            self._world.demand = bundles

    async def describe(self, model, seconds):
        await asyncio.sleep(self._world.describe_seconds)
        if model.model == "hub/broken":
            raise ModelError("its files are wrong")
        return self._source_of(model)

    async def check_files(self, models, keys_file, seconds):
        await asyncio.sleep(self._world.check_seconds)
        if faults := {model.name: "its files are wrong" for model in models if model.model == "hub/broken"}:
            raise rejected(faults)
        return {model.name: self._source_of(model) for model in models}

    async def check_adapter(self, adapter, model, description, seconds):
        world = self._world
        world.calls["check_adapter"] += 1
        await asyncio.sleep(world.stalls.get(adapter.location, world.adapter_seconds))
        files = world.adapters.get(adapter.location)
        if files is None:
            raise ModelError(f"{adapter.location} holds no adapter")
        if files.base not in (None, model.name):
            raise ModelError("it was made for another model")
        sizes = dict.fromkeys(DType, files.bytes)
        return CheckedAdapter(location=adapter.location, source=files.folder, key=files.key, rank=8, bytes=sizes)

    def _source_of(self, model):
        return pickle.loads(pickle.dumps(EMBEDDER if model.model == EMBEDDER.location else self._world.source))

    def read(self, key):
        return self._world.records.get(key)

    def write(self, key, data):
        if self.crashed:
            return
        self._world.calls["write"] += 1
        if data is None:
            self._world.records.pop(key, None)
        else:
            self._world.records[key] = data

    def settle_heap(self):
        self._world.settle_heap()

    def exit(self):
        self._world.has_exited = True


class World:
    """The machines, Ray's key-value store, and the controller's process."""

    def __init__(self, models, nodes=(1,), memory=4 * GIB, kind=DeviceKind.CPU, seed=0, **keys):
        self.loop = asyncio.get_running_loop()
        self.random = random.Random(seed)
        self.source = SOURCE
        self.replica_class = Replica
        self.describe_seconds = 0.01
        self.check_seconds = 2.0
        self.fetch_seconds = 0.01
        self.load_seconds = 1.0
        self.drain_seconds = 0.5
        self.adapter_seconds = 0.05
        self.adapters = {}  # the `AdapterFiles` at each location
        self.stalls = {}  # how long the adapters at these locations take to read
        self.unloadable = set()  # the models whose loads fail
        self.settle_heap = lambda: None
        self.is_deployed = True
        self.has_exited = False
        self.records = {}
        self.version = "version"  # of the code
        self.calls = Counter()
        self.starts = []  # each group that a node took on, with the time
        self.killed = []  # the agents that the controller ended
        self.demand = []  # what the autoscaler was last asked for
        self.violations = []
        self.machines = {}
        self._memory = memory
        self._kind = kind
        self._joined = 0
        for size in nodes:
            self.add_node(size)
        self._keys = keys
        self.deployment = self.configuration(models)
        self._start_controller()

    def now(self):
        return EPOCH + self.loop.time()

    def configuration(self, models):
        entries = [{"name": name, "model": "hub/model"} | keys for name, keys in models.items()]
        deployment = DeployedConfig(parse({"models": entries} | self._keys), built_at=self.now())
        self.fingerprints = {model.name: model.fingerprint for model in deployment.config.models}
        return deployment

    def add_node(self, size, kind=None, memory=None):
        name = f"node{self._joined}"
        self._joined += 1
        devices = tuple(
            Device(kind or self._kind, index, memory or self._memory, DType.BFLOAT16) for index in range(size)
        )
        self.machines[name] = Machine(self, name, devices)
        return self.machines[name]

    def remove_node(self, name):
        if agent := self.machines.pop(name).agent:
            agent.die()

    def replicas(self, model=None):
        """List the groups that really take requests."""
        agents = (machine.agent for machine in self.machines.values() if machine.agent)
        everyone = (replica for agent in agents if not agent.death.done() for replica in agent.replicas.values())
        return [r for r in everyone if r.view.state is GroupState.READY and model in (None, r.spec.model)]

    def replica(self, node, group):
        machine = self.machines.get(node)
        return machine.agent.replicas.get(group) if machine and machine.agent else None

    def fault_of(self, adapter):
        """Return why an engine could not load a checked adapter now."""
        files = self.adapters.get(adapter.location)
        is_same = files and (files.key, files.folder) == (adapter.key, adapter.source)
        return files.fault if is_same else "its file has changed since it was checked"

    def crash_controller(self):
        self._runtime.crashed = True
        self.loop.end(CONTROLLER)
        self._start_controller(delay=1.5)

    def upgrade(self, version, models):
        """Deploy another version of the code, which ends the controller, the agents and their groups."""
        for machine in self.machines.values():
            machine.agent.die()
        self.records = {key: data for key, data in self.records.items() if f"|{self.version}|" not in key}
        self.version = version
        self.deployment = self.configuration(models)
        self.crash_controller()

    async def call(self, method, *arguments):
        """Call the controller as Ray would, which repeats a call after a restart."""
        while True:
            self.calls[f"from outside: {method}"] += 1
            serving = self.loop.spawn(CONTROLLER, self._serve(self._controller, method, arguments))
            await asyncio.wait([serving])
            if not serving.cancelled():
                return pickle.loads(serving.result())

    def begin(self, method, *arguments):
        return asyncio.create_task(self.call(method, *arguments))

    def acquire(self, model):
        return self.begin("acquire", model, self.fingerprints[model], frozenset())

    async def model(self, name):
        return next(model for model in (await self.call("cluster"))["models"] if model["name"] == name)

    async def events(self, kind):
        return [event for event in (await self.call("cluster"))["events"] if event["kind"] == kind]

    async def node_states(self):
        return {node["id"]: node["state"] for node in (await self.call("cluster"))["nodes"]}

    async def _serve(self, controller, method, arguments):
        return pickle.dumps(await getattr(await asyncio.shield(controller), method)(*arguments))

    def _start_controller(self, delay=0.0):
        async def start(runtime):
            await asyncio.sleep(delay)
            return Controller(ActorNames("app", self.version), self.deployment, runtime)

        self._runtime = SimulatedRuntime(self)
        self._controller = self.loop.spawn(CONTROLLER, start(self._runtime))
