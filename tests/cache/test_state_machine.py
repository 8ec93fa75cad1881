"""The cache against a naive model that knows, token by token, what every slot of every page holds."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvcache.cache import HybridKVCache
from kvcache.layout import FULL_POOL
from kvcache.sequence import PagedSequence
from tests.support.simulation import geometry_of_pools

texts = st.lists(st.integers(0, 1), min_size=1, max_size=30)
picks = st.integers(0, 1000)


class CacheMachine(RuleBasedStateMachine):
    @initialize(
        page_size=st.sampled_from([1, 2, 4, 16]),
        windows=st.sampled_from([(), (1,), (3,), (8,), (9,), (3, 9), (8, None)]),
        full_tokens=st.integers(48, 160),
        share=st.floats(0.2, 1),
    )
    def start(self, page_size, windows, full_tokens, share):
        self.size, self.windows = page_size, (None, *windows)  # by pool
        self.pools = range(len(self.windows))
        full = full_tokens // page_size
        self.cache = HybridKVCache(geometry_of_pools(windows, full, max(1, int(full * share)), page_size))
        self.running, self.stopped, self.history = [], [], [[0]]
        self.slots = {}  # (pool, page, slot): the salt and the tokens up to and including that slot's
        self.freed = [[] for _ in self.pools]
        for index, pool in enumerate(self.cache.pools.all):
            self.watch(index, pool)

    def watch(self, index, pool):
        retire = pool.retire

        def retire_and_wipe(pages):
            retire(pages)
            self.freed[index] += pages
            for page in pages:
                for slot in range(self.size):
                    self.slots.pop((index, page, slot), None)

        pool.retire = retire_and_wipe

    def places(self, sequence, position):
        """Where a token's entry lies in each pool."""
        page, slot = sequence.pages[position // self.size], position % self.size
        pages = [page, *(int(pool.partner_of[page]) for pool in self.cache.pools.paired)]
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

    def compute(self, sequence, count):
        for position in range(sequence.computed, sequence.computed + count):
            for place in self.places(sequence, position):
                assert place not in self.slots, "a slot in use was overwritten"
                assert place[1] >= 0
                self.slots[place] = sequence.salt, *sequence.tokens[: position + 1]
            self.check_reads(sequence, position)
        with self.cache.committing():
            self.cache.advance(sequence, count)

    def try_admit(self, sequence, chunk):
        before = self.cache.usage()
        match = self.cache.match(sequence)
        assert match.resumable * self.size == self.longest_resumable(sequence)
        if count := self.cache.admit(sequence, match, chunk):
            self.running.append(sequence)
            self.compute(sequence, count)
        else:
            assert self.cache.usage() == before
            tokens = len(sequence.tokens)
            needed = [
                -(-window // self.size) + -(-chunk // self.size) if window else -(-tokens // self.size)
                for window in self.windows
            ]
            assert not self.has_room(needed), "refused although it fits even if it shares nothing"

    def has_room(self, pages):
        return all(usage.free + usage.cached >= count for usage, count in zip(self.cache.usage(), pages, strict=True))

    def longest_resumable(self, sequence):
        held = {(pool, content) for (pool, _, _), content in self.slots.items()}

        def present(pool, position):
            page_end = (position // self.size + 1) * self.size
            return (pool, (sequence.salt, *sequence.tokens[:page_end])) in held

        return max(
            end
            for end in range(0, len(sequence.tokens), self.size)
            if all(present(pool, at) for pool in self.pools for at in range(self.first_seen(pool, end), end))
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
            fits = self.has_room([missing for _ in self.pools])
            assert self.cache.extend(sequence, count) == fits
            if fits:
                self.compute(sequence, count)

    @precondition(lambda self: self.running)
    @rule(pick=picks)
    def finish_or_cancel(self, pick):
        self.release(pick)

    @precondition(lambda self: self.running)
    @rule(pick=picks)
    def preempt(self, pick):
        self.stopped.append(self.release(pick))

    @precondition(lambda self: self.stopped)
    @rule(chunk=st.integers(1, 20))
    def resume(self, chunk):
        self.try_admit(self.stopped.pop(), chunk)

    @rule(pick=picks, count=st.integers(1, 9))
    def evict(self, pick, count):
        pool, before = pick % len(self.pools), self.cache.usage()
        if pool != FULL_POOL and not self.windows[pool]:  # It is as large as the full pool, so it is never short.
            return
        self.cache.evict(pool, count := min(count, before[pool].cached))
        after = self.cache.usage()
        assert after[pool].free == before[pool].free + count
        assert pool == FULL_POOL or all(after[other] == before[other] for other in self.pools if other != pool)

    @rule(full_tokens=st.integers(16, 200), share=st.floats(0.05, 1))
    def resize(self, full_tokens, share):
        before = self.cache.usage()
        full = max(full_tokens // self.size, before[FULL_POOL].locked)
        window = max(1, int(full * share), *(before[pool].locked for pool in self.pools if self.windows[pool]))
        target = geometry_of_pools(self.windows[1:], full, window, self.size)
        moves = self.cache.resize(target, self.running).moves
        self.cache.limits = target
        self.slots = {
            (pool, moves[pool].get(page, page), slot): held for (pool, page, slot), held in self.slots.items()
        }
        assert all(page < target.pages[pool] for pool, page, _ in self.slots)
        after = self.cache.usage()
        lost_full_pages = after[FULL_POOL].cached < before[FULL_POOL].cached  # which took their partners with them
        for pool in [FULL_POOL] if lost_full_pages else self.pools:
            assert after[pool].cached == min(before[pool].cached, target.pages[pool] - before[pool].locked)

    @invariant()
    def no_running_request_has_lost_anything(self):
        for sequence in self.running:
            self.check_reads(sequence, sequence.computed)

    @invariant()
    def every_page_is_accounted_for(self):
        for pool, usage in enumerate(self.cache.usage()):
            assert usage.cached + usage.locked == len({page for owner, page, _ in self.slots if owner == pool})
            locked = set()
            for sequence in self.running:
                page_start = sequence.computed // self.size * self.size
                first = self.first_seen(pool, page_start)
                locked |= {self.places(sequence, position)[pool][1] for position in range(first, sequence.computed)}
            assert usage.locked == len(locked)


TestCacheMachine = CacheMachine.TestCase
TestCacheMachine.settings = settings(max_examples=200, stateful_step_count=50)
