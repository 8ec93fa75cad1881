"""What the controller does with GPUs that have a fault."""

import logging
from dataclasses import replace

from cluster.control import reports
from cluster.state import Device, NodeReport
from kvcache.dtype import DType
from tests.support.fleet import GIB, Stage
from workers.spec import DeviceKind

FAULT = "the driver is too old"


def join(stage, node, faults, cpus=0):
    gpus = (Device(DeviceKind.GPU, index, 24 * GIB, DType.BFLOAT16, fault=fault) for index, fault in enumerate(faults))
    slices = (Device(DeviceKind.CPU, index, 4 * GIB, DType.BFLOAT16) for index in range(cpus))
    stage.fleet.update_node(NodeReport(node, 1, (*gpus, *slices)), stage.now)


def test_auto_is_refused_for_good_before_any_download_rather_than_moved_to_a_cpu():
    stage = Stage({"auto": {}, "on the cpu": {"device": "cpu"}}, nodes=())
    join(stage, "old", [FAULT, FAULT], cpus=1)
    stage.load("on the cpu")
    stage.ask("auto")
    assert stage.settle() == []
    failure = stage["auto"].failure
    assert (failure.cause, failure.permanent) == (f"the cluster has no usable GPU: {FAULT}", True)
    assert len(stage.groups("on the cpu")) == 1


def test_a_pinned_model_loads_once_a_usable_gpu_joins():
    stage = Stage({"m": {"pinned": True}}, nodes=())
    join(stage, "old", [FAULT])
    assert stage.settle() == []
    join(stage, "new", [None])
    assert stage.settle() == ["m"]
    assert [group.spec.node for group in stage.groups("m")] == ["new"]


def test_a_block_never_spans_an_unusable_gpu_and_the_refusal_names_it():
    stage = Stage({"m": {"pinned": True, "tensor_parallel_size": 2}}, nodes=())
    join(stage, "node", [None, FAULT, None])
    assert stage.settle() == []
    failure = stage["m"].failure
    assert failure.cause.endswith(f"more than 1 like GPU devices in a row; other GPUs are unusable: {FAULT}")
    assert not failure.permanent


def test_a_fault_is_logged_once_and_reported_with_each_device(caplog):
    stage = Stage({"m": {}}, nodes=())
    with caplog.at_level(logging.WARNING, "muntin"):
        join(stage, "node", [FAULT, None, FAULT])
        stage.fleet.update_node(replace(stage.fleet.nodes["node"], serial=2), stage.now)
    assert caplog.messages == [f"warning: node node cannot use gpu0, gpu2: {FAULT}"]
    report = reports.cluster_report(stage.fleet, stage.now)
    assert [device["error"] for device in report["devices"]] == [FAULT, None, FAULT]
