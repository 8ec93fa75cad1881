"""Checks of expert slots and HiSparse that any back end must pass. Needs no pytest, since the GPU benchmark uses it."""

from tests.support import oracle
from tests.support.engines import generate_and_check, rebuild
from tests.support.models import tokens
from tests.support.speculation import knowing
from workers.messages import Request, Sampling

SIZES = ("least", "middling", "most")


def check_outputs(folder, requests, outputs):
    for request in requests:
        output = outputs[request.id]
        assert len(output.tokens) == request.max_tokens
        reported = [each.chosen for each in output.logprobs]
        sampling = request.sampling
        oracle.check(folder, request.prompt, output.tokens, reported, sampling.temperature, sampling.seed)


def check_every_size_across_rebuilds(engine, folder, steps_at_each=2):
    """Go through every change between the three sizes while one request decodes, and prompts keep arriving.

    Each rebuild also moves the KV cache's size the other way.
    """
    sizes = ["middling", "most", "least", "most", "middling", "least"]
    assert engine.cache.geometry.expert_slots == engine.cache.geometry.experts.least
    large = engine.cache.geometry
    steps = steps_at_each * (len(sizes) + 1)
    requests = [Request("decoding", tokens(9, seed=0), steps + 1, Sampling(1.0, seed=1, logprobs=0))]
    engine.scheduler.add(requests[0])
    outputs = {}
    for step in range(steps):
        if step and step % steps_at_each == 0:
            size = sizes.pop(0)
            full_pages = large.full_pages // (1 + SIZES.index(size))
            rebuild(engine, expert_slots=size, full_pages=full_pages, window_pages=large.window_pages)
            requests.append(Request(str(step), tokens(13, seed=step), 1, Sampling(logprobs=0)))
            engine.scheduler.add(requests[-1])
        for output in engine.step():
            output.merge_into(outputs)
    assert not sizes and engine.scheduler.running
    for output in engine.generate([]).values():
        output.merge_into(outputs)
    check_outputs(folder, requests, outputs)
    for seed in range(10):  # A rank with only a few experts may not have missed one while decoding yet.
        if not engine.status().expert_traffic.misses:
            generate_and_check(engine, folder, [tokens(2, seed)], 4)
    traffic = engine.status().expert_traffic
    assert traffic.hits and traffic.misses and traffic.fetched_bytes


def check_hisparse(engine, folder, reply=12):
    """Requests take each other's slots and pages, share a prefix, and go on while a rebuild moves their pages."""
    size = engine.cache.page_size
    first = tokens(size + 9, seed=1)
    generate_and_check(engine, folder, [tokens(size + 3, seed=2)], 3)
    generate_and_check(engine, folder, [first], 3)
    # This one begins deep in its prompt, in a slot whose buffer was filled for other tokens.
    generate_and_check(engine, folder, [tokens(60, seed=3)], 3)
    requests = [Request("shared", [*first[:size], 5], reply, Sampling(1.0, logprobs=0))]
    engine.scheduler.add(requests[0])
    outputs = {}
    for _ in range(3):
        for output in engine.step():
            output.merge_into(outputs)
    assert rebuild(engine, full_pages=2).moved_locked_pages
    for output in engine.generate([]).values():
        output.merge_into(outputs)
    check_outputs(folder, requests, outputs)
    assert outputs["shared"].cached_tokens == size
    traffic = engine.status().hisparse_traffic
    assert traffic.hits and traffic.misses and traffic.fetched_bytes


def check_hisparse_with_drafts(engine, folder, reply):
    """Drafts of every accepted length write entries, and later ones select those before they are rejected."""
    requests = [Request(str(length), tokens(length, length), reply, Sampling(1.0, logprobs=0)) for length in (6, 41)]
    proposer, _ = knowing(engine, requests)
    check_outputs(folder, requests, engine.generate(requests))
    assert len({accepted for _, accepted in proposer.outcomes}) > 2
