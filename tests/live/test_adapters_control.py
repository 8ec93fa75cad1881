"""LoRA adapters come and go on a running server, on two devices that the base model's KV cache fills."""

import os
import shutil
import signal
from urllib.parse import quote

import pytest
import safetensors.torch

from tests.support import adapters, oracle
from tests.support.client import completion, wait_for
from tests.support.models import tokens

ODD_NAME = "team/<b>'new'</b> ?#%"
PROMPT = tokens(20, seed=0)


@pytest.fixture(scope="module")
def base(tiny):
    return tiny("llama")


@pytest.fixture(scope="module")
def folders(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return [adapters.write_adapter(base, root / str(seed), seed, r=8 << seed) for seed in range(3)]


def file_of(base, **listed):
    model = {"name": "m", "model": str(base), "dtype": "float32", "tensor_parallel_size": 2, "pinned": True}
    entries = [{"name": name, "model": str(folder)} for name, folder in listed.items()]
    return {"cpu_devices": 2, "cpu_device_memory": "16MiB", "models": [model | {"adapters": entries}]}


@pytest.fixture
def client(ray, base, folders):
    file = file_of(base, filed=folders[0])
    client = ray.deploy(file)
    yield client
    client.http.put("/v1/config", json=file).raise_for_status()
    for name in states(client).keys() - {"filed"}:
        client.http.delete(f"/v1/adapters/{quote(name)}").raise_for_status()


def states(client):
    return {adapter["name"]: adapter["state"] for adapter in client.model("m")["adapters"]}


def pids(client):
    return [replica["pids"] for replica in client.model("m")["replicas"]]


def add(client, name, folder, **fields):
    return client.http.post("/v1/adapters", json={"name": name, "model": str(folder)} | fields)


def check_tokens(base, folder, reply):
    scores = adapters.logprobs(base, folder, PROMPT, reply)
    assert max(row.max() - row[token] for row, token in zip(scores, reply, strict=True)) <= oracle.TOLERANCE


def check_serves(client, name, base, folder):
    choice = client.complete(name, PROMPT, 6, logprobs=0)["choices"][0]
    adapters.check(base, folder, PROMPT, choice["token_ids"], choice["logprobs"]["token_logprobs"])


def test_adapters_are_added_and_removed_under_running_streams_without_a_reload(ray, client, base, folders):
    before, cache = pids(client), client.cache("m")
    with ray.holding_streams():
        streams = [client.stream(name, PROMPT, 30).begun() for name in ("m", "filed")]
        reply = add(client, ODD_NAME, folders[2])
        assert reply.status_code == 201, reply.text
        assert [reply.json()[field] for field in ("state", "rank", "base_model")] == ["ready", 32, "m"]
        streams.append(client.stream(ODD_NAME, PROMPT, 30).begun())
        shrunk = client.cache("m")
        assert shrunk["geometry"]["num_tokens"] < cache["geometry"]["num_tokens"]
        assert shrunk["adapter_bytes"] >= cache["adapter_bytes"] + reply.json()["bytes"]
        assert client.http.delete(f"/v1/adapters/{quote(ODD_NAME)}").json()["deleted"]
        assert client.http.delete("/v1/models/filed").json()["deleted"]
        assert client.http.post("/v1/completions", json=completion("filed", PROMPT, 1)).status_code == 404
    for stream, folder in zip(streams, (None, folders[0], folders[2]), strict=True):
        check_tokens(base, folder, stream.finish())
    assert (pids(client), states(client)) == (before, {})
    assert all(device["used_bytes"] <= 0.9 * device["memory_bytes"] for device in client.get("/v1/cluster")["devices"])


def test_a_name_takes_new_weights_through_vllms_routes_and_through_a_file(client, base, folders, tmp_path):
    before = pids(client)
    body = {"lora_name": "mine", "lora_path": str(shutil.copytree(folders[0], tmp_path / "mine"))}
    assert client.http.post("/v1/load_lora_adapter", json=body).status_code == 200
    check_serves(client, "mine", base, folders[0])
    shutil.copytree(folders[1], tmp_path / "mine", dirs_exist_ok=True)
    assert client.http.post("/v1/load_lora_adapter", json=body).status_code == 409
    assert client.http.post("/v1/load_lora_adapter", json=body | {"load_inplace": True}).status_code == 200
    check_serves(client, "mine", base, folders[1])
    changes = client.http.put("/v1/config", json=file_of(base, filed=folders[1])).json()
    assert changes["adapters"] == {"added": [], "changed": ["filed"], "removed": [], "kept": ["mine"]}
    check_serves(client, "filed", base, folders[1])
    assert client.http.post("/v1/unload_lora_adapter", json={"lora_name": "mine"}).status_code == 200
    assert (pids(client), list(states(client))) == (before, ["filed"])


def test_a_broken_adapter_is_refused_with_its_cause_and_changes_nothing(client, base, folders, tiny, tmp_path):
    diverged = shutil.copytree(folders[0], tmp_path / "diverged")
    file = diverged / "adapter_model.safetensors"
    safetensors.torch.save_file({name: each / 0 for name, each in safetensors.torch.load_file(file).items()}, file)
    before = client.get("/v1/config"), pids(client)
    causes = {diverged: "NaN or infinity", tmp_path / "gone": "is not a folder", base: "is a whole model"}
    for folder, cause in causes.items():
        reply = add(client, "broken", folder)
        assert reply.status_code == 422 and cause in reply.json()["error"]["message"], reply.text
    for fields in ({"name": "two\nlines"}, {"name": 3}, {"rank": 8}):
        assert client.http.post("/v1/adapters", json={"model": str(folders[0])} | fields).status_code == 400
    assert (client.get("/v1/config"), pids(client)) == before
    check_serves(client, "filed", base, folders[0])


def test_an_added_adapter_outlives_the_controller_and_comes_back_with_a_killed_rank(ray, client, base, folders):
    assert add(client, "added", folders[1]).status_code == 201
    os.kill(client.get("/v1/cluster")["controller"]["pid"], signal.SIGKILL)
    ((_, rank_1),) = pids(client)
    with ray.holding_streams():
        streams = [client.stream(name, PROMPT, 30).begun() for name in ("filed", "added")]
        os.kill(rank_1, signal.SIGKILL)
    for stream, folder in zip(streams, folders, strict=False):
        check_tokens(base, folder, stream.finish())
    assert rank_1 not in pids(client)[0] and states(client) == {"filed": "ready", "added": "ready"}


@pytest.mark.slow
def test_a_redeployed_file_keeps_added_adapters_and_its_broken_one_fails_alone(ray, client, base, folders, tmp_path):
    assert add(client, "added", folders[1]).status_code == 201
    before = pids(client)
    ray.deploy(file_of(base, late=tmp_path / "late"))
    wait_for(lambda: states(client) == {"late": "failed", "added": "ready"})
    reply = client.http.post("/v1/completions", json=completion("late", PROMPT, 1))
    assert reply.status_code == 503 and "is not a folder" in reply.text
    shutil.copytree(folders[2], tmp_path / "late")
    wait_for(lambda: states(client)["late"] == "ready")
    check_serves(client, "late", base, folders[2])
    assert pids(client) == before
