"""Node agents are stopped, an unload meets a load, and groups keep crashing; the controller carries on."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.client import PATIENCE, wait_for
from tests.support.models import tokens
from tests.support.ray_cluster import is_running, kill_family
from tests.support.signals import signalled

NEVER = 10 * PATIENCE
"""A `hang_timeout` that no test outlasts, so a call that waited for a stopped process would fail its test."""


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("llama")


def config(folder, hang_timeout, **keys):
    """Two models, each of which needs a whole node."""
    model = {"model": str(folder), "dtype": "float32", "tensor_parallel_size": 2}
    return {
        "cpu_devices": 2,
        "hang_timeout": hang_timeout,
        "models": [{"name": "a"} | model | keys, {"name": "b"} | model],
    }


def node_states(client):
    return {node["id"]: node["state"] for node in client.get("/v1/cluster")["nodes"]}


def node_of(client, model):
    (node,) = {device["node"] for device in client.get("/v1/cluster")["devices"] if model in device["models"]}
    return node


def agent_on(ray, node):
    (pid,) = (a["pid"] for a in ray.actors() if (a["class_name"], a["node_id"]) == ("NodeAgent", node))
    return pid


@pytest.mark.slow
def test_a_silent_agent_is_named_and_ended_with_its_workers_and_its_group_is_placed_again(ray, folder):
    client = ray.deploy(config(folder, hang_timeout=5, pinned=True))
    (replica,) = client.model("a")["replicas"]
    node = node_of(client, "a")
    agent = agent_on(ray, node)
    since = time.time()
    with signalled("SIGSTOP", agent, replica["pids"][1]):
        stream = client.stream("a", tokens(30, seed=0), 20)
        (event,) = wait_for(lambda: client.events("silent", since))
        assert node[:8] in event["message"]
        wait_for(lambda: client.events("rejoined", since))
        assert not any(map(is_running, [agent, *replica["pids"]]))
    stream.check(folder)
    assert client.model("a")["replicas"][0]["id"] != replica["id"]
    assert node_states(client) == {node: "ready"}
    wait_for(lambda: len(ray.claims()) == 2)


def test_groups_that_keep_crashing_after_a_token_are_started_later_each_time(ray, folder):
    client = ray.deploy(config(folder, hang_timeout=5, pinned=True))
    client.load("a")  # This forgets any earlier crashes.
    since = time.time()
    for _ in range(3):
        client.complete("a", tokens(10, seed=0), count=1)
        (replica,) = client.model("a")["replicas"]
        os.kill(replica["pids"][0], signal.SIGKILL)
        wait_for(lambda gone=replica["id"]: gone in "".join(each["message"] for each in client.events("lost", since)))
    client.complete("a", tokens(10, seed=0), count=1)
    lost, placed = client.events("lost", since), client.events("placed", since)
    waits = [start["time"] - end["time"] for end, start in zip(lost, placed, strict=True)]
    assert waits[1] >= 2 and waits[2] >= 4
    assert len(client.events("backoff", since)) == 2


def test_an_unload_during_a_load_wins_and_the_load_is_a_409(ray, folder):
    client = ray.deploy(config(folder, hang_timeout=NEVER))
    client.load_only("a")
    with ThreadPoolExecutor() as pool, ray.holding_streams():
        stream = client.stream("a", tokens(30, seed=0), 20).begun()  # `b` cannot load until this has ended.
        loading = pool.submit(client.http.post, "/v1/models/load", json={"model": "b"})
        wait_for(lambda: client.model("b")["replicas"])
        assert client.unload("b")[0]["state"] == "unloaded"
        refusal = loading.result()
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (409, "model_unloaded")
    stream.check(folder)
    wait_for(lambda: client.states()["a"] == "unloaded")
    assert client.states()["b"] == "unloaded"


@pytest.fixture
def with_a_joining_node(ray, folder):
    """The client of a cluster with a second node, whose agent cannot start until the test removes `joining`."""
    client = ray.deploy(config(folder, hang_timeout=NEVER))
    client.load_only()
    (ray.faults / "joining").touch()
    ray.add_node(cpus=2)
    yield client
    (ray.faults / "joining").unlink(missing_ok=True)
    kill_family(ray.nodes.pop())
    wait_for(lambda: len(node_states(client)) == 1)


def test_neither_a_joining_node_nor_a_stopped_agent_holds_up_a_load_or_dry_run_elsewhere(with_a_joining_node, ray):
    client = with_a_joining_node
    wait_for(lambda: sorted(node_states(client).values()) == ["joining", "ready"])
    client.load("a")
    assert sorted(node_states(client).values()) == ["joining", "ready"]
    (ray.faults / "joining").unlink()
    wait_for(lambda: list(node_states(client).values()) == ["ready", "ready"])

    head = node_of(client, "a")
    with ThreadPoolExecutor() as pool, signalled("SIGSTOP", agent_on(ray, head)):
        unloading = pool.submit(client.unload, "a")
        wait_for(lambda: client.states()["a"] == "draining")
        client.complete("b", tokens(10, seed=0))
        assert client.resize("b", num_tokens=4096, dry_run=True)["status"] == "dry_run"
        wait_for(lambda: node_states(client)[head] == "lagging")
        assert not unloading.done()
    assert unloading.result()[0]["state"] == "unloaded"
    assert node_states(client)[head] == "ready"
    client.unload("b")
