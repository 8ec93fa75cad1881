"""What slabs take of a card's memory."""

from hypothesis import given
from hypothesis import strategies as st

from kvcache.slab_size import gpu_slab_overhead, slab_pages
from tests.support.simulation import cost_of

MIB = 1 << 20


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
