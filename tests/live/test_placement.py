"""Four devices, and more models than they can hold."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.client import completion, wait_for
from tests.support.ray_cluster import is_running


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    truncated = shutil.copytree(tiny("gpt2"), tmp_path_factory.mktemp("broken") / "truncated")
    (truncated / "model.safetensors").write_bytes((truncated / "model.safetensors").read_bytes()[:-100])
    return {"good": str(tiny("llama")), "truncated": str(truncated)}


def config(folders, pinned=()):
    tp_sizes = {"A": 2, "B": 2, "C": 2, "one": 1, "two": 1, "all": 4, "too wide": 5}
    models = [
        {"name": name, "model": folders["good"], "tensor_parallel_size": tp_size, "pinned": name in pinned}
        for name, tp_size in tp_sizes.items()
    ]
    models.append({"name": "truncated", "model": folders["truncated"], "tensor_parallel_size": 2})
    models.append({"name": "missing", "model": folders["good"] + "-gone"})
    return {"cpu_devices": 4, "models": models}


@pytest.fixture
def client(ray, folders):
    return ray.deploy(config(folders))


def loaded(client):
    return {name for name, state in client.states().items() if state == "ready"}


def seats(client, name):
    return [(replica["devices"], replica["pids"]) for replica in client.model(name)["replicas"]]


@pytest.mark.parametrize(("used", "other"), ["AB", "BA"])
def test_the_model_used_longest_ago_is_evicted_and_the_other_is_untouched(client, used, other):
    client.load_only("A", "B")
    client.complete(used, [1])
    client.cache(other)  # looking is not using
    kept, (_, evicted_pids) = seats(client, used), seats(client, other)[0]
    client.load("C")
    assert loaded(client) == {used, "C"}
    assert not any(map(is_running, evicted_pids))
    assert f"evicts {other}" in client.events("placed")[-1]["message"]

    since = time.time()
    for name in (used, "C") * 3:
        client.complete(name, [1])
    assert not client.events("evicted", since)
    assert seats(client, used) == kept


def test_a_model_that_cannot_load_is_a_503_with_the_cause_and_costs_nobody_a_place(client):
    client.load_only("B", "C")
    before = seats(client, "B"), seats(client, "C")
    for name, cause, worth_retrying in [
        ("truncated", "is truncated", False),
        ("missing", "is not a folder", False),
        ("too wide", "no node has more than 4", True),  # a wider node may join
    ]:
        response = client.http.post("/v1/models/load", json={"model": name})
        assert (response.status_code, int(response.headers.get("retry-after", 0)) > 0) == (503, worth_retrying)
        assert cause in response.json()["error"]["message"]
        assert client.model(name)["state"] == "failed" and cause in client.model(name)["error"]
    response = client.http.post("/v1/completions", json=completion("too wide", [1], 1, stream=True))
    assert (response.status_code, "retry-after" in response.headers) == (503, True)
    assert (seats(client, "B"), seats(client, "C")) == before


def test_after_unloading_everything_no_claim_or_memory_is_left(client, ray):
    client.load_only("B", "C")
    pids = [pid for name in "BC" for _, group in seats(client, name) for pid in group]
    wait_for(lambda: len(ray.claims()) == 4)
    client.unload(*client.states())
    assert [device["used_bytes"] for device in client.get("/v1/cluster")["devices"]] == [0] * 4
    assert not any(map(is_running, pids))
    wait_for(lambda: not ray.claims())


def test_ray_reports_no_crash_for_ranks_that_were_evicted_or_unloaded(client, ray):
    client.load_only("A", "one")
    pids = [pid for name in ("A", "one") for _, group in seats(client, name) for pid in group]
    client.unload("one")
    client.load("all")
    for pid in pids:
        assert wait_for(lambda pid=pid: ray.exit_type(pid)).startswith("INTENDED")


def test_concurrent_first_requests_share_one_load_and_rivals_take_turns(client):
    client.load_only("all")
    since = time.time()
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda name: [client.complete(name, [1], 20) for _ in range(5)], ["all", "A"] * 4)
        assert sum(map(len, replies)) == 40
    assert 1 <= len(client.events("placed", since)) <= 4


def test_an_eviction_lets_running_requests_finish(client, ray):
    client.load_only("all")
    with ThreadPoolExecutor() as pool, ray.holding_streams():
        stream = client.stream("all", [1], 50).begun()
        since = time.time()
        rival = pool.submit(client.complete, "A", [1])
        wait_for(lambda: [replica["state"] for replica in client.model("all")["replicas"]] == ["draining"])
        assert stream.is_alive()
    rival.result()
    stream.finish()
    assert [event["model"] for event in client.events("placed", since)] == ["A"]
    assert not client.events("lost", since)


@pytest.mark.slow
def test_fewer_evictions_beat_recency_and_a_pin_beats_both(client, ray, folders):
    client.unload(*client.states())
    client.load("one", "two", "A")
    client.complete("A", [1])
    client.load("B")
    assert loaded(client) == {"one", "two", "B"}

    before = seats(client, "B")
    args, needed = config(folders, pinned=["B"]), {"one", "two", "B", "C", "all"}  # each is a replica to restart
    ray.deploy(args | {"models": [model for model in args["models"] if model["name"] in needed]})
    client.load("C")
    assert loaded(client) == {"B", "C"}
    assert seats(client, "B") == before
    refusal = client.http.post("/v1/models/load", json={"model": "all"})
    assert refusal.status_code == 503 and "the pinned models 'B'" in refusal.text
    assert client.http.post("/v1/models/unload", json={"model": "B"}).status_code == 409
