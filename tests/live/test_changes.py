"""Changing the models of a server that Serve has deployed."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from tests.support.client import wait_for
from tests.support.models import tokens
from tests.support.ray_cluster import ROOT, ray_cluster

ODD_NAME = "team/<b>'new'</b> ?#%"


def model(tiny, name, **keys):
    return {"name": name, "model": str(tiny("gemma3")), "dtype": "float32", "num_tokens": 8192} | keys


def file_of(tiny, **keys):
    return {"drain_timeout": 2, "models": [model(tiny, "kept", pinned=True), model(tiny, "changing")]} | keys


@pytest.fixture
def client(ray, tiny):
    client = ray.deploy(file_of(tiny))
    yield client
    client.http.put("/v1/config", json=file_of(tiny)).raise_for_status()
    for name in client.states().keys() - {"kept", "changing"}:
        client.http.delete(f"/v1/models/{quote(name)}").raise_for_status()


def listed(client):
    return [card["id"] for card in client.get("/v1/models")["data"]]


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def test_an_added_model_serves_idles_outlives_the_controller_and_is_removed(ray, client, tiny):
    with ray.holding_streams():
        bystander = client.stream("kept", tokens(20, seed=0), 30).begun()
        assert client.http.post("/v1/models", json=model(tiny, ODD_NAME, idle_timeout=1)).status_code == 201
        assert listed(client) == ["kept", "changing", ODD_NAME]
        client.complete(ODD_NAME, [1, 2, 3])
        wait_for(lambda: client.model(ODD_NAME)["why_unloaded"] == "it had no request for 1 s")

        os.kill(client.get("/v1/cluster")["controller"]["pid"], signal.SIGKILL)
        client.complete(ODD_NAME, [1, 2, 3])
        assert client.get("/v1/config")["models"][2] == model(tiny, ODD_NAME, idle_timeout=1)
        removed = client.http.delete(f"/v1/models/{quote(ODD_NAME)}").json()
        assert removed == {"id": ODD_NAME, "object": "model", "deleted": True}
    assert listed(client) == ["kept", "changing"]
    assert ODD_NAME not in str([device["models"] for device in client.get("/v1/cluster")["devices"]])
    assert client.http.post("/v1/completions", json={"model": ODD_NAME, "prompt": [1]}).status_code == 404
    bystander.check(tiny("gemma3"))
    assert bystander.replica == client.model("kept")["replicas"][0]["id"]


def test_streams_that_outlast_a_change_of_their_model_continue_on_its_new_replica(ray, client, tiny):
    with ray.holding_streams():
        streams = [client.stream("changing", tokens(20, seed), 30).begun() for seed in range(3)]
        changed = file_of(tiny, models=[model(tiny, "kept", pinned=True), model(tiny, "changing", num_tokens=12_288)])
        assert client.http.put("/v1/config", json=changed).json()["changed"] == ["changing"]
        client.complete("changing", [1, 2, 3])
        wait_for(lambda: client.cache("changing")["replicas"][0]["running"] == len(streams))
    for stream in streams:
        stream.check(tiny("gemma3"))
    assert client.cache("changing")["geometry"]["num_tokens"] == 12_288


def test_a_removed_model_finishes_its_streams_first(ray, client, tiny):
    client.http.put("/v1/config", json=file_of(tiny, drain_timeout=120)).raise_for_status()
    with ThreadPoolExecutor() as pool, ray.holding_streams():
        stream = client.stream("changing", tokens(20, seed=0), 30).begun()
        removing = pool.submit(client.http.delete, "/v1/models/changing")
        wait_for(lambda: listed(client) == ["kept"])
        assert not removing.done()
    assert removing.result().status_code == 200
    stream.check(tiny("gemma3"))


def test_a_wrong_change_is_refused_with_its_cause_and_changes_nothing(client, tiny, tmp_path):
    before = client.get("/v1/config")
    broken = shutil.copytree(tiny("gpt2"), tmp_path / "broken")
    (broken / "tokenizer.json").write_text("{}")
    models = [model(tiny, "good"), {"name": "broken", "model": str(broken)}, {"model": str(tmp_path / "absent")}]
    response = client.http.put("/v1/config", json=file_of(tiny, models=models))
    assert refusal(response) == (422, "model_rejected")
    first, second = response.json()["error"]["message"].splitlines()
    assert first.startswith("model 'broken': the tokenizer in") and "is not a folder" in second

    for name in (b"b.gguf", b"caf\xe9.gguf"):  # The second name is not UTF-8.
        (tmp_path / os.fsdecode(name)).write_bytes(b"GGUF")
    response = client.http.post("/v1/models", json={"model": str(tmp_path)})
    assert refusal(response) == (422, "model_rejected") and "caf" in response.text

    drafted = model(tiny, "new", pinned=True, speculative_config={"model": str(broken)})
    response = client.http.post("/v1/models", json=drafted)
    assert refusal(response) == (422, "model_rejected") and "speculative_config, drafter" in response.text

    response = client.http.post("/v1/models", json=model(tiny, "new", pined=True))
    assert response.status_code == 400 and "did you mean pinned?" in response.text
    assert refusal(client.http.post("/v1/models", json=model(tiny, "kept"))) == (409, "model_exists")
    assert refusal(client.http.put("/v1/config", json=file_of(tiny, gateways=2))) == (409, "restart_required")
    absent = file_of(tiny, keys_file=str(tmp_path / "keys.yaml"))
    assert refusal(client.http.put("/v1/config", json=absent)) == (422, "keys_rejected")
    assert refusal(client.http.delete("/v1/models/load")) == (404, "model_not_found")
    assert client.get("/v1/config") == before


@pytest.mark.slow
def test_added_models_and_rebuilt_sizes_outlive_a_redeploy_and_an_upgrade(tiny, tmp_path):
    for package in ("cluster", "kvcache", "workers"):
        shutil.copytree(ROOT / package, tmp_path / package)
    with (tmp_path / "cluster/__init__.py").open("a") as source:
        source.write("# A later version.\n")

    def check(client):
        assert listed(client) == ["kept", "changing", "new"]
        client.complete("new", [1, 2, 3])
        for name, size in (("kept", 12_288), ("new", 16_384)):
            (replica,) = wait_for(lambda name=name: client.cache(name)["replicas"])
            assert (replica["geometry"]["num_tokens"], replica["revision"]) == (size, 1)

    with ray_cluster() as ray:
        client = ray.deploy(file_of(tiny, gateways=2), "run")
        assert client.http.post("/v1/models", json=model(tiny, "new", pinned=True)).status_code == 201
        assert all("new" in listed(client) for _ in range(20))  # on either gateway
        client.resize("kept", num_tokens=12_288)
        client.resize("new", num_tokens=16_384)
        check(ray.deploy(file_of(tiny), "deploy"))

        pid = client.get("/v1/cluster")["controller"]["pid"]
        ray.submit(args := file_of(tiny, load_timeout=500), runtime_env={"env_vars": {"PYTHONPATH": str(tmp_path)}})
        assert ray.settled_application(args)["status"] == "RUNNING"
        wait_for(client.is_healthy)
        assert client.events("upgraded") and client.get("/v1/cluster")["controller"]["pid"] != pid
        check(client)
