"""One short pass over a real cluster, which is part of `make test`. The other live tests go into each topic."""

import os
import signal

import pytest

from tests.support.api import QUESTION
from tests.support.models import SMOLLM, tokens
from tests.support.ray_cluster import is_running

pytestmark = pytest.mark.smoke

SHARDED = "sharded"


@pytest.fixture
def folder(tiny):
    return tiny("gemma3")


@pytest.fixture
def client(ray, folder):
    """Two devices, and two models that cannot be loaded together: one of them needs both devices."""
    sharded = {"name": SHARDED, "model": str(folder), "dtype": "float32", "tensor_parallel_size": 2, "num_tokens": 8192}
    return ray.deploy({"cpu_devices": 2, "models": [{"model": SMOLLM}, sharded]})


def begin_streams(client):
    streams = [client.stream(SHARDED, tokens(100, seed), 60, temperature=seed % 2, seed=seed) for seed in range(4)]
    return [stream.begun() for stream in streams]


def test_a_chat_loads_its_model_and_is_answered(client):
    client.unload(SMOLLM)
    reply = client.post("/v1/chat/completions", model=SMOLLM, messages=QUESTION, temperature=0)
    (choice,) = reply["choices"]
    assert "Paris" in choice["message"]["content"]
    assert choice["finish_reason"] == "stop"


def test_a_model_that_needs_every_device_evicts_the_other(client):
    (evicted,) = client.load_only(SMOLLM)[0]["replicas"]
    client.complete(SHARDED, [1])
    assert client.states() == {SMOLLM: "unloaded", SHARDED: "ready"}
    assert f"evicts {SMOLLM}" in client.events("placed")[-1]["message"]
    assert not any(map(is_running, evicted["pids"]))


def test_a_rebuild_under_running_streams_changes_no_token(client, ray, folder):
    client.load(SHARDED)
    with ray.holding_streams():
        streams = begin_streams(client)
        report = client.resize(SHARDED, num_tokens=4096)
    (replica,) = report["replicas"]
    assert (report["status"], replica["geometry"]["num_tokens"], replica["running"]) == ("ok", 4096, len(streams))
    for stream in streams:
        stream.check(folder)


def test_streams_finish_with_the_same_tokens_when_a_rank_is_killed(client, ray, folder):
    (replica,) = client.load(SHARDED)[0]["replicas"]
    with ray.holding_streams():
        streams = begin_streams(client)
        os.kill(replica["pids"][1], signal.SIGKILL)
    for stream in streams:
        stream.check(folder)
    assert not any(map(is_running, replica["pids"]))
    assert f"{replica['id']} is lost" in client.events("lost")[-1]["message"]
