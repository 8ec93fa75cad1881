"""Ray's real autoscaler, with its provider for tests, which starts each new node on this machine."""

import json

import pytest
from ray.autoscaler._private.fake_multi_node import node_provider as fake

from tests.support.client import completion, wait_for
from tests.support.nvml import Card, driver
from tests.support.ray_cluster import STORE_BYTES, ray_cluster

AUTOSCALER = {
    "RAY_FAKE_CLUSTER": "1",
    "RAY_enable_autoscaler_v2": "1",
    "RAY_CLOUD_INSTANCE_ID": fake.FAKE_HEAD_NODE_ID,
    "RAY_OVERRIDE_NODE_ID_FOR_TESTING": fake.FAKE_HEAD_NODE_ID,
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    "TRITON_INTERPRET": "1",
}


def start_as_ray_up_does(ray):
    provider = {"type": "external", "module": f"{fake.__name__}.FakeMultiNodeProvider", "gcs_address": ray.address}
    provider |= {"use_node_id_as_ip": True, "disable_node_updaters": True, "disable_launch_config_check": True}
    worker = {"CPU": 2, "GPU": 1, "object_store_memory": STORE_BYTES}
    config = {
        "cluster_name": "test",
        "provider": provider,
        "max_workers": 1,
        "head_node_type": fake.FAKE_HEAD_NODE_TYPE,
        "available_node_types": {
            fake.FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 2}, "node_config": {}},
            "gpu": {"resources": worker, "node_config": {}, "min_workers": 0, "max_workers": 1},
        },
    }
    commands = "initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"
    config |= {f"{stage}_commands": [] for stage in commands} | {
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
    }
    (ray.folder / "ray_bootstrap_config.yaml").write_text(json.dumps(config))
    ray.start_head("--autoscaling-config=~/ray_bootstrap_config.yaml")


@pytest.mark.slow
def test_auto_passes_over_the_cpu_and_a_request_brings_the_first_gpu_node(tiny, tmp_path):
    model = {"name": "m", "model": str(tiny("llama")), "dtype": "float32", "max_model_len": 64, "num_tokens": 64}
    with ray_cluster(start=start_as_ray_up_does, **AUTOSCALER, **driver(tmp_path, [Card(4096)])) as ray:
        client = ray.deploy({"models": [model]})
        refusal = client.http.post("/v1/completions", json=completion("m", [1, 2, 3], 1))
        assert refusal.status_code == 503 and "retry-after" in refusal.headers
        assert "no GPU device" in refusal.json()["error"]["message"]
        wait_for(lambda: "gpu" in {device["kind"] for device in client.get("/v1/cluster")["devices"]}, seconds=60)
        assert len(client.complete("m", [1, 2, 3], count=1)["choices"][0]["token_ids"]) == 1
        (replica,) = client.model("m")["replicas"]
        assert replica["devices"][0].endswith("/gpu0")


@pytest.mark.slow
def test_a_queue_brings_a_node_for_a_further_replica(tiny, tmp_path):
    model = {"name": "m", "model": str(tiny("llama")), "device": "cpu", "max_running_requests": 1, "max_replicas": 2}
    with ray_cluster(start=start_as_ray_up_does, **AUTOSCALER, **driver(tmp_path, [Card(4096)])) as ray:
        client = ray.deploy({"cpu_devices": 1, "models": [model]})
        client.load("m")
        with ray.holding_streams():
            streams = [client.stream("m", [1, 2, 3], 20) for _ in range(3)]
            wait_for(lambda: [replica["state"] for replica in client.model("m")["replicas"]] == ["ready"] * 2)
        assert len(client.get("/v1/cluster")["nodes"]) == 2 and client.events("needs_nodes")
        assert len({tuple(stream.finish()) for stream in streams}) == 1
