"""The real scheduler and cache, without tensors."""

from dataclasses import replace
from itertools import count

from kvcache.cache import HybridKVCache
from kvcache.dtype import DType
from kvcache.geometry import CapacitySource, Geometry, PageCost
from kvcache.layout import PoolSpec
from workers.engine.scheduler import Scheduler
from workers.messages import Request

STATE = PoolSpec("state", DType.FLOAT32, is_recurrent=True)


def pools_of(windows):
    """A full pool, and a paired pool for each of `windows`. One whose window is None keeps whole prefixes."""
    return PoolSpec("full", DType.FLOAT32), *(PoolSpec("window", DType.FLOAT32, window) for window in windows)


def cost_of(page_size, window, full_bytes, window_bytes):
    """A full pool and, if there is a window, a window pool."""
    pools = pools_of([window] if window else [])
    return PageCost(page_size, pools, (full_bytes, window_bytes)[: len(pools)])


def recurrent_cost(full_bytes, state_bytes):
    return PageCost(16, (*pools_of([]), STATE), (full_bytes, state_bytes))


def geometry(full_pages, window_pages=0, window=None, page_size=16, running=4, prefill=512):
    source = CapacitySource.EXPLICIT if window else CapacitySource.NONE
    cost = cost_of(page_size, window, 1, 1)
    return Geometry(cost, cost.pages_by_pool(full_pages, window_pages), source, running, prefill)


def geometry_of_pools(windows, full_pages, window_pages, page_size, running=4, prefill=512, state_slots=0):
    pools = (*pools_of(windows), STATE) if state_slots else pools_of(windows)
    cost = PageCost(page_size, pools, (1,) * len(pools))
    pages = cost.pages_by_pool(full_pages, window_pages, state_slots)
    return Geometry(cost, pages, CapacitySource.DERIVED, running, prefill)


def resized(geometry, full_pages=None, window_pages=None, state_slots=None, expert_slots=None):
    """The same geometry at other sizes. The window pool never outgrows the full pool.

    `expert_slots` is a number, or "least", "middling" or "most".
    """
    if expert_slots:
        slots = geometry.experts
        named = {"least": slots.least, "middling": (slots.least + slots.most) // 2, "most": slots.most}
        geometry = replace(geometry, experts=replace(slots, count=named.get(expert_slots, expert_slots)))
    full_pages = full_pages or geometry.full_pages
    window_pages = min(window_pages or geometry.window_pages, full_pages)
    state_slots = state_slots or geometry.state_slots
    return replace(geometry, pages=geometry.cost.pages_by_pool(full_pages, window_pages, state_slots))


class Simulation:
    """Every sampled token is 7."""

    def __init__(self, geometry, chunk_sizes=None):
        self.cache = HybridKVCache(geometry)
        self.scheduler = Scheduler(self.cache, chunk_sizes)
        self.outputs = {}
        self.chunks = []  # rows computed in each step
        self.first_token_steps = {}  # by request, in the order of their first tokens
        self._ids = count()

    @property
    def busy(self):
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, prompt, reply=4, salt="", **fields):
        request = Request(str(next(self._ids)), prompt, reply, cache_salt=salt, **fields)
        self.scheduler.add(request)
        return request.id

    def step(self):
        step = self.scheduler.schedule()
        assert step, "requests are waiting, but none can run"
        self.chunks.append(len(step.batch))
        self.scheduler.advance(step)
        for output in self.scheduler.commit(step, [(7, None)] * len(step.sampled_requests)):
            self.first_token_steps.setdefault(output.request_id, len(self.chunks))
            output.merge_into(self.outputs)
        return step

    def run(self):
        while self.busy:
            self.step()

    def cached(self, prompt, reply=4, salt=""):
        request = self.add(prompt, reply, salt)
        self.run()
        return self.outputs[request].cached_tokens
