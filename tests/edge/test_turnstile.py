"""The proxy's request router, without Ray."""

import asyncio
from types import SimpleNamespace

from cluster.http import turnstile
from cluster.http.turnstile import MAX_PASSING_PER_ROUTE, Turnstile


def test_a_place_is_freed_by_arrival_a_second_try_or_time_and_no_route_waits_for_another(monkeypatch):
    router = Turnstile.__new__(Turnstile)
    router._replicas = {"id": "the gateway"}
    router.initialize_state()

    def request(name, route="/crowded"):
        metadata = SimpleNamespace(internal_request_id=name, route=route)
        return SimpleNamespace(metadata=metadata, routing_context=SimpleNamespace())

    async def passes(name, route="/crowded"):
        """Return whether the request gets through without waiting. One that would wait is cancelled."""
        task = asyncio.create_task(router.choose_replicas([], request(name, route)))
        await asyncio.sleep(0)
        return not task.cancel() and task.result() == [["the gateway"]]

    async def scenario():
        monkeypatch.setattr(turnstile, "PATIENCE_SECONDS", 1000)
        passed = [await passes(name) for name in range(MAX_PASSING_PER_ROUTE + 1)]
        assert passed == [True] * MAX_PASSING_PER_ROUTE + [False]
        assert await passes("probe", "/health")
        assert await passes(0) and not await passes("late")
        router.on_request_routed(request(1), "id", None)
        router.on_request_completed("id", 1)
        router.on_request_completed("id", 2)
        assert await passes("after one that failed on the way")
        monkeypatch.setattr(turnstile, "PATIENCE_SECONDS", 0.01)
        assert await passes("lost on the way") and len(router._passing) == MAX_PASSING_PER_ROUTE + 1
        await asyncio.wait_for(router.choose_replicas([], request("next")), 100)

    asyncio.run(scenario())
