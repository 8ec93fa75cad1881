"""Ranks, nodes and the controller fail; clients do not notice."""

import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from tests.support.cases import sampled
from tests.support.client import completion, wait_for, without_traffic
from tests.support.models import tokens
from tests.support.ray_cluster import is_running, kill_family

REPLY = 100


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("gemma3")


def config(folder, **keys):
    model = {"name": "m", "model": str(folder), "dtype": "float32", "tensor_parallel_size": 2, "pinned": True}
    return {"cpu_devices": 2, "hang_timeout": 5, "models": [model | keys]}


@pytest.fixture
def client(ray, folder):
    return ray.deploy(config(folder))


@pytest.fixture
def short_of_a_node(ray, folder):
    """The client of a model whose second replica has no room. A node that the test adds is removed afterwards."""
    client = ray.deploy(config(folder, replicas=2))
    yield client
    while len(ray.nodes) > 1:
        kill_family(ray.nodes.pop())
    wait_for(lambda: len(client.get("/v1/cluster")["devices"]) == 2)


def sixteen_streams(client):
    streams = [client.stream("m", tokens(30, seed), REPLY, temperature=seed % 2, seed=seed) for seed in range(16)]
    return [stream.begun() for stream in streams]


@pytest.mark.parametrize(
    ("rank", "fault"), sampled(product([0, 1], ["SIGKILL", "SIGSTOP"]), [(0, "SIGKILL"), (1, "SIGSTOP")])
)
def test_streams_finish_with_the_same_tokens_when_a_rank_dies_or_hangs(client, ray, folder, rank, fault):
    (replica,) = client.model("m")["replicas"]
    with ray.holding_streams():
        streams = sixteen_streams(client)
        os.kill(replica["pids"][rank], getattr(signal, fault))
        assert sum(len(stream.tokens) < REPLY for stream in streams) == 16
    for stream in streams:
        stream.check(folder)
    assert not any(map(is_running, replica["pids"]))
    assert f"{replica['id']} is lost: rank {rank}" in client.events("lost")[-1]["message"]


def test_killing_the_controller_under_load_fails_no_request_and_forgets_nothing(client, ray, folder):
    with ray.holding_streams():
        streams = sixteen_streams(client)
        pid = client.get("/v1/cluster")["controller"]["pid"]
        os.kill(pid, signal.SIGKILL)
        for seed in range(10):
            client.complete("m", tokens(10, seed))
            assert client.is_healthy()
        client.get("/v1/cluster")  # the streams stay open until the controller is back
    for stream in streams:
        stream.check(folder)

    before = client.get("/v1/cluster")
    os.kill(before["controller"]["pid"], signal.SIGKILL)
    after = client.get("/v1/cluster")
    assert len({pid, before["controller"]["pid"], after["controller"]["pid"]}) == 3
    assert after["devices"] == before["devices"]
    assert without_traffic(after["models"]) == without_traffic(before["models"])
    assert after["events"][:-1] == before["events"][-len(after["events"]) + 1 :]


@pytest.mark.slow
def test_a_node_that_joins_takes_a_waiting_replica_and_turns_follow_their_conversation(short_of_a_node, ray):
    client = short_of_a_node
    assert "its own other replicas" in wait_for(lambda: client.model("m")["error"])
    wait_for(lambda: "{'CPU': 2}: 2 from request_resources()" in ray.run("ray", "status", f"--address={ray.address}"))

    ray.add_node(cpus=2)
    wait_for(lambda: len(client.cache("m")["replicas"]) == 2)
    system = tokens(100, seed=0)

    def converse(seed):
        history, replicas = system, []
        for turn in range(6):
            history = history + tokens(20, 100 * seed + turn + 1)
            response = client.http.post("/v1/completions", json=completion("m", history, 30))
            history += response.json()["choices"][0]["token_ids"]
            replicas.append(response.headers["x-muntin-replica"])
        return replicas

    with ThreadPoolExecutor(8) as pool:
        conversations = list(pool.map(converse, range(16)))
    assert sum(turn == turns[0] for turns in conversations for turn in turns[1:]) >= 0.9 * 16 * 5
    assert len({turns[0] for turns in conversations}) == 2

    crowd = [client.stream("m", system + tokens(5, seed), 3000) for seed in range(40)]
    assert max(Counter(stream.begun().replica for stream in crowd).values()) <= 32  # or some would have queued
    for stream in crowd:
        stream.hang_up = True
        stream.join()


@pytest.mark.slow
def test_streams_on_a_lost_node_finish_on_the_other(short_of_a_node, ray, folder):
    client = short_of_a_node
    ray.add_node(cpus=2)
    wait_for(lambda: len(client.cache("m")["replicas"]) == 2)
    with ray.holding_streams():
        streams = sixteen_streams(client)
        assert len({stream.replica for stream in streams}) == 2
        since = time.time()
        kill_family(ray.nodes.pop())
        assert sum(len(stream.tokens) < REPLY for stream in streams) == 16
    for stream in streams:
        stream.check(folder)
    wait_for(lambda: client.events("lost", since) and len(client.get("/v1/cluster")["devices"]) == 2)
