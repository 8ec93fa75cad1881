"""The gateway's own HTTP server, which stands in for Serve's proxy where the Serve config has turned that off.

It follows the same `http_options` and `route_prefix`. Without the proxy, a request crosses one process fewer, and no
Ray call.
"""

import asyncio
import socket
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import ray
import uvicorn
from ray import serve
from ray.serve.config import HTTPOptions, ProxyLocation
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cluster.serving import limits
from cluster.shared_socket import BACKLOG, SharedSocket, SocketName
from cluster.signals import background

SERVE_CALL_SECONDS = 60.0

LAME_DUCK_SECONDS = 1
"""Before a gateway closes idle connections, it answers for this long with `connection: close`. A busy client thus never
sends a request on a connection that is just being closed."""


class ListenerOptions(NamedTuple):
    socket: SocketName
    route_prefix: str
    http: HTTPOptions


async def options_from_serve() -> ListenerOptions | None:
    """Return what the Serve config says about HTTP, or None if the gateway is not to listen itself."""
    async with asyncio.timeout(SERVE_CALL_SECONDS):
        if await _serve_controller().get_proxy_location.remote() != ProxyLocation.Disabled:
            return None
        http: HTTPOptions = await _serve_controller().get_http_config.remote()
    route_prefix = await route_prefix_from_serve()
    if not route_prefix or not http.host:
        return None
    folder = Path(ray._private.worker.global_worker.node.get_sockets_dir_path())  # type: ignore[union-attr]
    name = SocketName(app=serve.get_replica_context().app_name, host=http.host, port=http.port, folder=folder)
    return ListenerOptions(socket=name, route_prefix=route_prefix, http=http)


async def route_prefix_from_serve() -> str | None:
    """Return the application's `route_prefix`, which is None if it is not to be served over HTTP."""
    app = serve.get_replica_context().app_name
    endpoints = await asyncio.wait_for(_serve_controller().get_all_endpoints.remote(), SERVE_CALL_SECONDS)
    return next((endpoint["route"] for deployment, endpoint in endpoints.items() if deployment.app_name == app), None)


async def address_from_serve() -> dict[str, Any]:
    """Return the `host` and `port` of the Serve config."""
    http: HTTPOptions = await asyncio.wait_for(_serve_controller().get_http_config.remote(), SERVE_CALL_SECONDS)
    return {"host": http.host, "port": http.port}


def _serve_controller() -> Any:
    return serve.context._get_global_client()._controller  # type: ignore[union-attr]


class Listener:
    """Serves `app` from `start` until `stop`."""

    _socket: SharedSocket
    _serving: asyncio.Task[None]

    def __init__(self, app: ASGIApp, options: ListenerOptions) -> None:
        self.is_leaving = False  # Once set, `/-/healthz` tells a load balancer to call elsewhere.
        self.route_prefix = options.route_prefix
        self.socket_name = options.socket
        self._app = app
        http = options.http
        self._request_seconds = http.request_timeout_s or None
        config = uvicorn.Config(
            self._handle,
            interface="asgi3",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            backlog=BACKLOG,
            root_path=http.root_path,
            timeout_keep_alive=http.keep_alive_timeout_s,
            timeout_lame_duck=LAME_DUCK_SECONDS,
            ssl_keyfile=http.ssl_keyfile,
            ssl_certfile=http.ssl_certfile,
            ssl_keyfile_password=http.ssl_keyfile_password,
            ssl_ca_certs=http.ssl_ca_certs,
        )
        config.load()
        self._server = _EmbeddedServer(config)

    async def start(self) -> None:
        self._socket = await asyncio.to_thread(SharedSocket.open, self.socket_name)
        if sys.platform == "linux":
            # Each connection inherits this option, with which the kernel ends one whose client stops reading.
            milliseconds = int(1000 * limits.UNREAD_SECONDS)
            self._socket.listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        self._serving = background(self._server.serve([self._socket.listening.dup()]))

    async def stop(self) -> None:
        """Accept no more connections, and finish the requests that are open."""
        self.is_leaving = True
        for accepting in self._server.servers:
            accepting.close()
        self._socket.close()
        self._server.should_exit = True
        await self._serving

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run one request. As under Serve's proxy, it is cancelled if its client leaves or its time is up."""
        if own_response := self._own_response(scope["path"].removeprefix(scope["root_path"])):
            await own_response(scope, receive, send)
            return
        scope["root_path"] += self.route_prefix.rstrip("/")
        exchange = _Exchange(scope, receive, send)
        try:
            async with asyncio.timeout(self._request_seconds) as exchange.deadline:
                await self._app(scope, exchange.receive, exchange.send)
        except TimeoutError:
            if not exchange.deadline.expired():
                raise
            if not exchange.has_responded:
                await PlainTextResponse("The request took longer than request_timeout_s.", 408)(scope, receive, send)
        finally:
            exchange.close()

    def _own_response(self, path: str) -> Response | None:
        """Answer the paths that are not the application's."""
        prefix = self.route_prefix.rstrip("/")
        if path == "/-/healthz":
            return PlainTextResponse("draining", 503) if self.is_leaving else PlainTextResponse("success")
        if path == "/-/routes":
            return JSONResponse({self.route_prefix: self.socket_name.app})
        if not f"{path}/".startswith(f"{prefix}/"):
            return PlainTextResponse(f"This path is not found. Muntin's routes are under {prefix}.", 404)
        return None


class _Exchange:
    """Passes on one request's messages. It adds `x-request-id`, and ends the `deadline` when the client disconnects."""

    deadline: asyncio.Timeout

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.has_responded = False
        self._receive = receive
        self._send = send
        self._watching: asyncio.Task[None] | None = None
        given_ids = [value for name, value in scope["headers"] if name == b"x-request-id"]
        self._id = given_ids[0] if given_ids else str(uuid.uuid4()).encode()

    async def receive(self) -> Message:
        message = await self._receive()
        if not message.get("more_body") and self._watching is None:
            self._watching = asyncio.create_task(self._watch())
        return message

    async def send(self, message: Message) -> None:
        if not self.has_responded:
            self.has_responded = True
            message["headers"] = [*message["headers"], (b"x-request-id", self._id)]
        await self._send(message)

    def close(self) -> None:
        if self._watching:
            self._watching.cancel()

    async def _watch(self) -> None:
        await self._receive()  # After the body, the only message is that the connection is done with.
        with suppress(RuntimeError):  # It has expired by itself.
            self.deadline.reschedule(0)


class _EmbeddedServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave the process's signals to Ray."""
        yield
