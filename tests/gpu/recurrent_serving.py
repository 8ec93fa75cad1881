"""A model with recurrent layers on the Triton back end. Needs no pytest, since the GPU benchmark uses it."""

from tests.gpu.serving import on_triton
from tests.support import oracle
from tests.support.engines import generate_and_check, rebuild
from tests.support.models import tokens
from workers.messages import FinishReason, Request, Sampling
from workers.model.folder import describe


def check_states_across_a_rebuild(folder, tp_size=1):
    """Running requests' slots and snapshots move to other slabs, and several requests then resume from one snapshot."""
    prompts = [tokens(37, seed=0), tokens(2, seed=1)]
    limits = {"max_running_requests": 2, "max_prefill_length": 21, "num_state_slots": 20}
    with on_triton(folder, tp_size=tp_size, **limits) as engine:
        engine.cache.pools.all[-1]._free.sort(key=lambda slot: slot >= 7)  # so that the high slots are taken first
        for index, prompt in enumerate(prompts):
            engine.scheduler.add(Request(str(index), prompt, 3, Sampling(logprobs=0)))
        outputs = {}
        targets = [None, 7, 13]  # Each leaves a short last slab, so that the second gives its slots new addresses.
        while engine.busy:
            for output in engine.step():
                output.merge_into(outputs)
            if targets and (slots := targets.pop(0)):
                assert bool(rebuild(engine, state_slots=slots).moved_locked_pages) == (slots == 7)
        assert not targets
        for index, prompt in enumerate(prompts):
            output = outputs[str(index)]
            assert len(output.tokens) == 3
            oracle.check(folder, prompt, output.tokens, [each.chosen for each in output.logprobs])
        again = generate_and_check(engine, folder, [prompts[0][:33], prompts[0]], 1)
        assert [output.cached_tokens for output in again] == [32, 32]


def check_that_a_discarded_row_spoils_no_snapshot(folder, tp_size=1):
    """A request that meets a stop token is already in the next step. That row comes before, at or after a snapshot."""
    with on_triton(folder, tp_size=tp_size, max_running_requests=3, num_state_slots=12) as engine:
        assert engine.overlaps
        every_token = frozenset(range(describe(folder).vocabulary))
        requests = [
            Request(str(length), tokens(length, seed=length), 9, stop_tokens=every_token - {0}, min_tokens=2)
            for length in (12, 13, 14, 15)  # The last takes over the slots of one that has stopped.
        ]
        outputs = engine.generate(requests)
        assert all(output.finish is FinishReason.STOP for output in outputs.values())
        chats = [[*request.prompt, *outputs[request.id].tokens, *tokens(3, seed=0)] for request in requests]
        continued = generate_and_check(engine, folder, chats, 2)
        assert [output.cached_tokens for output in continued[2:]] == [16, 16]
