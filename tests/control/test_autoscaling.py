"""What the controller learns about Ray's autoscaler, and what it asks of it. All times here are virtual."""

import json
from asyncio import sleep

import pytest

from cluster.control.autoscaler_config import autoscaler_offers_gpus
from cluster.errors import ApiError
from tests.support.simulated_cluster import World
from workers.spec import DeviceKind

CPU = {"resources": {"CPU": 4}}
GPU = {"resources": {"CPU": 4, "GPU": 1}}


def launched(max_workers=4, head=CPU, **workers):
    node_types = {"head": head, **workers}
    return json.dumps({"max_workers": max_workers, "head_node_type": "head", "available_node_types": node_types})


@pytest.mark.parametrize(
    ("text", "offers"),
    [
        pytest.param(launched(cpu=CPU, gpu=GPU | {"min_workers": 0, "max_workers": 2}), True, id="from zero"),
        pytest.param(launched(gpu=GPU), True, id="the cluster's limit"),
        pytest.param(launched(cpu=CPU, unknown={}), False, id="no GPUs"),
        pytest.param(launched(gpu=GPU | {"max_workers": 0}), False, id="none of that type"),
        pytest.param(launched(max_workers=0, gpu=GPU | {"max_workers": 2}), False, id="no workers"),
        pytest.param(launched(head=GPU), False, id="only the head"),
        pytest.param("{}\n", False, id="a placeholder"),
        pytest.param("", False, id="an empty file"),
        pytest.param(launched(gpu=GPU)[:-5], False, id="a truncated file"),
        pytest.param(None, False, id="no file"),
    ],
)
def test_the_launchers_config_says_whether_gpus_could_be_added(tmp_path, monkeypatch, text, offers):
    monkeypatch.setenv("HOME", str(tmp_path))
    if text is not None:
        (tmp_path / "ray_bootstrap_config.yaml").write_text(text)
    assert autoscaler_offers_gpus() is offers


async def refused(world, model):
    with pytest.raises(ApiError) as refusal:
        await world.call("load", model)
    await sleep(1)
    return refusal.value


async def test_a_pinned_model_asks_for_its_gpus_in_a_cluster_without_workers():
    world = World({"m": {"pinned": True, "device": "gpu", "tensor_parallel_size": 2, "replicas": 2}}, nodes=())
    await sleep(5)
    assert world.demand == [{"GPU": 2}] * 2
    world.add_node(4, DeviceKind.GPU)
    await sleep(30)
    assert (len(world.replicas("m")), world.demand) == (2, [])


async def test_an_unpinned_model_asks_for_the_first_gpu_node_once_it_is_wanted():
    world = World({"narrow": {"device": "gpu"}, "wide": {"device": "gpu", "tensor_parallel_size": 2}})
    await sleep(5)
    assert world.demand == []
    assert (await refused(world, "narrow")).retry_after
    assert world.demand == [{"GPU": 1}]
    await refused(world, "wide")
    assert world.demand == [{"GPU": 2}]
    await world.call("unload", "wide")
    await sleep(1)
    assert world.demand == [{"GPU": 1}]
    world.add_node(1, DeviceKind.GPU)
    await sleep(30)
    assert (await world.call("load", "narrow"))["state"] == "ready"
    await refused(world, "wide")
    assert world.demand == []
