"""The streaming calls between Muntin's processes, over real connections."""

import asyncio
import pickle
import struct
from contextlib import aclosing
from dataclasses import replace

import pytest

from workers.rpc import link, server
from workers.rpc.client import CallFailed, PeerLost, RpcClient
from workers.rpc.server import RpcServer


class Service:
    """Yields the items of a list. "wait" waits for `go`, and an exception's class is raised."""

    def __init__(self):
        self.calls, self.go, self.cancelled = [], asyncio.Event(), asyncio.Event()
        self.server = RpcServer(self.answer)

    async def answer(self, items):
        self.calls.append(items)
        try:
            for item in items:
                if item == "wait":
                    await self.go.wait()
                elif isinstance(item, type):
                    raise item("a secret")
                else:
                    yield item
        except asyncio.CancelledError:
            self.cancelled.set()
            raise


def run(scenario):
    async def connected():
        service = Service()
        async with asyncio.timeout(60):
            await scenario(service, await RpcClient.connect(await service.server.listen("127.0.0.1")))

    asyncio.run(connected())


async def collect(items):
    return [item async for item in items]


def test_concurrent_calls_each_get_their_own_items_in_order_whatever_their_size():
    async def scenario(service, client):
        calls = [[(call, index) for index in range(call)] for call in range(50)] + [[b"x" * 5_000_000, 1]]
        assert await asyncio.gather(*(collect(client.stream(call)) for call in calls)) == calls

    run(scenario)


@pytest.mark.parametrize("error", [KeyError, BaseException, asyncio.CancelledError])
def test_a_failed_call_names_only_the_type_of_its_error_and_leaves_the_connection_usable(error):
    async def scenario(service, client):
        with pytest.raises(CallFailed, match=f"^{error.__name__}$"):
            await collect(client.stream([1, error]))
        assert await collect(client.stream([2])) == [2]

    run(scenario)


@pytest.mark.parametrize("how", ["closes the stream", "disconnects"])
def test_a_call_is_cancelled_when_its_caller(how):
    async def scenario(service, client):
        async with aclosing(client.stream([1, "wait"])) as items:
            await anext(items)
            await items.aclose() if how == "closes the stream" else client.close()
            await service.cancelled.wait()
        assert len(service.calls) == 1

    run(scenario)


def test_both_sides_give_up_on_a_peer_that_has_fallen_silent(monkeypatch):
    async def scenario(service, client):
        items = client.stream([1, "wait"])
        await anext(items)
        client._transport.pause_reading()
        client._flush = lambda: None
        await service.cancelled.wait()
        with pytest.raises(PeerLost):
            await anext(items)
        assert not client.usable

    monkeypatch.setattr(link, "HEARTBEAT_SECONDS", 0.02)
    run(scenario)


def test_a_call_that_waits_longer_than_the_silence_limit_is_kept_alive_by_heartbeats(monkeypatch):
    async def scenario(service, client):
        beats, beat = [], client._beat

        def count():
            beats.append(beat())
            if len(beats) > 3 * link.SILENT_HEARTBEATS:
                service.go.set()

        client._beat = count
        assert await collect(client.stream(["wait", 1])) == [1]

    monkeypatch.setattr(link, "HEARTBEAT_SECONDS", 0.005)
    run(scenario)


def test_a_leaving_server_finishes_its_calls_and_sends_new_ones_elsewhere(monkeypatch):
    async def scenario(service, client):
        items = client.stream([1, "wait", 2])
        await anext(items)
        leaving = asyncio.create_task(service.server.leave())
        while client.usable:
            await asyncio.sleep(0)
        with pytest.raises(PeerLost):
            await RpcClient.connect(service.server.endpoint)
        assert not leaving.done()
        service.go.set()
        assert await collect(items) == [2]
        await leaving

    monkeypatch.setattr(server, "LEAVING_SECONDS", 0)
    run(scenario)


def test_neither_side_reads_a_message_from_a_peer_without_its_secret():
    async def scenario(service, client):
        endpoint = service.server.endpoint
        reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
        frame = pickle.dumps([(link.Verb.CALL.value, 1, [1])])
        writer.write(bytes(server.SECRET_BYTES) + struct.pack("<Q", len(frame)) + frame)
        assert await reader.read() == b""
        writer.close()
        with pytest.raises(PeerLost):
            await RpcClient.connect(replace(endpoint, server_secret=bytes(server.SECRET_BYTES)))
        assert not service.calls and "secret" not in repr(endpoint)

    run(scenario)
