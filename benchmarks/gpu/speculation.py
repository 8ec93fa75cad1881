"""Times steps that verify drafts beside steps that only decode. The difference is what a draft must earn."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.gpu import models
from benchmarks.gpu.card import IS_REAL, Card, size
from benchmarks.gpu.jobs import Job
from tests.support.engines import running
from tests.support.speculation import always_drafting, speculation
from workers.engine.speculation.proposer import DraftLimits, Guess, Proposer
from workers.engine.speculation.step_costs import Price
from workers.spec import DeviceKind

MODELS = ("Llama-3.2-1B", "Qwen3.5-0.8B") if IS_REAL else ("a tiny Llama",)

LOADS = [(1, 1024, (3, 15)), (1, 7168, (3, 15)), (16, 1024, (3,))] if IS_REAL else [(1, 8, (1,))]
"""Streams, their prompts' length, and the lengths of their drafts."""


class _WrongProposer(Proposer):
    """Guesses token 0, which random weights hardly ever choose. Every step then yields one token, as decoding does."""

    length = 0

    def propose(self, limits: DraftLimits, price: Price) -> dict:
        lengths = {state: min(limit, self.length) for state, limit in limits.items()}
        return {state: Guess([0] * length, [1.0] * length) for state, length in lengths.items()}


def model_jobs(root: Path) -> Iterator[tuple[Job, Job]]:
    """Yield, for each model, the job that writes it and the job that times it."""
    for name in MODELS:
        folder = root / f"{name} speculating"
        write = Job(f"write {folder.name}", partial(models.write, name, folder))
        yield write, Job(f"time speculation {name}", partial(_time, folder))


def _time(folder: Path) -> None:
    card = Card()
    proposer = _WrongProposer()
    with running(
        folder,
        dtype=card.dtype_name,
        kind=DeviceKind.GPU,
        budget=models.cache_budget(card, folder),
        max_running_requests=size(16, 1),
        max_prefill_length=models.MAX_PREFILL,
        max_model_len=size(8192, 32),
        speculation=speculation(max_tokens=15),
    ) as engine:
        load = models.Load(card, always_drafting(engine, proposer), folder)
        for streams, prompt, drafts in LOADS:
            for length in (0, *drafts):
                proposer.length = length
                print(f"With drafts of {length} tokens:")
                load.time_decoding(streams, prompt=prompt)
