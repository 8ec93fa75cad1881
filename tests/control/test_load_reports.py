"""What the reports say of a model's download, its load and its weights."""

from dataclasses import replace

from cluster.control import reports
from cluster.control.model_record import Download
from cluster.control.rebuild.target import plan_rebuild
from cluster.node.reporter import Reporter
from cluster.rebuild_request import RebuildRequest
from cluster.state import Heartbeat, download_key
from kvcache.dtype import DType
from kvcache.layout import FULL_POOL
from tests.support.fleet import SOURCE, Stage
from workers.model.description import map_pieces
from workers.model.quantisation import GGUF_FORMATS
from workers.model.tensors import Linear
from workers.status import ByteCount, CacheOutcome


def progress(stage):
    report = reports.model_report(stage.fleet, stage["m"], stage.now)["progress"]
    return report and tuple(report.values())


def test_a_load_goes_through_its_phases_and_sums_its_replicas():
    stage = Stage({"m": {"replicas": 2}}, nodes=(1, 1))
    stage.settle()
    assert progress(stage) is None
    stage.ask("m")
    assert progress(stage) == ("waiting", 0, 0)

    idle = stage.fleet.nodes["node1"]
    stage["m"].download = Download("node1", ())
    stage.fleet.update_node(replace(idle, downloads={download_key(SOURCE): ByteCount(3, 10)}), stage.now)
    assert progress(stage) == ("downloading", 3, 10)
    stage["m"].download = None
    stage.fleet.update_node(idle, stage.now)

    assert stage.settle() == ["m", "m"]
    assert progress(stage) == ("waiting", 0, 0)
    stage.change("m", loaded=ByteCount(2, 8))
    assert progress(stage) == ("loading", 4, 16)
    stage.change("m", loaded=ByteCount(8, 8))
    assert progress(stage) == ("warming_up", 16, 16)
    stage.change("m", load_seconds=0.25, weight_cache=CacheOutcome.HIT)
    stage.finish_loading("m")
    assert progress(stage) is None
    replica, _ = reports.model_report(stage.fleet, stage["m"], stage.now)["replicas"]
    assert (replica["load_seconds"], replica["weight_cache"]) == (0.25, "hit")


def test_progress_travels_in_heartbeats_and_causes_no_plan():
    stage = Stage({"m": {}})
    stage.ask("m")
    stage.settle()
    before = stage.fleet.nodes["node0"]
    (group,) = before.groups
    after = replace(before, groups=(replace(group, loaded=ByteCount(1, 2)),), downloads={"other": ByteCount(5, 9)})
    reporter = Reporter(lambda: after)
    news = reporter.news(seen=reporter.report().serial)
    assert isinstance(news, Heartbeat)
    version = stage.fleet.nodes.version
    stage.fleet.update_node(news.applied_to(before), stage.now)
    assert stage.fleet.nodes["node0"] == replace(after, serial=news.serial)
    assert stage.fleet.nodes.version == version


def test_the_ledger_and_the_report_follow_a_description_that_a_fetch_corrects():
    def packed(linear):
        return replace(linear, packing=GGUF_FORMATS["Q6_K" if linear.outputs > 50_000 else "Q4_0"])

    stage = Stage({"m": {"num_tokens": 4096}})
    stage.settle()
    dense = reports.cache_report(stage.fleet, stage["m"])
    assert (dense["weight_formats"], dense["kv_cache_dtype"]) == (["bfloat16"], "bfloat16")
    stage.fleet.note_fetch(
        stage["m"], "node0", replace(SOURCE, description=map_pieces(SOURCE.description, Linear, packed))
    )
    report = reports.cache_report(stage.fleet, stage["m"])
    assert report["weight_formats"] == ["Q4_0", "Q6_K"]
    assert 0.28 < report["weight_bytes"] / dense["weight_bytes"] < 0.41  # 4.5 and 6.6 bits of 16
    assert reports.overview(stage.fleet, stage.now)["models"][0]["cache"] == report
    stage.load("m")
    assert stage.groups("m")[0].spec.memory_plan.weight_bytes == report["weight_bytes"]


def test_a_rebuild_keeps_an_fp8_kv_cache():
    stage = Stage({"m": {"kv_cache_dtype": "fp8", "num_tokens": 4096}})
    stage.settle()
    assert reports.cache_report(stage.fleet, stage["m"])["kv_cache_dtype"] == "fp8"
    stage.load("m")
    _, target = plan_rebuild(stage.fleet, stage["m"], RebuildRequest("m", "", num_tokens=8192))
    assert target.memory_plan.geometry.cost.pools[FULL_POOL].dtype is DType.FLOAT8
