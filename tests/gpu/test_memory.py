"""A card's memory: how it is measured, and what slabs take of it."""

from hypothesis import given
from hypothesis import strategies as st

from cluster.node.devices import DeviceSettings, discover
from kvcache.slab_size import gpu_slab_overhead, slab_pages
from tests.support.simulation import cost_of

MIB = 1 << 20


def test_a_card_has_the_memory_that_is_free_and_like_cards_stay_identical(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("""#!/bin/sh
[ "$2" = --query-gpu=name,memory.free,compute_cap ] || exit 2
case $1 in
  --id=0) echo 'Large, 22900, 8.9';;
  --id=1) echo 'Large, 24100, 8.9';;
  --id=2) echo 'Large, 9000, 8.9';;
  --id=3) echo 'Old, 23000, 7.5';;
  *) exit 6;;
esac
""")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices = discover({"GPU": 5}, DeviceSettings()).devices
    assert [device.memory // MIB for device in devices] == [22900, 22900, 9000, 23000, 0]
    assert [device.fastest_dtype for device in devices[2:4]] == ["bfloat16", "float16"]


@given(st.lists(st.integers(1, 40_000), min_size=2, max_size=2), st.integers(1, 200), st.floats(0, 1))
def test_the_ledger_covers_the_allocators_rounding_and_a_slab_held_twice(kibibytes, gibibytes, share):
    sizes = [size << 10 for size in kibibytes]
    memory = gibibytes << 30
    lost = 0
    largest = 0
    for size, room in zip(sizes, (share * memory, (1 - share) * memory), strict=True):
        per_slab = slab_pages(size, on_gpu=True)
        whole, rest = divmod(int(room) // size, per_slab)
        lost += whole * (-per_slab * size % (2 * MIB)) + (20 * MIB if rest else 0)  # a short slab may take a segment
        largest = max(largest, per_slab * size)
    overhead = gpu_slab_overhead(cost_of(16, 128, *sizes), memory)
    assert lost + largest <= overhead <= 300 * MIB + memory // 100
