"""One simulated run. The real controller places the models, and real schedulers and caches serve the requests."""

import asyncio
import random
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import count

from benchmarks.bursts.foresight import UNIT_PAGES, Future, best_division
from benchmarks.bursts.trace import PAGE, REPLY_TOKENS, Turn, chats
from cluster.control.elastic.rooms import DEVICE_SHARE
from cluster.rebuild_request import RebuildRequest
from tests.support.serving_world import SMOLLM_1_7B, ServingReplica, ServingWorld
from workers.rebuild import RebuildOrder, RebuildPhase, RebuildStep

GPUS_PER_NODE = 4
HORIZON_SECONDS = 10
"""Of 5, 10, 20 and 40 s, foresight does best with this horizon."""

_attempts = count(1000)


@dataclass(frozen=True)
class Scenario:
    seed: int
    models: int = 50
    devices: int = 16
    seconds: float = 3600
    load: float = 1.0


@dataclass(frozen=True)
class Outcome:
    requests: int
    recomputed_tokens: int  # prompt tokens that an earlier turn of the same chat had computed
    waiting_seconds: float  # until first tokens, less what each request's new tokens take on an idle device
    first_token_seconds: float
    resizes: int  # by the policy


async def simulate(scenario: Scenario, policy: str, horizon: float = HORIZON_SECONDS) -> Outcome:
    """Run under the policy `elastic`, `fixed` or `foresight`. All three have the same bytes and the same placement."""
    names = [f"model {index}" for index in range(scenario.models)]
    nodes = [GPUS_PER_NODE] * (scenario.devices // GPUS_PER_NODE)
    world = ServingWorld({name: {} for name in names}, nodes=nodes, seed=scenario.seed)
    for name in names:
        await world.call("load", name)
    assert len(world.replicas()) == len(names)
    luck = random.Random(scenario.seed)
    turns = {name: chats(luck, scenario.seconds, scenario.load) for name in names}
    by_device = defaultdict(list)
    for replica in world.replicas():
        by_device[replica.spec.block].append(replica)
    if policy != "elastic":
        for name in names:
            assert (await world.call("rebuild", RebuildRequest(name, name, elastic=False)))["status"] == "ok"
        for replicas in by_device.values():
            _divide(replicas, [_pages_in_all(replicas) // len(replicas)] * len(replicas))
    resizes_before = await _count_resizes(world)
    start = world.now()
    futures = {name: Future(turns[name]) for name in names}
    foreseen = by_device.values() if policy == "foresight" else ()
    dividing = [asyncio.create_task(_foresee(world, replicas, futures, horizon, start)) for replicas in foreseen]
    sent = await asyncio.gather(*(_send_all(world, name, turns[name], start) for name in names))
    replies = [(turn, await reply) for each in sent for turn, reply in each]
    for task in dividing:
        assert task.cancel(), task.exception()
    assert not world.violations, world.violations[0]
    first_token_seconds = sum(reply.first_token_seconds for _, reply in replies)
    new_tokens = sum(len(turn.prompt) - turn.known_tokens for turn, _ in replies)
    return Outcome(
        requests=len(replies),
        recomputed_tokens=sum(max(0, turn.known_tokens - reply.cached_tokens) for turn, reply in replies),
        waiting_seconds=first_token_seconds - new_tokens * world.token_seconds - len(replies) * world.step_seconds,
        first_token_seconds=first_token_seconds,
        resizes=await _count_resizes(world) - resizes_before,
    )


async def _count_resizes(world: ServingWorld) -> int:
    return sum(model["event_counts"].get("rebalanced", 0) for model in (await world.call("overview"))["models"])


async def _send_all(world: ServingWorld, name: str, turns: list[Turn], start: float) -> list:
    (replica,) = world.replicas(name)
    sent = []
    for turn in turns:
        await asyncio.sleep(start + turn.time - world.now())
        sent.append((turn, replica.submit(turn.prompt, REPLY_TOKENS).ended))
    return sent


def _pages_in_all(replicas: list[ServingReplica]) -> int:
    fixed_bytes = sum(replica.bytes - replica.geometry.bytes for replica in replicas)
    memory = int(replicas[0].spec.devices[0].memory * DEVICE_SHARE)
    return (memory - fixed_bytes) // replicas[0].geometry.cost.full_bytes


async def _foresee(
    world: ServingWorld, replicas: list[ServingReplica], futures: dict[str, Future], horizon: float, start: float
) -> None:
    units, rest = divmod(_pages_in_all(replicas), UNIT_PAGES)
    while True:
        now = world.now() - start
        savings = [futures[replica.spec.model].savings(replica, now, horizon, units) for replica in replicas]
        locked = [replica.scheduler.cache.usage()[0].locked for replica in replicas]
        least = [-(-max(pages, SMOLLM_1_7B.description.max_length // PAGE) // UNIT_PAGES) for pages in locked]
        if sum(least) <= units:
            _divide(replicas, [UNIT_PAGES * part + rest // len(replicas) for part in best_division(savings, least)])
        await asyncio.sleep(1)


def _divide(replicas: list[ServingReplica], pages: list[int]) -> None:
    """Resize the caches behind the controller's back, those that shrink first."""
    changes = sorted(zip(replicas, pages, strict=True), key=lambda change: change[1] - change[0].geometry.full_pages)
    for replica, size in changes:
        if size != replica.geometry.full_pages:
            attempt, target = next(_attempts), replace(replica.geometry, pages=(size,))
            for step in (RebuildStep.PREPARE, RebuildStep.APPLY, RebuildStep.COMMIT):
                answer = replica.participant.obey(RebuildOrder(attempt, step, target))
            assert answer.phase is RebuildPhase.COMMITTED
