"""Times whole engines on models of real shapes and random weights, beside the roofline and transformers."""

import gc
import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers

from benchmarks import random_qwen3_5
from benchmarks.gpu.card import DEVICE, IS_REAL, Card, size
from benchmarks.gpu.jobs import Job
from benchmarks.roofline import DenseCosts, total
from kvcache.dtype import DType
from tests.gpu.lora_serving import add, write_random_adapter
from tests.support.engines import generate, running
from tests.support.models import TINY, tokens
from workers.batch import Batch
from workers.engine import Engine
from workers.kernels.working_memory import GpuWorkingMemory
from workers.messages import Request
from workers.model.folder import describe
from workers.model.sharding import Shard
from workers.spec import DeviceKind

_LLAMA_3 = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
SHAPES = {
    "Llama-3.1-8B": partial(
        transformers.LlamaConfig, **_LLAMA_3, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32
    ),
    "Llama-3.2-1B": partial(
        transformers.LlamaConfig,
        **_LLAMA_3,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        tie_word_embeddings=True,
    ),
    "Qwen3.5-0.8B": partial(transformers.Qwen3_5TextConfig, **random_qwen3_5.SHAPE),
}
if not IS_REAL:
    SHAPES = {"a tiny Llama": TINY["llama"], "a tiny Qwen3.5": TINY["qwen3_5"]}

PROMPT = size(1024, 8)
REPLY = size(256, 4)
MAX_RUNNING = size(256, 2)
MAX_PREFILL = size(8192, 16)


def jobs(root: Path) -> Iterator[tuple[Job, Job]]:
    """Yield, for each model, the job that writes it and the job that times it."""
    for name in SHAPES:
        folder = root / name
        yield Job(f"write {name}", partial(write, name, folder)), Job(f"time model {name}", partial(_time, folder))


def write(name: str, folder: Path) -> None:
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(SHAPES[name](), dtype=Card().dtype)
    model.save_pretrained(folder, max_shard_size="2GB")


def _time(folder: Path) -> None:
    card = Card()
    print(f"The card copies {card.bandwidth / 1e9:,.0f} GB/s, and multiplies at {card.matrix_rate / 1e12:.0f} TFLOP/s.")
    prompts = [tokens(PROMPT, seed) for seed in range(2)]
    limits = {"max_running_requests": MAX_RUNNING, "max_prefill_length": MAX_PREFILL, "max_model_len": 4 * PROMPT}
    started = time.perf_counter()
    with running(
        folder, dtype=card.dtype_name, kind=DeviceKind.GPU, budget=cache_budget(card, folder), **limits
    ) as engine:
        print(f"The load took {time.perf_counter() - started:.1f} s, with compiling and the warm-up.")
        load = Load(card, engine, folder)
        for streams in (1, 32, 256) if IS_REAL else (2,):
            load.time_decoding(streams)
        load.time_prefill()
        for streams in (32, 256) if IS_REAL else (2,):
            load.time_steady_arrivals(streams)
        outputs = generate(engine, prompts, size(64, 2), temperature=1.0)
        if IS_REAL:
            _report_memory(engine, folder, card)
        load.time_adapters(streams=size(16, 2), rank=16)
    del engine, load
    _compare_with_transformers(card, folder, prompts, outputs)


def cache_budget(card: Card, folder: Path) -> int:
    """Return what the KV cache may take: four fifths of what the weights leave."""
    if not IS_REAL:
        return 1 << 24
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info()
    return int(0.8 * (free - Shard().weight_bytes(describe(folder), DType(card.dtype_name))))


class Load:
    """Drives an engine, and adds up the roofline of the steps that it runs."""

    def __init__(self, card: Card, engine: Engine, folder: Path) -> None:
        model = describe(folder)
        self._card = card
        self._folder = folder
        self._engine = engine
        self._costs = DenseCosts.of(model, element_bytes=card.dtype.itemsize)
        self._ids = count()
        self._random = random.Random(0)

    def time_decoding(self, streams: int, adapters: Sequence[str] = (), prompt: int = PROMPT) -> None:
        """The streams take the `adapters` with these keys in turn."""
        if streams * (prompt + REPLY) > self._engine.cache.geometry.full_pages * self._engine.cache.page_size:
            return
        for adapter in islice(cycle(adapters or [None]), streams):
            self._add(prompt=prompt, reply=REPLY, adapter=adapter)
        while len(self._engine.step()) < streams:
            pass
        label = f"Decoding, {streams} x {prompt:,} tokens" + (f", {len(adapters)} adapters" if adapters else "")
        self._measure(label, self._engine.step, steps=size(60, 1))

    def time_adapters(self, streams: int, rank: int) -> None:
        """Time decoding without adapters, and then over four that update every linear layer but the LM head."""
        model = describe(self._folder)
        files = [self._folder.with_name(f"{self._folder.name} adapter {seed}") for seed in range(4)]
        adapters = [write_random_adapter(model, file, rank, seed, head=False) for seed, file in enumerate(files)]
        self.time_decoding(streams)
        started = time.perf_counter()
        assert not self._engine.adapters.set(adapters)
        print(f"Four LoRA adapters of rank {rank} took {time.perf_counter() - started:.1f} s to load, with compiling.")
        self.time_decoding(streams, [adapter.key for adapter in adapters])

    def time_prefill(self) -> None:
        def prefill() -> list:
            self._add(prompt=3 * PROMPT, reply=1)
            return list(self._engine.generate([]).values())

        prefill()
        self._measure(f"Prefill, one prompt of {3 * PROMPT:,} tokens", prefill, steps=size(4, 1))

    def time_steady_arrivals(self, streams: int) -> None:
        """Each request that ends is replaced at once. Lengths vary by half around `PROMPT` and `REPLY`."""

        def varied(mean: int) -> int:
            return self._random.randint(mean // 2, mean * 3 // 2)

        def step() -> list:
            outputs = self._engine.step()
            for output in outputs:
                if output.finish:
                    self._add(prompt=varied(PROMPT), reply=varied(REPLY))
            return outputs

        for _ in range(streams):  # These are part of the way through their replies, as they would be later on.
            self._add(prompt=varied(PROMPT), reply=self._random.randint(1, varied(REPLY)))
        for _ in range(size(streams // 4, 1)):
            step()
        self._measure(f"Steady arrivals, {streams} at a time", step, steps=size(40_000 // (streams + 100), 3))

    def _add(self, prompt: int, reply: int, adapter: str | None = None) -> None:
        number = next(self._ids)
        prompt_tokens = np.random.default_rng(number).integers(1, 300, prompt).tolist()
        add(self._engine, Request(f"load {number}", prompt_tokens, reply, adapter=adapter))

    def _measure(self, label: str, step: Callable[[], list], steps: int) -> None:
        with patch.object(self._engine.runner, "run", wraps=self._engine.runner.run) as run:
            start = time.perf_counter()
            generated = sum(len(output.tokens) for _ in range(steps) for output in step())
            seconds = time.perf_counter() - start
        batches = [call.args[0] for call in run.call_args_list]
        rows = sum(map(len, batches))
        share = sum(map(self._roofline, batches)) / seconds
        traced_steps = max(1, steps // 6)
        trace = self._card.trace(lambda: [step() for _ in range(traced_steps)])
        print(
            f"{label}: {generated / seconds:,.0f} tokens/s out, {rows / seconds:,.0f} computed, "
            f"{1000 * seconds / steps:.2f} ms a step, {share:.0%} of the roofline, card idle {trace.idle_share:.1%}"
        )
        for name, spent in trace.seconds_by_kernel.most_common(10):
            print(f"    {1000 * spent / traced_steps:8.3f} ms  {name[:90]}")
        scheduler = self._engine.scheduler
        for request_id in [*(state.request.id for state in scheduler.waiting), *scheduler.running]:
            scheduler.cancel(request_id)
        self._engine.generate([])

    def _roofline(self, batch: Batch) -> float:
        """Return a step's least time. It reads each weight and each request's KV cache once."""
        cached_tokens = int((batch.positions[np.diff(batch.slots, append=-1) != 0] + 1).sum())
        work = self._costs.step(
            rows=len(batch),
            sampled=len(batch.sampled),
            pairs=int(batch.positions.sum(dtype=np.int64)),
            cached_tokens=cached_tokens,
        )
        return self._card.roofline(*total(work))


def _report_memory(engine: Engine, folder: Path, card: Card) -> None:
    """Print what the rank took beyond its weights and its KV cache, beside what a server would set aside."""
    geometry = engine.cache.geometry
    model = describe(folder)
    free, total = torch.cuda.mem_get_info()
    outside_torch = total - free - torch.cuda.memory_reserved()
    taken = outside_torch + torch.cuda.max_memory_reserved()
    taken -= Shard().weight_bytes(model, DType(card.dtype_name)) + geometry.bytes
    working_memory = GpuWorkingMemory(model, tp_size=1, dtype=DType(card.dtype_name), cost=geometry.cost, card=total)
    limits = {"running": geometry.max_running_requests, "prefill": geometry.effective_prefill}
    estimate = working_memory.eager_bytes(**limits) + working_memory.graph_bytes(**limits)
    print(f"Working memory: {taken >> 20:,} MiB, {outside_torch >> 20:,} outside torch; {estimate >> 20:,} estimated.")


@torch.no_grad()
def _compare_with_transformers(card: Card, folder: Path, prompts: list, outputs: list) -> None:
    """Time transformers' own generation, and check the engine's log-probabilities against its."""
    gc.collect()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=card.dtype).to(DEVICE)

    def generation_seconds(streams: int, reply: int) -> float:
        start = time.perf_counter()
        inputs = torch.tensor([prompts[0]] * streams, device=DEVICE)
        model.generate(inputs, max_new_tokens=reply, min_new_tokens=reply, do_sample=False).tolist()
        return time.perf_counter() - start

    steps = size(24, 1)
    for streams in (1, 32):
        generation_seconds(streams, 1 + steps)
        seconds = (generation_seconds(streams, 1 + steps) - generation_seconds(streams, 1)) / steps
        print(f"transformers' generate, {streams} x {PROMPT:,} tokens: {streams / seconds:,.0f} tokens/s")

    def logprobs() -> torch.Tensor:
        inputs = torch.tensor([prompt + output.tokens for prompt, output in zip(prompts, outputs, strict=True)])
        inputs = inputs.to(DEVICE)
        logits = model(inputs[:, :-1], logits_to_keep=len(outputs[0].tokens), use_cache=False).logits
        return logits.float().log_softmax(-1).gather(2, inputs[:, PROMPT:, None])[:, :, 0].cpu()

    theirs = logprobs()
    model.float()
    exact = logprobs()
    ours = torch.tensor([[each.chosen for each in output.logprobs] for output in outputs])
    our_error, their_error = ((each - exact).abs().mean() for each in (ours, theirs))
    print(f"Log-probabilities differ from float32 by {our_error:.2g} on average; transformers' by {their_error:.2g}.")
    assert our_error <= 1.5 * their_error
