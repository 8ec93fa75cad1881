"""The rule by which slots change hands."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.expert_traces import lru_misses, muntin_misses, optimal_misses
from benchmarks.routing_traces import RoutedStep, drifting_trace
from workers.kernels.slot_table import EMPTY, claim_slots, keep_hottest

ITEMS = 12
item_sets = st.sets(st.integers(0, ITEMS - 1), min_size=1).map(sorted)
heats = st.permutations(range(ITEMS)).map(lambda order: np.array(order, np.float32))


@given(st.integers(1, ITEMS), st.lists(st.tuples(item_sets, heats), max_size=8))
def test_a_claim_evicts_only_the_coldest_items_that_are_not_wanted(size, steps):
    owners = np.full(size, EMPTY)
    for wanted, heat in steps:
        held = set(owners.tolist()) - {EMPTY}
        slots, missed, evicted = claim_slots(owners, heat[owners], np.array(wanted))
        fetched = [item for item in wanted if item not in held][: size - len(held & set(wanted))]
        coldest = sorted(held - set(wanted), key=heat.__getitem__)[: max(0, len(held) + len(fetched) - size)]
        assert ([wanted[index] for index in missed], set(evicted.tolist())) == (fetched, set(coldest))
        assert set(owners.tolist()) - {EMPTY} == held - set(coldest) | set(fetched)
        assert all(owners[slot] == item for item, slot in zip(wanted, slots, strict=True) if slot != EMPTY)


@given(st.permutations([*range(8), EMPTY, EMPTY]), heats, st.integers(1, ITEMS))
def test_a_resize_keeps_the_hottest_in_their_slots_where_those_remain(owners, heat, count):
    resized = keep_hottest(np.array(owners), heat, count).tolist()
    hottest = sorted(range(8), key=lambda item: -heat[item])[:count]
    assert sorted(resized) == [EMPTY] * (count - len(hottest)) + sorted(hottest)
    assert all(resized[slot] == item for slot, item in enumerate(owners[:count]) if item in hottest)


def test_the_yardsticks_give_the_textbooks_figures():
    references = [7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1]  # Silberschatz, Operating System Concepts
    trace = [RoutedStep(np.eye(8, dtype=int)[[page]], rows=1) for page in references]
    assert (lru_misses(trace, slots=3), optimal_misses(trace, slots=3)) == (12, 9)


@pytest.mark.parametrize("options", [{}, {"requests": 4}, {"stickiness": 0.9}, {"skew": 0.3}, {"skew": 2.0}], ids=str)
def test_the_rule_misses_no_more_than_lru_under_drift_and_long_prompts(options):
    trace = drifting_trace(6, 64, 4, steps=300, seed=7, prompt_rows=1024, topic_steps=100, **options)
    for slots in (64, 128, 256):
        assert optimal_misses(trace, slots) <= muntin_misses(trace, slots) <= lru_misses(trace, slots)
