"""Runs a request's CPU work on threads, in lanes, so that one caller's large bodies hold up nobody else's."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

HEAVY_BYTES = 1 << 20
"""Work on a larger body is heavy: it may take seconds, and many times the body's size in memory."""

HUGE_BYTES = 4 << 20
"""Only one larger body is worked on at a time. Tokenising a text takes up to 70 times its size in memory."""

LIGHT_JOBS_PER_CALLER = 2
HEAVY_JOBS = 2
"""The heavy jobs that run at once. Each caller has at most one of them."""

REST_SECONDS_PER_BYTE = 0.03 / (1 << 20)
"""A heavy job keeps its lane for this much longer. Parsing, copying and pickling its body all hold the GIL. Without a
rest, a small request would wait for one large body after another at each of its hops."""

GIVE_WAY_SECONDS = 0.1
"""After a huge job, its request waits this long, so that those which it held up reach the next hop before it."""

ResultT = TypeVar("ResultT")
RunInThread = Callable[[Callable[[], Any]], Awaitable[Any]]


class Lanes:
    """Gives each caller a lane for light work and another for heavy work. Jobs in a lane start in order."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(max_workers=32, thread_name_prefix="lane")
        self._light = defaultdict[Hashable, asyncio.Semaphore](lambda: asyncio.Semaphore(LIGHT_JOBS_PER_CALLER))
        self._heavy = defaultdict[Hashable, asyncio.Semaphore](asyncio.Semaphore)
        self._all_heavy = asyncio.Semaphore(HEAVY_JOBS)
        self._all_huge = asyncio.Semaphore()

    async def run(self, job: Callable[[], ResultT], caller: Hashable, body_bytes: int) -> ResultT:
        """Run `job` on a thread once its lane has room, and return its result."""
        is_heavy = body_bytes > HEAVY_BYTES
        gates = [self._heavy[caller], self._all_heavy] if is_heavy else [self._light[caller]]
        if body_bytes > HUGE_BYTES:
            gates.insert(1, self._all_huge)  # It must not wait while it holds one of the places of all heavy jobs.
        await _pass(gates)
        loop = asyncio.get_running_loop()

        def finished(running: asyncio.Future[ResultT]) -> None:
            running.exception()  # Otherwise asyncio logs the refusal of a request that was cancelled meanwhile.
            if is_heavy:
                loop.call_later(body_bytes * REST_SECONDS_PER_BYTE, _release, gates)
            else:
                _release(gates)

        # A thread cannot be cancelled, so the lane stays taken until the job ends, even if its caller has gone.
        running = loop.run_in_executor(self._threads, job)
        running.add_done_callback(finished)
        result = await asyncio.shield(running)
        if body_bytes > HUGE_BYTES:
            await asyncio.sleep(GIVE_WAY_SECONDS)
        return result


async def _pass(gates: list[asyncio.Semaphore]) -> None:
    """Acquire all the gates in order, or none of them if the wait is cancelled."""
    for passed, gate in enumerate(gates):
        try:
            await gate.acquire()
        except asyncio.CancelledError:
            _release(gates[:passed])
            raise


def _release(gates: list[asyncio.Semaphore]) -> None:
    for gate in gates:
        gate.release()
