"""The controller's Ray actor. It also keeps what the gateways share: their tallies, port and shutdown."""

import asyncio
import time
from typing import Any

from cluster.config import DeployedConfig
from cluster.identity import ActorNames
from cluster.shared_socket import SharedSocket, SocketName
from cluster.shutdown import Shutdown
from cluster.tallies import ClusterTraffic, GatewayLoad, GatewayRoster, Tallies

HOLD_SECONDS = 120.0
"""How long a port is held after a gateway last asked for that. The clients that wait there are then disconnected."""


class ControllerActor:
    """Hosts the `Controller`. It imports the control plane in its own process, so that its callers need not."""

    def __init__(self, identity: ActorNames, deployment: DeployedConfig) -> None:
        from cluster.control.controller import Controller

        self._controller = Controller(identity, deployment)
        self._roster = GatewayRoster()
        self._shutdown = Shutdown()
        self._socket: SharedSocket | None = None
        self._socket_built_at = 0.0
        self._socket_lock = asyncio.Lock()
        self._letting_go: asyncio.TimerHandle | None = None

    async def call(self, method: str, *arguments: object) -> Any:
        """Call one of the methods below, or else one of the controller's."""
        return await getattr(self if hasattr(self, method) else self._controller, method)(*arguments)

    async def ping(self) -> None:
        """Show that the event loop runs."""

    async def report_traffic(self, gateway: str, increase: Tallies, load: GatewayLoad) -> None:
        self._roster.report(gateway, increase, load, now=time.monotonic())

    async def traffic(self, with_history: bool) -> ClusterTraffic:
        return self._roster.traffic(time.monotonic(), with_history)

    async def close_gateways(self, count: int) -> None:
        await self._shutdown.run(gateways=count)

    async def watch_shutdown(self) -> bool:
        return await self._shutdown.watch()

    async def report_closed(self, gateway: str) -> None:
        self._shutdown.report_closed(gateway)

    async def hold_socket(self, name: SocketName | None, built_at: float) -> None:
        """Keep a lone gateway's port open, so that clients wait while it is replaced. None lets the port go."""
        async with self._socket_lock:
            if built_at < self._socket_built_at:
                return
            self._socket_built_at = built_at
            if self._socket and self._socket.name != name:
                self._let_socket_go()
            if name and not self._socket:
                self._socket = await asyncio.to_thread(SharedSocket.open, name)
            if self._letting_go:
                self._letting_go.cancel()
            self._letting_go = asyncio.get_running_loop().call_later(HOLD_SECONDS, self._let_socket_go)

    def _let_socket_go(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None
