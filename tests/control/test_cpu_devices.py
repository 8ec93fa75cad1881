"""Which cores each CPU device gets, on a machine with two sockets whose cores are numbered as Linux often does."""

import pytest

from cluster.node.devices import DeviceSettings, discover
from workers import cpu_info


@pytest.fixture
def two_sockets(tmp_path, monkeypatch):
    """Cores 0 to 3 lie on node 0, and 4 to 7 on node 1. Each shares its physical core with the one 8 higher."""
    for core in range(16):
        (tmp_path / f"cpu{core}/node{core % 8 // 4}").mkdir(parents=True)
        (tmp_path / f"cpu{core}/topology").mkdir()
        (tmp_path / f"cpu{core}/topology/thread_siblings_list").write_text(f"{core % 8},{core % 8 + 8}\n")
    monkeypatch.setattr(cpu_info, "_CPU_FOLDERS", tmp_path)
    monkeypatch.setattr(cpu_info, "usable_cores", lambda: tuple(range(16)))


def cores_by_device(count):
    return [sorted(seat.cores) for seat in discover({"CPU": 16}, DeviceSettings(cpu_devices=count)).seats.values()]


def test_a_device_keeps_to_one_numa_node_and_to_whole_physical_cores(two_sockets, caplog):
    assert cores_by_device(2) == [[0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]]
    assert cores_by_device(4) == [[0, 1, 8, 9], [2, 3, 10, 11], [4, 5, 12, 13], [6, 7, 14, 15]]
    assert [{core % 8 // 4 for core in cores} for cores in cores_by_device(6)] == [{0}] * 3 + [{1}] * 3
    assert not caplog.text


@pytest.mark.parametrize(("count", "device"), [(None, "cpu0"), (3, "cpu1")])
def test_a_device_that_must_span_numa_nodes_is_named_with_the_remedy(two_sockets, caplog, count, device):
    cores_by_device(count)
    assert f"The cores of {device} lie on several NUMA nodes" in caplog.text and "cpu_devices to 2 " in caplog.text


def test_this_machines_cores_can_be_placed():
    cores = cpu_info.usable_cores()
    assert all(0 <= cpu_info.place_of(core).physical_core <= core for core in cores)
