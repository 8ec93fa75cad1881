"""Work for every Triton kernel. A case takes a `Rig` and returns rows; it is interpreted, compiled and run on GPUs."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from kvcache.dtype import DType
from kvcache.layout import FULL_POOL, Entry
from tests.gpu.delta_cases import DELTA_CASES
from tests.gpu.lora_cases import LORA_CASES
from tests.gpu.matrix_cases import CLAMPED, MATRIX_CASES
from tests.gpu.pooling_cases import POOLING_CASES
from tests.gpu.rig import with_spans
from tests.gpu.router_cases import ROUTER_CASES
from workers.kernels.hyper_connections import ReadStreams, WeighStreams, WriteStreams
from workers.kernels.interface import (
    AttentionLayer,
    CompressedLayer,
    CompressorLayer,
    HotBufferShape,
    IndexerLayer,
    PenalisedRow,
)
from workers.kernels.packing import Weights
from workers.messages import Sampling
from workers.model.description import Activation, ActivationKind
from workers.model.sharding import WINDOW_POOL, HeadShard, kv_entry

STEPS = [(141, 3, 0), (21, 1, 1), (1, 1, 1), (1, 0, 0)]
"""Rows by request: more than a tile, a padded prefill beside decode, and decode with and without padding."""


def norms(rig, width):
    kernels = rig.start()
    rows = rig.random(37, width + 16)
    hidden_states = kernels.columns(rows, range(16, width + 16))
    update = rig.random(37, width)
    plain = rig.norm(width)
    centred = rig.norm(width, centred=True)
    results = (
        kernels.norm(hidden_states, plain),
        kernels.norm(hidden_states, centred),
        kernels.add(hidden_states, update),
        kernels.add(hidden_states, update, plain, (2, 3)),
    )
    return torch.cat([result.float() for result in results])


def activations(rig, width):
    kernels = rig.start()
    rows = rig.random(19, 64)
    rows[3] = torch.nan
    up, gate = (Weights(rig.random(width, 64, scale=0.2), rig.random(width)) for _ in range(2))
    plain = kernels.matrix([up])
    gated = kernels.matrix([up], gate)
    uses = [(gated, CLAMPED), *((matrix, Activation(kind)) for matrix in (plain, gated) for kind in ActivationKind)]
    return torch.cat([kernels.linear(rows, matrix, activation) for matrix, activation in uses])


def sigmoid_gates(rig, width):
    kernels = rig.start()
    gates = rig.random(37, width + 16, scale=4).to(rig.dtype)
    gates[3, 16] = torch.nan
    gates[4:6, 16] = gates.new_tensor([torch.inf, -torch.inf])
    results = [
        kernels.sigmoid_gate(rig.random(37, width).to(dtype), kernels.columns(gates, range(16, 16 + columns))).float()
        for columns, dtype in ((width, rig.dtype), (1, torch.float32))
    ]
    return torch.cat(results, dim=1)


def attention(
    rig,
    head_dim,
    heads=range(4),
    group_size=2,
    window=None,
    page_size=16,
    extras=False,
    overflow=False,
    rotary_dim=None,
    steps=STEPS,
):
    """With `extras`: norms, sinks, a soft cap, and a second layer that writes nothing."""
    kv_heads = range(heads[0] // group_size, heads[-1] // group_size + 1)
    entry = Entry(WINDOW_POOL if window else FULL_POOL, (2, len(kv_heads), head_dim))
    kernels = rig.start(entry, window=window, page_size=page_size)
    shard = HeadShard(heads, kv_heads, group_size)
    layer = AttentionLayer(
        heads=shard,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        window=window,
        region=rig.layout.region(1),
        query_cos_sin=rig.cos_sin(rotary_dim or head_dim),
        key_cos_sin=rig.cos_sin(rotary_dim or head_dim),
    )
    if extras:
        norms = {"query_norm": rig.norm(head_dim), "key_norm": rig.norm(head_dim), "value_norm": rig.norm(head_dim)}
        layer = replace(layer, **norms, soft_cap=2.0, sinks=rig.random(len(heads), scale=2))
    qkv = rig.inputs(len(heads) + 2 * len(kv_heads), head_dim)
    queries = rig.inputs(len(heads), head_dim)
    if overflow:
        qkv[45, -1] = torch.inf  # in a value
        qkv[130, len(heads) * head_dim] = torch.nan  # in a key

    def forward():
        attended = kernels.attend(kernels.look_up(qkv), layer)
        return attended + kernels.attend(kernels.look_up(queries), replace(layer, writes=False)) if extras else attended

    return rig.run(forward, len(heads) * head_dim, steps)


def attention_in_fp8(rig, head_dim, page_size=16):
    """The inputs are not rotated, so both back ends round the same numbers. Some codes are subnormal."""
    entry = kv_entry(FULL_POOL, kv_heads=2, head_dim=head_dim, dtype=DType.FLOAT8)
    kernels = rig.start(entry, page_size=page_size, cache_dtype=DType.FLOAT8)
    layer = AttentionLayer(
        heads=HeadShard(range(4), range(2), 2),
        head_dim=head_dim,
        scale=head_dim**-0.5,
        window=None,
        region=rig.layout.region(1),
        is_cached_in_fp8=True,
    )
    qkv = rig.inputs(8, head_dim).unflatten(1, (8, head_dim))
    qkv[:, 4:, 3] = 233 / 32  # With a prime as the largest element, no other lies halfway between two levels.
    qkv[:, 4:].clamp_(-233 / 32, 233 / 32)
    qkv[::2, 4] /= 4
    qkv[::3, 7] /= 8
    qkv[:, 4:, 1] /= 8192
    qkv[130, 4:6, 0] = torch.nan
    return rig.run(lambda: kernels.attend(kernels.look_up(qkv.flatten(1)), layer), 4 * head_dim, STEPS)


class IndexerShape(NamedTuple):
    heads: int
    head_dim: int
    top_k: int


def compressed_attention(
    rig, rate=None, heads=3, head_dim=32, rotary_dim=8, indexer=None, page_size=16, steps=STEPS, hot_buffer_size=None
):
    """Without a `rate` there is only the sliding window. `indexer` is an `IndexerShape`."""
    parts = 2 if indexer else 1
    compressor_dims = [head_dim] if rate else []
    if indexer:
        compressor_dims.append(indexer.head_dim)
    entries = [Entry(WINDOW_POOL, (head_dim,))]
    for dim in compressor_dims:
        state = (2, parts, dim, 4 // rig.dtype.itemsize)
        entries += [Entry(FULL_POOL, (dim,), rate), Entry(WINDOW_POOL, state, page_size)]
    has_hot_buffers = hot_buffer_size and not rig.is_reference
    if has_hot_buffers:
        entries[1] = replace(entries[1], is_on_host=True)
    kernels = rig.start(*entries, window=page_size, page_size=page_size)
    if has_hot_buffers:
        shape = {"size": hot_buffer_size, "width": head_dim, "rate": rate, "decode_span": rig.max_span}
        kernels.keep_hot_buffers(HotBufferShape(layers=1, requests=40, **shape))

    def compressor(dim, entry):
        return CompressorLayer(
            position_gates=rig.random(rate, parts, dim),
            norm=rig.norm(dim),
            entries=rig.layout.region(1, entry),
            state=rig.layout.region(1, entry + 1),
            state_ring=torch.full((40, 4, 2, parts, dim), torch.nan, device=rig.device),
        )

    # The reference does not round the indexer's queries, and any rounding would change some row's choice.
    cos_sin = rig.cos_sin(rotary_dim, right_angles=bool(indexer) and rig.dtype is not torch.float32)
    compressor_layer = compressor(head_dim, entry=1) if rate else None
    indexer_layer = None
    query_width = heads * head_dim
    source_width = head_dim + 2 * parts * sum(compressor_dims)
    if indexer:
        indexer_layer = IndexerLayer(
            heads=indexer.heads, top_k=indexer.top_k, keys=compressor(indexer.head_dim, entry=3)
        )
        query_width += indexer.heads * indexer.head_dim
        source_width += indexer.heads
    layer = CompressedLayer(
        head_dim=head_dim,
        window=page_size,
        region=rig.layout.region(1),
        cos_sin=cos_sin,
        entry_norm=rig.norm(head_dim),
        sinks=rig.random(heads),
        compressor=compressor_layer,
        indexer=indexer_layer,
    )
    queries = rig.inputs(query_width)
    sources = rig.inputs(source_width)

    def forward():
        return kernels.attend_compressed(kernels.look_up(queries), kernels.look_up(sources), layer)

    return rig.run(forward, heads * head_dim, steps)


def hyper_connections(rig, streams, hidden):
    def weigh(weights):
        connection = WeighStreams(
            streams=streams,
            matrix=rig.random(weights, streams * hidden, scale=(streams * hidden) ** -0.5),
            scales=1 + rig.random(weights, scale=0.3),
            bias=rig.random(weights),
            norm_epsilon=1e-5,
            epsilon=1e-3,
            sinkhorn_iterations=3,
        )
        return kernels.apply(connection, [residual], weights)

    kernels = rig.start()
    residual = rig.random(5, streams * hidden, scale=7)
    residual[3] = torch.nan
    weights = weigh(streams * (2 + streams))
    results = (
        kernels.apply(ReadStreams(streams), [residual, weights], hidden),
        kernels.apply(WriteStreams(streams), [residual, weights, rig.random(5, hidden)], streams * hidden),
        kernels.apply(ReadStreams(streams), [residual, weigh(streams)], hidden),
    )
    return torch.cat(results, dim=1)


def sampling(rig, vocabulary):
    filters = [{}, {"top_k": 5}, {"top_p": 0.8}, {"min_p": 0.1}, {"top_k": 12, "top_p": 0.9, "min_p": 0.02}]
    filters += [{"top_p": 0.05}, {"top_p": 0.0}, {"top_k": 10**12}]
    samplings = [Sampling(1.3, seed=seed, **each) for each in filters for seed in range(3)]
    samplings += [Sampling(temperature) for temperature in (0, 1e-5, 1) for _ in range(4)]
    logits = rig.random(len(samplings), vocabulary, scale=2)
    logits[::2] = logits[::2].round()  # ties
    logits[:, ::7] = -torch.inf
    logits[-12::4, 3] = torch.nan
    logits[-11::4, -1] = torch.inf
    logits[-10::4] = -torch.inf
    tokens = rig.start().sample(logits, samplings, range(len(samplings)))
    return tokens.cpu()[:, None] == torch.arange(-1, vocabulary)


def penalties(rig, vocabulary):
    logits = rig.random(5, vocabulary, scale=2)
    counts = (rig.random(4, vocabulary, scale=2).int() - 1).clamp(min=0)
    rows = [
        PenalisedRow(row=0, slot=3, sampling=Sampling(repetition_penalty=1.7)),
        PenalisedRow(row=2, slot=0, sampling=Sampling(presence_penalty=0.5, frequency_penalty=-0.25)),
        PenalisedRow(
            row=4, slot=1, sampling=Sampling(repetition_penalty=0.6, presence_penalty=-2, frequency_penalty=1)
        ),
    ]
    rig.start().penalise(logits, counts, rows)
    return logits


def moves(rig):
    rig.start(Entry(FULL_POOL, (2, 5, 136)))
    pools = rig.storage.pools.values()
    for slabs in pools:
        for page in range(slabs.pages):
            slabs.page(page).copy_(rig.random(slabs.page_elements))
    rig.storage.move([{59: 0, 41: 7, 40: 13}, {58: 4}])
    return torch.cat([torch.stack([slabs.page(page) for page in range(slabs.pages)]) for slabs in pools], dim=1)


_SHORT = [(37, 3, 0), (13, 1, 1), (1, 1, 1), (1, 0, 0)]
_SPANS = [(125, 3, 0), (19, 1, 2), (2, 1, 0)]
"""A span of two blocks of queries, whose first rows see nothing of its second split, and then a small graph."""

_attention_spans = partial(with_spans, case=attention, max_span=20, steps=_SPANS)

CASES = {
    "norms-150": partial(norms, width=150),
    "norms-7168": partial(norms, width=7168),
    "activations-77": partial(activations, width=77),
    "activations-2880": partial(activations, width=2880),
    "sigmoid-gates-77": partial(sigmoid_gates, width=77),
    "sigmoid-gates-4096": partial(sigmoid_gates, width=4096),
    "attention-32-uneven-shard": partial(attention, head_dim=32, heads=range(2, 7), group_size=3, page_size=24),
    "attention-32-overflow": partial(attention, head_dim=32, heads=range(2), window=40, overflow=True),
    "attention-64-window-extras": partial(attention, head_dim=64, heads=range(2), window=135, extras=True),
    "attention-80-ungrouped": partial(attention, head_dim=80, heads=range(2), group_size=1, window=33),
    "attention-128": partial(attention, head_dim=128),
    "attention-128-wide-group": partial(attention, head_dim=128, heads=range(18), group_size=18),
    "attention-256-window": partial(attention, head_dim=256, heads=range(2), window=40),
    "attention-256-partial-rope": partial(attention, head_dim=256, heads=range(2), rotary_dim=64, extras=True),
    "attention-512-extras": partial(attention, head_dim=512, heads=range(2), extras=True),
    "attention-128-spans": partial(_attention_spans, head_dim=128, group_size=4),
    "attention-512-spans": partial(_attention_spans, head_dim=512, heads=range(8), group_size=8),
    "attention-32-spans-window-extras": partial(
        _attention_spans, head_dim=32, heads=range(2, 7), group_size=4, window=135, extras=True
    ),
    "attention-32-spans-overflow": partial(_attention_spans, head_dim=32, heads=range(2), overflow=True),
    "attention-fp8-128": partial(attention_in_fp8, head_dim=128),
    "attention-fp8-80": partial(attention_in_fp8, head_dim=80, page_size=24),
    "compressed-window-only": partial(compressed_attention, steps=_SHORT),
    "compressed-16": partial(compressed_attention, rate=16, steps=_SHORT),
    "compressed-4-indexed": partial(
        compressed_attention, rate=4, indexer=IndexerShape(heads=24, head_dim=16, top_k=8), steps=_SHORT
    ),
    "compressed-4-indexed-spans": partial(
        with_spans,
        case=compressed_attention,
        max_span=4,
        rate=4,
        indexer=IndexerShape(heads=24, head_dim=16, top_k=2),
        steps=[(14, 3, 0), (4, 1, 2), (2, 1, 0)],
    ),
    "compressed-4-hisparse": partial(
        with_spans,
        case=compressed_attention,
        max_span=3,
        rate=4,
        indexer=IndexerShape(heads=24, head_dim=16, top_k=3),
        hot_buffer_size=4,
        steps=[(26, 13, 0), (1, 1, 6), (3, 1, 2), (1, 0, 1)],
    ),
    "compressed-128-wide": partial(compressed_attention, rate=128, head_dim=512, rotary_dim=64, page_size=128),
    "compressed-4-indexed-wide": partial(
        compressed_attention,
        rate=4,
        heads=64,
        head_dim=512,
        rotary_dim=64,
        indexer=IndexerShape(heads=64, head_dim=128, top_k=8),
        page_size=128,
        steps=_SHORT,
    ),
    "compressed-4-hisparse-wide": partial(
        compressed_attention,
        rate=4,
        heads=16,
        head_dim=512,
        rotary_dim=64,
        indexer=IndexerShape(heads=16, head_dim=128, top_k=512),
        hot_buffer_size=4096,
        page_size=128,
        steps=[(9, 5, 0), (1, 1, 0)],
    ),
    **DELTA_CASES,
    **POOLING_CASES,
    **MATRIX_CASES,
    **LORA_CASES,
    **ROUTER_CASES,
    "hyper-connections-3": partial(hyper_connections, streams=3, hidden=72),
    "hyper-connections-4-wide": partial(hyper_connections, streams=4, hidden=7168),
    "penalties": partial(penalties, vocabulary=5001),
    "sampling-301": partial(sampling, vocabulary=301),
    "sampling-9001": partial(sampling, vocabulary=9001),
    "moves": moves,
}
