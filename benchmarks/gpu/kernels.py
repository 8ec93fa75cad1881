"""Times the kernels at the shapes of real models, beside the card's roofline and PyTorch's fused attention."""

import operator
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from benchmarks.gpu.card import DEVICE, IS_REAL, Card, size
from benchmarks.gpu.jobs import Job
from kvcache.layout import FULL_POOL, Entry, LayerCache
from tests.gpu.rig import TOLERANCES, Rig, layout_of, storage_of
from workers.batch import Batch, PageChanges
from workers.kernels.gpu import attention, rowwise
from workers.kernels.gpu.chip import Chip
from workers.kernels.gpu.device_batch import BatchArrays, DeviceBatch
from workers.kernels.gpu.graphs import dummy_batch
from workers.kernels.gpu.pages import DevicePageTables
from workers.kernels.gpu.sampling import sample
from workers.kernels.hyper_connections import ReadStreams, WeighStreams, WriteStreams
from workers.kernels.interface import AttentionLayer, PenalisedRow
from workers.kernels.router import ChooseExperts
from workers.messages import Sampling
from workers.model.description import Activation, ActivationKind, ScoringFunction
from workers.model.sharding import HeadShard

PAGE_SIZE = 16
HEADS = [(32, 8, 128), (64, 8, 64), (8, 4, 256), (8, 2, 512)] if IS_REAL else [(4, 2, 32)]
"""Query heads, KV heads and `head_dim`."""

BATCHES = [(1, 32768, 1), (32, 4096, 1), (256, 1024, 1), (1, 4096, 4096)] if IS_REAL else [(2, 160, 1), (1, 48, 48)]
"""Requests, their length, and how many of each one's tokens are computed."""

VERIFICATIONS = [(1, 32768, 4), (1, 32768, 16), (32, 4096, 4)] if IS_REAL else [(2, 160, 3)]
"""The same for steps that verify drafts."""


def jobs() -> Iterator[Job]:
    for heads, kv_heads, head_dim in HEADS:
        name = f"time kernel attention, {heads} heads on {kv_heads} of head_dim {head_dim}"
        yield Job(name, partial(_time_attention, heads=heads, kv_heads=kv_heads, head_dim=head_dim))
    yield Job("time kernel router, hyper-connections and penalties", _time_fused_kernels)
    yield Job("time kernel norm, activation and sampling", _time_small_kernels)


def _time_attention(heads: int, kv_heads: int, head_dim: int) -> None:
    card = Card()
    for requests, length, rows in (*BATCHES, *VERIFICATIONS):
        inputs = AttentionInputs(
            card, heads=heads, kv_heads=kv_heads, head_dim=head_dim, requests=requests, length=length, rows=rows
        )
        inputs.check()
        kind = {length: "prefill", 1: "decode"}.get(rows, f"verification, {rows} rows,")
        label = f"{kind} of {requests} x {length:,} tokens"
        for name, work in ((label, inputs.ours), ("  scaled_dot_product_attention", inputs.theirs)):
            card.report(name, card.seconds(work), inputs.moved_bytes, inputs.flops)


class AttentionInputs:
    """The same entries twice: in pages out of order for Muntin, and side by side for PyTorch."""

    def __init__(
        self, card: Card, *, heads: int, kv_heads: int, head_dim: int, requests: int, length: int, rows: int
    ) -> None:
        entry = Entry(FULL_POOL, (2, kv_heads, head_dim))
        group = heads // kv_heads
        count = requests * length // PAGE_SIZE
        layout = layout_of([LayerCache((entry,))], card.dtype, page_size=PAGE_SIZE)
        storage = storage_of(layout, count, DEVICE)
        ids = torch.randperm(count).int().numpy()
        entries = card.random(requests * length, *entry.shape)
        slots = np.arange(requests * length) % PAGE_SIZE
        storage.pools[FULL_POOL].write(ids.repeat(PAGE_SIZE), layout.region(0), slots, entries)
        positions = np.tile(np.arange(length - rows, length), requests)
        slots, indices = np.divmod(np.arange(count), length // PAGE_SIZE)
        batch = Batch(
            tokens=positions,
            positions=positions,
            slots=np.arange(requests).repeat(rows),
            sampled=positions[:0],
            page_changes=PageChanges(slots=slots, indices=indices, ids=np.stack([ids, ids])),
        )
        self._page_tables = page_tables = DevicePageTables(storage, slots=requests, max_length=length)
        page_tables.update(batch.page_changes)
        arrays = BatchArrays.of(batch, page_tables, max_span=rows if rows < length else 1)
        device_batch = DeviceBatch(arrays.shape, page_tables, max_length=length)
        device_batch.fill(arrays)
        layer = AttentionLayer(
            heads=HeadShard(range(heads), range(kv_heads), group),
            head_dim=head_dim,
            scale=head_dim**-0.5,
            window=None,
            region=layout.region(0),
        )
        queries = card.random(requests * rows, heads, head_dim)
        self.ours = partial(attention.attend, queries, layer, device_batch, PAGE_SIZE, Chip.of(DEVICE))

        keys, values = entries.unflatten(0, (requests, length)).permute(2, 0, 3, 1, 4).contiguous()
        attend = functional.scaled_dot_product_attention
        if rows == 1:  # A group's heads become the rows of one head, so that each entry is read once.
            self.theirs = partial(attend, queries.unflatten(1, (kv_heads, -1)), keys, values)
            self._expected = self.theirs().flatten(1, 2)
        elif rows < length:  # So do those of a draft's rows.
            grouped = queries.view(requests, rows, kv_heads, group, head_dim).transpose(1, 2).flatten(2, 3)
            visible = torch.ones(rows, length, dtype=torch.bool, device=DEVICE).tril(length - rows)
            self.theirs = partial(attend, grouped, keys, values, attn_mask=visible.repeat_interleave(group, 0))
            self._expected = self.theirs().unflatten(2, (rows, group)).transpose(1, 2).reshape(queries.shape)
        else:
            keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
            self.theirs = partial(attend, queries.transpose(0, 1)[None], keys, values, is_causal=True)
            self._expected = self.theirs()[0].transpose(0, 1)
        self.moved_bytes = entries.nbytes + 2 * queries.nbytes
        self.flops = 4 * requests * rows * (length - rows / 2) * heads * head_dim

    def check(self) -> None:
        error = (self.ours() - self._expected).abs().max() / self._expected.abs().max()
        assert error <= TOLERANCES[self._expected.dtype], f"the results differ by {error:.2g}"


def _time_fused_kernels() -> None:
    """Each at the size of DeepSeek-V4-Flash, and beside its plain PyTorch form if it has one."""
    card = Card()
    kernels = Rig(card.dtype).start()
    hidden = size(4096, 32)
    choose = ChooseExperts(
        top_k=6,
        scoring_function=ScoringFunction.SQRT_SOFTPLUS,
        routed_scaling_factor=1.5,
        correction_bias=card.random(256).float(),
        expert_scales=None,
        first_expert=0,
    )
    weigh = WeighStreams(
        streams=4,
        matrix=card.random(24, 4 * hidden).float() / hidden,
        scales=card.random(24).float(),
        bias=card.random(24).float(),
        norm_epsilon=1e-6,
        epsilon=1e-6,
        sinkhorn_iterations=20,
    )

    def connect(apply: Callable[..., torch.Tensor], streams: torch.Tensor) -> None:
        weights = apply(weigh, streams)
        apply(WriteStreams(4), streams, weights, apply(ReadStreams(4), streams, weights))

    def fused(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        return kernels.apply(function, inputs, width=0)

    for rows in (1, 256, 4096) if IS_REAL else (2,):
        kernels.compile(lambda: torch.empty(0))(dummy_batch(kernels.page_tables, rows=rows, sampled=0))
        logits, streams = card.random(rows, 256).float(), card.random(rows, 4 * hidden).float()
        for form, apply in (("fused", fused), ("PyTorch", operator.call)):
            card.report(f"router, {rows:,} rows, {form}", card.seconds(partial(apply, choose, logits)), logits.nbytes)
            seconds = card.seconds(partial(connect, apply, streams))
            card.report(f"hyper-connection, {rows:,} rows, {form}", seconds, 3.5 * streams.nbytes)
    logits = card.random(size(256, 2), size(129_280, 300)).float()
    counts = (logits > 2).int() * 2
    penalised = [PenalisedRow(row, row, Sampling(repetition_penalty=1.1)) for row in range(len(logits))]
    work = partial(kernels.penalise, logits, counts, penalised)
    work()
    card.report(f"penalties, {len(logits)} rows", card.trace(work).seconds_by_kernel.total(), counts.nbytes)


def _time_small_kernels() -> None:
    card = Card()
    rig = Rig(card.dtype)
    kernels = rig.start()
    count = size(8192, 4)
    hidden_states = card.random(count, 4096).float()
    card.report("norm", card.seconds(partial(kernels.norm, hidden_states, rig.norm(4096))), 1.5 * hidden_states.nbytes)
    inner = card.random(count, 2 * 14336)
    activate = partial(rowwise.activate, inner, Activation(ActivationKind.SILU), gated=True)
    card.report("activation", card.seconds(activate), 1.5 * inner.nbytes)
    samplings = {"greedy": Sampling(), "top-p": Sampling(0.8, top_p=0.95), "top-k": Sampling(1, top_k=50)}
    for rows in (1, 256) if IS_REAL else (1,):
        logits = 3 * card.random(rows, size(128_256, 300)).float()
        for label, sampling in samplings.items():
            work = partial(sample, logits, [sampling] * rows, range(rows), logits.new_empty(rows, dtype=torch.int32))
            work()
            kernel_seconds = card.trace(work).seconds_by_kernel.total()  # No graph can hold its upload.
            card.report(f"{label} sampling, {rows} rows", kernel_seconds, logits.nbytes)
