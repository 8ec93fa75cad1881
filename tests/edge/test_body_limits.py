"""What a gateway does with large bodies, and with many at once."""

import asyncio
import json
import threading
from random import Random

import httpx
import pytest
from starlette.testclient import TestClient

from cluster.http import bodies
from cluster.lanes import HEAVY_BYTES, HUGE_BYTES, Lanes
from cluster.quota import Quota
from cluster.serving import limits
from cluster.serving.calls import TokenizeCall, TokenizedPrompt
from tests.support.api import GENERATING, requests
from tests.support.gateway import Handle, gateway

MB = 1 << 20


@pytest.mark.parametrize("path", [*GENERATING, "/tokenize"])
def test_a_body_over_the_limit_is_a_413_whether_or_not_it_says_its_length(path, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 1000)
    with TestClient(gateway(Handle())) as http:
        assert [http.post(path, content=body).status_code for body in (b" " * 1001, iter([b" " * 600] * 2))] == [
            413
        ] * 2


@pytest.mark.parametrize(
    ("item", "count"),
    [(b"1", limits.BODY_VALUES), *((item, limits.BODY_STRINGS_AND_CONTAINERS) for item in (b'""', b"[]", b"{}"))],
)
def test_a_body_with_too_many_values_is_refused_unparsed(item, count, monkeypatch):
    monkeypatch.setattr(bodies, "from_json", None)
    with TestClient(gateway(Handle())) as http:
        response = http.post("/v1/completions", content=b'{"prompt":[%s]}' % b",".join([item] * (count + 2)))
    assert response.status_code == 413 and str(count) in response.json()["error"]["message"]


@pytest.mark.parametrize("slice_bytes", [1, 2, 7, 1000])
def test_punctuation_inside_strings_does_not_count_as_values(slice_bytes, monkeypatch):
    monkeypatch.setattr(bodies, "_SLICE_BYTES", slice_bytes)
    luck = Random(0)
    for _ in range(300):
        texts = ["".join(luck.choices('\\"[{,a', k=luck.randrange(12))) for _ in range(luck.randrange(1, 9))]
        commas, strings, lists = len(texts) - 1, len(texts), 1
        assert bodies._count_values(json.dumps(texts).encode()) == commas + strings + lists


@pytest.mark.parametrize(("max_length", "status"), [(4096, 400), (1 << 20, 200)])
@pytest.mark.parametrize("path", GENERATING)
def test_a_prompt_that_cannot_fit_by_its_length_is_not_sent_to_the_model(path, max_length, status):
    class Sized(Handle):
        async def stream(self, message):
            calls.append(message.call)
            yield TokenizedPrompt([], max_length) if isinstance(message.call, TokenizeCall) else self.items[0]

    calls = []
    with TestClient(gateway(Sized())) as http:
        response = http.post(path, json=requests("x" * (limits.PROMPT_CHARACTERS + 1), "m")[path])
    assert response.status_code == status
    assert len(calls) == 2 if status == 200 else (len(calls) == 1 and "4096" in response.json()["error"]["message"])


@pytest.mark.parametrize("count", [30_000, 200_000])
def test_a_body_of_any_length_is_charged_for_its_parsed_values(count, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES_IN_FLIGHT", 30 * count)
    with TestClient(gateway(Handle())) as http:
        responses = [http.post("/v1/completions", json={"model": "m", "prompt": each * count}) for each in ("1,", [1])]
    assert [response.status_code for response in responses] == [200, 429]


class Held(Handle):
    """A deployment that answers large requests only once `go` is set."""

    def __init__(self):
        super().__init__()
        self.go = asyncio.Event()

    async def stream(self, message):
        if message.sender.body_bytes > MB:
            await self.go.wait()
        yield self.items[0]


def test_one_key_gets_half_of_the_budget_until_its_replies_end_and_shuts_out_nobody(monkeypatch):
    async def scenario():
        handle = Held()
        async with httpx.AsyncClient(transport=httpx.ASGITransport(gateway(handle)), base_url="http://here") as http:

            def ask(key, size):
                body = {"model": "m", "prompt": "x" * size}
                return asyncio.create_task(http.post("/v1/completions", json=body, headers={"x-api-key": key}))

            async def bytes_in_flight():
                lines = (await http.get("/metrics")).text.splitlines()
                return next(float(line.split()[1]) for line in lines if line.startswith("muntin_body_bytes"))

            greedy = [ask("one", 2 * MB) for _ in range(20)]
            while sum(each.done() for each in greedy) < 15:
                await asyncio.wait([each for each in greedy if not each.done()], return_when="FIRST_COMPLETED")
            assert 10 * MB < await bytes_in_flight() < 11 * MB
            assert [(await ask(key, 10)).status_code for key in ("one", "two")] == [200, 200]
            other = ask("two", 2 * MB)
            handle.go.set()
            assert (await other).status_code == 200
            responses = await asyncio.gather(*greedy)
            assert await bytes_in_flight() == 0
        assert sorted(response.status_code for response in responses) == [200] * 5 + [429] * 15
        assert all(response.headers["retry-after"] for response in responses if response.status_code == 429)

    monkeypatch.setenv("MUNTIN_API_KEYS", "one,two")
    monkeypatch.setattr(limits, "BODY_BYTES_IN_FLIGHT", 22 * MB)
    asyncio.run(scenario())


def test_a_body_that_stops_arriving_is_a_408(monkeypatch):
    async def scenario():
        async def stalled():
            yield b"{"
            await asyncio.Event().wait()

        async with httpx.AsyncClient(transport=httpx.ASGITransport(gateway(Handle())), base_url="http://here") as http:
            return await http.post("/v1/completions", content=stalled())

    monkeypatch.setattr(limits, "BODY_SECONDS", 0.01)
    assert asyncio.run(scenario()).json()["error"]["code"] == "body_too_slow"


def test_greedy_holders_of_a_quota_leave_room_for_a_newcomer():
    for holders in (1, 2, 10):
        quota, luck = Quota(2048), Random(holders)
        for _ in range(10_000):
            holder, amount = luck.randrange(holders), luck.choice([1, 128])
            if quota.is_fair(holder, amount):
                quota.take(holder, amount)
        assert quota.taken >= 1024 and quota.is_fair("newcomer", 1)


def test_the_largest_request_is_admitted_beside_other_keys_traffic():
    quota = Quota(limits.QUEUE_PER_REPLICA)
    quota.take("other", 100)
    assert quota.is_fair("large", limits.CHOICES)


@pytest.mark.parametrize(("callers", "size"), [("aaa", HEAVY_BYTES + 1), ("abc", HUGE_BYTES + 1)])
def test_a_callers_heavy_jobs_and_all_huge_ones_run_one_at_a_time_and_hold_up_no_other_work(callers, size):
    async def scenario():
        lanes, go, started = Lanes(), threading.Event(), []

        def slow():
            started.append(None)
            go.wait()

        greedy = [asyncio.create_task(lanes.run(slow, caller, size)) for caller in callers]
        try:
            await asyncio.sleep(0)
            assert await lanes.run(lambda: "light", "a", 10) == "light"
            assert await lanes.run(lambda: "heavy", "two", HEAVY_BYTES + 1) == "heavy"
            assert len(started) <= 1
        finally:
            go.set()
        await asyncio.gather(*greedy)
        assert len(started) == 3

    asyncio.run(scenario())
