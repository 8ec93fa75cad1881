"""Embedders and rerankers are planned without a KV cache, and are otherwise like any model. All times are virtual."""

from asyncio import sleep

import pytest

from cluster.config import ModelConfig, parse_model
from cluster.control.memory_planner import MemoryPlanner
from cluster.rebuild_request import RebuildRequest
from cluster.state import Device, ModelFacts
from kvcache.dtype import DType
from tests.support.adapter_world import SMALL, add, refusal, world_with
from tests.support.fleet import EMBEDDER, GIB, SOURCE
from tests.support.simulated_cluster import World
from workers.spec import DeviceKind

EMBED = {"model": "hub/embedder"}


@pytest.mark.parametrize(
    ("source", "kind", "widens_bfloat16", "expected"),
    [
        (EMBEDDER, DeviceKind.CPU, True, ("float32", 256, 1024, False)),
        (EMBEDDER, DeviceKind.CPU, False, ("bfloat16", 256, 1024, False)),
        (EMBEDDER, DeviceKind.GPU, False, ("bfloat16", 1024, 16384, False)),
        (SOURCE, DeviceKind.CPU, True, ("bfloat16", 32, 128, True)),
    ],
)
def test_the_defaults_follow_the_task_and_the_device(source, kind, widens_bfloat16, expected):
    device = Device(kind, 0, 16 * GIB, DType.BFLOAT16, widens_bfloat16=widens_bfloat16)
    plan = MemoryPlanner(ModelConfig(model="m"), source.description, device).plan(device.memory)
    geometry = plan.geometry
    assert (
        plan.dtype,
        geometry.max_running_requests,
        geometry.requested_prefill,
        geometry.prefill_may_grow,
    ) == expected
    assert (geometry.bytes == 0) == (source is EMBEDDER)


@pytest.mark.parametrize(
    "keys",
    [
        {"num_tokens": 4096},
        {"swa_num_tokens": 4096},
        {"swa_full_tokens_ratio": 0.5},
        {"num_state_slots": 64},
        {"page_size": 16},
        {"host_cache": "1GiB"},
        {"kv_cache_dtype": "fp8"},
    ],
)
async def test_a_key_of_the_kv_cache_is_refused_by_name(keys):
    world = World({"m": SMALL})
    error = await refusal(world.call("add_model", parse_model(EMBED | keys), "token", False))
    assert error.status == 422 and error.message.endswith(f"so it has no KV cache; remove {next(iter(keys))}")


async def test_an_embedder_is_reported_adapted_recovered_and_idled_but_not_rebuilt():
    world = world_with({"m": EMBED | {"idle_timeout": 60, "max_model_len": 256}, "g": SMALL})
    report = await world.call("load", "m")
    assert [report[field] for field in ("task", "max_model_len", "dimensions")] == ["embed", 256, 384]
    assert await world.call("model_facts") == {"m": ModelFacts("embed", 256), "g": ModelFacts("generate", 2048)}
    cache = (await world.call("overview"))["models"][0]["cache"]
    assert (cache["geometry"]["bytes"], cache["kv_cache_dtype"], cache["replicas"][0]["full"]["free"]) == (0, None, 0)
    rebuild = await world.call("rebuild", RebuildRequest("m", "token", max_prefill_length=64))
    assert (rebuild["status"], rebuild["error"]) == ("rejected", "its task is embed, so it has no KV cache to rebuild")
    await add(world, "a", base="m")
    world.replicas("m")[0].crash()
    world.crash_controller()
    await sleep(20)
    assert [set(replica.adapters) for replica in world.replicas("m")] == [{"key a"}]
    await sleep(60)
    assert (await world.model("m"))["why_unloaded"] == "it had no request for 60 s"


@pytest.mark.parametrize("are_pinned", [True, False])
async def test_pooling_models_leave_a_pinned_generator_all_that_they_cannot_use_of_its_gpu(are_pinned):
    pooling = dict.fromkeys(("one", "two"), EMBED | {"pinned": are_pinned})
    world = World({"g": {"pinned": True}} | pooling, kind=DeviceKind.GPU, memory=16 * GIB)
    for name in ("g", "one", "two"):
        await world.call("load", name)
    assert (await world.call("cluster"))["devices"][0]["used_bytes"] > 0.89 * 16 * GIB
    assert (await world.call("cache", "two"))["requested_prefill_tokens"] == 16384
    assert len(world.replicas()) == 3 and not world.violations
