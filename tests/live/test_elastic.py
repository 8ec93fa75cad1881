"""Caches and replicas that follow demand, on a real cluster, with transformers as the judge of every reply."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from tests.support import oracle
from tests.support.client import PATIENCE, wait_for
from tests.support.models import tokens

PROMPT = 192


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("llama")


@pytest.fixture
def client(ray, folder):
    """One device, which either model's default cache would fill."""
    keys = {"model": str(folder), "dtype": "float32", "max_model_len": 256, "max_running_requests": 32}
    client = ray.deploy({"cpu_device_memory": "24MiB", "models": [{"name": name} | keys for name in "ab"]})
    client.load("a", "b")
    return client


def full_tokens(client, model):
    return client.cache(model)["geometry"]["num_tokens"]


def go_round_until_cached(client, folder, model, working_set):
    """Send a working set round and round until over 90% of one round is cached. Every round has the same replies."""
    prompts = [tokens(PROMPT + 1, seed=f"{model} {index}") for index in range(int(working_set) // PROMPT)]
    deadline = time.monotonic() + PATIENCE
    rounds = []
    while True:
        replies = [client.complete(model, prompt, count=2) for prompt in prompts]
        rounds.append([reply["choices"][0]["token_ids"] for reply in replies])
        if sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies) > 0.9 * working_set:
            break
        assert time.monotonic() < deadline
    for index, prompt in enumerate(prompts):
        for reply in {tuple(each[index]) for each in rounds}:
            oracle.check(folder, prompt, list(reply))


def assert_ledger_matches_the_engines(client, fixed_bytes):
    def matches():
        caches = sum(client.cache(model)["replicas"][0]["geometry"]["bytes"] for model in "ab")
        (device,) = client.get("/v1/cluster")["devices"]
        assert device["used_bytes"] <= device["memory_bytes"]
        return (device["used_bytes"], device["in_transit_bytes"]) == (fixed_bytes + caches, 0)

    wait_for(matches)


def test_models_take_turns_at_most_of_the_cache_even_if_the_controller_dies_in_a_move(client, ray, folder):
    total = full_tokens(client, "a") + full_tokens(client, "b")
    (device,) = client.get("/v1/cluster")["devices"]
    fixed_bytes = device["used_bytes"] - sum(client.cache(model)["geometry"]["bytes"] for model in "ab")
    workers = {model: client.model(model)["replicas"][0]["pids"] for model in "ab"}
    assert 0.4 * total < full_tokens(client, "a") < 0.6 * total
    with ray.holding_streams():
        stream = client.stream("b", tokens(20, seed=0), 40).begun()
        fault = ray.faults / f"{workers['a'][0]}.apply"  # By then, the other model has shrunk.
        fault.write_text(json.dumps([[client.get("/v1/cluster")["controller"]["pid"], signal.SIGKILL]]))
        since = time.time()
        go_round_until_cached(client, folder, "a", 0.7 * total)
        (undone,) = wait_for(lambda: client.events("not_rebalanced", since))
        assert "the controller restarted" in undone["message"] and full_tokens(client, "a") < 0.6 * total
        assert_ledger_matches_the_engines(client, fixed_bytes)
        go_round_until_cached(client, folder, "a", 0.7 * total)
    stream.check(folder)

    go_round_until_cached(client, folder, "b", 0.7 * total)
    assert_ledger_matches_the_engines(client, fixed_bytes)
    assert full_tokens(client, "b") > 0.65 * total
    for model in "ab":
        report = client.cache(model)
        assert (report["elastic"], report["revision"], report["config_drift"]) == (True, 0, {})
        assert report["replicas"][0]["demand"]["full"]["evicted_pages"] > 0
        assert client.model(model)["replicas"][0]["pids"] == workers[model]


@pytest.mark.slow
def test_a_burst_adds_a_replica_and_quiet_removes_it_with_no_failed_request(ray, folder):
    model = {"name": "m", "model": str(folder), "dtype": "float32", "max_running_requests": 2, "max_replicas": 2}
    client = ray.deploy({"cpu_devices": 2, "models": [model | {"speculative_config": "off"}]})
    client.load("m")
    seeds = count()
    streams = []

    def send_until(condition, pause=0.0):
        while not condition():
            streams.append(stream := client.stream("m", tokens(10, next(seeds)), 100))
            stream.finish()
            time.sleep(pause)

    deadline = time.monotonic() + PATIENCE
    with ThreadPoolExecutor(16) as pool:
        burst = lambda: len({each.replica for each in streams} - {None}) == 2 or time.monotonic() > deadline  # noqa: E731
        for user in [pool.submit(send_until, burst) for _ in range(16)]:
            user.result()
    assert "from 1 to 2 replicas" in client.events("scaled_up")[-1]["message"]
    assert len(client.model("m")["replicas"]) == 2
    send_until(lambda: len(client.model("m")["replicas"]) == 1 or time.monotonic() > deadline + PATIENCE, pause=0.3)
    assert len(client.model("m")["replicas"]) == 1
    assert "from 2 to 1 replicas" in client.events("scaled_down")[-1]["message"]
    for stream in streams[:: len(streams) // 20]:
        stream.check(folder)
