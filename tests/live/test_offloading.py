"""Expert slots and HiSparse through a real server, against transformers."""

import pytest

from tests.support import oracle
from tests.support.cases import sampled
from tests.support.client import completion, wait_for
from tests.support.models import tokens

SIZES = {"dtype": "float32", "max_model_len": 1024, "num_tokens": 4096, "max_running_requests": 4}
SIZES |= {"moe_cache_size": 5, "hisparse_config": {"device_buffer_size": 8}}


@pytest.fixture
def folder(tiny):
    return tiny("sparse_deepseek_v4")


@pytest.fixture
def client(ray, folder):
    models = [{"name": f"tp{size}", "model": str(folder), "tensor_parallel_size": size, **SIZES} for size in (1, 2)]
    return ray.deploy({"cpu_devices": 2, "models": models})


@pytest.mark.parametrize("tp_size", sampled([1, 2], [2]))
def test_streams_outlast_rebuilds_of_the_slots_and_a_failed_read_names_its_cause(client, ray, folder, tp_size):
    name = f"tp{tp_size}"
    client.load(name)
    sizes = client.cache(name)["moe_cache"]
    least, most = sizes["min_slots"], sizes["experts"]
    assert f"from {least} " in client.rebuild(name, moe_cache_size=least - 1)[1]["error"]
    for seed, (slots, num_tokens) in enumerate([(most, 1024), (least + 2, 2048), (least, 4096)]):
        with ray.holding_streams():
            streams = [client.stream(name, tokens(length, seed), 30).begun() for length in (20, 200)]
            report = client.resize(name, moe_cache_size=slots, num_tokens=num_tokens)
            assert report["replicas"][0]["geometry"]["moe_cache_size"] == slots
        for stream in streams:
            stream.check(folder)
    assert client.cached(name, [*tokens(200, seed=2), 1]) == 128

    (replica,) = client.cache(name)["replicas"]
    for cache in ("moe_cache", "hisparse"):
        assert 0 < replica[cache]["hit_rate"] < 1 and replica[cache]["fetched_bytes"]
        wait_for(lambda: client.metric(f'muntin_{cache}_misses_total{{model="{name}",replica="{replica["id"]}"}}'))  # noqa: B023

    fault = ray.faults / f"{client.model(name)['replicas'][0]['pids'][-1]}.unreadable"
    fault.touch()
    failed = client.http.post("/v1/completions", json=completion(name, tokens(40, seed=9), 4))
    fault.unlink()
    assert failed.status_code == 503 and "could not be read from its file" in failed.json()["error"]["message"]
    choice = client.complete(name, tokens(40, seed=9), 4, logprobs=0)["choices"][0]
    oracle.check(folder, tokens(40, seed=9), choice["token_ids"], choice["logprobs"]["token_logprobs"])
    assert client.model(name)["replicas"][0]["id"] != replica["id"]
    client.unload(name)
