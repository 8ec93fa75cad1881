"""The scheduler's queue of waiting requests, which is fair between tenants. No operation depends on its length."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from enum import Enum
from itertools import chain, count, islice

from workers.engine.request_state import RequestState

TENANTS_IN_VIEW = 64
"""How many tenants are compared for one admission. A tenant that is served goes to the back, so all come into view."""


class Lane(Enum):
    """The two ways out of the queue. Tenants take turns in each, and a turn in one costs none in the other."""

    IN_ORDER = "in order"
    OVERTAKING = "overtaking"


class _TenantQueue:
    """One tenant's requests in order of arrival, with an index by the number of tokens that they have to compute."""

    def __init__(self) -> None:
        self.arrivals: OrderedDict[RequestState, int] = OrderedDict()
        self._by_size: dict[int, OrderedDict[RequestState, None]] = {}  # by powers of two
        self._arrival_numbers = count()

    def add(self, state: RequestState) -> None:
        self.arrivals[state] = next(self._arrival_numbers)
        self.index(state)

    def remove(self, state: RequestState) -> None:
        del self.arrivals[state]
        self.unindex(state)

    def index(self, state: RequestState) -> None:
        self._by_size.setdefault(state.uncached.bit_length(), OrderedDict())[state] = None

    def unindex(self, state: RequestState) -> None:
        size = state.uncached.bit_length()
        del self._by_size[size][state]
        if not self._by_size[size]:
            del self._by_size[size]

    def first(self, max_uncached: int | None) -> RequestState | None:
        if max_uncached is None:
            return next(iter(self.arrivals))
        firsts = (next(iter(states)) for states in self._by_size.values())
        short = [state for state in firsts if state.uncached <= max_uncached]
        return min(short, key=self.arrivals.__getitem__, default=None)


class WaitingQueue:
    """Chooses the request to admit next.

    Preempted requests go first. After them goes the oldest request of the tenant that has the fewest running, and
    tenants with equally many take turns.
    """

    def __init__(self) -> None:
        self._by_id: dict[str, RequestState] = {}
        self._preempted: OrderedDict[RequestState, None] = OrderedDict()
        self._turns: dict[Lane, OrderedDict[str, _TenantQueue]] = {lane: OrderedDict() for lane in Lane}
        self._tenants = self._turns[Lane.IN_ORDER]
        self._lane_of_running: dict[RequestState, Lane] = {}
        self._running: Counter[tuple[Lane, str]] = Counter()  # by lane and tenant

    def __len__(self) -> int:
        return len(self._by_id)

    def __iter__(self) -> Iterator[RequestState]:
        return chain(self._preempted, *(queue.arrivals for queue in self._tenants.values()))

    def get(self, request_id: str) -> RequestState | None:
        return self._by_id.get(request_id)

    def newest_of(self, tenant: str, most: int) -> Iterator[RequestState]:
        queue = self._tenants.get(tenant)
        return islice(reversed(queue.arrivals), most) if queue else iter(())

    def add(self, state: RequestState) -> None:
        tenant = state.request.tenant
        if tenant not in self._tenants:
            queue = _TenantQueue()
            for turns in self._turns.values():
                turns[tenant] = queue
        self._tenants[tenant].add(state)
        self._by_id[state.request.id] = state

    def add_preempted(self, state: RequestState) -> None:
        self._preempted[state] = None
        self._preempted.move_to_end(state, last=False)
        self._by_id[state.request.id] = state

    def discard(self, request_id: str) -> None:
        if (state := self._by_id.pop(request_id, None)) is None:
            return
        if state in self._preempted:
            del self._preempted[state]
            return
        tenant = state.request.tenant
        self._tenants[tenant].remove(state)
        if not self._tenants[tenant].arrivals:
            for turns in self._turns.values():
                del turns[tenant]

    def first(self) -> RequestState | None:
        """Return the request whose turn it is."""
        return next(iter(self._preempted), None) or self._choose(Lane.IN_ORDER, max_uncached=None)

    def first_within(self, max_uncached: int) -> RequestState | None:
        """Return the request whose turn it is among those with at most that many tokens to compute.

        None may pass a preempted request, since pages are then short.
        """
        if preempted := next(iter(self._preempted), None):
            return preempted if preempted.uncached <= max_uncached else None
        return self._choose(Lane.OVERTAKING, max_uncached)

    def set_uncached(self, state: RequestState, uncached: int) -> None:
        """Correct the number of tokens that a waiting request has to compute."""
        if state in self._preempted:
            state.uncached = uncached
            return
        queue = self._tenants[state.request.tenant]
        queue.unindex(state)
        state.uncached = uncached
        queue.index(state)

    def note_admitted(self, state: RequestState, lane: Lane) -> None:
        """Take a request out of the queue, and count it against its tenant until `note_released`."""
        self.discard(state.request.id)
        self._lane_of_running[state] = lane
        self._running[lane, state.request.tenant] += 1
        self._send_to_back(state.request.tenant, lane)

    def note_released(self, state: RequestState) -> None:
        lane = self._lane_of_running.pop(state)
        tenant = state.request.tenant
        self._running[lane, tenant] -= 1
        if not self._running[lane, tenant]:
            del self._running[lane, tenant]
        self._send_to_back(tenant, lane)  # A tenant that arrived meanwhile gets the place.

    def _send_to_back(self, tenant: str, lane: Lane) -> None:
        if tenant in self._tenants:
            self._turns[lane].move_to_end(tenant)

    def _choose(self, lane: Lane, max_uncached: int | None) -> RequestState | None:
        chosen = None
        fewest_running = 0
        for tenant, queue in islice(self._turns[lane].items(), TENANTS_IN_VIEW):
            running = self._running.get((lane, tenant), 0)
            if (chosen is None or running < fewest_running) and (state := queue.first(max_uncached)):
                chosen = state
                fewest_running = running
                if not running:
                    break
        return chosen
