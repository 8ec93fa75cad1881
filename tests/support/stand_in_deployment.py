"""The real gateway and the real `ModelService` in one process, over stand-ins for the controller and the groups."""

import asyncio
from contextlib import aclosing, asynccontextmanager
from types import SimpleNamespace

import httpx
import numpy as np

from cluster.config import parse
from cluster.http.application import GatewayApplication
from cluster.http.traffic_view import TrafficView
from cluster.hub import resolve
from cluster.lanes import Lanes
from cluster.serving.deployment import ModelDeployment
from cluster.serving.service import ModelService
from cluster.signals import ChangeSignal
from cluster.state import ModelFacts, Route, Routes
from workers.messages import FinishReason, PastEvent, PoolingRequest, RequestOutput, SchedulerEvent
from workers.model.weights_identity import WeightsIdentity
from workers.rpc.client import PeerLost
from workers.rpc.server import RpcServer
from workers.server.actor import Entrance


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


def summary_of(ids):
    """What a stand-in group gives as the vector of an input."""
    return [len(ids), sum(ids), 1]


class StandInGroup:
    """A rank 0 behind a real connection. It answers `allowance` requests, and holds the others until that grows."""

    def __init__(self, name, weights="same", adapters=None, allowance=10**9):
        self.name, self.weights, self.allowance = name, weights, allowance
        self.adapters = adapters or {}  # as its route lists them
        self.dropped_keys = set()  # those that its engine no longer holds
        self.pool = summary_of
        self.requests, self.open = [], 0
        self.entrance = SimpleNamespace(remote=self._entrance)
        self._server = RpcServer(self._answer)

    def die(self):
        for link in list(self._server._links):
            link.close()

    async def _entrance(self):
        return Entrance(await self._server.listen("127.0.0.1"), WeightsIdentity(self.weights, "here", "v"))

    async def _answer(self, request):
        self.requests.append(request)
        number = len(self.requests)
        self.open += 1
        try:
            if request.adapter in self.dropped_keys:
                yield RequestOutput.ending(request.id, FinishReason.UNKNOWN_ADAPTER)
                return
            yield RequestOutput(request.id, [], [], 0, None, events=(PastEvent(SchedulerEvent.SCHEDULED, 0),))
            is_pooling = isinstance(request, PoolingRequest)
            if not is_pooling:
                yield RequestOutput(request.id, [40], [], 0, None)
            await until(lambda: number <= self.allowance)
            if is_pooling:
                pooled = np.array([self.pool(list(ids)) for ids in request.inputs], np.float32)
                finish = FinishReason.STOP if np.isfinite(pooled).all() else FinishReason.NOT_FINITE
                yield RequestOutput.ending(request.id, finish, pooled=pooled)
            else:
                yield RequestOutput(request.id, [41], [], 0, FinishReason.LENGTH)
        finally:
            self.open -= 1


class StandInServer:
    """Serves the checkpoint in `folder` as the model `m`. It is the controller, and the link to the deployment."""

    def __init__(self, folder, groups, adapters, keys):
        self._folder, self._keys = folder, keys
        self._source = resolve(str(folder), "main")
        self._changed = ChangeSignal()
        self._deployment_lost = asyncio.Event()
        self.loads = 0
        self.controller_hangs = False
        self.route(*groups)
        config = self._config(adapters)
        self.service = ModelService(config.models[0], self, Lanes(), config.load_timeout)
        self.traffic = TrafficView(1, self)
        self.app = GatewayApplication(config, {"m": self}, self, self.traffic)
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(self.app.asgi), base_url="http://localhost")

    def route(self, *groups, faults=None):
        ready = tuple(Route(group.name, group, 8, dict(group.adapters)) for group in groups)
        self._routes = Routes(ready, adapter_faults=faults or {})
        self._changed.announce()

    def configure(self, adapters):
        config = self._config(adapters)
        self.app.configure(config)
        self.service.configure(config.models[0], config.load_timeout)

    def replace_service(self):
        """Do as a deployment does when the model's keys change."""
        self.service.replicas.close()
        self.service = ModelService(self.service.config, self, Lanes(), load_timeout=600)

    def lose_deployment(self):
        lost, self._deployment_lost = self._deployment_lost, asyncio.Event()
        self.replace_service()
        lost.set()

    def post(self, path, headers=None, **body):
        return asyncio.create_task(self.http.post(path, json={"model": "m"} | body, headers=headers))

    def total(self, figure):
        return self.traffic.monitor.tallies.totals.get(("m", figure), 0)

    async def call(self, method, *arguments):
        if self.controller_hangs:
            await asyncio.Event().wait()
        description = self._source.description
        if method == "model_facts":
            return {"m": ModelFacts(description.task, description.max_length)}
        if method == "source":
            return self._source
        self.loads += method == "acquire"
        while self._routes.summary == arguments[2] or (method == "acquire" and not self._has_other(arguments[2])):
            await self._changed.next()
        return self._routes

    async def connect(self, seconds):
        return True

    async def stream(self, message):
        lost = asyncio.create_task(self._deployment_lost.wait())
        async with aclosing(
            ModelDeployment._answer(SimpleNamespace(_service=lambda _: self.service), message)
        ) as items:
            try:
                while True:
                    coming = asyncio.create_task(anext(items))
                    await asyncio.wait([coming, lost], return_when=asyncio.FIRST_COMPLETED)
                    if lost.done():
                        raise PeerLost
                    yield coming.result()
            finally:
                lost.cancel()
                coming.cancel()
                await asyncio.wait([coming])

    def _has_other(self, known):
        return any(route.group not in known for route in self._routes.ready)

    def _config(self, adapters):
        listed = [{"name": name, "model": f"adapters/{name}"} for name in adapters]
        return parse({"models": [{"name": "m", "model": str(self._folder), "adapters": listed}]} | self._keys)


@asynccontextmanager
async def stand_in_server(folder, *groups, adapters=(), **keys):
    server = StandInServer(folder, groups, adapters, keys)
    async with server.http:
        yield server
    server.service.replicas.close()
