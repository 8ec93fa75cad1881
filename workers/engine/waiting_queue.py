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
    """One tenant's requests in order of arrival, with an index by the number of tokens that they have to compute.

    Its preempted requests stand before them all.
    """

    def __init__(self) -> None:
        self.preempted: OrderedDict[RequestState, None] = OrderedDict()
        self.arrivals: OrderedDict[RequestState, int] = OrderedDict()
        self._by_size: dict[int, OrderedDict[RequestState, None]] = {}  # by powers of two
        self._arrival_numbers = count()

    def add(self, state: RequestState) -> None:
        self.arrivals[state] = next(self._arrival_numbers)
        self.index(state)

    def remove(self, state: RequestState) -> None:
        if state in self.preempted:
            del self.preempted[state]
        else:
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
        if preempted := next(iter(self.preempted), None):
            return preempted if max_uncached is None or preempted.uncached <= max_uncached else None
        if max_uncached is None:
            return next(iter(self.arrivals))
        firsts = (next(iter(states)) for states in self._by_size.values())
        short = [state for state in firsts if state.uncached <= max_uncached]
        return min(short, key=self.arrivals.__getitem__, default=None)


class WaitingQueue:
    """Chooses the request to admit next.

    It is the oldest of the tenant that has the fewest running in that lane, and tenants with equally many take turns.
    A preempted request goes before it, unless that tenant has fewer running than its own.
    """

    def __init__(self) -> None:
        self._by_id: dict[str, RequestState] = {}
        self._preempted: OrderedDict[RequestState, None] = OrderedDict()  # the last to be preempted comes first
        self._turns: dict[Lane, OrderedDict[str, _TenantQueue]] = {lane: OrderedDict() for lane in Lane}
        self._tenants = self._turns[Lane.IN_ORDER]
        self._lane_of_running: dict[RequestState, Lane] = {}
        self._running: Counter[tuple[Lane, str]] = Counter()  # by lane and tenant

    def __len__(self) -> int:
        return len(self._by_id)

    def __iter__(self) -> Iterator[RequestState]:
        return chain.from_iterable(chain(queue.preempted, queue.arrivals) for queue in self._tenants.values())

    def get(self, request_id: str) -> RequestState | None:
        return self._by_id.get(request_id)

    def newest_of(self, tenant: str, most: int) -> Iterator[RequestState]:
        queue = self._tenants.get(tenant)
        return islice(reversed(queue.arrivals), most) if queue else iter(())

    def add(self, state: RequestState) -> None:
        self._queue_of(state.request.tenant).add(state)
        self._by_id[state.request.id] = state

    def add_preempted(self, state: RequestState) -> None:
        for preempted in (self._preempted, self._queue_of(state.request.tenant).preempted):
            preempted[state] = None
            preempted.move_to_end(state, last=False)
        self._by_id[state.request.id] = state

    def discard(self, request_id: str) -> None:
        if (state := self._by_id.pop(request_id, None)) is None:
            return
        tenant = state.request.tenant
        queue = self._tenants[tenant]
        queue.remove(state)
        self._preempted.pop(state, None)
        if not (queue.arrivals or queue.preempted):
            for turns in self._turns.values():
                del turns[tenant]

    def first(self) -> RequestState | None:
        """Return the request whose turn it is."""
        chosen = self._choose(Lane.IN_ORDER, max_uncached=None)
        if chosen is None or not self._preempted:
            return chosen
        return min(*islice(self._preempted, TENANTS_IN_VIEW), chosen, key=self._running_beside)

    def first_within(self, max_uncached: int) -> RequestState | None:
        """Return the request whose turn it is among those with at most that many tokens to compute.

        Those that pass take pages. So none may pass a preempted request whose turn it is, and a tenant that has nothing
        running and waits for pages is passed only by tenants that have nothing running either.
        """
        if (first := self.first()) is None:
            return None
        if first in self._preempted:
            return first if first.uncached <= max_uncached else None
        is_shut_out = first.refused_at is not None and self._is_idle(first.request.tenant)
        return self._choose(Lane.OVERTAKING, max_uncached, only_idle=is_shut_out)

    def set_uncached(self, state: RequestState, uncached: int) -> None:
        """Correct the number of tokens that a waiting request has to compute."""
        queue = self._tenants[state.request.tenant]
        if state in queue.preempted:
            state.uncached = uncached
            return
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

    def _queue_of(self, tenant: str) -> _TenantQueue:
        if tenant not in self._tenants:
            queue = _TenantQueue()
            for turns in self._turns.values():
                turns[tenant] = queue
        return self._tenants[tenant]

    def _running_beside(self, state: RequestState) -> int:
        return sum(self._running.get((lane, state.request.tenant), 0) for lane in Lane)

    def _is_idle(self, tenant: str) -> bool:
        return not any((lane, tenant) in self._running for lane in Lane)

    def _send_to_back(self, tenant: str, lane: Lane) -> None:
        if tenant in self._tenants:
            self._turns[lane].move_to_end(tenant)

    def _choose(self, lane: Lane, max_uncached: int | None, only_idle: bool = False) -> RequestState | None:
        chosen = None
        fewest_running = 0
        for tenant, queue in islice(self._turns[lane].items(), TENANTS_IN_VIEW):
            if only_idle and not self._is_idle(tenant):
                continue
            running = self._running.get((lane, tenant), 0)
            if (chosen is None or running < fewest_running) and (state := queue.first(max_uncached)):
                chosen = state
                fewest_running = running
                if not running:
                    break
        return chosen
