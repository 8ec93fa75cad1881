"""What the host tier keeps and gives back, without tensors."""

import pytest

from kvcache.host_tier import TierLayout
from kvcache.sizing import SizingError
from tests.support.simulation import cost_of, geometry
from tests.support.tiers import Host, TieredSimulation
from workers.engine.rebuild_participant import RebuildParticipant
from workers.messages import Request
from workers.rebuild import RebuildOrder, RebuildPhase, RebuildStep

HYBRID = geometry(128, 100, window=64)


def prompt(seed, length=1000):
    return [seed] * length


def group(host=None, size=HYBRID, **options):
    return TieredSimulation(size, host or Host(size.cost, 1024, 512), **options)


@pytest.mark.parametrize("size", [HYBRID, geometry(128)])
def test_a_working_set_of_four_times_the_device_hits_every_time(size):
    cache = group(size=size)
    assert [cache.cached(prompt(seed, 1024)) for seed in range(8)] == [0] * 8
    assert [cache.cached([*prompt(seed, 1024), 9]) for seed in range(8)] == [1024] * 8


def test_the_next_group_resumes_from_any_checkpoint_but_not_for_another_tenant_or_other_weights():
    first = group()
    first.cached(prompt(1), reply=40)
    assert group(first.host).cached([*prompt(1), *[7] * 39, 2]) == 1024
    assert group(first.host).cached([*prompt(1, 990), 2, 2, 2]) == 976
    assert group(first.host).cached([*prompt(1, 700), 2]) == 512
    assert group(first.host).cached(prompt(1), salt="other") == 0
    assert group(first.host, identity="other weights").cached(prompt(2)) == 0
    assert group(first.host).cached(prompt(1)) == 0


def test_where_a_prompt_parts_from_one_in_the_tier_becomes_a_checkpoint():
    first = group()
    first.cached(prompt(1))
    second = group(first.host)
    assert [second.cached(prompt(1, 320) + prompt(seed, 200)) for seed in (2, 3)] == [0, 320]


def test_a_prompt_that_is_to_be_scored_is_not_loaded_beyond_where_scoring_begins():
    first = group()
    first.cached(prompt(1))
    second = group(first.host)
    second.scheduler.add(Request("scored", prompt(1), 1, score_from=600))
    (job,) = second.scheduler.schedule().token_counts
    assert job.computed == 512


def test_a_full_tier_drops_the_end_of_the_prefix_used_longest_ago_also_after_a_restart():
    size = geometry(128)
    host = Host(size.cost, 50)
    for seed in (1, 2, 1, 3):
        group(host, size).cached(prompt(seed, 321), reply=1)
    assert host.usage.full_tokens == 800
    assert [group(host, size).cached(prompt(seed, 321), reply=1) for seed in (1, 3, 2)] == [320, 320, 160]


def test_a_prefix_longer_than_the_tier_keeps_its_beginning():
    size = geometry(128)
    host = Host(size.cost, 20)
    assert [group(host, size).cached(prompt(1)) for _ in range(3)] == [0, 320, 320]


def test_running_requests_go_on_while_a_prefix_comes_back_and_a_failed_copy_is_a_miss():
    for fail, expected in ((False, 992), (True, 0)):
        first = group()
        first.cached(prompt(1))
        cache = group(first.host)
        running = cache.add([2], reply=10)
        cache.step()
        returning = cache.add(prompt(1))
        assert [[job.request.id for job in cache.step().token_counts] for _ in range(3)] == [[running]] * 3
        while cache.copies:
            cache.copy_one_page(fail)
        cache.step()
        cache.step()
        assert returning in cache.scheduler.running
        cache.run()
        assert (cache.outputs[returning].cached_tokens, cache.host.usage.failed_transfers) == (expected, fail)


def test_a_shrink_waits_for_a_save_and_what_it_evicts_comes_back():
    cache, target = group(size=geometry(128)), geometry(64)
    replica = RebuildParticipant(cache.scheduler, cache.resize_ranks, revision=0)
    for seed in (1, 2):
        cache.add(prompt(seed), reply=1)
    while cache.busy:
        cache.step()
    answer = replica.obey(RebuildOrder(1, RebuildStep.PREPARE, target))
    assert (answer.phase, answer.detail) == (
        RebuildPhase.DEFERRED,
        "running requests and transfers lock 124 full pages, and the target is 64",
    )
    while cache.copies:
        cache.copy_one_page()
    phases = [
        replica.obey(RebuildOrder(1, step, target)).phase
        for step in (RebuildStep.PREPARE, RebuildStep.APPLY, RebuildStep.COMMIT)
    ]
    assert phases == [RebuildPhase.PREPARED, RebuildPhase.APPLIED, RebuildPhase.COMMITTED]
    assert [cache.cached(prompt(seed)) for seed in (1, 2)] == [992, 992]


def test_a_shrink_that_a_transfer_defers_lets_no_running_request_grow_past_it():
    cache, target = group(size=geometry(128)), geometry(64)
    replica = RebuildParticipant(cache.scheduler, cache.resize_ranks, revision=0)
    older, _, brief = (cache.add(prompt(*shape), reply=n) for *shape, n in ((1, 500, 100), (2, 500, 100), (3, 320, 1)))
    while brief not in cache.outputs:
        cache.step()
    assert replica.obey(RebuildOrder(1, RebuildStep.PREPARE, target)).phase is RebuildPhase.DEFERRED
    for _ in range(20):
        cache.step()
    assert list(cache.scheduler.running) == [older]
    cache.cache.finish_transfers()
    assert replica.obey(RebuildOrder(1, RebuildStep.PREPARE, target)).phase is RebuildPhase.PREPARED


def test_the_checkpoints_that_one_step_passes_are_saved_in_one_transfer():
    size = geometry(512, 512, window=64, prefill=4096)
    first = group(size=size)
    first.add(prompt(1, 5000))
    first.step()
    assert len(first.copies) == 1
    first.cache.finish_transfers()
    assert [group(first.host, size).cached([*prompt(1, end), 2]) for end in (4100, 2000, 600)] == [4096, 1536, 512]


@pytest.mark.parametrize("tp_size", [1, 3])
@pytest.mark.parametrize("cost", [cost_of(16, None, 999, 0), cost_of(16, 40, 70, 5001), cost_of(128, 128, 0, 777)])
def test_the_layout_fills_its_size_and_names_the_least_that_would_do(cost, tp_size):
    layout = TierLayout.within(1 << 20, cost, tp_size)
    assert 0.95 * (1 << 20) < layout.share(tp_size - 1).stop <= 1 << 20
    assert cost.bytes(layout.slots) <= len(layout.share(0))
    with pytest.raises(SizingError, match="host_cache is 100 bytes; it must be at least"):
        TierLayout.within(100, cost, tp_size)
