"""Expert slots and HiSparse in plans, placement, rebuilds and the elastic policy. All times here are virtual."""

import re
from asyncio import sleep
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.config import ConfigError, parse_model
from cluster.control.memory_planner import MemoryPlanner
from cluster.errors import ApiError
from cluster.hub import ModelSource
from cluster.rebuild_request import RebuildRequest
from cluster.state import Device
from kvcache.dtype import DType
from tests.support.fleet import GIB, SOURCE
from tests.support.loads import crowd, go_round
from tests.support.serving_world import ServingWorld
from workers.model.families import describe
from workers.model.folder import describe as describe_folder
from workers.spec import DeviceKind

QWEN3_30B = {"model_type": "qwen3_moe", "vocab_size": 151_936, "max_position_embeddings": 8192, "hidden_size": 2048}
QWEN3_30B |= {"num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "intermediate_size": 6144}
MOE = ModelSource("hub/model", "commit", describe(QWEN3_30B))
EXPERTS = 48 * 128
SLOT_BYTES = 3 * 2048 * 768 * 2


def plan(memory, description=MOE.description, kind=DeviceKind.GPU, host_memory=None, **keys):
    device = Device(kind, 0, memory, DType.BFLOAT16, host_memory=host_memory)
    return MemoryPlanner(parse_model({"model": "m"} | keys), description, device).plan(memory)


def refusal(*arguments, **keys):
    with pytest.raises(ValueError) as raised:
        plan(*arguments, **keys)
    return str(raised.value)


async def moe_world(models, memory=24 * GIB, host_memory=None, **keys):
    world = ServingWorld(models, source=MOE, memory=memory, **keys)
    for machine in world.machines.values() if host_memory else ():
        machine.memory = host_memory
        machine.devices = tuple(replace(device, host_memory=host_memory) for device in machine.devices)
    return world


async def rebuild(world, model, **fields):
    return await world.call("rebuild", RebuildRequest(model, f"at {world.now()} {fields}", **fields))


def slots(world, model):
    (count,) = {replica.geometry.expert_slots for replica in world.replicas(model)}
    return count


@given(st.integers(8, 120), st.sampled_from(DeviceKind), st.sampled_from([1, 2]), st.sampled_from([None, 16_384]))
def test_a_model_has_all_its_experts_or_else_as_many_as_fit(gibibytes, kind, tp_size, num_tokens):
    planned = plan(gibibytes * GIB, kind=kind, tensor_parallel_size=tp_size, num_tokens=num_tokens)
    left = int(0.9 * gibibytes * GIB) - planned.bytes
    assert left >= 0
    if gibibytes * tp_size > 72:
        assert planned.geometry.expert_slots == EXPERTS // tp_size
    if planned.geometry.expert_slots < EXPERTS // tp_size:
        assert left < SLOT_BYTES + (kind is DeviceKind.CPU) * (448 << 20)
        assert planned.geometry.host_bytes == (kind is DeviceKind.GPU) * EXPERTS // tp_size * SLOT_BYTES


@pytest.mark.parametrize("count", [127, 5000, EXPERTS + 1])
def test_a_wrong_number_of_slots_is_refused_with_a_range_whose_ends_work(count):
    message = refusal(24 * GIB, moe_cache_size=count)
    least, most = map(
        int, re.match(rf"moe_cache_size is {count}; it must be from (\d+) .* to (\d+) ", message).groups()
    )
    assert least == 128
    assert [plan(24 * GIB, moe_cache_size=each).geometry.expert_slots for each in (least, most)] == [least, most]
    assert "moe_cache_size is" in refusal(24 * GIB, moe_cache_size=most + 1)


def test_keys_that_do_not_suit_the_model_or_its_node_are_refused(tiny):
    sparse = describe_folder(tiny("sparse_deepseek_v4"))
    assert "no MoE layers" in refusal(GIB, SOURCE.description, moe_cache_size=5)
    assert "no compressed sparse attention" in refusal(80 * GIB, hisparse_config="on")
    assert "at least 8 (the model's index_topk)" in refusal(8 * GIB, sparse, hisparse_config={"device_buffer_size": 7})
    assert f"{EXPERTS * SLOT_BYTES:,} bytes of host memory" in refusal(24 * GIB, host_memory=32 * GIB)
    assert plan(24 * GIB, kind=DeviceKind.CPU, host_memory=24 * GIB).geometry.offloads_experts
    with pytest.raises(ConfigError, match="hisparse_config: SGLang's top_k has no equivalent"):
        parse_model({"model": "m", "hisparse_config": '{"top_k": 2048}'})


def test_hisparse_stays_within_the_hosts_memory(tiny):
    sparse = describe_folder(tiny("sparse_deepseek_v4"))
    keys = {"hisparse_config": "on", "max_model_len": 4096, "host_memory": 16 << 20}
    assert 0 < plan(8 * GIB, sparse, **keys).geometry.host_bytes <= 8 << 20
    most = int(re.search(r"from 4096 .* to (\d+) ", refusal(8 * GIB, sparse, num_tokens=1 << 20, **keys)).group(1))
    assert most == (16 << 20) // (2 * 64 * 2) * 4  # Two layers each have an entry of 64 elements for 4 tokens.
    assert plan(8 * GIB, sparse, num_tokens=most, **keys).geometry.host_bytes == 16 << 20
    keys |= {"max_model_len": 131_072, "host_memory": 4 << 20}
    assert "max_model_len must be at most 65536" in refusal(8 * GIB, sparse, **keys)


async def test_a_model_that_does_not_fit_says_so_and_trades_slots_for_tokens_in_a_rebuild():
    world = await moe_world({"m": {}})
    await world.call("load", "m")
    first, (warning,) = slots(world, "m"), await world.events("warning")
    assert f"moe_cache_size is {first:,} of 6,144" in warning["message"]

    more_tokens = 8 * 9216  # A token takes 96 KiB, so these take as much as 768 slots.
    tokens = world.tokens("m")
    assert (await rebuild(world, "m", num_tokens=tokens + more_tokens))["status"] == "ok"
    assert slots(world, "m") == first - 768
    report = await rebuild(world, "m", moe_cache_size=first)
    assert report["status"] == "rejected" and f"to {first - 768} " in report["error"]
    assert "from 128 " in (await rebuild(world, "m", moe_cache_size=0))["error"]

    world.replicas("m")[0].resizes_to_fail = 1
    assert (await rebuild(world, "m", moe_cache_size=first, num_tokens=tokens))["status"] == "rolled_back"
    assert (slots(world, "m"), world.tokens("m")) == (first - 768, tokens + more_tokens)
    report = await rebuild(world, "m", moe_cache_size=first, num_tokens=tokens)
    assert report["config_drift"]["moe_cache_size"] == slots(world, "m") == first
    assert not world.violations


async def test_a_rebuilt_number_of_slots_outlives_an_upgrade_and_so_does_its_removal():
    models = {"m": {"moe_cache_size": 300, "pinned": True}}
    world = await moe_world(models)
    await sleep(10)
    await rebuild(world, "m", moe_cache_size=500)
    world.upgrade("second", models)
    await sleep(60)
    assert slots(world, "m") == 500
    await rebuild(world, "m", elastic=True)
    report = await rebuild(world, "m", num_tokens=16_384)
    assert report["config_drift"]["moe_cache_size"] is None
    world.upgrade("third", models)
    await sleep(60)
    assert slots(world, "m") == report["geometry"]["moe_cache_size"] > 500


async def test_a_larger_kv_cache_takes_no_expert_from_a_model_that_has_them_all():
    world = await moe_world({"m": {}}, memory=80 * GIB)
    await world.call("load", "m")
    report = await rebuild(world, "m", num_tokens=1 << 18)
    assert report["status"] == "rejected" and report["error"].startswith("num_tokens is")
    assert (await rebuild(world, "m", num_tokens=1 << 18, moe_cache_size=4000))["status"] == "ok"


async def test_a_device_that_holds_every_expert_is_preferred():
    world = await moe_world({"m": {}})
    world.add_node(1, memory=80 * GIB)
    await sleep(10)
    await world.call("load", "m")
    assert slots(world, "m") == EXPERTS


@pytest.mark.parametrize("keys", [{}, {"num_tokens": 8192}])
async def test_two_pinned_models_that_need_slots_share_a_device(keys):
    world = await moe_world({name: {"pinned": True} | keys for name in "ab"}, memory=40 * GIB)
    await sleep(20)
    assert slots(world, "a") == pytest.approx(slots(world, "b"), rel=0.1) and not world.violations


async def test_two_pinned_models_still_share_their_device_after_a_rebuild_and_an_upgrade():
    models = {name: {"pinned": True} for name in "ab"}
    world = await moe_world(models, memory=40 * GIB)
    await sleep(20)
    assert (await rebuild(world, "a", num_tokens=16_384))["status"] == "ok"
    before = slots(world, "a")
    world.upgrade("second", models)
    await sleep(60)
    assert slots(world, "a") == before and slots(world, "b") > 128 and not world.violations


async def test_a_pinned_model_that_fits_a_device_alone_waits_for_one_instead_of_taking_slots():
    world = await moe_world({name: {"pinned": True} for name in "ab"}, memory=80 * GIB)
    await sleep(20)
    (loaded,) = world.replicas()
    with pytest.raises(ApiError, match="beside the pinned models 'a'; a lower moe_cache_size"):
        await world.call("load", "b")
    assert loaded.geometry.expert_slots == EXPERTS
    world.add_node(1, memory=80 * GIB)
    await sleep(90)
    assert slots(world, "b") == EXPERTS


@pytest.mark.parametrize("order", [("gpu", "cpu"), ("cpu", "gpu")], ids=" then ".join)
async def test_a_cpu_model_and_a_gpus_experts_never_hold_the_same_memory(order):
    world = await moe_world({name: {"device": name} for name in order}, host_memory=80 * GIB)
    (machine,) = world.machines.values()
    machine.devices += (Device(DeviceKind.CPU, 0, 80 * GIB, DType.BFLOAT16, host_memory=80 * GIB),)
    for name in order:
        await world.call("load", name)
        await sleep(60)
        assert [replica.spec.model for replica in world.replicas()] == [name]


async def test_a_node_holds_the_experts_of_no_more_models_than_its_memory_allows():
    world = await moe_world({"a": {"pinned": True}, "b": {}}, nodes=(2,), host_memory=80 * GIB)
    await sleep(10)
    with pytest.raises(ApiError, match=r"would take 57,982,058,496 bytes .* unload 'a'"):
        await world.call("load", "b")
    (node,) = (await world.call("cluster"))["nodes"]
    assert node["offloaded_bytes"] == EXPERTS * SLOT_BYTES


@pytest.mark.parametrize("devices", [1, 2])
async def test_models_take_turns_in_a_nodes_memory(devices):
    world = await moe_world({"a": {}, "b": {}}, nodes=(devices,), host_memory=80 * GIB)
    for name in "aba":
        await world.call("load", name)
        await sleep(60)
        assert [replica.spec.model for replica in world.replicas()] == [name]


async def test_slots_are_lent_to_requests_that_wait_for_pages_and_then_come_back():
    world = await moe_world({"m": {}})
    await world.call("load", "m")
    first, tokens = slots(world, "m"), world.tokens("m")
    await crowd(world, "m", users=32, seconds=60, prompt_tokens=6000)
    assert first // 2 <= slots(world, "m") < 0.6 * first and world.tokens("m") > 3 * tokens
    await go_round(world, "m", tokens=4096, seconds=150)
    assert slots(world, "m") >= first - 1
    assert "expert slots" in (await world.events("rebalanced"))[-1]["message"] and not world.violations


async def test_slots_that_an_operator_has_set_are_not_lent():
    world = await moe_world({"m": {"moe_cache_size": 1500}})
    await world.call("load", "m")
    await crowd(world, "m", users=32, seconds=30, prompt_tokens=6000)
    assert slots(world, "m") == 1500
