"""A whole engine on the Triton back end. Needs no pytest, since the GPU benchmark uses it."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch

from tests.support import fp8_cache, oracle
from tests.support.engines import generate, generate_and_check, rebuild, running
from tests.support.models import tokens
from tests.support.speculation import KnowingProposer, always_drafting, speculation
from workers.engine.sampler import PendingSamples
from workers.kernels.gpu.serving import ServingKernels
from workers.messages import Request, Sampling
from workers.model.folder import describe
from workers.spec import DeviceKind


@contextmanager
def on_triton(folder, **options):
    """Run an engine on Triton. Its slabs are small, so that a rebuild releases and adds whole ones."""
    with (
        patch("kvcache.slabs.slab_pages", return_value=4),
        running(folder, kind=DeviceKind.GPU, **{"max_running_requests": 4} | options) as engine,
    ):
        assert isinstance(engine.runner.kernels, ServingKernels)
        yield engine


def allocate_high_pages_first(engine, kept=12):
    """Make the next requests take pages that a shrink must move. Return the shrunk and the present pool sizes."""
    pools = engine.cache.pools
    geometry = engine.cache.geometry
    for pool in pools.all:
        pool._free.sort(key=lambda page: page >= kept)
    return [{"full_pages": pages, "window_pages": geometry.window_pages} for pages in (kept, geometry.full_pages)]


def check_across_a_rebuild(engine, folder):
    """Check chunked prefill, batching and the sliding window while pages move, then a prefix hit on moved pages."""
    small, large = allocate_high_pages_first(engine)
    longest = max(70, engine.cache.page_size + 9)
    samplings = Sampling(logprobs=0), Sampling(0.9, seed=1, logprobs=0), Sampling(logprobs=0)
    requests = [
        Request(str(length), tokens(length, seed=length), 5, sampling)
        for length, sampling in zip((longest, 1, 14), samplings, strict=True)
    ]
    for request in requests:
        engine.scheduler.add(request)
    outputs = {}
    targets = [small, large]
    while engine.busy:
        for output in engine.step():
            output.merge_into(outputs)
        if targets and len(outputs) == len(requests):
            target = targets.pop(0)
            assert rebuild(engine, **target).moved_locked_pages or target is large
    assert not targets
    for request in requests:
        output = outputs[request.id]
        sampling = request.sampling
        assert len(output.tokens) == request.max_tokens
        reported = [each.chosen for each in output.logprobs]
        oracle.check(folder, request.prompt, output.tokens, reported, sampling.temperature, sampling.seed)
    (again,) = generate_and_check(engine, folder, [requests[0].prompt], 2)
    assert again.cached_tokens >= longest - engine.cache.page_size


def check_the_fp8_cache(folder):
    fp8_cache.check_hits_rebuilds_and_the_tier(partial(on_triton, folder), folder, length=50)


def check_against_its_twin(packed, plain, **options):
    """A quantised checkpoint gives the log-probabilities that transformers gives for its dequantised weights.

    Return what the weight cache did.
    """
    with on_triton(packed, max_running_requests=1, max_prefill_length=16, **options) as engine:
        generate_and_check(engine, plain, [tokens(12, seed=0)], 2)
        return engine.weight_cache


def check_accuracy(folder, dtype):
    """Against float32, the log-probabilities in `dtype` are about as close as those of transformers."""
    prompts = [tokens(50, seed) for seed in range(4)]
    errors = []
    with on_triton(folder, dtype=dtype) as engine:
        outputs = generate(engine, prompts, 20, temperature=1.0)
    for prompt, output in zip(prompts, outputs, strict=True):
        exact, theirs = (
            oracle.logprobs(folder, prompt, output.tokens, each)[range(20), output.tokens]
            for each in (torch.float32, getattr(torch, dtype))
        )
        errors.append(torch.stack([torch.tensor([each.chosen for each in output.logprobs]), theirs]) - exact)
    ours, theirs = torch.cat(errors, dim=1).abs().mean(1).tolist()
    assert ours <= 1.5 * theirs, f"the mean error is {ours:.2g}, and that of transformers {theirs:.2g}"


@contextmanager
def _sync_debug_mode(mode, former):
    if torch.cuda.is_available():
        torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        if torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode(former)


def check_that_only_the_fetch_waits(folder, drafts=False):
    """Pages are freed in every way, and the pools resized, while torch refuses to wait for the GPU."""

    def excused(samples):
        with _sync_debug_mode("default", "error"):
            return fetch(samples)

    fetch = PendingSamples.wait
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.1, "logit_bias": {3: 1.0}}
    samplings = Sampling(), Sampling(0.8, top_k=20, top_p=0.9, logprobs=2, **penalties)
    options = {"speculation": speculation(max_tokens=2)} if drafts else {}
    page_size = describe(folder).page_size
    max_model_len = max(128, 2 * page_size)
    pool_pages = max(256 // page_size, 8)  # A shrink must leave room for two requests, however large a page is.
    prompt_length = max(62, page_size + 2)
    with (
        on_triton(folder, max_model_len=max_model_len, num_tokens=pool_pages * page_size, **options) as engine,
        patch.object(PendingSamples, "wait", autospec=True, side_effect=excused) as fetches,
        _sync_debug_mode("error", "default"),
    ):
        small, large = allocate_high_pages_first(engine, kept=pool_pages * 3 // 4)
        proposer = KnowingProposer(lambda request: [1] * 4, vocabulary=300)
        if drafts:
            always_drafting(engine, proposer)
        steps = 0
        for index in range(6):  # more than the pools hold, so the finished ones are evicted
            engine.scheduler.add(Request(str(index), tokens(prompt_length, seed=index), 4, samplings[index % 2]))
        between_steps = {
            1: lambda: rebuild(engine, **small),
            3: engine.scheduler.preempt_newest,
            4: lambda: engine.scheduler.cancel(next(iter(engine.scheduler.running))),
            12: lambda: rebuild(engine, **large),
        }
        while engine.busy:
            engine.step()
            steps += 1
            if steps in between_steps:
                between_steps.pop(steps)()
    assert not between_steps and fetches.call_count
    assert proposer.outcomes if drafts else fetches.call_count <= steps  # Penalties fetch for each accepted token.
