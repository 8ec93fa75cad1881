"""The whole server on a logical GPU, whose kernels run in Triton's interpreter."""

import pytest

from tests.support import oracle
from tests.support.models import tokens
from tests.support.nvml import Card, driver
from tests.support.ray_cluster import ray_cluster


@pytest.mark.slow
def test_a_model_is_sized_for_a_gpu_served_on_triton_and_rebuilt(tiny, tmp_path):
    folder, prompt = tiny("gemma3"), tokens(50, seed=0)
    model = {"name": "m", "model": str(folder), "dtype": "float32", "max_model_len": 256, "pinned": True}
    with ray_cluster(**driver(tmp_path, [Card(4096)]), TRITON_INTERPRET="1") as ray:
        ray.add_node(cpus=1, gpus=1)
        client = ray.deploy({"models": [model]})
        (card,) = (device for device in client.get("/v1/cluster")["devices"] if device["models"])
        assert (card["kind"], card["memory_bytes"]) == ("gpu", 4 << 30)
        assert 1 << 30 < card["used_bytes"] <= 0.9 * card["memory_bytes"]
        for pool, cached in ((1024, 0), (512, 48)):
            client.resize("m", num_tokens=pool)
            reply = client.complete("m", prompt)
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
            oracle.check(folder, prompt, reply["choices"][0]["token_ids"])
