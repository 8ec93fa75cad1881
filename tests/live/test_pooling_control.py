"""An embedder takes turns on a device with a model that generates, and is recovered like one."""

import os
import signal

import numpy as np
import pytest

from tests.support.pooling_models import embedder, text_of, write_pooling

TEXTS = [text_of(words, seed=words) for words in (3, 40, 11)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_pooling("bert", tmp_path_factory.mktemp("pooling") / "bert")


@pytest.fixture
def client(ray, tiny, folder):
    models = [
        {"name": "embedder", "model": str(folder), "dtype": "float32"},
        {"name": "wide", "model": str(tiny("llama")), "dtype": "float32", "tensor_parallel_size": 2},
    ]
    return ray.deploy({"cpu_devices": 2, "models": models})


def check_embeds(client, folder):
    vectors = [entry["embedding"] for entry in client.post("/v1/embeddings", model="embedder", input=TEXTS)["data"]]
    np.testing.assert_allclose(vectors, embedder(folder).encode(TEXTS), atol=1e-4)


def test_an_embedder_and_a_generator_evict_each_other(client, folder):
    check_embeds(client, folder)
    client.complete("wide", [1, 2, 3])
    assert client.states() == {"embedder": "unloaded", "wide": "ready"}
    check_embeds(client, folder)
    assert client.states() == {"embedder": "ready", "wide": "unloaded"}


def test_an_embedder_is_reported_without_a_kv_cache_and_refuses_its_keys(client, folder):
    (report,) = client.load("embedder")
    assert [report[field] for field in ("task", "max_model_len", "dimensions")] == ["embed", 256, 96]
    assert client.cache("embedder")["geometry"]["bytes"] == 0
    status, reply = client.rebuild("embedder", num_tokens=4096)
    assert status == 422 and "no KV cache" in reply["error"]
    added = client.http.post("/v1/models", json={"model": str(folder), "num_tokens": 4096})
    assert added.status_code == 422 and "remove num_tokens" in added.text


def test_an_embedder_whose_rank_is_killed_answers_from_a_new_one(client, folder):
    ((pid,),) = (replica["pids"] for replica in client.load("embedder")[0]["replicas"])
    os.kill(pid, signal.SIGKILL)
    check_embeds(client, folder)
    assert client.model("embedder")["replicas"][0]["pids"] != [pid]
