"""An embedder and a model with LoRA adapters share a logical GPU, whose kernels run in Triton's interpreter."""

import numpy as np
import pytest

from tests.support import adapters
from tests.support.models import tokens
from tests.support.nvml import Card, driver
from tests.support.pooling_models import embedder, text_of, write_pooling
from tests.support.ray_cluster import ray_cluster


@pytest.mark.slow
def test_a_gpu_serves_embeddings_beside_an_adapter_that_is_added_at_run_time(tiny, tmp_path):
    base, encoder = tiny("llama"), write_pooling("bert", tmp_path / "bert")
    adapter = adapters.write_adapter(base, tmp_path / "adapter")
    shared = {"dtype": "float32", "max_model_len": 64, "max_running_requests": 4, "pinned": True}
    models = [{"name": "m", "model": str(base)} | shared, {"name": "e", "model": str(encoder)} | shared]
    texts = [text_of(words) for words in (3, 40, 1)]
    prompt = tokens(20, seed=0)
    with ray_cluster(**driver(tmp_path, [Card(4096)]), TRITON_INTERPRET="1") as ray:
        ray.add_node(cpus=1, gpus=1)
        client = ray.deploy({"models": models})
        (card,) = (device for device in client.get("/v1/cluster")["devices"] if device["models"])
        assert card["kind"] == "gpu" and len(card["models"]) == 2

        vectors = [entry["embedding"] for entry in client.post("/v1/embeddings", model="e", input=texts)["data"]]
        np.testing.assert_allclose(vectors, embedder(encoder).encode(texts), atol=1e-4, rtol=0)

        client.http.post(
            "/v1/adapters", json={"name": "a", "model": str(adapter), "base_model": "m"}
        ).raise_for_status()
        for name, folder in (("a", adapter), ("m", None)):
            (choice,) = client.complete(name, prompt, 2, logprobs=0)["choices"]
            adapters.check(base, folder, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
