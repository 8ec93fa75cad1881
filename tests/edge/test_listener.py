"""The gateway's own HTTP server and its shared socket, over real connections and without Ray."""

import asyncio
import json
import socket
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
from ray.serve.config import HTTPOptions

from cluster import shared_socket
from cluster.http.listener import Listener, ListenerOptions
from cluster.serving import limits
from cluster.serving.messages import Choice, PartKind, ReplyPart
from cluster.shared_socket import SharedSocket, SocketName
from tests.support.gateway import Handle, gateway
from tests.support.ray_cluster import ROOT, free_port

BODY = {"model": "m", "prompt": "Hi"}


@pytest.fixture
def name():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # A Unix socket's path must be short.
        yield SocketName(app="muntin", host="127.0.0.1", port=free_port(), folder=Path(folder))


class Slow(Handle):
    """A deployment that answers once `go` is set."""

    def __init__(self):
        super().__init__()
        self.asked, self.go, self.ended = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def stream(self, message):
        self.asked.set()
        try:
            await self.go.wait()
            yield self.items[0]
        finally:
            self.ended.set()


@asynccontextmanager
async def listening(name, handle, route_prefix="/", **http_options):
    listener = Listener(gateway(handle), ListenerOptions(name, route_prefix, HTTPOptions(**http_options)))
    await listener.start()
    async with asyncio.timeout(60), httpx.AsyncClient(base_url=f"http://127.0.0.1:{name.port}", timeout=60) as http:
        yield listener, http
    if not listener.is_leaving:
        await listener.stop()


@pytest.mark.parametrize("root_path", ["", "/behind"])
def test_routes_are_under_the_route_prefix_and_serves_own_paths_are_answered(name, root_path):
    async def scenario():
        async with listening(name, Handle(), route_prefix="/llm", root_path=root_path) as (_, http):
            reply = await http.post("/llm/v1/completions", json=BODY, headers={"x-request-id": "mine"})
            assert (reply.json()["choices"][0]["text"], reply.headers["x-request-id"]) == ("Hi", "mine")
            assert (await http.get("/llm/v1/models")).headers["x-request-id"]
            assert [(await http.get(path)).status_code for path in ("/v1/models", "/llmx/v1/models")] == [404, 404]
            assert (await http.get("/-/healthz")).text == "success"
            assert (await http.get("/-/routes")).json() == {"/llm": "muntin"}

    asyncio.run(scenario())


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_is_cancelled_when_its_client_leaves(name, stream, caplog):
    async def scenario():
        async with listening(name, handle := Slow()) as (_, http):
            asking = asyncio.create_task(http.post("/v1/completions", json=BODY | {"stream": stream}))
            await handle.asked.wait()
            asking.cancel()
            await handle.ended.wait()
            assert 'outcome="cancelled"} 1.0' in (await http.get("/metrics")).text

    asyncio.run(scenario())
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has TCP_USER_TIMEOUT")
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_is_dropped_and_does_not_keep_the_gateway_from_stopping(name, stream, monkeypatch):
    class Wordy(Slow):
        async def stream(self, message):
            self.asked.set()
            for _ in range(30):
                choice = Choice(0, [ReplyPart(PartKind.TEXT, "x" * (1 << 20))])
                yield replace(self.items[0], choices=[choice], last=False)
            yield self.items[0]

    async def scenario():
        body = json.dumps(BODY | {"stream": stream}).encode()
        async with listening(name, handle := Wordy()) as (listener, _):
            with socket.create_connection((name.host, name.port), timeout=30) as deaf:
                deaf.sendall(b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
                await handle.asked.wait()
                await listener.stop()
                with pytest.raises(ConnectionResetError):
                    while deaf.recv(1 << 20):
                        pass

    monkeypatch.setattr(limits, "UNREAD_SECONDS", 0.5)
    asyncio.run(scenario())


def test_serves_request_timeout_is_followed(name):
    async def scenario():
        async with listening(name, handle := Slow(), request_timeout_s=0.05) as (_, http):
            assert (await http.post("/v1/completions", json=BODY)).status_code == 408
            await handle.ended.wait()

    asyncio.run(scenario())


def test_a_gateway_that_stops_finishes_its_requests_and_frees_the_port(name):
    async def scenario():
        async with listening(name, handle := Slow()) as (listener, http):
            asking = asyncio.create_task(http.post("/v1/completions", json=BODY))
            await handle.asked.wait()
            stopping = asyncio.create_task(listener.stop())
            await asyncio.sleep(0)
            with pytest.raises(httpx.ConnectError):
                await http.get("/-/healthz")
            handle.go.set()
            assert (await asking).status_code == 200
            await stopping

    asyncio.run(scenario())


def test_a_connection_that_was_made_to_one_holder_of_a_socket_waits_for_the_next(name):
    script = f"""
from pathlib import PosixPath
from cluster.shared_socket import SharedSocket, SocketName
print(SharedSocket.open({name!r}), flush=True)
input()
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as first:
        first.stdout.readline()
        client = socket.create_connection((name.host, name.port))
        second = SharedSocket.open(name)
        first.kill()
    with client, second.listening.accept()[0] as accepted:
        assert accepted.getpeername() == client.getsockname()
    second.close()
    SharedSocket.open(name).close()  # The dead holder's file is no obstacle.


def test_another_application_does_not_get_the_socket(name, monkeypatch):
    monkeypatch.setattr(shared_socket, "BIND_ATTEMPTS", 1)
    held = SharedSocket.open(name)
    with pytest.raises(OSError, match=f"cannot listen on host '127.0.0.1', port {name.port}"):
        SharedSocket.open(name._replace(app="another"))
    held.close()
