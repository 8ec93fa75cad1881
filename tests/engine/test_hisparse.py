"""HiSparse on the CPU and reference back ends."""

import os
from itertools import product
from pathlib import Path

import pytest

from kvcache.layout import FULL_POOL
from tests.support.cases import sampled
from tests.support.engines import generate, generate_and_check, rebuild, running
from tests.support.models import tokens
from tests.support.offloading import check_hisparse, check_hisparse_with_drafts
from tests.support.speculation import speculation
from workers.model.sharding import WINDOW_POOL

TOP_K = 8
BUFFERS = [TOP_K, 20, 256]  # the least, a middling one, and one that holds everything


@pytest.fixture
def folder(tiny):
    return tiny("sparse_deepseek_v4")


@pytest.mark.parametrize(
    ("size", "reference", "tp_size"),
    sampled(product(BUFFERS, [False, True], [1, 2]), [(TOP_K, True, 1), (20, False, 2), (256, False, 1)]),
)
def test_replies_match_transformers_with_prefix_hits_and_across_a_rebuild(folder, size, reference, tp_size):
    with running(folder, hot_buffer_size=size, reference=reference, tp_size=tp_size) as engine:
        check_hisparse(engine, folder)


@pytest.mark.parametrize("size", BUFFERS)
def test_a_rejected_draft_leaves_no_entry_in_a_buffer(folder, size):
    with running(folder, hot_buffer_size=size, speculation=speculation(max_tokens=7)) as engine:
        check_hisparse_with_drafts(engine, folder, reply=60)


def test_a_buffer_that_holds_everything_misses_each_entry_once_at_most(folder):
    with running(folder, hot_buffer_size=256) as engine:
        generate(engine, [tokens(100, seed=1)], 101)
        traffic = engine.status().hisparse_traffic
    layers = 2
    assert traffic.hits + traffic.misses == layers * 100 * TOP_K
    assert traffic.misses <= layers * 200 // 4


def test_a_window_shrink_frees_compressor_state_and_keeps_the_entries_in_host_memory(folder):
    prompts = [tokens(300, seed) for seed in range(12)]
    sizes = {"max_running_requests": 1, "max_prefill_length": 128, "num_tokens": 8192, "swa_num_tokens": 4096}
    with running(folder, hot_buffer_size=TOP_K, **sizes) as engine:
        storage = engine.runner.storage
        generate(engine, prompts, 1)
        full = engine.cache.usage()[FULL_POOL]
        rebuild(engine, window_pages=10)
        assert (storage.pools[WINDOW_POOL].pages, storage.host_part.pages) == (10, 64)
        assert engine.cache.usage()[FULL_POOL] == full
        kept, lost = (generate_and_check(engine, folder, [prompts[index]], 3)[0] for index in (-1, 0))
        assert (kept.cached_tokens, lost.cached_tokens) == (256, 0)


def test_the_host_tier_keeps_both_parts_of_a_page(folder):
    with os.fdopen(os.memfd_create("tier"), "wb") as file:
        file.truncate(16 << 20)
        tier = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
        for cached_tokens in (0, 256):
            with running(folder, hot_buffer_size=TOP_K, host_tier=tier) as engine:
                assert generate_and_check(engine, folder, [tokens(300, seed=1)], 4)[0].cached_tokens == cached_tokens
