"""Engines in the test's own process, with any further ranks in processes of their own."""

import multiprocessing
import os
from contextlib import contextmanager
from dataclasses import replace

from kvcache.dtype import DType
from kvcache.sizing import Defaults, Sizing, solve
from tests.support import oracle
from tests.support.simulation import resized
from workers.distributed.channel import PlanChannel, Rendezvous
from workers.engine.core import Engine
from workers.engine.model_runner import ModelRunner
from workers.engine.pooling import PoolingEngine
from workers.messages import Request, Sampling
from workers.model import sharding
from workers.model.drafters import with_mtp_layer
from workers.model.folder import describe
from workers.model.sharding import Shard, page_cost
from workers.rebuild import RebuildOrder, RebuildPhase, RebuildStep
from workers.spec import DeviceKind, EngineSpec, Seat
from workers.speculation import NO_SPECULATION, SpeculationMethod

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([__name__])


def engine_spec(
    folder,
    tp_size=1,
    dtype="float32",
    reference=False,
    page_size=None,
    threads=None,
    kind=DeviceKind.CPU,
    host_tier=None,
    budget=4 << 30,
    kv_cache_dtype=None,
    weight_cache_bytes=0,
    task="auto",
    speculation=NO_SPECULATION,
    expert_slots=None,
    hot_buffer_size=None,
    **keys,
):
    model = describe(folder, task).with_hot_buffers(hot_buffer_size)
    if speculation.method is SpeculationMethod.MTP and not speculation.drafter:
        model = with_mtp_layer(folder, model)
    page_size = page_size or model.page_size
    sizing = Sizing(**{"max_model_len": min(model.max_length, 1024)} | keys)
    cost = page_cost(model, tp_size, page_size, DType(kv_cache_dtype or dtype))
    geometry = solve(sizing, cost, budget, Defaults(8, 64))
    if experts := not model.pooler and sharding.expert_slots(model, tp_size, DType(dtype), kind is DeviceKind.CPU):
        geometry = resized(replace(geometry, experts=experts), expert_slots=expert_slots)
    seats = tuple(Seat(kind, rank, threads or (2 if tp_size == 1 else 1)) for rank in range(tp_size))
    return EngineSpec(
        folder,
        model,
        DType(dtype),
        geometry,
        seats,
        reference_kernels=reference,
        host_tier=host_tier,
        weight_cache_bytes=weight_cache_bytes,
        speculation=speculation,
    )


def _follow(spec, rank, rendezvous, environment):
    os.environ.update(environment)  # The fork server has that of the test which happened to start it.
    ModelRunner(spec, PlanChannel(Shard(rank, len(spec.seats)), rendezvous)).follow()


@contextmanager
def running(folder, **options):
    spec, rendezvous = engine_spec(folder, **options), Rendezvous()
    followers = [
        _processes.Process(target=_follow, args=(spec, rank, rendezvous, dict(os.environ)))
        for rank in range(1, len(spec.seats))
    ]
    try:
        for follower in followers:
            follower.start()
        engine = (PoolingEngine if spec.model.pooler else Engine)(spec, rendezvous)
        try:
            yield engine
        finally:
            engine.close()
    finally:
        for follower in followers:
            follower.kill()
            follower.join()


def rebuild(engine, **pages):
    """Commit a rebuild to the sizes that `resized` takes, and return the last answer."""
    target = resized(engine.cache.geometry, **pages)
    assert target.effective_prefill > 0, "the window pool is below its floor, so no request would be admitted"
    for step in (RebuildStep.PREPARE, RebuildStep.APPLY, RebuildStep.COMMIT):
        answer = engine.rebuilds.obey(RebuildOrder(engine.rebuilds.revision + 1, step, target))
    assert answer.phase is RebuildPhase.COMMITTED
    return answer


def generate(engine, prompts, count, salt="", **sampling):
    requests = [
        Request(str(i), p, count, Sampling(logprobs=0, **sampling), cache_salt=salt) for i, p in enumerate(prompts)
    ]
    outputs = engine.generate(requests)
    return [outputs[request.id] for request in requests]


def generate_and_check(engine, folder, prompts, count, salt="", **sampling):
    outputs = generate(engine, prompts, count, salt, **sampling)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert len(output.tokens) == count
        oracle.check(folder, prompt, output.tokens, [each.chosen for each in output.logprobs], **sampling)
    return outputs
