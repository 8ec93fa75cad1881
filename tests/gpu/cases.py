"""Work for every Triton kernel. A case takes a `Rig` and returns rows; it is interpreted, compiled and run on GPUs."""

from dataclasses import replace
from functools import partial

import torch

from kvcache.layout import FULL_POOL, Entry
from workers.kernels.interface import (
    AttentionLayer,
    CompressedLayer,
    CompressorLayer,
    Expert,
    IndexerLayer,
    PackedWeights,
    Weights,
)
from workers.messages import Sampling
from workers.model.description import Activation, ActivationKind
from workers.model.sharding import WINDOW_POOL, HeadShard
from workers.model.tensors import FP4, Packing

STEPS = [(141, 3, 0), (21, 1, 1), (1, 1, 1), (1, 0, 0)]
"""Rows by request: more than a tile, a continued prompt beside decoding, and decoding with and without padding."""

CLAMPED = Activation(ActivationKind.SILU, limit=1.5, offset=1.0, sharpness=1.702)


def norms(rig, width):
    k, rows = rig.start(), rig.random(37, width + 16)
    stream, update = k.columns(rows, range(16, width + 16)), rig.random(37, width)
    plain, centred = rig.norm(width), rig.norm(width, centred=True)
    results = (
        k.norm(stream, plain),
        k.norm(stream, centred),
        k.add(stream, update),
        k.add(stream, update, plain, (2, 3)),
    )
    return torch.cat([result.float() for result in results])


def activations(rig, width):
    k, rows = rig.start(), rig.random(19, 64)
    rows[3] = torch.nan
    up, gate = (Weights(rig.random(width, 64, scale=0.2), rig.random(width)) for _ in range(2))
    plain, gated, gelu = k.matrix(up), k.matrix(up, gate), Activation(ActivationKind.GELU_TANH)
    uses = (plain, gelu), (gated, gelu), (gated, Activation(ActivationKind.SILU)), (gated, CLAMPED)
    return torch.cat([k.linear(rows, *use) for use in uses])


def attention(rig, width, heads=range(4), group=2, window=None, page_size=16, extras=False, overflow=False):
    """With `extras`: norms, sinks, a soft cap, and a second layer that writes nothing."""
    kv_heads = range(heads[0] // group, heads[-1] // group + 1)
    entry = Entry(WINDOW_POOL if window else FULL_POOL, (2, len(kv_heads), width))
    k, shard = rig.start(entry, window=window, page_size=page_size), HeadShard(heads, kv_heads, group)
    layer = AttentionLayer(
        shard, width, width**-0.5, window, rig.layout.region(1), rig.angles(width), rig.angles(width)
    )
    if extras:
        norms = {"query_norm": rig.norm(width), "key_norm": rig.norm(width), "value_norm": rig.norm(width)}
        layer = replace(layer, **norms, soft_cap=2.0, sinks=rig.random(len(heads), scale=2))
    qkv, queries = rig.inputs(len(heads) + 2 * len(kv_heads), width), rig.inputs(len(heads), width)
    if overflow:
        qkv[45, -1], qkv[130, len(heads) * width] = torch.inf, torch.nan  # in a value, and in a key

    def forward():
        attended = k.attend(k.look_up(qkv), layer)
        return attended + k.attend(k.look_up(queries), replace(layer, writes=False)) if extras else attended

    return rig.run(forward, len(heads) * width, STEPS)


def compressed_attention(rig, rate=None, heads=3, width=32, turning=8, index=None, page_size=16, steps=STEPS):
    """`index` is the indexer's heads, their width, and the entries that it keeps."""
    parts, widths = 2 if index else 1, [width] * bool(rate) + ([index[1]] if index else [])
    entries = [Entry(WINDOW_POOL, (width,))]
    for each in widths:
        state = (2, parts, each, 4 // rig.dtype.itemsize)
        entries += [Entry(FULL_POOL, (each,), rate), Entry(WINDOW_POOL, state, page_size)]
    k = rig.start(*entries, window=page_size, page_size=page_size)

    def compressor(width, entry):
        regions = rig.layout.region(1, entry), rig.layout.region(1, entry + 1)
        return CompressorLayer(rig.random(rate, parts, width), rig.norm(width), *regions)

    # The reference does not round the indexer's queries, and any rounding would change some row's choice.
    angles = rig.angles(turning, right=index and rig.dtype is not torch.float32)
    older = (
        rate and compressor(width, entry=1),
        index and IndexerLayer(index[0], index[2], compressor(index[1], entry=3)),
    )
    layer = CompressedLayer(width, page_size, rig.layout.region(1), angles, rig.norm(width), rig.random(heads), *older)
    queries = rig.inputs(heads * width + (index[0] * index[1] if index else 0))
    sources = rig.inputs(width + 2 * parts * sum(widths) + (index[0] if index else 0))
    return rig.run(lambda: k.attend_compressed(k.look_up(queries), k.look_up(sources), layer), heads * width, steps)


def experts(rig, packing=None, hidden=160, inner=96):
    def codes(*shape, low=0, high=256):
        return torch.randint(low, high, shape, generator=rig.generator, dtype=torch.uint8)

    def weights(outputs, inputs):
        bias, blocks = rig.random(outputs, scale=0.3), packing and packing.scales_shape(1, inputs)[1]
        if packing is None:
            return Weights(rig.random(outputs, inputs, scale=inputs**-0.5), bias)
        if packing == FP4:
            return PackedWeights(codes(outputs, inputs // 2), bias, codes(outputs, blocks, low=120, high=123), packing)
        finite = codes(outputs, inputs, high=127) | codes(outputs, inputs) & 128
        return PackedWeights(finite, bias, (1 + rig.random(outputs, blocks, scale=0.2)) / 1000, packing)

    k = rig.start()
    held = k.experts([Expert(weights(inner, hidden), weights(inner, hidden), weights(hidden, inner)) for _ in range(5)])
    results = []
    for count in (2, 90):
        chosen = torch.randint(-1, 7, (count, 3), generator=rig.generator).to(rig.device)  # some are other ranks'
        chosen[chosen == 3] = 1  # one expert has no row, and one has more than a tile
        chosen[:, 0] = 1
        rows = rig.random(count, hidden)
        rows[1] = torch.nan
        results.append(k.moe(rows, torch.cat([chosen, rig.random(count, 3).abs()], dim=1), held, CLAMPED))
    return torch.cat(results)


def draws(rig, vocabulary):
    cuts = [{}, {"top_k": 5}, {"top_p": 0.8}, {"min_p": 0.1}, {"top_k": 12, "top_p": 0.9, "min_p": 0.02}]
    cuts += [{"top_p": 0.05}, {"top_p": 0.0}, {"top_k": 10**12}]
    samplings = [Sampling(1.3, seed=seed, **cut) for cut in cuts for seed in range(3)]
    samplings += [Sampling(temperature) for temperature in (0, 1e-5, 1) for _ in range(4)]
    logits = rig.random(len(samplings), vocabulary, scale=2)
    logits[::2] = logits[::2].round()  # ties
    logits[:, ::7] = -torch.inf
    logits[-12::4, 3], logits[-11::4, -1], logits[-10::4] = torch.nan, torch.inf, -torch.inf
    tokens = rig.start().sample(logits, samplings, range(len(samplings)))
    return torch.tensor([-1 if token is None else token for token in tokens])[:, None] == torch.arange(-1, vocabulary)


def moves(rig):
    rig.start(Entry(FULL_POOL, (2, 5, 136)))
    pools = rig.storage.pools.values()
    for slabs in pools:
        for page in range(slabs.pages):
            slabs.page(page).copy_(rig.random(slabs.page_elements))
    rig.storage.move([{59: 0, 41: 7, 40: 13}, {58: 4}])
    return torch.cat([torch.stack([slabs.page(page) for page in range(slabs.pages)]) for slabs in pools], dim=1)


_SHORT = [(37, 3, 0), (13, 1, 1), (1, 1, 1), (1, 0, 0)]

CASES = {
    "norms-150": partial(norms, width=150),
    "norms-7168": partial(norms, width=7168),
    "activations-77": partial(activations, width=77),
    "activations-2880": partial(activations, width=2880),
    "attention-32-uneven-shard": partial(attention, width=32, heads=range(2, 7), group=3, page_size=24),
    "attention-32-overflow": partial(attention, width=32, heads=range(2), window=40, overflow=True),
    "attention-64-window-extras": partial(attention, width=64, heads=range(2), window=135, extras=True),
    "attention-80-ungrouped": partial(attention, width=80, heads=range(2), group=1, window=33),
    "attention-128": partial(attention, width=128),
    "attention-128-wide-group": partial(attention, width=128, heads=range(18), group=18),
    "attention-256-window": partial(attention, width=256, heads=range(2), window=40),
    "attention-512-extras": partial(attention, width=512, heads=range(2), extras=True),
    "compressed-window-only": partial(compressed_attention, steps=_SHORT),
    "compressed-16": partial(compressed_attention, rate=16, steps=_SHORT),
    "compressed-4-indexed": partial(compressed_attention, rate=4, index=(24, 16, 8), steps=_SHORT),
    "compressed-128-wide": partial(compressed_attention, rate=128, width=512, turning=64, page_size=128),
    "compressed-4-indexed-wide": partial(
        compressed_attention, rate=4, heads=64, width=512, turning=64, index=(64, 128, 8), page_size=128, steps=_SHORT
    ),
    "experts-float": experts,
    "experts-fp8": partial(experts, packing=Packing(8, (128, 128))),
    "experts-fp4": partial(experts, packing=FP4),
    "draws-301": partial(draws, vocabulary=301),
    "draws-9001": partial(draws, vocabulary=9001),
    "moves": moves,
}
