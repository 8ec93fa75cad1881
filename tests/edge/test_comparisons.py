"""The client and the arithmetic of the benchmarks that compare checkouts."""

import argparse
import asyncio
from pathlib import Path

import pytest

from benchmarks.comparison import compare
from benchmarks.connection import KeptConnection, Response, encode
from benchmarks.request_path import steady_gaps


def exchange(replies, requests):
    """Send `requests` on one connection, to a server that answers each head with the next of `replies`."""

    async def answer(reader, writer):
        for reply in replies:
            await reader.readuntil(b"\r\n\r\n")
            writer.write(reply)
        await writer.drain()
        writer.write_eof()
        await finished.wait()
        writer.close()

    async def run():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            try:
                with await KeptConnection.open(server.sockets[0].getsockname()[1]) as connection:
                    return [await connection.send(request) for request in requests]
            finally:
                finished.set()

    finished = asyncio.Event()
    return asyncio.run(run())


def test_one_connection_carries_streamed_and_whole_responses():
    chunked = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n1\r\nc\r\n0\r\n\r\n"
    whole = b"HTTP/1.1 404 Not Found\r\nContent-Length: 2\r\n\r\nno"
    responses = exchange([chunked, whole], [encode("/one"), encode("/two")])
    assert [(each.status, each.body, len(each.arrivals)) for each in responses] == [(200, b"abc", 1), (404, b"no", 1)]


def test_a_refusal_is_read_although_the_body_is_not():
    refusal = b"HTTP/1.1 429 Too Many Requests\r\nContent-Length: 0\r\n\r\n"
    (response,) = exchange([refusal], [encode("/", b"x" * 30_000_000)])
    assert response.status == 429


def test_a_response_that_is_cut_off_is_an_error():
    with pytest.raises(ConnectionResetError):
        exchange([b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"], [encode("/")])


def test_gaps_count_only_while_every_stream_is_decoding():
    early = Response(sent=0, arrivals=[1, 10, 12, 15, 20], seconds=20)
    late = Response(sent=0, arrivals=[10, 14, 19, 40], seconds=40)
    assert sorted(steady_gaps([[early], [late]])) == [2, 3, 4, 5]


def test_sources_take_turns_and_the_table_gives_medians_and_their_ratio(capsys):
    speeds = {"old": iter([10, 90, 20]), "new": iter([50, 70, 60])}
    order = []

    def measure(folder):
        order.append(folder.name)
        yield "speed", next(speeds[folder.name])

    compare(argparse.Namespace(sources=[(name, Path(name)) for name in speeds], rounds=3, json=None), measure)
    assert order == ["old", "new", "new", "old", "old", "new"]
    assert capsys.readouterr().out.splitlines()[-1].split() == ["speed", "20.00", "60.00", "3.00"]
