"""Faults and a gate for the test cluster's workers.

Python runs this in every process of that cluster, so the product needs to know nothing of them.

A file named `PID.POINT` in the folder `TEST_FAULTS` arms one fault, which fires when that process reaches that point.
The points are a rebuild's steps on rank 0, and `resize`, where any rank allocates.

A file named `PID.unreadable` there makes that rank's experts fail as on a broken disk.

While the file `TEST_GATE` exists, every request stops after a few tokens. It stays running and keeps its pages, and its
engine goes on admitting requests and obeying rebuilds.

While the file `joining` exists in `TEST_FAULTS`, a node agent that is starting gets no further.

An engine that starts while `TEST_FAULTS` has a folder `replies` verifies every guess. In place of `ngram`, it drafts
from the replies in that folder, and is right for each number of tokens in turn.

With `TEST_SECONDS_PER_ROW`, every GPU is a stand-in card that takes that long for each row of a step, and that sticks
for ever at a step of `STICKING_ROWS`.

A request for `KILLER_PROMPT` kills each group that it runs on.
"""

import gc
import os
import sys
import time
from importlib.machinery import PathFinder

TOKENS_BEFORE_GATE = 8
KILLER_PROMPT = [13] * 13
STICKING_ROWS = 1313

gc.set_threshold(100_000)  # collecting during the imports takes a sixth of each process's start


def reach(point):
    """Fire the next fault that is armed for this process at `point`, if there is one."""
    import json
    import threading
    from pathlib import Path

    file = Path(os.environ["TEST_FAULTS"], f"{os.getpid()}.{point}")
    if not file.exists():
        return
    fault, *later = json.loads(file.read_text())
    if later:
        file.write_text(json.dumps(later))
    else:
        file.unlink()
    if fault == "no memory":
        raise MemoryError("injected")
    if fault == "stall":
        threading.Event().wait()
    if fault:
        pid, signal = fault
        os.kill(pid, signal)


def add_fault_point(owner, method, point_of):
    """Make a method of one argument reach the point that `point_of` names for that argument."""
    original = getattr(owner, method)

    def wrapped(self, argument):
        reach(point_of(argument))
        return original(self, argument)

    setattr(owner, method, wrapped)


def is_gate_closed():
    return os.path.exists(os.environ["TEST_GATE"])


def is_at_gate(state):
    is_decoding = state.computed == len(state.tokens) - 1
    return is_decoding and len(state.tokens) - state.prompt_length >= TOKENS_BEFORE_GATE


def add_gate(module):
    """Hide the newest token of each held request from the scheduler, which then finds nothing to compute for it."""
    schedule = module.Scheduler.schedule
    build_step = module.build_step

    def build_step_without_held(token_counts, *arguments, **keys):
        token_counts = {state: count for state, count in token_counts.items() if count}
        return build_step(token_counts, *arguments, **keys) if token_counts else None

    def gated_schedule(self):
        if not is_gate_closed():
            return schedule(self)
        hidden = [(state, state.tokens.pop()) for state in self.running.values() if is_at_gate(state)]
        step = schedule(self)
        for state, token in hidden:
            state.tokens.append(token)
        if step is None:
            time.sleep(0.01)  # the engine's loop would spin
        return step

    module.Scheduler.schedule = gated_schedule
    module.build_step = build_step_without_held


def keep_drafts_behind_gate(module):
    draft = module.Speculator.draft

    def gated_draft(self, token_counts):
        if is_gate_closed():
            last = TOKENS_BEFORE_GATE - 1 - self._max_tokens
            token_counts = {
                state: count for state, count in token_counts.items() if len(state.tokens) - state.prompt_length <= last
            }
        return draft(self, token_counts) if token_counts else {}

    module.Speculator.draft = gated_draft


def add_knowing_proposer(module):
    choose = module.choose_speculator

    def choose_for_tests(spec, *arguments):
        speculator = choose(spec, *arguments)
        if speculator and os.path.isdir(replies := os.path.join(os.environ["TEST_FAULTS"], "replies")):
            from tests.support.speculation import draft_from_folder

            draft_from_folder(speculator, spec, replies)
        return speculator

    module.choose_speculator = choose_for_tests


def excuse_held_engines(module):
    """Report an engine as idle while the gate is closed, or the watchdog would take it for hung."""
    from dataclasses import replace

    status = module.EngineService.status
    module.EngineService.status = lambda self: replace(status(self), busy=False) if is_gate_closed() else status(self)


def hold_joining_agents(module):
    discover = module.discover

    def held_discover(*arguments):
        while os.path.exists(os.path.join(os.environ["TEST_FAULTS"], "joining")):
            time.sleep(0.05)
        return discover(*arguments)

    module.discover = held_discover


def add_killer_prompt(module):
    """End the process just after it has sent a token of a reply to `KILLER_PROMPT`."""
    generate = module.EngineService.generate

    async def generate_or_die(self, request):
        import asyncio
        from contextlib import aclosing

        async with aclosing(generate(self, request)) as outputs:
            async for output in outputs:
                yield output
                if list(getattr(request, "prompt", ())) == KILLER_PROMPT:
                    await asyncio.sleep(0)  # The output leaves in this turn of the loop.
                    os._exit(1)

    module.EngineService.generate = generate_or_die


def add_broken_disk(module):
    fetch = module.MappedExpertCache.fetch

    def fetch_or_fail(self, layer, *arguments):
        if os.path.exists(os.path.join(os.environ["TEST_FAULTS"], f"{os.getpid()}.unreadable")):
            from tests.support.broken_disk import make_unreadable

            for expert in set(range(self._per_layer)) - set(self._table.owners - layer * self._per_layer):
                make_unreadable(self._layers[layer].records[expert])
        return fetch(self, layer, *arguments)

    module.MappedExpertCache.fetch = fetch_or_fail


def add_stand_in_card(module):
    from tests.support.stand_in_card import StandInCard

    def step_seconds(rows):
        return float("inf") if rows == STICKING_ROWS else rows * float(os.environ["TEST_SECONDS_PER_ROW"])

    if "TEST_SECONDS_PER_ROW" in os.environ:
        module.stand_in = StandInCard(step_seconds).installed()
        module.stand_in.__enter__()


PATCHES = {
    "cluster.node.devices": hold_joining_agents,
    "kvcache.slabs": lambda module: add_fault_point(module.KVStorage, "resize", lambda _: "resize"),
    "workers.engine.rebuild_participant": lambda module: add_fault_point(
        module.RebuildParticipant, "obey", lambda order: order.step.value
    ),
    "workers.engine.scheduler": add_gate,
    "workers.engine.speculation.selection": add_knowing_proposer,
    "workers.engine.speculation.speculator": keep_drafts_behind_gate,
    "workers.kernels.gpu.serving": add_stand_in_card,
    "workers.kernels.mapped_experts": add_broken_disk,
    "workers.server.service": lambda module: (excuse_held_engines(module), add_killer_prompt(module)),
}


class PatchingFinder:
    """Applies each of `PATCHES` as soon as its module has been imported."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name not in PATCHES:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            PATCHES[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, PatchingFinder)
