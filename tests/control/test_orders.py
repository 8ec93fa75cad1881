"""The parts of the controller that wait on nodes, with the nodes played by the test."""

import asyncio
from types import SimpleNamespace

import pytest

from cluster.control.rebuild.coordinator import RebuildCoordinator
from cluster.control.rebuild.driver import apply_verdict
from cluster.control.rebuild.target import plan_rebuild
from cluster.control.rebuild.transaction import RebuildTransaction
from cluster.control.reconciler import log_cache
from cluster.rebuild_request import RebuildRequest
from kvcache.cache import PoolUsage
from tests.support.fleet import Stage
from workers.status import EngineStatus

KEYS = {"max_running_requests": 4, "max_prefill_length": 512, "num_tokens": 32_768}


def test_a_report_agrees_with_its_replicas_although_a_rebuild_ends_while_they_are_asked():
    stage = Stage({"m": KEYS})
    stage.load("m")
    model = stage["m"]
    present, target = plan_rebuild(stage.fleet, model, RebuildRequest("m", "", num_pages=4000))

    async def refresh(*_):
        geometry, idle = (model.rebuilt or present).memory_plan.geometry, PoolUsage(0, 0, 0)
        answer = EngineStatus(geometry, model.revision, 0, 0, (idle, idle))
        if model.is_rebuilding:  # it ends while the answer is on its way
            model.rebuild.advance({}, stage.now, 1)
            apply_verdict(stage.fleet, model, model.rebuild, stage.now)
        stage.change("m", engine=answer)

    rebuilds = RebuildCoordinator(stage.fleet, SimpleNamespace(refresh=refresh), mover=None, runtime=None)
    model.rebuild = RebuildTransaction(1, "", present.memory_plan, target, (), False, stage.now, 1)
    report = asyncio.run(rebuilds.report(model))
    sizes = [(each["revision"], each["geometry"]["num_pages"]) for each in (report, *report["replicas"])]
    assert sizes == [(1, 4000), (1, 4000)]


@pytest.mark.parametrize(("ratio", "raised"), [(0.01, True), (0.5, False), (None, False)])
def test_a_ratio_that_was_raised_to_the_minimum_is_a_warning_event(ratio, raised):
    stage = Stage({"m": KEYS | {"swa_full_tokens_ratio": ratio}})
    stage.ask("m")
    stage.settle()
    log_cache(stage.fleet, stage.groups("m")[0].spec, stage.now)
    minimum = 158 + 2 * 512 // 16
    warning = f"swa_full_tokens_ratio 0.01 is below the window pool's minimum, and was raised to {minimum / 2048:.4g}"
    assert len(stage.groups("m")) == 1
    assert [event.message for event in stage.fleet.events if event.kind == "warning"] == [warning] * raised
