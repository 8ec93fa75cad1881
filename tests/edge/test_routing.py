"""Choosing a replica, and moving a request to another when its group is lost."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError

from cluster.config import ModelConfig
from cluster.errors import ApiError
from cluster.serving.connection import GroupConnection, GroupLost
from cluster.serving.replicas import MAX_LOSSES, Replicas, Whereabouts
from cluster.serving.router import ReplicaCandidate, ReplicaRouter
from cluster.state import Route, Routes
from workers.messages import FinishReason, Logprobs, Request, RequestOutput
from workers.model.weights_identity import WeightsIdentity
from workers.rpc.server import RpcServer
from workers.server.actor import Entrance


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


KILLER = [13]


class Leader:
    """Stands in for a rank 0, behind a real connection. It answers with the prompt, but `KILLER` ends it."""

    def __init__(self, dead, weights, tokens_before_death):
        self.dead, self.weights, self.tokens_before_death = dead, weights, tokens_before_death
        self.entrance = SimpleNamespace(remote=self._entrance)
        self.server = RpcServer(self._generate)

    async def _entrance(self):
        if self.dead:
            raise ActorDiedError
        return Entrance(await self.server.listen("127.0.0.1"), WeightsIdentity(self.weights, "here", "v"))

    async def _generate(self, request):
        if list(request.prompt) == KILLER:
            if self.tokens_before_death:
                yield RequestOutput(request.id, [7] * self.tokens_before_death, [], 0, None)
            self.dead = True
            for link in list(self.server._links):
                link.close()
            return
        for _ in range(20):  # lets every waiting request join the batch
            await asyncio.sleep(0)
        yield RequestOutput(request.id, list(request.prompt), [], 0, FinishReason.LENGTH)


class Controller:
    """Starts a new group whenever it is asked for one. `weights` gives those of each, by its number."""

    def __init__(self, stillborn=0, weights=lambda number: "same", tokens_before_death=0):
        self.started, self.stillborn, self.weights, self.tokens_before_death = (
            0,
            stillborn,
            weights,
            tokens_before_death,
        )

    async def call(self, method, *arguments):
        if method == "watch":
            await asyncio.Event().wait()
        self.started += 1
        leader = Leader(self.started <= self.stillborn, self.weights(self.started), self.tokens_before_death)
        return Routes((Route(f"g{self.started}", leader, 8),))


def ask_alone(controller, request, received):
    """Run one request, add its tokens to `received`, and return where it ended."""

    async def ask():
        async for output in Replicas(ModelConfig(model="m"), controller).generate(request, whereabouts):
            received.extend(output.tokens)

    whereabouts = Whereabouts()
    asyncio.run(ask())
    return whereabouts.group


def test_a_request_that_keeps_killing_groups_is_failed_and_its_neighbours_are_not():
    async def scenario():
        replicas = Replicas(ModelConfig(model="m"), controller)

        async def ask(token):
            return [output.tokens async for output in replicas.generate(Request("", [token], 1), Whereabouts())]

        return await asyncio.gather(*map(ask, (1, 13, 2, 3)), return_exceptions=True)

    controller = Controller()
    first, killer, *others = asyncio.run(scenario())
    assert [first, *others] == [[[1]], [[2]], [[3]]]
    assert isinstance(killer, ApiError) and killer.code == "request_kills_groups"
    assert controller.started == 4


@pytest.mark.parametrize(("tokens_each_time", "groups"), [(1, 3), (15, 3), (16, MAX_LOSSES)])
def test_a_request_that_kills_each_group_after_some_tokens_is_stopped(tokens_each_time, groups):
    controller, received = Controller(tokens_before_death=tokens_each_time), []
    with pytest.raises(ApiError, match=f"{groups} groups died"):
        ask_alone(controller, Request("", KILLER, 1000), received)
    assert (controller.started, len(received)) == (groups, groups * tokens_each_time)


def test_groups_that_were_dead_before_a_request_reached_them_are_not_held_against_it():
    received = []
    assert ask_alone(Controller(stillborn=5), Request("", [1], 1), received) == "g6"
    assert received == [1]


def test_a_group_whose_port_cannot_be_reached_fails_the_request_and_the_health_check_by_name(monkeypatch):
    async def closed_entrance(leader):
        entrance = await open_entrance(leader)
        leader.server._listener.close()
        return entrance

    async def scenario():
        replicas = Replicas(ModelConfig(model="m"), Controller())
        with pytest.raises(ApiError, match=r"group g3 answers Ray, but 127.0.0.1:\d+ cannot be reached"):
            await anext(replicas.generate(Request("", [1], 1), Whereabouts()))
        assert "cannot be reached" in replicas.unavailable_reason()

    open_entrance = Leader._entrance
    monkeypatch.setattr(Leader, "_entrance", closed_entrance)
    asyncio.run(scenario())


def test_a_request_that_no_group_ever_takes_ends():
    with pytest.raises(ApiError, match="none of its groups takes requests"):
        ask_alone(Controller(stillborn=10**9), Request("", [1], 1), [])


def test_a_reply_that_has_begun_does_not_continue_on_other_weights():
    received = []
    with pytest.raises(ApiError, match="its weights were replaced"):
        ask_alone(Controller(weights=str, tokens_before_death=2), Request("", KILLER, 1000), received)
    assert received == [7, 7]


def test_a_request_that_moves_asks_only_for_what_it_has_not_had(monkeypatch):
    score = Logprobs(-1.0, ())
    outputs = [RequestOutput("", [], [], 0, None, (score,) * 2), RequestOutput("", [7], [score], 0, None, (score,))]
    attempts = []

    async def stream(connection, request):
        attempts.append((request.score_from, request.generated, request.grammar))
        if outputs:
            yield outputs.pop(0)
            raise GroupLost

    monkeypatch.setattr(GroupConnection, "stream", stream)
    ask_alone(Controller(), Request("", [1, 2, 3, 4], 5, grammar="g", score_from=1), received := [])
    assert received == [7]
    assert attempts == [(1, (), "g"), (3, (), "g"), (4, (7,), "g")]
