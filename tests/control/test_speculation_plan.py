"""Speculation in the memory plan, in placement and in rebuilds. All times here are virtual."""

import re
from asyncio import sleep
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from cluster.config import parse, parse_model
from cluster.control.file_checks import resolve
from cluster.control.memory_planner import MemoryPlanner
from cluster.rebuild_request import RebuildRequest
from cluster.state import Device
from kvcache.dtype import DType
from tests.support.engines import rebuild
from tests.support.fleet import GIB, SOURCE
from tests.support.models import tokens
from tests.support.mtp_models import write_assistant, write_with_mtp_layer
from tests.support.simulated_cluster import World
from tests.support.speculation import always_drafting
from workers.engine.core import Engine
from workers.messages import Request
from workers.spec import DeviceKind, EngineSpec
from workers.speculation import Drafter, Speculation

OFF = {"speculative_config": "off"}
DRAFTED = {"speculative_config": {"model": "hub/small"}}
FEW = {"pinned": True, "max_running_requests": 1, "max_prefill_length": 16}
MIB = 1 << 20


def planner_of(keys, source=SOURCE, memory=4 * GIB, kind=DeviceKind.CPU):
    device = Device(kind, 0, memory, DType.FLOAT32)
    return MemoryPlanner(parse_model({"model": "m"} | keys), source.description, device, source.drafter_description)


def drafted_world(models, **options):
    world = World(models, **options)
    world.source = replace(SOURCE, drafter=SOURCE)
    return world


async def most_tokens(world, model):
    """Ask for too large a KV cache, and read the largest that fits from the refusal."""
    refusal = await world.call("rebuild", RebuildRequest(model, "too large", num_tokens=1 << 30))
    return int(re.search(r"to (\d+) \(what fits", refusal["error"])[1])


async def used_bytes(world):
    return (await world.call("cluster"))["devices"][0]["used_bytes"]


def allocated(*runners):
    pools = [pool for runner in runners for pool in runner.storage.pools.values()]
    return sum(pool.pages * pool.page_elements * pool.dtype.itemsize for pool in pools)


@contextmanager
def planned_engine(target, **speculation):
    """Yield a memory plan, and an engine that follows it."""
    keys = {"model": str(target), "speculative_config": speculation, "max_model_len": 512, "max_running_requests": 4}
    source = resolve(parse_model(keys)).fetch().limited_to(512)
    plan = planner_of(keys | {"num_tokens": 4096}, source).plan(4 * GIB)
    drafter = source.drafter and Drafter(source.drafter.path, source.drafter.description)
    speculation = Speculation(plan.speculation.method, plan.speculation.max_tokens, drafter)
    spec = EngineSpec(
        source.path, source.description, plan.dtype, plan.geometry, reference_kernels=True, speculation=speculation
    )
    with closing(Engine(spec)) as engine:
        yield plan, engine


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "deepseek_v4"])
def test_the_plan_counts_what_an_engine_allocates_for_its_draft_model_before_and_after_a_rebuild(tiny, family):
    with planned_engine(tiny("llama"), model=str(tiny(family))) as (plan, engine):
        runners = engine.runner, engine.scheduler.speculator.proposer.runner
        assert plan.resizable_bytes == allocated(*runners)
        rebuild(engine, full_pages=100)
        assert replace(plan, geometry=engine.cache.geometry).resizable_bytes == allocated(*runners)
    stored = (tiny(family) / "model.safetensors").stat().st_size
    assert plan.speculation.weight_bytes == pytest.approx(stored, rel=0.05)


def test_an_engine_drafts_by_mtp_within_the_cache_that_is_planned(tiny, tmp_path):
    with_layer = write_with_mtp_layer(tiny("deepseek_v4"), tmp_path / "layer")
    assistant = write_assistant(tiny("gemma4"), tmp_path / "assistant")
    for target, drafter in ((with_layer, None), (tiny("gemma4"), str(assistant))):
        with planned_engine(target, method="mtp", model=drafter) as (plan, engine):
            output = always_drafting(engine).generate([Request("", tokens(9, seed=1), 8)])[""]
            assert output.accepted_drafts + output.rejected_drafts
            assert plan.resizable_bytes == allocated(engine.runner)


@pytest.mark.parametrize("kind", list(DeviceKind))
def test_a_draft_model_takes_its_memory_from_a_defaulted_cache_and_needs_no_second_context(kind):
    keys = {"max_running_requests": 32, "max_prefill_length": 512}
    alone = planner_of(keys | OFF, kind=kind).plan(4 * GIB)
    drafted = planner_of(keys | DRAFTED, replace(SOURCE, drafter=SOURCE), kind=kind).plan(4 * GIB)
    assert drafted.bytes <= 0.9 * 4 * GIB and drafted.geometry.full_pages < alone.geometry.full_pages
    context = 768 * MIB if kind is DeviceKind.GPU else 0
    assert drafted.speculation.weight_bytes == alone.weight_bytes
    assert drafted.speculation.working_bytes == alone.working_bytes - context


@pytest.mark.parametrize("kind", list(DeviceKind))
def test_the_default_gives_way_where_only_a_model_without_it_fits_but_a_given_length_does_not(kind):
    keys = FEW | {"num_tokens": 4096}
    room = planner_of(keys | OFF, kind=kind).plan(4 * GIB).bytes
    assert planner_of(keys, kind=kind).plan(room) == planner_of(keys | OFF, kind=kind).plan(room)
    assert planner_of(keys, kind=kind).plan(room + 200 * MIB).speculation.method == "ngram"
    with pytest.raises(ValueError, match="bytes"):
        planner_of(keys | {"speculative_config": {"num_speculative_tokens": 8}}, kind=kind).plan(room)


async def test_pinned_models_that_fill_a_device_without_speculation_still_fit_and_say_so():
    keys = FEW | {"num_tokens": 4096}
    world = World({"a": keys | OFF, "b": keys | OFF})
    await sleep(10)
    world = World({"a": keys, "b": keys}, memory=await used_bytes(world) + MIB)
    await sleep(10)
    assert len(world.replicas()) == 2
    assert (await world.model("a"))["speculation"] == {"method": "off", "model": None, "num_speculative_tokens": 0}
    assert ["without speculation" in event["message"] for event in await world.events("warning")] == [True, True]


async def test_a_size_that_filled_the_device_before_speculation_was_counted_outlives_an_upgrade():
    models = {"neighbour": FEW | OFF | {"num_tokens": 32_000}, "m": FEW | OFF}
    world = World(models, memory=2 * GIB)
    await sleep(10)
    most = await most_tokens(world, "m")
    assert (await world.call("rebuild", RebuildRequest("m", "largest", num_tokens=most)))["status"] == "ok"
    key = "app|record|model|m|"
    world.records[key] = re.sub(rb'"speculative_config": ?{"method": ?"off"},', b"", world.records[key])
    world.upgrade("next", models | {"m": FEW})
    await sleep(30)
    report = await world.call("cache", "m")
    assert (report["geometry"]["num_tokens"], report["speculation"]["method"]) == (most, "off")
    assert len(world.replicas()) == 2


async def test_a_rebuild_and_the_ledger_count_the_drafters_cache_through_a_restart():
    world = drafted_world({"m": FEW | DRAFTED | {"num_tokens": 4096}})
    await sleep(10)
    before, used = await world.call("cache", "m"), await used_bytes(world)
    most = await most_tokens(world, "m")
    assert (await world.call("rebuild", RebuildRequest("m", "largest", num_tokens=most)))["status"] == "ok"
    world.crash_controller()
    await sleep(10)
    after = await world.call("cache", "m")
    drafters_growth = after["drafter"]["bytes"] - before["drafter"]["bytes"]
    assert drafters_growth == (most - 4096) * 6 * 2 * 768 * 2  # a key and a value in each full-attention layer
    assert await used_bytes(world) - used == drafters_growth + after["geometry"]["bytes"] - before["geometry"]["bytes"]
    assert 0 <= 0.9 * 4 * GIB - await used_bytes(world) < 2 * MIB


async def test_a_change_of_the_key_reloads_the_model_but_writing_out_its_default_does_not():
    async def apply(keys):
        await world.call(
            "apply", parse({"models": [{"name": "m", "model": "hub/model", "pinned": True} | keys]}), False
        )
        await sleep(10)
        (replica,) = world.replicas("m")
        return replica.spec.id, (await world.model("m"))["speculation"]["num_speculative_tokens"]

    world = World({"m": {"pinned": True}})
    first, length = await apply({})
    assert await apply({"speculative_config": "ngram"}) == (first, length) == (first, 15)
    second, length = await apply({"speculative_config": {"num_speculative_tokens": 4}})
    assert second != first and length == 4
    assert (await world.call("live_config"))["models"][0]["speculative_config"] == {"num_speculative_tokens": 4}


async def test_a_load_warns_of_dspark_tensors():
    world = World({"m": {"pinned": True}})
    world.source = replace(SOURCE, has_dspark=True)
    await sleep(10)
    (warning,) = await world.events("warning")
    assert "DSpark" in warning["message"] and world.replicas("m")
