"""The rebuild protocol without Ray: real schedulers and caches, behind a network that loses, delays and repeats."""

import pickle
import random
from dataclasses import replace

import pytest

from cluster.config import ModelConfig
from cluster.control.rebuild.transaction import ModelSize, RebuildTransaction
from cluster.memory_plan import MemoryPlan
from cluster.rebuild_request import RebuildStatus
from cluster.state import GroupState
from kvcache.dtype import DType
from kvcache.geometry import CapacitySource
from tests.support.simulation import Simulation, geometry
from workers.engine.rebuild_participant import AllocationFailed, RebuildParticipant
from workers.rebuild import RebuildAnswer, RebuildPhase


class Replica(Simulation):
    def __init__(self, geometry, revision, luck):
        super().__init__(geometry)
        self.storage, self.luck = geometry, luck
        self.participant = RebuildParticipant(self.scheduler, self.resize_ranks, revision)

    def resize_ranks(self, resize):
        if self.luck.random() < 0.05:
            self.storage = None
            raise AllocationFailed("injected")
        self.storage = resize.geometry

    def work(self):
        if self.luck.random() < 0.25 and not self.scheduler.waiting:
            self.add([self.luck.randrange(3)] * self.luck.randrange(1, 90), reply=self.luck.randrange(1, 30))
        if self.busy:
            assert self.storage == self.cache.geometry
            self.step()


class World:
    def __init__(self, seed):
        self.luck, self.now, self.in_transit, self.started = random.Random(seed), 0, [], 0
        self.committed, self.revision, self.replicas = self.some_geometry(), 0, {}

    def some_geometry(self):
        full = self.luck.randrange(30, 90)
        sized = geometry(full, self.luck.randrange(min(full, 32), full + 1), window=8, page_size=4, running=3)
        source = self.luck.choice([CapacitySource.DERIVED, CapacitySource.EXPLICIT])
        return replace(sized, source=source, requested_prefill=self.luck.randrange(1, 60))

    def rebuild(self, attempt):
        while len(self.replicas) < 3:
            self.started += 1
            self.replicas[f"g{self.started}"] = Replica(self.committed, self.revision, self.luck)
        former, target = (MemoryPlan(DType.FLOAT32, 0, 0, each) for each in (self.committed, self.some_geometry()))
        sized, preempt = ModelSize(ModelConfig(model="m"), target), self.luck.random() < 0.5
        timeout = self.luck.choice([12, 45, 45])
        transaction = RebuildTransaction(attempt, "", former, sized, tuple(self.replicas), preempt, self.now, timeout)
        while transaction.is_open:
            self.now += 1
            moves = transaction.advance(dict.fromkeys(self.replicas, GroupState.READY), self.now, confirm_timeout=25)
            stored = pickle.dumps(transaction)
            for name, move in moves.items():
                if move is None:
                    del self.replicas[name]
                else:
                    self.send(name, "order", move)
            self.deliver(transaction)
            for replica in self.replicas.values():
                replica.work()
            if transaction.is_open and (chance := self.luck.random()) < 0.015:
                if chance < 0.01:  # the controller restarts from its record
                    transaction = pickle.loads(stored)
                    transaction.resume()
                elif self.replicas:
                    del self.replicas[self.luck.choice(list(self.replicas))]
        if transaction.verdict.status is RebuildStatus.OK:
            self.committed, self.revision = target.geometry, self.revision + 1
        return transaction.verdict

    def send(self, *message):
        for _ in range(self.luck.choice([0, 1, 1, 1, 2])):
            self.in_transit.append((self.now + self.luck.choice([0, 0, 0, 1, 3, 60]), *message))

    def deliver(self, transaction):
        due = [message for message in self.in_transit if message[0] <= self.now]
        self.in_transit = [message for message in self.in_transit if message[0] > self.now]
        self.luck.shuffle(due)
        for _, name, kind, content in due:
            if kind == "answer":
                transaction.record_answer(name, content)
            elif name in self.replicas:
                try:
                    self.send(name, "answer", self.replicas[name].participant.obey(content))
                except AllocationFailed:  # in a rollback, which the group does not survive
                    del self.replicas[name]


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_every_attempt_ends_with_all_replicas_at_one_revision_and_geometry(first_seed):
    verdicts = []
    for seed in range(first_seed, first_seed + 50):
        world = World(seed)
        for attempt in range(1, 9):
            verdicts.append(world.rebuild(attempt))
            for replica in world.replicas.values():
                assert replica.cache.geometry == replica.cache.limits == replica.storage == world.committed, seed
                assert replica.participant.revision == world.revision, seed
        for replica in world.replicas.values():
            replica.run()
            assert all(output.finish for output in replica.outputs.values())
            assert [usage.locked for usage in replica.cache.usage()] == [0, 0]
    assert sum(verdict.status is RebuildStatus.OK for verdict in verdicts) > len(verdicts) / 3
    for cause in ("failed: injected", "was lost", "restarted", "timeout"):
        assert any(cause in (verdict.error or "") for verdict in verdicts), cause


def test_the_shortest_timeout_ends_a_wait_for_requests_but_leaves_time_for_the_work():
    def status_after(seconds, answer):
        fit = MemoryPlan(DType.FLOAT32, 0, 0, World(0).committed)
        transaction = RebuildTransaction(1, "", fit, ModelSize(ModelConfig(model="m"), fit), ("g",), False, 0, 5e-324)
        transaction.record_answer("g", answer)
        transaction.advance({"g": GroupState.READY}, seconds, confirm_timeout=25)
        return transaction.verdict and transaction.verdict.status

    assert status_after(0.01, RebuildAnswer(1, RebuildPhase.DEFERRED, "requests hold 9 pages")) is RebuildStatus.TIMEOUT
    assert [status_after(seconds, RebuildAnswer(1, RebuildPhase.PREPARED)) for seconds in (1, 4)] == [
        None,
        RebuildStatus.TIMEOUT,
    ]
    assert status_after(1, RebuildAnswer(1, RebuildPhase.APPLIED)) is RebuildStatus.OK
