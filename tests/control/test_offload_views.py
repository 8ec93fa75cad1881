"""Expert slots and HiSparse in the metrics and the commands' views, from the reports of a real controller."""

import json
import re
from asyncio import sleep
from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

from cluster.cli.views import cache, status
from cluster.http import metrics
from cluster.http.rebuild import RebuildBody
from cluster.http.report_shapes import CacheReport
from cluster.rebuild_request import RebuildRequest
from tests.support.fleet import SOURCE
from tests.support.ray_cluster import ROOT
from tests.support.simulated_cluster import World
from workers.model.folder import describe
from workers.spec import DeviceKind
from workers.status import SlotTraffic

KEYS = {"pinned": True, "max_model_len": 1024, "num_tokens": 2048, "max_running_requests": 2}
KEYS |= {"moe_cache_size": 7, "hisparse_config": "on"}


@pytest.fixture(scope="module")
def source(tiny):
    """Three layers of five experts, and an indexer that selects 12 entries."""
    return replace(SOURCE, description=describe(tiny("deepseek_v4")))


async def serving(source):
    world = World({"m": KEYS}, kind=DeviceKind.GPU, memory=16 << 30)
    world.source = source
    await sleep(10)
    (replica,) = world.replicas()
    experts = SlotTraffic(hits=3000, misses=1000, fetched_bytes=3 << 39)
    engine = replace(replica.view.engine, expert_traffic=experts, hisparse_traffic=SlotTraffic(fetched_bytes=5 << 20))
    replica.view = replace(replica.view, engine=engine)
    await sleep(5)
    return world


def printed(capsys, view, report):
    """Return the lines of a view, without their padding."""
    view(json.loads(json.dumps(report)))
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


async def test_the_metrics_have_the_sizes_and_the_traffic_that_the_board_reads(source):
    world = await serving(source)
    report = await world.call("cache", "m")
    text = metrics.write(["m"], gateways=1, traffic=None, overview=await world.call("overview"))
    values = {each.name: each.value for family in text_string_to_metric_families(text) for each in family.samples}
    expected = {
        "moe_cache_slots": 7,
        "moe_cache_experts": 15,
        "moe_cache_bytes": 7 * report["moe_cache"]["slot_bytes"],
        "moe_cache_hits_total": 3000,
        "moe_cache_misses_total": 1000,
        "moe_cache_fetched_bytes_total": 3 << 39,
        "hisparse_buffer_entries": 48,
        "hisparse_hits_total": 0,
        "hisparse_misses_total": 0,
        "hisparse_fetched_bytes_total": 5 << 20,
        "node_offloaded_bytes": report["moe_cache"]["host_bytes"] + report["hisparse"]["host_bytes"],
    }
    assert {name: values[f"muntin_{name}"] for name in expected} == expected
    on_the_board = re.findall(r"muntin_(?:moe_cache|hisparse)_\w+", (ROOT / "deploy/grafana.json").read_text())
    assert on_the_board and set(on_the_board) <= values.keys()


async def test_cache_and_status_show_the_slots_their_traffic_and_the_host_memory(source, capsys):
    world = await serving(source)
    report = await world.call("cache", "m")
    TypeAdapter(CacheReport).validate_python(report)
    lines = printed(capsys, cache.cache, report)
    assert "expert slots 3,000 of 4,000 lookups hit (75.0%), 1.50 TiB fetched" in lines
    assert "hot buffers 0 of 0 lookups hit, 5 MiB fetched" in lines
    assert re.search(
        r"expert slots 7 of 15 experts.*\nhot buffers 48 entries.*\nhost memory .* of experts and", "\n".join(lines)
    )
    lines = printed(capsys, status.cluster, await world.call("cluster"))
    assert any(re.fullmatch(r"Node node0 keeps \d+ KiB of .* for what models offload\.", line) for line in lines)


async def test_a_rebuild_of_only_the_slots_shows_as_a_change(source, capsys):
    world = await serving(source)

    async def rebuild(**fields):
        request = RebuildRequest("m", f"at {world.now()}", **RebuildBody(**fields).model_dump())
        return printed(capsys, cache.cache, await world.call("rebuild", request))

    now, _, planned = "\n".join(await rebuild(moe_cache_size=15, dry_run=True)).partition("dry run")
    assert "expert slots 7 of 15 experts" in now and "expert slots all 15 experts" in planned
    assert re.search("to keep it .*moe_cache_size: 9.*\nrebuild ok", "\n".join(await rebuild(moe_cache_size=9)))
    (saved,) = (await world.call("live_config"))["models"]
    assert (saved["moe_cache_size"], saved["hisparse_config"]) == (9, {})
