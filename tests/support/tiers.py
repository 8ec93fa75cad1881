"""The real scheduler, cache and tier index, with lists for memory and copies that advance only when told to."""

from collections import deque
from concurrent.futures import Future

from kvcache.host_tier import HEADER, HostTier, TierLayout, TierUsage
from kvcache.layout import FULL_POOL
from kvcache.states import NO_STATE
from kvcache.transfers import Direction, TieredKVCache
from tests.support.simulation import Simulation
from workers.engine.scheduler import Scheduler


class Host:
    """What outlives a group."""

    def __init__(self, cost, full_slots, window_slots=0, state_slots=0):
        self.layout = TierLayout(cost, cost.pages_by_pool(full_slots, window_slots, state_slots))
        self.index = bytearray(self.layout.index_bytes)
        self.pages = {}  # by (pool, slot)

    @property
    def usage(self):
        return TierUsage.read(bytes(self.index[: HEADER.itemsize]))


class Copy(Future):
    def __init__(self, group, transfer):
        super().__init__()
        self.group, self.direction = group, transfer.direction
        self.pages = {(pool, page) for pool, slots in enumerate(transfer.slots) for page in slots}
        self.left = deque((pool, *pair) for pool, slots in enumerate(transfer.slots) for pair in slots.items())

    def result(self, timeout=None):
        while not self.done():
            self.group.copy_one_page()
        return super().result()


class TieredSimulation(Simulation):
    """Each slot of a page holds the salt and all tokens up to its own, and every step checks what it reads."""

    def __init__(self, geometry, host, identity="weights"):
        super().__init__(geometry)
        self.host, self.pages, self.copies = host, {}, deque()
        self.cache = TieredKVCache(geometry, HostTier(host.index, host.layout, 1, identity), self.carry)
        self.scheduler = Scheduler(self.cache)

    def carry(self, transfer):
        self.copies.append(Copy(self, transfer))
        return self.copies[-1]

    def copy_one_page(self, fail=False):
        copy = self.copies[0]
        pool, page, slot = copy.left.popleft()
        assert slot < self.host.layout.slots[pool]
        ends = [(self.pages, (pool, page)), (self.host.pages, (pool, slot))]
        (source, at), (target, to) = ends if copy.direction is Direction.SAVE else reversed(ends)
        target[to] = {} if fail else dict(source[at])
        if fail or not copy.left:
            self.copies.popleft().set_result(not fail)

    def resize_ranks(self, resize):
        assert not self.copies, "pages were moved under a transfer"
        moved = {
            (pool, new): self.pages.get((pool, old), {})
            for pool, moves in enumerate(resize.moves)
            for old, new in moves.items()
        }
        self.pages = {at: held for at, held in (self.pages | moved).items() if at[1] < resize.geometry.pages[at[0]]}

    def step(self):
        """A step may be empty while a request's prefix is on its way, or just after a preemption."""
        if step := self.scheduler.schedule():
            for job, count in step.token_counts.items():
                self.compute(job, count)
            if step.batch.states:
                self.update_states(step)
            self.scheduler.advance(step)
            for output in self.scheduler.commit(step, [(7, None)] * len(step.sampled_requests)):
                output.merge_into(self.outputs)
        return step

    def compute(self, job, count):
        size, specs = self.cache.page_size, self.cache.geometry.cost.pools
        busy = set().union(*(copy.pages for copy in self.copies))
        held = hash(job.salt)
        for position, token in enumerate(job.tokens[: job.computed + count]):
            page, held = job.pages[position // size], hash((held, token))
            places = [(FULL_POOL, page)]
            for pool, paired in enumerate(self.cache.pools.paired, start=1):
                if specs[pool].is_recurrent:
                    continue
                if not specs[pool].window or job.computed - position < specs[pool].window:
                    places.append((pool, paired.partner_of.item(page)))
            for place in places:
                if position >= job.computed:
                    assert place not in busy, "a page was written under a transfer"
                    self.pages.setdefault(place, {})[position % size] = held
                assert self.pages[place].get(position % size) == held

    def update_states(self, step):
        """Follow the batch's rows as a kernel would. A state is the salt and the tokens that it sums up."""
        pool, states = len(self.cache.pools.paired), step.batch.states
        busy = set().union(*(copy.pages for copy in self.copies))
        rows = [(job, job.computed + index) for job, count in step.token_counts.items() for index in range(count)]
        sources, targets = states.sources.tolist(), states.targets.tolist()
        writers = {target: job for (job, _), target in zip(rows, targets, strict=True)}
        for (job, position), source, target in zip(rows, sources, targets, strict=True):
            assert writers[target] is job and writers.get(source, job) is job, "two requests share a written slot"
            assert (pool, target) not in busy, "a state was written under a transfer"
            if position:
                assert self.pages[pool, source] == {"state": (job.salt, *job.tokens[:position])}
            else:
                assert source == NO_STATE
            self.pages[pool, target] = {"state": (job.salt, *job.tokens[: position + 1])}

    def run(self):
        while self.busy:
            assert self.step() or self.step(), "requests are waiting, but none can run"
        self.cache.finish_transfers()
