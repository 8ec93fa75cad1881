"""A simulated cluster whose replicas serve requests with the real scheduler, KV cache and rebuild participant.

Only the forward pass is missing: a step takes its time on the virtual clock, and every sampled token is `TOKEN`.
"""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import count

from cluster.hub import ModelSource
from kvcache.cache import HybridKVCache
from tests.support.fleet import GIB
from tests.support.simulated_cluster import World
from tests.support.simulated_node import Replica
from workers.engine.rebuild_participant import AllocationFailed, RebuildParticipant
from workers.engine.scheduler import Scheduler
from workers.messages import Request, SchedulerEvent
from workers.model.families import describe
from workers.spec import DeviceKind
from workers.status import EngineStatus

TOKEN = 7
STEP_SECONDS = 0.01
TOKEN_SECONDS = 1 / 20_000

_SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_hidden_layers": 24}
_LLAMA = {"model_type": "llama", "vocab_size": 49_152, "max_position_embeddings": 8192, "tie_word_embeddings": True}
SMOLLM_1_7B = ModelSource("hub/model", "commit", describe(_LLAMA | _SHAPE))
KEYS = {"page_size": 128, "max_running_requests": 32, "max_prefill_length": 2048, "speculative_config": "off"}


@dataclass
class Reply:
    ended: asyncio.Future
    sent_at: float
    first_token_seconds: float | None = None
    cached_tokens: int = 0
    preemptions: int = 0


class ServingReplica(Replica):
    def __init__(self, agent, spec):
        super().__init__(agent, spec)
        self.scheduler = Scheduler(HybridKVCache(self.geometry))
        self.scheduler.on_event = self._note_event
        self.participant = RebuildParticipant(self.scheduler, self._resize_ranks, spec.revision)
        self.lacks_memory = False  # whether an attempt to grow fails
        self.resizes_to_fail = 0
        self.is_deaf = False  # whether rebuild orders go unanswered
        self.has_unanswered_order = False
        self._replies = {}
        self._ids = count()
        self._stepping = None

    def submit(self, prompt, max_tokens):
        world = self.agent.world
        request = Request(str(next(self._ids)), prompt, max_tokens)
        self.scheduler.add(request)
        reply = self._replies[request.id] = Reply(world.loop.create_future(), sent_at=world.now())
        if self._stepping is None or self._stepping.done():
            self._stepping = world.loop.spawn(self, self._step_until_idle())
        return reply

    @property
    def in_flight(self):
        return len(self._replies)

    def poll(self):
        if self.view.engine:
            self.show()
        return self.view

    def show(self, **fields):
        scheduler = self.scheduler
        engine = EngineStatus(
            geometry=self.geometry,
            revision=self.participant.revision,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            usage=scheduler.cache.usage(),
            demand=scheduler.demand(),
        )
        self.view = replace(self.view, engine=engine, in_flight=self.in_flight, **fields)

    async def rebuild(self, order):
        while self.is_deaf:
            self.has_unanswered_order = True
            await asyncio.sleep(0.1)
        answer = self.participant.obey(order)
        self.revision = self.participant.revision
        return answer

    def _resize_ranks(self, resize):
        if self.resizes_to_fail:
            self.resizes_to_fail -= 1
            raise AllocationFailed("injected")
        if self.lacks_memory and resize.geometry.bytes > self.geometry.bytes:
            raise AllocationFailed("out of memory")
        self.geometry = resize.geometry
        self.agent.machine.hold(self)

    def _note_event(self, request_id, event):
        self._replies[request_id].preemptions += event is SchedulerEvent.PREEMPTED

    async def _step_until_idle(self):
        world = self.agent.world
        while self._replies:
            async with world.device_locks[self.spec.block[0]]:  # The models on a device take turns at it.
                step = self.scheduler.schedule()
                outputs = []
                if step:
                    self.scheduler.advance(step)
                    outputs = self.scheduler.commit(step, [(TOKEN, None)] * len(step.sampled_requests))
                await asyncio.sleep(world.step_seconds + (len(step.batch) if step else 0) * world.token_seconds)
            for output in outputs:
                reply = self._replies[output.request_id]
                reply.cached_tokens = output.cached_tokens
                reply.first_token_seconds = reply.first_token_seconds or world.now() - reply.sent_at
                if output.finish:
                    if not self._replies.pop(output.request_id).ended.cancelled():
                        reply.ended.set_result(reply)
                    self.view = replace(self.view, last_used=world.now())


class ServingWorld(World):
    """By default its models are SmolLM2-1.7B's shape, on GPUs of 40 GiB that compute 20,000 tokens a second."""

    def __init__(self, models, source=SMOLLM_1_7B, memory=40 * GIB, kind=DeviceKind.GPU, **keys):
        super().__init__(models, memory=memory, kind=kind, **keys)
        self.source = source
        self.replica_class = ServingReplica
        self.device_locks = defaultdict(asyncio.Lock)
        self.step_seconds = STEP_SECONDS
        self.token_seconds = TOKEN_SECONDS

    def configuration(self, models):
        return super().configuration({name: KEYS | keys for name, keys in models.items()})

    def send(self, model, prompt, max_tokens=2):
        """Give a request to the model's least busy replica, and return the future of its `Reply`."""
        return min(self.replicas(model), key=lambda replica: replica.in_flight).submit(prompt, max_tokens).ended

    def tokens(self, model):
        """Return the size of the model's full pool, as its engines have it."""
        (geometry,) = {replica.geometry for replica in self.replicas(model)}
        return geometry.full_pages * geometry.page_size


async def loaded_world(models, **keys):
    """Load the models in order, and return the world with the full tokens of them all."""
    world = ServingWorld(models, **keys)
    for name in models:
        await world.call("load", name)
    return world, sum(map(world.tokens, models))
