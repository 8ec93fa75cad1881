import numpy as np
import pytest
import torch

from kvcache.dtype import DType
from kvcache.geometry import CapacitySource, Geometry, PageCost
from kvcache.layout import FULL_POOL, CacheLayout, Entry, LayerCache, PoolSpec, Region
from kvcache.pools import OutOfPages, PageAllocator, PageError
from kvcache.sizing import Defaults, Sizing, least_bytes, solve
from kvcache.slab_size import CPU_SLAB_BYTES
from kvcache.slabs import KVStorage, Slabs
from workers.model.sharding import WINDOW_POOL


def test_freeing_a_window_page_keeps_its_full_page_and_clears_the_pairing():
    pools = PageAllocator([8, 4])
    first, second = pools.allocate(2)
    pools.free_partners(pools.paired[0], [first])
    assert (pools.paired[0].is_paired(first), pools.paired[0].is_paired(second)) == (False, True)
    assert (pools.full.free, pools.paired[0].free) == (6, 3)


def test_freeing_an_unpaired_page_raises():
    pools = PageAllocator([8, 4])
    pages = pools.allocate(1)
    pools.free_partners(pools.paired[0], pages)
    with pytest.raises(PageError, match="no partner"):
        pools.free_partners(pools.paired[0], pages)


def test_freeing_a_page_twice_raises_even_within_one_group():
    pools = PageAllocator([8, 4])
    pages = pools.allocate(1)
    with pools.grouped_frees():
        pools.free(pages)
        with pytest.raises(PageError, match="already free"):
            pools.free(pages)


def test_a_grouped_free_survives_its_caller_overwriting_the_array():
    pools = PageAllocator([4, 4])
    pages = np.array(pools.allocate(4))
    freed, kept = pages[:2].tolist(), pages[2:].tolist()
    with pools.grouped_frees():
        pools.free(pages[:2])
        pages[:2] = kept
        assert pools.full.free == 0
    assert sorted(pools.allocate(2)) == sorted(freed)


def test_an_allocation_that_fails_in_the_window_pool_takes_nothing():
    pools = PageAllocator([8, 2])
    with pytest.raises(OutOfPages):
        pools.allocate(3)
    assert (pools.full.free, pools.paired[0].free) == (8, 2)


def test_a_layout_places_compressed_shared_and_two_pool_layers():
    window, compressed = Entry(WINDOW_POOL, (2, 5)), Entry(FULL_POOL, (3,), tokens=4)
    state = Entry(WINDOW_POOL, (7,), tokens=8)
    layers = LayerCache((window, compressed, state)), LayerCache((window, compressed)), LayerCache(reads=1)
    layout = CacheLayout((PoolSpec("full", DType.BFLOAT16), PoolSpec("window", DType.BFLOAT16, 8)), layers, page_size=8)
    assert (layout.page_bytes(WINDOW_POOL), layout.page_bytes(FULL_POOL)) == (2 * (80 + 7 + 80), 2 * (6 + 6))
    assert layout.region(0, 2) == Region(WINDOW_POOL, 80, 87)
    assert layout.region(1) == layout.region(2) == Region(WINDOW_POOL, 87, 167)
    assert layout.region(2, 1) == Region(FULL_POOL, 6, 12)


def test_each_pool_has_its_own_element_type_and_size():
    pools = PoolSpec("full", DType.BFLOAT16), PoolSpec("window", DType.FLOAT16, 8), PoolSpec("state", DType.FLOAT32, 1)
    layout = CacheLayout(pools, (LayerCache(tuple(Entry(pool, (3,)) for pool in range(3))),), page_size=4)
    cost = PageCost(4, pools, tuple(map(layout.page_bytes, range(3))))
    geometry = Geometry(cost, (7, 5, 2), CapacitySource.DERIVED, 1, 1)
    held = [(slabs.dtype, slabs.pages) for slabs in KVStorage(layout, geometry, torch.device("cpu")).pools.values()]
    assert held == [(torch.bfloat16, 7), (torch.float16, 5), (torch.float32, 2)]
    assert geometry.bytes == 12 * (7 * 2 + 5 * 2 + 2 * 4)


def test_a_model_without_pools_is_sized_and_stored_in_no_bytes():
    cost, sizing, defaults = PageCost(16, (), ()), Sizing(512), Defaults(8, 64)
    geometry = solve(sizing, cost, 0, defaults)
    assert (geometry.pages, geometry.bytes, geometry.effective_prefill) == ((), 0, 64)
    assert least_bytes(sizing, cost, defaults) == 0
    assert KVStorage(CacheLayout((), (), 16), geometry, torch.device("cpu")).pools == {}


def test_pages_are_read_back_across_slabs():
    slabs = Slabs(5, CPU_SLAB_BYTES // 4 // 2, torch.float32, torch.device("cpu"))
    pages, region = np.array([4, 0, 3], np.int32), Region(FULL_POOL, 10, 14)
    slabs.write(pages, region, np.array([1, 0, 1], np.int32), torch.tensor([[1.0, 2], [3, 4], [5, 6]]))
    assert slabs.read(pages, region).tolist() == [[0, 0, 1, 2], [3, 4, 0, 0], [0, 0, 5, 6]]
    assert slabs.addresses.count_nonzero() == 3


def test_slabs_keep_moved_pages_and_their_table_while_they_shrink_and_grow():
    slabs = Slabs(11, CPU_SLAB_BYTES // 4 // 4, torch.float32, torch.device("cpu"))
    pages, region, table = np.arange(11, dtype=np.int32), Region(FULL_POOL, 0, 1), slabs.addresses.data_ptr()
    slabs.write(pages, region, np.zeros_like(pages), torch.arange(11.0)[:, None])
    slabs.move({10: 1, 7: 5})
    slabs.resize(6)
    assert (slabs.pages, slabs.addresses.count_nonzero()) == (6, 2)
    slabs.resize(9)
    assert slabs.read(pages[:9], region).flatten().tolist() == [0, 10, 2, 3, 4, 7, 0, 0, 0]
    assert slabs.addresses.data_ptr() == table
