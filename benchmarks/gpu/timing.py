"""Times at the shapes of real models, beside PyTorch's fused attention and the card's measured bandwidth.

Triton's interpreter gets small shapes instead, only to show that this code runs.
"""

import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.nn import functional
from triton.testing import do_bench

from kvcache.layout import FULL_POOL, Entry, LayerCache
from tests.gpu.rig import TOLERANCES, Rig, layout_of, storage_of
from tests.support.engines import running
from tests.support.models import tokens
from workers.batch import Batch
from workers.kernels.gpu import attention, pages, rowwise
from workers.kernels.gpu.chip import Chip
from workers.kernels.gpu.device_batch import DeviceBatch
from workers.kernels.gpu.sampling import sample
from workers.kernels.interface import AttentionLayer, Expert, PackedWeights, Weights
from workers.messages import Request, Sampling
from workers.model.description import Activation, ActivationKind
from workers.model.folder import describe
from workers.model.sharding import HeadShard
from workers.model.tensors import FP4
from workers.spec import DeviceKind

PAGE_SIZE = 16
HEADS = [(64, 8, 64), (32, 8, 128), (8, 4, 256), (8, 2, 512)]
"""Query heads, KV heads and `head_dim`."""


class Bench:
    def __init__(self, device: torch.device, dtype: str, folder: Path) -> None:
        self._device = device
        self._dtype_name = dtype
        self._dtype = getattr(torch, dtype)
        self._folder = folder
        self._on_card = device.type == "cuda"

    def timings(self) -> Iterator[tuple[str, Callable[[], object]]]:
        shapes = [(1, 32768, 1), (32, 4096, 1), (256, 1024, 1), (1, 4096, 4096)]
        yield "time a copy", lambda: print(f"        {self._bandwidth / 1e9:,.0f} GB/s, read and written")
        for heads, kv_heads, head_dim in HEADS if self._on_card else [(4, 2, 32)]:
            for requests, length, rows in shapes if self._on_card else [(2, 160, 1), (1, 48, 48)]:
                name = f"{'prefill' if rows > 1 else 'decode'} of {requests} x {length:,} tokens"
                work = partial(self._attention, heads, kv_heads, head_dim, requests, length, rows)
                yield f"time attention, {heads} heads on {kv_heads} of head_dim {head_dim}, {name}", work
        yield "time norm, activation, page moves and sampling", self._small_kernels
        yield "time MoE experts", self._moe
        yield "time a dense model with random weights", self._engine

    def _size(self, real: int, small: int) -> int:
        return real if self._on_card else small

    def _seconds(self, work: Callable[[], object]) -> float:
        if self._on_card:
            return do_bench(work, return_mode="median") / 1000  # which empties the L2 cache before each run
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self._dtype, device=self._device)

    @cached_property
    def _bandwidth(self) -> float:
        source = self._random(self._size(1 << 28, 1 << 16))
        return 2 * source.nbytes / self._seconds(partial(torch.empty_like(source).copy_, source))

    def _report(self, label: str, seconds: float, moved: int, more: str = "") -> None:
        share = moved / seconds / self._bandwidth
        print(f"        {label:30} {1e6 * seconds:10,.0f} us  {share:4.0%} of the bandwidth  {more}")

    def _attention(self, heads: int, kv_heads: int, head_dim: int, requests: int, length: int, rows: int) -> None:
        """PyTorch has the same entries side by side, where Muntin has them in pages out of order."""
        entry = Entry(FULL_POOL, (2, kv_heads, head_dim))
        group = heads // kv_heads
        count = requests * length // PAGE_SIZE
        layout = layout_of([LayerCache((entry,))], self._dtype, page_size=PAGE_SIZE)
        storage = storage_of(layout, count, self._device)
        ids = torch.randperm(count).int().numpy()
        entries = self._random(requests * length, *entry.shape)
        slots = np.arange(requests * length) % PAGE_SIZE
        storage.pools[FULL_POOL].write(ids.repeat(PAGE_SIZE), layout.region(0), slots, entries)
        positions = np.tile(np.arange(length - rows, length), requests)
        table_starts = np.arange(requests).repeat(rows) * (length // PAGE_SIZE)
        batch = Batch(
            tokens=positions,
            positions=positions,
            table_starts=table_starts,
            pages=np.stack([ids, ids]),
            sampled=positions[:0],
        )
        device_batch = DeviceBatch(batch, pages.empty_tables(storage, count), max_length=length)
        pages.fill_tables(batch, storage, device_batch.pages)
        layer = AttentionLayer(
            heads=HeadShard(range(heads), range(kv_heads), group),
            head_dim=head_dim,
            scale=head_dim**-0.5,
            window=None,
            region=layout.region(0),
        )
        queries = self._random(requests * rows, heads, head_dim)
        ours = partial(attention.attend, queries, layer, device_batch, PAGE_SIZE, Chip.of(self._device))

        keys, values = entries.unflatten(0, (requests, length)).permute(2, 0, 3, 1, 4).contiguous()
        if rows == 1:  # a group's heads as the rows of one, which reads each entry once
            theirs = partial(
                functional.scaled_dot_product_attention, queries.unflatten(1, (kv_heads, -1)), keys, values
            )
            expected = theirs().flatten(1, 2)
        else:
            inputs = queries.transpose(0, 1)[None], keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
            theirs = partial(functional.scaled_dot_product_attention, *inputs, is_causal=True)
            expected = theirs()[0].transpose(0, 1)
        assert (ours() - expected).abs().max() <= TOLERANCES[self._dtype] * expected.abs().max(), "the results differ"
        flops = 4 * requests * rows * (length - rows / 2) * heads * head_dim
        for label, work in (("Muntin", ours), ("scaled_dot_product_attention", theirs)):
            seconds = self._seconds(work)
            self._report(label, seconds, entries.nbytes + 2 * queries.nbytes, f"{flops / seconds / 1e12:6.1f} TFLOP/s")

    def _small_kernels(self) -> None:
        rig = Rig(self._dtype)
        count = self._size(8192, 4)
        kernels = rig.start(Entry(FULL_POOL, (self._size(1 << 16, 64),)))
        norm = rig.norm(4096)
        hidden_states = self._random(count, 4096).float()
        inner = self._random(count, 2 * 14336)
        self._report("norm", self._seconds(lambda: kernels.norm(hidden_states, norm)), hidden_states.nbytes * 3 // 2)
        activate = partial(rowwise.activate, inner, Activation(ActivationKind.SILU), gated=True)
        self._report("activation", self._seconds(activate), inner.nbytes * 3 // 2)
        slabs = rig.storage.pools[FULL_POOL]
        move = partial(pages.move, slabs, {page: page - 30 for page in range(30, 60)})
        self._report("30 page moves", self._seconds(move), 60 * slabs.page(0).nbytes)
        logits = 3 * self._random(self._size(64, 1), self._size(128_256, 300)).float()
        for label, sampling in (
            ("greedy", Sampling()),
            ("top-p", Sampling(0.8, top_p=0.95)),
            ("top-k", Sampling(1, top_k=50)),
        ):
            work = partial(sample, logits, [sampling] * len(logits), range(len(logits)))
            self._report(f"{len(logits)} samples, {label}", self._seconds(work), logits.nbytes)

    def _moe(self) -> None:
        """A layer of gpt-oss-20b: 4 of 32 experts for each row."""
        kernels = Rig(self._dtype).start()
        width = self._size(2880, 32)
        count = self._size(32, 4)
        codes = torch.randint(256, (width, width // 2)).byte()
        scales = torch.full((width, width // 32), 120).byte()
        for label, weights, size in (
            ("floats", Weights(self._random(width, width) / width), width * self._dtype.itemsize),
            ("FP4", PackedWeights(codes, None, scales, FP4), FP4.row_bytes(width)),
        ):
            experts = kernels.experts([Expert(weights, weights, weights)] * count)
            for rows in (1, 32, 4096) if self._on_card else (2,):
                routing_weights, chosen = torch.rand(rows, count, device=self._device).topk(4)
                hidden_states = self._random(rows, width)
                routes = torch.cat([chosen, routing_weights], dim=1)
                seconds = self._seconds(
                    partial(kernels.moe, hidden_states, routes, experts, Activation(ActivationKind.SILU))
                )
                speed = f"{24 * rows * width**2 / seconds / 1e12:6.1f} TFLOP/s"
                self._report(f"{label}, {rows:,} rows", seconds, len(chosen.unique()) * 3 * width * size, speed)

    def _engine(self) -> None:
        """The shape of Llama 3.2 1B. Steps are timed whole: scheduling, the CUDA graph, sampling and the fetch."""
        hidden = self._size(2048, 64)
        prompt = self._size(1024, 8)
        replies = self._size(100, 2)
        max_requests = self._size(32, 2)
        config = transformers.LlamaConfig(
            vocab_size=self._size(128_256, 512),
            hidden_size=hidden,
            intermediate_size=4 * hidden,
            num_hidden_layers=self._size(16, 1),
            num_attention_heads=self._size(32, 2),
            num_key_value_heads=self._size(8, 1),
            tie_word_embeddings=True,
        )
        folder = self._folder / "dense"
        transformers.AutoModelForCausalLM.from_config(config, dtype=self._dtype).save_pretrained(folder)
        weights = sum(part.bytes(self._dtype.itemsize) for part in describe(folder).parts())
        limits = {"max_model_len": 2048, "num_tokens": 2048 * max_requests, "max_prefill_length": 8 * prompt}
        with running(
            folder, dtype=self._dtype_name, kind=DeviceKind.GPU, max_running_requests=max_requests, **limits
        ) as engine:
            token_bytes = engine.cache.geometry.cost.full_bytes // engine.cache.page_size
            for count in (1, max_requests):
                for index in range(count):
                    engine.scheduler.add(Request(str(index), tokens(prompt, seed=count + index), 2 * replies))
                start = time.perf_counter()
                while len(engine.step()) < count:
                    pass
                prefilled = time.perf_counter()
                for _ in range(replies):
                    engine.step()
                seconds = (time.perf_counter() - prefilled) / replies
                speeds = (
                    f"{count / seconds:,.0f} tokens/s; prefill {count * prompt / (prefilled - start):,.0f} tokens/s"
                )
                self._report(f"a step of {count} requests", seconds, weights + count * prompt * token_bytes, speeds)
                engine.generate([])
