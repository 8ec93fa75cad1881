"""Times embedders of real shapes and random weights beside transformers, and their attention beside PyTorch's."""

import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.nn import functional

from benchmarks.gpu.card import DEVICE, IS_REAL, Card, size
from benchmarks.gpu.jobs import Job
from tests.gpu.pooling_serving import pooled
from tests.gpu.rig import TOLERANCES, Rig
from tests.support.engines import running
from tests.support.models import tokens
from tests.support.pooling_models import write_modules
from workers.kernels.interface import AttentionHeads
from workers.model.sharding import HeadShard
from workers.spec import DeviceKind


def _bert(hidden: int, heads: int, layers: int) -> Callable[[], transformers.BertConfig]:
    sizes = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_attention_heads": heads}
    return partial(transformers.BertConfig, **sizes, num_hidden_layers=layers, vocab_size=size(30_522, 301))


SHAPES = {"all-MiniLM-L6-v2": _bert(384, heads=12, layers=6), "bge-large-en": _bert(1024, heads=16, layers=24)}
if not IS_REAL:
    SHAPES = {"a tiny BERT": _bert(32, heads=2, layers=2)}

TEXTS = size(4096, 6)
LONGEST = size(512, 24)
LIMITS = {"max_running_requests": size(256, 2), "max_prefill_length": size(16_384, 32)}
PADDED_BATCH = size(64, 2)


def model_jobs(root: Path) -> Iterator[tuple[Job, Job]]:
    """Yield, for each embedder, the job that writes it and the job that times it."""
    for name in SHAPES:
        folder = root / name
        yield Job(f"write {name}", partial(_write, name, folder)), Job(f"time embedder {name}", partial(_time, folder))


def kernel_jobs() -> Iterator[Job]:
    yield Job("time kernel attention without a cache", _time_attention)


def _write(name: str, folder: Path) -> None:
    transformers.BertModel(SHAPES[name]()).to(Card().dtype).save_pretrained(folder)
    write_modules(folder, max_seq_length=LONGEST)


def _time(folder: Path) -> None:
    card = Card()
    lengths = random.Random(0)
    inputs = [tokens(round(4 * (LONGEST / 4) ** lengths.random()), seed) for seed in range(TEXTS)]  # mostly short
    started = time.perf_counter()
    with running(folder, dtype=card.dtype_name, kind=DeviceKind.GPU, **LIMITS) as engine:
        print(f"The load took {time.perf_counter() - started:.1f} s, with compiling and the warm-up.")
        ours = _report_rate("Muntin", partial(pooled, engine), inputs)
        print(
            f"The card was idle for {card.trace(partial(pooled, engine, inputs[: TEXTS // 4])).idle_share:.1%} of that."
        )
        queries = size(200, 1)
        started = time.perf_counter()
        for _ in range(queries):
            pooled(engine, [tokens(12, seed=0)])
        print(f"One query of 12 tokens takes {1000 * (time.perf_counter() - started) / queries:.2f} ms.")

    model = transformers.BertModel.from_pretrained(folder, dtype=card.dtype).to(DEVICE)
    theirs = _report_rate("transformers, sorted by length and padded", partial(_embed_padded, model), inputs)
    exact = _embed_padded(model.float(), inputs)
    our_error, their_error = (np.abs(each - exact).mean() for each in (ours, theirs))
    print(f"Embeddings differ from float32 by {our_error:.2g} on average; transformers' by {their_error:.2g}.")
    assert our_error <= 1.5 * their_error


def _report_rate(label: str, embed: Callable[[list], np.ndarray], inputs: list) -> np.ndarray:
    embed(inputs[:PADDED_BATCH])
    started = time.perf_counter()
    vectors = embed(inputs)
    seconds = time.perf_counter() - started
    print(f"{label}: {len(inputs) / seconds:,.0f} texts/s, {sum(map(len, inputs)) / seconds:,.0f} tokens/s")
    return vectors


@torch.no_grad()
def _embed_padded(model: transformers.BertModel, inputs: list) -> np.ndarray:
    """Embed as sentence-transformers does, in padded batches of texts of similar length."""
    order = np.argsort([len(each) for each in inputs])
    vectors = []
    for start in range(0, len(order), PADDED_BATCH):
        chosen = [torch.tensor(inputs[index]) for index in order[start : start + PADDED_BATCH]]
        padded = torch.nn.utils.rnn.pad_sequence(chosen, batch_first=True, padding_value=-1).to(DEVICE)
        hidden_states = model(padded.clamp(min=0), attention_mask=padded >= 0).last_hidden_state
        vectors.append(functional.normalize((hidden_states.float() * (padded >= 0)[:, :, None]).sum(1)))
    return torch.cat(vectors).cpu().numpy()[order.argsort()]


def _time_attention() -> None:
    """The inputs of a step are equally long, so that PyTorch needs no padding."""
    card = Card()
    rig = Rig(card.dtype)
    kernels = rig.start_uncached()
    heads = size(16, 2)
    for head_dim in (32, 64) if IS_REAL else (32,):
        shard = HeadShard(range(heads), range(heads), 1)
        layer = AttentionHeads(heads=shard, head_dim=head_dim, scale=head_dim**-0.5, window=None, is_causal=False)
        for count, length in ((256, 32), (32, 512), (2, 8192)) if IS_REAL else ((2, 24),):
            kernels.compile(lambda: torch.empty(0))(rig.whole_inputs([length] * count))
            qkv = card.random(count, length, 3, heads, head_dim)
            ours = partial(kernels.attend_uncached, qkv.view(count * length, -1), layer)
            theirs = partial(functional.scaled_dot_product_attention, *qkv.permute(2, 0, 3, 1, 4))
            expected = theirs().transpose(1, 2).reshape(count * length, -1)
            error = (ours() - expected).abs().max() / expected.abs().max()
            assert error <= TOLERANCES[card.dtype], f"the results differ by {error:.2g}"
            label = f"{count} x {length:,} tokens, head_dim {head_dim}"
            for name, work in ((label, ours), ("  scaled_dot_product_attention", theirs)):
                card.report(name, card.seconds(work), 4 * expected.nbytes, flops=4 * length * expected.numel())
