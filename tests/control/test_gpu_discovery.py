"""How a node finds its GPUs and learns that torch cannot use them, with the real pynvml on a stand-in driver."""

import json
import os
import pickle
import subprocess
import sys

import pynvml
import pytest

from cluster.node.nvml import read_driver
from tests.support.nvml import MIB, Card, driver, torch_built_for, uuid_of
from tests.support.ray_cluster import ROOT, program

DISCOVER = """
import pickle, sys
from cluster.node.devices import DeviceSettings, discover
from cluster.node.nvml import count_gpus
gpus = int(sys.argv[1]) if sys.argv[1:] else count_gpus()
devices = discover({"CPU": 1, "GPU": gpus}, DeviceSettings()).devices
assert "torch" not in sys.modules
sys.stdout.buffer.write(pickle.dumps(devices))
"""
OLD_DRIVER = {"version": "570.86.15", "cuda": 12_080}


def environment(variables):
    inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return inherited | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(ROOT)} | variables


def devices_with(variables, gpus_in_ray=None):
    command = [sys.executable, "-c", DISCOVER, *([str(gpus_in_ray)] if gpus_in_ray else [])]
    return pickle.loads(subprocess.check_output(command, env=environment(variables)))


def test_a_card_has_the_memory_that_is_free_and_like_cards_stay_identical(tmp_path):
    cards = [Card(free, "Large", (8, 9)) for free in (22_900.5, 24_100, 9000)] + [Card(23_000, "Old", (7, 5))]
    devices = devices_with(driver(tmp_path, cards))
    assert [device.memory / MIB for device in devices] == [22_900, 22_900, 9000, 23_000]
    assert [(each.product, each.fastest_dtype) for each in devices[2:]] == [("Large", "bfloat16"), ("Old", "float16")]
    assert [device.fault for device in devices] == [None] * 4


@pytest.mark.parametrize(
    ("visible", "found"),
    [
        ("2,0", [("gpu0", "C"), ("gpu1", "A")]),
        (f"{uuid_of(1)},{uuid_of(2)}", [("gpu0", "B"), ("gpu1", "C")]),
        ("", [("cpu0", "")]),
    ],
)
def test_cuda_visible_devices_chooses_the_cards_and_their_order(tmp_path, visible, found):
    variables = driver(tmp_path, [Card(1000, name) for name in "ABC"]) | {"CUDA_VISIBLE_DEVICES": visible}
    assert [(device.name, device.product) for device in devices_with(variables)] == found


def test_a_card_that_the_driver_cannot_describe_has_a_fault_and_spares_the_others(tmp_path):
    variables = driver(tmp_path, [Card(1000, lost=True), Card(1000)]) | {"CUDA_VISIBLE_DEVICES": f"0,1,2,{uuid_of(9)}"}
    devices = devices_with(variables, gpus_in_ray=4)
    assert [device.memory // MIB for device in devices] == [0, 1000, 0, 0]
    assert [device.fault for device in devices] == [
        "NVIDIA's driver cannot describe GPU 0: GPU is lost",
        None,
        "NVIDIA's driver cannot describe GPU 2: Invalid Argument",
        f"NVIDIA's driver cannot describe GPU {uuid_of(9)}: Not Found",
    ]


def test_a_driver_that_is_not_loaded_means_no_gpus_or_unusable_ones_if_ray_claims_some(tmp_path):
    variables = driver(tmp_path, [Card(1000)], init_error=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    variables |= torch_built_for(tmp_path, "13.0", ROOT)
    assert [device.name for device in devices_with(variables)] == ["cpu0"]
    (card,) = devices_with(variables, gpus_in_ray=1)
    assert card.fault == "NVIDIA's driver cannot describe GPU 0: Driver Not Loaded"


def test_a_machine_without_the_library_has_no_gpus():
    if read_driver():
        pytest.skip("this machine has NVIDIA's driver")
    assert [device.name for device in devices_with({"TRITON_INTERPRET": "0"})] == ["cpu0"]


@pytest.mark.parametrize(
    ("torch_cuda", "version", "cuda"),
    [
        pytest.param("13.0", "580.65.06", 13_000, id="the same CUDA"),
        pytest.param("12.8", "525.60.13", 12_000, id="an earlier minor version"),
        pytest.param("12.6", "590.44.01", 13_010, id="a later major version"),
        pytest.param("13.0", "535.230.02", 13_000, id="a forward-compatibility package"),
    ],
)
def test_a_driver_that_suits_torch_is_accepted(tmp_path, torch_cuda, version, cuda):
    variables = driver(tmp_path, [Card(1000)], version, cuda) | torch_built_for(tmp_path, torch_cuda, ROOT)
    assert [(device.name, device.fault) for device in devices_with(variables)] == [("gpu0", None)]


@pytest.mark.parametrize(
    ("torch_cuda", "version", "cuda", "message"),
    [
        ("13.0", "570.86.15", 12_080, "needs NVIDIA driver 580 or later, but the driver is 570.86.15, for CUDA 12.8"),
        ("12.6", "470.256.02", 11_040, "needs NVIDIA driver 525 or later, but the driver is 470.256.02"),
        ("99.0", "580.65.06", 13_000, "needs an NVIDIA driver for CUDA 99, but the driver is 580.65.06"),
        ("13.0", "580.65.06", 12_080, "a libcuda.so.1 for CUDA 12.8 is loaded in place of the driver's own"),
        ("13.0", "580.65.06", 0, "libcuda.so.1 cannot be loaded"),
        (None, "580.65.06", 13_000, "torch 2.13.0 is built without CUDA"),
    ],
)
def test_every_card_is_unusable_with_a_torch_that_cannot_use_the_driver(tmp_path, torch_cuda, version, cuda, message):
    variables = driver(tmp_path, [Card(1000)] * 2, version, cuda) | torch_built_for(tmp_path, torch_cuda, ROOT)
    first, second = devices_with(variables)
    assert message in first.fault and second.fault == first.fault


def test_tritons_interpreter_needs_no_cuda(tmp_path):
    variables = driver(tmp_path, [Card(1000)], **OLD_DRIVER) | torch_built_for(tmp_path, None, ROOT)
    assert [device.fault for device in devices_with(variables | {"TRITON_INTERPRET": "1"})] == [None]


@pytest.mark.parametrize(
    ("flags", "is_refused"),
    [([], True), (["--gpus=1"], False), (["--device=cpu", "--cpu-devices=1"], False)],
    ids=["this machine's GPUs", "imaginary GPUs", "the CPU"],
)
def test_check_refuses_only_what_would_run_on_an_old_driver(tiny, tmp_path, flags, is_refused):
    variables = driver(tmp_path, [Card(24_000)], **OLD_DRIVER) | torch_built_for(tmp_path, "13.0", ROOT)
    command = [program("muntin"), "check", tiny("llama"), "--json", *flags]
    done = subprocess.run(command, env=environment(variables), capture_output=True, text=True)
    (report,) = json.loads(done.stdout)["models"]
    if is_refused:
        assert done.returncode == 1
        assert "needs NVIDIA driver 580 or later, but the driver is 570.86.15" in report["error"]
    else:
        assert (done.returncode, report["error"]) == (0, None)
