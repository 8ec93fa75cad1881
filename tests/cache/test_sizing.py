import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcache.sizing import Defaults, Sizing, SizingError, least_bytes, solve
from tests.support.simulation import Simulation, cost_of

PLENTY = 1 << 50
DEFAULTS = Defaults(max_running_requests=32, max_prefill_length=512)
HYBRID = cost_of(page_size=16, window=256, full_bytes=1000, window_bytes=1000)

PUBLISHED_COST = cost_of(page_size=128, window=128, full_bytes=1, window_bytes=1)
PUBLISHED = Sizing(131_072, max_running_requests=4, max_prefill_length=24_576, num_tokens=4096 * 128)


def published():
    return solve(PUBLISHED, PUBLISHED_COST, PLENTY, replace(DEFAULTS, ratio=0))


def test_the_prefill_length_alone_sizes_the_published_window_pool():
    geometry = published()
    assert (geometry.window_pages, geometry.window_pages * 128) == (407, 52_096)
    assert geometry.window_pages / geometry.full_pages == 0.099365234375
    assert (geometry.prefill_cap, geometry.effective_prefill) == (24_576, 24_576)
    assert (geometry.source, geometry.limiting_reason) == ("derived", "requested_and_swa_pool")


def test_a_long_prompt_runs_in_the_published_chunks():
    simulation = Simulation(published())
    simulation.cached(range(65_525), reply=1)
    assert simulation.chunks == [24_576, 24_576, 16_373]


def test_a_smaller_window_pool_lowers_the_prefill_limit_as_published():
    geometry = solve(replace(PUBLISHED, swa_num_tokens=41_344, down_to_floor=True), PUBLISHED_COST, PLENTY, DEFAULTS)
    assert (geometry.requested_prefill, geometry.prefill_cap, geometry.effective_prefill) == (24_576, 19_200, 19_200)
    assert (geometry.source, geometry.limiting_reason) == ("explicit", "swa_pool")


@pytest.mark.parametrize(("ratio", "full", "window"), [(0.3, 113_410, 34_023), (0.2, 129_604, 25_921)])
def test_the_ratio_divides_the_same_bytes_as_published(ratio, full, window):
    cost, budget = cost_of(page_size=1, window=512, full_bytes=1, window_bytes=2), 113_410 + 2 * 34_023
    geometry = solve(Sizing(65_536, 4, 512, swa_full_tokens_ratio=ratio), cost, budget, DEFAULTS)
    assert (geometry.full_pages, geometry.window_pages) == pytest.approx((full, window), rel=1e-3)
    assert geometry.source == "explicit"


def test_a_ratio_below_the_minimum_is_raised_and_counts_as_derived():
    geometry = solve(Sizing(2048, 4, 512, num_tokens=32_768, swa_full_tokens_ratio=0.01), HYBRID, PLENTY, DEFAULTS)
    assert geometry.window_pages == 17 * 5 + 18 * 4 + 1 + 2 * 32
    assert geometry.source == "derived"


def test_a_window_pool_stops_at_the_full_pool_where_it_cannot_bind():
    geometry = solve(Sizing(2048, 4, 512, num_tokens=2048), HYBRID, PLENTY, DEFAULTS)
    assert (geometry.window_pages, geometry.prefill_cap, geometry.limiting_reason) == (128, 2048, "requested_limit")


def test_without_window_layers_there_is_no_window_pool_whatever_the_ratio():
    geometry = solve(Sizing(2048, swa_full_tokens_ratio=0.5), cost_of(16, None, 1000, 0), PLENTY, DEFAULTS)
    assert (geometry.window_pages, geometry.prefill_cap, geometry.effective_prefill) == (0, 0, 512)
    assert (geometry.source, geometry.limiting_reason) == ("none", "requested_limit")
    assert geometry.full_pages * 16 == 2 * 32 * 2048


def test_without_full_layers_the_budget_goes_to_the_window_pool():
    geometry = solve(Sizing(32_768, 4, 512), cost_of(16, 256, 0, 1000), 3_000_000, DEFAULTS)
    assert (geometry.full_pages * 16, geometry.window_pages) == (2 * 4 * 32_768, 3000)


def test_a_default_pool_stops_at_its_limit_unless_one_request_needs_more():
    cost, defaults = cost_of(16, None, 1000, 0), replace(DEFAULTS, cache_bytes=200_000)
    assert solve(Sizing(2048), cost, PLENTY, defaults).full_pages == 200
    assert solve(Sizing(8192), cost, PLENTY, defaults).full_pages == 512


def test_defaulted_limits_are_lowered_to_fit_and_given_ones_are_not():
    budget = (1024 + 300) * 1000
    lowered = solve(Sizing(16_384), HYBRID, budget, DEFAULTS)
    assert lowered.max_running_requests < 32
    assert solve(Sizing(16_384, max_prefill_length=1024), HYBRID, budget, DEFAULTS).effective_prefill == 1024
    with pytest.raises(SizingError, match="max_model_len is 16384"):
        solve(Sizing(16_384, max_running_requests=32), HYBRID, budget, DEFAULTS)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"swa_num_tokens": 4001}, "swa_num_tokens is 4001.* page size 16 from 3552 .* to 32768"),
        ({"swa_num_tokens": 3536}, "swa_num_tokens is 3536.* from 3552 .* to 32768"),
        ({"swa_num_tokens": 32_784}, "swa_num_tokens is 32784.* from 3552 .* to 32768"),
        ({"swa_num_tokens": 0}, "swa_num_tokens is 0.* from 3552"),
        ({"swa_num_tokens": 4000, "swa_full_tokens_ratio": 0.5}, "not both"),
        ({"swa_full_tokens_ratio": 0.0}, r"in \(0, 1\]"),
        ({"swa_full_tokens_ratio": float("nan")}, r"in \(0, 1\]"),
        ({"num_tokens": 32_770}, "num_tokens is 32770.* multiple of the page size 16"),
        ({"num_tokens": 1024}, "num_tokens is 1024.* from 2048 .* to 80000"),
        ({"num_tokens": 160_000}, "num_tokens is 160000.* from 2048 .* to 80000"),
    ],
)
def test_a_wrong_size_is_refused_with_the_valid_range(keys, message):
    with pytest.raises(SizingError, match=message):
        solve(replace(Sizing(2048, 4, 512, num_tokens=32_768), **keys), HYBRID, 6_000_000, DEFAULTS)


@given(
    cost=st.builds(cost_of, st.sampled_from([1, 16, 128]), st.integers(1, 600), st.integers(0, 9), st.integers(1, 9)),
    sizing=st.builds(
        Sizing,
        st.integers(2, 9000),
        st.none() | st.integers(1, 40),
        st.none() | st.integers(1, 3000),
        swa_full_tokens_ratio=st.none() | st.floats(0.001, 1),
    ),
    extra=st.integers(0, 50_000),
)
def test_any_budget_from_the_least_gives_a_geometry_that_keeps_every_rule(cost, sizing, extra):
    least = least_bytes(sizing, cost, DEFAULTS)
    with pytest.raises(SizingError):
        solve(sizing, cost, least - 1, DEFAULTS)
    geometry = solve(sizing, cost, least + extra, DEFAULTS)
    assert geometry.bytes <= least + extra
    assert geometry.full_pages * cost.page_size >= sizing.max_model_len
    assert geometry.window_pages <= geometry.full_pages
    assert geometry.effective_prefill == geometry.requested_prefill or geometry.window_pages == geometry.full_pages
    assert sizing.max_running_requests in (None, geometry.max_running_requests)
    assert sizing.max_prefill_length in (None, geometry.requested_prefill)


wild_counts = st.none() | st.integers(-300, 9000) | st.integers(-20, 600).map(lambda pages: 16 * pages) | st.just(10**9)


@settings(max_examples=500)
@given(
    cost=st.builds(cost_of, st.just(16), st.integers(1, 300), st.integers(0, 3), st.integers(1, 3)),
    sizing=st.builds(
        Sizing,
        st.integers(2, 3000),
        st.integers(1, 4),
        st.integers(1, 600),
        wild_counts,
        wild_counts,
        st.none(),
        st.booleans(),
    ),
    budget=st.integers(1, 3000),
)
def test_any_counts_give_a_sound_geometry_or_a_range_whose_ends_are_accepted(cost, sizing, budget):
    try:
        geometry = solve(sizing, cost, budget, DEFAULTS)
    except SizingError as error:
        if found := re.fullmatch(r"(\w+) is .* from (\d+) .* to (\d+) .*", str(error)):
            for end in found.groups()[1:]:
                try:
                    solve(replace(sizing, **{found[1]: int(end)}), cost, budget, DEFAULTS)
                except SizingError as next_error:
                    assert not str(next_error).startswith(found[1])
        return
    assert geometry.bytes <= budget
    assert min(geometry.full_pages, cost.reserve(sizing.max_running_requests) + 2) <= geometry.window_pages
    assert geometry.window_pages <= geometry.full_pages >= sizing.max_model_len / 16
    assert sizing.swa_num_tokens in (None, 16 * geometry.window_pages)
    assert sizing.num_tokens in (None, 16 * geometry.full_pages)
