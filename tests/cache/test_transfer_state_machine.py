"""Transfers, page by page, racing with steps, cancellations, shrinks, rollbacks, failed copies and kills."""

from collections import Counter
from dataclasses import replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from kvcache.layout import FULL_POOL
from kvcache.transfers import Direction
from tests.support.simulation import geometry_of_pools, resized
from tests.support.tiers import Host, TieredSimulation
from workers.engine.rebuild_participant import RebuildParticipant
from workers.rebuild import RebuildOrder, RebuildPhase, RebuildStep

LONGEST = 48
STORIES = [[story] * 6 + [(story * i) % 3 for i in range(34)] for story in range(3)] + [[0] * 20 + [1] * 20]
sizes = st.tuples(st.integers(LONGEST, 3 * LONGEST), st.floats(0, 1))
seen = Counter()


class TransferMachine(RuleBasedStateMachine):
    @initialize(
        page_size=st.sampled_from([1, 4]),
        windows=st.sampled_from([(), (1,), (5,), (8,), (3, 8), (None, 5)]),
        size=sizes,
        host_tokens=st.sampled_from([24, 80, 400]),
        is_recurrent=st.booleans(),
    )
    def start(self, page_size, windows, size, host_tokens, is_recurrent):
        self.page_size, self.windows, self.is_recurrent = page_size, windows, is_recurrent
        self.committed = self.sized(*size)
        slots = host_tokens // page_size
        self.host = Host(self.committed.cost, slots, slots // 2, state_slots=host_tokens // 12)
        self.start_group()
        for story in STORIES:
            self.group.cached(story)
        self.start_group()

    def sized(self, tokens, share):
        full = tokens // self.page_size
        slots = 3 + tokens % 7 if self.is_recurrent else 0
        bare = geometry_of_pools(self.windows, full, 0, self.page_size, running=2, prefill=16, state_slots=slots)
        floor = min(full, bare.cost.minimum(2, 1))
        return resized(bare, window_pages=floor + int(share * (full - floor)))

    def start_group(self):
        self.group = TieredSimulation(self.committed, self.host)
        self.replica = RebuildParticipant(self.group.scheduler, self.group.resize_ranks, revision=0)
        self.expected, self.order, self.attempts = {}, None, 0
        for pool, pages in enumerate(self.group.cache.pools.all):
            self.watch(pool, pages)

    def watch(self, pool, pages):
        retire, group = pages.retire, self.group

        def retire_and_wipe(freed):
            for page in freed:
                assert not any((pool, page) in copy.pages for copy in group.copies), "a page was freed under a transfer"
                group.pages.pop((pool, page), None)
            retire(freed)

        pages.retire = retire_and_wipe

    def note(self, event):
        seen.update((event, direction) for direction in {copy.direction for copy in self.group.copies})
        if self.is_recurrent:
            state_pool = len(self.committed.pages) - 1
            seen.update(("snapshot", copy.direction) for copy in self.group.copies if state_pool in dict(copy.pages))

    @rule(story=st.sampled_from(STORIES), length=st.integers(1, 40), reply=st.integers(1, 8), salt=st.booleans())
    def arrive(self, story, length, reply, salt):
        self.expected[self.group.add(story[:length], reply, "other" if salt and length % 2 else "")] = reply
        self.group.step()

    @rule(stories=st.permutations(STORIES), fail=st.booleans())
    def arrive_beside_a_running_request(self, stories, fail):
        self.arrive(stories[0], 2, 8, False)
        self.arrive(stories[1], 36, 2, False)
        if fail:
            self.copy(4, fail)

    @rule(count=st.integers(1, 6))
    def step(self, count):
        for _ in range(count):
            self.group.step()

    @precondition(lambda self: self.group.copies)
    @rule(count=st.integers(1, 12), fail=st.sampled_from([False, False, True]))
    def copy(self, count, fail):
        for left in reversed(range(count)):
            if self.group.copies:
                seen["failure", self.group.copies[0].direction] += fail and not left
                self.group.copy_one_page(fail and not left)

    @precondition(lambda self: self.group.busy)
    @rule(pick=st.integers(0, 9))
    def cancel(self, pick):
        jobs = [*self.group.scheduler.waiting, *self.group.scheduler.running.values()]
        self.note("cancel")
        self.group.scheduler.cancel(request := jobs[pick % len(jobs)].request.id)
        del self.expected[request]

    @precondition(lambda self: not self.order)
    @rule(size=sizes, preempt=st.booleans())
    def begin_rebuild(self, size, preempt):
        self.attempts += 1
        self.order = RebuildOrder(self.attempts, RebuildStep.PREPARE, self.sized(*size), preempt)
        self.obey(RebuildStep.PREPARE)

    @precondition(lambda self: not self.order)
    @rule(
        stories=st.permutations(STORIES),
        fresh=st.booleans(),
        preempt=st.booleans(),
        orders=st.lists(st.booleans(), max_size=2),
    )
    def shrink_in_a_rush(self, stories, fresh, preempt, orders):
        """Loads of old stories, or saves of fresh ones, are under way when the orders come."""
        self.arrive(stories[0], 2, 8, False)
        for story in stories[1:3]:
            self.expected[self.group.add(story, 1, str(self.attempts) if fresh else "")] = 1
        self.step(6 if fresh else 1)
        self.begin_rebuild((LONGEST, 1), preempt)
        for roll_back in orders:
            if self.order:
                self.go_on_with_rebuild(roll_back)

    @precondition(lambda self: self.order)
    @rule(roll_back=st.booleans())
    def go_on_with_rebuild(self, roll_back):
        following = {
            RebuildPhase.DEFERRED: RebuildStep.PREPARE,
            RebuildPhase.PREPARED: RebuildStep.APPLY,
            RebuildPhase.APPLIED: RebuildStep.COMMIT,
        }
        self.obey(RebuildStep.ROLL_BACK if roll_back else following[self.phase])

    def obey(self, step):
        shrinks = self.order.target.full_pages < self.committed.full_pages
        self.note(
            {RebuildStep.APPLY: "shrink" if shrinks else "growth", RebuildStep.ROLL_BACK: "rollback"}.get(step, step)
        )
        answer = self.replica.obey(replace(self.order, step=step))
        self.phase = answer.phase
        seen["deferred"] += "transfers" in answer.detail
        if self.phase >= RebuildPhase.COMMITTED:
            self.committed = self.order.target if self.phase is RebuildPhase.COMMITTED else self.committed
            self.order = None
            assert self.group.cache.geometry == self.committed

    @precondition(lambda self: self.group.copies)
    @rule()
    def kill(self):
        """In the middle of a page."""
        self.note("kill")
        self.group.copy_one_page(fail=True)
        self.start_group()

    @invariant()
    def the_tier_stays_inside_its_size(self):
        usage = self.host.usage
        layout = self.host.layout
        assert usage.full_tokens <= layout.slots[FULL_POOL] * self.page_size
        assert usage.window_tokens <= layout.cost.window_count(layout.slots) * self.page_size
        assert usage.snapshots <= layout.cost.state_count(layout.slots)

    def teardown(self):
        self.group.run()
        while self.order:  # a deferred shrink goes through by itself
            before = self.phase
            self.go_on_with_rebuild(roll_back=False)
            assert self.phase > before
        assert {request: len(self.group.outputs[request].tokens) for request in self.expected} == self.expected
        assert [usage.locked for usage in self.group.cache.usage()] == [0] * len(self.committed.pages)
        self.start_group()
        for story in STORIES:  # reads, and so checks, what the tier has been left with
            self.group.cached(story)


def test_no_race_with_a_transfer_loses_a_page_or_gives_a_wrong_one():
    run_state_machine_as_test(TransferMachine, settings=settings(max_examples=160, stateful_step_count=40))
    races = [
        (event, way) for event in ("cancel", "shrink", "rollback", "failure", "kill", "snapshot") for way in Direction
    ]
    assert all(seen[race] for race in [*races, "deferred"]), seen
