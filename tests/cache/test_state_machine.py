"""The cache against a naive model that knows, token by token, what every page and every state slot holds."""

from collections import Counter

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

from kvcache.cache import HybridKVCache
from kvcache.layout import FULL_POOL
from kvcache.sequence import PagedSequence
from kvcache.states import NO_STATE
from tests.support.simulation import geometry_of_pools

texts = st.lists(st.integers(0, 1), min_size=1, max_size=30)
picks = st.integers(0, 1000)
seen = Counter()


class CacheMachine(RuleBasedStateMachine):
    @initialize(
        page_size=st.sampled_from([1, 2, 4, 16]),
        windows=st.sampled_from([(), (1,), (3,), (8,), (9,), (3, 9), (8, None)]),
        full_tokens=st.integers(48, 160),
        share=st.floats(0.2, 1),
        state_slots=st.sampled_from([0, 0, 3, 6, 20]),
    )
    def start(self, page_size, windows, full_tokens, share, state_slots):
        self.size, self.windows = page_size, (None, *windows)  # by pool, leaving out the state pool
        self.is_recurrent = bool(state_slots)
        self.pools = range(len(self.windows))
        full = full_tokens // page_size
        window = max(1, int(full * share))
        self.cache = HybridKVCache(geometry_of_pools(windows, full, window, page_size, state_slots=state_slots))
        self.running, self.stopped, self.history = [], [], [[0]]
        self.slots = {}  # (pool, page, slot): the salt and the tokens up to and including that slot's
        self.states = {}  # by state slot: the salt and the tokens that it sums up
        self.freed = [[] for _ in self.pools]
        for index, pool in enumerate(self.cache.pools.all):
            self.watch(index, pool)

    def watch(self, index, pool):
        retire = pool.retire

        def retire_and_wipe(pages):
            retire(pages)
            if index not in self.pools:
                self.states = {slot: state for slot, state in self.states.items() if slot not in pages}
                return
            self.freed[index] += pages
            for page in pages:
                for slot in range(self.size):
                    self.slots.pop((index, page, slot), None)

        pool.retire = retire_and_wipe

    def places(self, sequence, position):
        """Where a token's entry lies in each pool."""
        page, slot = sequence.pages[position // self.size], position % self.size
        pages = [page, *(int(pool.partner_of[page]) for pool in self.cache.pools.all[1 : len(self.pools)])]
        return [(pool, page, slot) for pool, page in enumerate(pages)]

    def first_seen(self, pool, position):
        return max(0, position - self.windows[pool] + 1) if self.windows[pool] else 0

    def check_reads(self, sequence, position):
        """All that the token at `position` would attend to."""
        for earlier in range(position):
            expected = sequence.salt, *sequence.tokens[: earlier + 1]
            for pool, place in enumerate(self.places(sequence, earlier)):
                if earlier >= self.first_seen(pool, position):
                    assert self.slots.get(place) == expected

    def update_states(self, sequence, count, drafts=0):
        """Each segment must find the state of all tokens before it, and may overwrite only a slot of its own."""
        position, snapshots = sequence.computed, self.snapshots()
        own = self.cache.states.slots_of(sequence)[0]
        for source, target, tokens in self.cache.plan_states(sequence, count, drafts):
            if position:
                assert self.states[source] == (sequence.salt, *sequence.tokens[:position])
            else:
                assert source == NO_STATE
            assert target == own or target not in self.states, "a state in use was overwritten"
            position += tokens
            is_spare = drafts and position == sequence.computed + count + drafts
            assert tokens > 0 and (target == own or is_spare or position % self.size == 0)
            self.states[target] = sequence.salt, *sequence.tokens[:position]
            seen["snapshot"] += target != own and not is_spare
        assert position == sequence.computed + count + drafts
        seen["evicted for a snapshot"] += not snapshots <= self.snapshots()

    def snapshots(self):
        """The states that a new request could find."""
        return {self.states[slot] for slot in self.cache.pools.paired[-1].partner_of.tolist() if slot >= 0}

    def compute(self, sequence, count):
        self.run_rows(sequence, count)
        with self.cache.committing():
            self.cache.advance(sequence, count)

    def run_rows(self, sequence, count, drafts=0):
        if self.is_recurrent:
            self.update_states(sequence, count, drafts)
        for position in range(sequence.computed, sequence.computed + count + drafts):
            for place in self.places(sequence, position):
                assert place not in self.slots, "a slot in use was overwritten"
                assert place[1] >= 0
                self.slots[place] = sequence.salt, *sequence.tokens[: position + 1]
            self.check_reads(sequence, position)

    def try_admit(self, sequence, chunk):
        before = self.cache.usage()
        match = self.cache.match(sequence)
        assert match.resumable * self.size == self.longest_resumable(sequence)
        if count := self.cache.admit(sequence, match, chunk):
            self.running.append(sequence)
            seen["resumed from a snapshot"] += self.is_recurrent and match.resumable > 0
            self.compute(sequence, count)
        else:
            assert self.cache.usage() == before
            tokens = len(sequence.tokens)
            needed = [
                -(-window // self.size) + -(-chunk // self.size) if window else -(-tokens // self.size)
                for window in self.windows
            ]
            seen["refused for a slot"] += self.has_room(needed, state_slots=0)
            assert not self.has_room(needed, state_slots=2), "refused although it fits even if it shares nothing"

    def has_room(self, pages, state_slots):
        needed = [*pages, state_slots] if self.is_recurrent else pages
        return all(usage.free + usage.cached >= count for usage, count in zip(self.cache.usage(), needed, strict=True))

    def longest_resumable(self, sequence):
        held = {(pool, content) for (pool, _, _), content in self.slots.items()}
        own_slots = {self.cache.states.slots_of(each)[0] for each in self.running} if self.is_recurrent else ()
        snapshots = {state for slot, state in self.states.items() if slot not in own_slots}

        def present(pool, position):
            page_end = (position // self.size + 1) * self.size
            return (pool, (sequence.salt, *sequence.tokens[:page_end])) in held

        return max(
            end
            for end in range(0, len(sequence.tokens), self.size)
            if all(present(pool, at) for pool in self.pools for at in range(self.first_seen(pool, end), end))
            and (not (self.is_recurrent and end) or (sequence.salt, *sequence.tokens[:end]) in snapshots)
        )

    def release(self, pick):
        sequence = self.running.pop(pick % len(self.running))
        unshared = range(sequence.computed // self.size * self.size, sequence.computed)
        by_token = [{self.places(sequence, position)[pool][1] for position in unshared} for pool in self.pools]
        for freed in self.freed:
            freed.clear()
        self.cache.release(sequence)
        assert [sorted(freed) for freed in self.freed] == [sorted(pages) for pages in by_token]
        assert not any(pool.is_paired(page) for pool in self.cache.pools.paired for page in by_token[FULL_POOL])
        self.history.append(list(sequence.tokens))
        return sequence

    @rule(text=texts, salt=st.sampled_from(["", "", "other"]), chunk=st.integers(1, 20))
    def admit(self, text, salt, chunk):
        self.try_admit(PagedSequence(text, salt), chunk)

    @rule(pick=picks, keep=st.integers(0, 60), text=texts, chunk=st.integers(1, 20))
    def fork(self, pick, keep, text, chunk):
        known = self.history + [list(sequence.tokens) for sequence in self.running]
        self.try_admit(PagedSequence(known[pick % len(known)][:keep] + text), chunk)

    @precondition(lambda self: self.running)
    @rule(pick=picks, chunk=st.integers(1, 20), token=st.integers(0, 1), steps=st.integers(1, 6))
    def extend(self, pick, chunk, token, steps):
        sequence = self.running[pick % len(self.running)]
        for _ in range(steps):
            if sequence.computed == len(sequence.tokens):
                sequence.tokens.append(token)
            count = min(chunk, len(sequence.tokens) - sequence.computed)
            missing = -(-(sequence.computed + count) // self.size) - len(sequence.pages)
            fits = self.has_room([missing for _ in self.pools], state_slots=0)  # A running request never lacks a slot.
            assert self.cache.extend(sequence, count) == fits
            if fits:
                self.compute(sequence, count)

    @precondition(lambda self: self.running)
    @rule(pick=picks, right=st.lists(st.integers(0, 1), max_size=9), wrong=st.integers(0, 9))
    def verify_a_draft(self, pick, right, wrong):
        """The wrong tokens are 2, which no text has, so that any trace of them fails a later check."""
        sequence = self.running[pick % len(self.running)]
        sequence.tokens.append(0)
        start, known, drafts = sequence.computed, len(sequence.tokens) - sequence.computed, len(right) + wrong
        if not drafts or not self.cache.reserve_draft(sequence, known + drafts):
            return
        sequence.tokens.extend([*right, *[2] * wrong])
        self.run_rows(sequence, known, drafts)
        rows = [self.places(sequence, position) for position in range(start, len(sequence.tokens))]
        del sequence.tokens[len(sequence.tokens) - wrong :]
        with self.cache.committing():
            self.cache.settle_draft(sequence, known + len(right))
        for places in rows[sequence.computed - start :]:  # These are the sequence's own to overwrite.
            for place in places:
                self.slots.pop(place, None)
        if self.is_recurrent and wrong:
            assert start + known <= sequence.computed <= len(sequence.tokens)
            seen["went back to a snapshot in a draft"] += start + known < sequence.computed
        else:
            assert sequence.computed == len(sequence.tokens)
        assert len(sequence.pages) == -(-sequence.computed // self.size)

    @precondition(lambda self: self.running)
    @rule(pick=picks)
    def finish_or_cancel(self, pick):
        self.release(pick)

    @precondition(lambda self: self.running)
    @rule(pick=picks)
    def preempt(self, pick):
        self.stopped.append(self.release(pick))

    @precondition(lambda self: self.running and self.is_recurrent)
    @rule(pick=picks)
    def end_under_a_launched_step(self, pick):
        """With overlapped scheduling, a request may end between the planning of a step and its record."""
        sequence = self.running[pick % len(self.running)]
        if sequence.computed == len(sequence.tokens):
            sequence.tokens.append(0)
        if self.cache.extend(sequence, count := len(sequence.tokens) - sequence.computed):
            self.update_states(sequence, count)
            self.cache.release(self.running.pop(pick % len(self.running)))

    @precondition(lambda self: self.stopped)
    @rule(chunk=st.integers(1, 20))
    def resume(self, chunk):
        self.try_admit(self.stopped.pop(), chunk)

    @rule(pick=picks, count=st.integers(1, 9))
    def evict(self, pick, count):
        pool, before = pick % len(self.cache.pools.all), self.cache.usage()
        if pool in self.pools[1:] and not self.windows[pool]:  # It is as large as the full pool, so it is never short.
            return
        self.cache.evict(pool, count := min(count, before[pool].cached))
        after = self.cache.usage()
        assert after[pool].free == before[pool].free + count
        assert pool == FULL_POOL or all(after[other] == before[other] for other in range(len(after)) if other != pool)

    @rule(full_tokens=st.integers(16, 200), share=st.floats(0.05, 1), state_slots=st.integers(2, 12))
    def resize(self, full_tokens, share, state_slots):
        before = self.cache.usage()
        full = max(full_tokens // self.size, before[FULL_POOL].locked)
        window = max(1, int(full * share), *(before[pool].locked for pool in self.pools if self.windows[pool]))
        state_slots = max(state_slots, before[-1].locked) if self.is_recurrent else 0
        target = geometry_of_pools(self.windows[1:], full, window, self.size, state_slots=state_slots)
        moves = self.cache.resize(target, self.running).moves
        self.cache.limits = target
        self.slots = {
            (pool, moves[pool].get(page, page), slot): held for (pool, page, slot), held in self.slots.items()
        }
        assert all(page < target.pages[pool] for pool, page, _ in self.slots)
        self.states = {moves[-1].get(slot, slot): state for slot, state in self.states.items()}
        assert all(slot < state_slots for slot in self.states)
        seen["moved"] += self.is_recurrent and bool(moves[-1])
        after = self.cache.usage()
        lost_full_pages = after[FULL_POOL].cached < before[FULL_POOL].cached  # which took their partners with them
        for pool in [FULL_POOL] if lost_full_pages else range(len(after)):
            assert after[pool].cached == min(before[pool].cached, target.pages[pool] - before[pool].locked)

    @invariant()
    def no_running_request_has_lost_anything(self):
        for sequence in self.running:
            self.check_reads(sequence, sequence.computed)

    @invariant()
    def every_page_is_accounted_for(self):
        for pool, usage in zip(self.pools, self.cache.usage(), strict=False):
            assert usage.cached + usage.locked == len({page for owner, page, _ in self.slots if owner == pool})
            locked = set()
            for sequence in self.running:
                page_start = sequence.computed // self.size * self.size
                first = self.first_seen(pool, page_start)
                locked |= {self.places(sequence, position)[pool][1] for position in range(first, sequence.computed)}
            assert usage.locked == len(locked)

    @invariant()
    def every_state_slot_is_accounted_for(self):
        if not self.is_recurrent:
            return
        held = [self.cache.states.slots_of(sequence) for sequence in self.running]
        for sequence, slots in zip(self.running, held, strict=True):
            assert self.states[slots[-1]] == (sequence.salt, *sequence.tokens[: sequence.computed])
        own_slots = {slots[0] for slots in held}
        assert len(own_slots) == len(held)
        usage = self.cache.usage()[-1]
        assert usage.locked == len({slot for slots in held for slot in slots})
        assert (
            usage.cached + usage.locked == len(own_slots) + len(self.snapshots()) == len(own_slots | set(self.states))
        )


def test_every_request_reads_what_it_would_have_computed_and_nothing_leaks(monkeypatch):
    monkeypatch.setattr("kvcache.resume_points.EDIT_MARGIN", 5)  # so that short texts have every kind of resume point
    for module in "cache", "states":
        monkeypatch.setattr(f"kvcache.{module}.MIN_INTERVAL", 8)
    run_state_machine_as_test(CacheMachine, settings=settings(max_examples=250, stateful_step_count=50))
    assert all(seen.values()) and len(seen) == 6, seen
