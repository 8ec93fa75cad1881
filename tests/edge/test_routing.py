"""Choosing a replica, and moving a request to another when its group is lost."""

import asyncio
from types import SimpleNamespace

from ray.exceptions import ActorDiedError

from cluster.config import ModelConfig
from cluster.errors import ApiError
from cluster.serving.connection import GroupConnection, GroupLost
from cluster.serving.replicas import Replicas
from cluster.serving.router import ReplicaCandidate, ReplicaRouter
from cluster.state import Route, Routes
from workers.messages import FinishReason, Logprobs, Request, RequestOutput


def choose(router, prompt, a=0, b=0, salt=""):
    return router.choose([ReplicaCandidate("a", a, capacity=8), ReplicaCandidate("b", b, capacity=8)], prompt, salt)


def test_a_conversation_stays_on_its_replica_until_it_would_queue_there():
    router, first = ReplicaRouter(), list(range(20))
    assert choose(router, first) == "a"
    assert choose(router, [*first, 1, 2, 3], a=7) == "a"
    assert choose(router, [*first, 1, 2, 3], a=7, salt="another user") == "b"
    assert choose(router, [*first, 1, 2, 3, 4], a=8) == "b"


def test_a_long_shared_prefix_attracts_and_a_short_one_does_not():
    router, system = ReplicaRouter(), list(range(2000))
    assert [choose(router, [*system[:40], -user, -user]) for user in range(1, 5)] == ["a", "b", "a", "b"]
    assert choose(router, [*system, -1, -1]) == "a"
    assert choose(router, [*system, -2, -2], a=3) == "a"


class Leader:
    """Stands in for a rank 0 that dies as soon as it runs the prompt [13], and otherwise answers with its prompt."""

    def __init__(self, dead):
        self.requests, self.dead = [], dead
        for name in ("submit", "collect", "cancel"):
            call = getattr(self, f"_{name}")
            setattr(self, name, SimpleNamespace(remote=lambda *args, call=call: asyncio.ensure_future(call(*args))))

    async def _submit(self, client, request):
        if self.dead:
            raise ActorDiedError
        self.requests.append(request)
        return True

    async def _collect(self, client):
        for _ in range(20):  # lets every waiting request join the batch
            await asyncio.sleep(0)
        batch, self.requests = self.requests, []
        self.dead |= any(request.prompt == [13] for request in batch)
        if self.dead:
            raise ActorDiedError
        return [RequestOutput(request.id, list(request.prompt), [], 0, FinishReason.LENGTH) for request in batch]

    async def _cancel(self, request_id):
        pass


class Controller:
    def __init__(self, stillborn=0):
        self.started, self.stillborn = 0, stillborn

    async def call(self, method, *arguments):
        if method == "watch":
            await asyncio.Event().wait()
        self.started += 1
        return Routes((Route(f"g{self.started}", Leader(dead=self.started <= self.stillborn), 8),))


def test_a_request_that_keeps_killing_groups_is_failed_and_its_neighbours_are_not():
    async def scenario():
        replicas = Replicas(ModelConfig(model="m"), controller)

        async def ask(token):
            return [output.tokens async for output in replicas.generate(Request("", [token], 1), [].append)]

        return await asyncio.gather(*map(ask, (1, 13, 2, 3)), return_exceptions=True)

    controller = Controller()
    first, killer, *others = asyncio.run(scenario())
    assert [first, *others] == [[[1]], [[2]], [[3]]]
    assert isinstance(killer, ApiError) and killer.code == "request_kills_groups"
    assert controller.started == 4


def test_groups_that_were_dead_before_a_request_reached_them_are_not_held_against_it():
    async def ask():
        replicas = Replicas(ModelConfig(model="m"), Controller(stillborn=5))
        return [output.tokens async for output in replicas.generate(Request("", [1], 1), groups.append)]

    groups = []
    assert (asyncio.run(ask()), groups[-1]) == ([[1]], "g6")


def test_a_request_that_moves_asks_only_for_what_it_has_not_had(monkeypatch):
    score = Logprobs(-1.0, ())
    outputs = [RequestOutput("", [], [], 0, None, (score,) * 2), RequestOutput("", [7], [score], 0, None, (score,))]
    attempts = []

    async def stream(connection, request):
        attempts.append((request.score_from, request.generated, request.grammar))
        if outputs:
            yield outputs.pop(0)
            raise GroupLost

    async def ask():
        request = Request("", [1, 2, 3, 4], 5, grammar="g", score_from=1)
        return [output async for output in Replicas(ModelConfig(model="m"), Controller()).generate(request, [].append)]

    monkeypatch.setattr(GroupConnection, "stream", stream)
    assert len(asyncio.run(ask())) == 2
    assert attempts == [(1, (), "g"), (3, (), "g"), (4, (7,), "g")]
